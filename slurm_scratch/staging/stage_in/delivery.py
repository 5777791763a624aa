"""Gets a source's data to the nodes that have claimed it, by the best way that works."""

import contextlib
import functools
import math
import operator
import os
from collections.abc import Iterable
from typing import NamedTuple

from slurm_scratch import debug
from slurm_scratch.config import Staging
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import parallel, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import Manifest
from slurm_scratch.staging.sources.base import Listed, Source
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.stage_in import visibility
from slurm_scratch.staging.stage_in.node import Receiver, marked
from slurm_scratch.staging.stage_in.spec import Lack
from slurm_scratch.staging.transports.base import LocalTransport, ThroughSrun, Transport
from slurm_scratch.text import say
from slurm_scratch.units import GiB, KiB, MiB, format_size

# Up to this many bytes reach the agents on their stdin sooner than they could open a relay.
_TINY = 64 * KiB
# Less than this is not worth measuring, and too little to measure with.
_WORTH_MEASURING = 16 * MiB
# Reading directly multiplies the file server's load, so it must be this many times as fast.
_CLEARLY = 2
# About what an entry takes in a manifest.
_ENTRY_SIZE = 32


class Delivered(NamedTuple):
    via: str
    # What some node lacked.
    lack: Lack = Lack()


class Delivery:
    def __init__(self, agents: Agents, scratch: str, settings: Staging, via: str) -> None:
        self._agents, self._scratch, self._settings = agents, scratch, settings
        # What the user asks for is done or fails. The site's choice gives way where it cannot work.
        self._asked = via
        self._via = settings.via if via == "auto" else via
        self._why = "staging.via says so" if via == "auto" else "--via says so"
        self.shows_progress = True
        self._no_relay = "" if settings.relay else "this site has turned the relay off"

    def _is_tiny(self, size: int) -> bool:
        return size <= _TINY and self._via in ("auto", "direct")

    def _transport(self, nodes: list[str], size: int, is_for_data: bool = True) -> Transport:
        agents = self._agents
        if agents.is_in_process:
            return LocalTransport(agents, nodes, Receiver)
        if self._is_tiny(size):
            return ThroughSrun(agents, nodes, Receiver)
        if self._via != "sbcast" and not self._no_relay:
            from slurm_scratch.staging.transports.relay import Relay

            try:
                return Relay(agents, nodes, Receiver, self._settings, size)
            except ScratchError as error:
                if agents.lost:
                    raise
                if self._asked == "relay":
                    raise ScratchError(str(error), error.hint or "--via sbcast needs no open port") from None
                self._no_relay = f"the relay cannot start: {error}"
                if is_for_data:
                    say(f"using sbcast, which is slower, since {self._no_relay}", error.hint)
        from slurm_scratch.staging.transports.sbcast import Sbcast

        return Sbcast(agents, nodes, Receiver, self._scratch, self._settings.stall_timeout)

    def abandon(self) -> None:
        """After a failure, have each node that still answers drop its links and its claim."""
        from slurm_scratch.staging.transports.ring import Ring

        for let_go in (Ring.close, Receiver.close):
            self._agents.on().try_call(let_go)

    def _chosen(self, name: str, why: str) -> str:
        """Trace the chosen transport, and return its name. `why` applies if `auto` or `direct` chose."""
        if name == "local":
            why = "the only node is this one"
        elif name == self._via:
            why = self._why
        elif name == "sbcast":
            why = self._no_relay
        elif name == "srun":
            why = f"there is less than {format_size(_TINY)}"
        debug.trace(f"transport: {name}, as {why}")
        return name

    def _note_not_on_disk(self, name: str) -> None:
        if self._asked == "direct" and not self._agents.is_in_process:
            say(f"{name} is read once and passed on: --via direct is for files and directories on disk")

    def stream(
        self, name: str, batches: Iterable[Batch], listing: Manifest, least: int, nodes: list[str]
    ) -> Delivered:
        """Send a source that lists itself as it is read: `listing` is complete when `batches` ends."""
        self._note_not_on_disk(name)
        self._agents.on(nodes).call(Receiver.expect_stream, least)
        with contextlib.closing(self._transport(nodes, max(least, GiB // 4))) as transport:
            self._chosen(transport.name, "the caller unpacks the source")
            files = progress.Files(None, lambda: self._agents.files_done() / len(nodes))
            with progress.shown(name, None, lambda: self._agents.bytes_done() / len(nodes), files):
                transport.send(batches, in_order=True)
            transport.send(frames.manifest_batches(listing), in_order=True)
        return Delivered(transport.name, Lack(b"", listing.files, listing.size))

    def links(self, listing: Manifest, nodes: list[str]) -> Delivered:
        """Send only the manifest, for the first transfer of --background."""
        size = listing.count * _ENTRY_SIZE
        with contextlib.closing(self._transport(nodes, size, is_for_data=False)) as transport:
            self._survey(transport, listing, nodes)
        return Delivered(transport.name)

    def _survey(self, transport: Transport, listing: Manifest, nodes: list[str]) -> tuple[Lack, list[Lack]]:
        """Send the manifest. Returns what any node lacks, and a list of what each one lacks."""
        transport.send(frames.manifest_batches(listing), in_order=True)
        each = list(self._agents.on(nodes).call(Receiver.survey, listing.count).values())
        if len(set(each)) == 1:
            return each[0], each
        bits = functools.reduce(operator.or_, {int.from_bytes(own.needed, "little") for own in each})
        needed = bits.to_bytes(len(each[0].needed), "little")
        return Lack(needed, bits.bit_count(), sum(entry.size for entry in marked(listing, needed))), each

    def _progress(self, title: str, lack: Lack, each: list[Lack]) -> contextlib.AbstractContextManager[None]:
        if not self.shows_progress:
            return contextlib.nullcontext()
        # The agents count a file once for each node that lacks it.
        scale = lack.size / max(1, sum(own.size for own in each))
        share = lack.files / max(1, sum(own.files for own in each))
        files = progress.Files(lack.files, lambda: self._agents.files_done() * share)
        return progress.shown(title, lack.size, lambda: self._agents.bytes_done() * scale, files)

    def from_caches(
        self, source: Source, listing: Manifest, nodes: list[str], holders: list[str]
    ) -> Delivered | None:
        """As `listed`, but read from the entries that `holders` have. None if that needs a relay that
        cannot be had, or another route was asked for. A stream's `listing` is filled in."""
        if self._asked == "direct" or self._via == "sbcast" or self._no_relay:
            return None
        holders = self._spread(holders)
        size = max(listing.footprint, _TINY + 1) if isinstance(source, Listed) else GiB
        with contextlib.closing(self._transport([*nodes, *holders], size)) as transport:
            if transport.name != "relay":
                return None
            if not isinstance(source, Listed):
                self._list_cached(holders[0], listing)
            lack, each = self._survey(transport, listing, nodes)
            self._chosen("relay", f"it is in the cache on {hostlist.fold(sorted(holders))}")
            with self._progress(source.title, lack, each):
                self._agents.on(transport.nodes).call(Receiver.read_for_all, holders, lack)
                transport.send(())
        return Delivered("relay", lack)

    def _list_cached(self, holder: str, listing: Manifest) -> None:
        theirs = Manifest()
        for chunk in self._agents.on([holder]).call(Receiver.list_cached)[holder]:
            theirs.add_chunk(chunk)
        for entry in theirs:
            listing.add(entry)

    def listed(self, source: Listed, listing: Manifest, nodes: list[str], is_sharded: bool) -> Delivered:
        agents, manifest_size = self._agents, listing.count * _ENTRY_SIZE
        # A file that is compressed, or on tape, may have few blocks and no hole. So this goes by the size.
        total = manifest_size + listing.size
        is_tiny = self._via == "auto" and not agents.is_in_process and self._is_tiny(total)
        readers = [] if is_tiny else self._readers(source, nodes)
        is_direct = self._via == "direct" and readers == nodes and not agents.is_in_process
        load = manifest_size if is_direct or is_tiny else manifest_size + max(listing.footprint, _TINY)
        with contextlib.closing(self._transport(nodes, load, is_for_data=not is_direct)) as transport:
            lack, each = self._survey(transport, listing, nodes)
            via = "direct" if is_direct else transport.name
            files = marked(listing, lack.needed)
            if not lack.files:
                return Delivered(self._chosen(via, "no file is lacking"))
            with self._progress(source.title, lack, each):
                if not readers or via == "sbcast":
                    self._chosen(via, "only the caller reads the source")
                    transport.send(source.read(files, lack.files, lack.size))
                    return Delivered(via, lack)
                assert isinstance(source, OnDisk)
                # A message about a stall names this file, unless the node has reported another.
                agents.meter.file = source.tree.describe(next(files).path)
                if is_direct or (readers == nodes and (is_sharded or len(nodes) == 1)):
                    self._chosen(via, "no two nodes lack the same file, and each reads its own")
                    self._fetch(source, nodes)
                else:
                    via = self._share(source, transport, readers, lack, min(lack.size, listing.footprint))
        return Delivered(via, lack)

    def _readers(self, source: Listed, nodes: list[str]) -> list[str]:
        """The nodes that have shown that they see the caller's source."""
        if not isinstance(source, OnDisk):
            self._note_not_on_disk(source.title)
            return []
        if self._agents.is_in_process:
            return nodes
        if self._via == "sbcast":
            return []
        readers = visibility.seeing(self._agents, nodes, source.tree, self._asked == "direct")
        if self._asked == "direct" and readers != nodes:
            others = hostlist.fold(sorted(set(nodes) - set(readers)))
            hint = "--via direct needs a source on shared storage; leave it out"
            raise ScratchError(f"{others} cannot see the same {source.label} as this host", hint)
        return readers

    def _spread(self, readers: list[str]) -> list[str]:
        """Choose at most staging.readers of the nodes, in a random order. A node that got the same share as
        in an earlier job would have it in its page cache, and make the storage seem fast."""
        stride = math.ceil(len(readers) / self._settings.readers)
        return sorted(readers[::stride], key=lambda _: os.urandom(4))

    def _fetch(self, source: OnDisk, nodes: list[str]) -> None:
        for wave in parallel.batched(nodes, self._settings.readers):
            self._agents.on(wave).call(Receiver.fetch, source.label, source.tree.follow)

    def _share(self, source: OnDisk, relay: Transport, seeing: list[str], lack: Lack, stored: int) -> str:
        """Have the readers divide the source among them, unless all would be done sooner on their own."""
        from slurm_scratch.staging.transports.relay import Relay
        from slurm_scratch.staging.transports.ring import Ring

        assert isinstance(relay, Relay)
        nodes, readers = relay.nodes, self._spread(seeing)
        self._agents.on(nodes).call(Receiver.read_for_all, readers, lack, source.label, source.tree.follow)
        if len(nodes) > self._settings.readers:
            why = f"{len(nodes)} nodes are more than may read at once (staging.readers)"
        elif len(readers) < len(nodes):
            why = "not every node sees the source"
        elif stored < _WORTH_MEASURING or self._via != "auto":
            why = f"{format_size(stored)} is too little to measure"
        else:
            link, storage = relay.measure(stored)
            why = (
                f"each node reads {format_size(storage)}/s while all {len(nodes)} do, and a link carries "
                f"{format_size(link)}/s; direct must be {_CLEARLY} times as fast"
            )
            if storage > _CLEARLY * link:
                self._agents.on(nodes).call(Ring.close)  # That lets go of what was read for the relay.
                self._chosen("direct", why)
                self._fetch(source, nodes)
                return "direct"
        self._chosen("relay", why)
        debug.trace(f"{hostlist.fold(sorted(readers))} will each read a part of the source")
        relay.send((), all_read=len(readers) == len(nodes))
        return "relay"
