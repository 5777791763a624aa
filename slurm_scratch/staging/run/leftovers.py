"""Waits for what COMMAND has left running, such as the gzip of `> >(gzip >out.gz)`, or a step's tasks that
are still writing a checkpoint after their srun has gone."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_scratch import layout
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.processes import Command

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


def wait(command: Command, directories: Sequence[str], has_failed: bool, meter: Meter) -> Leftovers:
    tops = tuple(os.path.join(os.path.realpath(directory), "") for directory in directories)
    start = busy_at = looked_at = time.monotonic()
    used = float("inf")
    while found := list(_find(command, tops)):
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


def marked(token: str) -> set[int]:
    """The processes that bear a run's token, and their descendants. No other is taken for COMMAND's."""
    candidates = processes.started_since(0)
    found = {pid for pid, process in candidates.items() if token in (process.tokens or ())}
    while children := {pid for pid, process in candidates.items() if process.parent in found} - found:
        found |= children
    return found


def _find(command: Command, tops: tuple[str, ...]) -> Iterator[_Process]:
    candidates = processes.started_since(command.since)
    members = {process.pid: process for process in processes.of(command, candidates)}
    for process in (candidates | members).values():
        # One that has cleared its environment and left its parent is known only by where it works.
        if process.pid in members or process.tokens is None:
            writing = _open_result(process.pid, tops)
            if writing or process.pid in members or _works_in(process, tops):
                yield _Process(process.seconds, process.is_task, writing)


def _works_in(process: processes.Process, tops: tuple[str, ...]) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/cmdline", "rb") as file:
        # One that has kept the job's variables may be another rank's `run`, which only waits for the save.
        arguments = "" if process.is_in_job else os.fsdecode(file.read())
        places = f"{os.readlink(f'/proc/{process.pid}/cwd')}/ {arguments}"
        return any(top in places for top in tops)
    return False


def _open_result(pid: int, tops: tuple[str, ...]) -> str:
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path = os.readlink(link := f"/proc/{pid}/fd/{number}")
                if _is_result(path, tops) and os.lstat(link).st_mode & stat.S_IWUSR:
                    return path
    return ""


def _is_result(path: str, tops: tuple[str, ...]) -> bool:
    top = next((top for top in tops if f"{path}/".startswith(top)), "")
    first = path.removeprefix(top).partition("/")[0]
    is_all_of_scratch = bool(top) and os.path.isdir(top + layout.WORK)
    is_ours = first.startswith(".scratch-") or (is_all_of_scratch and first == layout.TMP)
    return bool(top) and not is_ours and not path.endswith(" (deleted)")
