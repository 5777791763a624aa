"""run --resume on a node: brings DEST back to PATH, without what COMMAND had removed.

A rescue that no record accounts for, as from a run without --every or --resume, is taken file by file
where it is newer.
"""

import contextlib
import glob
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.copying import Copier, same_contents
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Changed, Tree
from slurm_scratch.staging.files.selection import with_parents
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_in.target import try_lock, unlock, work_directory
from slurm_scratch.staging.stage_out import record, rows
from slurm_scratch.staging.stage_out.attempt import Attempt
from slurm_scratch.staging.stage_out.contents import SIDECARS, database_of, is_journal
from slurm_scratch.staging.stage_out.cut import TICK
from slurm_scratch.staging.stage_out.dest import lstat, same_time
from slurm_scratch.staging.stage_out.ledger import Ledger, inherited
from slurm_scratch.staging.stage_out.rescued import REPLACED_SUFFIX, REPORT_SUFFIX
from slurm_scratch.staging.stage_out.rows import DROPPED, INHERITED, Row, Table
from slurm_scratch.staging.stage_out.spec import OutputSpec

_RESCUE = re.compile(r"rescued-((?:\d+|local)\.\d+)")
# What a killed copy of release 0.1.0 left in DEST goes after this many seconds.
_TEMPORARIES, _STALE = (b".scratch-tmp.", b".scratch-probe.", b".scratch-names."), 24 * 3600
# Another job that shares DEST may be saving.
_TRIES = 5


class Resumed(NamedTuple):
    files: int = 0
    bytes: int = 0
    left_out: int = 0


def rescues_in(spec: OutputSpec, node: str) -> list[str]:
    """JOB.ATTEMPT of each."""
    dest = paths.on_node(spec.dest, node)
    names = sorted(os.listdir(dest)) if os.path.isdir(dest) else []
    return [
        found[1] for name in names if (found := _RESCUE.fullmatch(name)) and os.path.isdir(f"{dest}/{name}")
    ]


def _finished_rescues(spec: OutputSpec, node: str, skipped: Collection[str]) -> Iterator[str]:
    for tag in rescues_in(spec, node):
        directory = f"{paths.on_node(spec.dest, node)}/rescued-{tag}"
        names = [] if tag in skipped else sorted(os.listdir(directory))
        # One that has ended since the claim may be a part of a save. Its list is written before its report.
        lists = f"{glob.escape(paths.common_part(spec.dest))}/{layout.SAVES}*/rescue-{tag}.*"
        if names and not glob.glob(lists):
            yield from (f"{directory}/{name}" for name in names if name + REPORT_SUFFIX in names)


def promote(spec: OutputSpec, node: str, skipped: Collection[str], work: str, meter: Meter) -> None:
    """Give each rescued file its own name in DEST, unless a newer one has it. `work` is for temporaries."""
    dest = paths.on_node(spec.dest, node)
    for rescue in _finished_rescues(spec, node, skipped):
        root, temporaries = map(descriptors.open_directory, (dest, work))
        target = Destination(root, b"", dest, durable=True, temporaries=temporaries)
        with _turn(spec, meter), contextlib.closing(target):
            newer = _newer(source := Tree(rescue), _data(source), target, meter)
            for entry in newer:
                if entry.kind != DIRECTORY:
                    _keep(target, entry.path, rescue + REPLACED_SUFFIX)
                meter.advance(0)
            _overlay(source, newer, target, meter, finishes=False)
            target.finish_directory(Entry(0, DIRECTORY, 0, 0, 0, 0, 0, 0, b""))


def bring_back(
    spec: OutputSpec, attempt: Attempt, node: str, ledger: Ledger, skipped: Collection[str], meter: Meter
) -> Resumed:
    dest, path = paths.on_node(spec.dest, node), spec.full_path
    if not os.path.isdir(dest):
        return Resumed()
    if not os.path.isdir(path):
        raise ScratchError(f"cannot resume into {path}, which is not a directory")
    with _turn(spec, meter):
        work = _BringBack(spec, attempt, ledger, meter)
        work.remove_staged_in()
        for source in [dest, *_finished_rescues(spec, node, skipped)]:
            work.bring(Tree(source))
        return work.finish()


class _BringBack:
    def __init__(self, spec: OutputSpec, attempt: Attempt, ledger: Ledger, meter: Meter) -> None:
        self._path, self._ledger, self._meter = spec.full_path, ledger, meter
        self._removed = record.versions([attempt.record], (DROPPED,))
        # With --here, the rest of DEST has been staged in, or is not wanted.
        self._only = record.versions([attempt.record], (INHERITED,)) if attempt.policy.is_here else None
        self._keeps_times, self._brought, self._left_out = attempt.traits.keeps_times, list[Table](), 0

    def _is_removed(self, row: Row) -> bool:
        if not (version := self._removed.get(rows.key(row.name))):
            return False
        if row.kind != FILE:
            return row.kind == DIRECTORY or version[1] == row.stamp
        return version[0] == row.size and (same_time(version[1], row.mtime) or not self._keeps_times)

    def remove_staged_in(self) -> None:
        """DEST may also be an input."""
        gone = rows.KeyMap()
        for row in reversed(self._ledger.rows):
            if row.state == INHERITED and self._is_removed(row):
                path = os.path.join(os.fsencode(self._path), row.path)
                with contextlib.suppress(OSError):
                    if row.kind != FILE or os.lstat(path).st_ctime_ns <= row.ctime:
                        (os.rmdir if row.kind == DIRECTORY else os.unlink)(path)
                        gone.put(rows.key(row.path))
        self._ledger.replace(row for row in self._ledger.rows if rows.key(row.path) not in gone)

    def _is_wanted(self, entry: Entry) -> bool:
        row = inherited(entry, entry.path, self._ledger.prefix, 0)
        if entry.path and self._is_removed(row):
            self._left_out += entry.kind != DIRECTORY
            return False
        return not self._only or not entry.path or rows.key(row.name) in self._only

    def bring(self, source: Tree) -> None:
        left_out = self._left_out
        for tries_left in reversed(range(_TRIES)):
            target, brought = Destination(descriptors.open_directory(self._path), b"", self._path), Table()
            self._left_out = left_out

            def note(entry: Entry, brought: Table = brought) -> None:
                brought.add(inherited(entry, entry.path, self._ledger.prefix, 0))

            try:
                with contextlib.closing(target):
                    newer = _newer(
                        source, with_parents(_data(source), self._is_wanted), target, self._meter, note
                    )
                    _overlay(source, newer, target, self._meter)
            except Changed:
                if not tries_left:
                    raise
                continue
            for entry in newer:
                note(entry)
            self._brought.insert(0, brought)
            return

    def finish(self) -> Resumed:
        now = time.time_ns()
        listings = [
            (row._replace(ctime=now) for row in rows.in_order(table, rows.order)) for table in self._brought
        ]
        self._ledger.replace(self._ledger.overlaid(*listings))
        time.sleep(TICK / 1e9)
        files, size, seen = 0, 0, rows.KeyMap()
        for row in (row for table in self._brought for row in table if row.kind != DIRECTORY):
            if rows.key(row.path) not in seen:
                seen.put(rows.key(row.path))
                files, size = files + 1, size + row.size * (row.kind == FILE)
        return Resumed(files, size, self._left_out)


@contextlib.contextmanager
def _turn(spec: OutputSpec, meter: Meter) -> Iterator[None]:
    """Keeps a slow run from replacing a file that a quicker run's COMMAND has begun to write."""
    lock = work_directory(spec.scratch, f"/resume/{spec.path}")
    while not try_lock(lock):
        meter.advance(0)
        time.sleep(0.05)
    try:
        yield
    finally:
        unlock(lock)


def _data(source: Tree) -> Iterator[Entry]:
    def is_ours(path: bytes) -> bool:
        if not os.path.basename(path).startswith(_TEMPORARIES):
            return path.startswith(b"rescued-") and bool(_RESCUE.fullmatch(os.fsdecode(path)))
        with contextlib.suppress(OSError):
            parent, name = os.path.split(os.path.join(source.real_path, path))
            if (found := lstat(os.path.join(parent, name))) and found.st_ctime < time.time() - _STALE:
                descriptors.remove(descriptors.open_directory(parent), name)
        return True

    return iter(Walk(source, prune=is_ours))


def _newer(
    source: Tree,
    entries: Iterable[Entry],
    target: Destination,
    meter: Meter,
    present: Callable[[Entry], None] | None = None,
) -> Manifest:
    """`present` is called with each file and link that `target` has already."""

    def is_newer(entry: Entry) -> bool:
        meter.advance(0)
        if entry.path.endswith(SIDECARS) and is_outdated_journal(entry.path):
            return False
        if not (found := target.stat(entry.path)):
            return True
        if entry.kind == DIRECTORY or stat.S_ISDIR(found.st_mode):
            return entry.kind == DIRECTORY and stat.S_ISDIR(found.st_mode) and bool(entry.path)
        # DEST may keep whole seconds.
        if present is not None and 0 <= found.st_mtime_ns - entry.mtime_ns < 10**9 and is_same(entry):
            present(entry._replace(mtime_ns=found.st_mtime_ns))
        return entry.mtime_ns > found.st_mtime_ns

    def is_outdated_journal(path: bytes) -> bool:
        """Its database is not taken, as `target` has a newer one, which it would corrupt."""
        real, theirs = os.path.join(source.real_path, path), target.stat(database_of(path))
        ours = lstat(database_of(real))
        return bool(ours and theirs and theirs.st_mtime_ns > ours.st_mtime_ns and is_journal(real))

    def is_same(entry: Entry) -> bool:
        if entry.kind == SYMLINK:
            return target.has_link(entry)
        return same_contents(source, entry, target, entry.path, meter)

    return Manifest(join_hard_links(filter(is_newer, entries)))


def _overlay(source: Tree, newer: Manifest, target: Destination, meter: Meter, finishes: bool = True) -> None:
    """`finishes` gives directories the modes and times that they have in `source`."""
    for entry in newer:
        if entry.kind == DIRECTORY:
            target.make_directory(entry)
    Copier(source, target, meter).copy(
        (entry for entry in newer if entry.kind == FILE), newer.files, newer.size
    )
    for entry in newer:
        if entry.kind not in (DIRECTORY, FILE):
            target.make_link(entry)
    for entry in reversed(newer) if finishes else ():
        if entry.kind == DIRECTORY:
            target.finish_directory(entry)


def _keep(target: Destination, path: bytes, aside: str) -> None:
    """What is about to be replaced may be another node's file of that name, and its only copy."""
    if not (found := target.stat(path)):
        return
    kept = os.path.join(os.fsencode(aside), path)
    os.makedirs(os.path.dirname(kept), exist_ok=True)
    try:
        os.link(path, kept, src_dir_fd=target.root.fd, follow_symlinks=False)
    except FileExistsError:
        if not os.path.samestat(os.lstat(kept), found):
            raise
    except OSError:  # Not every file server has hard links. A later --resume would fill the gap.
        os.rename(path, kept, src_dir_fd=target.root.fd)
