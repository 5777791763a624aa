"""Makes links: each end proves that it knows the relay's secret, and the dialer picks the fastest address.

A dialer says which station and stream it wants, with a proof that is good for that stream and address
alone, and only once. The listener says nothing to anyone else.
"""

import contextlib
import hmac
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import SecondaryError
from slurm_scratch.staging.transports.link import STREAMS, Link, receive
from slurm_scratch.staging.transports.networks import Address, Endpoint
from slurm_scratch.units import MiB, format_size

CONNECT_TIMEOUT = 4.0

_HELLO = struct.Struct("<IB32s")
# In place of a stream's number: a connection that only compares its address with the others.
_TRIAL = 255
# A copy of less than this is over before a better route could pay for itself.
_SMALL = 4 * MiB
# How long the first address to answer waits for the others, and the longest that they are compared.
_GRACE, _RACE = 0.1, 0.3


class Terms(NamedTuple):
    """What both ends of every link of one relay are told."""

    secret: str
    # About how many bytes the relay is to carry.
    size: int
    # See `Link`.
    patience: float

    @property
    def is_small(self) -> bool:
        return self.size < _SMALL

    @property
    def streams(self) -> int:
        return 1 if self.is_small else STREAMS

    def proof(self, side: str, station: int, stream: int, ip: str) -> bytes:
        return hmac.digest(self.secret.encode(), f"{side} {station} {stream} {ip}".encode(), "sha256")


class Listener:
    """Listens on each of `addresses`, and on no other, for the links of `stations`."""

    def __init__(
        self, addresses: Sequence[Address], ports: Sequence[int], terms: Terms, stations: Sequence[int]
    ) -> None:
        self._terms, self._stations, self._is_closed = terms, stations, False
        self._sockets: list[socket.socket] = []
        self._proofs: set[bytes] = set()
        self._arrived: dict[tuple[int, int], socket.socket] = {}
        self._changed = threading.Condition()
        self.endpoints: list[Endpoint] = []
        reason = ""
        for address in addresses:
            try:
                self._sockets.append(server := _bind(address.ip, ports))
            except OSError as error:
                reason = explain(error).partition(" (")[0]
                continue
            self.endpoints.append(Endpoint(*address, server.getsockname()[1]))
            parallel.spawn(self._accept, server, address.ip)
        if not self.endpoints:
            raise ScratchError(f"cannot open a port for the relay: {reason}")
        debug.trace(f"listening on {', '.join(map(str, self.endpoints))}")

    def _accept(self, server: socket.socket, ip: str) -> None:
        while not self._is_closed:
            with contextlib.suppress(OSError, RuntimeError):
                parallel.spawn(self._greet, server.accept()[0], ip)

    def _greet(self, connection: socket.socket, ip: str) -> None:
        with contextlib.suppress(OSError, struct.error, ScratchError):
            connection.settimeout(CONNECT_TIMEOUT)
            station, stream, proof = _HELLO.unpack(receive(connection, _HELLO.size))
            if self._admits(proof, station, stream, ip):
                connection.sendall(self._terms.proof("receiver", station, stream, ip))
                if stream == _TRIAL:
                    Link([connection], "", self._terms.patience).answer_gauge()
                else:
                    with self._changed:
                        self._arrived[station, stream] = connection
                        self._changed.notify_all()
                    return
        connection.close()

    def _admits(self, proof: bytes, station: int, stream: int, ip: str) -> bool:
        if not hmac.compare_digest(proof, self._terms.proof("sender", station, stream, ip)):
            return False
        with self._changed:
            is_new = proof not in self._proofs
            self._proofs.add(proof)
        return is_new and station in self._stations

    def link(self, station: int, peer: str) -> Link:
        keys = [(station, stream) for stream in range(self._terms.streams)]
        with self._changed:
            if not self._changed.wait_for(lambda: self._arrived.keys() >= set(keys), 4 * CONNECT_TIMEOUT):
                raise SecondaryError("nothing connected to this node")
            return Link([self._arrived.pop(key) for key in keys], peer, self._terms.patience)

    def close(self) -> None:
        self._is_closed = True
        with self._changed:
            for each in *self._sockets, *self._arrived.values():
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
                each.close()


def _bind(ip: str, ports: Sequence[int]) -> socket.socket:
    choices = range(ports[0], ports[-1] + 1) if ports else range(1)
    first = int.from_bytes(os.urandom(4), "little") % len(choices)
    *others, last = *choices[first:], *choices[:first]
    for port in others:
        with contextlib.suppress(OSError):
            return socket.create_server((ip, port), family=_family(ip))
    return socket.create_server((ip, last), family=_family(ip))


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _open(endpoint: Endpoint, terms: Terms, station: int, streams: Sequence[int]) -> list[socket.socket]:
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.socket(_family(endpoint.ip))) for _ in streams]
        for stream, connection in zip(streams, connections, strict=True):
            connection.settimeout(CONNECT_TIMEOUT)
            connection.connect((endpoint.ip, endpoint.port))
            connection.sendall(
                _HELLO.pack(station, stream, terms.proof("sender", station, stream, endpoint.ip))
            )
        for stream, connection in zip(streams, connections, strict=True):
            expected = terms.proof("receiver", station, stream, endpoint.ip)
            if not hmac.compare_digest(receive(connection, len(expected)), expected):
                raise OSError("something else answered")
        stack.pop_all()
    return connections


def dial(node: str, endpoint: Endpoint, terms: Terms, station: int) -> Link:
    try:
        streams = _open(endpoint, terms, station, range(terms.streams))
    except OSError as error:
        raise ScratchError(f"cannot connect to {node} at {endpoint}: {explain(error)}") from None
    ends = f"{streams[0].getsockname()[0]} -> {endpoint} port {endpoint.port}"
    debug.trace(f"link to {node}: {ends}, streams: {len(streams)}")
    return Link(streams, node, terms.patience)


def fastest(node: str, endpoints: Sequence[Endpoint], terms: Terms, station: int) -> Endpoint:
    """Of a node's addresses, the one that carries most when all that answer are tried at once."""
    if len(endpoints) == 1:
        return endpoints[0]
    links = _reach(node, endpoints, terms, station)
    try:
        if len(links) == 1 or terms.is_small:
            return next(iter(links))
        carried = _race(links, min(max(_SMALL, terms.size // 64), 128 * MiB))
    finally:
        for link in links.values():
            link.close(discard=True)
    figures = ", ".join(f"{endpoint} {format_size(size)}" for endpoint, size in carried.items())
    debug.trace(f"carried to {node} in the same time: {figures}")
    return max(carried, key=carried.__getitem__)


def _reach(node: str, endpoints: Sequence[Endpoint], terms: Terms, station: int) -> dict[Endpoint, Link]:
    """A link to each endpoint that answers, the quickest first. A silent one costs only a moment."""
    outcomes: queue.Queue[tuple[Endpoint, Link | str]] = queue.Queue()

    def dial_one(endpoint: Endpoint) -> None:
        try:
            outcomes.put((endpoint, Link(_open(endpoint, terms, station, [_TRIAL]), node, terms.patience)))
        except OSError as error:
            outcomes.put((endpoint, explain(error)))

    start, wait = time.monotonic(), 2 * CONNECT_TIMEOUT
    links, reasons = {}, dict.fromkeys(endpoints, "no answer")
    for endpoint in endpoints:
        parallel.spawn(dial_one, endpoint)
    with contextlib.suppress(queue.Empty):
        for _ in endpoints:
            endpoint, outcome = outcomes.get(timeout=max(0, start + wait - time.monotonic()))
            if isinstance(outcome, str):
                reasons[endpoint] = outcome
                continue
            links[endpoint] = outcome
            del reasons[endpoint]
            wait = min(wait, 0 if terms.is_small else 3 * (time.monotonic() - start) + _GRACE)
    unreached = "; ".join(f"{endpoint}: {reason}" for endpoint, reason in reasons.items())
    if not links:
        raise ScratchError(f"cannot connect to {node} at {unreached}")
    if unreached:
        debug.trace(f"not using {node}'s {unreached}")
    return links


def _race(links: dict[Endpoint, Link], goal: int) -> dict[Endpoint, int]:
    """The bytes that each link has carried when the first reaches `goal`, or when time is up."""
    carried, won = dict.fromkeys(links, 0), threading.Event()

    def run(endpoint: Endpoint) -> None:
        with contextlib.suppress(ScratchError):
            for size in links[endpoint].gauge():
                carried[endpoint] = size
                if won.is_set() or size >= goal:
                    won.set()
                    return

    for endpoint in links:
        parallel.spawn(run, endpoint)
    deadline = time.monotonic() + CONNECT_TIMEOUT
    while not won.wait(_RACE) and not any(carried.values()) and time.monotonic() < deadline:
        pass
    won.set()
    return dict(carried)
