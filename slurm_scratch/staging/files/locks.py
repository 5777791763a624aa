"""Locks by which a job's processes on one node take turns. Each is a directory in the job's `layout.WORK`."""

import fcntl
import os
import time

import xxhash

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle

_POLL_SECONDS = 0.05


def work_directory(scratch: str, target: str) -> Handle:
    try:
        key = xxhash.xxh3_128_hexdigest(os.fsencode(target))
        return descriptors.below(descriptors.open_directory(scratch), f"{layout.WORK}/{key}", 0o700)
    except FileNotFoundError:
        hint = "the prolog makes it; ask your admin whether the hooks are installed on this node"
        raise ScratchError(f"{scratch} does not exist", hint) from None
    except OSError as error:
        raise ScratchError(f"cannot write in {scratch}: {explain(error)}") from None


def try_lock(directory: Handle) -> bool:
    try:
        fcntl.flock(directory.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(directory: Handle, meter: Meter) -> None:
    """Tells `meter` meanwhile that the agent has not stalled."""
    while not try_lock(directory):
        meter.advance(0)
        time.sleep(_POLL_SECONDS)


def unlock(directory: Handle) -> None:
    fcntl.flock(directory.fd, fcntl.LOCK_UN)
