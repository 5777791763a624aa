"""Where the ranks on one node meet the `run` that one rank of their step leads for them all.

Over a socket in the job's directory, a rank gets a `Welcome`, perhaps a `TimeIsUp`, and last a `Dismissal`.
It sends its COMMAND's status. A connection that is closed with no dismissal was not admitted, or has lost its
leader.
"""

import contextlib
import os
import socket
import threading
from typing import NamedTuple

from msgspec import Struct

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.locks import try_lock, work_directory
from slurm_scratch.staging.requests import address, send
from slurm_scratch.staging.run.launch import Launch

SOCKET = "socket"


class Welcome(Struct, tag=True):
    launch: Launch
    # The leader's, to compare with the rank's own.
    inputs: str
    options: str


class TimeIsUp(Struct, tag=True):
    # The rank gives this to its COMMAND.
    signal: int


class Dismissal(Struct, tag=True):
    # A rank whose COMMAND has succeeded exits with this.
    status: int
    # Why COMMAND cannot start.
    failure: str = ""
    hint: str | None = None


class Count(NamedTuple):
    at_work: int
    has_failed: bool


class Hub(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._listener, self._lock = socket.socket(socket.AF_UNIX), threading.Lock()
        self._lead: Handle | None = None
        # None while no rank is admitted.
        self._welcome: Welcome | None = None
        self._waiting: list[socket.socket] = []
        self._admitted: list[socket.socket] = []
        self._time_is_up: TimeIsUp | None = None
        self._at_work, self._has_failed = 0, False

    def elect(self, scratch: str, key: str) -> bool:
        """This is called on the job's first node. Returns False if another rank leads."""
        self._lead = work_directory(scratch, f"{key}/lead")
        return try_lock(self._lead)

    def open(self, scratch: str, key: str) -> None:
        directory = work_directory(scratch, key)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address(directory, SOCKET))
        self._listener.bind(address(directory, SOCKET))
        self._listener.listen(socket.SOMAXCONN)
        parallel.spawn(self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with self._lock:
                    self._waiting.append(connection)
                    self._admit_waiting()

    def admit(self, welcome: Welcome) -> None:
        """Admits the ranks that are waiting, and any that come later."""
        with self._lock:
            self._welcome = welcome
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._welcome and self._waiting:
            connection = self._waiting.pop()
            self._admitted.append(connection)
            self._at_work += 1
            send(connection, self._welcome)
            if self._time_is_up:
                send(connection, self._time_is_up)
            parallel.spawn(self._await_status, connection)

    def _await_status(self, connection: socket.socket) -> None:
        status = b""
        with contextlib.suppress(OSError):
            status = connection.recv(16)
        with self._lock:
            self._at_work -= 1
            self._has_failed |= status != b"0"

    def count(self, then_shut: bool) -> Count:
        with self._lock:
            if then_shut:
                self._welcome = None
            return Count(self._at_work, self._has_failed)

    def signal(self, number: int) -> None:
        with self._lock:
            self._time_is_up = TimeIsUp(number)
            for connection in self._admitted:
                send(connection, self._time_is_up)

    def dismiss(self, dismissal: Dismissal) -> None:
        """A rank that came too late will try again, unless it would fail in the same way."""
        with self._lock:
            for connection in self._admitted + (self._waiting if dismissal.failure else []):
                send(connection, dismissal)
        self._hang_up()

    def _hang_up(self) -> None:
        with self._lock:
            self._welcome = None
            for each in self._listener, *self._admitted, *self._waiting:
                with contextlib.suppress(OSError), each:
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._hang_up()
        self._lead = None

    # The node saves alone once the job's processes have ended, so no rank may wait for that.
    abandoned = close
