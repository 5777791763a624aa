"""After an epilog: deletes a small tree there and then, and starts a sweep only if one has work to do."""

import os
import select
import time

from slurm_scratch import mounts
from slurm_scratch.config import Config
from slurm_scratch.jobs import background, history, parked, places, space, trash, tree
from slurm_scratch.jobs.records import Record
from slurm_scratch.lean import suppress

_MOST_FILES, _MOST_BYTES = 200, 16 << 20
# The longest that a job's end waits for the deletion, whatever the tree or the disk does.
_PATIENCE = 0.25
# Sweeps also retry rescues and find what ended jobs left, and a node may have no timer.
_SWEEP_EVERY = 60
# Its mtime is when an epilog last started a sweep.
_SWEPT = f"{places.RUN}/swept"


def after(config: Config, trashed: Record | None) -> None:
    """`trashed` is the job, if all that its epilog did was to put its directory in the trash."""
    with suppress(OSError):
        # A sweep that holds the trash's lock looks at the trash once more after releasing it.
        is_seen_to = trashed and (_delete_if_small(config.root, trashed) or places.is_locked("trash"))
        if is_seen_to and not _is_sweep_due(config):
            return
    with suppress(OSError):
        places.write(_SWEPT, "")
    background.start("jobs.sweep", "hook")


def _is_sweep_due(config: Config) -> bool:
    root = config.root
    return (
        any(parked.is_retry_wanted(root, name) for name in parked.names(root))
        or mounts.is_in_memory(root)
        or space.shortfall(config) > 0
        or not 0 <= time.time() - os.stat(_SWEPT).st_mtime < _SWEEP_EVERY
    )


def _delete_if_small(root: str, record: Record) -> bool:
    """Whether the job's trash is gone. A child deletes it, as a wait for the disk cannot be given up."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            # Slurm waits for a hook's output to close.
            os.closerange(0, 3)
            label = history.owner_of(record).label
            items = [item for item in trash.read_all(root) if item.label == label]
            if all(_is_small(item.path) for item in items):
                for item in items:
                    trash.delete(root, item)
                os.write(writer, b"gone")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], _PATIENCE)[0]:
            return False
        os.waitpid(child, 0)
        return bool(pipe.read(4))


def _is_small(path: str) -> bool:
    files = size = 0

    def count(found: os.stat_result) -> None:
        nonlocal files, size
        files, size = files + 1, size + max(found.st_size, found.st_blocks * 512)
        if files > _MOST_FILES or size > _MOST_BYTES:
            raise TimeoutError  # An OSError, which ends the walk.

    tree.stat_each(path, count)
    return files <= _MOST_FILES and size <= _MOST_BYTES
