"""What the commands do with --fleet."""

import time
from typing import Any

import msgspec

from slurm_scratch import config
from slurm_scratch.admin.fleet import nodes, usage, views
from slurm_scratch.admin.fleet.directory import Directory
from slurm_scratch.cli.common import need_root
from slurm_scratch.errors import ScratchError
from slurm_scratch.text import counted, printable, say


def _directory(command: str) -> Directory:
    need_root(f"{command} --fleet")
    return Directory(config.load().fleet.directory)


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _say_who_is_silent(fleet: nodes.Fleet) -> None:
    for line in views.silence_lines(fleet):
        say(line)


def check(*, critical: bool, as_json: bool) -> bool:
    """Print each node's faults, and return whether there are any."""
    fleet = nodes.load(_directory("check"))
    faults = views.faults_by_node(fleet)
    if critical:
        faults = {node: kept for node, own in faults.items() if (kept := [f for f in own if f.critical])}
    if as_json:
        _print_json({"nodes": [{"node": node, "faults": own} for node, own in faults.items()]})
    else:
        print("".join(f"{printable(line)}\n" for line in views.fault_lines(faults)), end="", flush=True)
    for line in views.backing_lines(fleet):
        say(line)
    known = {report.node for report in fleet.reports} | fleet.silent.keys()
    if not known:
        raise ScratchError(
            "no node has reported", "set fleet.directory on the nodes, and run `scratch sweep`"
        )
    say(f"{len(faults):,} of {counted(len(known), 'node')} with a fault")
    return bool(faults)


def status(user: str | None, *, as_json: bool) -> None:
    fleet = nodes.load(_directory("status"))
    fleet = fleet if user is None else views.of_user(fleet, user)
    if as_json:
        _print_json({"nodes": fleet.reports, "silent": {node: s.why for node, s in fleet.silent.items()}})
    elif user is None:
        print(views.status_text(fleet, time.time()))
    else:
        print(views.user_text(fleet, user, time.time()))
        _say_who_is_silent(fleet)


def cache_entries(user: str | None) -> list[dict[str, Any]]:
    fleet = nodes.load(_directory("cache list"))
    _say_who_is_silent(fleet)
    return views.rows(fleet if user is None else views.of_user(fleet, user), "cached")


def use_by_user(since: float, until: float) -> tuple[list[dict[str, Any]], float, float]:
    """Each user's use, and the start and end of the period that the reports really cover."""
    now = time.time()
    days = usage.whole_days(since, until, now)
    users, failures = usage.by_user(_directory("report"), days)
    for line in nodes.by_message(failures):
        say(line)
    if days.start * usage.DAY > since:
        say(f"the reports go back only {usage.KEPT_DAYS} days; each node's own log has a year")
    return users, days.start * usage.DAY, min(days.stop * usage.DAY, now)
