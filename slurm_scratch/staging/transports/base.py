"""How batches get from the caller to the `Receiver` on each of some nodes."""

import abc
import os
from collections.abc import Iterable, Iterator

from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.stage_in.node import Receiver


class Transport(abc.ABC):
    name: str

    def __init__(self, agents: Agents, nodes: list[str]) -> None:
        self.agents, self.nodes = agents, nodes

    @abc.abstractmethod
    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        """Return when every node has taken in every batch."""

    def close(self) -> None:  # noqa: B027
        pass

    def metered(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.agents.meter.advance(0, os.fsdecode(batch[-1].entry.path) if batch else None)
            if batch:
                yield batch


class InProcess(Transport):
    name = "local"

    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        assert self.agents.local
        receiver = self.agents.local.worker(Receiver)
        for batch in batches:
            receiver.accept(batch)
