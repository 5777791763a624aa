"""The process that a `agents.Agents` starts on each node. It runs calls, and reports that it is alive."""

import contextlib
import importlib
import os
import queue
import signal
import threading
import time
from typing import Any

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm import task
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, SecondaryError, Stopped

# Seconds between signs of life.
BEAT = 0.5
# Signals that are meant for the job's own programs reach every step. An agent ends with its caller.
_IGNORED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")


def main() -> None:
    for name in _IGNORED:
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    node = NodeContext(task.name())
    inbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    parallel.spawn(_listen, inbox)
    parallel.spawn(_beat, node)
    calls: list[threading.Thread] = []
    try:
        dismissed = _serve(node, inbox, calls)
        node.meter.stopped = True
        deadline = time.monotonic() + 0.3
        for call in calls:
            call.join(max(0, deadline - time.monotonic()))
        for worker in () if dismissed else list(node.workers.values()):
            worker.abandoned()
    finally:
        node.close()
    os._exit(0)


def _serve(
    node: NodeContext, inbox: "queue.SimpleQueue[dict[str, Any] | None]", calls: list[threading.Thread]
) -> bool:
    """True if the caller said goodbye."""
    while message := inbox.get():
        if "goodbye" in message:
            return True
        if node.name in (message["nodes"] or [node.name]):
            calls[:] = [*filter(threading.Thread.is_alive, calls), parallel.spawn(_call, node, message)]
    return False


def _listen(inbox: "queue.SimpleQueue[dict[str, Any] | None]") -> None:
    try:
        for message in task.messages():
            inbox.put(message)
    finally:
        inbox.put(None)


def _beat(node: NodeContext) -> None:
    meter = node.meter
    while True:
        _reply({"beat": [meter.bytes, meter.steps, meter.file[-200:]]})
        time.sleep(BEAT)


def _call(node: NodeContext, message: dict[str, Any]) -> None:
    try:
        outcome = {"result": bound(node, message["call"])(*message["arguments"])}
    except Exception as error:
        failure = as_failure(error)
        outcome = {
            "error": str(failure),
            "hint": failure.hint,
            "is_secondary": isinstance(failure, SecondaryError),
        }
    _reply({"id": message["id"], **outcome})


def bound(node: NodeContext, target: list[str]) -> Any:
    module, kind, method = target
    return getattr(node.worker(getattr(importlib.import_module(module), kind)), method)


def as_failure(error: Exception) -> ScratchError:
    if isinstance(error, ScratchError):
        return error
    if isinstance(error, Stopped):
        return SecondaryError("the copy was stopped")
    if isinstance(error, OSError):
        named = isinstance(error.filename, str | bytes)
        return ScratchError(f"{os.fsdecode(error.filename)}: {explain(error)}" if named else explain(error))
    return ScratchError(
        f"{type(error).__name__}: {error}", "this is a bug in slurm-scratch; please report it"
    )


def _reply(message: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # With srun gone, there may still be results to save.
        task.reply(message)
