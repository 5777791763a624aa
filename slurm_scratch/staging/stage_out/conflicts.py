"""Decides what happens where several nodes hold one name. Nodes describe their entries by 64-bit keys."""

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence

from slurm_scratch.staging.files.manifest import DIRECTORY
from slurm_scratch.staging.stage_out import rows
from slurm_scratch.staging.stage_out.dest import Dest, folded
from slurm_scratch.staging.stage_out.rows import KeyMap, Row, key

# An entry's flags. NO_CLAIM: it came from DEST and is unchanged, or it is gone.
# LOOKS_ALIASED: it ends as the names do that we make up, and so could collide with one.
# PUT_BACK: it came from DEST and is unchanged, but DEST has been emptied.
IS_DIRECTORY, NO_CLAIM, LOOKS_ALIASED, PUT_BACK = 1, 2, 4, 8
# Verdicts. FIRST takes the name, SAME has the contents of FIRST, and ALIAS becomes NAME.NODE.
# LEFT is not put back, as another node sees to the name.
ALONE, FIRST, SAME, ALIAS, LEFT = range(5)

_BUCKET = 20_000
_NAME_MAX = 255


def alias(path: bytes, node: str, taken: "set[int] | frozenset[int]" = frozenset()) -> bytes:
    directory, name = os.path.split(path)
    number = 1
    while True:
        suffix = (b"~%d." % number if number > 1 else b".") + os.fsencode(node)
        if len(name + suffix) > _NAME_MAX:
            suffix = b".%016x" % key(path) + suffix
        if key(result := os.path.join(directory, name[: _NAME_MAX - len(suffix)] + suffix)) not in taken:
            return result
        number += 1


class Names:
    """Every node's keys and flags, in the order of the job's nodes."""

    def __init__(self, listed: Mapping[str, tuple[bytes, bytes]]) -> None:
        self._nodes = list(listed)
        self._keys = [memoryview(keys).cast("Q") for keys, _ in listed.values()]
        self._flags = [flags for _, flags in listed.values()]

    def taken(self) -> list[int]:
        """Also those that --resume brought: each is the only copy of an earlier attempt's file."""
        pairs = (
            pair for node in zip(self._keys, self._flags, strict=True) for pair in zip(*node, strict=True)
        )
        return list({key for key, flags in pairs if flags & LOOKS_ALIASED})

    def verdicts(self, digests: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
        """One for each entry. Without the digests of contested files, they are all taken to differ."""
        verdicts = [bytearray(len(flags)) for flags in self._flags]
        known = [memoryview(digests[node]).cast("Q") for node in self._nodes] if digests else None
        for contest in self._contests():
            holders = [(node, index) for node, index in contest if not self._flags[node][index] & PUT_BACK]
            for node, index in set(contest).difference(holders or contest[:1]):
                verdicts[node][index] = LEFT
            if len(holders) < 2:
                continue
            files = [(node, index) for node, index in holders if not self._flags[node][index] & IS_DIRECTORY]
            for node, index in files:
                verdicts[node][index] = ALIAS
            if len(files) == len(holders):  # A directory keeps its name.
                (first, at), *others = files
                verdicts[first][at] = FIRST
                for node, index in others:
                    if known and known[node][index] == known[first][at] != 0:
                        verdicts[node][index] = SAME
        return dict(zip(self._nodes, map(bytes, verdicts), strict=True))

    def _contests(self) -> Iterator[Sequence[tuple[int, int]]]:
        """A bucket at a time, as a dict of millions of names would not fit a small job's memory."""
        bits = max(map(len, self._flags), default=0).bit_length()
        kind = "I" if len(self._nodes) << bits <= 1 << 32 else "Q"
        buckets = [array(kind) for _ in range(sum(map(len, self._flags)) // _BUCKET + 1)]
        for node, (keys, flags) in enumerate(zip(self._keys, self._flags, strict=True)):
            for index, name in enumerate(keys):
                if not flags[index] & NO_CLAIM:
                    buckets[name % len(buckets)].append(node << bits | index)
        for bucket in buckets:
            holders: dict[int, list[tuple[int, int]]] = {}
            for place in bucket:
                node, index = divmod(place, 1 << bits)
                holders.setdefault(self._keys[node][index], []).append((node, index))
            yield from (places for places in holders.values() if len(places) > 1)


class Naming:
    """The name at DEST of each of one node's rows."""

    def __init__(
        self, node: str, prefix: bytes, verdicts: bytes = b"", taken: Iterable[int] = (), leads: bool = True
    ) -> None:
        """`leads` is false where the trees are merged, for every node but the job's first."""
        self._node, self._prefix, self._verdicts = node, prefix, verdicts
        self._taken, self.leads = set(taken), leads
        # By path, those that were taken to settle the names. They spare reading the files again.
        self.digests = KeyMap("Q")
        # The paths with the verdict LEFT, among those that have been named.
        self.left = KeyMap()

    def alias(self, row: Row) -> bytes:
        return self._prefix + alias(row.path, self._node, self._taken)

    def is_alias(self, row: Row) -> bool:
        return row.name != self._prefix + row.path

    def named(self, found: Iterable[Row], dest: Dest | None = None) -> Iterator[Row]:
        """Give `dest` if it ignores case. A row that changes its name is no longer saved."""
        seen = KeyMap()
        for number, row in enumerate(found):
            verdict, name = self._verdicts[number] if self._verdicts else ALONE, self._prefix + row.path
            if verdict == LEFT:
                self.left.put(key(row.path))
            if row.state in (rows.INHERITED, rows.DROPPED) or row.flags & rows.HELD:
                yield row
                continue
            if row.name and row.name != name:
                name = row.name
            elif verdict == SAME:
                (digest,) = self.digests.get(key(row.path)) or (row.digest,)
                yield row._replace(name=name, state=rows.SAME, digest=digest)
                continue
            elif verdict == ALIAS:
                name = self.alias(row)
            if dest and row.kind != DIRECTORY:
                while key(folded(name)) in seen or dest.is_spelt_otherwise(name):
                    self._taken.add(key(name.removeprefix(self._prefix)))
                    name = self.alias(row)
                seen.put(key(folded(name)))
            yield row if row.name == name and row.state != rows.SAME else renamed(row, name)


def renamed(row: Row, name: bytes) -> Row:
    if not row.name:
        return row.having(name, row.state, row.flags, row.digest)
    return row._replace(
        name=name, state=rows.CHANGED, flags=row.flags & ~rows.FROM_DEST, was_size=-1, was_digest=0
    )
