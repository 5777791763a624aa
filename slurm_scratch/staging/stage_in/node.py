"""A node's side of stage-in: claim the target, say what is missing, take it in, and put it in place."""

import contextlib
import math
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import xxhash

from slurm_scratch import sharing, usage
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import NodeContext
from slurm_scratch.staging.files import descriptors, origins, page_cache, reader
from slurm_scratch.staging.files.copying import Copier, digest, is_current
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import BLOCK, Batch
from slurm_scratch.staging.files.locks import unlock, work_directory
from slurm_scratch.staging.files.manifest import (
    CHUNK,
    DIRECTORY,
    EVERY_NODE,
    FILE,
    HARDLINK,
    SYMLINK,
    Entry,
    Manifest,
)
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.files.writer import Destination, NoSpace
from slurm_scratch.staging.stage_in import space
from slurm_scratch.staging.stage_in.reuse import CachedTree
from slurm_scratch.staging.stage_in.spec import Answer, Lack, TransferSpec
from slurm_scratch.staging.stage_in.swaps import ALL, Swapper, Swaps, link_to
from slurm_scratch.staging.stage_in.target import (
    Target,
    has_receipt,
    is_locked_for,
    origin_of,
    set_origin,
    try_lock_for,
    write_receipt,
)
from slurm_scratch.staging.stage_in.versions import Versions
from slurm_scratch.staging.transports.sink import Sink

if TYPE_CHECKING:
    from slurm_scratch.staging.stage_in.cache_claim import CacheClaim

# A stream's size is not known beforehand, so room is checked for each of its files that is larger than this.
_WORTH_CHECKING = 16 * BLOCK


def is_marked(entry: Entry, bitmap: bytes | bytearray) -> bool:
    return bool(bitmap[entry.number >> 3] >> (entry.number & 7) & 1)


def marked(entries: Iterable[Entry], bitmap: bytes | bytearray) -> Iterator[Entry]:
    return (entry for entry in entries if is_marked(entry, bitmap))


class Receiver(Sink):
    _transfer: TransferSpec
    _destination: Destination

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._counting = threading.Lock()
        self._reset()

    def _reset(self) -> None:
        self.manifest, self.node.meter.file = Manifest(remember=True), ""
        self._locks: list[Handle] = []
        self._bound = contextlib.ExitStack()
        self._target: Target | None = None
        self._cache: CacheClaim | None = None
        self._needed: bytearray | None = None
        self._share: Iterable[Batch] | None = None
        self._read_from: Tree | None = None
        self._files = self._size = 0
        self._cannot_resume = self._is_streamed = False
        self._versions = Versions(None)
        # The bytes that a transport brought, and how many of those this node had read itself.
        self._brought = 0
        self._read_here: int | None = None

    def claim(self, transfer: TransferSpec, waited: float) -> Answer:
        self._transfer, self._index = transfer, transfer.nodes.index(self.node.name)
        self.node.meter.advance(0)
        sharing.refuse_shared(transfer.scratch)
        self._work = work_directory(transfer.scratch, transfer.lock)
        if not try_lock_for(self._work, transfer.id):
            return Answer("shared" if is_locked_for(self._work, transfer.id) else "busy")
        self._locks.append(self._work)
        self._bound.enter_context(page_cache.bounded(transfer.memory))
        if has_receipt(self._work, transfer.receipt, waited):
            return Answer("done")
        self._directory, name = os.path.split(transfer.target)
        self._name = "" if transfer.members else name
        try:
            self._parent = descriptors.below(descriptors.open_directory(transfer.scratch), self._directory)
        except OSError as error:
            path = os.path.join(transfer.scratch, self._directory).rstrip("/")
            raise ScratchError(f"cannot make {path}: {explain(error)}") from None
        found = descriptors.lstat(self._parent, name) if transfer.adapter else None
        if found and stat.S_ISDIR(found.st_mode):  # It is whole, and a repeat would undo the adapter's work.
            return Answer("shared")
        if not transfer.overlays and (taken := tuple(self._taken())):
            return Answer("taken", taken=taken)
        answer = self._claim_cache()
        self._target = self._cache.target if self._cache else self._own_target()
        return answer

    def _own_target(self) -> Target:
        label = os.path.join(self._transfer.scratch, self._directory, self._name).rstrip("/")
        return Target(self._work, self._parent, self._name, label)

    def _origins(self) -> dict[str, str]:
        """Where each name that this transfer makes in the job's directory comes from."""
        if self._name:
            return {self._name: self._transfer.origin}
        return {name: member.origin for name, member in self._transfer.members.items()}

    def _work_for(self, name: str) -> Handle:
        self.node.meter.advance(0)
        return work_directory(self._transfer.scratch, os.path.join(self._directory, name))

    def _taken(self) -> Iterator[tuple[str, str, str]]:
        for name, origin in self._origins().items():
            old = origin_of(self._work_for(name)) if descriptors.lstat(self._parent, name) else ""
            if old not in ("", origin):
                yield name, old, origin

    def _claim_cache(self) -> Answer:
        if not (spec := self._transfer.cache):
            return Answer("claimed")
        from slurm_scratch.staging.stage_in import cache, cache_claim

        if spec.is_withdrawn:
            cache.withdraw(self._transfer.root, spec.user, self._transfer.origin)
        try:
            makes_links = not (self._transfer.is_writable or self._transfer.background)
            if makes_links and any(map(self._has_own_copy, self._origins())):
                raise cache.Unusable("this job already has a copy of its own")
            self._cache = cache_claim.CacheClaim(self._transfer, spec, self._index)
            if not self._transfer.is_linking:
                return Answer(self._cache.take())
            if self._cache.find() == "cached":
                return Answer("cached")
            notice = ""
        except cache.Unusable as reason:
            notice = "" if self._transfer.is_linking else str(reason)
        self._leave_cache()
        return Answer("claimed", notice)

    def _has_own_copy(self, name: str) -> bool:
        found = descriptors.lstat(self._parent, name)
        return found is not None and not stat.S_ISLNK(found.st_mode)

    def _leave_cache(self) -> None:
        if self._cache:
            self._cache.close()
            self._cache = None

    def use_cache(self) -> None:
        """Link to the whole cache entry, if this node has one. For --writable, clone or copy it instead:
        through any kind of link, the job could change the entry."""
        if not self._cache:
            return
        from slurm_scratch.staging.stage_in.cache import link

        path, background = self._cache.path, self._transfer.background
        if not background or background.is_linking:
            self._cache.log_hit()
        if self._transfer.is_writable:
            self._copy_from_cache(CachedTree(path))
            return
        for name, origin in self._origins().items():
            copy = path if self._name else f"{path}/{name}"
            if not os.path.lexists(copy):  # Under --shard, it may be another node's.
                continue
            set_origin(self._work_for(name), origin)
            if (found := descriptors.lstat(self._parent, name)) and stat.S_ISDIR(found.st_mode):
                self._link_each(copy, name)
            else:
                link(copy, self._parent, name)
        if background:
            self.node.worker(Swapper).local[self._transfer.id] = ALL

    def _link_each(self, copy: str, name: str) -> None:
        """Link each file to the cache's copy. Under --background the job has a tree of links already, and may
        be in any of its directories, so those must stay."""
        view = Destination(self._parent, os.fsencode(name), name)
        for entry in Walk(Tree(copy)):
            self.node.meter.advance(0)
            if entry.kind == DIRECTORY:
                view.make_directory(entry)
            else:
                view.make_link(link_to(copy, entry) if entry.kind == FILE else entry)

    def list_cached(self) -> list[bytes]:
        """List this node's cache entry, and return the manifest's chunks."""
        assert self._cache
        listing = Manifest()
        for entry in join_hard_links(Walk(Tree(self._cache.path))):
            self.node.meter.advance(0)
            listing.add(entry)
        return list(listing.chunks())

    def _copy_from_cache(self, cached: Tree) -> None:
        if self._target:
            self._target.close()
        self._leave_cache()
        self._target, self._is_streamed = self._own_target(), False
        self._files = self._size = 0
        self.manifest = Manifest(join_hard_links(Walk(cached)))
        self.survey(self.manifest.count)
        self._fetch(cached)
        self._finish()

    def _mine(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        owners = EVERY_NODE, self._index
        return (entry for entry in entries if entry.owner in owners)

    def _require(self, size: int, inodes: int) -> None:
        transfer = self._transfer
        space.require(self._destination.root, transfer.root, transfer.gres, transfer.title, size, inodes)

    def expect_stream(self, least_size: int) -> None:
        assert self._target
        self._target.discard()
        self._destination, _ = self._target.open(self._transfer.origin, self._transfer.key, apart=True)
        self._is_streamed = self._cannot_resume = True  # A stream cannot be resumed.
        self._require(least_size, 0)
        self._destination.make_directory(Entry(0, DIRECTORY, 0o755, 0, 0, 0, 0, EVERY_NODE, b""))

    def survey(self, count: int) -> Lack:
        """Find which of the manifest's `count` entries this node lacks, and make the directories.

        A copy that cannot fit is refused. Under --background, the files that do not fit are left out."""
        assert self._target
        self._destination, since = self._target.open(self._transfer.origin, self._transfer.key)
        self._versions = Versions(None if self._cache else self._work)
        if self._cache:
            self._cache.take_over(self._mine(self.manifest), self._destination, self.node.meter)
        self._destination.watcher = swaps = self._swaps()
        room = swaps.room() if swaps and not self._cache else math.inf
        self._needed = needed = bytearray((count + 7) // 8)
        growth = inodes = largest_replaced = 0
        for entry, found, is_copy in self._compared(since):
            inodes += not found
            footprint = entry.footprint
            if is_copy and swaps:
                swaps.after_writing(entry, self._destination)
            if entry.kind != FILE:
                growth += 0 if found else footprint
            elif not is_copy and growth + footprint <= room:
                self._versions.note(entry, is_known=not found)
                needed[entry.number >> 3] |= 1 << (entry.number & 7)
                self._files, self._size = self._files + 1, self._size + entry.size
                replaced = min(footprint, found.st_blocks * 512) if found else 0
                growth += footprint - replaced
                if replaced > largest_replaced:
                    largest_replaced = replaced
        self._require(0 if self._transfer.background else growth + largest_replaced, inodes)
        self._versions.save()
        self._make_directories()
        return Lack(bytes(needed), self._files, self._size)

    def _compared(self, since: int) -> Iterator[tuple[Entry, os.stat_result | None, bool]]:
        """Yields each of this node's entries, what has its name here, and whether that is a current copy."""
        sources = {} if self._cache or self._name else self._origins()
        own_since = {os.fsencode(name): set_origin(self._work_for(name), of) for name, of in sources.items()}
        missing: set[bytes] = set()
        for entry in self._mine(self.manifest):
            found = None
            if entry.path.rpartition(b"/")[0] not in missing:
                self.node.meter.advance(0)
                found = self._destination.stat(entry.path)
            if entry.kind == DIRECTORY and not found:
                missing.add(entry.path)
            is_copy = (
                entry.kind == FILE
                and found
                and found.st_ctime_ns >= own_since.get(entry.path.partition(b"/")[0], since)
                and is_current(entry, found)
                and self._versions.matches(entry)
            )
            yield entry, found, bool(is_copy)

    def _swaps(self) -> Swaps | None:
        if not (background := self._transfer.background) or background.is_linking:
            return None
        view = Destination(self._parent, os.fsencode(self._name), self._name) if self._cache else None
        swapper = self.node.worker(Swapper)
        return Swaps(swapper, self._transfer.id, background.source, self._destination.root, view)

    def _make_directories(self) -> None:
        for entry in self.manifest:
            if entry.kind == DIRECTORY:
                is_member = not self._name and entry.path and b"/" not in entry.path
                found = self._destination.stat(entry.path) if is_member else None
                if found and stat.S_ISLNK(found.st_mode):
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
        done, files, needed, last = 0, 0, self._needed, None
        with self._watching_space(), self.node.meter.waiting_for("disk"):
            for piece in batch:
                entry = piece.entry
                if entry.kind == CHUNK:
                    self.manifest.add_chunk(bytes(piece.data))
                    continue
                if not self._target:  # This node has it cached, and only passes it on.
                    continue
                if needed is not None:
                    if not is_marked(entry, needed):
                        continue
                elif entry.owner not in (EVERY_NODE, self._index):
                    continue
                elif entry.stored > _WORTH_CHECKING and not piece.offset:
                    self._require(entry.stored, 1)
                elif entry.kind == HARDLINK:  # At once, since a later member may replace its file.
                    self._destination.make_link(entry)
                    continue
                self._destination.write(piece)
                done, last = done + piece.length, entry
                files += entry.kind == FILE and piece.offset + piece.length == entry.size
        with self._counting:
            self._brought += done
        name = last and os.path.join(self._name, os.fsdecode(last.path)).rstrip("/")
        self.node.meter.advance(done, name, files)

    def fetch(self, path: str, follow_symlinks: bool) -> None:
        """Copy what this node needs straight from a tree that it can see."""
        self._read_from = Tree(path, follow_symlinks)
        self._fetch(self._read_from)

    def _fetch(self, source: Tree) -> None:
        assert self._needed is not None
        copier = Copier(source, self._destination, self.node.meter)
        with self._watching_space():
            copier.copy(marked(self.manifest, self._needed), self._files, self._size)

    def read_for_all(self, readers: list[str], lack: Lack, path: str = "", follow: bool = False) -> None:
        """Get this node's share of the files ready to be relayed, if it is among the `readers`.

        With no `path`, the files are read from the cache."""
        self._read_here = 0
        if self.node.name not in readers:
            return
        if path:
            self._read_from = source = Tree(path, follow)
        else:
            assert self._cache
            source = CachedTree(self._cache.path)
        files, count = marked(self.manifest, lack.needed), len(readers)
        spans = reader.share(files, readers.index(self.node.name), count, lack.size + lack.files)
        self._read_here = lack.size // count
        self._share = source.read(spans, lack.files // count + 1, lack.size // count)

    def take_share(self) -> Iterable[Batch] | None:
        share, self._share = self._share, None
        return share

    def doubted(self) -> list[int]:
        return list(self._read_from.doubted) if self._read_from else []

    def drop_unlike(self, expected: dict[int, str]) -> list[int]:
        """Delete the copies that do not have the digest which goes with their number, and return those."""
        unlike = []
        for entry in self._mine(entry for entry in self.manifest if entry.number in expected):
            if (found := self._destination.stat(entry.path)) and stat.S_ISREG(found.st_mode):
                directory, name = self._destination.place(entry.path)
                copy = Handle(os.open(name, os.O_RDONLY, dir_fd=directory.fd))
                if digest(copy, entry.size, self.node.meter) != expected[entry.number]:
                    os.unlink(name, dir_fd=directory.fd)
                    unlike.append(entry.number)
        return unlike

    def finish(self) -> None:
        if self._transfer.is_linking:
            self._link_to_originals()
            return
        self._finish()
        if self._read_here is None:  # The caller has read whatever was brought.
            self._read_here = self._brought if self.node.name == self._transfer.caller else 0
        usage.count(staged=max(self._size, self._brought), relayed=max(0, self._brought - self._read_here))

    def _link_to_originals(self) -> None:
        """Make a link to the source in each file's place. Directories stay writable for the copy to come."""
        background, destination = self._transfer.background, self._destination
        assert background and self._target and self._needed is not None
        with self._watching_space():
            for entry in self._mine(self.manifest):
                self.node.meter.advance(0)
                if entry.kind == SYMLINK:
                    destination.make_link(entry)
                elif entry.kind == HARDLINK or is_marked(entry, self._needed):
                    destination.make_new_symlink(link_to(background.source, entry))
        self._target.publish()

    def _finish(self) -> None:
        assert self._target
        destination, expected, title = self._destination, self._files, self._transfer.title
        with self._watching_space():
            directories = Manifest()
            for entry in self._mine(self.manifest):
                if entry.kind == DIRECTORY:
                    if self._is_streamed:
                        destination.make_directory(entry)
                        self.node.meter.advance(0)
                    directories.add(entry)
                elif entry.kind == FILE:
                    expected += self._is_streamed
                    self._versions.note(entry)
                elif entry.kind != HARDLINK or not self._is_streamed:
                    destination.make_link(entry)
                    self.node.meter.advance(0)
            if destination.files != expected:
                raise ScratchError(f"{destination.files:,} of {expected:,} files of {title} arrived")
            for entry in reversed(directories):
                destination.finish_directory(entry)
                self.node.meter.advance(0)
        self._versions.save()
        self._publish(self._target)

    def _publish(self, target: Target) -> None:
        transfer = self._transfer
        if adapter := transfer.adapter:
            adapter(target.built, target.label, transfer.origin, self.node.meter).adapt(self.manifest)
        target.publish(self._mine(self.manifest))
        self._cannot_resume = False
        if self._cache:
            self._cache.seal(self._mine(self.manifest))
        elif transfer.is_writable:
            target.make_writable(self._mine(self.manifest), self.node.meter)
        is_plain_copy = not (self._cache or adapter or transfer.is_stream or transfer.background)
        if is_plain_copy and os.path.isabs(transfer.origin):
            copy = os.path.join(self._directory, self._name)
            name = xxhash.xxh3_64_hexdigest(os.fsencode(f"{copy} {transfer.receipt} {self.node.name}"))
            origins.add(transfer.scratch, name, copy, transfer.origin, self._index, self.manifest)

    def release(self, is_everywhere: bool) -> None:
        try:
            if self._target:
                self._target.close()
                if self._cannot_resume:
                    self._target.discard()
            if is_everywhere and self._locks:
                write_receipt(self._work, self._transfer.receipt)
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
