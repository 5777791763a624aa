"""A node's side of stage-in: claim the target, say what is missing, take it in, and put it in place."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypedDict

import xxhash

from slurm_scratch import location
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import NodeContext
from slurm_scratch.staging.files import descriptors, origins, page_cache, reader
from slurm_scratch.staging.files.copying import Copier, is_current
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK, Batch
from slurm_scratch.staging.files.manifest import CHUNK, DIRECTORY, EVERY_NODE, FILE, HARDLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.files.writer import Destination, NoSpace
from slurm_scratch.staging.stage_in import space
from slurm_scratch.staging.stage_in.spec import Answer, TransferSpec
from slurm_scratch.staging.stage_in.target import (
    Target,
    has_receipt,
    hold,
    is_held_for,
    origin_of,
    set_origin,
    unlock,
    work_directory,
    write_receipt,
)
from slurm_scratch.staging.stage_in.versions import Versions
from slurm_scratch.staging.transports.sink import Sink

if TYPE_CHECKING:
    from slurm_scratch.staging.stage_in.cache_claim import CacheClaim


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


class _CachedTree(Tree):
    def check(self, entry: Entry, file: Handle, complete: bool = True) -> None:
        """A file's ctime changes when another entry links to it."""
        super().check(entry._replace(ctime_ns=os.fstat(file.fd).st_ctime_ns), file, complete)


class Receiver(Sink):
    _transfer: TransferSpec
    _destination: Destination

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._reset()

    def _reset(self) -> None:
        self.manifest, self.node.meter.file = Manifest(remember=True), ""
        self._locks: list[Handle] = []
        self._bound = contextlib.ExitStack()
        self._target: Target | None = None
        self._cache: CacheClaim | None = None
        self._needed: bytearray | None = None
        self._share: Iterable[Batch] | None = None
        self._files = self._size = 0
        self._cannot_resume = False
        self._versions = Versions(None)

    def claim(self, transfer: TransferSpec, waited: float) -> Answer:
        self._transfer, self._index = transfer, transfer["nodes"].index(self.node.name)
        location.refuse_shared(transfer["scratch"])
        self._work = work_directory(transfer["scratch"], transfer["lock"])
        if not hold(self._work, transfer["id"]):
            return Answer("shared" if is_held_for(self._work, transfer["id"]) else "busy")
        self._locks.append(self._work)
        self._bound.enter_context(page_cache.bounded(transfer["memory"]))
        if has_receipt(self._work, transfer["receipt"], waited):
            return Answer("done")
        self._directory, name = os.path.split(transfer["target"])
        self._name = "" if transfer["members"] else name
        try:
            self._parent = descriptors.below(descriptors.open_directory(transfer["scratch"]), self._directory)
        except OSError as error:
            path = os.path.join(transfer["scratch"], self._directory).rstrip("/")
            raise ScratchError(f"cannot make {path}: {explain(error)}") from None
        found = descriptors.lstat(self._parent, name) if transfer["adapter"] else None
        if found and stat.S_ISDIR(found.st_mode):  # It is whole, and a repeat would undo the adapter's work.
            return Answer("shared")
        if not transfer["overlays"] and (taken := tuple(self._taken())):
            return Answer("taken", taken=taken)
        answer = self._claim_cache()
        self._target = self._cache.target if self._cache else self._own_target()
        return answer

    def _own_target(self) -> Target:
        label = os.path.join(self._transfer["scratch"], self._directory, self._name).rstrip("/")
        return Target(self._work, self._parent, self._name, label)

    def _origins(self) -> dict[str, str]:
        """Where each name that this transfer makes in the job's directory comes from."""
        if self._name:
            return {self._name: self._transfer["origin"]}
        return {name: member.origin for name, member in self._transfer["members"].items()}

    def _work_for(self, name: str) -> Handle:
        self.node.meter.advance(0)
        return work_directory(self._transfer["scratch"], os.path.join(self._directory, name))

    def _taken(self) -> Iterator[tuple[str, str, str]]:
        for name, origin in self._origins().items():
            old = origin_of(self._work_for(name)) if descriptors.lstat(self._parent, name) else ""
            if old not in ("", origin):
                yield name, old, origin

    def _claim_cache(self) -> Answer:
        if not (spec := self._transfer["cache"]):
            return Answer("claimed")
        from slurm_scratch.staging.stage_in import cache, cache_claim

        try:
            for name in () if self._transfer["is_writable"] else self._origins():
                cache.check_free_for_link(self._parent, name)
            self._cache = cache_claim.CacheClaim(self._transfer, spec, self._index)
            return Answer(self._cache.take())
        except cache.Unusable as reason:
            self._leave_cache()
            return Answer("claimed", str(reason))

    def _leave_cache(self) -> None:
        if self._cache:
            self._cache.close()
            self._cache = None

    def use_cache(self) -> None:
        """Link to the whole entry, if this node has one. For --writable, clone or copy it instead:
        through any kind of link, its owner could change it."""
        if not self._cache:
            return
        from slurm_scratch.staging.stage_in.cache import link

        path = self._cache.path
        self._cache.log_hit()
        if self._transfer["is_writable"]:
            self._copy_from_cache(_CachedTree(path))
            return
        for name, origin in self._origins().items():
            copy = path if self._name else f"{path}/{name}"
            if os.path.lexists(copy):  # Under --shard, it may be another node's.
                set_origin(self._work_for(name), origin)
                link(copy, self._parent, name)

    def _copy_from_cache(self, entry: Tree) -> None:
        if self._target:
            self._target.close()
        self._leave_cache()
        self._transfer["is_stream"], self._target, self._files, self._size = False, self._own_target(), 0, 0
        self.manifest = Manifest(join_hard_links(Walk(entry)))
        self.survey()
        self._fetch(entry)
        self.finish()

    def _mine(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        return (entry for entry in entries if entry.owner in (EVERY_NODE, self._index))

    def _require(self, size: int, inodes: int) -> None:
        transfer = self._transfer
        space.require(
            self._destination.root, transfer["root"], transfer["gres"], transfer["title"], size, inodes
        )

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
        self._versions = versions = Versions(None if self._cache else self._work)
        sources = {} if self._cache or self._name else self._origins()
        own_since = {os.fsencode(name): set_origin(self._work_for(name), of) for name, of in sources.items()}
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
                found
                and found.st_ctime_ns >= own_since.get(entry.path.partition(b"/")[0], since)
                and is_current(entry, found)
                and versions.matches(entry)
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
                is_member = not self._name and entry.path and b"/" not in entry.path
                if (
                    is_member
                    and (found := self._destination.stat(entry.path))
                    and stat.S_ISLNK(found.st_mode)
                ):
                    os.unlink(entry.path, dir_fd=self._parent.fd)  # An earlier --cache made it.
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

    def fetch(self, path: str, follow_symlinks: bool) -> None:
        """Copy what this node needs straight from a tree that it can see."""
        self._fetch(Tree(path, follow_symlinks))

    def _fetch(self, source: Tree) -> None:
        assert self._needed is not None
        copier = Copier(source, self._destination, self.node.meter)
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

    def finish(self) -> bytes:
        """For sources that travel together, a bitmap of the files that were copied."""
        assert self._target
        destination, expected, title = self._destination, self._files, self._transfer["title"]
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
                raise ScratchError(f"{destination.files:,} of {expected:,} files of {title} arrived")
            for entry in reversed(directories):
                destination.finish_directory(entry)
                self.node.meter.advance(0)
        self._versions.save()
        self._publish(self._target)
        return b"" if self._name else bytes(self._needed or b"")

    def _publish(self, target: Target) -> None:
        transfer = self._transfer
        if adapter := transfer["adapter"]:
            adapter(target.built, target.label, transfer["origin"], self.node.meter).adapt(self.manifest)
        target.publish(self._mine(self.manifest))
        self._cannot_resume = False
        if self._cache:
            files = size = 0
            for entry in self._mine(self.manifest):
                files, size = files + (entry.kind == FILE), size + entry.footprint
            self._cache.seal(files, size)
        elif transfer["is_writable"]:
            target.make_writable(self._mine(self.manifest), self.node.meter)
        if not (self._cache or adapter or transfer["is_stream"]) and os.path.isabs(transfer["origin"]):
            copy = os.path.join(self._directory, self._name)
            name = xxhash.xxh3_64_hexdigest(os.fsencode(f"{copy} {transfer['receipt']} {self.node.name}"))
            origins.add(transfer["scratch"], name, copy, transfer["origin"], self._index, self.manifest)

    def release(self, is_everywhere: bool) -> None:
        try:
            if self._target:
                self._target.close()
                if self._cannot_resume:
                    self._target.discard()
            if is_everywhere and self._locks:
                write_receipt(self._work, self._transfer["receipt"])
        except OSError:  # On a full disk; the next transfer tidies up.
            pass
        finally:
            self._bound.close()
            self._leave_cache()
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
