"""A transport's end on a node. Agents import this, and so do not pay for the caller's side."""

import abc
import io
from collections.abc import Iterable

from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch


class Sink(Worker, abc.ABC):
    """Where a transport leaves what it carries."""

    @abc.abstractmethod
    def accept(self, batch: Batch) -> None:
        """Several threads may call this. The pieces' data may be overwritten once it has returned."""

    def take_share(self) -> Iterable[Batch] | None:
        """What this node reads for all the others in the next `send`, if the transport can carry it."""
        return None


class Inbox(Worker):
    def unpack(self, sink: type[Sink], packed: bytes) -> None:
        for frame in frames.read_frames(io.BytesIO(packed).read):
            self.node.worker(sink).accept(frames.decode(frame))
