"""The commands that choose and provision disks."""

import os
from typing import Annotated

import typer

from slurm_scratch.cli.common import Json, print_json
from slurm_scratch.text import say

app = typer.Typer()


@app.command()
def devices(as_json: Json = False) -> None:
    """List every disk, and why it is or is not eligible."""
    from slurm_scratch import config
    from slurm_scratch.disks import describe, inventory, probe
    from slurm_scratch.disks.choice import out_of_scope

    policy = config.load().disks
    disks = probe.probe(inventory.listing(), lambda disk: not out_of_scope(disk, policy))
    report = describe.devices(disks, policy)
    if as_json:
        print_json(report)
    else:
        print(describe.devices_text(report))
    _say_what_is_idle()
    if os.geteuid() != 0:
        say("only root can see what is on a disk", "run it with sudo")


@app.command()
def provision(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and change nothing.")] = False,
    wipe: Annotated[
        list[str] | None,
        typer.Option(metavar="DEVICE", help="Erase this disk and use it. Takes a stable id; repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Build or reassemble the array, and mount it."""
    from slurm_scratch.disks import describe
    from slurm_scratch.disks.plan import Plan
    from slurm_scratch.disks.provision import provision

    plans = []

    def show(plan: Plan) -> None:
        plans.append(describe.plan(plan))
        if not as_json:
            print(describe.plan_text(plan), flush=True)

    try:
        provision(wipe or (), dry_run, show)
    finally:
        if as_json and plans:
            print_json({"dry_run": dry_run, "plans": plans})
    if plans[-1]["action"] == "keep":
        _say_what_is_idle()


def _say_what_is_idle() -> None:
    from slurm_scratch import config, readiness
    from slurm_scratch.disks import idle

    settings = config.load()
    if readiness.is_mount_point(settings.root) and (found := idle.advice(settings)):
        say(*found)
