"""The versions of an archive that an attempt's passes have made. Any other is older, or someone else's."""

import contextlib
import glob
import os
import stat

from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.dest import Dest, stamp_of
from slurm_scratch.staging.save.formats import Header, Stamp
from slurm_scratch.staging.save.plan import Part
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import REPLACED

# In the attempt's directory.
_FILE = "packed"
_PASSES_REMEMBERED = 8


def versions(directory: str) -> list[Stamp]:
    with contextlib.suppress(FileNotFoundError):
        return list(spool.read_rows(f"{directory}/{_FILE}", Stamp))
    return []


def note(dest: Dest, parts: list[Part], is_final: bool) -> None:
    """Stores the versions that are about to be committed, for later saves and the rescue."""
    attempt, earlier = dest.attempt, versions(dest.attempt.directory)
    if not parts or (is_final and not earlier):
        return
    made = [stamp_of(change.entry) for part in parts for change in part.changes]
    remembered = _PASSES_REMEMBERED * len(made)
    oldest, recent = earlier[:-remembered], earlier[-remembered:]
    # A node that had nothing to pack has left its archive as it was.
    names = set(map(attempt.archive_name, range(len(attempt.terms.nodes))))
    staying = [stamp for stamp in map(dest.stamp_at, names) if stamp and dest.has(stamp, *oldest)]
    spool.write(f"{attempt.directory}/{_FILE}", Header(), Spool(Stamp, staying + recent + made))


def is_as_left(dest: Dest, directory: str, place: int) -> bool:
    """Whether a node's archive is there and, if a pass has made one, no one has replaced it since."""
    found, made = dest.stat(name := dest.attempt.archive_name(place)), versions(directory)
    if not found or not stat.S_ISREG(found.st_mode):
        return False
    is_older = found.st_ctime_ns <= dest.attempt.terms.began
    return not made or is_older or dest.has(dest.stamp(name, found), *made)


def drop_superseded(dest: Dest) -> None:
    """While someone else's archive has the name, each pass goes to rescued-*. Only the last is needed."""
    attempt, made = dest.attempt, versions(dest.attempt.directory)
    if not attempt.terms.mirrors or attempt.terms.is_filtered:  # They may hold what is kept for good.
        return
    for place in range(len(attempt.terms.nodes)):
        top = dest.path(attempt.aside(place)) + REPLACED
        for path in glob.glob(glob.escape(top) + b"/*/*"):
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                if dest.has(Stamp(FILE, found.st_size, found.st_mtime_ns), *made):
                    os.unlink(path)
                    os.rmdir(os.path.dirname(path))
                    os.rmdir(top)
