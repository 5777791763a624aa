"""The commands that report on a node."""

import json
import os
import time
from typing import Annotated

import typer

from slurm_scratch.cli.common import Json, need_root, print_json
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.text import printable, say

app = typer.Typer()

# NHC gives a command 5 s.
_TIMEOUT = 3


@app.command()
def status(
    job_id: Annotated[
        str | None, typer.Argument(metavar="[JOBID]", help="A job of yours: 12, 12_3 or 12+1.")
    ] = None,
    this_node: Annotated[
        bool, typer.Option("--this-node", help="Inside a job too, show this node rather than the job.")
    ] = False,
    as_json: Json = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print this node's metrics.")] = False,
) -> None:
    """Show a job's use on each node, or what this node holds.

    With JOBID, from any host: that job's use and last save, or what became of its results.

    Without it, root sees every job and what awaits deletion or rescue. A user sees their own.
    """
    from slurm_scratch import config
    from slurm_scratch.admin import slurm_config
    from slurm_scratch.admin.status import status, status_report
    from slurm_scratch.slurm.job import current_job

    if prometheus and as_json:
        raise UsageError("give --json or --prometheus, not both")
    if job_id is not None:
        if this_node or prometheus:
            raise UsageError("JOBID names a job, while --this-node and --prometheus are about a node")
        _print_job(job_id, as_json=as_json)
        return
    if prometheus:
        _print_metrics()
        return
    settings, job = config.load(), None if this_node else current_job()
    nodes = status.of_job(settings, job) if job else [status.of_this_node(settings)]
    jobs = [found for node in nodes for found in node["jobs"]]
    # With no slurm.conf, squeue would go looking for a controller in DNS.
    names = status.job_names({found["job"] for found in jobs}) if jobs and slurm_config.find() else {}
    for found in jobs:
        found["name"] = names.get(found["job"])
    print(json.dumps({"nodes": nodes}, indent=2) if as_json else status_report.as_text(nodes, time.time()))


def _print_job(job_id: str, *, as_json: bool) -> None:
    from slurm_scratch.admin.status import job_report, job_status

    found = job_status.of_id(job_id)
    print(json.dumps(found, indent=2) if as_json else job_report.as_text(found["jobs"], time.time()))
    for warning in found["warnings"]:
        say(warning)


def _print_metrics() -> None:
    from slurm_scratch.admin.check import check, metrics
    from slurm_scratch.admin.status import status
    from slurm_scratch.slurm.job import node_name

    need_root("status --prometheus")
    check.adopt_site()
    settings, faults = check.load_config()
    node, faults = status.of_this_node(settings), faults + check.faults(settings, node_name(), _TIMEOUT)
    print(metrics.render(node, faults, None if node["problem"] else metrics.last_day(settings)), end="")


@app.command()
def report(
    since: Annotated[str, typer.Option(metavar="WHEN", help="A date, or how long ago.")] = "30d",
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="The same; by default, now.")] = None,
    as_json: Json = False,
) -> None:
    """Show who used how much scratch on this node."""
    from slurm_scratch import config, readiness
    from slurm_scratch.admin.report import usage_report
    from slurm_scratch.jobs import site
    from slurm_scratch.units import format_date

    start = usage_report.moment(since, "--since")
    end = time.time() if until is None else usage_report.moment(until, "--until")
    if start > end:
        raise UsageError("--since is later than " + ("now" if until is None else "--until"))
    need_root("report")
    settings = config.load()
    if refusal := readiness.refusal(settings):
        raise ScratchError(f"{refusal}, and the usage log is on it", "run `scratch check`")
    users = usage_report.by_user(settings.root, start, end)
    if as_json:
        period = {"node": site.node(), "since": start, "until": end}
        print_json({**period, "users": users, "total": usage_report.total(users)})
        return
    when = f"from {format_date(start)} to {format_date(end)}"
    say(f"{'jobs that' if users else 'no job'} ended on this node {when}")
    if users:
        print(usage_report.as_text(users))


@app.command()
def check(
    critical: Annotated[
        bool, typer.Option("--critical", help="Report only faults that should keep jobs away; for NHC.")
    ] = False,
    drain: Annotated[
        bool,
        typer.Option("--drain", help="Drain the node for a critical fault, and undo that once it is gone."),
    ] = False,
    timeout: Annotated[
        int, typer.Option(min=1, max=3600, metavar="SECONDS", help="How long a disk may take to answer.")
    ] = _TIMEOUT,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge only this config file; needs no node or root.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print one line for each fault on this node, with its fix. The status is 1 if there is one."""
    from slurm_scratch.admin.check import check
    from slurm_scratch.slurm.job import node_name

    if config is not None:
        if critical or drain:
            raise UsageError("--config judges a file, while --critical and --drain are about a node")
        _check_config(config, as_json=as_json)
        return
    if drain:
        need_root("check --drain")
    check.adopt_site()
    settings, faults = check.load_config()
    faults += check.faults(settings, node_name(), timeout)
    if settings.health.textfile and os.geteuid() == 0:
        from slurm_scratch.admin.check import metrics

        faults += metrics.publish(settings, faults)
    shown = sorted((f for f in faults if f.critical or not critical), key=lambda fault: not fault.critical)
    if as_json:
        print_json({"node": node_name(), "faults": shown})
    else:
        print("".join(f"{printable(fault)}\n" for fault in shown), end="", flush=True)
    if os.geteuid():
        say("only root can try a write, read NVMe health and see the trash")
    elif not shown and os.isatty(2):
        say("no faults")
    if drain:
        from slurm_scratch.admin.check.drain import apply

        if done := apply(node_name(), faults):
            say(done)
    if shown:
        raise typer.Exit(1)


def _check_config(path: str, *, as_json: bool) -> None:
    from slurm_scratch.admin.check import config_check

    faults = config_check.faults(path)
    if as_json:
        print_json({"file": path, "faults": faults})
    else:
        for fault in faults:
            print(printable(f"{fault.message}; fix: {fault.fix}"))
    if faults:
        raise typer.Exit(1)
    if os.isatty(2):
        say("no faults")


@app.command("slurm-conf")
def slurm_conf(
    slurmd: Annotated[
        bool, typer.Option("--slurmd", help="Print only the value for `slurmd --conf`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the slurm.conf lines for this node's hardware."""
    from slurm_scratch import config
    from slurm_scratch.admin.install import resources
    from slurm_scratch.jobs import site

    offer = resources.offer(config.load(), site.node())
    print(json.dumps(vars(offer), indent=2) if as_json else offer.node_words if slurmd else offer.lines)
