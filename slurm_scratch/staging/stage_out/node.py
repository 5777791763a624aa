"""A node's side of stage-out. The caller takes it through one output at a time."""

import contextlib
import itertools
import os
import socket
from collections.abc import Iterator
from typing import TypedDict

from slurm_scratch.staging import paths
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import reader, segments
from slurm_scratch.staging.files.frames import Batch, Piece
from slurm_scratch.staging.files.manifest import FILE, Entry
from slurm_scratch.staging.stage_out.listing import Output, OutputSpec
from slurm_scratch.staging.stage_out.removal import remove_saved
from slurm_scratch.staging.stage_out.upload import Export, Plan, Report, open_destination


class Holding(TypedDict):
    exists: bool
    files: int
    bytes: int
    special: str


class Saver(Worker):
    output: Output
    _plan: Plan

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._export: Export | None = None
        self._digests: dict[Entry, int] = {}
        self._exports = itertools.count()
        self._outbox = ""
        # Begins the name of each temporary file, so that a rescue can tell this node's leftovers.
        self.token = os.urandom(6).hex()
        # For each PATH, `version` of what --resume brought, and a time by which it was all there.
        self.inherited: dict[str, tuple[set[int], int]] = {}

    def sees(self, probe: str) -> bool:
        # Opening a directory makes an NFS client ask the server about it again.
        for directory in () if os.path.lexists(probe) else reversed(list(_parents(probe))):
            with contextlib.suppress(OSError):
                os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        return os.path.lexists(probe)

    def look(self, spec: OutputSpec) -> Holding:
        self.close()
        versions, until = self.inherited.get(spec["path"], (set(), 0))
        self.output = output = Output(
            spec, self.node.meter, lambda entry: entry.ctime_ns <= until and version(entry) in versions
        )
        self._plan = Plan(output, self.node.name)
        listing = output.manifest
        self._files = (entry for entry in listing if entry.kind == FILE)
        return {
            "exists": output.exists,
            "files": listing.files,
            "bytes": listing.size,
            "special": str(output.special),
        }

    def more_files(self) -> list[tuple[str, int]]:
        """The path and size of the next few files that `look` found."""
        return [(self.output.tree.describe(e.path), e.size) for e in itertools.islice(self._files, 256)]

    def names(self, nodes: list[str]) -> tuple[str, str]:
        keys, flags = self.output.names(nodes)
        return codec.encode(keys), codec.encode(flags)

    def digests(self, verdicts: dict[str, str]) -> str:
        return str(
            codec.encode(self.output.digests(codec.decode(bytes, verdicts[self.node.name]), self._digests))
        )

    def assign(self, verdicts: dict[str, str], taken: list[int], first: str) -> None:
        node = self.node.name
        self._plan = Plan(self.output, node, codec.decode(bytes, verdicts[node]), taken, leads=node == first)

    def copy(self, is_interim: bool) -> Report:
        dest = paths.on_node(self.output.spec["dest"], self.node.name)
        destination = open_destination(dest, f"{self.token}-{next(self._exports)}")
        self._export = Export(self._plan, destination, is_interim)
        return self._export.copy()

    def finish(self) -> None:
        if self._export:
            self._export.finish()
        self.output.raise_problems()

    def remove(self) -> str:
        return str(remove_saved(self._plan, self._export.destination if self._export else None))

    def start_packing(self, outbox: str) -> tuple[str, tuple[int, str]]:
        """For a node that cannot write to DEST. Returns its host's name, and what it renames."""
        self._outbox, self._batches = outbox, self._all_batches()
        os.makedirs(os.path.dirname(outbox), 0o700, exist_ok=True)
        return socket.gethostname(), (self._plan.renamed.count, self._plan.renamed.first)

    def pack(self, limit: int) -> bool:
        return segments.write(
            self._outbox, self._batches, min(limit, segments.size_for(os.path.dirname(self._outbox)))
        )

    def _all_batches(self) -> Iterator[Batch]:
        plan, listing = self._plan, self.output.manifest
        yield from ([Piece(plan.rename(entry), 0, 0, b"")] for entry in plan.entries() if entry.kind != FILE)
        files = reader.whole(entry for entry in plan.entries() if entry.kind == FILE)
        for batch in self.output.tree.read(files, listing.files, listing.size):
            self.node.meter.advance(sum(piece.length for piece in batch))
            yield [piece._replace(entry=plan.rename(piece.entry)) for piece in batch]

    def close(self) -> None:
        if self._export:
            self._export.destination.close()
        with contextlib.suppress(OSError):
            os.unlink(self._outbox)
        self._export, self._outbox = None, ""


def version(entry: Entry) -> int:
    return hash((entry.path, entry.size, entry.mtime_ns))


def _parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path
