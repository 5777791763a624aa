"""The bench command."""

from typing import Annotated, Any

import typer

from slurm_scratch.cli.common import Json, parsed
from slurm_scratch.text import say
from slurm_scratch.units import parse_duration, parse_size

app = typer.Typer()


def _count(description: str) -> Any:
    return typer.Option(min=1, max=4096, metavar="N", help=description)


@app.command()
def bench(
    directories: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DIR]...", help="By default, local scratch and the current directory."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Take a few seconds and 192 MiB.")] = False,
    all_nodes: Annotated[
        bool, typer.Option("--all-nodes", help="Run on all of this job's nodes at once, and mark outliers.")
    ] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="FILE", help="Fail if worse than this earlier --json run.")
    ] = None,
    tolerance: Annotated[
        int, typer.Option(min=0, max=99, metavar="PERCENT", help="The loss that is not yet marked.")
    ] = 25,
    workers: Annotated[int | None, _count("Workers (32).")] = None,
    files: Annotated[int | None, _count("Files for each worker (64).")] = None,
    file_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Of each file (3M).")] = None,
    block_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Of each request (1M).")] = None,
    depth: Annotated[int | None, _count("Requests in flight for each worker (1).")] = None,
    runtime: Annotated[
        str | None, typer.Option(metavar="TIME", help="Of writes, and of reads (180s).")
    ] = None,
    ramp: Annotated[str | None, typer.Option(metavar="TIME", help="Uncounted time before each (5s).")] = None,
    buffered: Annotated[bool, typer.Option("--buffered", help="Use the page cache, not direct I/O.")] = False,
    as_json: Json = False,
) -> None:
    """Rate directories under a data loader's pattern."""
    from slurm_scratch.admin.bench import bench, bench_report, comparison, fio
    from slurm_scratch.slurm.job import current_job

    profile = bench.choose_profile(
        fio.QUICK if quick else fio.Profile(),
        workers=workers,
        files=files,
        file_size=parsed("--file-size", file_size, parse_size),
        block_size=parsed("--block-size", block_size, parse_size),
        depth=depth,
        runtime=parsed("--runtime", runtime, parse_duration),
        ramp=parsed("--ramp", ramp, parse_duration),
        direct=not buffered,
    )
    targets = bench.targets(directories or ())
    before = [] if baseline is None else bench_report.load_baseline(baseline, profile, targets)
    job = current_job() if all_nodes else None
    if all_nodes and not job:
        say("this is not inside a Slurm job, so only this node is measured")
    results = list(bench.on_all_nodes(job, targets, profile) if job else bench.on_this_node(targets, profile))
    results = comparison.mark_outliers(results, tolerance / 100)
    results = comparison.mark_regressions(results, before, tolerance / 100)
    if as_json:
        print(bench_report.as_json(profile, results), flush=True)
    else:
        print(bench_report.as_text(results, with_nodes=bool(job)), flush=True)
    for message, hint in bench_report.remarks(results, with_nodes=bool(job)):
        say(message, hint)
    if any(result.regressions for result in results):
        say(f"the figures are worse than those in {baseline}")
    if any(result.error or result.regressions for result in results):
        raise typer.Exit(1)
