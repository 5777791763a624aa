"""What a node saves alone. It goes to rescued-JOB.ATTEMPT/NODE, where it can overwrite nothing, and counts
as a save once every node's is there."""

import contextlib
import dataclasses
import glob
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.stage_out import apply, conflicts, rows
from slurm_scratch.staging.stage_out.attempt import Attempt, entries_of, job_of, make_hidden, tag
from slurm_scratch.staging.stage_out.commit import Commit
from slurm_scratch.staging.stage_out.conflicts import Naming
from slurm_scratch.staging.stage_out.contents import SIDECARS, Contents, digest_of, is_journal
from slurm_scratch.staging.stage_out.cut import Cut
from slurm_scratch.staging.stage_out.dest import Dest, lstat
from slurm_scratch.staging.stage_out.rows import DROPPED, SAME, SAVED, STAGED, KeyMap, Row, Table
from slurm_scratch.staging.stage_out.stage import Stage, copy
from slurm_scratch.staging.stage_out.upload import Checks, Upload, part_of
from slurm_scratch.text import counted, printable
from slurm_scratch.units import format_size

REPORT_SUFFIX, REPLACED_SUFFIX = ".txt", ".replaced"


@dataclass(frozen=True)
class Heading:
    """Of one node's list of what it held."""

    attempt: Attempt
    node: str
    has_changes: bool
    # False if the node has crashed, and so may have lost what was not flushed, or could not read it all.
    is_whole: bool


class _RescueUpload(Upload):
    def __init__(self, attempt: Attempt, node: str, cut: Cut, checks: Checks, meter: Meter) -> None:
        dest = Dest(attempt)
        prefix = dest.prefixes[attempt.nodes.index(node)]
        stage = Stage(
            attempt.rescue_directory(node), dest, attempt.umask, prefix, is_visible=True, reuses=True
        )
        super().__init__(attempt, dest, cut, Naming(node, prefix), stage, checks, meter)
        self._uploads = glob.glob(
            glob.escape(os.fsencode(f"{attempt.hidden}/ended-{attempt.name}")) + b"/*/tree"
        )

        self._replaced = self._stage.top + os.fsencode(f"{REPLACED_SUFFIX}/{os.urandom(4).hex()}/")

    def _needs_database(self, database: Row, journals: list[Row]) -> bool:
        """Someone may change the one at DEST before this rescue is resumed from."""
        is_new = any(row.state == rows.CHANGED for row in journals)
        return is_new or super()._needs_database(database, journals)

    def _place(self, row: Row) -> bytes:
        return row.path

    def _shown(self, row: Row) -> str:
        return os.fsdecode(self._stage.path(row.path))

    def _save_directory(self, row: Row) -> Row:
        if self._dest.is_directory(row.name):
            return row._replace(state=SAVED) if row.state == rows.CHANGED else row
        return super()._save_directory(row)

    def _if_there(self, row: Row, found: os.stat_result) -> Row | None:
        """Whatever its time, and under either of the names that it may have."""
        for name in dict.fromkeys([row.name, self._naming.alias(row)]):
            copy = found if name == row.name else self._dest.stat(name)
            if row.kind == SYMLINK and self._dest.has(name, copy, row.size, row.stamp):
                return row._replace(name=name, state=SAVED)
            path = self._dest.path(name)
            if row.kind == FILE and copy and self._is_copy(self._cut.contents(row), path, copy):
                return row._replace(name=name, state=SAVED, mtime=copy.st_mtime_ns)
        return None

    def _is_copy(self, contents: Contents, path: bytes, found: os.stat_result) -> bool:
        return stat.S_ISREG(found.st_mode) and found.st_size == contents.row.size and contents.is_at(path)

    def _can_extend(self, row: Row, found: os.stat_result) -> bool:
        return False

    def _upload(self, row: Row, found: os.stat_result | None) -> Row:
        """What has its place is an earlier try's copy, or else one that a save or another run put there."""
        if earlier := lstat(path := self._stage.path(row.path)):
            if row.kind == SYMLINK and os.path.islink(path) and os.readlink(path) == row.link:
                return row._replace(state=STAGED)
            if row.kind != FILE or not self._is_copy(contents := self._cut.contents(row), path, earlier):
                self._keep_earlier(row)
            elif self._dest.has(b"", earlier, row.size, row.mtime):
                self._meter.advance(row.size)
                flags = row.flags | contents.database_flag()
                return row._replace(state=STAGED, digest=contents.digest(), flags=flags)
        return super()._upload(row, found)

    def _keep_earlier(self, row: Row) -> None:
        """With those of its journals that this rescue has none for."""
        os.makedirs(os.path.dirname(self._replaced + row.path), exist_ok=True)
        journals = {row.path + end for end in SIDECARS if is_journal(self._stage.path(row.path + end))}
        for name in (*journals - self._cut.journals, row.path):
            if os.path.lexists(self._stage.path(name)):
                os.rename(self._stage.path(name), self._replaced + name)

    def _save_file(self, row: Row, found: os.stat_result | None) -> Row:
        self._stage.directory(row.path.rpartition(b"/")[0])
        for tree in () if lstat(self._stage.temporary(row.path)) else self._uploads:
            # What the job had uploaded is compared, and not written again.
            with contextlib.suppress(OSError):
                os.rename(b"%b/%b" % (tree, row.name), self._stage.temporary(row.path))
        return super()._save_file(row, found)


def rescue(attempt: Attempt, node: str, cut: Cut, checks: Checks, has_crashed: bool, meter: Meter) -> str:
    """After `cut.look`. Returns a line for the user if anything new was rescued."""
    table, uploaded = _RescueUpload(attempt, node, cut, checks, meter).run()
    failure = uploaded.unwritable or uploaded.spoilt or uploaded.unreadable
    if uploaded.unwritable or uploaded.spoilt:
        raise ScratchError(failure)
    files = size = 0
    has_changes = has_rescued = False
    for row in table:
        has_changes |= row.state in (STAGED, DROPPED)
        has_rescued |= row.state == STAGED
        if row.state == STAGED and row.kind == FILE:
            files, size = files + 1, size + row.size
    # Before the report: a rescue with a report and no such list is taken file by file.
    if attempt.policy.keeps_record or (has_rescued and attempt.is_shut_out(entries_of(attempt.hidden))):
        make_hidden(attempt.hidden)
        is_whole = attempt.policy.keeps_record and not (has_crashed or failure)
        heading = codec.encode(Heading(attempt, node, has_changes, is_whole))
        part_of(table).write(f"{attempt.hidden}/rescue-{attempt.name}@{node}", {"heading": heading})
    line = ""
    if has_rescued:
        job, directory = job_of(attempt.name), attempt.rescue_directory(node)
        line = f"job {job} ended before {cut.spec.path or '.'} was saved; "
        line += f"{node} rescued the rest ({counted(files, 'file')}, {format_size(size)}) to {directory}"
        if not uploaded.files and os.path.lexists(directory + REPORT_SUFFIX):
            line = ""
        else:
            _write_report(directory, line)
    if failure:
        raise PartlyRescued(failure, line)
    return line


def _write_report(directory: str, line: str) -> None:
    advice = "What was saved in time is one directory up. `scratch run --resume` reads both."
    with open(temporary := os.fsencode(f"{directory}/") + TEMPORARY + b"report", "w") as file:
        print(printable(line), advice, sep="\n", file=file, flush=True)
        os.fsync(file.fileno())
    os.rename(temporary, directory + REPORT_SUFFIX)


class PartlyRescued(ScratchError):
    def __init__(self, message: str, line: str) -> None:
        super().__init__(message)
        self.line = line


def headings(hidden: str, entries: Iterable[str]) -> list[list[Heading]]:
    """Those of each run, the latest run first."""
    runs: dict[str, list[Heading]] = {}
    for entry in entries:
        if entry.startswith("rescue-"):
            with contextlib.suppress(FileNotFoundError):
                heading: Heading = codec.decode(Heading, rows.read_header(f"{hidden}/{entry}")["heading"])
                runs.setdefault(heading.attempt.name, []).append(heading)
    return sorted(runs.values(), key=lambda found: -found[0].attempt.began)


class Promotion:
    """Makes one run's rescues a save of that run's."""

    def __init__(self, found: list[Heading], ours: Attempt, meter: Meter) -> None:
        theirs = found[0].attempt.found_in(ours.hidden)
        supersedes = [*theirs.supersedes, theirs.name, tag(theirs.name)]
        self._attempt, self._meter = dataclasses.replace(theirs, supersedes=supersedes), meter
        self._nodes = sorted((heading.node for heading in found), key=theirs.nodes.index)
        self._generation = f"{ours.directory}/{os.urandom(4).hex()}"
        self._dest, self._claimed = Dest(theirs), KeyMap("qQ")
        self._stage = Stage(f"{self._generation}/tree", self._dest, theirs.umask, reuses=True)

    def _rows(self, node: str) -> Iterator[Row]:
        return rows.read(f"{self._attempt.hidden}/rescue-{self._attempt.name}@{node}")

    def _source(self, node: str, row: Row) -> bytes:
        return b"%b/%b" % (os.fsencode(self._attempt.rescue_directory(node)), row.path)

    def is_intact(self) -> bool:
        """Whether the rescued files are all still there."""
        files = ((node, row) for node in self._nodes for row in self._rows(node) if row.state == STAGED)
        return all(self._is_there(node, row) for node, row in files)

    def _is_there(self, node: str, row: Row) -> bool:
        self._meter.advance(0)
        found = lstat(self._source(node, row))
        return row.kind == DIRECTORY or bool(found and (row.kind == SYMLINK or found.st_size == row.size))

    def run(self, records: list[str]) -> apply.Applied:
        attempt = self._attempt
        os.makedirs(self._stage.top)
        for node in self._nodes:
            for row in self._rows(node):
                if row.state == SAVED or (row.state == STAGED and row.kind == DIRECTORY):
                    self._claimed.put(rows.key(row.name), row.size, row.digest)
        parts = {attempt.nodes.index(node): Table(self._staged(node)) for node in self._nodes}
        Commit(attempt, self._generation, parts, self._meter).write(
            "failed", is_tree_exact=True, records=records
        )
        outcome = apply.apply(self._generation, self._meter)
        apply.remove_generation(self._generation)
        self._tidy({*outcome.aside, *outcome.unsaved})
        return outcome

    def _staged(self, node: str) -> Iterator[Row]:
        naming = Naming(node, self._dest.prefixes[self._attempt.nodes.index(node)])
        for row in self._rows(node):
            if row.state != STAGED:
                yield row
            elif row.kind == DIRECTORY:
                self._stage.make_directory(row.name, row)
                yield row
            elif self._is_there(node, row):
                yield self._stage_file(node, row, naming)

    def _stage_file(self, node: str, row: Row, naming: Naming) -> Row:
        source = self._source(node, row)
        if other := self._claimed.get(rows.key(row.name)):
            theirs = other[1] or digest_of(self._dest.path(row.name), self._meter)
            if (other[0], theirs) == (row.size, row.digest):
                return row._replace(state=SAME)
            row = conflicts.renamed(row, naming.alias(row))._replace(state=STAGED)
        self._claimed.put(rows.key(row.name), row.size, row.digest)
        if not self._stage.link(source, row.name):
            copy(source, self._stage.path(row.name))
        return row

    def _tidy(self, stay: set[int]) -> None:
        """The files now have their own names, so the rescue's copies go."""
        for node in self._nodes:
            directory = self._attempt.rescue_directory(node)
            for row in self._rows(node) if not stay else ():
                if row.state == STAGED and row.kind != DIRECTORY:
                    with contextlib.suppress(OSError):
                        os.unlink(self._source(node, row))
            for path, _, _ in os.walk(directory, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            with contextlib.suppress(OSError):
                if not os.path.exists(directory):
                    os.unlink(directory + REPORT_SUFFIX)
                    os.rmdir(os.path.dirname(directory))
