"""The transport that passes blocks from node to node over TCP, so that each link carries one copy."""

import os
from collections.abc import Iterable, Sequence

from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.transports.base import Sink, Transport
from slurm_scratch.staging.transports.ring import Link, Ring


class Relay(Transport):
    name = "relay"
    _link: Link

    def __init__(self, agents: Agents, nodes: list[str], sink: type[Sink], ports: Sequence[int]) -> None:
        # What the caller sends goes to the first node, which had best be the caller's own.
        first = nodes.index(node_name()) if node_name() in nodes else 0
        super().__init__(agents, nodes[first:] + nodes[:first], sink)
        secret = os.urandom(32).hex()  # It reaches the agents on their stdin.
        addresses = agents.on(self.nodes).call(Ring.listen, self.nodes, secret, ports)

        def dial() -> None:
            self._link = Link.dial(self.nodes[0], addresses[self.nodes[0]], secret, 0)

        agents.on(self.nodes, beside=dial).call(Ring.connect, addresses)

    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        def feed() -> None:
            for batch in self.metered(batches):
                frame = frames.encode(batch, len(self.nodes) - 1)
                with self.agents.meter.waiting_for("network"):
                    self._link.send(frame)
            self._link.send(None)

        self.agents.on(self.nodes, beside=feed).call(Ring.carry, self.sink, in_order)

    def close(self) -> None:
        self._link.close()
