"""Makes a tree of the names in an archive or a bucket, which may come in any order and lead anywhere."""

import os
import stat
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import manifest
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, FILE, SYMLINK, Entry
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.sources.disk import leads_out
from slurm_scratch.staging.sources.table import NameTable
from slurm_scratch.text import say

LEAVE_OUT = "--exclude leaves it out"
OTHER_TOOL = "unpack it with another tool, and stage the directory"

MOST_MEMBERS = 50_000_000
LONGEST_NAME = 4096
_LONGEST_SHOWN = 300
_DEEPEST = 256
_LARGEST = 1 << 50
# The limit on directories that no member lists: a fixed number, and more for each member.
_MOST_IMPLIED, _IMPLIED_EACH = 10_000, 16
# Times are nanoseconds in 64 bits, which reach from 1677 to 2262.
_LATEST = (1 << 63) // 10**9 * 10**9


def shortest(name: bytes) -> bytes:
    """`name` with no leading slash, and no empty or '.' part."""
    name = name.removeprefix(b"./")
    if manifest.is_inside(name):
        return name
    return b"/".join(part for part in name.split(b"/") if part not in (b"", b"."))


class Members:
    """Checks each entry, and keeps the directories, whether they are listed or only lead to something."""

    def __init__(self, label: str, wanted: Filter, mtime_ns: int) -> None:
        self._label, self._wanted = label, wanted
        self._implied = Entry(0, DIRECTORY, 0o755, 0, 0, mtime_ns, 0, EVERY_NODE, b"")
        self._directories, self._last_parent = NameTable(), b""
        self._directories.put(self._implied)
        self._is_filtered = bool(wanted.include or wanted.exclude)
        self._count = self._implied_count = 0
        self._leaving, self._absolute, self._untimely = Tally(), Tally(), Tally()
        self._unreadable, self._not_text = Tally(), Tally()
        self.special, self.unknown = Tally(), Tally()

    def refusal(self, path: bytes, why: str, hint: str = LEAVE_OUT) -> ScratchError:
        name = os.fsdecode(path if len(path) <= _LONGEST_SHOWN else path[:_LONGEST_SHOWN] + b"...") or "."
        return ScratchError(f"refused {self._label}: {name} {why}", hint)

    def past_limit(self, what: str) -> ScratchError:
        return ScratchError(f"refused {self._label}: it has {what}, which is the limit", OTHER_TOOL)

    def path(self, name: bytes) -> bytes:
        """The path at which a member lands. Call this once for each member, wanted or not."""
        self._count += 1
        if self._count > MOST_MEMBERS:
            raise self.past_limit(f"more members than {MOST_MEMBERS:,}")
        if len(name) > LONGEST_NAME:
            raise self.past_limit(f"a name longer than {LONGEST_NAME:,} bytes")
        path = shortest(name)
        if len(path) > _DEEPEST and path.count(b"/") >= _DEEPEST:
            raise self.past_limit(f"a name deeper than {_DEEPEST} levels")
        if name[:1] == b"/" and self.wants(path):
            self._absolute.add(os.fsdecode(name))
        return path

    def wants(self, path: bytes) -> bool:
        return not self._is_filtered or self._wanted.includes(path)

    def time(self, path: bytes, mtime_ns: int) -> int:
        if abs(mtime_ns) <= _LATEST:
            return mtime_ns
        if self.wants(path):
            self._untimely.add(os.fsdecode(path) or ".")
        return _LATEST if mtime_ns > 0 else -_LATEST

    def admit(self, entry: Entry) -> bool:
        """Check an entry whose path `self.path` gave. True if it is wanted, and is not a directory."""
        path = entry.path
        if self._is_filtered and not self.wants(path):
            return False
        if not manifest.is_inside(path):
            why = "has a NUL in its name" if 0 in path else "would land outside the destination"
            raise self.refusal(path, why)
        if not path.isascii() and "\ufffd" in path.decode(errors="replace"):
            self._not_text.add(os.fsdecode(path))
        if entry.kind == FILE and not entry.mode & stat.S_IRUSR:
            self._unreadable.add(os.fsdecode(path))
        if (parent := path.rpartition(b"/")[0]) != self._last_parent:
            self._imply(parent)
        if entry.kind == DIRECTORY:
            self._directories.put(entry._replace(mode=entry.mode | 0o500))
            return False
        if entry.kind == SYMLINK:
            if not 0 < len(entry.link_text) < LONGEST_NAME or 0 in entry.link_text:
                raise self.refusal(path, "is a link to no possible name")
            if leads_out(entry):
                self._leaving.add(os.fsdecode(path))
        if entry.size > _LARGEST:
            raise self.refusal(path, "is larger than 1 PiB, which is the limit")
        if entry.size or not path:
            self.check_is_leaf(entry)
        return True

    def _imply(self, path: bytes) -> None:
        self._last_parent = path
        while not self._directories.get(path):
            self._directories.put(self._implied._replace(path=path))
            self._implied_count += 1
            path = path.rpartition(b"/")[0]
        if self._implied_count > _MOST_IMPLIED + _IMPLIED_EACH * self._count:
            most = f"{_MOST_IMPLIED:,} plus {_IMPLIED_EACH} for each member"
            raise self.past_limit(f"more unlisted directories than {most}")

    def check_is_leaf(self, entry: Entry) -> None:
        if self._directories.get(entry.path):
            is_link = entry.kind == SYMLINK
            through = "is a symlink, and what lies below it could land outside the destination"
            raise self.refusal(entry.path, through if is_link else "is both a file and a directory")

    def directories(self) -> Iterator[Entry]:
        """Print the notices, and return the directories. Call this once, when every member is admitted."""
        for names, notice in (
            (self._absolute, "removed the leading / from"),
            (self._leaving, f"a link leads out of {self._label}, so it will dangle or miss scratch:"),
            (self._untimely, "given the nearest time that can be set, as its own is out of range:"),
            (self._not_text, "kept byte for byte, as its name is not UTF-8; convmv can rename it:"),
            (self._unreadable, "its mode in the archive lets no one read it until a chmod:"),
            (self.special, "left out, as it is a FIFO or socket:"),
            (self.unknown, "unpacked as a plain file, as its type is unknown:"),
        ):
            if names:
                say(f"{notice} {names}")
        return self._directories.entries(by_name=True)

    def tree(self, entries: Iterable[Entry], later_replaces: bool) -> Iterator[Entry]:
        """The directories, and then the rest in the order given."""
        table = NameTable()
        for entry in filter(self.admit, entries):
            if not later_replaces and table.get(entry.path):
                raise self.refusal(entry.path, "would be the name of two files")
            table.put(entry)
        yield from self.directories()
        for entry in table.entries():
            # Some tools mark a folder with an empty file of its name.
            if entry.kind != FILE or entry.size or not self._directories.get(entry.path):
                self.check_is_leaf(entry)
                yield entry
