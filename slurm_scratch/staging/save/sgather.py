"""Stage-out through sgather: nodes pack segments, and the caller unpacks them into DEST."""

import contextlib
import functools
import itertools
import os
import socket
import tempfile
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import transfer
from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter, Worker
from slurm_scratch.staging.files import acl, manifest, segments
from slurm_scratch.staging.files.frames import Batch, Piece
from slurm_scratch.staging.files.manifest import CHUNK, DIRECTORY, EVERY_NODE, FILE, SYMLINK, is_inside
from slurm_scratch.staging.save import moves, spool
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.dest import Dest
from slurm_scratch.staging.save.formats import Action, Change, PartHeader
from slurm_scratch.staging.save.index import is_inherited
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import Stage, StagedFile
from slurm_scratch.staging.save.together import stale_journals
from slurm_scratch.staging.save.upload import Uploaded


class Packer(Worker):
    """Packs the files of a node that cannot write to DEST, or look at it."""

    _outbox = ""

    def review(self) -> None:
        saver = self.node.worker(Saver)
        saver.changes = Spool(Change)
        for each in itertools.filterfalse(is_inherited, saver.cut.present()):
            saver.changes.add(Change(Action.PUT, each.entry, saver.index.prefix + each.entry.path, each.was))

    def start(self, outbox: str) -> str:
        """Returns this node's host name, with which sgather ends the names of its files."""
        self._outbox, self._packed = outbox, self._batches(self.node.worker(Saver))
        os.makedirs(os.path.dirname(outbox), 0o700, exist_ok=True)
        return socket.gethostname()

    def _batches(self, saver: Saver) -> Iterator[Batch]:
        """Each change, followed by its file's blocks. A hard link has the file's first name as `upload`."""
        cut, firsts = saver.cut, dict[int, bytes]()
        if cut.listing.problems:
            raise ScratchError(str(cut.listing.problems))
        for change in (each for each in saver.changes if each.action is Action.PUT):
            entry, contents = change.entry, None
            if entry.kind != SYMLINK:
                change.plain_mode = acl.plain_mode(entry.mode, acl.read(cut.listing.source(entry)))
            if entry.kind == FILE:
                contents = cut.contents(entry)
                change.stale_journals = stale_journals(entry.path, contents.start(), cut.journals)
                if entry.has_other_names and firsts.setdefault(entry.inode, change.name) != change.name:
                    change.upload, contents = firsts[entry.inode], None
            yield [_piece(CHUNK, len(packed := msgspec.msgpack.encode(change)), 0, packed)]
            for offset, data in contents.blocks() if contents else ():
                self.node.meter.advance(len(data), cut.listing.describe(entry.path))
                yield [_piece(FILE, entry.size, offset, data)]

    def pack(self, limit: int) -> bool:
        room = segments.size_for(os.path.dirname(self._outbox))
        return segments.write(self._outbox, self._packed, min(limit, room))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._outbox)


def _piece(kind: int, size: int, offset: int, data: bytes) -> Piece:
    return Piece(manifest.Entry(0, kind, 0, size, size, 0, 0, EVERY_NODE, b""), offset, len(data), data)


class _Unpacker:
    """Unpacks one node's segments, in the caller."""

    def __init__(self, stage: Stage, dest: Dest) -> None:
        self._stage, self._dest, self.part = stage, dest, Spool(Change)
        self._file: StagedFile | None = None
        self._uploaded = Uploaded()

    def take(self, found: Iterable[Batch], meter: Meter) -> None:
        for piece in (piece for batch in found for piece in batch):
            meter.advance(0)
            if piece.entry.kind == CHUNK:
                self.finish()
                self._change = msgspec.msgpack.decode(piece.data, type=Change)
            with self._named():
                if piece.entry.kind == CHUNK:
                    self._begin(self._change)
                elif self._file:
                    self._file.write(piece.offset, bytes(piece.data))

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ScratchError(self._dest.cannot_write(self._change.name, error)) from None

    def _begin(self, change: Change) -> None:
        entry, name, first, stage = change.entry, change.name, change.upload, self._stage
        if not all(map(is_inside, (name, entry.path, first))):
            raise ScratchError(f"{os.fsdecode(name)} would land outside the destination")
        change.upload, mode = b"tree/" + name, change.plain_mode or entry.mode
        self.part.add(change)
        if not (b"/" + name).endswith(b"/" + entry.path):
            done = self._uploaded
            self._uploaded = done._replace(
                renamed=done.renamed + 1, first_renamed=done.first_renamed or os.fsdecode(name)
            )
        if entry.kind == DIRECTORY:
            stage.make_directory(name, replace(entry, mode=mode))
        elif entry.kind == SYMLINK:
            stage.make_symlink(name, entry)
        elif not first:
            self._file = stage.create(name, change, mode, self._dest.stat(name))
        elif not stage.link(stage.path(first), name):
            moves.copy(stage.path(first), stage.path(name))

    def finish(self) -> Uploaded:
        if self._file:
            file, self._file, done, entry = self._file, None, self._uploaded, self._change.entry
            with self._named():
                file.finish(entry.size, entry.mtime, flush=False)
            self._uploaded = done._replace(files=done.files + 1, bytes=done.bytes + entry.size)
        return self._uploaded


def gather(
    agents: Agents, spec: OutputSpec, attempt: Attempt, generation: str, nodes: list[str]
) -> dict[str, Uploaded]:
    """Leaves the generation as the nodes' own uploads would."""
    assert agents.job
    work = f"{spec.scratch}/{layout.WORK}"
    outbox, dest = f"{work}/results-{os.urandom(6).hex()}", Dest(attempt)
    hosts = agents.on(nodes).call(Packer.start, outbox)
    stage = Stage(os.fsencode(f"{generation}/tree"), dest)
    unpackers = {node: _Unpacker(stage, dest) for node in nodes}

    def finish() -> dict[str, Uploaded]:
        uploads = {node: unpacker.finish() for node, unpacker in unpackers.items()}
        for node, unpacker in unpackers.items():
            files = (stage.path(change.name) for change in unpacker.part if change.entry.kind == FILE)
            dest.flush(files, len(unpacker.part))
            spool.write(f"{generation}/part-{node}", PartHeader(node), unpacker.part, durable=False)
        return uploads

    with tempfile.TemporaryDirectory(prefix=".scratch-gather.", dir=_inbox(agents, work)) as inbox:
        sending, limit = nodes, 4 * segments.size_for(inbox) // len(nodes)
        while sending := [
            node for node, has_more in agents.on(sending).call(Packer.pack, limit).items() if has_more
        ]:
            transfer.sgather(agents.job, outbox, f"{inbox}/from")
            for node in sending:
                batches = segments.read(f"{inbox}/from.{hosts[node]}")
                try:
                    agents.here(
                        "unpacking a segment", functools.partial(unpackers[node].take, batches, agents.meter)
                    )
                except ScratchError as error:
                    raise agents.error({node: error}) from None
    return agents.here("flushing DEST", finish)


def _inbox(agents: Agents, work: str) -> str:
    """sgather writes directly under /home and /scratch. Elsewhere it uses scp to the first node."""
    home = os.path.expanduser("~")
    if home.startswith(("/home/", "/scratch/")) and transfer.is_plain(home):
        with (
            contextlib.suppress(OSError),
            tempfile.NamedTemporaryFile(prefix=".scratch-probe.", dir=home) as probe,
        ):
            if all(agents.call(Saver.sees, probe.name).values()):
                return home
    if node_name() != agents.nodes[0]:
        raise ScratchError("sgather cannot deliver to this host", f"run stage-out on {agents.nodes[0]}")
    os.makedirs(work, 0o700, exist_ok=True)
    return work
