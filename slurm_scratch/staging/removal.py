"""stage-out --remove: deletes only what is proven to be at DEST, and has not changed since."""

import contextlib
import os

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import descriptors, parallel, processes
from slurm_scratch.staging.copying import same_contents
from slurm_scratch.staging.destination import Destination
from slurm_scratch.staging.export import Plan
from slurm_scratch.staging.manifest import DIRECTORY, SYMLINK, Entry, Manifest
from slurm_scratch.staging.walk import Tally


def remove_saved(plan: Plan, destination: Destination | None) -> Tally:
    """Returns what had to stay. With no `destination` to read back, the caller has checked every block."""
    output, kept = plan.output, Tally()
    source, busy = output.tree, processes.open_for_writing()

    def verified(entry: Entry) -> tuple[Entry, bool]:
        with contextlib.suppress(ScratchError, OSError):
            if os.path.join(source.real_path, entry.path) in busy:
                return entry, False
            if entry.kind == SYMLINK:
                return entry, not destination or destination.has_link(plan.rename(entry))
            # Removing one name of a file moves its ctime, so that is read again.
            now = source.refreshed(entry)
            if (now.size, now.mtime_ns) == (entry.size, entry.mtime_ns):
                if destination:
                    return now, same_contents(source, now, destination, plan.name(entry), output.meter)
                return now, now.ctime_ns == entry.ctime_ns
        return entry, False

    def remove(entry: Entry, is_verified: bool) -> None:
        try:
            found = os.stat(entry.path, dir_fd=source.top.fd, follow_symlinks=source.follow)
            is_same = (found.st_mtime_ns, found.st_ctime_ns) == (entry.mtime_ns, entry.ctime_ns)
            is_same = is_same or (found.st_ino in unlinked and found.st_mtime_ns == entry.mtime_ns)
            if not is_verified or not is_same:
                kept.add(f"{source.describe(entry.path)}, which is in use or has changed")
                return
            parent, name = os.path.split(entry.path)
            directory = descriptors.below(source.top, parent, None)
            os.unlink(name, dir_fd=directory.fd)
            if found.st_nlink > 1:
                unlinked.add(found.st_ino)
        except FileNotFoundError:
            pass
        except OSError as error:
            kept.add(f"{source.describe(entry.path)}: {explain(error)}")

    unlinked: set[int] = set()
    files = (entry for entry in output.manifest if entry.kind != DIRECTORY)
    workers = parallel.workers_for(destination.root.fd) if destination else 1
    # Every name of a file is verified before the first is removed.
    outcomes = Manifest(keep_numbers=True)
    for entry, is_verified in parallel.ordered(verified, files, min(16, workers)):
        outcomes.add(entry._replace(owner=is_verified))
    for entry in outcomes:
        remove(entry, bool(entry.owner))
        output.meter.advance(0)
    for entry in reversed(output.manifest):
        if entry.kind == DIRECTORY and (entry.path or not output.is_scratch):
            with contextlib.suppress(OSError):
                os.rmdir(os.path.join(source.real_path, entry.path))
    return kept
