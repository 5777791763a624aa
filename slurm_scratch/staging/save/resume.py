"""Brings DEST back to PATH. That is a stage-in, after each node has cleared what is in its way."""

import contextlib
import fcntl
import functools
import glob
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import descriptors, manifest, origins
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK, SYMLINK
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.selection import Filter, with_parents
from slurm_scratch.staging.files.walk import Tally, Walk, join_hard_links
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save import index, spool, state, synced
from slurm_scratch.staging.save.attempt import SET_APART, Attempt, holds_results, remove_tree
from slurm_scratch.staging.save.contents import Contents, digest_of
from slurm_scratch.staging.save.cut import TICK, resolution
from slurm_scratch.staging.save.dest import Dest, key, stamp_of
from slurm_scratch.staging.save.formats import Action, Change, Entry, Listed, Stamp
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.open import open_source
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.staging.stage_in.target import try_lock, unlock, work_directory
from slurm_scratch.text import say

# What a killed copy may have left in DEST.
_TEMPORARIES = (TEMPORARY, b".scratch-probe.", b".scratch-names.")
# Another job, or the user, may be writing in DEST.
_TRIES = 10
# So many of the newest files get ctimes that differ, if they did at DEST. The rest may share one.
_TOLD_APART = 256


class Brought(NamedTuple):
    files: int = 0
    bytes: int = 0
    # Files that an earlier release left at DEST, although COMMAND had removed them.
    left_out: int = 0


class _State(OnDisk):
    """The files of DEST that are its state, each for the nodes that are to have it."""

    def __init__(
        self, attempt: Attempt, node: str, name: str, follow_symlinks: bool, only_listed: bool
    ) -> None:
        super().__init__(attempt.dest_of(node), follow_symlinks)
        self.name, self._dest, self._only_listed = name, Dest(attempt), only_listed
        self._prefix, self.left_out = attempt.prefixes[attempt.terms.nodes.index(node)], 0
        self._listed: set[int] = set()
        self._special: dict[bytes, Listed] = {}
        for row in state.rows(state.path_of(attempt)) if attempt.terms.resumes else ():
            self._listed.add(key(row.name))
            if row.path or row.removed:
                self._special[row.name] = row

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[manifest.Entry]:
        def is_left_out(path: bytes) -> bool:
            is_ours = SET_APART.fullmatch(path) or os.path.basename(path).startswith(_TEMPORARIES)
            return bool(is_ours) or wanted.excludes(path)

        self.left_out = 0
        found = with_parents(Walk(self.tree, prune=is_left_out), self._is_wanted)
        return join_hard_links(map(self._owned, found))

    def _is_wanted(self, entry: manifest.Entry) -> bool:
        row = self._special.get(name := self._prefix + entry.path)
        digest = key(entry.link_text) if entry.kind == SYMLINK else 0
        if (
            row
            and row.removed
            and self._dest.has(Stamp(entry.kind, entry.size, entry.mtime_ns, digest), row.removed)
        ):
            self.left_out += entry.kind != DIRECTORY
            return False
        return not (self._only_listed and entry.path) or key(name) in self._listed

    def _owned(self, entry: manifest.Entry) -> manifest.Entry:
        if not (row := self._special.get(self._prefix + entry.path)) or not row.path or self._prefix:
            return entry
        return entry._replace(owner=row.place, detail=None if entry.kind == FILE else entry.detail)


def _open(attempt: Attempt, node: str, name: str, follow_symlinks: bool) -> Any:
    if not attempt.terms.is_archive:
        return _State(attempt, node, name, follow_symlinks, attempt.terms.lists_results)
    source = open_source(attempt.dest_of(node), extract=True, follow_symlinks=False)
    source.name = name
    return source


def has_files(attempt: Attempt) -> bool:
    holds_some = os.path.isfile if attempt.terms.is_archive else holds_results
    found = {node: holds_some(attempt.dest_of(node)) for node in _one_for_each_dest(attempt)}
    if any(found.values()) and (
        missing := [node for node in found if not os.path.exists(attempt.dest_of(node))]
    ):
        raise ScratchError(
            f"there is no {attempt.dest_of(missing[0])} to resume from, though other nodes have theirs",
            "rename the directories after this job's nodes, in their order; or make that one, empty",
        )
    return any(found.values())


def _one_for_each_dest(attempt: Attempt) -> Sequence[str]:
    return attempt.terms.nodes if paths.NODE in attempt.terms.dest else attempt.terms.nodes[:1]


def bring(
    agents: Agents,
    config: Config,
    spec: OutputSpec,
    attempt: Attempt,
    given: StageInOptions,
    left_out: Sequence[str] = (),
) -> Brought:
    """`left_out` are patterns. Under --here, a file that keeps changing is left out too."""
    directory, name = os.path.split(spec.path)

    def for_node(node: str) -> Brought:
        exclude, seen = list(left_out), set()
        for tries_left in reversed(range(_TRIES)):
            # Each try has workers of its own, which no thread of a failed one can reach.
            own = agents.only([node]) if paths.NODE in attempt.terms.dest else agents.channel()
            source = own.here(
                "opening DEST", functools.partial(_open, attempt, node, name, given.follow_symlinks)
            )
            options = StageInOptions(directory or None, given.via, exclude=exclude)
            try:
                staged = StageIn(own, spec.scratch, config, options).stage_source(source)
                break
            except Changed as error:
                if not tries_left:
                    raise
                if error.path in seen and attempt.terms.is_here:
                    say(f"{error.path} keeps changing, so COMMAND's directory will not have it")
                    exclude.append(pattern_for(error.path, source.label))
                seen.add(error.path)
        return Brought(staged.files, staged.bytes, source.left_out if isinstance(source, _State) else 0)

    each = list(parallel.ordered(for_node, _one_for_each_dest(attempt), config.staging.readers))
    return Brought(*map(sum, zip(*each, strict=True)))


def pattern_for(path: str, directory: str) -> str:
    return f"/{glob.escape(os.path.relpath(path, directory))}"


class Cleared(NamedTuple):
    # Inputs that were deleted, and other files that were moved to `directory`.
    inputs: str = ""
    others: str = ""
    directory: str = ""


class Resumer(Worker):
    """On a channel where `Saver.open` has been called."""

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._saver, self._opened = node.worker(Saver), 0
        self._locks: dict[str, descriptors.Handle] = {}

    def expect_inputs(self) -> None:
        """What comes into PATH from now on has been staged by this run."""
        time.sleep(TICK / 1e9)
        self._opened = time.time_ns() - TICK

    def take_turn(self, spec: OutputSpec) -> None:
        """On the first node, so that one `run` at a time prepares a PATH."""
        self._locks["turn"] = lock = work_directory(spec.scratch, f"/turn/{spec.path}")
        while not try_lock(lock):
            self.node.meter.advance(0)
            time.sleep(0.05)

    def enter(self) -> bool:
        """Makes PATH. False if the COMMAND of another `run` is at work in it."""
        spec = self._saver.spec
        try:
            if not os.path.lexists(spec.full_path):
                descriptors.below(descriptors.open_directory(spec.scratch), spec.path)
        except OSError as error:
            raise ScratchError(f"cannot make {spec.full_path}: {explain(error)}") from None
        self._locks["use"] = lock = work_directory(spec.scratch, f"/use/{spec.path}")
        is_alone = try_lock(lock)
        fcntl.flock(lock.fd, fcntl.LOCK_SH)
        return is_alone

    def clear(self, is_exact: bool) -> Cleared:
        """Takes away what DEST has another version of and, if `is_exact`, what DEST does not have."""
        saver, meter = self._saver, self.node.meter
        if not os.path.isdir(saver.spec.full_path):
            raise ScratchError(f"cannot resume into {saver.spec.full_path}, which is not a directory")
        listing, dest = Listing(saver.spec, meter), Dest(saver.attempt)
        inputs, others, doomed, kept = Tally(), Tally(), Spool(Entry), Spool(Change)
        pairs = spool.joined(((entry.path, entry) for entry in listing), self._staged())
        judged = dest.each(lambda pair: self._judge(dest, listing, *pair, is_exact), pairs)
        if saver.attempt.terms.is_archive:
            judged = self._unpacked(judged)
        for entry, is_input in filter(None, judged):
            doomed.add(entry)
            if entry.kind != DIRECTORY:
                (inputs if is_input else others).add(listing.describe(entry.path))
            if not is_input:
                kept.add(Change(Action.PUT, entry, saver.attempt.prefixes[saver.place] + entry.path))
        if listing.problems:
            raise ScratchError(str(listing.problems))
        top = saver.attempt.aside(saver.place) + b".in-the-way"
        if others:
            saver.copy_apart(top, listing, kept)
        for entry in reversed(doomed):
            os.chmod(
                directory := os.path.dirname(listing.source(entry)),
                stat.S_IMODE(os.stat(directory).st_mode) | 0o700,
            )
            if entry.kind != DIRECTORY:
                os.unlink(listing.source(entry))
            elif not os.listdir(listing.source(entry)):
                os.rmdir(listing.source(entry))
        return Cleared(str(inputs), str(others), dest.describe(top))

    def _unpacked(self, judged: Iterator[tuple[Entry, bool] | None]) -> Iterator[tuple[Entry, bool] | None]:
        """What an earlier `run` of this job packed, and has not changed since, needs no keeping."""
        saved = ((row.entry.path, row) for row in self._saver.index.rows)
        for found, row in spool.joined(((each[0].path, each) for each in judged if each), saved):
            if found and row and not row.is_in_doubt and index.looks_the_same(found[0], row.entry):
                yield found[0], True
            else:
                yield found

    def _staged(self) -> Iterator[tuple[bytes, Entry]]:
        spec = self._saver.spec
        entries = (
            entry for origin in origins.read_all(spec.scratch) for entry in index.staged_entries(spec, origin)
        )
        latest_first = spool.in_order(Entry, entries, lambda entry: (spool.order(entry.path), -entry.ctime))
        return ((entry.path, entry) for entry in latest_first)

    def _judge(
        self, dest: Dest, listing: Listing, entry: Entry | None, staged: Entry | None, is_exact: bool
    ) -> tuple[Entry, bool] | None:
        """None if it may stay. Otherwise the entry, and whether it is an input that has not changed."""
        if not entry:
            return None
        name = self._saver.index.prefix + entry.path
        is_input = 0 < self._opened <= entry.ctime or bool(
            staged and index.looks_the_same(entry, replace(staged, inode=0))
        )
        if dest.attempt.terms.is_archive:
            return entry, is_input
        if not (found := dest.stamp(name, dest.stat(name))):
            return (entry, is_input) if is_exact or dest.obstacle(name) else None
        if entry.kind != FILE or found.kind != FILE:
            return None if dest.has(found, stamp_of(entry)) else (entry, is_input)
        if is_input and dest.has(found, stamp_of(entry)):
            return None
        contents = Contents(entry, listing.source(entry), listing.describe(entry.path), self.node.meter)
        return None if found.size == entry.size and contents.is_at(dest.path(name)) else (entry, is_input)

    def adopt(self) -> None:
        """After the stage-in: gives this node's own files their paths, and all files their order."""
        saver, top = self._saver, os.fsencode(self._saver.spec.full_path)
        rows = (
            [row for row in state.rows(state.path_of(saver.attempt)) if row.path]
            if self._is_resuming()
            else []
        )
        aliases, is_archive = (
            {row.name: row.path for row in rows if row.place == saver.place},
            saver.attempt.terms.is_archive,
        )
        _order_ctimes(top, self._times())
        if is_archive and (saver.spec.include or saver.spec.exclude):
            self._note_unwanted({row.name: row.path for row in rows})
        for row in rows:
            if os.path.lexists(own := os.path.join(top, row.name.removeprefix(saver.index.prefix))):
                if row.name in aliases:
                    remove_tree(os.fsdecode(os.path.join(top, row.path)))
                    os.rename(own, os.path.join(top, row.path))
                elif is_archive:
                    os.unlink(own)
        if is_archive:
            saver.index.replace(())
            saver.index.adopt(Listing(saver.spec, self.node.meter), aliases)
        else:
            saver.index.add_staged_in(as_of=time.time_ns(), aliases=aliases)

    def _note_unwanted(self, aliases: dict[bytes, bytes]) -> None:
        """What the patterns leave out will not be in the next archive."""
        from slurm_scratch.staging.save import archive

        saver, meter = self._saver, self.node.meter
        wanted = {key(entry.path) for entry in Listing(saver.spec, meter)}
        with contextlib.suppress(ScratchError):  # It may be an archive of another kind.
            names = archive.names_in(saver.attempt.dest_of(self.node.name), meter)
            if all(key(aliases.get(name, name)) in wanted for name in names):
                return
        saver.index.note_sole_copy()

    def _times(self) -> Iterator[tuple[int, int, bytes]]:
        """The ctime and mtime that each file has at DEST, and its path. An archive has only the mtime."""
        saver = self._saver
        if saver.attempt.terms.is_archive:
            files = (entry for entry in Listing(saver.spec, self.node.meter) if entry.kind == FILE)
            return ((entry.mtime, entry.mtime, entry.path) for entry in files)
        from_dest = filter(saver.index.is_from_dest, origins.read_all(saver.spec.scratch))
        latest = max(from_dest, key=lambda origin: origin.when, default=None)
        items = index.staged_items(saver.spec, latest) if latest else ()
        return (
            (item.ctime_ns, item.mtime_ns, path) for path, item, _ in items if item.kind in (FILE, HARDLINK)
        )

    def _is_resuming(self) -> bool:
        return self._saver.attempt.terms.resumes and self._saver.sees(state.path_of(self._saver.attempt))

    def begin(self) -> bool:
        """Just before COMMAND. True if PATH holds files that DEST has not."""
        saver, meter = self._saver, self.node.meter
        saver.index.reload()
        saver.index.add_staged_in()
        listing = saver.cut.list_again(meter)

        def digest(entry: Entry) -> int:
            if entry.kind != FILE or not saver.cut.distrusts_times:
                return entry.digest
            return digest_of(listing.source(entry), meter)

        saver.index.mode = stat.S_IMODE(listing.found.st_mode) if listing.found else None
        is_seeded = saver.index.begin_run(listing, saver.attempt.terms.began, digest)
        terms = saver.attempt.terms
        if len(terms.nodes) > 1 and (terms.resumes or terms.is_here):
            synced.note_resume(saver.spec, saver.index, listing, time.time_ns())
        if saver.index.rows:  # So that a change from now on gives another time.
            time.sleep(resolution(os.stat(listing.top).st_ctime_ns) / 1e9)
        return is_seeded

    def end_turn(self) -> None:
        if lock := self._locks.pop("turn", None):
            unlock(lock)

    def close(self) -> None:
        while self._locks:
            unlock(self._locks.popitem()[1])


def _order_ctimes(top: bytes, files: Iterator[tuple[int, int, bytes]]) -> None:
    """Some programs resume from the file with the newest ctime."""
    ordered = Spool(tuple[int, int, bytes], spool.in_order(tuple[int, int, bytes], files, lambda item: item))
    last_times, last_ctime = (0, 0), 0
    for left, (ctime, mtime, path) in zip(range(len(ordered), 0, -1), ordered, strict=True):
        with contextlib.suppress(FileNotFoundError):
            os.utime(file := b"%b/%b" % (top, path), ns=(mtime, mtime))
            if left <= _TOLD_APART:
                while (
                    (now := os.stat(file).st_ctime_ns) <= last_ctime
                    and (ctime, mtime) != last_times
                    and now % 10**9
                ):
                    time.sleep(0.001)
                    os.utime(file, ns=(mtime, mtime))
                last_times, last_ctime = (ctime, mtime), now
