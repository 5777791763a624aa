"""`python -I -m slurm_scratch.jobs.hooks.groups ROOT JOBID`: notes a job's groups, for its rescue.

Under nss_slurm they can be looked up only inside a step, and no hook is told them. Nothing that the user
writes could be trusted, so they are read from the kernel, off the job's first process on this node. The
prolog starts this only under nss_slurm. It ends when that first process appears, or when the job ends.
"""

import contextlib
import sys
import time

from slurm_scratch.jobs import places, records, steps
from slurm_scratch.jobs.records import Record

_LONGEST_PAUSE = 2


def watch(root: str, job: str) -> None:
    pause, path = 0.05, records.path(root, job)
    first = records.load(path)
    while first and (record := records.load(path)) and record.started == first.started:
        if (groups := _of_a_task(record)) is not None:
            with places.Lock():
                if records.load(path) == record:
                    records.save(root, record._replace(groups=groups))
                    return
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)


def _of_a_task(record: Record) -> list[int] | None:
    daemons = {step.pid for step in steps.running() if step.job in record.ids}
    for pid in steps.processes() if daemons else ():
        with contextlib.suppress(OSError, KeyError):
            lines = (places.read(f"/proc/{pid}/status") or "").split("\n")
            status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
            if status["PPid"][0] in daemons and set(status["Uid"]) == {str(record.uid)}:
                return [int(group) for group in status["Groups"]]
    return None


if __name__ == "__main__":
    watch(*sys.argv[1:])
