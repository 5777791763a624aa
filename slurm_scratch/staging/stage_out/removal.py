"""stage-out --remove: deletes only what is proven to be at DEST, and has not changed since."""

import contextlib
import os

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors, open_files
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.stage_out.cut import Cut
from slurm_scratch.staging.stage_out.dest import Dest
from slurm_scratch.staging.stage_out.listing import Listing
from slurm_scratch.staging.stage_out.rows import FOLLOWED, INHERITED, Row, Table


def remove_saved(cut: Cut, saved: Table, dest: Dest | None, meter: Meter) -> Tally:
    """Returns what had to stay. With no `dest` to read back, the caller has checked every block."""
    listing, kept, unlinked = cut.listing, Tally(), set[int]()
    # All are verified before any is removed, since removing one name of a file moves its ctime.
    for row in reversed(_verified(cut, saved, dest, kept)):
        try:
            if not _remove_if_unchanged(listing, row, unlinked, has_kept=bool(kept)):
                kept.add(f"{listing.describe(row.path)}, which has changed")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            kept.add(f"{listing.describe(row.path)}: {explain(error)}")
        meter.advance(0)
    if listing.is_directory and not listing.is_scratch:
        with contextlib.suppress(OSError):
            os.rmdir(listing.top)
    return kept


def _verified(cut: Cut, saved: Table, dest: Dest | None, kept: Tally) -> Table:
    busy = open_files.Writers()

    def is_saved(row: Row) -> bool:
        if row.kind == DIRECTORY:
            return True
        with contextlib.suppress(ScratchError, OSError):
            if cut.listing.source(row) in busy:
                return False
            if not dest:
                return row.state != INHERITED
            # Opening each directory on the way makes an NFS client forget the file that was replaced.
            parent, _, name = row.name.rpartition(b"/")
            found = descriptors.lstat(descriptors.open_directory(dest.path(parent)), name)
            if row.kind == SYMLINK:
                return dest.has(row.name, found, row.size, row.stamp)
            return bool(found and found.st_size == row.size and cut.contents(row).is_at(dest.path(row.name)))
        return False

    verified, listed = Table(), (row for row in saved if row.is_present)
    workers = parallel.Growing(min(16, dest.workers().count), 16) if dest else 1
    for row, is_proven in parallel.ordered(lambda row: (row, is_saved(row)), listed, workers):
        if is_proven:
            verified.add(row)
        else:
            kept.add(f"{cut.listing.describe(row.path)}, which is in use or has changed")
    return verified


def _remove_if_unchanged(listing: Listing, row: Row, unlinked: set[int], has_kept: bool) -> bool:
    """`unlinked` has the inodes that have lost a name, and with it their ctime."""
    parent, _, name = row.path.rpartition(b"/")
    directory = descriptors.below(descriptors.open_directory(listing.top), parent, None)
    found = os.stat(name, dir_fd=directory.fd, follow_symlinks=False)
    if row.flags & FOLLOWED:  # What the link leads to is not PATH's to delete.
        if not (has_kept and row.kind == DIRECTORY):
            os.unlink(name, dir_fd=directory.fd)
    elif row.kind == DIRECTORY:
        with contextlib.suppress(OSError):
            os.rmdir(name, dir_fd=directory.fd)
    elif (found.st_ctime_ns != row.ctime and found.st_ino not in unlinked) or found.st_mtime_ns != row.mtime:
        return False
    else:
        os.unlink(name, dir_fd=directory.fd)
        if found.st_nlink > 1:
            unlinked.add(found.st_ino)
    return True
