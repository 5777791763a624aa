"""A node's place in the relay: it takes frames from the node before it and passes them to the next.

A plain ring can deadlock with every buffer full, so this one is unrolled into a chain of stations that
goes round almost twice: with N nodes, rank R has station R and station N + R. A frame enters at its
reader's first station, and leaves the chain at the rank before that reader's.
"""

import contextlib
import functools
import hmac
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, SecondaryError, Worker
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch, Frame
from slurm_scratch.staging.transports.base import Sink

CONNECT_TIMEOUT = 4.0
_PROOF_SIZE = 32


def _proof(secret: str, station: int, side: str) -> bytes:
    """Each is good for one connection, as a station takes only one."""
    return hmac.digest(secret.encode(), f"{side} {station}".encode(), "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = connection.recv(size, socket.MSG_WAITALL) if size else b""
    while len(data) < size and (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
        data += more
    return data


class Link:
    """A connection to or from `peer`. Several threads may send."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._peer, self._lock = connection, peer, threading.Lock()

    @classmethod
    def dial(cls, node: str, address: tuple[str, int], secret: str, station: int) -> "Link":
        """A node's name in Slurm need not be its host's name, so both are tried."""
        reason = ""
        for host in dict.fromkeys([node, address[0]]):
            try:
                connection = socket.create_connection((host, address[1]), CONNECT_TIMEOUT)
                connection.sendall(_proof(secret, station, "sender"))
                if hmac.compare_digest(
                    _receive(connection, _PROOF_SIZE), _proof(secret, station, "receiver")
                ):
                    ends = (
                        "{} port {}".format(*end)
                        for end in (connection.getsockname(), connection.getpeername())
                    )
                    debug.trace(f"link to {node}: {' -> '.join(ends)}")
                    return cls(connection, node)
                connection.close()
                reason = "something else answered"
            except OSError as error:
                reason = reason or explain(error)
        raise ScratchError(f"cannot connect to {node}: {reason}")

    def send(self, frame: Frame | None) -> None:
        """None ends a round."""
        try:
            with self._lock:
                if frame:
                    self._connection.sendall(frame.header, socket.MSG_MORE)
                self._connection.sendall(frame.payload if frame else frames.END)
        except OSError:
            raise SecondaryError(f"lost the connection to {self._peer}") from None

    def frames(self) -> Iterator[Frame]:
        try:
            yield from frames.read_frames(functools.partial(_receive, self._connection))
        except (OSError, EOFError):
            raise SecondaryError(f"lost the connection from {self._peer}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def _listener(ports: Sequence[int]) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    choices = range(ports[0], ports[-1] + 1) if ports else range(1)
    first, reason = int.from_bytes(os.urandom(4), "little"), ""
    for step in range(len(choices)):
        address = ("", choices[(first + step) % len(choices)])
        try:
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(address, family=family, dualstack_ipv6=both)
        except OSError as error:
            reason = explain(error).partition(" (")[0]
    raise ScratchError(f"cannot open a port for the relay: {reason}")


class Ring(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._listener: socket.socket | None = None
        # By station.
        self._upstream: dict[int, Link] = {}
        self._downstream: dict[int, Link] = {}

    def listen(self, nodes: list[str], secret: str, ports: Sequence[int]) -> tuple[str, int]:
        self.close()
        self._nodes, self._secret, self._rank = nodes, secret, nodes.index(self.node.name)
        self._stations = range(self._rank, 2 * len(nodes) - 1, len(nodes))
        self._arrivals = threading.Semaphore(0)
        self._listener = _listener(ports)
        parallel.spawn(self._accept, self._listener)
        return socket.gethostname(), self._listener.getsockname()[1]

    def _accept(self, listener: socket.socket) -> None:
        while self._listener is listener:
            with contextlib.suppress(OSError, RuntimeError):
                parallel.spawn(self._greet, listener.accept()[0])

    def _greet(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.settimeout(CONNECT_TIMEOUT)
            proof = _receive(connection, _PROOF_SIZE)
            for station in self._stations:
                if hmac.compare_digest(proof, _proof(self._secret, station, "sender")):
                    link = Link(connection, self._nodes[self._rank - 1] if station else "the caller")
                    if self._upstream.setdefault(station, link) is link:
                        connection.sendall(_proof(self._secret, station, "receiver"))
                        self._arrivals.release()
                        return
        connection.close()

    def connect(self, addresses: dict[str, tuple[str, int]]) -> None:
        following = self._nodes[(self._rank + 1) % len(self._nodes)]
        for station in self._stations:
            if station < 2 * len(self._nodes) - 2:
                self._downstream[station] = Link.dial(
                    following, addresses[following], self._secret, station + 1
                )
        if not all(self._arrivals.acquire(timeout=3 * CONNECT_TIMEOUT) for _ in self._stations):
            raise SecondaryError("nothing connected to this node")
        self._stop_listening()

    def carry(self, kind: type[Sink], in_order: bool) -> None:
        """One round: until the caller and every reader have sent all they have."""
        sink = self.node.worker(kind)
        writers, share = 1 if in_order else min(8, parallel.cpus() // 2), sink.take_share()

        def take(station: int) -> None:
            passed = self._pass_on(self._upstream[station].frames(), station)
            parallel.for_each(lambda frame: sink.accept(frames.decode(frame.payload)), passed, writers)

        def serve(station: int) -> None:
            if share is not None and station == self._rank:
                own = self._send_own(share)
                parallel.together(lambda: take(station), lambda: parallel.for_each(sink.accept, own, writers))
            else:
                take(station)
            if station in self._downstream:
                self._downstream[station].send(None)

        parallel.together(*(functools.partial(serve, station) for station in self._stations))

    def _pass_on(self, incoming: Iterable[Frame], station: int) -> Iterator[Frame]:
        for frame in self.node.meter.timed("network", incoming):
            if frame.last_rank != self._rank:
                with self.node.meter.waiting_for("network"):
                    self._downstream[station].send(frame)
            yield frame

    def _send_own(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in self.node.meter.timed("source", batches):
            frame = frames.encode(batch, (self._rank - 1) % len(self._nodes))
            with self.node.meter.waiting_for("network"):
                self._downstream[self._rank].send(frame)
            yield batch

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def close(self) -> None:
        self._stop_listening()
        for links in (self._upstream, self._downstream):
            while links:
                links.popitem()[1].close()
