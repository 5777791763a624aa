"""--requeue: warns COMMAND before the time limit, and decides whether the job has another attempt."""

import contextlib
import fcntl
import math
import os
import signal
import threading
import time
from collections.abc import Callable

from slurm_scratch import location
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import requeue
from slurm_scratch.slurm.requeue import Standing
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.locks import unlock, wait_for_lock, work_directory
from slurm_scratch.staging.run import journal, logs, signals
from slurm_scratch.text import say
from slurm_scratch.units import format_duration

UNFINISHED = os.EX_TEMPFAIL
MOST_ATTEMPTS = 100
_USUAL_GRACE = 300.0
# The least and the most seconds between questions to the controller, as the limit may be changed.
_OFTEN, _SELDOM = 5.0, 60.0
# Seconds to wait for Slurm to end a job that it has requeued.
_TO_END = 30.0
# The controller counts in whole seconds.
_ROUNDING = 0.5
# What a run that was warned can say of its results.
_CHANGED, _UNSAVED = "changed", "unsaved"


def default_grace(limit: float, longest_save: float) -> float:
    """COMMAND has half of the usual grace, however long saves are. Most of an attempt is still for work."""
    usual = min(_USUAL_GRACE, limit / 10)
    return max(usual, min(usual / 2 + 2 * longest_save, limit / 2))


def time_for_save(grace: float, longest_save: float) -> float:
    """Returns the seconds at the end of the grace that COMMAND may not use up."""
    return min(max(grace / 5, 1.5 * longest_save), grace / 2)


def obstacle(job: Standing) -> ScratchError | None:
    """Returns why no attempt can follow this one, whatever it achieves."""
    again = "to carry on, submit it again, with a DEST that has no %j"
    if not job.is_batch:
        return ScratchError("Slurm requeues only jobs of sbatch", again)
    if not job.allows_requeue:
        hint = f"add `#SBATCH --requeue`, if the site allows that; or {again}"
        return ScratchError("requeues are turned off for it", hint)
    if job.restarts + 1 >= MOST_ATTEMPTS:
        return ScratchError(f"it has had {MOST_ATTEMPTS} attempts", again)
    return None


class Peers(Worker):
    """A job's runs meet on its first node, so that none requeues the job while another is at work."""

    _lock: descriptors.Handle | None = None

    def join(self, job: str, restarts: str, scratch: str) -> None:
        self._lock = work_directory(location.real_dir(job) or scratch, f"/requeue/{job}.{restarts}")
        fcntl.flock(self._lock.fd, fcntl.LOCK_SH)

    def await_all(self, marks: list[str]) -> list[str]:
        """Waits until every run has saved, and no other is deciding. Returns the marks of all runs."""
        if not (lock := self._lock):
            return marks
        with contextlib.suppress(OSError):  # The disk may be full.
            for mark in marks:
                descriptors.write_text(lock, mark, "")
        unlock(lock)
        wait_for_lock(lock, self.node.meter)
        return os.listdir(lock.fd)

    def close(self) -> None:
        self._lock = None

    abandoned = close


class TimeLimit:
    """Use as a context manager, for all of a run."""

    def __init__(self, agents: Agents, job: str, scratch: str, grace: float | None) -> None:
        self._job, self._grace = job, grace
        self._peers = agents.only(agents.nodes[:1]).on()
        self._peers.try_call(Peers.join, job, os.environ.get("SLURM_RESTART_COUNT", "0"), scratch)
        self._logs = logs.KeptLogs(job, scratch)
        self._ended, self.has_warned, self._is_requeued = threading.Event(), False, False
        # As the controller last gave them. The end is by this process's clock.
        self._limit = self._end = math.inf
        self._restarts: int | None = None
        self._longest_earlier_save = journal.longest_save(job)

    def __enter__(self) -> "TimeLimit":
        try:
            job = self._ask()
        except ScratchError as error:
            say(f"cannot learn the time limit, and will ask again: {error}")
            return self
        if self._grace and self._grace >= job.limit:
            self._logs.discard()
            grace, limit = format_duration(self._grace), format_duration(job.limit)
            raise UsageError(f"--grace {grace} leaves nothing of the time limit, which is {limit}")
        if why := obstacle(job):
            say(f"this job will be saved before its time limit, but cannot be requeued: {why}", why.hint)
        return self

    def __exit__(self, *_: object) -> None:
        """COMMAND may have requeued the job itself, or it may have been preempted."""
        self._ended.set()
        comes_back = True
        with contextlib.suppress(ScratchError):
            comes_back = self._is_requeued or self._ask().restarts != self._restarts
        if comes_back:
            self._logs.keep()
        else:
            self._logs.discard()

    def _ask(self) -> Standing:
        job = requeue.standing(self._job)
        self._limit, self._end = job.limit, time.monotonic() + job.left
        if self._restarts is None:
            self._restarts = job.restarts
        return job

    def _ask_again(self) -> Standing:
        """A busy controller must not end the run while there is time."""
        while self._left() > _OFTEN:
            with contextlib.suppress(ScratchError):
                return self._ask()
            time.sleep(_OFTEN)
        return self._ask()

    def watch(self, longest_save: Callable[[], float], send: Callable[[int], None]) -> None:
        """Watches the time that is left, from now until `stop`. `send` signals COMMAND."""

        def longest() -> float:
            return max(self._longest_earlier_save, longest_save())

        def grace() -> float:
            return self._grace or default_grace(self._limit, longest())

        def watch() -> None:
            if not self._await(grace):
                return
            self.has_warned = True
            say(f"{format_duration(self._left())} are left of the time limit, so COMMAND gets TERM")
            reserve = time_for_save(grace(), longest())
            send(signal.SIGTERM)
            if self._await(lambda: reserve):
                say("COMMAND has not ended, and is killed to leave time for the save", "give it more --grace")
                send(signal.SIGKILL)

        parallel.spawn(watch)

    def stop(self) -> None:
        self._ended.set()

    def _left(self) -> float:
        return max(0, self._end - time.monotonic())

    def _await(self, margin: Callable[[], float]) -> bool:
        """Waits until only `margin` is left. Returns False if COMMAND ends first, or Slurm ends the job."""
        while True:
            between_questions = min(max(margin() / 5, _OFTEN), _SELDOM)
            if self._ended.wait(min(self._left() - margin(), between_questions)):
                return False
            with contextlib.suppress(ScratchError):  # The last answer holds.
                if not self._ask().is_running:
                    return False
            if self._left() < margin() + _ROUNDING:
                return not self._ended.is_set()

    def try_requeue(self, is_saved: bool, has_changed: bool, caught: signals.Caught) -> None:
        """After the final save of a COMMAND that was warned: requeues the job, or says why not."""
        marks = [_CHANGED] if has_changed else []
        if not is_saved:
            marks.append(_UNSAVED)
        answers, _ = self._peers.try_call(Peers.await_all, marks)
        for of_all in answers.values():
            marks += of_all
        try:
            job = self._ask_again()
            if job.restarts == self._restarts:
                self._check(job, is_saved=_UNSAVED not in marks, has_changed=_CHANGED in marks)
                say(f"the work is unfinished, so job {job.name} is requeued for attempt {job.restarts + 1}")
                self._logs.keep()
                requeue.requeue(job)
            self._is_requeued = True
        except ScratchError as error:
            say(f"the work is unfinished, but the job is not requeued: {error}", error.hint)
        self._peers.try_call(Peers.close)
        # So that the script of a requeued job does not go on to its next line.
        deadline = time.monotonic() + _TO_END
        while self._is_requeued and not caught.has_had_term and time.monotonic() < deadline:
            time.sleep(0.05)

    def _check(self, job: Standing, is_saved: bool, has_changed: bool) -> None:
        if not (job.is_running or job.has_timed_out):
            raise ScratchError("it has been cancelled")
        if not is_saved:
            raise ScratchError("the save has failed")
        if not has_changed:
            hint = "COMMAND must write a checkpoint in PATH, as it goes or when it gets TERM"
            raise ScratchError("this attempt has changed no result", hint)
        if why := obstacle(job):
            raise why
