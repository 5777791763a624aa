"""Finds the processes of a COMMAND on this node: those that it started, and its steps' tasks."""

import contextlib
import os
import time
from typing import NamedTuple

from slurm_scratch import proc_stat
from slurm_scratch.staging.files import open_files

# In COMMAND's environment: the tokens of the runs that it is under.
VARIABLE = "SCRATCH_RUN"


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    name: str
    is_stopped: bool
    has_terminal: bool
    # The processor time that it has used.
    seconds: float
    # The value of VARIABLE. None if that is not set, as after `env -i`.
    tokens: list[str] | None
    is_task: bool
    is_in_job: bool


class Command(NamedTuple):
    token: str
    # When it started, by `now` on this node.
    since: int


def now() -> int:
    """In the ticks by which /proc gives a process's start."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def started_since(since: int) -> dict[int, Process]:
    """The user's processes that started since then, apart from this one."""
    found = {}
    for directory in open_files.own_processes():
        with contextlib.suppress(OSError, IndexError):
            pid, stat = int(os.path.basename(directory)), proc_stat.read(directory)
            if stat.is_zombie or stat.started < since or pid == os.getpid():
                continue
            with open(f"{directory}/environ", "rb") as file:
                env = dict(os.fsdecode(item).partition("=")[::2] for item in file.read().split(b"\0"))
            tokens = env[VARIABLE].split() if VARIABLE in env else None
            # A job that COMMAND has submitted inherits them.
            is_another_job = env.get("SLURM_JOB_ID") not in (None, os.environ.get("SLURM_JOB_ID"))
            found[pid] = Process(
                pid,
                parent=stat.parent,
                group=stat.group,
                name=stat.name,
                is_stopped=stat.is_stopped,
                has_terminal=stat.has_terminal,
                seconds=stat.used / os.sysconf("SC_CLK_TCK"),
                tokens=[] if is_another_job else tokens,
                is_task=env.get("SLURM_STEP_ID", "").isdigit(),
                is_in_job="SLURM_JOB_ID" in env,
            )
    return found


def of(command: Command, candidates: dict[int, Process]) -> list[Process]:
    """COMMAND's processes among the candidates, each parent before its children."""
    children: dict[int, list[Process]] = {}
    for process in candidates.values():
        children.setdefault(process.parent, []).append(process)
    members: list[Process] = []
    waiting = [(process, False) for process in candidates.values() if process.parent not in candidates]
    while waiting:
        process, is_member = waiting.pop()
        if not is_member and process.tokens is None and not process.is_in_job and _is_our_task(process):
            process, is_member = process._replace(is_task=True), True
        elif not is_member:
            is_member = _is_our_orphan(process) if process.tokens is None else command.token in process.tokens
        if is_member:
            members.append(process)
        waiting += ((child, is_member) for child in children.get(process.pid, ()))
    return members


def _is_our_task(process: Process) -> bool:
    """slurmstepd has its job and step in its title."""
    with contextlib.suppress(OSError), open(f"/proc/{process.parent}/cmdline", "rb") as file:
        step = os.fsdecode(file.read()).removeprefix(f"slurmstepd: [{os.environ.get('SLURM_JOB_ID')}.")
        return step[:1].isdigit()
    return False


def _is_our_orphan(process: Process) -> bool:
    """A process that COMMAND left behind is still in our process group, which its new parent is not."""
    with contextlib.suppress(OSError):
        ours = os.getpgrp()
        return process.group == ours and process.pid != ours and os.getpgid(process.parent) != ours
    return False
