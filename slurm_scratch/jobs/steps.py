"""The job steps that are running on this node, as /proc shows them."""

import contextlib
import os
import re

from slurm_scratch.jobs import places


def processes() -> list[str]:
    return list(filter(str.isdecimal, os.listdir("/proc")))


def daemons() -> dict[str, str]:
    """The job that each slurmstepd serves, by its process id."""
    # Nodes that are containers may see one another's processes.
    found, host = {}, os.readlink("/proc/self/ns/uts")
    for process in processes():
        with contextlib.suppress(OSError):
            if (
                os.stat(f"/proc/{process}").st_uid == 0
                and places.read(f"/proc/{process}/comm") == "slurmstepd\n"
                and os.readlink(f"/proc/{process}/ns/uts") == host
                and (
                    title := re.match(
                        r"slurmstepd: \[([0-9]+)\.", places.read(f"/proc/{process}/cmdline") or ""
                    )
                )
            ):
                found[process] = title[1]
    return found


def jobs() -> set[str]:
    return set(daemons().values())
