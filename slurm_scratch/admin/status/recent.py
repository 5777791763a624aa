"""`status --mine`: the caller's recent jobs, from the journal alone. No node is asked."""

import os
import time
from collections import Counter
from typing import TypedDict

from slurm_scratch.admin.status import fate, job_status
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import queue, slurm_config
from slurm_scratch.slurm.job import client_env
from slurm_scratch.text import counted, table
from slurm_scratch.units import format_date

_TIMEOUT = 15


class RecentJob(TypedDict):
    # An array is one job.
    job: str
    updated: float
    # The worst of `states`, which counts an array's tasks.
    state: str
    states: dict[str, int]
    dests: list[str]


def jobs() -> tuple[list[RecentJob], list[str]]:
    """Returns the jobs, the oldest first, and any warnings."""
    running, warnings = dict[str, int](), list[str]()
    try:
        active = queue.active_jobs(os.getuid(), client_env(), _TIMEOUT)
        running = {job: started.restarts for job, started in active.items()}
    except ScratchError as error:
        if slurm_config.find():
            warnings.append(f"cannot tell which jobs are running: {error}")
    journal, more = job_status.read_journal(None, is_slurm_silent=bool(warnings))
    latest: dict[int, list[list[fate.Fate]]] = {}
    updated: dict[int, float] = {}
    for number, entries in journal.items():
        job = max(name.array for name in entries) or number
        outputs = fate.of_job(entries, running.get(str(number)), time.time())
        latest.setdefault(job, []).append(fate.of_last_attempt(outputs))
        updated[job] = max(updated.get(job, 0), *(entry.updated for entry in entries.values()))
    found = []
    for job, tasks in latest.items():
        counts = Counter(fate.worst(output["state"] for output in outputs) for outputs in tasks)
        states = {state: counts[state] for state in fate.STATES if state in counts}
        dests = sorted({output["dest"] for outputs in tasks for output in outputs if output["dest"]})
        state = fate.worst(states)
        found.append(RecentJob(job=str(job), updated=updated[job], state=state, states=states, dests=dests))
    return sorted(found, key=lambda job: job["updated"]), warnings + more


def as_text(found: list[RecentJob]) -> str:
    rows = []
    for job in found:
        states = job["state"]
        if sum(job["states"].values()) > 1:
            states = ", ".join(f"{count:,} {state}" for state, count in job["states"].items())
        first, *others = job["dests"] or ["-"]
        dests = f"{first} and {counted(len(others), 'other')}" if others else first
        rows.append([job["job"], format_date(job["updated"]), states, dests])
    return table(["JOB", "UPDATED", "RESULTS", "DEST"], rows)
