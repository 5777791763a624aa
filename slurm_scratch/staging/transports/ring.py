"""A node's place in the relay: it takes frames from the node before it and passes them to the next.

A plain ring can deadlock with every buffer full, so this one is unrolled into a chain of stations that
goes round almost twice: with N nodes, rank R has station R and station N + R. A frame enters at its
reader's first station, and leaves the chain at the rank before that reader's.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import BLOCK, Batch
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
        # In this round, the bytes that this node has read for the others, and that they have read for it.
        self._sent, self._received, self._arrival = 0, 0, threading.Condition()

    def listen(
        self, nodes: list[str], terms: Terms, ports: Sequence[int], allowed: Sequence[str]
    ) -> list[Endpoint]:
        self.close()
        self._nodes, self._terms, self._rank = nodes, terms, nodes.index(self.node.name)
        self._stations = range(self._rank, 2 * len(nodes) - 1, len(nodes))
        addresses = networks.usable(list(networks.own_addresses()), allowed)
        self._listener = Listener(addresses, ports, terms, self._stations)
        return self._listener.endpoints

    def connect(self, endpoints: dict[str, list[Endpoint]]) -> int:
        """Link this node to its two neighbours, and return its number of processors."""
        assert self._listener
        following = self._nodes[(self._rank + 1) % len(self._nodes)]
        last_station = 2 * len(self._nodes) - 2
        try:
            if onward := [station for station in self._stations if station < last_station]:
                endpoint = self._route(following, endpoints[following])
                for station in onward:
                    self._downstream[station] = dialing.dial(following, endpoint, self._terms, station + 1)
            for station in self._stations:
                peer = self._nodes[self._rank - 1] if station else "the caller"
                self._upstream[station] = self._listener.link(station, peer)
        finally:
            self._listener.close()
        return parallel.cpus()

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
        share = iter(self.node.worker(kind).take_share() or ())
        sample, size = [], 0
        start = time.monotonic()
        for batch in self.node.meter.timed("source", share):
            sample.append(batch)
            size += sum(len(piece.data) for piece in batch)
            if size >= most or time.monotonic() > start + _STORAGE_TRIAL:
                break
        self._share = itertools.chain((sample.pop(0) for _ in range(len(sample))), share)
        return size / (time.monotonic() - start)

    def carry(self, kind: type[Sink], lanes: int, all_read: bool) -> None:
        """One round: until the caller and every reader have sent all they have.

        In each lane, one thread receives, checks, forwards and writes a block, and waits for no other."""
        sink = self.node.worker(kind)
        share, self._share = self._share or sink.take_share(), None
        own = None if share is None else parallel.Shared(self.node.meter.timed("source", share))
        self._sent = self._received = 0
        upstream = {station: link.lanes(lanes) for station, link in self._upstream.items()}
        downstream = {station: link.lanes(lanes) for station, link in self._downstream.items()}

        def serve(station: int, lane: int) -> None:
            onward = downstream[station][lane] if station in downstream else None
            work = [lambda: self._pass_on(upstream[station][lane], onward, sink)]
            if own and onward and station == self._rank:
                work.append(lambda: self._send_own(own, onward, sink, all_read))
            parallel.together(*work)
            if onward:
                onward.send(None)

        self._watching(
            *(functools.partial(serve, at, lane) for at in self._stations for lane in range(lanes))
        )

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

    def _pass_on(self, incoming: Link, onward: Link | None, sink: Sink) -> None:
        for frame in self.node.meter.timed("network", incoming.frames()):
            if onward and frame.last_rank != self._rank:
                with self.node.meter.waiting_for("network"):
                    onward.send(frame)
            with self._arrival:
                self._received += len(frame.data)
                self._arrival.notify_all()
            sink.accept(frames.decode(frame))

    def _send_own(self, batches: Iterable[Batch], onward: Link, sink: Sink, all_read: bool) -> None:
        for batch in batches:
            frame = frames.encode(batch, (self._rank - 1) % len(self._nodes))
            with self.node.meter.waiting_for("network"):
                if all_read:
                    self._keep_in_step(len(frame.data))
                onward.send(frame)
            sink.accept(batch)

    def _keep_in_step(self, size: int) -> None:
        """Wait while this node is ahead of the other readers. Otherwise those at the chain's end would fill
        it, and the rest would wait. In step, every link stays busy, and carries all shares but one."""

        def is_due() -> bool:
            return self._sent <= self._received / (len(self._nodes) - 1) + _LEAD

        pause = 0.001
        with self._arrival:
            while not is_due() and not all(link.is_idle() for link in self._downstream.values()):
                self._arrival.wait_for(is_due, pause)
                pause = min(2 * pause, 0.05)
            self._sent += size

    def close(self) -> None:
        self._share = None
        if self._listener:
            self._listener.close()
        for links in (self._upstream, self._downstream):
            while links:
                links.popitem()[1].close()
