"""How batches get from the caller to a sink on each of some nodes."""

import abc
import os
from collections.abc import Iterable, Iterator

from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.transports.sink import Inbox, Sink


class Transport(abc.ABC):
    name: str

    def __init__(self, agents: Agents, nodes: list[str], sink: type[Sink]) -> None:
        self.agents, self.nodes, self.sink = agents, nodes, sink

    @abc.abstractmethod
    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        """Return when every node has taken in every batch."""

    def close(self) -> None:  # noqa: B027
        pass

    def metered(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        meter = self.agents.meter
        for batch in meter.timed("source", batches):
            meter.advance(0, os.fsdecode(batch[-1].entry.path) if batch else None)
            if batch:
                yield batch


class LocalTransport(Transport):
    name = "local"

    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        node = self.agents.in_process()

        def write() -> None:
            for batch in self.metered(batches):
                with self.agents.meter.waiting_for("disk"):
                    node.worker(self.sink).accept(batch)

        self.agents.here("copying", write)


class ThroughSrun(Transport):
    """Sends everything in one call to the agents, and so suits only a few kilobytes."""

    name = "srun"

    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        def pack() -> bytes:
            return b"".join(frame.head + frame.data for frame in map(frames.encode, self.metered(batches)))

        packed = self.agents.here("reading the source", pack) + frames.END
        self.agents.on(self.nodes).call(Inbox.unpack, self.sink, packed)
