"""Gets a source's data to the nodes that have claimed it, by the best way that works."""

import contextlib
from collections.abc import Iterable

from slurm_scratch import debug
from slurm_scratch.config import Staging
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import parallel, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import Manifest
from slurm_scratch.staging.sources.base import Listed
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.stage_in.node import Reading, Receiver, marked, union
from slurm_scratch.staging.transports.base import InProcess, Transport
from slurm_scratch.text import say


class Delivery:
    def __init__(self, agents: Agents, scratch: str, settings: Staging, via: str) -> None:
        self._agents, self._scratch, self._settings = agents, scratch, settings
        self._via = via if settings.relay else "sbcast"
        self._why = "it is the default" if via == "auto" else "--via says so"
        self._why = self._why if settings.relay else "this site has turned the relay off"

    def _transport(self, nodes: list[str]) -> "contextlib.closing[Transport]":
        agents = self._agents
        if agents.is_in_process:
            debug.trace("transport: local, as the only node is this one")
            return contextlib.closing(InProcess(agents, nodes, Receiver))
        if self._via != "sbcast":
            from slurm_scratch.staging.transports.relay import Relay

            debug.trace(f"transport: relay, as {self._why}")
            try:
                return contextlib.closing(Relay(agents, nodes, Receiver, self._settings.ports))
            except ScratchError as error:
                if agents.lost:
                    raise
                if self._via == "relay":
                    raise ScratchError(str(error), "--via sbcast needs no open port") from None
                say(f"using sbcast, which is slower, since the relay cannot start: {error}")
                self._via, self._why = "sbcast", "the relay cannot start"
        debug.trace(f"transport: sbcast, as {self._why}")
        from slurm_scratch.staging.transports.sbcast import Sbcast

        return contextlib.closing(
            Sbcast(agents, nodes, Receiver, self._scratch, self._settings.stall_timeout)
        )

    def stream(
        self, name: str, batches: Iterable[Batch], listing: Manifest, least: int, nodes: list[str]
    ) -> str:
        """`listing` is complete when `batches` ends. Returns the transport's name."""
        self._agents.on(nodes).call(Receiver.expect_stream, least)
        with self._transport(nodes) as transport:
            with progress.shown(name, None, lambda: self._agents.bytes_done() / len(nodes)):
                transport.send(batches, in_order=True)
            transport.send(frames.manifest_batches(listing), in_order=True)
        return transport.name

    def listed(
        self, source: Listed, listing: Manifest, nodes: list[str], is_sharded: bool
    ) -> tuple[str, int, int]:
        """The transport's name, and the files and bytes that some node lacked."""
        agents = self._agents
        with self._transport(nodes) as transport:
            transport.send(frames.manifest_batches(listing), in_order=True)
            surveys = agents.on(nodes).call(Receiver.survey).values()
            needed = union(bitmap for bitmap, _ in surveys)
            files = int.from_bytes(needed, "little").bit_count()
            size = listing.size
            if files < listing.files:
                size = sum(entry.size for entry in marked(listing, needed))
            scale = size / max(1, sum(own for _, own in surveys))
            readers = self._readers(source, transport) if files else []
            with progress.shown(source.name, size, lambda: agents.bytes_done() * scale):
                if not readers:
                    transport.send(source.read(marked(listing, needed), files, size))
                    return transport.name, files, size
                assert isinstance(source, OnDisk)
                path, follow = source.label, source.tree.follow
                # Where a node is taken to be until it says otherwise.
                agents.meter.file = source.tree.describe(next(marked(listing, needed)).path)
                if len(readers) == len(nodes) and (is_sharded or len(nodes) == 1):
                    for wave in parallel.batched(nodes, self._settings.readers):
                        agents.on(wave).call(Receiver.fetch, path, follow)
                else:
                    readers = readers[:: -(-len(readers) // self._settings.readers)]
                    share = Reading(
                        path=path,
                        follow_symlinks=follow,
                        readers=readers,
                        needed=needed,
                        files=files,
                        size=size,
                    )
                    debug.trace(f"{hostlist.fold(readers)} will each read a part of the source")
                    agents.on(readers).call(Receiver.read_for_all, share)
                    transport.send(())
        return transport.name, files, size

    def _readers(self, source: Listed, transport: Transport) -> list[str]:
        """The nodes that have shown that they see the caller's source."""
        if not isinstance(source, OnDisk) or transport.name == "sbcast":
            return []
        if self._agents.is_in_process:
            return transport.nodes
        ours = source.tree.fingerprint()
        theirs = self._agents.on(transport.nodes).call(Receiver.fingerprint, source.label)
        return [
            node
            for node, marks in theirs.items()
            if any(a and a == b for a, b in zip(ours, marks, strict=True))
        ]
