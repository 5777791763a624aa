"""What the user's other processes on this node are doing. psutil cannot tell a shared writable mapping
without reading every page table, and would add its import to each agent's start."""

import contextlib
import os
import stat
from collections.abc import Iterator


def _others() -> Iterator[str]:
    for name in os.listdir("/proc"):
        with contextlib.suppress(OSError):
            if name.isdigit() and os.stat(f"/proc/{name}").st_uid == os.getuid():
                yield f"/proc/{name}"


def open_for_writing() -> set[bytes]:
    """The real paths of files that are open, or mapped, for writing."""
    paths = set()
    for process in _others():
        with contextlib.suppress(OSError):
            for number in os.listdir(f"{process}/fd"):
                with contextlib.suppress(OSError):
                    if os.lstat(link := f"{process}/fd/{number}").st_mode & stat.S_IWUSR:
                        paths.add(os.readlink(link.encode()))
            with open(f"{process}/maps", "rb") as maps:
                mappings = (line.rstrip(b"\n").split(None, 5) for line in maps if b" rw-s " in line)
                paths.update(fields[5] for fields in mappings if len(fields) == 6)
    return paths


def job_is_working() -> bool:
    """Whether this job has a process on this node, other than its staging agents."""
    ours = {f"{name}={os.environ.get(name)}".encode() for name in ("SLURM_JOB_ID", "SLURMD_NODENAME")}
    for process in _others():
        with contextlib.suppress(OSError), open(f"{process}/environ", "rb") as environ:
            if ours.issubset(environ.read().split(b"\0")):
                with open(f"{process}/cmdline", "rb") as command:
                    if b"slurm_scratch.staging.agent" not in command.read():
                        return True
    return False
