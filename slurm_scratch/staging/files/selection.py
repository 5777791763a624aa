"""Which entries are wanted: --include and --exclude, and each node's share under --shard."""

import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from slurm_scratch.errors import UsageError
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK, SYMLINK, Entry, Manifest

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Filter:
    """A pattern with no slash matches a name at any depth, and any other a path from the top.
    What matches a directory matches all that is in it, and exclusion wins."""

    def __init__(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.include, self.exclude = tuple(include), tuple(exclude)
        self._include, self._exclude = _compile(include), _compile(exclude)

    def excludes(self, path: bytes) -> bool:
        return bool(self._exclude and path and self._exclude.fullmatch(os.fsdecode(path)))

    def includes(self, path: bytes) -> bool:
        wanted = not self._include or not path or self._include.fullmatch(os.fsdecode(path))
        return bool(wanted) and not self.excludes(path)

    def apply(self, entries: Iterable[Entry]) -> Iterable[Entry]:
        """Applies --include to `entries`, whose walk has already left out what is excluded."""
        return with_parents(entries, lambda entry: self.includes(entry.path)) if self.include else entries


def with_parents(entries: Iterable[Entry], is_wanted: Callable[[Entry], bool]) -> Iterator[Entry]:
    """The wanted entries, and the directories that lead to them."""
    passed_over: dict[bytes, Entry] = {}
    for entry in entries:
        if is_wanted(entry):
            parents, path = [], entry.path
            while passed_over and (path := os.path.dirname(path)) in passed_over:
                parents.append(passed_over.pop(path))
            yield from reversed(parents)
            yield entry
        elif entry.kind == DIRECTORY:
            passed_over[entry.path] = entry


def _compile(patterns: Sequence[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(map(_translate, patterns)), re.DOTALL) if patterns else None


def _translate(pattern: str) -> str:
    def translated(token: str) -> str:
        if token.startswith("[") and len(token) > 1:
            negation, members = ("^", token[2:-1]) if token[1] in "!^" else ("", token[1:-1])
            escaped = re.sub(r"[^\w-]", r"\\\g<0>", members)
            return f"(?!/)[{negation}{escaped}]"
        return _WILDCARDS.get(token) or re.escape(token)

    anchored = "/" in pattern.rstrip("/")
    tokens = re.findall(r"\*\*/|\*+|\[[!^]?[^\]]+\]|.", pattern.removeprefix("./").strip("/"), re.DOTALL)
    body = "".join(translated("**" if token.startswith("***") else token) for token in tokens)
    try:
        if body and re.compile(body):
            return f"(?:{'' if anchored else '(?:.*/)?'}{body}(?:/.*)?)"
    except re.error:
        pass
    raise UsageError(
        f"'{pattern}' is not a pattern", "write one as in a shell, such as '*.wav' or 'train/**'"
    )


class Balancer:
    """Gives each file to the node that has the fewest bytes so far."""

    def __init__(self, nodes: int) -> None:
        self._loads = [(0, node) for node in range(nodes)]

    def assign(self, size: int) -> int:
        load, node = self._loads[0]
        heapq.heapreplace(self._loads, (load + size + 1, node))
        return node


def shard(manifest: Manifest, nodes: int) -> Manifest:
    """Returns the same entries with an owner for each file and symlink. The largest are assigned first."""
    balancer = Balancer(nodes)
    sizes = ((entry.size, -entry.number) for entry in manifest if entry.kind == FILE)
    heaviest = heapq.nlargest(max(10_000, 16 * nodes), sizes)
    largest = {-number: balancer.assign(size) for size, number in heaviest}

    def owned(entry: Entry) -> Entry:
        if entry.kind not in (FILE, SYMLINK):
            return entry
        owner = largest.get(entry.number)
        return entry._replace(owner=balancer.assign(entry.size) if owner is None else owner)

    return Manifest(map(owned, manifest))


def from_stream(batches: Iterable[Batch], shares: int | None, listing: Manifest) -> Iterator[Batch]:
    """The pieces of the files and hard links. Each entry is added to `listing` as it goes by."""
    balancer = Balancer(shares) if shares else None
    # By the hash of a name, so that a later file of that name goes to the same node and replaces it.
    owners: dict[int, int] = {}
    number, chosen = -1, None
    for batch in batches:
        kept = []
        for piece in batch:
            if piece.entry.number != number:
                number, chosen = piece.entry.number, piece.entry
                if balancer and chosen.kind != DIRECTORY:
                    name = hash(chosen.first_name if chosen.kind == HARDLINK else chosen.path)
                    if name not in owners:
                        owners[name] = balancer.assign(chosen.size)
                    chosen = chosen._replace(owner=owners[name])
                    owners[hash(chosen.path)] = chosen.owner
                listing.add(chosen)
            if chosen and chosen.kind in (FILE, HARDLINK):
                kept.append(piece._replace(entry=chosen) if balancer else piece)
        yield kept
