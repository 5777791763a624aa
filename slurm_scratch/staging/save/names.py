"""Decides what happens where several nodes hold one path, or DEST takes two paths for one.

    n1: conf, n2: conf (the same)   →   conf
    n1: log,  n2: log (different)   →   log  log.n2
    n1: best, as `sync` left it,  n2: best, changed or removed since   →   as on n2

A node keeps the name that it has, so that a file which grows stays in its place.
"""

import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.dest import Dest, folded, key, stamps_of
from slurm_scratch.staging.save.formats import Action, Change, Entry, Known, Row, SinceSync
from slurm_scratch.staging.save.index import is_inherited
from slurm_scratch.staging.save.spool import Spool

_NAME_MAX = 255
_HOLDING = (Action.KEEP, Action.PUT)


class Bid(Row):
    """What the other nodes must know of one change."""

    path: bytes
    # None where this node has no say, and only tells that the name is taken.
    action: Action | None
    kind: int
    # A digest passes over blocks of zeros, so the size counts too.
    size: int = 0
    digest: int = 0
    # Empty unless the name at DEST differs from the path.
    name: bytes = b""
    is_put_back: bool = False
    since_sync: SinceSync = SinceSync.NEVER_SYNCED
    # For a name that has been synced or removed, what this node knows of it at DEST.
    was: Known | None = None


class Ruling(Row):
    path: bytes
    # Empty if the change is not to be made.
    name: bytes = b""
    # Another node saves the same contents under that name.
    is_twin: bool = False
    is_for_removal: bool = False
    # In place of the node's own.
    was: Known | None = None


def alias(path: bytes, label: str, is_taken: Callable[[bytes], bool] = lambda _: False) -> bytes:
    directory, name = os.path.split(path)
    for number in itertools.count(1):
        suffix = (b"~%d." % number if number > 1 else b".") + os.fsencode(label)
        if len(name + suffix) > _NAME_MAX:
            suffix = b".%016x" % key(path) + suffix
        if not is_taken(result := os.path.join(directory, name[: _NAME_MAX - len(suffix)] + suffix)):
            break
    return result


def alias_endings(labels: Iterable[str]) -> tuple[bytes, ...]:
    return tuple(b"." + os.fsencode(label) for label in labels)


def bids(changes: Iterable[Change], prefix: bytes, taken: Iterable[bytes] = ()) -> Iterator[Bid]:
    """One node's bids. `taken` are the paths that came from DEST and look like aliases."""

    def bid(change: Change) -> Bid:
        entry, name = change.entry, change.name.removeprefix(prefix)
        own = b"" if name == entry.path else name
        since = SinceSync.NEVER_SYNCED if own else change.since_sync
        was = change.was if since or (change.action is Action.REMOVE and not own) else None
        contents = entry.kind, entry.size, entry.digest
        return Bid(entry.path, change.action, *contents, own, change.is_put_back, since, was)

    made = (bid(change) for change in changes if not is_inherited(change))
    silent = (Bid(path, None, FILE) for path in taken)
    return heapq.merge(made, silent, key=lambda each: spool.order(each.path))


def with_digests(
    changes: Iterable[Change], wanted: Iterable[bytes], digest: Callable[[Entry], int], dest: Dest | None
) -> Iterator[Change]:
    def digested(pair: tuple[Change, bytes | None]) -> Change:
        change, path = pair
        if path and change.entry.kind == FILE and change.action is not Action.REMOVE:
            change.entry.digest = digest(change.entry)
        return change

    pairs = _with_each(changes, ((path, path) for path in wanted))
    return dest.each(digested, pairs) if dest else map(digested, pairs)


class Names:
    """Each of `offers` gives one node's bids, as often as it is called. The keys are the nodes' places."""

    def __init__(self, offers: Mapping[int, Callable[[], Iterable[Bid]]], dest: Dest) -> None:
        self._offers, self._dest, self._terms = offers, dest, dest.attempt.terms
        self._is_shared = not dest.attempt.is_per_node
        self._taken: set[bytes] = set()
        # On a DEST that ignores case, the keys of the names that have been given out.
        self._given: set[int] = set()

    def _by_path(self) -> Iterator[list[tuple[int, Bid]]]:
        streams = [zip(itertools.repeat(place), offer()) for place, offer in self._offers.items()]
        if self._is_shared:
            streams = [heapq.merge(*streams, key=lambda item: spool.order(item[1].path))]  # type: ignore[list-item]
        for stream in streams:
            for _, group in itertools.groupby(stream, lambda item: item[1].path):
                yield list(group)

    def undigested(self) -> Spool[bytes]:
        """The paths whose contents must be compared."""
        wanted = Spool(bytes)
        for group in self._by_path():
            files = _files_held(group)
            is_contested = len(files) > 1 and any(bid.action is Action.PUT for bid in files)
            if is_contested and not all(bid.digest for bid in files):
                wanted.add(files[0].path)
        return wanted

    def twins(self) -> tuple[int, int]:
        """The files and bytes that are the same as another node's."""
        files = size = 0
        for group in self._by_path():
            seen = set()
            for bid in _files_held(group):
                if (bid.size, bid.digest) in seen:
                    files, size = files + 1, size + bid.size
                seen.add((bid.size, bid.digest))
        return files, size

    def rulings(self) -> dict[int, Spool[Ruling]]:
        """For each node, those of its changes that are not to be made as they are."""
        endings = alias_endings(self._terms.labels)
        for offer in self._offers.values():
            self._taken |= {name for bid in offer() if (name := bid.name or bid.path).endswith(endings)}
        rulings = {place: Spool(Ruling) for place in self._offers}
        for group in self._by_path():
            if len(group) > 1 or self._terms.folds_case:
                with_a_say = [(place, bid) for place, bid in group if bid.action is not None]
                for place, ruling in self._settle_synced(with_a_say):
                    rulings[place].add(ruling)
        return rulings

    def _settle_synced(self, group: Sequence[tuple[int, Bid]]) -> Iterator[tuple[int, Ruling]]:
        """A synced name is one file, which any of the nodes may have saved last."""
        is_changed = any(bid.since_sync is SinceSync.CHANGED for _, bid in group)
        stale = {place: bid for place, bid in group if is_changed and bid.since_sync is SinceSync.SAME}
        yield from ((place, Ruling(bid.path)) for place, bid in stale.items())
        others = [(place, bid) for place, bid in group if place not in stale]
        rulings = list(self._settle(others))
        yield from rulings
        decided = {(place, ruling.is_for_removal) for place, ruling in rulings}
        known = [bid.was for _, bid in group if bid.was]
        for place, bid in others:
            is_removal = bid.action is Action.REMOVE
            is_due = bid.since_sync if is_removal else bid.action is Action.PUT and not bid.name
            if is_due and (place, is_removal) not in decided and (was := _pooled(bid, known)):
                yield place, Ruling(bid.path, bid.path, is_for_removal=is_removal, was=was)

    def _settle(self, group: Sequence[tuple[int, Bid]]) -> Iterator[tuple[int, Ruling]]:
        holders = [(place, bid) for place, bid in group if bid.action is not Action.REMOVE]
        plain = [bid for _, bid in holders if not (bid.name or bid.is_put_back)]
        # An unchanged copy of what came from DEST counts only where no node has changed or removed its own.
        if not plain and len(holders) == len(group):
            plain = [bid for _, bid in holders if not bid.name][:1]
        held_kinds = {bid.kind == DIRECTORY for bid in plain}
        for place, bid in group:
            if bid.action is Action.REMOVE and not bid.name and (bid.kind == DIRECTORY) in held_kinds:
                yield place, Ruling(bid.path, is_for_removal=True)
        # A directory keeps the name. Else it is for the node that has saved it, or for the first.
        keeper = min(
            plain, key=lambda bid: (bid.kind != DIRECTORY, bid.action is not Action.KEEP), default=None
        )
        for place, bid in holders:
            if bid.is_put_back and not bid.name and bid is not keeper:
                yield place, Ruling(bid.path)
            elif bid.kind == DIRECTORY:
                continue
            elif keeper and keeper is not bid and _is_twin(bid, keeper):
                yield place, Ruling(bid.path, bid.path, is_twin=True)
            else:
                is_spelt_otherwise = self._is_spelt_otherwise(place, bid.name or bid.path)
                has_lost = bid is not keeper and not bid.name
                if bid.action is Action.PUT and (has_lost or is_spelt_otherwise):
                    yield place, Ruling(bid.path, self._alias(place, bid.path))

    def _alias(self, place: int, path: bytes) -> bytes:
        def is_taken(name: bytes) -> bool:
            return name in self._taken or self._is_spelt_otherwise(place, name)

        return alias(path, self._terms.labels[place], is_taken)

    def _is_spelt_otherwise(self, place: int, name: bytes) -> bool:
        if not self._terms.folds_case:
            return False
        name = self._dest.attempt.prefixes[place] + name
        is_given = key(folded(name)) in self._given
        self._given.add(key(folded(name)))
        return is_given or self._dest.is_spelt_otherwise(name)


def _files_held(group: Iterable[tuple[int, Bid]]) -> list[Bid]:
    return [bid for _, bid in group if bid.kind == FILE and bid.action in _HOLDING and not bid.is_put_back]


def _pooled(bid: Bid, known: list[Known]) -> Known | None:
    """What all nodes know of a name at DEST, if that is more than the bid's node does."""
    alike = [each for each in known if (each.entry.kind == DIRECTORY) == (bid.kind == DIRECTORY)]
    stamps = list(stamps_of(bid.was))
    for stamp in (stamp for each in alike for stamp in stamps_of(each)):
        if stamp not in stamps:
            stamps.append(stamp)
    if stamps == stamps_of(bid.was):
        return None
    return replace(bid.was or alike[0], stamps=stamps, is_in_doubt=True)


def _is_twin(bid: Bid, keeper: Bid) -> bool:
    is_open_question = bid.action is Action.PUT or bool(bid.name)
    is_the_same = (bid.kind, bid.size, bid.digest) == (keeper.kind, keeper.size, keeper.digest)
    return is_open_question and is_the_same and bool(bid.digest)


def _with_each(
    changes: Iterable[Change], others: Iterable[tuple[bytes, spool.T]]
) -> Iterator[tuple[Change, spool.T | None]]:
    """Like `spool.joined`, for changes of which two may have one path."""
    for group, other in spool.joined(spool.changes_by_path(changes), others):
        for change in group or ():
            yield change, other


def ruled(changes: Iterable[Change], rulings: Iterable[Ruling], prefix: bytes) -> Iterator[Change]:
    by_path = ((path, list(group)) for path, group in itertools.groupby(rulings, lambda each: each.path))
    for change, found in _with_each(changes, by_path):
        is_removal = change.action is Action.REMOVE
        ruling = next((each for each in found or () if each.is_for_removal == is_removal), None)
        if not ruling:
            yield change
        elif ruling.is_twin:
            if change.was and change.was.name != prefix + ruling.name:
                yield Change(Action.REMOVE, change.was.entry, change.was.name, change.was)
            yield Change(Action.KEEP, change.entry, prefix + ruling.name, upload=change.upload)
        elif ruling.name:
            yield replace(change, name=prefix + ruling.name, was=ruling.was)
