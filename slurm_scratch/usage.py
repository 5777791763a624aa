"""What a job's own processes add to the node's account of its use. Neither function ever raises.

Root reads no note of results, so it cannot log where they went, and it does not see a cache hit.
"""

import contextlib
import os
from collections.abc import Iterable

from slurm_scratch import layout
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
    """Leave an empty file in the job's directory, which root counts as it deletes it."""
    with contextlib.suppress(OSError, ValueError):
        if job.isdecimal():
            hits = f"{layout.job_dir(root, user, job)}/{layout.HITS}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(hits, 0o700)
            os.close(os.open(f"{hits}/{layout.HIT}{size}.{os.urandom(6).hex()}", os.O_CREAT, 0o600))
