"""Lets one start of Python serve all the prologs, or all the epilogs, that a node runs at one moment.

A hook's script opens locks/HOOK/JOBID.PID as its descriptor 8, and waits briefly for the hook before it.
Whoever locks that file does the job's work, and nobody else. If it is another hook, it gives the file a size
when it has succeeded. A script that finds it empty starts Python itself, so a failure here costs only time.
"""

import fcntl
import os
import time

from slurm_scratch.jobs import places
from slurm_scratch.lean import Callable, Mapping, suppress

# As long as the scripts wait. A hook that has been slower than this takes on no more work.
PATIENCE = 0.5


def withdraw(hook: str, job: str) -> None:
    """Remove the request of the script that started this process."""
    with suppress(OSError):
        os.unlink(f"{places.RUN}/locks/{hook}/{job}.{os.getppid()}")


def serve(hook: str, work: Callable[[str, Mapping[str, str]], None], deadline: float) -> None:
    with suppress(OSError):
        places.make_directory(f"{places.RUN}/locks", 0o700)
        places.make_directory(directory := f"{places.RUN}/locks/{hook}", 0o700)
        while names := places.names(directory):
            for name in names:
                if time.monotonic() > deadline:
                    return
                with suppress(FileNotFoundError), open(f"{directory}/{name}", "r+b", buffering=0) as request:
                    os.unlink(request.name)
                    with suppress(Exception):
                        fcntl.flock(request, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        work(hook, _variables(name.rpartition(".")[2], request.fileno()))
                        request.truncate(1)  # Unlike a write, this needs no room in /run.
                    # A child that is still deleting has the file open too.
                    fcntl.flock(request, fcntl.LOCK_UN)


def _variables(pid: str, request: int) -> dict[str, str]:
    """The variables that Slurm gave a waiting script. Raises if it has ended, as `pid` may be reused."""
    text = places.read(f"/proc/{pid}/environ") or ""
    if not os.path.samestat(os.stat(f"/proc/{pid}/fd/8"), os.fstat(request)):
        raise ProcessLookupError
    return {name: value for name, _, value in (item.partition("=") for item in text.split("\0"))}
