"""How `scratch save` reaches a `run`: by a socket in the job's directory on the run's first node.

The `run` itself may be on a login host, so its agent takes the request, and hands it over as a call's result.
"""

import contextlib
import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from slurm_scratch import layout, location
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter, NodeContext, Worker, as_failure
from slurm_scratch.staging.files import descriptors

_SOCKETS = f"{layout.WORK}/requests"
# Seconds between looks at whether the agent is to end, which the end of every `run` waits for.
_TICK = 0.05
ENDED = "COMMAND has ended, so its final save takes the place of this one"


class SavedOutput(NamedTuple):
    path: str
    dest: str
    files: int
    bytes: int


class Answer(NamedTuple):
    outputs: Sequence[SavedOutput] = ()
    # False if DEST had it all already.
    has_changed: bool = False
    failure: str = ""
    hint: str | None = None


def serve(agents: Agents, scratch: str, save: Callable[[], Answer]) -> None:
    """From now until the agents end, each request is answered by a call of `save` that began after it."""

    def keep_serving(job: str) -> None:
        opened, _ = channel.on().try_call(Listener.open, job, scratch)
        if not opened:  # The disk may be full.
            return
        while not agents.meter.stopped:
            try:
                channel.call(Listener.wait)
                channel.call(Listener.answer, _outcome(save))
            except ScratchError:  # An agent that is only stuck may come back.
                time.sleep(1)

    if job := agents.job:
        channel = agents.only(agents.nodes[:1])
        parallel.spawn(keep_serving, job.id)


def _outcome(save: Callable[[], Answer]) -> Answer:
    try:
        return save()
    except Exception as error:
        failure = as_failure(error)
        return Answer(failure=str(failure), hint=failure.hint)


def address(directory: descriptors.Handle, name: str) -> str:
    """A socket's path ends at 107 bytes."""
    return f"/proc/self/fd/{directory.fd}/{name}"


def send(connection: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(codec.encode(message)).encode() + b"\n")


def receive(connection: socket.socket, kind: Any) -> Iterator[Any]:
    """Yields what `send` has sent, until the other end hangs up."""
    with contextlib.suppress(OSError), connection.makefile("rb") as lines:
        yield from (codec.decode(kind, json.loads(line)) for line in lines if line.endswith(b"\n"))


class Listener(Worker):
    """Takes the requests for one `run`."""

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._socket, self._name = socket.socket(socket.AF_UNIX), os.urandom(6).hex()
        self._directory: descriptors.Handle | None = None
        self._waiting: list[socket.socket] = []

    def open(self, job: str, scratch: str) -> None:
        top = descriptors.open_directory(location.real_dir(job) or scratch)
        self._directory = descriptors.below(top, _SOCKETS, 0o700)
        self._socket.bind(address(self._directory, self._name))
        self._socket.listen()

    def wait(self) -> None:
        """Waits for a request. All that have come by then get the same answer."""
        while True:
            self.node.meter.advance(0)
            self._socket.settimeout(0 if self._waiting else _TICK)
            try:
                connection, _ = self._socket.accept()
                self._waiting.append(connection)
            except BlockingIOError:
                return
            except TimeoutError:
                pass

    def answer(self, answer: Answer) -> None:
        while self._waiting:
            with self._waiting.pop() as asker:
                send(asker, answer)

    def close(self) -> None:
        self._socket.close()
        if self._directory:
            os.unlink(self._name, dir_fd=self._directory.fd)


def ask_each(top: str, meter: Meter) -> list[Answer]:
    """Asks each `run` that takes requests in the job's directory `top` to save, and returns the answers."""
    try:
        directory = descriptors.open_directory(f"{top}/{_SOCKETS}")
    except FileNotFoundError:
        return []
    asked = []
    for name in sorted(os.listdir(directory.fd)):
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(address(directory, name))
            asked.append(connection)
        except (ConnectionRefusedError, FileNotFoundError):  # That run has been killed, or has just ended.
            connection.close()
    return [_await_answer(connection, meter) for connection in asked]


def _await_answer(connection: socket.socket, meter: Meter) -> Answer:
    """This wait has no limit, since the `run` itself gives up a save that has stalled."""
    with connection:
        while not select.select([connection], [], [], _TICK)[0]:
            meter.advance(0)
        answer: Answer = next(receive(connection, Answer), Answer(failure=ENDED))
    return answer
