"""The transport that needs no open port: bounded segments, each sent with sbcast and unpacked by agents."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable

from slurm_scratch import layout
from slurm_scratch.slurm import transfer
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.agents.server import traced
from slurm_scratch.staging.files import segments
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.transports.base import Transport
from slurm_scratch.staging.transports.sink import Sink


class Unpacker(Worker):
    _path = ""

    def prepare(self, path: str) -> int:
        self._path = path
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return segments.size_for(os.path.dirname(path))

    def unpack(self, sink: type[Sink], nodes: list[str]) -> None:
        """sbcast cannot leave out a node, so those that are not in `nodes` drop the segment."""
        if self.node.name in nodes:
            for batch in segments.read(self._path):
                self.node.worker(sink).accept(batch)
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


class Sbcast(Transport):
    name = "sbcast"

    def __init__(
        self, agents: Agents, nodes: list[str], sink: type[Sink], scratch: str, stall_timeout: float
    ) -> None:
        super().__init__(agents, nodes, sink)
        self._path, self._timeout = f"{scratch}/{layout.WORK}/segment-{os.urandom(6).hex()}", stall_timeout
        self._limit = min(agents.call(Unpacker.prepare, self._path).values())
        # A salloc shell may be on a login host, which has no scratch.
        self._outbox = os.path.dirname(self._path) if os.path.isdir(os.path.dirname(self._path)) else None

    def send(self, batches: Iterable[Batch], in_order: bool = False) -> None:
        assert self.agents.job
        source = self.metered(batches)
        with tempfile.NamedTemporaryFile(dir=self._outbox, prefix="outgoing-") as segment:
            pack = functools.partial(segments.write, segment.name, source, self._limit)
            while self.agents.here("packing a segment", pack):
                with traced("sbcast", self.agents.meter), self.agents.meter.waiting_for("network"):
                    transfer.sbcast(self.agents.job, segment.name, self._path, min(120, self._timeout))
                self.agents.call(Unpacker.unpack, self.sink, self.nodes)
