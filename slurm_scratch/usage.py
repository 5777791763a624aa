"""Lets a job's own processes log its saves and count its bytes. No function here raises.

Root cannot do this for them: it never reads where results go, and does not see a cache hit.
"""

import contextlib
import os
from collections.abc import Iterable

from slurm_scratch import jobdir, layout
from slurm_scratch.log import log
from slurm_scratch.units import format_size


def log_save(by: str, job: str, dests: Iterable[str], failure: str = "", size: int | None = None) -> None:
    """One line in this node's system log for each DEST. `by` is "run" or "rescue"."""
    amount = "" if size is None else f" {format_size(size)}"
    with contextlib.suppress(Exception):
        for dest in dict.fromkeys(dests) if job else ():
            outcome = f"could not save to {dest}: {failure}" if failure else f"saved{amount} to {dest}"
            log(f"{by}: job {job} of uid {os.getuid()} {outcome}", warning=bool(failure))


def log_cache_hit(root: str, user: str, job: str, size: int) -> None:
    """`size` is what did not have to be read from shared storage."""
    if job.isdecimal():
        _mark(layout.job_dir(root, user, job), f"{layout.HIT}{size}")


def count(*, staged: int = 0, saved: int = 0, relayed: int = 0, parked: str = "") -> None:
    """Add bytes to this node's figures for the caller's job, or for the one in the `parked` directory.

    `relayed` is the part of `staged` that came from another node, and not from shared storage.
    """
    directory = parked or jobdir.published(os.environ.get("SLURM_JOB_ID", "")).path
    for figure, size in zip(layout.FIGURES, (staged, saved, relayed), strict=True):
        if directory and size:
            _mark(directory, f"{layout.COUNT}{figure}.{size}")


def _mark(job_dir: str, name: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{job_dir}/{layout.HITS}", 0o700)
        os.close(os.open(f"{job_dir}/{layout.HITS}/{name}.{os.urandom(6).hex()}", os.O_CREAT, 0o600))
