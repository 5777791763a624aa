"""Writes one node's `Output` to DEST, under the names that `merging` gave it, and goes on past errors."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypedDict

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import descriptors, open_files
from slurm_scratch.staging.files.copying import Copier, is_current, same_contents
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK, SYMLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_out import conflicts
from slurm_scratch.staging.stage_out.listing import Output


class Report(TypedDict):
    copied_files: int
    copied_bytes: int
    # How many took a node's name as a suffix, and the first of them.
    renamed: tuple[int, str]


def open_destination(dest: str, token: str = "") -> Destination:
    try:
        os.makedirs(dest, exist_ok=True)
        return Destination(descriptors.open_directory(dest), b"", dest, durable=True, token=token)
    except OSError as error:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else explain(error)
        raise ScratchError(f"cannot write in {dest}: {reason}") from None


class Plan:
    """The name at DEST of each of an output's entries."""

    def __init__(
        self, output: Output, node: str, verdicts: bytes = b"", taken: Iterable[int] = (), leads: bool = True
    ) -> None:
        """`leads` is false where the trees are merged, for every node but the job's first."""
        self.output, self._node, self._taken, self._leads = output, node, set(taken), leads
        self.verdicts = bytearray(verdicts or output.manifest.count)
        self.renamed = Tally()
        # Of the contested names, only those that hard links lead to are remembered.
        contested, linked = set(), set[int]()
        for entry in reversed(output.manifest) if any(self.verdicts) else ():
            if entry.kind == HARDLINK:
                linked.add(conflicts.key(entry.first_name))
            elif linked and self.verdicts[entry.number] and conflicts.key(entry.path) in linked:
                contested.add(conflicts.key(entry.path))
            if self.verdicts[entry.number] == conflicts.ALIAS:
                self.renamed.add(os.fsdecode(self.name(entry)))
        self._contested = contested

    def step_aside(self, entry: Entry, destination: Destination) -> bool:
        """An alias that is at DEST shows that the name is another node's, even if that node has since
        removed its file or been lost. True if the entry now takes that alias."""
        if self._leads or self.verdicts[entry.number] == conflicts.ALIAS:
            return False
        if not destination.stat(alias := conflicts.alias(entry.path, self._node, self._taken)):
            return False
        self.verdicts[entry.number] = conflicts.ALIAS
        self._contested.add(conflicts.key(entry.path))
        self.renamed.add(os.fsdecode(alias))
        return True

    def name(self, entry: Entry) -> bytes:
        is_alias = self.verdicts[entry.number] == conflicts.ALIAS
        return conflicts.alias(entry.path, self._node, self._taken) if is_alias else entry.path

    def rename(self, entry: Entry) -> Entry:
        return (
            entry._replace(path=self.name(entry)) if self.verdicts[entry.number] == conflicts.ALIAS else entry
        )

    def entries(self) -> Iterator[Entry]:
        """Those that this node writes. A link to a name that may go to another node becomes a file."""
        for entry in self.output.manifest:
            if self.verdicts[entry.number] != conflicts.SAME and not self.output.is_inherited(entry):
                is_adrift = entry.kind == HARDLINK and conflicts.key(entry.first_name) in self._contested
                yield entry._replace(kind=FILE, detail=None) if is_adrift else entry


class Export:
    """With `is_interim`, a file that is still being written is left for a later pass."""

    def __init__(self, plan: Plan, destination: Destination, is_interim: bool = False) -> None:
        self._plan, self._output, self.destination = plan, plan.output, destination
        self._is_interim, self._meter = is_interim, plan.output.meter
        self._workers = parallel.workers_for(destination.root.fd)
        self._new_directories: set[bytes] = set()
        # The files, by their path on the node, that are not at DEST as they were listed.
        self._unsaved: set[bytes] = set()

    def _each(self, action: Callable[[Entry], Entry | None], entries: Iterable[Entry]) -> Iterator[Entry]:
        def guarded(batch: list[Entry]) -> list[Entry]:
            results = []
            for entry in batch:
                try:
                    results.append(action(entry))
                except ScratchError as error:
                    self._fail(entry, error)
            self._meter.advance(0)
            return list(filter(None, results))

        batches = parallel.batched(entries, min(32, 1 + self._output.manifest.count // 2048))
        return itertools.chain.from_iterable(parallel.ordered(guarded, batches, self._workers))

    def _fail(self, entry: Entry, error: ScratchError) -> None:
        self._unsaved.add(entry.path)
        if not (self._is_interim and isinstance(error, Changed)):
            self._output.fail(error)

    def _directories(self, entries: Iterable[Entry], action: Callable[[Entry], None]) -> None:
        """A level at a time, since a directory's mode bears on those in it."""
        directories = (entry for entry in entries if entry.kind == DIRECTORY and entry.path)
        for _, level in itertools.groupby(directories, lambda entry: entry.path.count(b"/")):
            list(self._each(action, level))

    def copy(self) -> Report:
        def make(entry: Entry) -> None:
            if self.destination.make_directory(entry):
                self._new_directories.add(entry.path)

        self._directories(self._output.manifest, make)
        files = self._each(self._if_needed, (entry for entry in self._plan.entries() if entry.kind == FILE))
        size = self._copy(files)
        links = (entry for entry in self._plan.entries() if entry.kind in (SYMLINK, HARDLINK))
        size += self._copy(filter(None, map(self._if_needed, self._each(self._link, links))))
        renamed = self._plan.renamed
        return {
            "copied_files": self.destination.files,
            "copied_bytes": size,
            "renamed": (renamed.count, renamed.first),
        }

    def _copy(self, files: Iterable[Entry]) -> int:
        needed, before = Manifest(keep_numbers=True), self._meter.bytes
        for entry in files:
            needed.add(entry)
        if not needed.count:
            return 0
        # After the files were looked at: one that is closed now, and the same when it is read, is whole.
        writers = open_files.Writers()
        for entry in (entry for entry in needed if self._real_path(entry) in writers):
            if self._is_interim:
                self._unsaved.add(entry.path)
                continue
            # A write through a mapping moves a file's times only if the page was clean.
            with contextlib.suppress(OSError, ScratchError):
                file = self._output.tree.open(entry)
                os.fdatasync(file.fd)
        settled = (entry for entry in needed if entry.path not in self._unsaved)
        copier = Copier(self._output.tree, self.destination, self._meter, self._plan.rename, self._fail)
        # Even on a local disk, several flushes in flight share the wait.
        copier.copy(settled, needed.files, needed.size, max(8, self._workers))
        return self._meter.bytes - before

    def _real_path(self, entry: Entry) -> bytes:
        return os.path.join(self._output.tree.real_path, entry.path)

    def _if_needed(self, entry: Entry) -> Entry | None:
        source, is_contested = self._output.tree, bool(self._plan.verdicts[entry.number])
        if self._is_interim and not is_contested:  # This node may have waited long for its turn.
            entry = source.refreshed(entry)
        if os.path.dirname(entry.path) in self._new_directories:
            return entry
        name = self._plan.name(entry)
        current = is_current(entry, found := self.destination.stat(name))
        # What has a contested name may be another node's file, written in the same instant.
        if current is None or (current and self._plan.verdicts[entry.number] == conflicts.FIRST):
            current = same_contents(source, entry, self.destination, name, self._meter)
        if found and not current and self._plan.step_aside(entry, self.destination):
            return self._if_needed(entry)
        return None if current else entry

    def _link(self, entry: Entry) -> Entry | None:
        """The file to copy instead, where a hard link cannot be made."""
        self._plan.step_aside(entry, self.destination)
        if entry.kind == SYMLINK:
            self.destination.make_link(self._plan.rename(entry))
            return None
        first = self.destination.stat(entry.first_name)
        if entry.first_name not in self._unsaved and is_current(entry, first) is not False:
            with contextlib.suppress(ScratchError):
                self.destination.make_link(self._plan.rename(entry))
                return None
        elif self._is_interim:
            return None
        return entry._replace(kind=FILE, detail=None)

    def finish(self) -> None:
        """After every node has copied, as a directory may be read-only."""

        def finish(entry: Entry) -> None:
            found = self.destination.stat(entry.path)
            if not found or (found.st_mtime_ns, found.st_mode & 0o777) != (
                entry.mtime_ns,
                entry.mode & 0o777,
            ):
                self.destination.finish_directory(entry)

        self._directories(reversed(self._output.manifest), finish)
        self.destination.finish_directory(Entry(0, DIRECTORY, 0, 0, 0, 0, 0, 0, b""))
        self._output.raise_problems()
