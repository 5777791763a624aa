"""Stops COMMAND's processes on this node for a moment, where no cut can be had while they run."""

import contextlib
import glob
import os
import signal
import subprocess
import sys
import threading
import time

from slurm_scratch import proc_stat
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm.command import LAUNCHERS
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.processes import Command, Process

LONGEST = 5.0
# A process in the middle of a system call stops when that returns.
_TIME_TO_STOP = 1.0
# A program that continues the processes that it is told of, if this process dies or hangs.
_GUARD = f"""
import os, select, signal, time
os.write(1, b"!")
end, told = time.monotonic() + {LONGEST - 0.1}, b""
while select.select([0], [], [], max(0, end - time.monotonic()))[0] and (more := os.read(0, 65536)):
    told += more
for pid in reversed(told.split()):
    try:
        os.kill(int(pid), signal.SIGCONT)
    except OSError:
        pass
"""


class Refused(ScratchError):
    pass


class Pause:
    def __init__(self, command: Command) -> None:
        self._command, self._stopped, self._lock = command, list[int](), threading.Lock()
        if any(process.has_terminal for process in self._running()):
            raise Refused("a COMMAND that has a terminal is never paused")
        pipe = subprocess.PIPE
        self._guard = subprocess.Popen(
            [sys.executable, "-IS", "-c", _GUARD], stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True
        )
        assert self._guard.stdout
        self._guard.stdout.read(1)
        self._timer = threading.Timer(LONGEST - 0.5, self.end)
        self._timer.daemon, self._has_ended = True, False
        self._timer.start()
        try:
            self._stop_all()
        except BaseException:
            self.end()
            raise

    def _running(self) -> list[Process]:
        """What someone else has stopped is not ours to continue."""
        members = processes.of(self._command, processes.started_since(self._command.since))
        # Launchers write no results, and some would pass our CONT on to their tasks.
        return [
            process
            for process in members
            if not (process.is_stopped or process.pid in self._stopped or process.name in LAUNCHERS)
        ]

    def _stop_all(self) -> None:
        assert self._guard.stdin
        deadline = time.monotonic() + _TIME_TO_STOP
        while time.monotonic() < deadline and (running := self._running()):
            with self._lock:
                for process in () if self._has_ended else running:
                    self._guard.stdin.write(b"%d\n" % process.pid)
                    self._stopped.append(process.pid)
                    _signal(process.pid, signal.SIGSTOP)
            while time.monotonic() < deadline and not all(_is_still(each.pid) for each in running):
                time.sleep(0.001)

    def end(self) -> bool:
        """Continues the processes. False if the time had run out before."""
        with self._lock:
            if self._has_ended:
                return False
            self._has_ended, is_in_time = True, self._guard.poll() is None
            self._timer.cancel()
            for pid in reversed(self._stopped):
                _signal(pid, signal.SIGCONT)
            self._guard.kill()
            self._guard.communicate()
            return is_in_time


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _is_still(pid: int) -> bool:
    for thread in glob.glob(f"/proc/{pid}/task/*"):
        with contextlib.suppress(OSError, IndexError):
            stat = proc_stat.read(thread)
            if not (stat.is_stopped or stat.is_zombie):
                return False
    return True
