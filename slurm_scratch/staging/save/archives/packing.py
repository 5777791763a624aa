"""A node's part in saving to an archive, which is made anew from all that PATH holds."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.descriptors import if_supported
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.archives import pack, reading
from slurm_scratch.staging.save.archives.pack import Pack
from slurm_scratch.staging.save.attempt import Attempt, remove_tree
from slurm_scratch.staging.save.contents import Unreadable, digest_of
from slurm_scratch.staging.save.cut import Cut
from slurm_scratch.staging.save.dest import Dest, is_full, key, make_directories
from slurm_scratch.staging.save.formats import Action, Change, Entry, Known, Origin
from slurm_scratch.staging.save.index import Index, is_inherited
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import Stage, StagedFile
from slurm_scratch.staging.save.upload import Uploaded


class Holdings:
    """What one node is to pack."""

    def __init__(self, cut: Cut, index: Index, attempt: Attempt) -> None:
        self._cut, self._attempt, self.changes = cut, attempt, Spool(Change)
        self.has_changes = bool(cut.listing.problems) or cut.new_mode is not None
        # A PATH that is empty, or of which the patterns leave nothing, is no reason to replace an archive.
        self.is_void = not cut.listing.problems
        # Whether the older archive has files that a directory would have kept.
        self.keeps_older = index.is_sole_copy() or (cut.listing.is_empty and any(map(is_own, index.rows)))
        for change in spool.merged_by_path(cut.changes(), index.removals()):
            if change.action is not Action.REMOVE:
                self._note_held(change)
            elif change.was and change.was.origin is not Origin.REMOVED:
                self._note_removed(change.was)
            self.changes.add(change)

    def _note_held(self, change: Change) -> None:
        entry, was = change.entry, change.was
        self.is_void = False
        if was and change.action is Action.KEEP:
            entry.digest = self._cut.digest(entry) if self._cut.must_compare(change) else was.entry.digest
            if entry.digest == was.entry.digest:
                change.is_put_back, change.action = is_inherited(change), Action.PUT
                return
        change.action, self.has_changes = Action.PUT, True

    def _note_removed(self, was: Known) -> None:
        terms = self._attempt.terms
        self.has_changes = True
        if self._attempt.is_run:
            self.is_void = False
            self.keeps_older |= not terms.mirrors or (terms.is_filtered and was.since <= terms.began)


def is_own(row: Known) -> bool:
    """Whether a file is in the archive only for as long as this node packs it."""
    return row.origin is Origin.OURS or (row.origin is Origin.FROM_DEST and row.name != row.entry.path)


def path_in(generation: str, node: str) -> bytes:
    return os.fsencode(f"{generation}/pack-{node}")


def rescued_name(attempt: Attempt, place: int) -> bytes:
    return b"%b/%b" % (attempt.aside(place), os.path.basename(attempt.archive_name(place)))


class _CannotOpen(ScratchError):
    """Nothing of the file has been packed, so the pack can go on without it."""


class Packing:
    def __init__(self, cut: Cut, dest: Dest, place: int, meter: Meter) -> None:
        self._cut, self._dest, self._attempt, self._place, self._meter = cut, dest, dest.attempt, place, meter
        self._keeps_links = True

    def upload(self, generation: str, changes: Iterable[Change]) -> tuple[Spool[Change], Uploaded]:
        nodes = self._attempt.terms.nodes
        is_last = not self._attempt.joins_packs or self._place == len(nodes) - 1
        return self._write(path_in(generation, nodes[self._place]), changes, is_last)

    def is_in_archive(self, changes: Iterable[Change]) -> bool:
        """Whether DEST already has all of this, as after a commit that this node never heard of."""
        terms = self._attempt.terms
        if self._cut.listing.problems:
            return False
        archive, alias = self._attempt.dest_of(terms.nodes[self._place]), f".{terms.labels[self._place]}"
        try:
            members = reading.digests(archive, self._meter, with_directories=True)
            packed = {key(name): digest for name, digest in members}
        except (OSError, ScratchError, MemoryError):
            return False

        def is_packed(entry: Entry) -> bool:
            found = packed.get(key(entry.path)), packed.get(key(entry.path + os.fsencode(alias)))
            if entry.kind == DIRECTORY:
                return not entry.path or 0 in found
            return (digest := self._cut.digest(entry)) != 0 and digest in found

        return all(is_packed(change.entry) for change in changes if change.action is Action.PUT)

    def rescue(self, changes: Iterable[Change]) -> tuple[Spool[Change], Uploaded]:
        """Makes the node's own archive in rescued-*."""
        # When the rescues are joined, another node's file may take the name that a hard link refers to.
        self._keeps_links = not self._attempt.joins_packs
        name = rescued_name(self._attempt, self._place)
        directory, own = os.path.split(path := self._dest.path(name))
        private = directory + b"/%bpack" % TEMPORARY
        make_directories(directory)
        remove_tree(os.fsdecode(private))
        os.mkdir(private, 0o700)
        try:
            part, uploaded = self._write(made := private + b"/pack", changes, is_last=True)
            if uploaded.has_part:
                if os.path.lexists(path) and digest_of(path, self._meter) != digest_of(made, self._meter):
                    Stage(directory, self._dest, is_visible=True).make_way(own)
                os.rename(made, path)
        finally:
            remove_tree(os.fsdecode(private))
        located = (replace(each, upload=name) if each.action is Action.PUT else each for each in part)
        return Spool(Change, located), uploaded

    def _write(self, path: bytes, changes: Iterable[Change], is_last: bool) -> tuple[Spool[Change], Uploaded]:
        """Returns the changes that are in the pack."""
        part, unreadable, renamed, files, size = Spool(Change), Tally(), Tally(), 0, 0
        change, listing, allowed = None, self._cut.listing, 0o777
        if listing.found and listing.is_directory and not listing.is_scratch:
            allowed = _allowed_by(listing.found.st_mode, is_directory=True, has_other_group=False)
        try:
            with new_pack(path, self._attempt, self._meter, is_last) as packed:
                for change in changes:
                    if change.action is Action.PUT:
                        try:
                            allowed &= self._add(packed, change)
                        except _CannotOpen as error:
                            unreadable.add(str(error))
                            continue
                        files, size = files + (change.entry.kind == FILE), size + change.entry.size
                        if change.name != change.entry.path:
                            renamed.add(os.fsdecode(change.name))
                    part.add(change)
            narrow(path, allowed)
        except Changed as error:
            self._cut.spoil(change.entry.path if change else b"")
            return part, Uploaded(spoilt=str(error), has_part=False)
        except OSError as error:
            fault = self._dest.cannot_write(self._attempt.archive_name(self._place), error)
            return part, Uploaded(unwritable=fault, is_dest_full=is_full(error), has_part=False)
        problems = str(unreadable or listing.problems)
        return part, Uploaded(files, size, renamed.count, renamed.first, unreadable=problems)

    def _add(self, packed: Pack, change: Change) -> int:
        """Returns the bits that the archive's mode may have, if no one is to read more than in PATH."""
        entry, listing = change.entry, self._cut.listing
        try:
            file = self._cut.contents(entry) if entry.kind == FILE else None
            rules = acl.read(listing.source(entry)) if entry.kind == DIRECTORY else []
        except Unreadable as error:
            raise _CannotOpen(str(error)) from None
        except FileNotFoundError:
            raise Changed(f"{listing.describe(entry.path)} vanished while it was being copied") from None
        if (mode := file.plain_mode() if file else acl.plain_mode(entry.mode, rules)) != entry.mode:
            entry = replace(entry, mode=mode)
        if not file:
            packed.add(change.name, entry)
        elif not (self._keeps_links and packed.add_link(change.name, entry)):
            runs = pack.runs_in(file.blocks()) if entry.is_sparse else None
            packed.add(change.name, entry, self._counted(file.blocks()), runs)
            change.entry.digest = file.digest()
        self._meter.files += entry.kind == FILE
        return _allowed_by(entry.mode, entry.kind == DIRECTORY, entry.group is not None)

    def _counted(self, blocks: pack.Blocks) -> pack.Blocks:
        for offset, data in blocks:
            self._meter.advance(len(data))
            yield offset, data


@contextlib.contextmanager
def new_pack(path: bytes, attempt: Attempt, meter: Meter, is_last: bool) -> Iterator[Pack]:
    file, written = StagedFile(path, 0o666), 0

    def write(data: bytes) -> None:
        nonlocal written
        with meter.waiting_for("disk"):
            file.write(written, data)
        written += len(data)
        meter.advance(0)

    packed = Pack(attempt.terms.dest, write)
    try:
        yield packed
        packed.finish(is_last)
        file.finish(written, None, flush=True)
    except BaseException:
        with contextlib.suppress(Exception):
            packed.await_flush()
        file.discard()
        raise


def _allowed_by(mode: int, is_directory: bool, has_other_group: bool) -> int:
    may_read = mode & (mode << 2 if is_directory else 0o777) & 0o044
    if has_other_group:
        may_read = 0o044 if may_read == 0o044 else 0
    return 0o700 | may_read | may_read >> 1


def narrow(path: bytes, allowed: int) -> None:
    if (mode := stat.S_IMODE(os.stat(path).st_mode)) & ~allowed:
        with if_supported():
            os.chmod(path, mode & allowed)
