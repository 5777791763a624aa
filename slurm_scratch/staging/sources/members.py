"""Makes a tree of the names in an archive or a bucket, which may come in any order and lead anywhere."""

import os
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import manifest
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, FILE, SYMLINK, Entry
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.sources.disk import leaves
from slurm_scratch.text import say

LEAVE_OUT = "--exclude leaves it out"


def shortest(name: bytes) -> bytes:
    """`name` with no empty or '.' part. It stays absolute if it was."""
    name = name.removeprefix(b"./") if name[2:3] != b"/" else name
    if manifest.is_inside(name):
        return name
    return b"/" * name.startswith(b"/") + b"/".join(p for p in name.split(b"/") if p not in (b"", b"."))


class Members:
    """Checks each entry, and keeps the directories, whether they are listed or only lead to something."""

    def __init__(self, label: str, wanted: Filter, mtime_ns: int) -> None:
        self._label, self._wanted = label, wanted
        self._implied = Entry(0, DIRECTORY, 0o755, 0, 0, mtime_ns, 0, EVERY_NODE, b"")
        self._directories = {b"": self._implied}
        self._is_filtered = bool(wanted.include or wanted.exclude)
        self._leaving, self.special = Tally(), Tally()

    def refusal(self, path: bytes, why: str, hint: str = LEAVE_OUT) -> ScratchError:
        return ScratchError(f"refused {self._label}: {os.fsdecode(path[:1000]) or '.'} {why}", hint)

    def wants(self, path: bytes) -> bool:
        return not self._is_filtered or self._wanted.includes(path)

    def admit(self, entry: Entry) -> bool:
        """Whether the entry is wanted, and not a directory."""
        path = entry.path
        if not manifest.is_inside(path):
            if self.wants(path):
                why = "has a NUL in its name" if 0 in path else "would land outside the destination"
                raise self.refusal(path, why)
            return False
        if not self.wants(path):
            return False
        while (path := path.rpartition(b"/")[0]) not in self._directories:
            self._directories[path] = self._implied._replace(path=path)
        if entry.kind == DIRECTORY:
            self._directories[entry.path] = entry._replace(mode=entry.mode | 0o500)
            return False
        if entry.kind == SYMLINK and (not entry.link_text or 0 in entry.link_text):
            raise self.refusal(entry.path, "is a link to no possible name")
        if entry.kind == SYMLINK and leaves(entry):
            self._leaving.add(os.fsdecode(entry.path))
        if entry.path in self._directories and (entry.size or not entry.path):
            self.check_is_leaf(entry)
        return True

    def is_directory(self, path: bytes) -> bool:
        return path in self._directories

    def check_is_leaf(self, entry: Entry) -> None:
        if entry.path in self._directories:
            is_link = entry.kind == SYMLINK
            through = "is a symlink, and what lies below it could land outside the destination"
            raise self.refusal(entry.path, through if is_link else "is both a file and a directory")

    def directories(self) -> list[Entry]:
        """Call this once, when all are admitted."""
        if self._leaving:
            say(f"a link leads out of {self._label}, so it will dangle or miss scratch: {self._leaving}")
        if self.special:
            say(f"left out, as it is a FIFO or socket: {self.special}")
        return [self._directories[path] for path in sorted(self._directories)]

    def tree(self, entries: Iterable[Entry], later_replaces: bool) -> Iterator[Entry]:
        """The directories, and then the rest in the order given."""
        import sqlite3

        table = sqlite3.connect("")  # On disk once it is large.
        insert = f"insert {'or replace' * later_replaces} into entries values (?, ?)"
        try:
            table.execute("create table entries (path blob primary key, record blob)")
            for entry in filter(self.admit, entries):
                try:
                    table.execute(insert, (entry.path, manifest.pack(entry, 0)))
                except sqlite3.IntegrityError:
                    raise self.refusal(entry.path, "would be the name of two files") from None
            yield from self.directories()
            for (record,) in table.execute("select record from entries order by rowid"):
                entry = manifest.unpack(record, 0)[0]
                # Some tools mark a folder with an empty file of its name.
                if entry.kind != FILE or entry.size or not self.is_directory(entry.path):
                    self.check_is_leaf(entry)
                    yield entry
        except sqlite3.Error as error:
            raise ScratchError(f"cannot list {self._label}: {error}", "free some space in $TMPDIR") from None
        finally:
            table.close()
