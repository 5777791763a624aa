"""Job ids as Slurm prints them, and what the controller knows of a user's jobs by such an id."""

import os
import re
from typing import NamedTuple

from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm.job import ask_slurm, squeue_rows

_SPAN = r"[0-9]{1,10}(?:-[0-9]{1,10}(?::[1-9][0-9]{0,9})?)?"
_ID = re.compile(
    r"(?P<number>[0-9]{1,10})"
    r"(?:_(?P<task>[0-9]{1,10})"
    rf"|_\[(?P<tasks>{_SPAN}(?:,{_SPAN})*)(?:%[0-9]+)?\]"
    r"|\+(?P<component>[0-9]{1,4}))?"
    r"(?:\.(?:[0-9]+(?:\+[0-9]+)?|batch|extern|interactive|TBD|[0-9a-z]*\+))?"
)


class JobId(NamedTuple):
    number: int
    # The tasks of an array, or nothing for all of them.
    tasks: tuple[range, ...] = ()
    # The component of a heterogeneous job.
    component: int | None = None

    def has_task(self, task: str) -> bool:
        return task.isdecimal() and any(int(task) in span for span in self.tasks)


def parse(text: str) -> JobId:
    """A step's id stands for its job, even if sacct has cut the step's name short."""
    found = _ID.fullmatch(text.strip())
    if not found and re.fullmatch(r"[0-9]+_(\[[^]]*|[0-9]*\+)", text.strip()):
        raise UsageError(f"'{text}' is not a job id, or was cut short", "give just the number before the _")
    if not found or not int(found["number"]):
        raise UsageError(f"'{text}' is not a job id", "give one as squeue prints it: 12, 12_3 or 12+1")
    tasks = []
    for span in filter(None, (found["task"] or found["tasks"] or "").split(",")):
        ends, _, stride = span.partition(":")
        first, _, last = ends.partition("-")
        tasks.append(range(int(first), int(last or first) + 1, int(stride or 1)))
    return JobId(int(found["number"]), tuple(tasks), int(found["component"]) if found["component"] else None)


class QueuedJob(NamedTuple):
    # Tasks that have yet to start share their array's number.
    number: int
    # 12, 12_3 or 12+1.
    shown: str
    state: str
    restarts: int
    nodes: str


def own_jobs(number: int) -> list[QueuedJob]:
    """The caller's jobs of that number, with the rest of its array or heterogeneous job."""
    jobs = _ask(number)
    if len(jobs) == 1 and "+" in jobs[0].shown:
        return _ask(int(jobs[0].shown.partition("+")[0]))
    return jobs


def _ask(number: int) -> list[QueuedJob]:
    try:
        rows = squeue_rows(number, "UserID JobID JobArrayID State RestartCnt NodeList", "--array")
    except ScratchError as error:
        if "Invalid job id" in str(error):  # It forgets a job minutes after the end.
            return []
        raise
    return [
        QueuedJob(int(job), shown, state, int(restarts), nodes)
        for user, job, shown, state, restarts, nodes in rows
        if user == str(os.getuid())
    ]


def cluster_name() -> str:
    found = re.search(r"^ClusterName +=\s*(\S+)", ask_slurm("scontrol", "show", "config"), re.MULTILINE)
    return found[1] if found else ""
