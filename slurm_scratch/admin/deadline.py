"""Runs functions that may never return, such as any that touches a dead disk.

Each gets a process rather than a thread: a task in uninterruptible sleep outlives SIGKILL, and a
process cannot be reaped while one of its threads is in that state.
"""

import contextlib
import fcntl
import os
import pickle
import select
import signal
import time
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

from slurm_scratch import readiness
from slurm_scratch.errors import ScratchError, explain_with_path
from slurm_scratch.jobs import places
from slurm_scratch.units import format_duration

T = TypeVar("T")


def call(name: str, work: Callable[[], T], timeout: float) -> T | ScratchError:
    """Returns the result of `work`, or an error if it fails or is late."""
    return gather({name: work}, timeout)[name]


def gather(calls: Mapping[str, Callable[[], T]], timeout: float) -> dict[str, T | ScratchError]:
    """As `call`, for several functions at once."""
    deadline = time.monotonic() + timeout
    children = {}
    for name, work in calls.items():
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            _work_in_child(name, work, writer)
        os.close(writer)
        children[reader] = name, pid, bytearray()
    late = ScratchError(f"no answer in {format_duration(timeout)}")
    results: dict[str, T | ScratchError] = dict.fromkeys(calls, late)
    while children:
        ready, _, _ = select.select(children, [], [], max(0, deadline - time.monotonic()))
        if not ready:
            break
        for reader in ready:
            name, pid, received = children[reader]
            received.extend(chunk := os.read(reader, 1 << 16))
            if not chunk:
                del children[reader]
                os.close(reader)
                _, status = os.waitpid(pid, 0)
                results[name] = ScratchError("its process died") if status else pickle.loads(received)
    for reader, (_, pid, _) in children.items():
        os.kill(pid, signal.SIGKILL)
        os.close(reader)
    return results


def _work_in_child(name: str, work: Callable[[], object], writer: int) -> NoReturn:
    try:
        # If the caller's standard streams are closed, the pipe has the number of one of them.
        writer = fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, 3)
        # NHC and slurmd wait until nothing holds our output open.
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        os.closerange(3, writer)
        os.closerange(writer + 1, 1024)
        _queue(name)
        try:
            result = work()
        except ScratchError as error:
            result = error
        except Exception as error:
            result = ScratchError(explain_with_path(error))
        with open(writer, "wb", closefd=False) as pipe:
            pickle.dump(result, pipe)
        os._exit(0)
    finally:
        os._exit(1)


def _queue(name: str) -> None:
    """Wait for any earlier call of this name. This wait can be killed, so stuck processes do not pile up."""
    directory = os.path.dirname(readiness.OUTCOME_FILE)
    with contextlib.suppress(OSError):
        places.make_directory(directory, 0o755)
        fcntl.flock(os.open(f"{directory}/{name}.probe", os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)
