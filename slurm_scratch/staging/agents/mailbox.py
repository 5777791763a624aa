"""The protocol through a shared directory, for agents whose caller and srun have gone."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.launchers import InProcess, Receive
from slurm_scratch.staging.agents.protocol import Message, NodeContext
from slurm_scratch.staging.agents.server import Agent

# How long nodes wait for one another to begin.
PATIENCE = 60.0
_POLL = 0.02


def _post(directory: str, name: str, message: Message) -> None:
    with contextlib.suppress(OSError):  # The other end will miss it, and give up.
        with open(temporary := f"{directory}/{name}.tmp", "x") as file:
            json.dump(message, file)
        os.rename(temporary, f"{directory}/{name}")


def _read(path: str) -> Message:
    with open(path) as file:
        message: Message = json.load(file)
    return message


class Leader(InProcess):
    """The first node, with its own workers in this process. The others call `follow`."""

    def __init__(self, directory: str, nodes: list[str], context: NodeContext) -> None:
        super().__init__(nodes[0], context)
        self.nodes, self._directory = nodes, directory
        self._numbers, self._closed = itertools.count(), threading.Event()

    def start(self, first: Message, receive: Receive) -> None:
        super().start(first, receive)
        if self.nodes[1:]:
            parallel.spawn(self._collect, receive)

    def send(self, message: Message) -> None:
        super().send(message)
        if self.nodes[1:]:
            _post(self._directory, f"all@{next(self._numbers)}", message)

    def _collect(self, receive: Receive) -> None:
        heard, deadline = dict.fromkeys(self.nodes[1:], 0), time.monotonic() + PATIENCE
        with contextlib.suppress(OSError, ValueError):
            while not self._closed.wait(_POLL):
                waiting = set(os.listdir(self._directory))
                for node in heard:
                    while (name := f"from-{node}@{heard[node]}") in waiting:
                        receive(node, _read(f"{self._directory}/{name}"))
                        os.unlink(f"{self._directory}/{name}")
                        heard[node] += 1
                    if not heard[node] and time.monotonic() > deadline:
                        receive(node, {"lost": "its agent has gone, or the job is still working there"})
        for node in heard:
            receive(node, {"lost": "it can no longer be reached"})

    def close(self, grace: float) -> None:
        self._closed.set()
        super().close(grace)


def follow(directory: str, context: NodeContext) -> None:
    """Serve the leader's calls, until it says goodbye or has not begun in time."""
    numbers, lock = itertools.count(), threading.Lock()

    def reply(message: Message) -> None:
        with lock:
            _post(directory, f"from-{context.name}@{next(numbers)}", message)

    def messages() -> Iterator[Message]:
        number, deadline = 0, time.monotonic() + PATIENCE
        with contextlib.suppress(OSError, ValueError):
            while number or time.monotonic() < deadline:
                # A listing, since an NFS client remembers that a name was missing.
                if f"all@{number}" in os.listdir(directory):
                    yield _read(f"{directory}/all@{number}")
                    number += 1
                else:
                    time.sleep(_POLL)
        if number:
            yield {"goodbye": True}

    Agent(context.name, reply, context).serve(messages())
