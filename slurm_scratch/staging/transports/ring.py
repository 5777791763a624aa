"""A node's place in the relay: it takes frames from the node before it and passes them to the next.

A plain ring can deadlock with every buffer full, so this one is unrolled into a chain of stations that
goes round almost twice: with N nodes, rank R has station R and station N + R. A frame enters at its
reader's first station, and leaves the chain at the rank before that reader's.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import BLOCK, Batch, Frame
from slurm_scratch.staging.transports import dialing, networks
from slurm_scratch.staging.transports.dialing import Listener, Terms
from slurm_scratch.staging.transports.link import Link
from slurm_scratch.staging.transports.networks import Endpoint
from slurm_scratch.staging.transports.sink import Sink

# The seconds for which a link, and at most the storage, is measured.
_LINK_TRIAL, _STORAGE_TRIAL = 0.04, 0.25
# How far a reader may be ahead of the others while its link is busy.
_LEAD = 2 * BLOCK


class Ring(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._listener: Listener | None = None
        # By station.
        self._upstream: dict[int, Link] = {}
        self._downstream: dict[int, Link] = {}
        # The address of each peer that has proved fastest, for the command's later sources.
        self._fastest: dict[str, str] = {}
        self._share: Iterable[Batch] | None = None
        # The bytes that other nodes have read for this one in this round.
        self._received, self._arrival = 0, threading.Condition()

    def listen(
        self, nodes: list[str], terms: Terms, ports: Sequence[int], allowed: Sequence[str]
    ) -> list[Endpoint]:
        self.close()
        self._nodes, self._terms, self._rank = nodes, terms, nodes.index(self.node.name)
        self._stations = range(self._rank, 2 * len(nodes) - 1, len(nodes))
        addresses = networks.usable(list(networks.own_addresses()), allowed)
        self._listener = Listener(addresses, ports, terms, self._stations)
        return self._listener.endpoints

    def connect(self, endpoints: dict[str, list[Endpoint]]) -> None:
        assert self._listener
        following = self._nodes[(self._rank + 1) % len(self._nodes)]
        try:
            if onward := [station for station in self._stations if station < 2 * len(self._nodes) - 2]:
                endpoint = self._route(following, endpoints[following])
                for station in onward:
                    self._downstream[station] = dialing.dial(following, endpoint, self._terms, station + 1)
            for station in self._stations:
                peer = self._nodes[self._rank - 1] if station else "the caller"
                self._upstream[station] = self._listener.link(station, peer)
        finally:
            self._listener.close()

    def _route(self, peer: str, endpoints: list[Endpoint]) -> Endpoint:
        known = [endpoint for endpoint in endpoints if endpoint.ip == self._fastest.get(peer)]
        endpoint = dialing.fastest(peer, known or endpoints, self._terms, self._rank + 1)
        if not self._terms.is_small:
            self._fastest[peer] = endpoint.ip
        return endpoint

    def measure_link(self) -> float:
        """The bytes a second that reach this node while every link is in use."""
        rates = []

        def send() -> None:
            link, end = self._downstream[self._rank], time.monotonic() + _LINK_TRIAL
            next(sent for sent in link.gauge() if time.monotonic() > end or sent > self._terms.size // 8)
            link.end_gauge()

        incoming = self._upstream[self._rank or len(self._nodes)]
        self._watching(send, lambda: rates.append(incoming.answer_gauge()))
        return rates[0]

    def measure_storage(self, kind: type[Sink], most: int) -> float:
        """The bytes a second at which this node reads the start of its share, which is kept for `carry`."""
        share, held, size = iter(self.node.worker(kind).take_share() or ()), [], 0
        start = time.monotonic()
        for batch in self.node.meter.timed("source", share):
            held.append(batch)
            size += sum(len(piece.data) for piece in batch)
            if size >= most or time.monotonic() > start + _STORAGE_TRIAL:
                break
        self._share = itertools.chain((held.pop(0) for _ in range(len(held))), share)
        return size / (time.monotonic() - start)

    def carry(self, kind: type[Sink], in_order: bool, all_read: bool) -> None:
        """One round: until the caller and every reader have sent all they have."""
        sink = self.node.worker(kind)
        share, self._share, self._received = self._share or sink.take_share(), None, 0
        writers = 1 if in_order else min(8, parallel.cpus() // 2)

        def take(station: int) -> None:
            incoming = self._upstream[station].frames(parallel.in_flight(writers))
            parallel.for_each(sink.accept, self._pass_on(incoming, station), writers)

        def serve(station: int) -> None:
            if share is not None and station == self._rank:
                own = self._send_own(share, all_read)
                parallel.together(lambda: take(station), lambda: parallel.for_each(sink.accept, own, writers))
            else:
                take(station)
            if station in self._downstream:
                self._downstream[station].send(None)

        self._watching(*(functools.partial(serve, station) for station in self._stations))

    def _watching(self, *functions: Callable[[], object]) -> None:
        """Run all at once, and fail if a link stops carrying what is sent on it."""
        ended = threading.Event()

        def work() -> None:
            try:
                parallel.together(*functions)
            finally:
                ended.set()

        def watch() -> None:
            while not ended.wait(self._terms.patience / 8):
                for link in list(self._downstream.values()):
                    link.check()

        parallel.together(work, watch)

    def _pass_on(self, incoming: Iterable[Frame], station: int) -> Iterator[Batch]:
        for frame in self.node.meter.timed("network", incoming):
            if frame.last_rank != self._rank:
                with self.node.meter.waiting_for("network"):
                    self._downstream[station].send(frame)
            batch = frames.decode(frame)
            with self._arrival:
                self._received += len(frame.data)
                self._arrival.notify()
            yield batch

    def _send_own(self, batches: Iterable[Batch], all_read: bool) -> Iterator[Batch]:
        sent = 0
        for batch in self.node.meter.timed("source", batches):
            frame = frames.encode(batch, (self._rank - 1) % len(self._nodes))
            with self.node.meter.waiting_for("network"):
                if all_read:
                    self._keep_in_step(sent)
                self._downstream[self._rank].send(frame)
            sent += len(frame.data)
            yield batch

    def _keep_in_step(self, sent: int) -> None:
        """Left alone, the readers at the chain's end fill it, and the others' shares wait their turn. In
        step, all links are busy throughout, and each carries one share less than the whole."""

        def is_due() -> bool:
            return sent <= self._received / (len(self._nodes) - 1) + _LEAD

        pause = 0.001
        with self._arrival:
            while not is_due() and not all(link.is_idle() for link in self._downstream.values()):
                self._arrival.wait_for(is_due, pause)
                pause = min(2 * pause, 0.05)

    def close(self) -> None:
        self._share = None
        if self._listener:
            self._listener.close()
        for links in (self._upstream, self._downstream):
            while links:
                links.popitem()[1].close()
