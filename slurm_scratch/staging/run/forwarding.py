"""Gives a signal to the programs that COMMAND stands for, where `kill` would only destroy them.

srun answers TERM, HUP or QUIT by killing its tasks, and a shell dies without a word to its children.
"""

import contextlib
import os
import re
import signal
import time
from typing import NamedTuple

import psutil

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import requeue
from slurm_scratch.slurm.job import ask_slurm
from slurm_scratch.text import say

_SRUN_PASSES_ON = (signal.SIGUSR1, signal.SIGUSR2)
# A process that ends within this many seconds of a signal is taken to have ended because of it.
_SOON = 5
# Seconds between questions to a controller that has not answered.
_AGAIN = 2


class _Sent(NamedTuple):
    target: psutil.Process
    # The target's children when it was signalled.
    children: list[psutil.Process]
    number: int
    # If the target ends before this time, the signal goes on to its children.
    until: float
    # The `until` of those children.
    children_until: float


class _Retry(NamedTuple):
    """A signal has yet to reach an srun's tasks, as the controller did not answer."""

    srun: psutil.Process
    number: int
    when: float


class Forwarder:
    def __init__(self, pid: int) -> None:
        self._command = psutil.Process(pid)
        self._sent: list[_Sent] = []
        self._retries: list[_Retry] = []

    def forward(self, number: int, patience: float) -> None:
        """`patience` is how long the programs that a script leaves behind may take over the signal."""
        if number == signal.SIGKILL:
            self._kill()
        elif children := self._send(self._command, number):
            now = time.monotonic()
            self._sent.append(_Sent(self._command, children, number, now + _SOON, now + patience))

    def follow(self) -> bool:
        """Signals the children of each target that has ended. Returns False once no target is watched."""
        sent, self._sent = self._sent, []
        for each in sent:
            if not _is_running(each.target):
                for child in filter(_is_running, each.children):
                    children = self._send(child, each.number)
                    self._sent.append(
                        each._replace(target=child, children=children, until=each.children_until)
                    )
            elif time.monotonic() < each.until:
                self._sent.append(each)
        if self._retries and self._retries[0].when < time.monotonic():
            retry = self._retries.pop(0)
            if _is_running(retry.srun):
                self._send(retry.srun, retry.number, is_first=False)
        return bool(self._sent)

    def _kill(self) -> None:
        for top in self._command, *(each.target for each in self._sent):
            with contextlib.suppress(psutil.Error):
                for target in top, *top.children(recursive=True):
                    self._send(target, signal.SIGKILL)

    def _send(self, target: psutil.Process, number: int, is_first: bool = True) -> list[psutil.Process]:
        """Returns the children that `target` had before the signal, unless it is an srun."""
        children: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            if target.name() != "srun":
                children = target.children()
            elif number not in _SRUN_PASSES_ON:
                try:
                    if _signal_steps(target.pid, number):
                        return []
                except ScratchError as error:
                    if is_first:
                        say(f"cannot pass {signal.Signals(number).name} on to srun's tasks yet: {error}")
                    self._retries.append(_Retry(target, number, time.monotonic() + _AGAIN))
                    return []
            target.send_signal(number)
        return children


def _is_running(target: psutil.Process) -> bool:
    try:
        return target.is_running() and target.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _signal_steps(srun: int, number: int) -> bool:
    """Returns False if this srun has no step in our job, and so should be signalled itself.

    If this raises, no task has had the signal."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return False
    if not requeue.standing(job).is_running:
        return True  # The job is being killed, so Slurm has sent the tasks a TERM of its own.
    jobs = {job, *(os.environ[name] for name in os.environ if name.startswith("SLURM_JOB_ID_HET_GROUP_"))}
    shown = "".join(ask_slurm("scontrol", "--oneliner", "show", "step", each) for each in sorted(jobs))
    if steps := steps_of(shown, os.uname().nodename, srun):
        try:
            ask_slurm("scancel", f"--signal={number}", *steps)
        except ScratchError as error:
            # It is not sent again, as a second signal could end a task in the middle of its checkpoint.
            say(f"cannot pass {signal.Signals(number).name} on to all of srun's tasks: {error}")
    return bool(steps)


def steps_of(listing: str, host: str, srun: int) -> list[str]:
    """Finds an srun's steps in `scontrol --oneliner show step`. A heterogeneous step is listed as one."""
    found = re.findall(r"(?m)^StepId=([\d_+]+\.\d+)\S* .* SrunHost:Pid=([^\s.:]*)\S*:(\d+)", listing)
    ours = host.partition(".")[0], str(srun)
    return sorted({step for step, *owner in found if tuple(owner) == ours})
