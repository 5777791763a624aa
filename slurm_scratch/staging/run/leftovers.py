"""Waits for what COMMAND has left running, such as the gzip of `> >(gzip >out.gz)`, or a step's tasks that
are still writing a checkpoint after their srun has gone."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_scratch import layout, proc_stat
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import open_files
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.processes import Command

# Seconds to wait for any process.
_ANY = 5
# Seconds to wait for the tasks of a COMMAND that has failed.
_TASKS = 60
# While a process has a result open: the seconds to wait after the processes were last busy, and in all.
_WRITER, _BUSY = 15, 600
# Processes that use so much of a processor are busy.
_BUSY_SHARE = 0.3
_POLL = 0.05


class Leftovers(NamedTuple):
    processes: int = 0
    # A result that one of them still has open for writing.
    writing: str = ""
    # Whether one of them could go on writing in scratch once that has been parked.
    is_in_scratch: bool = False


def wait(command: Command, scratch: str, directories: list[str], has_failed: bool, meter: Meter) -> Leftovers:
    tops = _tops(directories)
    start = busy_at = looked_at = time.monotonic()
    used = float("inf")
    while found := _find(command, tops):
        meter.advance(0)
        if (moment := time.monotonic()) > looked_at + 1:
            before, looked_at = used, moment
            used = sum(process.seconds for process in found)
            if used - before > _BUSY_SHARE:
                busy_at = moment
        in_use = (path for process in found for path in _in_use(process.pid, tops))
        writing = next(filter(os.path.isfile, in_use), "")
        deadline = min(busy_at + _WRITER, start + _BUSY) if writing else start + _ANY
        if has_failed and any(process.is_task for process in found):
            deadline = max(deadline, start + _TASKS)
        if moment > deadline:
            is_in_scratch = any(any(_in_use(process.pid, _tops([scratch]))) for process in found)
            return Leftovers(len(found), writing, is_in_scratch)
        time.sleep(_POLL)
    return Leftovers()


def writer_in(job_dir: str) -> str:
    """Names another process of the user's that can write in a directory, even after that is renamed."""
    tops = _tops([job_dir])
    for directory in open_files.own_processes():
        with contextlib.suppress(OSError):
            pid = int(os.path.basename(directory))
            if pid != os.getpid() and any(_in_use(pid, tops)):
                name = proc_stat.read(directory).name
                return f"process {pid} ({name})"
    return ""


def lasting_writer_in(job_dir: str) -> str:
    """Does as `writer_in`, after a wait for processes that are only slow to end."""
    deadline = time.monotonic() + _ANY
    while (writer := writer_in(job_dir)) and time.monotonic() < deadline:
        time.sleep(_POLL)
    return writer


def may_have_grown(path: str, since: float) -> bool:
    """Whether a file or tree may hold something that was written after that time."""
    waiting = [path] if os.path.lexists(path) else []
    with contextlib.suppress(OSError):
        while waiting:
            current = waiting.pop()
            found = os.lstat(current)
            is_new = found.st_ctime >= since
            if stat.S_ISDIR(found.st_mode):
                names = os.listdir(current)
                waiting += (f"{current}/{name}" for name in names)
                is_new &= bool(names)
            elif stat.S_ISLNK(found.st_mode):  # A save may follow one that leads out.
                text = os.readlink(current)
                is_new |= not paths.is_within(os.path.normpath(os.path.join(current, "..", text)), path)
            if is_new:
                return True
        return False
    return True


def marked(token: str) -> set[int]:
    """Returns the processes that bear a run's token, and their descendants."""
    candidates = processes.started_since(0)
    found = {pid for pid, process in candidates.items() if token in (process.tokens or ())}
    while children := {pid for pid, process in candidates.items() if process.parent in found} - found:
        found |= children
    return found


def _tops(directories: Sequence[str]) -> list[str]:
    return [os.path.join(os.path.realpath(directory), "") for directory in directories]


def _find(command: Command, tops: list[str]) -> list[processes.Process]:
    candidates = processes.started_since(command.since)
    members = {process.pid: process for process in processes.of(command, candidates)}
    # A process that has cleared its environment and left its parent is known only by where it works.
    others = [each for each in candidates.values() if each.tokens is None and each.pid not in members]
    return [*members.values(), *(each for each in others if _works_in(each, tops))]


def _works_in(process: processes.Process, tops: list[str]) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/cmdline", "rb") as file:
        # A process with the job's variables may be another rank's `run`, which only waits for the save.
        arguments = "" if process.is_in_job else os.fsdecode(file.read())
        return any(top in arguments for top in tops) or any(_in_use(process.pid, tops))
    return False


def _in_use(pid: int, tops: list[str]) -> Iterator[str]:
    """Yields the results that a process has open or mapped for writing, and the directories that it is in."""
    with contextlib.suppress(OSError):
        for link in f"/proc/{pid}/cwd", *(f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                path = os.readlink(link)
                is_result = _is_result(path, tops) and os.path.samefile(link, path)
                if is_result and (os.path.isdir(link) or os.lstat(link).st_mode & stat.S_IWUSR):
                    yield path
        with open(f"/proc/{pid}/maps", "rb") as maps:
            mapped = (line.rstrip(b"\n").split(None, 5)[-1] for line in maps if b" rw-s " in line)
            yield from (path for path in map(os.fsdecode, mapped) if _is_result(path, tops))


def _is_result(path: str, tops: list[str]) -> bool:
    top = next((top for top in tops if f"{path}/".startswith(top)), "")
    if not top:
        return False
    first, _, _ = path.removeprefix(top).partition("/")
    is_all_of_scratch = os.path.isdir(top + layout.WORK)
    is_ours = first.startswith(".scratch-") or (is_all_of_scratch and first == layout.TMP)
    return not is_ours and not path.endswith(" (deleted)")
