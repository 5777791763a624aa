"""stage-in, as its caller sees it: list each source once, and get it to every node."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import xxhash

from slurm_scratch import location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import current_job, node_name, user_name
from slurm_scratch.staging import paths, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import page_cache, selection
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import FILE, Manifest
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.base import Listed, Source, Stream
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.open import open_source
from slurm_scratch.staging.sources.subset import FromList, Siblings
from slurm_scratch.staging.stage_in import audience, claims, doubts
from slurm_scratch.staging.stage_in.delivery import Delivered, Delivery
from slurm_scratch.staging.stage_in.node import Receiver, is_marked
from slurm_scratch.staging.stage_in.plan import TransferPlan
from slurm_scratch.staging.stage_in.spec import CacheSpec, Gres, Sibling, State, TransferSpec
from slurm_scratch.staging.stage_in.target import Adapter
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_size

TRANSPORTS = ("auto", "relay", "direct", "sbcast")


@dataclass(frozen=True)
class StageInOptions:
    to: str | None = None
    via: str = "auto"
    shard: bool = False
    cache: bool = False
    extract: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    follow_symlinks: bool = False
    dry_run: bool = False
    no_sign_request: bool = False
    request_payer: bool = False
    writable: bool = False
    files_from: str | None = None
    group: str | None = None

    def check(self) -> None:
        if self.via not in TRANSPORTS:
            raise UsageError(f"'{self.via}' is not a transport", f"choose from {', '.join(TRANSPORTS)}")
        if self.writable and not self.cache:
            raise UsageError(
                "--writable needs --cache", "without either, the copy is the job's own to change"
            )
        if self.group is not None:
            if not self.cache:
                raise UsageError("--group needs --cache", "only the cache is shared")
            audience.find_group(self.group)


@dataclass
class Staged:
    """What --json prints for a source."""

    source: str
    path: str
    nodes: int
    files: int = 0
    bytes: int = 0
    copied_files: int = 0
    copied_bytes: int = 0
    cached_nodes: int = 0
    via: str | None = None
    seconds: float = 0


def stage_in(given: Sequence[str], options: StageInOptions, config: Config) -> list[Staged]:
    with Agents(current_job(), config.staging.stall_timeout) as agents:
        return StageIn(agents, str(location.job_dir(config)), config, options).stage(given)


class StageIn:
    def __init__(self, agents: Agents, scratch: str, config: Config, options: StageInOptions) -> None:
        options.check()
        if options.via == "relay" and not config.staging.relay:
            raise UsageError("this site has turned the relay off", "leave out --via")
        self._agents, self._scratch, self._config, self._options = agents, scratch, config, options
        self._directory = "" if options.to is None else paths.inside(scratch, options.to)
        self._filter = Filter(options.include, options.exclude)
        self._delivery = Delivery(agents, scratch, config.staging, options.via)
        self._asked = self._start = time.monotonic()

    def stage(self, given: Sequence[str]) -> list[Staged]:
        """Stage the sources that the user named, and return a result for each."""
        agents, options = self._agents, self._options
        if options.files_from is not None and len(given) != 1:
            raise UsageError("--files-from takes one SOURCE: the directory that its paths are in")
        if options.extract:
            from slurm_scratch.staging.sources.archives import parts

            given = agents.here("looking for the parts of archives", functools.partial(parts.firsts, given))
        plan = agents.here(
            "opening the sources", lambda: TransferPlan(given, self._open, self._scratch, agents.meter)
        )
        results: dict[str, Staged] = {}
        together = options.cache or options.shard
        # Each tree needs a transfer of its own to be cached or sharded, or for patterns to start at its top.
        trees_too = not (together or options.include or options.exclude)
        for open_next in plan.transfers(together, trees_too, options.follow_symlinks):
            results |= self._stage(agents.here("opening a source", open_next))
        return [results[name] for name in plan.names]

    def stage_source(self, source: Listed) -> Staged:
        """Lay a source that is already open over whatever has its name, with no closing line.

        An entry's `owner` may be one node's index. With an empty name, it lands in `to` itself."""
        return self._stage(source, overlays=True)[source.name]

    def stage_adapted(self, source: Listed, version: str, size: int, adapter: type[Adapter]) -> str:
        """Stage a tree that each node adapts to its place, and return its path.

        The tree is listed only if some node lacks this version."""
        staged = self._result(source.label, source.name)
        with contextlib.closing(claims.Claim(self._agents, self._scratch, self._lock(source))) as claim:
            transfer = self._transfer_spec(source, version, size)
            transfer.adapter = adapter
            self._transfer(source, transfer, claim, functools.cache(lambda: self._list(source)), staged)
        return staged.path

    def _open(self, text: str) -> Source:
        options = self._options
        source = open_source(
            text,
            extract=options.extract,
            follow_symlinks=options.follow_symlinks,
            no_sign_request=options.no_sign_request,
            request_payer=options.request_payer,
        )
        if options.files_from is None:
            return source
        if not isinstance(source, OnDisk) or not os.path.isdir(source.label):
            hint = "--include chooses from an archive or an S3 prefix"
            raise UsageError(f"--files-from needs a directory, and {text} is not one", hint)
        return FromList(source.tree.path, options.files_from, options.follow_symlinks)

    def _result(self, label: str, name: str) -> Staged:
        path = os.path.join(self._scratch, self._directory, name).rstrip("/")
        return Staged(label, path, len(self._agents.nodes))

    def _lock(self, source: Source, overlays: bool = False) -> str:
        """Names the lock by which transfers take turns.

        Any two sets of files from one directory share one, so what they have in common is copied once.
        An overlay has a lock of its own too, which leaves the name to the source that made it."""
        if overlays:
            return os.path.join(self._directory, source.name, f"\0{source.label}")
        name = f"\0{source.label}" if isinstance(source, Siblings) else source.name
        return os.path.join(self._directory, name)

    def _stage(self, source: Source, overlays: bool = False) -> dict[str, Staged]:
        """Make one transfer, and return a result for each name that it makes."""
        self._start = time.monotonic()
        staged, copied = self._result(source.label, source.name), b""
        if self._options.dry_run:
            listing = self._dry_run(source)
        else:
            lock = self._lock(source, overlays)
            with contextlib.closing(claims.Claim(self._agents, self._scratch, lock)) as claim:
                if claim.is_first():
                    self._agents.start(Receiver)
                listing = self._list(source) if isinstance(source, Listed) else Manifest()
                transfer = self._describe(source, listing)
                transfer.lock, transfer.overlays = lock, overlays
                copied = self._transfer(source, transfer, claim, lambda: listing, staged)
        return self._results(source, listing, staged, copied)

    def _results(self, source: Source, listing: Manifest, staged: Staged, copied: bytes) -> dict[str, Staged]:
        if not isinstance(source, Siblings):
            return {source.name: dataclasses.replace(staged, files=listing.files, bytes=listing.size)}
        shared = dataclasses.replace(staged, copied_files=0, copied_bytes=0)
        results = {
            name: dataclasses.replace(shared, source=label, path=self._result(label, name).path)
            for name, label in source.labels.items()
        }
        for entry in listing:
            if entry.kind == FILE:
                own = results[os.fsdecode(entry.path.partition(b"/")[0])]
                own.files, own.bytes = own.files + 1, own.bytes + entry.size
                if copied and is_marked(entry, copied):
                    own.copied_files, own.copied_bytes = own.copied_files + 1, own.copied_bytes + entry.size
        return results

    def _transfer(
        self,
        source: Source,
        transfer: TransferSpec,
        claim: claims.Claim,
        listed: Callable[[], Manifest],
        staged: Staged,
    ) -> bytes:
        """Fills in `staged`. Returns a bitmap of the files that some node lacked."""
        try:
            states = claim.take(transfer, self._asked)
            copied = self._fill(source, transfer, states, listed, staged) if states else b""
        except (ScratchError, OSError):
            # The nodes that did not fail still wait for data and lock the target, and agents may live on.
            self._delivery.abandon()
            raise
        staged.seconds = round(time.monotonic() - self._start, 3)
        is_quiet = transfer.overlays or transfer.background or (transfer.adapter and not staged.via)
        if staged.cached_nodes == staged.nodes:
            say(f"found {source.title} in the cache on {counted(staged.nodes, 'node')}")
        elif states and not is_quiet:
            say(_closing_line(source.title, listed(), staged))
        return copied

    def _fill(
        self,
        source: Source,
        transfer: TransferSpec,
        states: dict[str, State],
        listed: Callable[[], Manifest],
        staged: Staged,
    ) -> bytes:
        agents, copied = self._agents, b""
        staged.cached_nodes = sum(state == "cached" for state in states.values())
        if nodes := self._lacking(source, staged.path, states):
            # A share, or an environment that is adapted to its place, is of no use to another node.
            is_portable = not (transfer.is_sharded or transfer.adapter)
            holders = [node for node, state in states.items() if state == "cached" and is_portable]
            with page_cache.bounded(transfer.memory):
                staged.via, lack = self._deliver(source, transfer, listed(), nodes, holders)
                if isinstance(source, OnDisk) and lack.files:
                    doubts.settle(agents, nodes, source.tree, listed(), _audience(transfer))
            agents.on(nodes).call(Receiver.finish)
            copied, staged.copied_files, staged.copied_bytes = lack
        if transfer.cache:
            agents.call(Receiver.use_cache)
        agents.call(Receiver.release, True)
        agents.meter.file = ""
        return copied

    def _list(self, source: Listed) -> Manifest:
        listing, meter = Manifest(), self._agents.meter

        def read() -> None:
            meter.file = source.label
            with meter.waiting_for("source"):
                for entry in source.entries(self._filter, hard_links=not self._options.shard):
                    listing.add(entry)
                    meter.steps += 1

        self._agents.here(f"listing {source.label}", read)
        self._check_matched(source, listing)
        return selection.shard(listing, len(self._agents.nodes)) if self._options.shard else listing

    def _check_matched(self, source: Source, listing: Manifest) -> None:
        if self._filter.include and not any(entry.path or entry.kind == FILE for entry in listing):
            raise ScratchError(
                f"nothing in {source.label} matches --include", "--dry-run lists what would be copied"
            )

    def _select(self, source: Stream, listing: Manifest) -> Iterator[Batch]:
        nodes = len(self._agents.nodes) if self._options.shard else None
        yield from selection.from_stream(source.batches(self._filter), nodes, listing)
        self._check_matched(source, listing)

    def _describe(self, source: Source, listing: Manifest) -> TransferSpec:
        group = self._group_for(source, listing)
        if isinstance(source, Stream):
            version = repr((source.version, self._options.include, self._options.exclude))
            return self._transfer_spec(source, version, source.least_size, group)
        transfer = self._transfer_spec(source, listing.digest(), listing.footprint, group)
        if isinstance(source, Siblings):
            tops = {os.fsdecode(entry.path): entry for entry in listing if b"/" not in entry.path}
            for name, label in source.labels.items():
                alone = Manifest([tops[name]._replace(path=b"")]).digest()
                transfer.members[name] = Sibling(label, _key(label, name, alone, 0, group))
            if transfer.cache:
                largest = max(sorted(source.labels), key=lambda name: tops[name].size)
                transfer.cache.largest = transfer.members[largest].key
                transfer.origin = os.path.join(source.label, source.title)
        return transfer

    def _group_for(self, source: Source, listing: Manifest) -> int | None:
        """The gid of the group that may share the source's entry."""
        agents = self._agents
        if self._options.group is None or not agents.job:
            return None
        group = audience.find_group(self._options.group)
        step = f"checking who may read {source.label}"
        if objection := agents.here(step, lambda: audience.objection(source, listing, group, agents.meter)):
            say(f"{source.title} is cached for you alone: {objection}")
            return None
        return group.gid

    def _transfer_spec(
        self, source: Source, version: str, size: int, group: int | None = None
    ) -> TransferSpec:
        agents, config, options = self._agents, self._config, self._options
        shares = len(agents.nodes) if options.shard else 0
        key = _key(source.label, source.name, version, shares, group)
        cache = None
        if options.cache and agents.job:
            is_withdrawn = options.group is not None and group is None
            size //= shares or 1
            cache = CacheSpec(user_name(), agents.job.id, size, config.cache.max_size, group, is_withdrawn)
        elif options.cache:
            say(f"{source.title} is not cached: this is not a Slurm job")
        return TransferSpec(
            nodes=agents.nodes,
            caller=node_name(),
            scratch=self._scratch,
            target=os.path.join(self._directory, source.name),
            lock=self._lock(source),
            title=source.title,
            origin=source.label,
            key=key,
            receipt=f"{key} writable" if options.writable else key,
            is_stream=isinstance(source, Stream),
            is_sharded=options.shard,
            is_writable=options.writable,
            root=config.root,
            gres=Gres(config.quota.gres, config.quota.unit),
            cache=cache,
            memory=page_cache.requested_memory(),
        )

    def _lacking(self, source: Source, path: str, states: dict[str, State]) -> list[str]:
        nodes = [node for node, state in states.items() if state == "claimed"]
        is_in_place = source.label == os.path.join(os.path.realpath(os.path.dirname(path)), source.name)
        is_in_place &= isinstance(source, OnDisk) and not isinstance(source, Siblings)
        if self._options.shard and len(states) > 1 and (is_in_place or "shared" in states.values()):
            sharing = [node for node, state in states.items() if state == "shared"] or [node_name()]
            raise ScratchError(
                f"{hostlist.fold(sharing)} would hold more than a share in {path}", "leave out --shard"
            )
        if is_in_place and self._options.cache:
            raise UsageError(f"{path} is in scratch already, and cannot be cached", "leave out --cache")
        return [node for node in nodes if not (is_in_place and node == node_name())]

    def _deliver(
        self, source: Source, transfer: TransferSpec, listing: Manifest, nodes: list[str], holders: list[str]
    ) -> Delivered:
        if transfer.is_linking:
            return self._delivery.links(listing, nodes)
        if holders and (delivered := self._delivery.from_caches(source, listing, nodes, holders)):
            return delivered
        if isinstance(source, Listed):
            return self._delivery.listed(source, listing, nodes, self._options.shard)
        assert isinstance(source, Stream)
        is_part = self._options.shard or self._filter.include or self._filter.exclude
        least = 0 if is_part else source.least_size
        return self._delivery.stream(source.name, self._select(source, listing), listing, least, nodes)

    def _dry_run(self, source: Source) -> Manifest:
        listing = self._list(source) if isinstance(source, Listed) else Manifest()
        if isinstance(source, Stream):
            for _ in self._select(source, listing):  # A stream is listed by reading it.
                pass
        top = "" if isinstance(source, Siblings) else source.name
        for entry in listing:
            if entry.kind == FILE:
                node = f" to {self._agents.nodes[entry.owner]}" if self._options.shard else ""
                name = os.path.join(top, os.fsdecode(entry.path)).rstrip("/")
                say(f"would copy {name} ({format_size(entry.size)}){node}")
        amount = f"{counted(listing.files, 'file')}, {format_size(listing.size)}"
        say(f"would stage {source.title} ({amount}) to {counted(len(self._agents.nodes), 'node')}")
        return listing


def _audience(transfer: TransferSpec) -> audience.Audience | None:
    gid = transfer.cache.group if transfer.cache else None
    return None if gid is None else audience.Audience(audience.find_group(str(gid)))


def _key(label: str, name: str, version: str, shares: int, group: int | None) -> str:
    """Names a cache entry. Entries that earlier releases made are found only while this stays as it is."""
    facts = (label, name, version, shares) if group is None else (label, name, version, shares, group)
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def _closing_line(name: str, listing: Manifest, staged: Staged) -> str:
    where = f"to {counted(staged.nodes, 'node')}"
    where += f" ({staged.cached_nodes} from the cache)" if staged.cached_nodes else ""
    return progress.closing_line(
        "staged", name, listing.files, listing.size, staged.copied_bytes, where, staged.seconds
    )
