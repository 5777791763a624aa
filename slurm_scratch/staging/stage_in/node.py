"""A node's side of stage-in: claim the target, say what is missing, take it in, and put it in place."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypedDict

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import NodeContext
from slurm_scratch.staging.files import descriptors, reader
from slurm_scratch.staging.files.copying import Copier, is_current
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK, Batch
from slurm_scratch.staging.files.manifest import CHUNK, DIRECTORY, EVERY_NODE, FILE, HARDLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.writer import Destination, NoSpace
from slurm_scratch.staging.stage_in import space
from slurm_scratch.staging.stage_in.target import (
    Target,
    has_receipt,
    hold,
    is_held_for,
    unlock,
    work_directory,
    write_receipt,
)
from slurm_scratch.staging.stage_in.versions import Versions
from slurm_scratch.staging.transports.base import Sink

# busy: another transfer has the target. done: one has just made this very copy.
# shared: this node shares its scratch with one that does the work. cached: it is in place already.
State = Literal["busy", "done", "shared", "cached", "claimed"]


class CacheSpec(TypedDict):
    user: str
    job: str
    size: int
    max_size: int | float


class TransferSpec(TypedDict):
    """One source, as every node is told of it."""

    id: str
    nodes: list[str]
    scratch: str
    # Relative to `scratch`.
    target: str
    origin: str
    # Equal for two transfers that would make the same copy.
    key: str
    is_stream: bool
    is_sharded: bool
    root: str
    gres: tuple[str, int]
    cache: CacheSpec | None


def marked(entries: Iterable[Entry], bitmap: bytes | bytearray) -> Iterator[Entry]:
    return (entry for entry in entries if bitmap[entry.number >> 3] >> (entry.number & 7) & 1)


class Reading(TypedDict):
    """The files that `readers` divide among themselves."""

    path: str
    follow_symlinks: bool
    readers: list[str]
    needed: bytes
    files: int
    size: int


class Receiver(Sink):
    _transfer: TransferSpec
    _destination: Destination

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._reset()

    def _reset(self) -> None:
        self.manifest, self.node.meter.file = Manifest(), ""
        self._locks: list[Handle] = []
        self._target: Target | None = None
        self._seal: Callable[[], None] | None = None
        self._needed: bytearray | None = None
        self._share: Iterable[Batch] | None = None
        self._files = self._size = 0
        self._cannot_resume = False
        self._versions = Versions(None)

    def claim(self, transfer: TransferSpec, waited: float) -> tuple[State, str]:
        """The state, and why the cache is not used if it was asked for."""
        self._transfer, self._index = transfer, transfer["nodes"].index(self.node.name)
        self._work = work_directory(transfer["scratch"], transfer["target"])
        if not hold(self._work, transfer["id"]):
            return "shared" if is_held_for(self._work, transfer["id"]) else "busy", ""
        self._locks.append(self._work)
        if has_receipt(self._work, transfer["key"], waited):
            return "done", ""
        label = os.path.join(transfer["scratch"], transfer["target"])
        directory, self._name = os.path.split(transfer["target"])
        try:
            self._parent = descriptors.below(descriptors.open_directory(transfer["scratch"]), directory)
        except OSError as error:
            raise ScratchError(f"cannot make {os.path.dirname(label)}: {explain(error)}") from None
        state, notice = self._claim_cache(transfer["cache"]) if transfer["cache"] else (None, "")
        if state in ("busy", "cached"):
            return state, ""
        self._target = self._target or Target(self._work, self._parent, self._name, label)
        return "claimed", notice

    def _claim_cache(self, spec: CacheSpec) -> tuple[State | None, str]:
        from slurm_scratch.staging.stage_in import cache

        transfer = self._transfer
        key = transfer["key"] + (f"-{self._index}" if transfer["is_sharded"] else "")
        try:
            cache.check_free_for_link(self._parent, self._name)
            slot = cache.CacheSlot(transfer["root"], spec["user"], key)
            if not slot.try_lock():
                return "busy", ""
            if slot.is_whole(self._name):
                slot.use(spec["job"], self._parent, self._name)
                return "cached", ""
            self._target = slot.prepare(self._name, spec["size"], spec["max_size"])
        except cache.Unusable as reason:
            return None, str(reason)

        def seal() -> None:
            files = size = 0
            for entry in self._mine(self.manifest):
                files, size = files + (entry.kind == FILE), size + entry.footprint
            slot.seal(transfer["origin"], files, size)
            slot.use(spec["job"], self._parent, self._name)

        self._locks.append(slot.directory)
        self._seal = seal
        return "claimed", ""

    def _mine(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        return (entry for entry in entries if entry.owner in (EVERY_NODE, self._index))

    def _require(self, size: int, inodes: int) -> None:
        transfer = self._transfer
        space.require(self._destination.root, transfer["root"], transfer["gres"], self._name, size, inodes)

    def expect_stream(self, least_size: int) -> None:
        assert self._target
        self._target.discard()
        self._destination, _ = self._target.open(self._transfer["origin"], self._transfer["key"], apart=True)
        self._cannot_resume = True  # A stream cannot be resumed.
        self._require(least_size, 0)
        self._destination.make_directory(Entry(0, DIRECTORY, 0o755, 0, 0, 0, 0, EVERY_NODE, b""))

    def survey(self) -> tuple[bytes, int]:
        """A bitmap of the files that this node lacks, and their bytes. It refuses what cannot fit."""
        assert self._target
        destination, since = self._target.open(self._transfer["origin"], self._transfer["key"])
        self._destination, needed = destination, bytearray()
        self._versions = versions = Versions(None if self._seal else self._work)
        is_empty = not destination.stat(b"")
        growth = inodes = largest_replaced = 0
        for entry in self.manifest:
            if not entry.number & 7:
                needed.append(0)
                self.node.meter.advance(0)
            if entry.owner not in (EVERY_NODE, self._index):
                continue
            found = None if is_empty else destination.stat(entry.path)
            if not found:
                growth, inodes = growth + entry.footprint, inodes + 1
            if entry.kind != FILE or (
                found and found.st_ctime_ns >= since and is_current(entry, found) and versions.matches(entry)
            ):
                continue
            versions.note(entry, is_known=not found)
            needed[-1] |= 1 << (entry.number & 7)
            self._files, self._size = self._files + 1, self._size + entry.size
            if found:
                replaced = min(entry.footprint, found.st_blocks * 512)
                growth, largest_replaced = (
                    growth + entry.footprint - replaced,
                    max(largest_replaced, replaced),
                )
        self._needed = needed
        self._require(growth + largest_replaced, inodes)
        versions.save()
        self._make_directories()
        return bytes(needed), self._size

    def _make_directories(self) -> None:
        for entry in self.manifest:
            if entry.kind == DIRECTORY:
                self._destination.make_directory(entry)
                self.node.meter.advance(0)

    @contextlib.contextmanager
    def _watching_space(self) -> Iterator[None]:
        try:
            yield
        except NoSpace as error:
            self._cannot_resume = True
            error.hint = error.hint or f"free some space, ask for more, or {space.SHARD_HINT}"
            raise

    def accept(self, batch: Batch) -> None:
        """Write the pieces that this node needs. Several threads may call this."""
        done, needed, last = 0, self._needed, None
        with self._watching_space(), self.node.meter.waiting_for("disk"):
            for piece in batch:
                entry = piece.entry
                if entry.kind == CHUNK:
                    self.manifest.add_chunk(bytes(piece.data))
                    continue
                if needed is not None:
                    if not needed[entry.number >> 3] >> (entry.number & 7) & 1:
                        continue
                elif entry.owner not in (EVERY_NODE, self._index):
                    continue
                elif entry.stored > 16 * BLOCK and not piece.offset:
                    self._require(entry.stored, 1)
                elif entry.kind == HARDLINK:  # At once, since a later member may replace its file.
                    self._destination.make_link(entry)
                    continue
                self._destination.write(piece)
                done, last = done + piece.length, entry
        self.node.meter.advance(done, last and os.path.join(self._name, os.fsdecode(last.path)).rstrip("/"))

    def fingerprint(self, path: str) -> tuple[str, str]:
        try:
            return Tree(path).fingerprint()
        except (OSError, ScratchError):
            return "", ""

    def fetch(self, path: str, follow_symlinks: bool) -> None:
        """Copy what this node needs straight from a tree that it can see."""
        assert self._needed is not None
        copier = Copier(Tree(path, follow_symlinks), self._destination, self.node.meter)
        with self._watching_space():
            copier.copy(marked(self.manifest, self._needed), self._files, self._size)

    def read_for_all(self, reading: Reading) -> None:
        index, count = reading["readers"].index(self.node.name), len(reading["readers"])
        files = marked(self.manifest, reading["needed"])
        spans = reader.share(files, index, count, reading["size"] + reading["files"])
        source = Tree(reading["path"], reading["follow_symlinks"])
        self._share = source.read(spans, reading["files"] // count + 1, reading["size"] // count)

    def take_share(self) -> Iterable[Batch] | None:
        share, self._share = self._share, None
        return share

    def finish(self) -> None:
        assert self._target
        destination, expected = self._destination, self._files
        with self._watching_space():
            directories = Manifest()
            for entry in self._mine(self.manifest):
                if entry.kind == DIRECTORY:
                    if self._transfer["is_stream"]:
                        destination.make_directory(entry)
                        self.node.meter.advance(0)
                    directories.add(entry)
                elif entry.kind == FILE:
                    expected += self._transfer["is_stream"]
                    self._versions.note(entry)
                elif entry.kind != HARDLINK or not self._transfer["is_stream"]:
                    destination.make_link(entry)
                    self.node.meter.advance(0)
            if destination.files != expected:
                raise ScratchError(f"{destination.files:,} of {expected:,} files of {self._name} arrived")
            for entry in reversed(directories):
                destination.finish_directory(entry)
                self.node.meter.advance(0)
        self._versions.save()
        self._target.publish(self._mine(self.manifest))
        self._cannot_resume = False
        if self._seal:
            self._seal()

    def release(self, is_everywhere: bool) -> None:
        try:
            if self._target:
                self._target.close()
                if self._cannot_resume:
                    self._target.discard()
            if is_everywhere and self._locks:
                write_receipt(self._work, self._transfer["key"])
        except OSError:  # On a full disk; the next transfer tidies up.
            pass
        finally:
            for lock in self._locks:
                unlock(lock)
            self._reset()

    def close(self) -> None:
        self.release(False)


def union(bitmaps: Iterable[bytes]) -> bytes:
    combined = length = 0
    for bitmap in set(bitmaps):
        combined, length = combined | int.from_bytes(bitmap, "little"), len(bitmap)
    return combined.to_bytes(length, "little")
