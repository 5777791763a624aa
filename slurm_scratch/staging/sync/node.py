"""A node's side of a sync."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from slurm_scratch import sharing, usage
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext
from slurm_scratch.staging.files import descriptors, manifest, reader
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.locks import unlock, wait_for_lock, work_directory
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, FILE, SYMLINK, LinkText
from slurm_scratch.staging.files.reader import Changed, Tree
from slurm_scratch.staging.files.writer import TEMPORARY, Destination
from slurm_scratch.staging.save import spool, synced
from slurm_scratch.staging.save.contents import Contents
from slurm_scratch.staging.save.cut import resolution
from slurm_scratch.staging.save.formats import Entry
from slurm_scratch.staging.save.index import looks_the_same
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.sync.plan import Bid, Order, State
from slurm_scratch.staging.transports.sink import Sink

_SCRATCH = Entry(b"", DIRECTORY, 0, 0, 0, 0, 0)
_INCOMING, _BEGAN = "incoming", "began"


def turn(scratch: str) -> Handle:
    """Opens the directory that is locked on every node while a sync is under way."""
    return work_directory(scratch, "/sync")


def is_synced_since(scratch: str, path: str, asked: int) -> bool:
    """Whether a sync that listed PATH after that time, by this node's clock, has ended on all nodes."""
    return int(descriptors.read_text(work_directory(scratch, f"/sync/{path}"), _BEGAN) or 0) >= asked


class _Growing(Tree):
    """A log is sent as far as it was listed. `Syncer.verify` finds any other change."""

    def check(self, entry: manifest.Entry, file: Handle, complete: bool = True) -> None:
        if not complete:
            raise self.changed(entry)


class Syncer(Sink):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._turn: Handle | None = None
        self._incoming: Destination | None = None

    def take_turn(self, scratch: str) -> None:
        sharing.refuse_shared(scratch)
        self._scratch, lock = scratch, turn(scratch)
        wait_for_lock(lock, self.node.meter)
        # No node lists PATH until all have their turn, so this is before the first does.
        self._turn, self._has_turn_since = lock, time.time_ns()

    def bids(self, path: str) -> list[bytes]:
        self._path, self._top, self._began = path, os.fsencode(path), time.time_ns()
        self._listing = Listing(OutputSpec(self._scratch, "", ""), self.node.meter)
        listed = Spool(Entry, self._list())
        if self._listing.problems:
            raise ScratchError(str(self._listing.problems))
        # So that a change from now on gives another time.
        time.sleep(resolution(os.stat(self._scratch).st_ctime_ns) / 1e9)
        pairs = spool.joined(spool.by_path(listed), self._bases())
        batches, workers = parallel.batched(pairs, 16), min(4, parallel.cpus())
        bids = parallel.ordered(lambda batch: [self._bid_for(*pair) for pair in batch], batches, workers)
        self._bids = Spool(Bid, (bid for batch in bids for bid in batch))
        return list(self._bids.packed())

    def _list(self) -> Iterator[Entry]:
        top = self._now(self._top) if self._top else _SCRATCH
        if top and top.path:
            yield top
        for entry in self._listing.below(top) if top and top.kind == DIRECTORY else ():
            if not os.path.basename(entry.path).startswith(TEMPORARY):
                yield entry

    def _now(self, path: bytes) -> Entry | None:
        return self._listing.child(_SCRATCH, path)

    def _bases(self) -> Iterator[tuple[bytes, tuple[Entry, bool]]]:
        """Yields each row of the base by its path, and whether a stage-in has changed the stored row."""
        base = synced.Base(self._scratch)
        for row, stored in spool.joined(spool.by_path(base.under(self._top)), spool.by_path(base.rows)):
            if row:
                yield row.path, (row, row != stored)

    def _bid_for(self, entry: Entry | None, known: tuple[Entry, bool] | None) -> Bid:
        base, is_staged = known or (None, False)
        if not entry:
            assert base
            return Bid(self.node.name, base, State.REMOVED, is_staged, base)
        if not (base and synced.is_unchanged(entry, base, self._digest)):
            digest = self._digest(entry) if entry.kind == FILE else entry.digest
            return Bid(self.node.name, replace(entry, digest=digest), State.CHANGED, base=base)
        # Only its contents tell whether a file that was resumed is the one that the other nodes have.
        needs_digest = entry.kind == FILE and not (base.digest or is_staged)
        entry = replace(entry, digest=self._digest(entry) if needs_digest else base.digest)
        return Bid(self.node.name, entry, State.SAME, is_staged, entry)

    def _digest(self, entry: Entry) -> int:
        """Reads as many bytes as were listed. Raises Changed if `entry` has a digest, and theirs differs."""
        source, label = self._listing.source(entry), os.fsdecode(entry.path)
        self.node.meter.advance(0, label)
        return Contents(entry, source, label, self.node.meter, may_grow=True).digest()

    def expect(self, orders: list[bytes]) -> None:
        assert self._turn
        self._orders = Spool(Order, spool.unpack(Order, orders))
        self._drop_incoming()
        self._incoming = Destination(descriptors.below(self._turn, _INCOMING), b"", "", hidden=True)
        self._needed = bytes(self.node.name not in order.holders for order in self._orders)

    def take_share(self) -> Iterable[Batch] | None:
        own = manifest.Manifest(
            (
                _as_sent(number, order.entry)
                for number, order in enumerate(self._orders)
                if order.entry.kind == FILE and order.holders[:1] == [self.node.name]
            ),
            keep_numbers=True,
        )
        return _Growing(self._scratch).read(reader.whole(own), own.files, own.size) if own.files else None

    def accept(self, batch: Batch) -> None:
        assert self._incoming
        for piece in batch:
            entry = piece.entry
            try:
                if self._needed[entry.number]:
                    self._incoming.write(piece._replace(entry=entry._replace(path=b"%d" % entry.number)))
            except ScratchError as error:
                why = str(error).partition(": ")[2] or error
                raise ScratchError(f"cannot take in {os.fsdecode(entry.path)}: {why}") from None
            is_last = piece.offset + piece.length == entry.size
            self.node.meter.advance(piece.length, os.fsdecode(entry.path), is_last)

    def _with_own(self) -> Iterator[tuple[int, Order | None, Entry | None]]:
        """Yields for each name the number of its order, that order, and what this node listed."""
        orders = ((order.entry.path, (number, order)) for number, order in enumerate(self._orders))
        listed = (bid.entry for bid in self._bids if bid.state is not State.REMOVED)
        for numbered, own in spool.joined(orders, spool.by_path(listed)):
            number, order = numbered or (0, None)
            yield number, order, own

    def verify(self) -> None:
        """Raises Changed if what was sent, or what is to be replaced, is no longer what was listed."""
        assert self._incoming
        for number, order, own in self._with_own():
            if not order:
                continue
            self.node.meter.advance(0)
            path, is_needed = order.entry.path, self._needed[number]
            is_awaited = is_needed and order.holders and order.entry.kind == FILE
            if is_awaited and not self._incoming.stat(b"%d" % number):
                raise ScratchError(f"{os.fsdecode(path)} did not arrive")
            if _is_as_listed(self._now(path), own):
                continue
            if is_needed or not (own and own.kind == FILE and own.digest):
                raise Changed(f"{os.fsdecode(path)} changed while it was being synced")
            self._digest(own)

    def apply(self) -> None:
        assert self._incoming
        tree = self._tree()
        gone, directories, self._base = Spool(Entry), Spool(Entry), Spool(Entry)
        for number, order, own in self._with_own():
            if own and _is_read_only_directory(own):
                tree.make_directory(_as_sent(0, own))  # That makes it writable until it is finished.
            if not (order and own and self._needed[number]):
                continue
            if not order.holders or (own.kind == DIRECTORY) != (order.entry.kind == DIRECTORY):
                gone.add(own)
        for entry in reversed(gone):
            self._remove(tree, entry)
        # The first tree has directories open that may have gone.
        tree, size = self._tree(), 0
        for number, order, own in self._with_own():
            if not order or not self._needed[number]:
                assert own
                self._base.add(own)
                if _is_read_only_directory(own):
                    directories.add(own)
            elif order.holders:
                self._base.add(self._put(tree, number, order.entry))
                size += order.entry.size if order.entry.kind == FILE else 0
                if order.entry.kind == DIRECTORY:
                    directories.add(order.entry)
        for entry in reversed(directories):
            tree.finish_directory(_as_sent(0, entry))
        usage.count(staged=size, relayed=size)

    def _tree(self) -> Destination:
        return Destination(descriptors.open_directory(self._scratch), b"", self._scratch)

    def _remove(self, tree: Destination, entry: Entry) -> None:
        self.node.meter.advance(0)
        try:
            directory, name = tree.place(entry.path, None)
            (os.rmdir if entry.kind == DIRECTORY else os.unlink)(name, dir_fd=directory.fd)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):  # What is new in a directory keeps it.
                raise tree.failure(_as_sent(0, entry), error) from None

    def _put(self, tree: Destination, number: int, entry: Entry) -> Entry:
        """Gives `entry` its name in PATH, and returns its row of the base."""
        assert self._incoming
        self.node.meter.advance(0)
        if entry.kind == DIRECTORY:
            tree.make_directory(_as_sent(number, entry))
            return entry
        if entry.kind == SYMLINK:
            tree.make_link(_as_sent(number, entry))
        else:
            try:
                directory, name = tree.place(entry.path)
                os.rename(b"%d" % number, name, src_dir_fd=self._incoming.root.fd, dst_dir_fd=directory.fd)
            except OSError as error:
                raise tree.failure(_as_sent(number, entry), error) from None
        now = self._now(entry.path) or entry
        return replace(entry, ctime=now.ctime, inode=now.inode)

    def conclude(self) -> None:
        """Stores the base, after all nodes have applied. Until then, what a node took is its own change."""
        base = synced.Base(self._scratch)
        with base.locked():
            base.replace(self._top, self._base, self._began, is_sync=True)
        directory = work_directory(self._scratch, f"/sync/{self._path}")
        descriptors.write_text(directory, _BEGAN, str(self._has_turn_since))

    def _drop_incoming(self) -> None:
        if self._incoming:
            self._incoming.close()
        if self._turn:
            descriptors.remove(self._turn, _INCOMING)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._drop_incoming()
        if self._turn:
            unlock(self._turn)


def _is_read_only_directory(entry: Entry) -> bool:
    return entry.kind == DIRECTORY and not entry.mode & stat.S_IWUSR


def _is_as_listed(now: Entry | None, listed: Entry | None) -> bool:
    if not now or not listed:
        return now is listed
    return now.kind == listed.kind == DIRECTORY or looks_the_same(now, listed)


def _as_sent(number: int, entry: Entry) -> manifest.Entry:
    stored = 0 if entry.is_sparse else entry.size
    link = LinkText(entry.link) if entry.link else None
    return manifest.Entry(
        number,
        entry.kind,
        entry.mode,
        entry.size,
        stored,
        entry.mtime,
        entry.ctime,
        EVERY_NODE,
        entry.path,
        link,
    )
