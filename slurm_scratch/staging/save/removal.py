"""stage-out --remove: deletes only what is proven to be at DEST, and has not changed since."""

import contextlib
import os

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import descriptors, open_files
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.save.archives import reading
from slurm_scratch.staging.save.cut import Cut
from slurm_scratch.staging.save.dest import Dest, key, stamp_of
from slurm_scratch.staging.save.formats import Change, Entry
from slurm_scratch.staging.save.index import is_inherited
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spool import Spool

_MOST_READERS = 16


class Remover(Worker):
    def remove(self, can_read_back: bool) -> str:
        """Returns what had to stay. If this node cannot read DEST, the caller has checked every block."""
        saver = self.node.worker(Saver)
        cut, index, listing = saver.cut, saver.index, saver.cut.listing
        kept, unlinked = Tally(), set[int]()
        # All are verified before any is removed, since removing one name of a file moves its ctime.
        verified = _verified(cut, Dest(saver.attempt) if can_read_back else None, kept, self.node)
        index.note_moved(verified)
        if saver.attempt.terms.is_archive and verified:
            index.note_sole_copy()
        for entry in reversed(verified):
            try:
                if not _remove_if_unchanged(listing, entry, unlinked, has_kept=bool(kept)):
                    kept.add(f"{listing.describe(entry.path)}, which has changed")
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                kept.add(f"{listing.describe(entry.path)}: {explain(error)}")
            self.node.meter.advance(0)
        if listing.is_directory and not listing.is_scratch:
            with contextlib.suppress(OSError):
                os.rmdir(listing.top)
        index.replace(row for row in index.rows if os.path.lexists(listing.source(row.entry)))
        return str(kept)


def _verified(cut: Cut, dest: Dest | None, kept: Tally, node: NodeContext) -> Spool[Entry]:
    busy, packed = open_files.Writers(), None
    if dest and dest.attempt.terms.is_archive:
        members = reading.digests(dest.attempt.dest_of(node.name), node.meter)
        packed = {key(name): digest for name, digest in members}

    def is_saved(change: Change) -> bool:
        entry = change.entry
        if entry.kind == DIRECTORY:
            return True
        with contextlib.suppress(ScratchError, OSError):
            if cut.listing.source(entry) in busy:
                return False
            if not dest:
                return not is_inherited(change)
            if packed is not None:
                return packed.get(key(change.name)) == cut.digest(entry)
            found = dest.stamp_at(change.name)
            if entry.kind == SYMLINK:
                return dest.has(found, stamp_of(entry))
            return bool(found) and cut.contents(entry).is_at(dest.path(change.name))
        return False

    verified = Spool(Entry)
    workers = parallel.Growing(min(_MOST_READERS, dest.workers().count), _MOST_READERS) if dest else 1
    checked = parallel.ordered(lambda change: (change.entry, is_saved(change)), cut.present(), workers)
    for entry, is_proven in checked:
        if is_proven:
            verified.add(entry)
        else:
            kept.add(f"{cut.listing.describe(entry.path)}, which is in use or has changed")
    return verified


def _remove_if_unchanged(listing: Listing, entry: Entry, unlinked: set[int], has_kept: bool) -> bool:
    """`unlinked` has the inodes that have lost a name, and with it their ctime."""
    parent, _, name = entry.path.rpartition(b"/")
    directory = descriptors.below(descriptors.open_directory(listing.top), parent, None)
    found = os.stat(name, dir_fd=directory.fd, follow_symlinks=False)
    has_its_ctime = found.st_ctime_ns == entry.ctime or found.st_ino in unlinked
    if entry.source:  # What the link leads to is not PATH's to delete.
        if not (has_kept and entry.kind == DIRECTORY):
            os.unlink(name, dir_fd=directory.fd)
    elif entry.kind == DIRECTORY:
        with contextlib.suppress(OSError):
            os.rmdir(name, dir_fd=directory.fd)
    elif not (has_its_ctime and found.st_mtime_ns == entry.mtime):
        return False
    else:
        os.unlink(name, dir_fd=directory.fd)
        if found.st_nlink > 1:
            unlinked.add(found.st_ino)
    return True
