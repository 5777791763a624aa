"""The job steps that are running on this node, as /proc shows them."""

import contextlib
import os
import re
from typing import NamedTuple

from slurm_scratch.jobs import places


class Step(NamedTuple):
    job: str
    # A number, or a word such as batch or extern.
    name: str
    # Of its slurmstepd.
    pid: str


def processes() -> list[str]:
    return list(filter(str.isdecimal, os.listdir("/proc")))


def running() -> list[Step]:
    # Nodes that are containers may see one another's processes.
    found, host = [], os.readlink("/proc/self/ns/uts")
    for pid in processes():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid or places.read(f"/proc/{pid}/comm") != "slurmstepd\n":
                continue
            title = re.match(r"slurmstepd: \[([0-9]+)\.(\w*)", places.read(f"/proc/{pid}/cmdline") or "")
            if title and os.readlink(f"/proc/{pid}/ns/uts") == host:
                found.append(Step(title[1], title[2], pid))
    return found


def jobs() -> set[str]:
    return {step.job for step in running()}
