"""Settles whether a file whose ctime moved during the copy was given another name, or was rewritten.

Only its contents can tell, as a program may keep the size and set the mtime back.
"""

import os
from collections.abc import Iterable

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.copying import digest
from slurm_scratch.staging.files.manifest import FILE, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree, is_as_listed
from slurm_scratch.staging.stage_in.audience import Audience
from slurm_scratch.staging.stage_in.node import Receiver
from slurm_scratch.staging.stage_in.swaps import Swapper


def settle(
    agents: Agents, nodes: list[str], tree: Tree, listing: Manifest, audience: Audience | None
) -> None:
    """Raises `Changed` unless each node's copy of such a file is as the source is now."""
    if not (numbers := tree.doubted.union(*agents.on(nodes).call(Receiver.doubted).values())):
        return
    entries = {entry.number: entry for entry in listing if entry.number in numbers}
    digests = _digests(agents, tree, entries.values(), audience)
    for unlike in agents.on(nodes).call(Receiver.drop_unlike, digests).values():
        if unlike:
            raise tree.changed(entries[unlike[0]])


def look_again(tree: Tree, listing: Manifest, meter: Meter) -> list[Entry]:
    """The files whose ctime alone has moved since they were listed. Raises `Changed` for any other change."""

    def has_moved(entry: Entry) -> bool:
        try:
            now = tree.stat(entry.path, tree.follow)
        except OSError as error:
            raise tree.failure(entry, error) from None
        if not is_as_listed(entry, now):
            raise tree.changed(entry)
        return now.st_ctime_ns != entry.ctime_ns

    def look(entries: list[Entry]) -> list[Entry]:
        meter.advance(0)
        return list(filter(has_moved, entries))

    batches = parallel.batched((entry for entry in listing if entry.kind == FILE), 16)
    return [entry for moved in parallel.ordered(look, batches, tree.workers) for entry in moved]


def settle_swapped(agents: Agents, tree: Tree, doubted: list[Entry], top: str) -> None:
    """As `settle`, for --background's tree at `top`. A file that is still a link is read as in place."""
    entries = {entry.number: entry for entry in doubted}
    paths = {entry.number: entry.path for entry in doubted}
    copies = agents.call(Swapper.digests, top, os.fsdecode(tree.real_path), paths).values()
    expected = _digests(agents, tree, [entries[number] for number in set[int]().union(*copies)], None)
    for digests in copies:
        for number, found in digests.items():
            if found != expected[number]:
                raise tree.changed(entries[number])


def _digests(agents: Agents, tree: Tree, files: Iterable[Entry], audience: Audience | None) -> dict[int, str]:
    def read(entry: Entry) -> tuple[int, str]:
        file = tree.open(entry)
        if audience and audience.why_not(file):  # A chmod moves the ctime too.
            raise tree.changed(entry)
        found = digest(file, entry.size, agents.meter)
        tree.check(entry, file)
        return entry.number, found

    step = "reading the files whose ctime has moved"
    return agents.here(step, lambda: dict(parallel.ordered(read, files, tree.workers)))
