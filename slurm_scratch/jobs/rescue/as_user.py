"""Runs a module of this package as an ended job's user. All that comes back is a status and a little text."""

import contextlib
import ctypes
import os
import pwd
import resource
import select
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from slurm_scratch.errors import explain
from slurm_scratch.jobs import parked, places
from slurm_scratch.jobs.records import Record
from slurm_scratch.process import SYSTEM_PATH
from slurm_scratch.units import format_duration

_PR_SET_PDEATHSIG = 1
_LONGEST_TAIL = 8192


class Exit(NamedTuple):
    # Why the process failed, or nothing.
    failure: str
    # The end of its stderr.
    said: str = ""
    # Whether someone else killed it. A crash does not count.
    killed: bool = False


def run(
    record: Record, module: str, arguments: list[str], memory: int, timeout: float, name: str = ""
) -> Exit:
    """`name` is the NAME of the parked results, if the module is to copy them."""
    groups, env = _account(record)
    prctl = ctypes.CDLL(None).prctl

    def confine() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        # The locks and the time limit all end with this process.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    try:
        child = subprocess.Popen(
            [sys.executable, "-I", "-m", f"slurm_scratch.{module}", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
            env=env,
            user=record.uid,
            group=record.gid,
            extra_groups=groups,
            umask=0o077,
            start_new_session=True,
            preexec_fn=confine,  # noqa: PLW1509 - this process has no threads.
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return Exit(f"cannot start {sys.executable} as {record.user}: {explain(error)}")
    with contextlib.suppress(OSError):
        places.write(f"{parked.RESCUERS}/{child.pid}", name, reader=record)
    with child:
        try:
            return _await(child, timeout)
        finally:
            places.remove(f"{parked.RESCUERS}/{child.pid}")


def _account(record: Record) -> tuple[list[int], dict[str, str]]:
    env = {"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", "USER": record.user}
    groups = {record.gid, *(record.groups or ())}
    with contextlib.suppress(KeyError):
        # The name may since have been given to someone else.
        if (account := pwd.getpwnam(record.user)).pw_uid == record.uid:
            groups.update(os.getgrouplist(record.user, record.gid))
            env["HOME"] = account.pw_dir
    return sorted(groups), env


def _await(child: "subprocess.Popen[bytes]", timeout: float) -> Exit:
    assert child.stderr
    deadline, tail, pipe = time.monotonic() + timeout, b"", child.stderr.fileno()
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (more := os.read(pipe, 1 << 16)):
            break
        tail = (tail + more)[-_LONGEST_TAIL:]
    said = tail.decode(errors="replace")
    try:
        status = child.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        # A process that is stuck on a dead file server outlives this. Holding the lock until it
        # ends keeps more from piling up behind it.
        child.wait()
        return Exit(f"it did not end in {format_duration(timeout)}", said)
    if status < 0:
        return Exit(f"it was killed by signal {-status}", said, -status in (signal.SIGKILL, signal.SIGTERM))
    last_line = said.strip().rpartition("\n")[2].removeprefix("scratch: ")
    failure = last_line[: parked.REASON_LENGTH] or f"exit status {status}"
    return Exit(failure if status else "", said)
