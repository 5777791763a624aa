"""One tight look at the few files and directories that are changing, which shows them at a single moment.

    directories, files, files again, directories again

If each pair agrees, all were so between the two looks at the files. A file's digest is taken then, and must
be the same when the file is copied or uploaded. So a log may grow meanwhile, but nothing may be rewritten."""

import os
import time
from collections.abc import Iterable, Mapping

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.save import contents
from slurm_scratch.staging.save.contents import EMPTY, Contents, block_start
from slurm_scratch.staging.save.dest import parent
from slurm_scratch.staging.save.formats import Entry
from slurm_scratch.staging.save.listing import Listing, directory_entry

# In a directory with more names than this, only the new ones are looked at.
_FEW_NAMES = 1000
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
        return start, contents.add(saved.digest, start, os.pread(file.file.fd, saved.size - start, start), -1)


def look_until_still(files: Mapping[bytes, WatchedFile], unread: set[bytes]) -> tuple[View, bytes]:
    """Their entries, and the path of one that would not keep still. Those in `unread` get no digest."""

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
        self._listing, self._directories = listing, {}
        # For each directory: its names in the listing, and while they are few, their entries.
        self._names: dict[bytes, dict[bytes, Entry | None]] = {path: {} for path in paths}
        if b"" in paths:
            self._directories[b""] = directory_entry(b"")
        for entry in listed if paths else ():
            if entry.path in paths and entry.kind == DIRECTORY:
                self._directories[entry.path] = entry
            if (names := self._names.get(parent(entry.path))) is not None:
                names[os.path.basename(entry.path)] = entry if len(names) < _FEW_NAMES else None

    def covers(self, path: bytes, is_in_both: bool) -> bool:
        """Whether `look` would have seen that a path has come or gone or, if it `is_in_both`, changed."""
        directory = parent(path)
        return directory in self._directories and not (
            is_in_both and len(self._names[directory]) > _FEW_NAMES
        )

    def look(self) -> View:
        view: View = {}
        for path, directory in self._directories.items():
            listed, names = self._names[path], self._listing.names(directory)
            view |= {os.path.join(path, name): None for name in listed.keys() - names}
            for name in names if len(listed) <= _FEW_NAMES else set(names) - listed.keys():
                entry, before = self._listing.child(directory, name), listed.get(name)
                if version(entry) != version(before):
                    view |= self._with_all_below(os.path.join(path, name), entry)
        return view

    def _with_all_below(self, path: bytes, entry: Entry | None) -> View:
        below = self._listing.below(entry) if entry and entry.kind == DIRECTORY else ()
        view: View = {each.path: each for each in below}
        return view | {path: entry if view or self._listing.wanted.includes(path) else None}
