"""A DEST that is one archive. Each node packs all that it holds, and the packs are joined into one file,
which is then the one change of an ordinary commit. What a directory would have kept apart goes in NAME.d/."""

import contextlib
import glob
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.descriptors import if_supported
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.save import access, contents, pack, spool
from slurm_scratch.staging.save.attempt import Attempt, remove_tree
from slurm_scratch.staging.save.contents import Unreadable
from slurm_scratch.staging.save.cut import Cut
from slurm_scratch.staging.save.dest import Dest, flush_one, is_full, key, make_directories, stamp_of
from slurm_scratch.staging.save.formats import Action, Change, Entry, Header, Known, Listed, Origin, Stamp
from slurm_scratch.staging.save.index import Index, is_inherited
from slurm_scratch.staging.save.pack import Pack
from slurm_scratch.staging.save.plan import Part
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import REPLACED, Stage, StagedFile
from slurm_scratch.staging.save.upload import Uploaded

# In an attempt's directory: the versions of the archive that its passes have made.
_OURS = "packed"


class Holdings:
    """What one node is to pack. Unlike a directory, an archive is made anew from all that PATH holds."""

    def __init__(self, cut: Cut, index: Index, attempt: Attempt) -> None:
        terms, self.changes = attempt.terms, Spool(Change)
        self.has_changes = bool(cut.listing.problems) or cut.new_mode is not None
        # A PATH that is empty, or of which the patterns leave nothing, is no reason to replace an archive.
        self.is_void = not cut.listing.problems
        # Whether the older archive has files that a directory would have kept.
        self.loses = index.is_sole_copy() or (cut.listing.is_empty and any(map(is_own, index.rows)))
        for change in spool.merged_by_path(cut.changes(), index.removals()):
            entry, was = change.entry, change.was
            if change.action is Action.KEEP and was:
                is_doubted = entry.is_unsure or was.entry.is_unsure or cut.distrusts_times
                entry.digest = cut.digest(entry) if is_doubted and entry.kind == FILE else was.entry.digest
                change.action = Action.KEEP if entry.digest == was.entry.digest else Action.PUT
            if change.action is Action.REMOVE and was and was.origin is not Origin.REMOVED:
                self.loses |= attempt.is_run and (
                    not terms.mirrors or (terms.is_filtered and was.since <= terms.began)
                )
            self.has_changes |= change.action is not Action.KEEP and not (
                was and was.origin is Origin.REMOVED
            )
            if change.action is not Action.REMOVE or (
                attempt.is_run and was and was.origin is not Origin.REMOVED
            ):
                self.is_void = False
            if change.action is Action.KEEP:
                change.action, change.is_put_back = Action.PUT, is_inherited(change)
            self.changes.add(change)


def is_own(row: Known) -> bool:
    """Whether it is in the archive only for as long as this node packs it."""
    return row.origin is Origin.OURS or (row.origin is Origin.FROM_DEST and row.name != row.entry.path)


def write(
    path: bytes,
    changes: Iterable[Change],
    cut: Cut,
    attempt: Attempt,
    meter: Meter,
    *,
    is_last: bool,
    links: bool = True,
) -> tuple[Spool[Change], Uploaded]:
    """One node's pack, and the changes that are in it. It goes on past a file that cannot be opened."""
    part, unreadable, renamed, files, size, readers = Spool(Change), Tally(), Tally(), 0, 0, 0o777
    change, listing = None, cut.listing
    if listing.found and listing.is_directory and not listing.is_scratch:
        readers = _allowed_by(listing.found.st_mode, is_directory=True, has_other_group=False)
    try:
        with _packing(path, attempt, meter, is_last) as packed:
            for change in changes:
                if change.action is Action.PUT:
                    try:
                        readers &= _add(packed, change, cut, links)
                    except _CannotOpen as error:
                        unreadable.add(str(error))
                        continue
                    meter.files += change.entry.kind == FILE
                    files, size = files + (change.entry.kind == FILE), size + change.entry.size
                    if change.name != change.entry.path:
                        renamed.add(os.fsdecode(change.name))
                part.add(change)
        _narrow(path, readers)
    except Changed as error:
        cut.spoil(change.entry.path if change else b"")
        return part, Uploaded(spoilt=str(error), has_part=False)
    except OSError as error:
        fault = Dest(attempt).cannot_write(name_of(attempt, attempt.terms.nodes[0]), error)
        return part, Uploaded(unwritable=fault, is_dest_full=is_full(error), has_part=False)
    return part, Uploaded(
        files, size, renamed.count, renamed.first, unreadable=str(unreadable or cut.listing.problems)
    )


class _CannotOpen(ScratchError):
    pass


@contextlib.contextmanager
def _packing(path: bytes, attempt: Attempt, meter: Meter, is_last: bool) -> Iterator[Pack]:
    file, written = StagedFile(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)), 0

    def write(data: bytes) -> None:
        nonlocal written
        with meter.waiting_for("disk"):
            file.write(written, data)
        written += len(data)
        meter.advance(0)

    try:
        yield (packed := Pack(attempt.terms.dest, write))
        packed.close(is_last)
        file.finish(written, None, flush=True)
    except BaseException:
        file.discard()
        raise


def _add(packed: Pack, change: Change, cut: Cut, links: bool) -> int:
    """Returns the bits that the archive's mode may have, if no one is to read more than in PATH."""
    entry, source = change.entry, cut.listing.source(change.entry)
    try:
        file = cut.contents(entry) if entry.kind == FILE else None
        if entry.kind != SYMLINK and entry.mode & 0o077 and (rules := acl.read(source)):
            entry = replace(entry, mode=acl.plain_mode(entry.mode, rules))
    except Unreadable as error:
        raise _CannotOpen(str(error)) from None
    except FileNotFoundError:
        raise Changed(f"{cut.listing.describe(entry.path)} vanished while it was being copied") from None
    if not file:
        packed.add(change.name, entry)
    elif not (links and packed.add_link(change.name, entry)):
        runs = pack.runs_in(file.blocks()) if entry.is_sparse else None
        packed.add(change.name, entry, cut.counted(file.blocks()), runs)
        change.entry.digest = file.digest()
    return _allowed_by(entry.mode, entry.kind == DIRECTORY, entry.group is not None)


def _allowed_by(mode: int, is_directory: bool, has_other_group: bool) -> int:
    may_read = mode & (mode << 2 if is_directory else 0o777) & 0o044
    if has_other_group:
        may_read = 0o044 if may_read == 0o044 else 0
    return 0o700 | may_read | may_read >> 1


def _narrow(path: bytes, allowed: int) -> None:
    if (mode := stat.S_IMODE(os.stat(path).st_mode)) & ~allowed:
        with if_supported():
            os.chmod(path, mode & allowed)


def _readers_of(packs: Iterable[bytes]) -> int:
    allowed = 0o777
    for path in packs:
        allowed &= os.stat(path).st_mode | 0o700
    return allowed


def is_one_for_all(attempt: Attempt) -> bool:
    return len(attempt.terms.nodes) > 1 and paths.NODE not in attempt.terms.dest


def name_of(attempt: Attempt, node: str) -> bytes:
    return os.fsencode(os.path.relpath(attempt.dest_of(node), attempt.root))


def pack_in(generation: str, node: str) -> bytes:
    return os.fsencode(f"{generation}/pack-{node}")


def join(generation: str, attempt: Attempt, meter: Meter) -> None:
    """Makes the first node's pack the whole archive."""
    packs = [pack_in(generation, node) for node in attempt.terms.nodes]
    first, allowed = packs[0], _readers_of(packs)
    if attempt.terms.can_extend:
        del packs[0]
    else:
        os.rename(first, first + b".first")
        packs[0] += b".first"
    with open(first, "ab" if attempt.terms.can_extend else "xb") as whole:
        for path in packs:
            with open(path, "rb") as file:
                while data := file.read(8 * BLOCK):
                    whole.write(data)
                    meter.advance(0)
            os.unlink(path)
    flush_one(first)
    _narrow(first, allowed)


def part_for(
    dest: Dest, directory: str, place: int, uploads: bytes, upload: bytes, loses: bool, meter: Meter
) -> Part:
    """The change that gives a finished archive its name. `directory` is the attempt's."""
    attempt, found = dest.attempt, os.stat(path := os.path.join(uploads, upload))
    name = name_of(attempt, attempt.terms.nodes[place])
    entry = Entry(
        os.path.basename(name),
        FILE,
        stat.S_IMODE(found.st_mode),
        found.st_size,
        found.st_mtime_ns,
        found.st_ctime_ns,
        0,
    )
    was, old = None, dest.stat(name)
    if old and stat.S_ISREG(old.st_mode):
        # It keeps the access that the older one had, less what its own files do not give.
        before = access.of(dest.path(name), old)
        is_narrowed = entry.mode & 0o066 != 0o066 & ~attempt.terms.umask
        access.give(path, before._replace(mode=before.mode & (entry.mode | 0o700 if is_narrowed else 0o7777)))
        if dest.has(dest.stamp(name, old), *_ours(directory)):
            was = Known(entry, name, Origin.OURS, attempt.terms.began + 1, _ours(directory))
        elif old.st_ctime_ns <= attempt.terms.began:
            was = Known(entry, name, Origin.OURS, 0, [Stamp(FILE, old.st_size, old.st_mtime_ns)])
        elif old.st_size == entry.size:  # A stage-out of the same files makes the same bytes.
            entry.digest = contents.digest_of(path, meter)
    return Part(place, [Change(Action.PUT, entry, name, was, upload, keeps_older=loses)])


def _ours(directory: str) -> list[Stamp]:
    with contextlib.suppress(FileNotFoundError):
        return list(spool.read_rows(f"{directory}/{_OURS}", Stamp))
    return []


def note_ours(dest: Dest, parts: list[Part], is_final: bool) -> None:
    """Before a pass is committed. Later saves, and the rescue, must know its archive from someone else's."""
    attempt, ours = dest.attempt, _ours(dest.attempt.directory)
    if is_final and not ours:
        return
    made = [stamp_of(change.entry) for part in parts for change in part.changes]
    # A node that had nothing to pack has left its archive as it was.
    there = (dest.stamp(name, dest.stat(name)) for name in _names(attempt))
    older = ours[: -8 * len(made)]
    staying = [stamp for stamp in there if stamp and dest.has(stamp, *older)]
    spool.write(f"{attempt.directory}/{_OURS}", Header(), Spool(Stamp, staying + ours[len(older) :] + made))


def _names(attempt: Attempt) -> set[bytes]:
    return {name_of(attempt, node) for node in attempt.terms.nodes}


def is_as_left(dest: Dest, directory: str, node: str) -> bool:
    """Whether a node's archive is there and, if a pass has made one, no one has replaced it since."""
    found, ours = dest.stat(name := name_of(dest.attempt, node)), _ours(directory)
    if not found or not stat.S_ISREG(found.st_mode):
        return False
    return (
        not ours or found.st_ctime_ns <= dest.attempt.terms.began or dest.has(dest.stamp(name, found), *ours)
    )


def drop_superseded(dest: Dest) -> None:
    """While someone else's archive has the name, each pass goes to rescued-*. Only the last is needed."""
    attempt, ours = dest.attempt, _ours(dest.attempt.directory)
    if not attempt.terms.mirrors or attempt.terms.is_filtered:  # They may hold what is kept for good.
        return
    for place in range(len(attempt.terms.nodes)):
        for path in glob.glob(glob.escape(top := dest.path(attempt.aside(place)) + REPLACED) + b"/*/*"):
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                if dest.has(Stamp(FILE, found.st_size, found.st_mtime_ns), *ours):
                    os.unlink(path)
                    os.rmdir(os.path.dirname(path))
                    os.rmdir(top)


def aliases(parts: Mapping[int, Iterable[Change]]) -> Iterator[Listed]:
    for place, changes in parts.items():
        renamed = (each for each in changes if each.action is Action.PUT and each.name != each.entry.path)
        yield from (Listed(change.name, change.entry.path, place) for change in renamed)


def rescued_name(attempt: Attempt, place: int) -> bytes:
    return b"%b/%b" % (attempt.aside(place), os.path.basename(name_of(attempt, attempt.terms.nodes[place])))


def rescue(
    changes: Iterable[Change], cut: Cut, dest: Dest, place: int, meter: Meter
) -> tuple[Spool[Change], Uploaded]:
    """One node's own archive in rescued-*. If it may yet be joined with others, it has no hard links."""
    attempt, name = dest.attempt, rescued_name(dest.attempt, place)
    private = dest.path(attempt.aside(place)) + b"/.scratch-tmp.pack"
    make_directories(os.path.dirname(private))
    remove_tree(os.fsdecode(private))
    os.mkdir(private, 0o700)
    try:
        part, uploaded = write(
            private + b"/pack", changes, cut, attempt, meter, is_last=True, links=not is_one_for_all(attempt)
        )
        if uploaded.has_part:
            if os.path.lexists(dest.path(name)) and contents.digest_of(
                dest.path(name), meter
            ) != contents.digest_of(private + b"/pack", meter):
                Stage(os.path.dirname(private), dest, is_visible=True).make_way(os.path.basename(name))
            os.rename(private + b"/pack", dest.path(name))
    finally:
        remove_tree(os.fsdecode(private))
    return Spool(
        Change, (replace(each, upload=name) if each.action is Action.PUT else each for each in part)
    ), uploaded


def join_rescues(path: bytes, parts: Mapping[int, Iterable[Change]], dest: Dest, meter: Meter) -> None:
    """`parts` have the nodes' changes, with their names settled."""
    rescued = {place: dest.path(rescued_name(dest.attempt, place)) for place in parts}
    with _packing(path, dest.attempt, meter, is_last=True) as packed:
        for place, changes in parts.items():
            packed.forget_links()
            with _read(os.fsdecode(rescued[place])) as members:
                for change in (each for each in changes if each.action is Action.PUT):
                    member, blocks = next(
                        each
                        for each in members
                        if os.fsencode(each[0].name) in (change.entry.path, change.was and change.was.name)
                    )
                    entry = replace(change.entry, mode=member.mode)
                    if not packed.add_link(change.name, entry):
                        packed.add(change.name, entry, blocks, pack.runs_of(member))
    _narrow(path, _readers_of(rescued.values()))


@contextlib.contextmanager
def _read(path: str) -> Iterator[Iterator[tuple[tarfile.TarInfo, pack.Blocks]]]:
    try:
        with pack.members(path) as members:
            yield members
    except (OSError, ScratchError):
        raise
    except Exception as error:  # Each of the libraries has errors of its own.
        raise ScratchError(f"{path} is damaged: {error or 'a member is missing'}") from None


def names_in(path: str, meter: Meter) -> Iterator[bytes]:
    """Of its files and links."""
    with _read(path) as members:
        for member, blocks in members:
            for _ in blocks:
                meter.advance(0)
            if not member.isdir():
                yield os.fsencode(member.name)


def digests(path: str, meter: Meter) -> dict[int, int]:
    """For stage-out --remove: by the key of its name, the digest of each file and link in an archive."""
    found: dict[int, int] = {}
    with _read(path) as members:
        for member, blocks in members:
            digest, link = contents.EMPTY, os.fsencode(member.linkname)
            for offset, data in blocks:
                digest = contents.add(digest, offset, data)
                meter.advance(0)
            digest = found.get(key(link), 0) if member.islnk() else key(link) if member.issym() else digest
            found[key(os.fsencode(member.name))] = digest
    return found
