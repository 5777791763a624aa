"""Turns the nodes' uploads into one list of steps. Once that is in DEST, the save will be applied whole."""

import functools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK
from slurm_scratch.staging.stage_out import record, rows
from slurm_scratch.staging.stage_out.attempt import Attempt, Ending
from slurm_scratch.staging.stage_out.contents import SIDECARS, database_of
from slurm_scratch.staging.stage_out.cut import TICK
from slurm_scratch.staging.stage_out.dest import Dest, flush_directories, same_time
from slurm_scratch.staging.stage_out.rows import (
    ASIDE,
    DATABASE,
    DROPPED,
    FROM_DEST,
    HELD,
    INHERITED,
    NEW_MODE,
    OPEN,
    SAME,
    SAVED,
    STAGED,
    TAIL,
    TREE,
    KeyMap,
    Row,
    Table,
)

# Renames between directories take turns across a whole filesystem, so with more files than this a new
# directory takes its name in one step. With fewer, every file keeps its exact place in the order.
_MANY = 64
_POINTER_SIZE = 4096


@dataclass(frozen=True)
class CommitHeader:
    """What `apply` must know beside the steps."""

    attempt: Attempt
    ending: Ending
    # Those that tell our files at DEST from other people's.
    records: list[str]
    # Whether some of the save may be half written, so that what it removes could still be needed.
    is_doubtful: bool


class Commit:
    """`parts` has the rows of each node that took part, by its number."""

    def __init__(
        self, attempt: Attempt, generation: str, parts: Mapping[int, Iterable[Row]], meter: Meter
    ) -> None:
        self._attempt, self._generation, self._meter = attempt, generation, meter
        self._dest, self._is_complete = Dest(attempt), len(parts) == len(attempt.nodes)
        self._held = KeyMap("B")
        self._record, self._staged, self._directories, self._tails = Table(), Table(), Table(), Table()
        self._dropped, self._first, self._last = Table(), Table(), Table()
        self._is_doubtful = self._has_dropped = self._has_new_names = False
        self._databases: set[bytes] = set()
        self._inherited: set[tuple[int, bytes]] = set()
        # A node that never heard that a save was applied still has its names as INHERITED. It has now found
        # these to be at DEST, or has left them out.
        self._matching, self._left_out = KeyMap(), KeyMap()
        for node, part in parts.items():
            for row in part:
                self._take(row._replace(node=node) if node else row)

    def _take(self, row: Row) -> None:
        self._meter.steps += 1
        if row.state == DROPPED:
            self._dropped.add(row)
            return
        if row.state == INHERITED:
            if row.name.endswith(SIDECARS):
                self._inherited.add((row.node, row.name))
            if row.flags & (FROM_DEST | HELD):
                (self._left_out if row.flags & HELD else self._matching).put(rows.key(row.name))
            return
        if row.state == STAGED and row.kind != DIRECTORY:
            self._staged.add(row)
            self._has_new_names |= row.was_size < 0
            if row.flags & DATABASE:
                self._databases.add(row.name)
        elif row.state == TAIL:
            self._tails.add(row)
        self._is_doubtful |= bool(
            row.flags & HELD or (row.state == STAGED and row.flags & OPEN and not row.flags & rows.GREW)
        )
        name = rows.key(row.name)
        is_known = self._held.get(name)
        if row.kind == DIRECTORY and row.state == STAGED and is_known != (DIRECTORY | 8,):
            self._directories.add(row)
            self._held.put(name, DIRECTORY | 8)
        elif not is_known:
            self._held.put(name, row.kind)
        is_repeat = is_known and row.kind == DIRECTORY
        if self._attempt.policy.keeps_record and row.state not in (SAME, ASIDE) and not is_repeat:
            self._record.add(record.slim(row, SAVED))

    def write(
        self,
        ending: Ending,
        *,
        is_tree_exact: bool,
        is_partial: bool = False,
        left_out: str = "",
        records: Iterable[str] = (),
    ) -> bool:
        """False if there is nothing to apply. `is_tree_exact` if no earlier try has left files there.
        `is_partial` if some files could not be uploaded, so that nothing may leave DEST."""
        self._is_partial = is_partial or not self._is_complete
        attempt, steps = self._attempt, Table()
        self._find_removals()
        for step in self._steps(is_tree_exact):
            steps.add(step)
        if attempt.policy.keeps_record:
            before = record.summary(attempt.record)
            facts = before._replace(left_out=left_out, has_dropped=self._has_dropped)
            # A run that only resumes and fails leaves an earlier one's rescue its chance.
            if steps.count or self._dropped.count or ending == "succeeded":
                overtaken = record.union(before.overtaken, before.pending, attempt.supersedes)
                facts = facts._replace(
                    has_commit=True,
                    saved_at=time.time(),
                    overtaken=overtaken,
                    pending=(),
                    saved_by=attempt.name,
                    began=attempt.began,
                )
            record.write(f"{self._generation}/record", self._record, facts)
        elif not steps.count:
            return False
        terms = CommitHeader(
            attempt, ending, [*map(os.path.basename, (*records, attempt.record))], self._is_doubtful
        )
        steps.write(f"{self._generation}/commit", {"terms": codec.encode(terms)})
        flush_directories([os.fsencode(self._generation)])
        return True

    def _find_removals(self) -> None:
        dropped, handled, is_recorded = KeyMap("qq"), KeyMap(), self._attempt.policy.keeps_record
        for row in self._dropped:
            dropped.put(name := rows.key(row.name), row.size, row.stamp)
            if row.flags & DATABASE and name not in self._held:
                handled.put(name)
                if database_of(row.name) not in self._databases:
                    self._first.add(row)
        for row in record.read(self._attempt.record) if is_recorded else ():
            name = rows.key(row.name)
            gone = dropped.get(name)
            # An earlier run's file may have been replaced by hand before it was resumed.
            is_another = (
                gone and row.state != SAVED and (gone[0] != row.size or not same_time(row.stamp, gone[1]))
            )
            if name in handled or (is_another and row.kind != DIRECTORY):
                continue
            is_listed = name in self._matching or name in self._left_out
            if row.state == DROPPED or gone or (row.state == SAVED and self._is_complete and not is_listed):
                handled.put(name)
                self._remove(row, is_ours=not row.flags & FROM_DEST)
            elif name not in self._held:
                self._record.add(row._replace(state=INHERITED) if name in self._matching else row)
        for row in self._dropped:
            if (name := rows.key(row.name)) not in handled:
                handled.put(name)
                self._remove(row, is_ours=False)

    def _remove(self, row: Row, is_ours: bool) -> None:
        """PATH no longer holds this version."""
        kind = self._kind(row.name)
        if kind is not None and (kind == DIRECTORY) == (row.kind == DIRECTORY):
            return
        step = row._replace(
            path=row.name, state=DROPPED, flags=FROM_DEST, was_size=row.size, was_stamp=row.stamp
        )
        policy = self._attempt.policy
        if policy.is_run and (kind is not None or self._is_below_a_file(row.name)):
            self._first.add(step)
        elif policy.mirror and is_ours and not self._is_partial:
            self._last.add(step)
        elif policy.keeps_record:
            self._record.add(record.slim(row._replace(flags=FROM_DEST * (not is_ours)), DROPPED))
            self._has_dropped = True

    def _kind(self, name: bytes) -> int | None:
        found = self._held.get(rows.key(name))
        return found[0] & 7 if found else None

    def _is_below_a_file(self, name: bytes) -> bool:
        while name := name.rpartition(b"/")[0]:
            if (kind := self._kind(name)) is not None:
                return kind != DIRECTORY
        return False

    def _steps(self, is_tree_exact: bool) -> Iterator[Row]:
        def deepest_first(row: Row) -> int:
            return -row.name.count(b"/")

        trees = self._new_trees(is_tree_exact) if self._staged.count > _MANY and self._is_complete else {}

        def placed(row: Row, directory: bytes) -> Row:
            top = self._new_top(directory) if trees else b""
            return row._replace(tree=rows.key(top)) if top in trees else row

        yield from rows.in_order(self._first, deepest_first)
        # A log may be ahead of a checkpoint that has offsets into it, but not behind.
        yield from self._tails
        for name in sorted(trees, key=trees.__getitem__):
            yield Row(name, name, b"", DIRECTORY, TREE, tree=rows.key(name))
        finishing = Table()
        for row in rows.in_order(self._directories, lambda row: row.name.count(b"/")):
            if is_new := bool(self._new_top(row.name)):
                yield placed(row, row.name)
            finishing.add(row._replace(state=SAVED, flags=row.flags | NEW_MODE * is_new))
        for row in rows.in_order(self._staged, self._age):
            yield placed(
                self._with_journals(row) if row.flags & DATABASE else row, row.name.rpartition(b"/")[0]
            )
        yield from rows.in_order(self._last, deepest_first)
        yield from reversed(finishing)

    def _with_journals(self, row: Row) -> Row:
        """Its `link` lists those that must go, as an older database's would spoil it."""
        names = {end: row.name + end for end in SIDECARS if (row.node, row.name + end) not in self._inherited}
        return row._replace(
            link=b" ".join(end for end, name in names.items() if rows.key(name) not in self._held)
        )

    def _age(self, row: Row) -> tuple[int, int, int]:
        """Older first, so that a pointer follows its data. File times are coarse, and nodes' clocks differ a
        little, so what looks like a pointer that has moved to something new is put a moment later."""
        is_small = row.size <= _POINTER_SIZE
        has_moved = row.kind == SYMLINK or (is_small and row.was_size >= 0 and self._has_new_names)
        written = row.ctime if is_small else min(row.ctime, row.mtime)
        return written + TICK * has_moved, -row.name.count(b"/"), -row.size

    @functools.cached_property
    def _new_top(self) -> "functools._lru_cache_wrapper[bytes]":
        @functools.lru_cache(4096)
        def top(directory: bytes) -> bytes:
            """The highest directory on the way to this one that DEST lacks, or nothing."""
            if not directory:
                return b""
            self._meter.advance(0)
            above = top(directory.rpartition(b"/")[0])
            return above or (b"" if self._dest.is_directory(directory) else directory)

        return top

    def _new_trees(self, is_exact: bool) -> dict[bytes, int]:
        """The directories that can take their names whole, with the time of the last change in each."""
        found: dict[bytes, tuple[int, int]] = {}
        for row in self._staged:
            if top := self._new_top(row.name.rpartition(b"/")[0]):
                files, newest = found.get(top, (0, 0))
                found[top] = files + 1, max(newest, row.ctime)
        worthwhile = {top: newest for top, (files, newest) in found.items() if files > 2}
        return {top: newest for top, newest in worthwhile.items() if is_exact or self._holds_only_ours(top)}

    def _holds_only_ours(self, top: bytes) -> bool:
        tree = os.fsencode(f"{self._generation}/tree/")
        for directory, directories, files in os.walk(tree + top):
            self._meter.advance(0)
            base = directory[len(tree) :]
            if any(self._kind(b"%b/%b" % (base, name)) is None for name in (*directories, *files)):
                return False
        return not self._is_doubtful
