"""The commands that move data."""

import contextlib
import enum
import os
import signal
import sys
from typing import Annotated

import typer

from slurm_scratch.cli import aws
from slurm_scratch.cli.common import Json, parsed, print_json
from slurm_scratch.text import printable, say

app = typer.Typer()


class InRoute(str, enum.Enum):
    auto = "auto"
    relay = "relay"
    direct = "direct"
    sbcast = "sbcast"


class OutRoute(str, enum.Enum):
    auto = "auto"
    direct = "direct"
    sgather = "sgather"


Include = Annotated[
    list[str] | None,
    typer.Option("--include", metavar="GLOB", help="Copy only what matches. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option("--exclude", metavar="GLOB", help="Leave out what matches. May be repeated."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be copied, and copy nothing.")]
Via = Annotated[InRoute, typer.Option(help="How data goes between nodes.")]
Shard = Annotated[bool, typer.Option("--shard", help="Give each node its own share of the files.")]
Cache = Annotated[bool, typer.Option("--cache", help="Keep a read-only copy on each node for later jobs.")]
Writable = Annotated[bool, typer.Option("--writable", help="With --cache: let the job write in its view.")]
Group = Annotated[
    str | None,
    typer.Option("--group", metavar="GROUP", help="With --cache: share entries among this group's members."),
]
Extract = Annotated[bool, typer.Option("--extract", help="Unpack tar and zip archives.")]
Follow = Annotated[bool, typer.Option("--follow-symlinks", help="Copy what symlinks lead to.")]


def _tidy_up_on_signals() -> None:
    """Leave through the code that removes unfinished files and stops the agents."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _leave)
    sys.unraisablehook = _leave_again


def _leave_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that a handler raises while a finalizer runs, so send the signal again."""
    import threading

    if not (isinstance(lost.exc_value, SystemExit) and isinstance(lost.exc_value.code, int)):
        sys.__unraisablehook__(lost)
        return
    main = threading.main_thread().ident
    while True:
        try:
            threading.Timer(0.01, signal.pthread_kill, (main, lost.exc_value.code - 128)).start()
            return
        except SystemExit:  # On a busy node it can come while we are still here, and would be dropped too.
            pass


def _leave(number: int, _: object) -> None:
    with contextlib.suppress(RuntimeError):  # Python refuses a write to stderr in the middle of another.
        say("interrupted")
    sys.exit(128 + number)


def _print_path(path: str) -> None:
    sys.stdout.buffer.write(os.fsencode(printable(path) if sys.stdout.isatty() else path) + b"\n")
    sys.stdout.flush()


@app.command("stage-in", cls=aws.Command)
def stage_in(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="A file, a directory or s3://BUCKET/PREFIX.")
    ],
    *,
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="A directory inside $LOCAL_SCRATCH to copy into.")
    ] = None,
    via: Via = InRoute.auto,
    shard: Shard = False,
    cache: Cache = False,
    group: Group = None,
    writable: Writable = False,
    extract: Extract = False,
    include: Include = None,
    exclude: Exclude = None,
    files_from: Annotated[
        str | None, typer.Option(metavar="LIST", help="Copy only the paths of SOURCE that this file lists.")
    ] = None,
    follow_symlinks: Follow = False,
    no_sign_request: aws.NoSign = False,
    request_payer: aws.RequestPayer = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy each SOURCE to every node, and print its path."""
    from slurm_scratch import config
    from slurm_scratch.staging.run import due
    from slurm_scratch.staging.stage_in import caller

    _tidy_up_on_signals()
    options = caller.StageInOptions(
        to=to,
        via=via.value,
        shard=shard,
        cache=cache,
        extract=extract,
        include=include or (),
        exclude=exclude or (),
        follow_symlinks=follow_symlinks,
        dry_run=dry_run,
        no_sign_request=no_sign_request,
        request_payer=request_payer,
        writable=writable,
        files_from=files_from,
        group=group,
    )
    settings = config.load()
    if not dry_run:
        due.await_rescues(sources, settings)
    results = caller.stage_in(sources, options, settings)
    if as_json:
        print_json(results)
    else:
        for staged in results:
            _print_path(staged.path)


@app.command("stage-out")
def stage_out(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file or directory inside $LOCAL_SCRATCH.")],
    dest: Annotated[
        str, typer.Argument(metavar="DEST", help="A directory. It may hold %j %A %a %x %u %N and %%.")
    ],
    *,
    remove: Annotated[
        bool, typer.Option("--remove", help="Delete each file once its copy is verified.")
    ] = False,
    via: Annotated[OutRoute, typer.Option(help="How data gets to DEST.")] = OutRoute.auto,
    include: Include = None,
    exclude: Exclude = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy PATH, or what is in it, from every node into DEST."""
    from slurm_scratch import config
    from slurm_scratch.staging.save import stage_out as caller

    _tidy_up_on_signals()
    options = caller.StageOutOptions(remove, via.value, include or (), exclude or (), dry_run)
    saved = caller.stage_out(path, dest, options, config.load())
    if as_json:
        print_json(saved)


@app.command(cls=aws.Command, context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    *,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--in",
            metavar="[NAME=]SOURCE",
            help="Stage this in first, and set $NAME to its path. $SCRATCH_IN is the first one's.",
        ),
    ] = None,
    cache_in: Annotated[
        list[str] | None,
        typer.Option(
            "--cache-in", metavar="[NAME=]SOURCE", help="As --in, with --cache for this input alone."
        ),
    ] = None,
    background: Annotated[
        bool, typer.Option("--background", help="Start COMMAND at once, and stage what fits behind it.")
    ] = False,
    env: Annotated[
        str | None, typer.Option(metavar="DIR", help="Run in a local copy of this venv or conda environment.")
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--out", metavar="PATH:DEST", help="Make the directory PATH, and save it to DEST."),
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="Also save what has changed this often.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="First bring each DEST back to its PATH.")] = False,
    requeue: Annotated[
        bool, typer.Option("--requeue", help="Carry on past the time limit. It implies --resume.")
    ] = False,
    grace: Annotated[
        str | None, typer.Option(metavar="TIME", help="With --requeue: how early to warn COMMAND.")
    ] = None,
    mirror: Annotated[
        bool | None,
        typer.Option(
            "--mirror/--no-mirror",
            show_default=False,
            help="What COMMAND removes leaves DEST, or with --no-mirror moves to DEST/removed-*.",
        ),
    ] = None,
    on_success: Annotated[
        bool, typer.Option("--on-success", help="Unless COMMAND exits with 0, save to DEST/failed-* instead.")
    ] = False,
    per_node: Annotated[
        bool,
        typer.Option("--per-node", help="Let --here run a script on several nodes, each in its own copy."),
    ] = False,
    here: Annotated[
        bool,
        typer.Option(
            "--here", help="Run in a copy of the current directory, and save what changes back to it."
        ),
    ] = False,
    include: Annotated[
        list[str] | None,
        typer.Option("--include", metavar="GLOB", help="Save only what matches. May be repeated."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option("--exclude", metavar="GLOB", help="Do not save what matches. May be repeated."),
    ] = None,
    via: Via = InRoute.auto,
    shard: Shard = False,
    cache: Cache = False,
    group: Group = None,
    writable: Writable = False,
    extract: Extract = False,
    follow_symlinks: Follow = False,
    no_sign_request: aws.NoSign = False,
    request_payer: aws.RequestPayer = False,
) -> None:
    """Stage in, run COMMAND, and save its results however it ends."""
    from slurm_scratch import config, units
    from slurm_scratch.staging.run import caller
    from slurm_scratch.staging.run.inputs import Inputs
    from slurm_scratch.staging.run.request import Request
    from slurm_scratch.staging.stage_in.caller import StageInOptions

    seconds = parsed("--every", every, units.parse_duration)
    grace_seconds = parsed("--grace", grace, units.parse_duration)
    _tidy_up_on_signals()
    staging = StageInOptions(
        via=via.value,
        shard=shard,
        cache=cache,
        extract=extract,
        follow_symlinks=follow_symlinks,
        no_sign_request=no_sign_request,
        request_payer=request_payer,
        writable=writable,
        group=group,
    )
    has_separator = sys.argv[-len(command) - 1 :] == ["--", *command]
    texts = [*(inputs or ()), *(cache_in or ())]
    given = Inputs(texts, staging, env, has_separator, cache_in or (), background)
    request = Request(
        command=command,
        inputs=given,
        outputs=outputs or (),
        every=seconds,
        resume=resume or requeue,
        mirror=mirror,
        here=here,
        include=include or (),
        exclude=exclude or (),
        per_node=per_node,
        on_success=on_success,
        requeue=requeue,
        grace=grace_seconds,
    )
    raise typer.Exit(caller.run(request, config.load()))


@app.command()
def path() -> None:
    """Print this job's scratch directory."""
    from slurm_scratch import location

    _print_path(str(location.path()))
