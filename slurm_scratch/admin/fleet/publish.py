"""Writes this node's report. The sweep starts it as a process of its own, since shared storage can hang."""

import contextlib
import math
import os
import time
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from slurm_scratch import __version__, cachedir, layout, process
from slurm_scratch.admin import deadline
from slurm_scratch.admin.check import backing, check
from slurm_scratch.admin.fleet import schema
from slurm_scratch.admin.fleet.directory import Directory, Report
from slurm_scratch.admin.fleet.schema import Day, Owners, Parked, State, Usage, UserDay
from slurm_scratch.admin.fleet.usage import DAY, KEPT_DAYS
from slurm_scratch.admin.report import usage_report
from slurm_scratch.admin.status import status
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, explain_with_path
from slurm_scratch.jobs import history, places
from slurm_scratch.log import log
from slurm_scratch.slurm import slurm_config
from slurm_scratch.slurm.job import client_env, node_name
from slurm_scratch.text import printable

# How long results that went with their disk stay in the report, beyond the time that they were promised.
_LOST_KEPT = 30 * DAY
# A user chooses how many cache entries there are, and what they are called.
_MOST_CACHED_OF_A_USER, _LONGEST_TEXT = 50, 1000
_TIMEOUT, _PATIENCE = 15, 0.15
# The least time between two reports, in seconds.
_GAP = 3


class _Contents(NamedTuple):
    status: status.NodeStatus
    # A random name for the filesystem at the root; empty if that cannot be read.
    filesystem: str
    cached: list[dict[str, Any]]


def main() -> None:
    """Of however many processes are started, one writes, and one waits to write what changes meanwhile."""
    os.nice(10)
    try:
        with places.Lock("fleet-next", 0):
            writer = places.Lock("fleet-writer", math.inf)
    except TimeoutError:
        return
    with writer:
        places.write(check.FLEET_FAILURE, "")
        try:
            publish()
        except (ScratchError, OSError) as error:
            places.write(check.FLEET_FAILURE, explain_with_path(error))
            log(f"cannot report to the fleet: {explain_with_path(error)}", warning=True)
        else:
            places.remove(check.FLEET_FAILURE)
        time.sleep(_GAP)


def publish() -> None:
    config, faults = check.prepare()
    directory, node, now = Directory(config.fleet.directory), _node(), time.time()
    faults += check.faults(config, node, _TIMEOUT)
    found = deadline.call("fleet", lambda: _contents(config), _TIMEOUT)
    if isinstance(found, ScratchError):
        found = _Contents(status.unready(config, f"cannot read {config.root}: {found}"), "", [])
    fields = {
        **found.status,
        "format": schema.FORMAT,
        "node": node,
        "time": now,
        "version": __version__,
        "backing": backing.of(config).kind,
        "faults": list(map(vars, faults)),
        "parked": [{**item, "filesystem": found.filesystem} for item in found.status["parked"]],
        "cached": found.cached,
    }
    state = msgspec.convert(_printable_strings(fields), State)
    if before := _previous(directory, node, State):
        still_here = {item.directory for item in state.parked}
        gone = [item for item in before.parked if item.directory not in still_here]
        state.parked += _stranded(gone, found.filesystem, now)
    directory.write(state)
    if found.filesystem:
        write_logs(directory, node, config.root, found.filesystem)


def _node() -> str:
    """Until a hook has run in this boot, only slurm.conf says whether Slurm has another name for the host."""
    if node_name() == os.uname().nodename.partition(".")[0] and slurm_config.find():
        with contextlib.suppress(ScratchError):
            names = process.run(["scontrol", "show", "aliases"], timeout=5, env=client_env()).stdout.split()
            if len(names) == 1:
                return names[0]
    return node_name()


def _previous(directory: Directory, node: str, kind: type[Report]) -> Report | None:
    """None if the report is missing or unusable. A file server's error is raised, so it costs no history."""
    try:
        return directory.read(node, kind)
    except (FileNotFoundError, ScratchError):
        return None


def _contents(config: Config) -> _Contents:
    found = status.survey(config, None, _PATIENCE)
    if found["problem"]:
        return _Contents(found, "", [])
    cached, counts = [], Counter[str]()
    for entry in sorted(cachedir.entries(config.root), key=lambda entry: -entry.size):
        if entry.whole and counts[entry.user] < _MOST_CACHED_OF_A_USER:
            counts[entry.user] += 1
            cached.append(status.cache_row(entry))
    return _Contents(found, _filesystem(config.root), cached)


def _filesystem(root: str) -> str:
    if not os.path.isdir(layout.state_dir(root)):
        return "unused"
    if not (name := places.read(path := places.state(root, "fleet-name"))):
        try:
            places.write(path, name := os.urandom(8).hex())
        except OSError:  # The disk is full or read-only.
            return ""
    return name


def _printable_strings(value: Any) -> Any:
    """JSON has no way to hold a name that is not UTF-8."""
    if isinstance(value, dict):
        return {key: _printable_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_printable_strings, value))
    return printable(value[:_LONGEST_TEXT]) if isinstance(value, str) else value


def _stranded(before: list[Parked], filesystem: str, now: float) -> list[Parked]:
    """Results on a filesystem which the node no longer has stay in its report, for their owners."""
    return [
        msgspec.structs.replace(item, state="lost" if filesystem else "unreachable", progress=None)
        for item in before
        if item.filesystem not in ("", filesystem)
        and item.state != "saved"
        and now < item.kept_until + _LOST_KEPT
    ]


def write_logs(directory: Directory, node: str, root: str, filesystem: str) -> None:
    """Only the days since the last report are read again from the node's own log."""
    now = time.time()
    today = int(now // DAY)
    for kind, content_of in (Owners, _owners), (Usage, _use):
        before = _previous(directory, node, kind)
        days = [day for day in before.days if day.day >= today - KEPT_DAYS] if before else []
        own = [day.day for day in days if day.filesystem == filesystem and day.day <= today]
        first = max(own, default=today - KEPT_DAYS)
        days = [day for day in days if day.filesystem != filesystem or day.day < first]
        for day in range(first, today + 1):
            if content := content_of(root, day * DAY, (day + 1) * DAY):
                days.append(Day(day, filesystem, msgspec.Raw(msgspec.json.encode(content))))
        directory.write(kind(schema.FORMAT, node, now, days))


def _use(root: str, since: float, until: float) -> list[UserDay]:
    return [
        UserDay(printable(use["user"]), use["uid"], tuple(use[name] for name in schema.COLUMNS))
        for use in usage_report.by_user(root, since, until)
    ]


def _owners(root: str, since: float, until: float) -> dict[str, list[str]]:
    jobs: dict[str, set[str]] = {}
    for event in history.read(root, since, until):
        jobs.setdefault(printable(event["user"]), set()).add(event["job"])
    return {user: sorted(ids) for user, ids in jobs.items()}


if __name__ == "__main__":
    main()
