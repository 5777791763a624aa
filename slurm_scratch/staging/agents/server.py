"""A node's agent: it runs the caller's calls, and reports that it is alive."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from slurm_scratch import __version__, debug
from slurm_scratch.slurm import task
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.protocol import BEAT, Message, Meter, NodeContext, as_failure

# Signals that are meant for the job's own programs reach every step. An agent ends with its caller.
_IGNORED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
# Under SCRATCH_DEBUG, the seconds between lines about a call that has not ended.
_TRACE_EVERY = 5


def main() -> None:
    """Run an agent as a process of its own, with the caller on stdin and stdout."""
    for name in _IGNORED:
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    debug.forward = lambda text: _reply({"debug": text})
    Agent(task.name(), _reply).serve(task.messages())
    os._exit(0)


def _reply(message: Message) -> None:
    with contextlib.suppress(OSError):  # With srun gone, there may still be results to save.
        task.reply(message)


class Agent:
    def __init__(self, name: str, reply: Callable[[Message], None]) -> None:
        self._name, self._reply = name, reply
        self.channels: dict[int, NodeContext] = {}
        self._calls: dict[threading.Thread, int] = {}
        self._ended = threading.Event()

    def serve(self, messages: Iterator[Message]) -> None:
        first = next(messages, None)
        # Components of a heterogeneous job may share a node, which needs only one agent.
        if not first or self._name not in first["nodes"]:
            return
        self._reply({"hello": __version__})
        if first["version"] != __version__:
            return
        debug.is_on = first["debug"]
        parallel.spawn(self._beat)
        if first["expected"]:
            codec.resolve(first["expected"])
        try:
            is_dismissed = self._take_calls(messages)
            for node in self.channels.values():
                node.meter.stopped = True
            parallel.join(self._calls, 0.3)
            if not is_dismissed:
                self._abandon_workers()
        finally:
            for node in self.channels.values():
                node.close()
            self._ended.set()

    def _abandon_workers(self) -> None:
        workers = [worker for node in self.channels.values() for worker in list(node.workers.values())]
        threads = [parallel.spawn(worker.abandoned) for worker in workers]
        for thread in threads:
            thread.join()

    def _take_calls(self, messages: Iterator[Message]) -> bool:
        """True if the caller said goodbye."""
        for message in messages:
            if "goodbye" in message:
                return True
            if self._name in (message["nodes"] or [self._name]):
                node = self.channels.setdefault(message["channel"], NodeContext(self._name))
                running = {call: channel for call, channel in self._calls.items() if call.is_alive()}
                self._calls = running | {parallel.spawn(self._call, node, message): message["channel"]}
        return False

    def _beat(self) -> None:
        while not self._ended.wait(BEAT):
            busy = {channel for call, channel in self._calls.items() if call.is_alive()}
            self._reply({"beat": {channel: self.channels[channel].meter.progress() for channel in busy}})

    def _call(self, node: NodeContext, message: Message) -> None:
        try:
            kind, _, name = message["call"].rpartition(".")
            worker = node.worker(codec.resolve(kind))
            types = codec.annotations(getattr(type(worker), name))
            arguments = {key: codec.decode(types[key], value) for key, value in message["arguments"].items()}
            with traced(message["call"].partition(":")[2], node.meter):
                outcome = {"result": codec.encode(getattr(worker, name)(**arguments))}
        except Exception as error:
            outcome = {"error": codec.encode_error(as_failure(error))}
        self._reply({"id": message["id"], "progress": node.meter.progress(), **outcome})


@contextlib.contextmanager
def traced(step: str, meter: Meter) -> Iterator[None]:
    """Under SCRATCH_DEBUG, says how long a step took and what it waited for, and reports while it runs."""
    if not debug.is_on:
        yield
        return
    start, size, before, ended = time.monotonic(), meter.bytes, meter.waits(), threading.Event()

    def report(state: str, end: str = "") -> None:
        waits = {resource: total - before.get(resource, 0) for resource, total in meter.waits().items()}
        waited = ", ".join(f"{resource} {seconds:.3f}s" for resource, seconds in waits.items() if seconds)
        line = f"{step} {state} {time.monotonic() - start:.3f}s"
        if meter.bytes > size:
            line += f", {meter.bytes - size:,} bytes"
        if waited:
            line += f"; waited for {waited}"
        debug.trace(line + end)

    def meanwhile() -> None:
        while not ended.wait(_TRACE_EVERY):
            report("is still running after", f"; at {meter.file}" if meter.file else "")

    parallel.spawn(meanwhile)
    try:
        yield
        report("took")
    except Exception as error:
        report("failed after", f": {as_failure(error)}")
        raise
    finally:
        ended.set()
