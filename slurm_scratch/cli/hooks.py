"""The commands that install and run the hooks."""

import os
import sys
import time
from typing import Annotated

import typer

from slurm_scratch.cli.common import Json, need_root, parsed, print_json
from slurm_scratch.errors import UsageError
from slurm_scratch.text import printable, say
from slurm_scratch.units import parse_duration

app = typer.Typer()

_Root = Annotated[str, typer.Option(metavar="DIR", help="Work on the system image in DIR.")]


def _image(root: str, command: str) -> str:
    """The prefix for every installed path: empty for this system."""
    if not root or (os.path.lexists(root) and not os.path.isdir(root)):
        raise UsageError(f"--root is '{root}', which is not a directory")
    if not (prefix := os.path.realpath(root).rstrip("/")):
        need_root(command)
    return prefix


@app.command()
def install(
    root: _Root = "/",
    provision_at_boot: Annotated[
        bool | None,
        typer.Option(
            "--provision-at-boot/--no-provision-at-boot",
            help="Build and mount the array at every boot, or stop that. Later installs keep the choice.",
            show_default=False,
        ),
    ] = None,
    task_prolog: Annotated[
        bool | None,
        typer.Option(
            "--task-prolog/--no-task-prolog",
            help="Leave the TaskProlog out where containers cannot run one. Later installs keep the choice.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write the hooks, units, config and man pages.

    Touches no disk, keeps an existing config, and never edits slurm.conf.
    """
    from slurm_scratch.admin.install import advice
    from slurm_scratch.admin.install import install as installer

    prefix = _image(root, "install")
    # All is done before anything is printed, since a closed pipe would end the work halfway.
    changes = list(installer.install(prefix, provision_at_boot=provision_at_boot, task_prolog=task_prolog))
    for change in changes:
        print(printable(change))
    for finding, hint in advice.after_install(prefix):
        say(finding, hint)


@app.command()
def uninstall(root: _Root = "/") -> None:
    """Remove what install wrote.

    Deletes no job's data. Hooks that Slurm may still call are replaced with ones that do nothing.
    """
    from slurm_scratch.admin.install import install as installer

    for change in list(installer.uninstall(_image(root, "uninstall"))):
        print(printable(change))


@app.command()
def sweep(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be done, and do nothing.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Then retry rescues until no results are parked; for reboots.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="The longest to wait. The default is rescue.hold.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Clean up after ended jobs, and start rescues."""
    from slurm_scratch.jobs import settings
    from slurm_scratch.jobs.outcome import Outcome
    from slurm_scratch.jobs.rescue import hold
    from slurm_scratch.jobs.sweep import sweep as sweeper

    need_root("sweep")
    if (wait and dry_run) or (timeout and not wait):
        raise UsageError("--wait does not go with --dry-run" if wait else "--timeout needs --wait")
    config, longest = settings.load(), parsed("--timeout", timeout, parse_duration)
    deadline = time.time() + (config.rescue.hold if longest is None else longest)
    outcomes = sweeper.run(config, "admin", dry_run=dry_run)
    for item in hold.wait(config, deadline) if wait else ():
        why = f"the results of {item.whose} are still unsaved: {item.reason or 'their rescue goes on'}"
        outcomes.append(Outcome("rescue", item.directory, "", why))
    if as_json:
        print_json([outcome._asdict() for outcome in outcomes])
    else:
        for outcome in outcomes:
            print(printable(outcome.sentence(dry_run=dry_run)))
    if any(outcome.error for outcome in outcomes):
        raise typer.Exit(1)


@app.command()
def prolog() -> None:
    """Give a job its directory; for a site's own Prolog."""
    from slurm_scratch.jobs.hooks import hook

    need_root("prolog")
    hook.run("prolog", os.environ)


@app.command()
def epilog() -> None:
    """Take a job's directory away; for a site's own Epilog."""
    from slurm_scratch.jobs import parked
    from slurm_scratch.jobs.hooks import hook

    need_root("epilog")
    hook.run("epilog", os.environ)
    job = os.environ["SLURM_JOB_ID"]
    if os.path.exists(f"{parked.HOLDS}/{job}"):
        hold = [sys.executable, "-I", "-m", "slurm_scratch.jobs.rescue.hold", job]
        os.spawnv(os.P_WAIT, sys.executable, hold)


@app.command("task-prolog")
def task_prolog() -> None:
    """Print a job's export lines; for a site's own TaskProlog."""
    from slurm_scratch.admin.install.install import text_of
    from slurm_scratch.slurm.job import job_id

    if not job_id():
        raise UsageError(
            "SLURM_JOB_ID is not set", "Slurm sets this for the TaskProlog that slurm.conf names"
        )
    os.execv("/bin/sh", ["sh", "-c", text_of("etc/hooks/task-prolog"), "task-prolog", "--alone"])
