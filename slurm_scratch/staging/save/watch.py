"""One tight look at the few files and directories that are changing, which shows them at a single moment.

    directories, files, files again, directories again

If each pair agrees, all were so between the two looks at the files. A file's digest is taken then, and must
be the same when the file is copied or uploaded. So a log may grow meanwhile, but nothing may be rewritten."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.save import contents, spool
from slurm_scratch.staging.save.contents import EMPTY, Contents, block_start
from slurm_scratch.staging.save.dest import parent
from slurm_scratch.staging.save.formats import Entry
from slurm_scratch.staging.save.listing import Listing, directory_entry
from slurm_scratch.staging.save.spool import Spool, by_path, order

# In a directory with more names than this, only the new ones are looked at.
_FEW_NAMES = 1000
# If more names than this have come, gone or changed since the listing, the cut is tried again.
MOST_SEEN = 20_000
# Seconds to spend on looks at the files that do not agree.
_PATIENCE = 0.05

# For each path that differs from the listing: what has it now, or None.
View = dict[bytes, Entry | None]


def version(entry: Entry | None) -> tuple[int, ...]:
    """What a write changes. Of a directory, only its names count, and they have entries of their own."""
    if not entry:
        return ()
    if entry.kind == DIRECTORY:
        return entry.kind, entry.mode, entry.inode
    is_link = entry.kind != FILE
    return entry.kind, entry.mode, entry.inode, entry.size, entry.mtime, entry.ctime, is_link and entry.digest


class WatchedFile:
    def __init__(self, listing: Listing, listed: Entry, saved: Entry | None, meter: Meter) -> None:
        """If the file seems to have grown from `saved`, only the rest is read."""
        self._listing, self._listed, self._saved, self._meter = listing, listed, saved, meter
        self.contents: Contents | None = None
        # The end of the whole blocks that have been read, and their digest.
        self._done = 0, EMPTY

    def look(self, reads: bool = True) -> Entry | None:
        entry, last = self._listing.again(self._listed), self.contents
        self.contents = None
        if not entry or entry.kind != FILE:
            return entry
        label = self._listing.describe(entry.path)
        self.contents = file = Contents(entry, self._listing.source(entry), label, self._meter, reads)
        if not reads:
            return entry
        if not (last and last.entry.inode == entry.inode and last.entry.size <= entry.size):
            self._done = self._saved_blocks(file)
        start, digest = self._done
        for offset, data in file.read(start):
            digest = contents.add(digest, offset, data)
            if len(data) == BLOCK:
                self._done = offset + BLOCK, digest
        entry.digest = digest
        return entry

    def _saved_blocks(self, file: Contents) -> tuple[int, int]:
        saved = self._saved
        if not (saved and saved.digest and saved.inode == file.entry.inode):
            return 0, EMPTY
        if not BLOCK <= saved.size < file.entry.size:
            return 0, EMPTY
        start = block_start(saved.size)
        last_block = os.pread(file.file.fd, saved.size - start, start)
        return start, contents.add(saved.digest, start, last_block, sign=-1)


def look_until_still(files: Mapping[bytes, WatchedFile], unread: set[bytes]) -> tuple[View, bytes]:
    """The files' entries, and the path of any that kept changing. Files in `unread` get no digest."""

    def look() -> View:
        return {path: file.look(path not in unread) for path, file in files.items()}

    before = look()
    deadline = time.monotonic() + _PATIENCE
    while True:
        now = look()
        moving = [path for path, entry in now.items() if entry != before[path]]
        if not moving or time.monotonic() > deadline:
            return now, moving[0] if moving else b""
        before = now


class WatchedDirectories:
    def __init__(self, listing: Listing, paths: set[bytes], listed: Iterable[Entry]) -> None:
        self._listing, self._directories, self._counts = listing, {}, dict.fromkeys(paths, 0)
        if b"" in paths:
            self._directories[b""] = directory_entry(b"")
        # What the listing has in them, one directory after another.
        children = self._children_among(listed) if paths else ()
        self._children = Spool(Entry, spool.in_order(Entry, children, lambda each: order(parent(each.path))))

    def _children_among(self, listed: Iterable[Entry]) -> Iterator[Entry]:
        for entry in listed:
            if entry.path in self._counts and entry.kind == DIRECTORY:
                self._directories[entry.path] = entry
            if (directory := parent(entry.path)) in self._directories:
                self._counts[directory] += 1
                yield entry

    def covers(self, path: bytes, is_in_both: bool) -> bool:
        """Whether `look` would have seen that a path has come or gone or, if it `is_in_both`, changed."""
        directory = parent(path)
        return directory in self._directories and not (is_in_both and self._counts[directory] > _FEW_NAMES)

    def look(self) -> View:
        """What differs from the listing. The look ends once it has found more than `MOST_SEEN`."""
        view: View = {}
        for path, entry in self._differences():
            view[path] = entry
            if len(view) > MOST_SEEN:
                break
        return view

    def _differences(self) -> Iterator[tuple[bytes, Entry | None]]:
        children = iter(self._children)
        for path, directory in self._directories.items():
            count, start = self._counts[path], os.path.join(path, b"")
            names = ((start + name, name) for name in self._listing.names(directory))
            for before, name in spool.joined(by_path(itertools.islice(children, count)), names):
                if before and not name:
                    yield before.path, None
                elif name and not (before and count > _FEW_NAMES):
                    entry = self._listing.child(directory, name)
                    if version(entry) != version(before):
                        yield from self._with_all_below(start + name, entry, was_listed=bool(before))

    def _with_all_below(
        self, path: bytes, entry: Entry | None, was_listed: bool
    ) -> Iterator[tuple[bytes, Entry | None]]:
        is_wanted = self._listing.wanted.includes(path)
        for each in self._listing.below(entry) if entry and entry.kind == DIRECTORY else ():
            is_wanted = True
            yield each.path, each
        if is_wanted or was_listed:
            yield path, entry if is_wanted else None
