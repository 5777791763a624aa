"""The transport that passes blocks from node to node over TCP, so that each link carries one copy."""

import functools
import os
from collections.abc import Iterable

from slurm_scratch.config import Staging
from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.transports import dialing, networks
from slurm_scratch.staging.transports.base import Transport
from slurm_scratch.staging.transports.link import Link
from slurm_scratch.staging.transports.ring import Ring
from slurm_scratch.staging.transports.sink import Sink
from slurm_scratch.units import MiB

# The seconds of silence after which a link is taken for dead.
_PATIENCE = 48


class Relay(Transport):
    """`size` is about how many bytes the relay is to carry."""

    name = "relay"
    _link: Link

    def __init__(
        self, agents: Agents, nodes: list[str], sink: type[Sink], settings: Staging, size: int
    ) -> None:
        # What the caller sends goes to the first node, which had best be the caller's own.
        first = nodes.index(node_name()) if node_name() in nodes else 0
        super().__init__(agents, nodes[first:] + nodes[:first], sink)
        # The secret reaches the agents on their stdin.
        terms = dialing.Terms(os.urandom(32).hex(), size, min(_PATIENCE, settings.stall_timeout / 2))
        allowed = ["127.0.0.1/32"] if agents.is_on_this_host else settings.network
        listening = agents.on(self.nodes).call(Ring.listen, self.nodes, terms, settings.ports, allowed)
        endpoints = networks.distinct(listening)

        def dial() -> None:
            node = self.nodes[0]
            choices = endpoints[node][:1] if node == node_name() else endpoints[node]
            self._link = dialing.dial(node, dialing.fastest(node, choices, terms, 0), terms, 0)

        cpus = min(agents.on(self.nodes, beside=dial).call(Ring.connect, endpoints).values())
        self._lanes = max(1, min(cpus - 1, terms.streams))  # The kernel's own work needs a processor too.

    def send(self, batches: Iterable[Batch], in_order: bool = False, all_read: bool = False) -> None:
        """`all_read` says that every node has a share to read."""
        lanes = 1 if in_order else self._lanes
        source = parallel.Shared(self.metered(batches))

        def feed(lane: Link) -> None:
            for batch in source:
                frame = frames.encode(batch, len(self.nodes) - 1)
                with self.agents.meter.waiting_for("network"):
                    lane.send(frame)
            lane.send(None)

        feeds = [functools.partial(feed, lane) for lane in self._link.lanes(lanes)]
        on_all = self.agents.on(self.nodes, beside=lambda: parallel.together(*feeds))
        on_all.call(Ring.carry, self.sink, lanes, all_read)

    def measure(self, size: int) -> tuple[float, float]:
        """The bytes a second that a link carries, and that a node reads while all nodes read. Each node needs
        a share of the `size` bytes. Both are medians, as one node may have the source in its page cache."""
        on_all, count = self.agents.on(self.nodes), len(self.nodes)
        links = sorted(on_all.call(Ring.measure_link).values())
        sample = min(max(4 * MiB, size // count // 16), 32 * MiB)
        reads = sorted(on_all.call(Ring.measure_storage, self.sink, sample).values())
        return links[count // 2], reads[(count - 1) // 2]

    def close(self) -> None:
        self._link.close()
