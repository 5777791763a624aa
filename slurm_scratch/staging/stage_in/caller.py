"""stage-in, as its caller sees it: list each source once, and get it to every node."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from slurm_scratch import location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import current_job, node_name, user_name
from slurm_scratch.staging import paths, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import selection
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import FILE, Manifest
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.base import Listed, Source, Stream
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.open import open_source
from slurm_scratch.staging.stage_in import claims
from slurm_scratch.staging.stage_in.delivery import Delivery
from slurm_scratch.staging.stage_in.node import CacheSpec, Receiver, State, TransferSpec
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_size

TRANSPORTS = ("auto", "relay", "sbcast")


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
        if options.via not in TRANSPORTS:
            raise UsageError(f"'{options.via}' is not a transport", f"choose from {', '.join(TRANSPORTS)}")
        if options.via == "relay" and not config.staging.relay:
            raise UsageError("this site has turned the relay off", "leave out --via")
        self._agents, self._scratch, self._config, self._options = agents, scratch, config, options
        self._directory = "" if options.to is None else paths.inside(scratch, options.to)
        self._filter = Filter(options.include, options.exclude)
        self._delivery = Delivery(agents, scratch, config.staging, options.via)
        self._asked = time.monotonic()

    def stage(self, given: Sequence[str]) -> list[Staged]:
        sources: dict[str, Source] = {}
        for text in given:
            self._agents.meter.file = text
            source = self._agents.here(f"opening {text}", functools.partial(self._open, text))
            if source.name in ("", ".", "..") or source.name.startswith(".scratch-"):
                raise UsageError(f"{text} has no name that can be used in scratch")
            if (other := sources.setdefault(source.name, source)) is not source:
                hint = "stage them one at a time, each with its own --to"
                raise UsageError(f"{other.label} and {source.label} would both be {source.name}", hint)
        return [self._stage(source) for source in sources.values()]

    def _open(self, text: str) -> Source:
        options = self._options
        return open_source(
            text,
            extract=options.extract,
            follow_symlinks=options.follow_symlinks,
            no_sign_request=options.no_sign_request,
            request_payer=options.request_payer,
        )

    def _stage(self, source: Source) -> Staged:
        agents, start = self._agents, time.monotonic()
        target = os.path.join(self._directory, source.name)
        staged = Staged(source.label, os.path.join(self._scratch, target), len(agents.nodes))
        if self._options.dry_run:
            return self._dry_run(source, staged)
        claim = claims.Claim(agents, self._scratch, target)
        with contextlib.closing(claim):
            if claim.is_first():
                agents.start()
            listing = self._list(source) if isinstance(source, Listed) else Manifest()
            transfer = self._transfer_spec(source, target, listing)
            if states := claim.take(transfer, self._asked):
                staged.cached_nodes = sum(state == "cached" for state in states.values())
                if nodes := self._lacking(source, staged.path, states):
                    self._deliver(source, listing, nodes, staged)
                agents.call(Receiver.release, True)
                agents.meter.file = ""
        staged.files, staged.bytes, staged.seconds = (
            listing.files,
            listing.size,
            round(time.monotonic() - start, 3),
        )
        if states:
            say(_closing_line(source.name, staged))
        return staged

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

    def _transfer_spec(self, source: Source, target: str, listing: Manifest) -> TransferSpec:
        agents, config, options = self._agents, self._config, self._options
        shares = len(agents.nodes) if options.shard else 0
        version, size = listing.digest(), listing.footprint
        if isinstance(source, Stream):
            version, size = repr((source.version, options.include, options.exclude)), source.least_size
        cache: CacheSpec | None = None
        if options.cache and agents.job:
            size //= shares or 1
            cache = {
                "user": user_name(),
                "job": agents.job.id,
                "size": size,
                "max_size": config.cache.max_size,
            }
        elif options.cache:
            say(f"{source.name} is not cached: this is not a Slurm job")
        return {
            "id": "",
            "nodes": agents.nodes,
            "scratch": self._scratch,
            "target": target,
            "origin": source.label,
            "key": xxhash.xxh3_128_hexdigest(ascii((source.label, source.name, version, shares)).encode()),
            "is_stream": isinstance(source, Stream),
            "is_sharded": options.shard,
            "root": config.root,
            "gres": (config.quota.gres, config.quota.unit),
            "cache": cache,
        }

    def _lacking(self, source: Source, path: str, states: dict[str, State]) -> list[str]:
        nodes = [node for node, state in states.items() if state == "claimed"]
        is_in_place = source.label == os.path.join(os.path.realpath(os.path.dirname(path)), source.name)
        is_in_place &= isinstance(source, OnDisk)
        if self._options.shard and len(states) > 1 and (is_in_place or "shared" in states.values()):
            sharing = [node for node, state in states.items() if state == "shared"] or [node_name()]
            raise ScratchError(
                f"{hostlist.fold(sharing)} would hold more than a share in {path}", "leave out --shard"
            )
        if is_in_place and self._options.cache:
            raise UsageError(f"{path} is in scratch already, and cannot be cached", "leave out --cache")
        return [node for node in nodes if not (is_in_place and node == node_name())]

    def _deliver(self, source: Source, listing: Manifest, nodes: list[str], staged: Staged) -> None:
        if isinstance(source, Stream):
            least = (
                0
                if self._options.shard or self._filter.include or self._filter.exclude
                else source.least_size
            )
            staged.via = self._delivery.stream(
                source.name, self._select(source, listing), listing, least, nodes
            )
            staged.copied_files, staged.copied_bytes = listing.files, listing.size
        else:
            assert isinstance(source, Listed)
            copied = self._delivery.listed(source, listing, nodes, self._options.shard)
            staged.via, staged.copied_files, staged.copied_bytes = copied
        self._agents.on(nodes).call(Receiver.finish)

    def _dry_run(self, source: Source, staged: Staged) -> Staged:
        listing = self._list(source) if isinstance(source, Listed) else Manifest()
        for _ in self._select(source, listing) if isinstance(source, Stream) else ():
            pass
        for entry in listing:
            if entry.kind == FILE:
                node = f" to {self._agents.nodes[entry.owner]}" if self._options.shard else ""
                name = os.path.join(source.name, os.fsdecode(entry.path)).rstrip("/")
                say(f"would copy {name} ({format_size(entry.size)}){node}")
        amount = f"{counted(listing.files, 'file')}, {format_size(listing.size)}"
        say(f"would stage {source.name} ({amount}) to {counted(staged.nodes, 'node')}")
        return dataclasses.replace(staged, files=listing.files, bytes=listing.size)


def _closing_line(name: str, staged: Staged) -> str:
    nodes = counted(staged.nodes, "node")
    if staged.cached_nodes == staged.nodes:
        return f"found {name} in the cache on {nodes}"
    where = f"to {nodes}" + (f" ({staged.cached_nodes} from the cache)" if staged.cached_nodes else "")
    return progress.closing_line(
        "staged", name, staged.files, staged.bytes, staged.copied_bytes, where, staged.seconds
    )
