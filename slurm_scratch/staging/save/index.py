"""A node's index of one output: for each path, the version that DEST has too, and how it came there.

It is kept in the job's directory, for a later command and for the rescue. Without it a save is slower, as it
must read DEST to compare, and removes nothing.
"""

import contextlib
import functools
import glob
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import fresh, manifest, origins
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK, SYMLINK
from slurm_scratch.staging.save import legacy, spool
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.dest import NO_DIRECTORY, is_below, key, stamp_of, stamps_of
from slurm_scratch.staging.save.formats import (
    NO_MODE,
    Action,
    Change,
    Entry,
    Header,
    IndexHeader,
    Known,
    Origin,
)
from slurm_scratch.staging.save.listing import link_key
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool


class Outcome(NamedTuple):
    """What became of a node's part."""

    # By DEST's clock, when it had been applied.
    since: int = 0
    # The keys of the names that went to rescued-*, and of those that must be saved again.
    aside: frozenset[int] = frozenset()
    unsaved: frozenset[int] = frozenset()
    # Some of the cut is not at DEST, so nothing was removed.
    is_partial: bool = False


def looks_the_same(entry: Entry, known: Entry) -> bool:
    """Whether two entries on a node are one version. Nothing else decides that."""
    if entry.kind != known.kind or entry.mode != known.mode or (known.inode and entry.group != known.group):
        return False
    if entry.kind == FILE:
        # A program can set an mtime back, but not a ctime. Renaming a directory moves neither of a file's.
        return (
            entry.size == known.size
            and entry.mtime == known.mtime
            and entry.ctime <= known.ctime
            and known.inode in (entry.inode, 0)
            and entry.digest in (known.digest, 0)
        )
    return entry.digest == known.digest if entry.kind == SYMLINK else entry.mtime == known.mtime


def is_inherited(change: Change) -> bool:
    """Whether a file came from DEST and is unchanged, so that this node has no say in its name."""
    if change.action is not Action.KEEP or not (was := change.was):
        return False
    return was.origin is Origin.FROM_DEST and not was.is_in_doubt


def diff(
    entries: Iterable[Entry], index: Iterable[Known], prefix: bytes, has_lost: Callable[[Known], bool]
) -> Iterator[Change]:
    """A change for each entry, and for each path that PATH has lost. No file is read."""
    # Another directory that has taken the place of one that was staged in.
    swapped = NO_DIRECTORY
    for entry, known in spool.joined(spool.by_path(entries), rows_by_path(index)):
        was = None
        for row in _possible(known, entry):
            if entry and (entry.kind == DIRECTORY) == (row.entry.kind == DIRECTORY):
                was = row
            elif entry or has_lost(row):
                yield Change(Action.REMOVE, row.entry, row.name, row)
        if not entry:
            continue
        if not was:
            yield Change(Action.PUT, entry, prefix + entry.path)
            continue
        is_same = looks_the_same(entry, was.entry) and not was.is_in_doubt
        if entry.kind == DIRECTORY:
            if was.entry.inode not in (entry.inode, 0) and not is_below(entry.path, swapped):
                swapped = entry.path
        elif not was.entry.inode and is_below(entry.path, swapped):
            is_same = False
        yield Change(Action.KEEP if is_same else Action.PUT, entry, was.name, was)


def _possible(known: Known | None, entry: Entry | None) -> tuple[Known, ...]:
    """What DEST has under a name. After a save that is in doubt, that may be a directory or a file."""
    if not known or known.origin is Origin.REMOVED:
        return ()
    if not known.is_in_doubt:
        return (known,)
    if known.mode_before is not None:
        mode = known.mode_before if entry and entry.mode == known.entry.mode else NO_MODE
        known = replace(known, entry=replace(known.entry, mode=mode), mode_before=None)
    is_directory = known.entry.kind == DIRECTORY
    if not (others := [each for each in stamps_of(known) if (each.kind == DIRECTORY) != is_directory]):
        return (known,)
    last, alike = others[-1], [each for each in stamps_of(known) if each not in others]
    other = Entry(known.entry.path, last.kind, NO_MODE, last.size, last.mtime, 0, 0, last.digest)
    return replace(known, entry=other, stamps=others), replace(known, stamps=alike)


class Index:
    def __init__(self, spec: OutputSpec, attempt: Attempt, node: str) -> None:
        self._spec, self._dest = spec, os.path.realpath(attempt.dest_of(node))
        terms, place = attempt.terms, attempt.terms.nodes.index(node)
        self.prefix, self._aside = attempt.prefix_of_results(place), attempt.aside(place)
        self._keeps_removals = terms.is_archive and terms.resumes and len(terms.nodes) > 1
        own = key(os.fsencode(f"{spec.path}\0{attempt.dest_of(node)}\0{node}"))
        self._directory = f"{spec.scratch}/{layout.LEDGERS}"
        self._file = f"{self._directory}/index-{own:016x}"
        self.rows, self._written = Spool(Known), 0
        # Why the file is behind the rows, as on a full disk.
        self.unwritten: OSError | None = None
        # The mode of PATH itself, and the symlinks that came from DEST.
        self._umask = attempt.terms.umask
        self._usual_mode = 0o777 & ~self._umask if attempt.is_run else None
        self.mode = self._usual_mode
        self.links, self._has_aside = set[int](), False
        if not self.reload():
            with contextlib.suppress(OSError, ScratchError):
                self._written, rows = legacy.ledger(f"{self._directory}/out-{own:016x}")
                self._take(rows)

    def reload(self) -> bool:
        """Reads the stored index, as COMMAND may itself stage out PATH. False if it cannot be read."""
        with contextlib.suppress(OSError, ScratchError):
            if (header := spool.read_header(self._file, IndexHeader)).written > self._written:
                self._take(spool.read_rows(self._file, Known))
                self._written, self.mode = header.written, header.mode or self._usual_mode
            return True
        return False

    def _take(self, rows: Iterable[Known]) -> None:
        links = set()

        def noted(row: Known) -> Known:
            if row.entry.kind == SYMLINK and row.origin is Origin.FROM_DEST:
                links.add(link_key(row.entry.path, row.entry.link))
            elif row.origin is Origin.ASIDE:
                self._has_aside = True
            return row

        self.rows, self.links = Spool(Known, map(noted, rows)), links

    def replace(self, rows: Iterable[Known]) -> None:
        self._take(rows)
        if not (self.rows or self._written) and self.mode == self._usual_mode:
            return
        self._written, self.unwritten = time.time_ns(), None
        try:
            os.makedirs(self._directory, 0o700, exist_ok=True)
            spool.write(self._file, IndexHeader(self._written, self.mode), self.rows, durable=False)
        except OSError as error:
            self.unwritten = error

    def begin_command(self) -> None:
        """Takes note of what has been staged in from DEST. What was set aside gets another try."""
        if self._has_aside:
            self._take(map(self._unsettled, self.rows))
        self.add_staged_in()

    def _unsettled(self, row: Known) -> Known:
        if row.origin is not Origin.ASIDE:
            return row
        return Known(row.entry, self.prefix + row.entry.path, Origin.FROM_DEST, stamps=[], is_in_doubt=True)

    def add_staged_in(self, as_of: int = 0, aliases: Mapping[bytes, bytes] | None = None) -> None:
        """Adds the files that were staged in from DEST since the index was written.

        They were all still unchanged `as_of` that time. `aliases` has the path of some names."""
        new_ones = [origin for origin in origins.read_all(self._spec.scratch) if origin.when > self._written]
        for origin in sorted(filter(self.is_from_dest, new_ones), key=lambda origin: origin.when):
            named = self._named(staged_entries(self._spec, origin, as_of), aliases or {})
            rows = spool.in_order(Known, named, lambda row: spool.order(row.entry.path))
            pairs = spool.joined(rows_by_path(rows), rows_by_path(self.rows))
            self._take(row for new, old in pairs if (row := new or old))
            self._written = origin.when

    def _named(self, staged: Iterable[Entry], aliases: Mapping[bytes, bytes]) -> Iterator[Known]:
        replaced = set(aliases.values())
        for entry in staged:
            if (name := self.prefix + entry.path) in aliases:
                yield Known(replace(entry, path=aliases[name]), name, Origin.FROM_DEST)
            elif entry.path not in replaced:
                yield Known(entry, name, Origin.FROM_DEST)

    def adopt(self, entries: Iterable[Entry], aliases: Mapping[bytes, bytes] | None = None) -> None:
        """Takes these entries for inputs, wherever they came from. `aliases` has the path of some names."""
        names = {path: name for name, path in (aliases or {}).items()}

        def adopted(entry: Entry, known: Known | None) -> Known:
            if known and known.origin is Origin.FROM_DEST and entry.path not in names:
                return Known(entry, known.name, Origin.FROM_DEST, stamps=stamps_of(known))
            name = names.get(entry.path, self.prefix + entry.path)
            return Known(entry, name, Origin.FROM_DEST, is_foreign=True)

        pairs = spool.joined(spool.by_path(entries), rows_by_path(self.rows))
        self._take(adopted(entry, known) for entry, known in pairs if entry)

    def is_from_dest(self, origin: origins.Origin) -> bool:
        copy, top = _copy_and_top(self._spec, origin)
        if paths.is_within(copy, top):
            return os.path.realpath(os.path.join(self._dest, os.path.relpath(copy, top))) == origin.source
        source = os.path.join(origin.source, os.path.relpath(top, copy))
        return paths.is_within(top, copy) and os.path.realpath(source) == self._dest

    def begin_run(self, entries: Iterable[Entry], began: int, digest: Callable[[Entry], int]) -> bool:
        """What PATH lacks already is not COMMAND's removal. True if PATH holds files that DEST has not."""
        is_seeded = False

        def rows() -> Iterator[Known]:
            nonlocal is_seeded
            for change in diff(entries, self.rows, self.prefix, lambda _: False):
                entry, was = change.entry, change.was
                is_seeded |= change.action is Action.PUT and entry.kind != DIRECTORY
                if was and change.action is Action.KEEP:
                    entry.is_unsure = was.entry.is_unsure
                    entry.digest = was.entry.digest or digest(entry)
                    yield replace(was, entry=entry, since=began)
                elif was and change.action is Action.PUT:
                    yield replace(was, since=began, is_in_doubt=True)

        self.replace(rows())
        return is_seeded

    def doubt(self, part: Iterable[Change]) -> None:
        """Marks a part's rows as in doubt, since its commit may be applied without this node hearing so."""

        def doubted(change: Change, known: Known | None) -> Known | None:
            entry = change.entry
            if change.action is Action.KEEP or change.is_put_back:
                return known
            if known and known.origin is Origin.REMOVED:
                return known
            if known and change.action is Action.REMOVE:
                return replace(known, is_in_doubt=True)
            stamps = [*stamps_of(known), stamp_of(entry)]
            if not known or known.name != change.name or known.entry.kind != entry.kind:
                known = Known(entry, change.name, Origin.OURS)
            usual = (0o777 if entry.kind == DIRECTORY else 0o666) & ~self._umask
            before = change.was.entry.mode if change.was else usual
            return replace(
                known,
                entry=replace(known.entry, mode=entry.mode),
                stamps=stamps,
                is_in_doubt=True,
                mode_before=None if before == entry.mode or entry.kind == SYMLINK else before,
            )

        self.replace(self._updated(part, doubted))

    def settle(self, part: Iterable[Change], outcome: Outcome) -> None:
        """Updates a part's rows, once its commit has been applied."""

        def settled(change: Change, known: Known | None) -> Known | None:
            entry, was, name = change.entry, change.was, key(change.name)
            if name in outcome.unsaved or (outcome.is_partial and entry.kind == DIRECTORY):
                return known
            if change.action is Action.REMOVE and self._keeps_removals:
                return Known(entry, change.name, Origin.REMOVED)
            if change.action is Action.REMOVE:
                return known if outcome.is_partial else None
            if change.is_put_back:
                return Known(entry, change.name, Origin.FROM_DEST, outcome.since)
            if name in outcome.aside:
                return Known(entry, b"%b/%b" % (self._aside, entry.path), Origin.ASIDE, outcome.since)
            if was and was.name == change.name and change.action is Action.KEEP and not was.is_in_doubt:
                # It may have gained or lost a name, which moves its ctime at DEST too.
                since = was.since if entry.ctime == was.entry.ctime else max(was.since, outcome.since)
                return replace(was, entry=entry, since=since)
            origin = Origin.ASIDE if is_below(change.name, self._aside) else Origin.OURS
            return Known(entry, change.name, origin, outcome.since)

        self.replace(self._updated(part, settled))

    def _updated(
        self, part: Iterable[Change], update: Callable[[Change, Known | None], Known | None]
    ) -> Iterator[Known]:
        for changes, known in spool.joined(spool.changes_by_path(part), rows_by_path(self.rows)):
            row = update(changes[-1], known) if changes else known
            if row:
                yield row

    def removals(self) -> Iterator[Change]:
        removed = (row for row in self.rows if row.origin is Origin.REMOVED) if self._keeps_removals else ()
        return (Change(Action.REMOVE, row.entry, row.name, row) for row in removed)

    def note_moved(self, entries: Iterable[Entry]) -> None:
        """stage-out --remove is about to delete these, which is no reason to remove them from DEST."""
        moved = Spool(int, map(self._moved_key, entries))
        with contextlib.suppress(OSError):
            spool.write(f"{self._directory}/moved-{os.urandom(6).hex()}", Header(), moved, durable=False)

    def was_moved(self) -> Callable[[Known], bool]:
        @functools.cache
        def moved() -> set[int]:
            files = glob.glob(f"{glob.escape(self._directory)}/moved-{'?' * 12}")
            return {each for file in files for each in spool.read_rows(file, int)}

        return lambda row: bool(moved()) and self._moved_key(row.entry) in moved()

    def note_sole_copy(self) -> None:
        """Notes that the archive now at DEST has files that this node will not pack again."""
        os.makedirs(self._directory, 0o700, exist_ok=True)
        os.close(os.open(self._sole_copy_mark(), os.O_WRONLY | os.O_CREAT, 0o600))

    def is_sole_copy(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.exists(self._sole_copy_mark())
        return False

    def _sole_copy_mark(self) -> str:
        fresh.refresh(os.fsencode(self._dest))
        found = os.stat(self._dest)
        version = os.fsencode(f"{self._dest}\0{found.st_size}\0{found.st_mtime_ns}")
        return f"{self._directory}/sole-{key(version):016x}"

    def _moved_key(self, entry: Entry) -> int:
        return key(b"%b/%b" % (os.fsencode(self._dest), entry.path))


def rows_by_path(rows: Iterable[Known]) -> Iterator[tuple[bytes, Known]]:
    return ((row.entry.path, row) for row in rows)


def _copy_and_top(spec: OutputSpec, origin: origins.Origin) -> tuple[str, str]:
    copy, top = os.path.join(os.path.realpath(spec.scratch), origin.copy), os.path.realpath(spec.full_path)
    return os.path.normpath(copy), top if os.path.isdir(top) else os.path.dirname(top)


def staged_items(spec: OutputSpec, origin: origins.Origin) -> Iterator[tuple[bytes, manifest.Entry, int]]:
    """Of what one stage-in brought into PATH: each path, the source's entry, and a directory's inode."""
    copy, top = map(os.fsencode, _copy_and_top(spec, origin))
    if paths.is_within(os.fsdecode(copy), os.fsdecode(top)) or is_below(top, copy):
        for item, inode in origin.entries():
            if is_below(path := b"%b/%b" % (copy, item.path) if item.path else copy, top):
                yield path[len(top) + 1 :], item, inode


def staged_entries(spec: OutputSpec, origin: origins.Origin, as_of: int = 0) -> Iterator[Entry]:
    for path, item, inode in staged_items(spec, origin):
        if item.kind == SYMLINK:
            text = bytes(item.link_text)
            yield Entry(path, SYMLINK, 0o777, len(text), item.mtime_ns, 0, 0, key(text), text)
        else:
            kind = FILE if item.kind == HARDLINK else item.kind
            yield Entry(path, kind, item.mode, item.size, item.mtime_ns, as_of or origin.when, inode)
