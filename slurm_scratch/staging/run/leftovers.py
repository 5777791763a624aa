"""Waits for what COMMAND has left running, such as the gzip of `> >(gzip >out.gz)`, or a step's tasks that
are still writing a checkpoint after their srun has gone."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.open_files import own_processes, times_of

# In COMMAND's environment: the tokens of the runs that it is under.
VARIABLE = "SCRATCH_RUN"
# Seconds to wait: for any process; for one that has a result open; for the tasks of a COMMAND that has
# failed; and at most, while there is such a writer and they are busy.
_ANY, _WRITER, _TASKS, _BUSY = 5, 15, 60, 600
_POLL = 0.05


class Leftovers(NamedTuple):
    processes: int = 0
    # A result that one of them still has open for writing.
    writing: str = ""


class _Process(NamedTuple):
    seconds: float
    is_task: bool
    writing: str


def now() -> int:
    """In the ticks by which /proc gives a process's start."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def wait(token: str, since: int, directories: Sequence[str], has_failed: bool, meter: Meter) -> Leftovers:
    tops = tuple(os.path.join(os.path.realpath(directory), "") for directory in directories)
    start = busy_at = looked_at = time.monotonic()
    used = float("inf")
    while found := list(_find(token.encode(), since, tops)):
        meter.advance(0)
        if (moment := time.monotonic()) > looked_at + 1:
            before, used = used, sum(process.seconds for process in found)
            busy_at, looked_at = moment if used - before > 0.3 else busy_at, moment
        writing = next(filter(None, (process.writing for process in found)), "")
        deadline = min(busy_at + _WRITER, start + _BUSY) if writing else start + _ANY
        if has_failed and any(process.is_task for process in found):
            deadline = max(deadline, start + _TASKS)
        if moment > deadline:
            return Leftovers(len(found), writing)
        time.sleep(_POLL)
    return Leftovers()


def _find(token: bytes, since: int, tops: tuple[str, ...]) -> Iterator[_Process]:
    for process in own_processes():
        if not (times := times_of(process)) or times.started < since or process == f"/proc/{os.getpid()}":
            continue
        with contextlib.suppress(OSError):
            with open(f"{process}/environ", "rb") as file:
                env = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0"))
            marks = env.get(VARIABLE.encode())
            # One that has cleared its environment is known only by what it writes.
            writing = _open_result(process, tops) if marks is None or token in marks else ""
            if writing or token in (marks or b""):
                seconds = times.used / os.sysconf("SC_CLK_TCK")
                yield _Process(seconds, env.get(b"SLURM_STEP_ID", b"").isdigit(), writing)


def _open_result(process: str, tops: tuple[str, ...]) -> str:
    for number in os.listdir(f"{process}/fd"):
        with contextlib.suppress(OSError):
            path = os.readlink(link := f"{process}/fd/{number}")
            is_ours = "/.scratch-" in path or "/.tmp/" in path or path.endswith(" (deleted)")
            if f"{path}/".startswith(tops) and not is_ours and os.lstat(link).st_mode & stat.S_IWUSR:
                return path
    return ""
