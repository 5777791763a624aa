"""Gives a signal to the programs that COMMAND stands for, where `kill` would only destroy them.

srun answers TERM, HUP or QUIT by killing its tasks, and a shell dies without a word to its children.
"""

import contextlib
import os
import re
import signal
import threading
import time

import psutil

from slurm_scratch import process
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging import parallel
from slurm_scratch.text import say

_SRUN_PASSES_ON = (signal.SIGUSR1, signal.SIGUSR2)
# A process that ends within this many seconds of a signal is taken to have ended because of it.
_SOON = 5
_CONTROLLER_TIMEOUT = 10


def forward(pid: int, number: int, patience: float) -> threading.Thread | None:
    """Signal a process. The thread signals any children that it leaves by ending, and waits for them."""
    try:
        command = psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None
    children = _send(command, number)
    return parallel.spawn(_follow, command, children, number, patience) if children else None


def _follow(command: psutil.Process, children: list[psutil.Process], number: int, patience: float) -> None:
    start = time.monotonic()
    while _is_running(command):
        if time.monotonic() > start + _SOON:
            return
        time.sleep(0.02)
    left = {command: children}
    while left and time.monotonic() < start + patience:
        for ended in [parent for parent in left if not _is_running(parent)]:
            left |= {child: _send(child, number) for child in left.pop(ended) if _is_running(child)}
        time.sleep(0.02)


def _is_running(target: psutil.Process) -> bool:
    try:
        return target.is_running() and target.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _send(target: psutil.Process, number: int) -> list[psutil.Process]:
    """Returns the children that it had."""
    children: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        if target.name() != "srun":
            children = target.children()
        elif number not in _SRUN_PASSES_ON and _signal_steps(target.pid, number):
            return []
        target.send_signal(number)
    return children


def _signal_steps(srun: int, number: int) -> bool:
    """False if this srun has no step in our job, and so should be signalled itself."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return False
    try:
        # One line for each component of a heterogeneous job, and for each task if the id is an array's too.
        listed = _slurm(
            "squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %T"
        ).splitlines()
        if f"{job} RUNNING" not in listed:
            return True  # The job is being killed, so Slurm has sent the tasks a TERM of its own.
        jobs = {
            os.environ[name] for name in os.environ if re.fullmatch(r"SLURM_JOB_ID(_HET_GROUP_\d+)?", name)
        }
        shown = "".join(_slurm("scontrol", "--oneliner", "show", "step", each) for each in sorted(jobs))
        if steps := steps_of(shown, os.uname().nodename, srun):
            _slurm("scancel", f"--signal={number}", *steps)
    except ScratchError as error:
        say(f"cannot pass {signal.Signals(number).name} on to srun's tasks: {error}")
        return True
    return bool(steps)


def steps_of(listing: str, host: str, srun: int) -> list[str]:
    """From `scontrol --oneliner show step`. The components of a heterogeneous step are signalled as one."""
    found = re.findall(
        r"^StepId=([\d_+]+\.\d+)\S* .* SrunHost:Pid=([^\s.:]*)\S*:(\d+)", listing, re.MULTILINE
    )
    ours = host.partition(".")[0], str(srun)
    return sorted({step for step, *owner in found if tuple(owner) == ours})


def _slurm(*command: str) -> str:
    return process.run(command, timeout=_CONTROLLER_TIMEOUT, env=client_env()).stdout
