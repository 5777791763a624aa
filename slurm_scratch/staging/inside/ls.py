"""`scratch ls`: what a running job's nodes hold under a path."""

import collections
import time
from typing import TypedDict

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging.inside.node import Inspector, Item
from slurm_scratch.staging.inside.visit import Visit
from slurm_scratch.text import table
from slurm_scratch.units import format_size


class Listing(TypedDict):
    """What --json prints."""

    entries: list[Item]
    # How many entries are past the most that a node lists.
    omitted: int
    # Why each of these nodes gave no answer.
    failures: dict[str, str]


def listing(visit: Visit, path: str) -> Listing:
    answers = {node: own for node, own in visit.ask(Inspector.list_path, path).items() if own}
    if not answers:
        raise missing(visit, path)
    entries = (item for own in answers.values() for item in own.items)
    return Listing(
        entries=sorted(entries, key=lambda entry: entry["name"]),
        omitted=sum(own.omitted for own in answers.values()),
        failures={node: str(why) for node, why in visit.failures.items()},
    )


def missing(visit: Visit, path: str) -> ScratchError:
    if not visit.working:
        return visit.error()
    others = f"; {visit.error()}" if visit.failures else ""
    hint = f"paths are relative to what `scratch ls {visit.job.id}` shows"
    return ScratchError(f"there is no {path} on {hostlist.fold(visit.working)}{others}", hint)


def as_table(entries: list[Item]) -> str:
    """What looks the same on several nodes gets one line."""
    alike = collections.defaultdict[tuple[object, ...], list[Item]](list)
    for entry in entries:
        version = (entry["bytes"], entry["modified"]) if entry["kind"] == "file" else entry["target"]
        alike[entry["name"], entry["kind"], version].append(entry)
    return table(["NODE", "SIZE", "MODIFIED", "NAME"], [_row(group) for group in alike.values()])


def _row(group: list[Item]) -> list[str]:
    entry = max(group, key=lambda entry: entry["modified"])
    ending = "/" if entry["kind"] == "directory" else ""
    if entry["target"]:
        ending = f" -> {entry['target']}"
    return [
        hostlist.fold([each["node"] for each in group]),
        format_size(entry["bytes"]) if entry["kind"] == "file" else "-",
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["modified"])),
        entry["name"] + ending,
    ]
