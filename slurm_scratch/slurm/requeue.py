"""What the controller says of this job's time limit, and the request to requeue it."""

import math
import re
from typing import NamedTuple

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm.job import ask_slurm, squeue_rows
from slurm_scratch.units import parse_duration

_FIELDS = "JobID JobArrayID State RestartCnt TimeLimit TimeLeft Requeue BatchFlag Reason"


class Standing(NamedTuple):
    # Names this job alone, where the bare id of an array's last task would name the whole array.
    name: str
    state: str
    restarts: int
    # In seconds; infinite for a job with no limit.
    limit: float
    left: float
    allows_requeue: bool
    is_batch: bool
    has_timed_out: bool

    @property
    def is_running(self) -> bool:
        """squeue shows a flag in place of the state."""
        return self.state in ("RUNNING", "SUSPENDED", "SIGNALING", "RESIZING", "STOPPED")


def standing(job: str) -> Standing:
    for listed, shown, state, restarts, limit, left, requeue, batch, reason in squeue_rows(job, _FIELDS):
        if listed == job:
            return Standing(
                shown if "_" in shown else job,
                state,
                int(restarts),
                _seconds(limit),
                _seconds(left),
                allows_requeue=requeue != "0",
                is_batch=batch != "0",
                has_timed_out=reason == "TimeLimit",
            )
    raise ScratchError(f"squeue does not list job {job}")


def _seconds(text: str) -> float:
    """The time left is INVALID once the limit has passed. Other words mean that there is no limit."""
    if text == "INVALID":
        return 0
    return parse_duration(text) if text[:1].isdigit() else math.inf


def requeue(job: Standing) -> None:
    """Slurm requeues even a cancelled job, unless it is told to take only one that is incomplete."""
    only_if = [] if job.has_timed_out else ["Incomplete"]
    ask_slurm("scontrol", "requeue", *only_if, job.name)


def log_files(job: str) -> list[str]:
    """The batch script's stdout and stderr. Not every release fills in every pattern in them."""
    shown = ask_slurm("scontrol", "show", "job", job)
    own = next((text for text in shown.split("\n\n") if text.startswith(f"JobId={job} ")), "")
    return re.findall(r"^ +Std(?:Out|Err)=(/.*)$", own, re.MULTILINE)
