"""stage-out --remove: deletes only what is proven to be at DEST, and has not changed since."""

import contextlib
import os

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import descriptors, open_files
from slurm_scratch.staging.files.copying import same_contents
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_out.upload import Plan


def remove_saved(plan: Plan, destination: Destination | None) -> Tally:
    """Returns what had to stay. With no `destination` to read back, the caller has checked every block."""
    output, source = plan.output, plan.output.tree
    kept, unlinked = Tally(), set[int]()
    for entry in _verified(plan, destination, kept):
        try:
            if not _remove_if_unchanged(source, entry, unlinked):
                kept.add(f"{source.describe(entry.path)}, which has changed")
        except FileNotFoundError:
            pass
        except OSError as error:
            kept.add(f"{source.describe(entry.path)}: {explain(error)}")
        output.meter.advance(0)
    for entry in reversed(output.manifest):
        if entry.kind == DIRECTORY and (entry.path or not output.is_scratch):
            with contextlib.suppress(OSError):
                os.rmdir(os.path.join(source.real_path, entry.path))
    return kept


def _verified(plan: Plan, destination: Destination | None, kept: Tally) -> Manifest:
    """All are verified before any is removed, since removing one name of a file moves its ctime."""
    output, source, busy = plan.output, plan.output.tree, open_files.Writers()

    def is_saved(entry: Entry) -> bool:
        with contextlib.suppress(ScratchError, OSError):
            if os.path.join(source.real_path, entry.path) in busy:
                return False
            if not destination:
                return True
            if entry.kind == SYMLINK:
                return destination.has_link(plan.rename(entry))
            return same_contents(source, entry, destination, plan.name(entry), output.meter)
        return False

    files, verified = (entry for entry in output.manifest if entry.kind != DIRECTORY), Manifest()
    workers = min(16, parallel.workers_for(destination.root.fd)) if destination else 1
    for entry, is_proven in parallel.ordered(lambda entry: (entry, is_saved(entry)), files, workers):
        if is_proven:
            verified.add(entry)
        else:
            kept.add(f"{source.describe(entry.path)}, which is in use or has changed")
    return verified


def _remove_if_unchanged(source: Tree, entry: Entry, unlinked: set[int]) -> bool:
    """`unlinked` has the inodes that have lost a name, and with it their ctime."""
    found = os.stat(entry.path, dir_fd=source.top.fd, follow_symlinks=source.follow)
    is_touched = found.st_ctime_ns != entry.ctime_ns and found.st_ino not in unlinked
    if is_touched or found.st_mtime_ns != entry.mtime_ns:
        return False
    parent, name = os.path.split(entry.path)
    directory = descriptors.below(source.top, parent, None)
    os.unlink(name, dir_fd=directory.fd)
    if found.st_nlink > 1:
        unlinked.add(found.st_ino)
    return True
