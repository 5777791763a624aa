"""Decides from the nodes' bids what each name is to be. It touches no file.

n1: changed, n2: as it was     →   n1's, on both
n1: removed, n2: as it was     →   on neither
n1: changed, n2: changed       →   a conflict, unless they are the same
n1: changed, n2: removed       →   a conflict

Where the nodes began with different files of one name, as after a resume with %N, each counts as changed.
"""

import enum
import heapq
import itertools
import os
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.dest import is_below
from slurm_scratch.staging.save.formats import Entry, Row
from slurm_scratch.staging.save.spool import Spool


class State(enum.IntEnum):
    SAME = 0
    # A new name counts as changed.
    CHANGED = 1
    REMOVED = 2


class Bid(Row):
    """A node says what it has under one name, and whether that has changed."""

    node: str
    entry: Entry
    state: State
    # Its base is from a stage-in since the last sync or resume, which may have reached only some nodes.
    is_staged: bool = False
    # What the node had at the last sync, resume or stage-in.
    base: Entry | None = None


class Order(Row):
    """Every node is to have this under one name."""

    entry: Entry
    # The nodes that have it already, of which the first sends it. With none, it is to be removed.
    holders: list[str]


class Conflict(ScratchError):
    """Nodes have made different changes to one name."""


def _version(entry: Entry) -> tuple[int, ...]:
    if entry.kind == DIRECTORY:
        return (DIRECTORY,)
    return entry.kind, entry.mode, entry.size, entry.digest or entry.mtime


def _are_alike(one: Entry, other: Entry) -> bool:
    if not (one.digest and other.digest):
        one, other = replace(one, digest=0), replace(other, digest=0)
    return _version(one) == _version(other)


class Plan:
    """`offers` has the bids of each node, in a listing's order. Raises Conflict."""

    def __init__(self, offers: Sequence[Iterable[Bid]]) -> None:
        self.orders, self._count, self._conflicts = Spool(Order), len(offers), Tally()
        self.files = self.bytes = self.removed = 0
        self.is_empty = True
        # The latest order for something that can have nothing below it.
        self._leaf: Order | None = None
        bids = heapq.merge(*offers, key=lambda bid: spool.order(bid.entry.path))
        for _, group in itertools.groupby(bids, lambda bid: bid.entry.path):
            self.is_empty = False
            self._settle(list(group))
        if self._conflicts:
            hint = "put each rank's number in the names of its files, or make the nodes' copies the same"
            raise Conflict(
                f"nothing was synced, as nodes have made different changes to {self._conflicts}", hint
            )

    def _settle(self, group: list[Bid]) -> None:
        bases = [bid.base for bid in group if bid.base]
        if any(bid.is_staged and bid.state is State.SAME for bid in group):
            # What the others have kept or removed is an older copy.
            group = [bid for bid in group if bid.is_staged or bid.state is State.CHANGED]
        elif not all(_are_alike(base, bases[0]) for base in bases):
            group = [replace(bid, state=State.CHANGED) if bid.state is State.SAME else bid for bid in group]
        same, changed, removed = ([bid for bid in group if bid.state is state] for state in State)
        if removed and not changed:
            if same:
                self.orders.add(Order(same[0].entry, []))
                self.removed += same[0].entry.kind != DIRECTORY
            return
        if len(same) == self._count:
            return
        winners = changed or same
        order = Order(winners[0].entry, [bid.node for bid in winners])
        entry = order.entry
        if len({_version(bid.entry) for bid in winners}) > 1 or (removed and entry.kind != DIRECTORY):
            self._refuse(entry.path, [bid.node for bid in (*winners, *removed)])
        elif self._leaf and is_below(entry.path, self._leaf.entry.path):
            self._refuse(self._leaf.entry.path, [*self._leaf.holders, *order.holders])
        elif len(winners) < self._count:
            self.orders.add(order)
            self.files += entry.kind != DIRECTORY
            self.bytes += entry.size if entry.kind == FILE else 0
            self._leaf = None if entry.kind == DIRECTORY else order

    def _refuse(self, path: bytes, nodes: list[str]) -> None:
        self._conflicts.add(f"{os.fsdecode(path)} ({hostlist.fold(sorted(set(nodes)))})")
