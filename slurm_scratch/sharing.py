"""Notices that nodes share a root, as diskless ones may. Hooks import this.

Each node leaves an empty file with its name in the root. Only files touched since this node booted count:
an older one may bear this node's former name, or come from the disk's last machine.
"""

import os
import time

from slurm_scratch import jobdir, layout, mounts
from slurm_scratch.errors import ScratchError
from slurm_scratch.lean import suppress

# The name that this node has last used.
_ANNOUNCED = f"{layout.RUN}/announced"


def _marks(root: str) -> str:
    return f"{layout.state_dir(root)}/nodes"


def _announced() -> str:
    try:
        return os.readlink(_ANNOUNCED)
    except FileNotFoundError:
        return ""


def announce(root: str, node: str) -> None:
    """Leave this node's file in `root`, unless the disk is full or not yet laid out. Only root may."""
    with suppress(OSError):
        if (before := _announced()) != node:
            if before:
                os.unlink(_ANNOUNCED)
                with suppress(FileNotFoundError):
                    os.unlink(f"{_marks(root)}/{before}")
            os.symlink(node, _ANNOUNCED)
        with suppress(FileExistsError):
            os.mkdir(_marks(root))
            os.chmod(_marks(root), 0o755)
        os.close(os.open(f"{_marks(root)}/{node}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644))


def fault(root: str) -> ScratchError | None:
    """What is wrong, if another node has announced itself in `root`."""
    booted, others = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME), []
    with suppress(OSError), os.scandir(_marks(root)) as marks:
        if own := _announced():
            others = sorted(mark.name for mark in marks if mark.name != own and mark.stat().st_mtime > booted)
    if not others:
        return None
    more = f" and {len(others) - 1} more" if others[1:] else ""
    hint = f"an admin must give each node a root of its own, and then delete the files in {_marks(root)}"
    return ScratchError(f"{own} shares {root} with {others[0]}{more}, so their files would be mixed", hint)


def refuse_shared(scratch: str, root: str = "") -> None:
    """Raises if `scratch` is below a root that this node shares. In a job, that is the job's root."""
    if own := jobdir.published(os.environ.get("SLURM_JOB_ID", "")).path:
        root = own.rsplit("/", 3)[0]  # ROOT/scratch/USER/JOBID
    if root and mounts.is_below(scratch, root) and (shared := fault(root)):
        raise shared
