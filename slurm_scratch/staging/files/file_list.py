"""The LIST of --files-from: reads it as users save it, and walks just the paths that it names."""

import codecs
import collections
import os
import re
import sys
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import ScratchError, UsageError, explain
from slurm_scratch.staging.files.manifest import DIRECTORY, Entry, is_inside
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally, Walk
from slurm_scratch.units import MiB, format_size

_LARGEST = 1024 * MiB
_PATH_MAX = 4096
_FORM = "write one path on each line, as UTF-8, or end each with a NUL"


class FileList:
    """Paths below the top of a tree. One that is a directory stands for all that is in it."""

    def __init__(self, paths: Iterable[bytes]) -> None:
        # For each directory: the listed names, joined to save memory, and the directories on the way.
        self.names: dict[bytes, bytearray] = collections.defaultdict(bytearray)
        self.parents: dict[bytes, set[bytes]] = {b"": set()}
        self.has_top = False
        for path in paths:
            if not path:
                self.has_top = True
                continue
            directory, _, name = path.rpartition(b"/")
            self.names[directory] += name + b"\0"
            self._add_parent(directory)

    def _add_parent(self, directory: bytes) -> None:
        unknown = []
        while directory not in self.parents:
            unknown.append(directory)
            directory = directory.rpartition(b"/")[0]
        for path in reversed(unknown):
            above, _, name = path.rpartition(b"/")
            self.parents[above].add(name)
            self.parents[path] = set()


class ListWalk(Walk):
    """Reads no directory that is not listed itself. Afterwards, `missing` has what was not found."""

    def __init__(self, tree: Tree, listed: FileList, wanted: Filter) -> None:
        super().__init__(tree, prune=wanted.excludes)
        self._listed, self.missing = listed, Tally()
        self._whole = {b""} if listed.has_top else set()

    def __iter__(self) -> Iterator[Entry]:
        for entry in super().__iter__():
            if entry.kind != DIRECTORY and entry.path in self._listed.parents:
                self.missing.add(self._first_below(entry.path))
            yield entry

    def names_in(self, path: bytes) -> Iterable[bytes]:
        if (parents := self._listed.parents.get(path)) is None:
            return super().names_in(path)
        names = set(bytes(self._listed.names.get(path, b"")).split(b"\0")[:-1])
        if path in self._whole:
            names.update(super().names_in(path))
        self._whole.update(os.path.join(path, name) for name in parents & names)
        return sorted(names | parents)

    def follows(self, link: bytes) -> bool:
        return link in self._listed.parents or super().follows(link)

    def fail(self, path: bytes, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            super().fail(path, error)
        self.missing.add(self._first_below(path))

    def _first_below(self, path: bytes) -> str:
        while path in self._listed.parents:
            names = self._listed.names.get(path)
            name = bytes(names[: names.index(0)]) if names else min(self._listed.parents[path])
            path = os.path.join(path, name)
        return os.fsdecode(path)


def read(given: str, directory: str) -> FileList:
    """The list in the file `given`, or on stdin for '-'."""
    try:
        source = sys.stdin.fileno() if given == "-" else os.path.expanduser(given)
        with open(source, "rb", closefd=given != "-") as file:
            data = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        raise ScratchError(f"cannot read {given}: {explain(error)}") from None
    if len(data) > _LARGEST:
        raise UsageError(f"{given} has more than {format_size(_LARGEST)}, the most for a list")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{given} is saved as UTF-16", _FORM)
    listed = FileList(_paths(data, given, os.fsencode(directory)))
    if not listed.names and not listed.has_top:
        raise ScratchError(f"{given} lists no file")
    return listed


def _paths(data: bytes, label: str, directory: bytes) -> Iterator[bytes]:
    tops = [os.path.join(spell(directory), b"") for spell in (os.path.abspath, os.path.realpath)]
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    # A line break after the last NUL is an editor's.
    entry = rb"(?!(?<=\0)\r?\n\Z)(?!(?<=\0\r)\n\Z)[^\0]+" if b"\0" in data else rb"[^\r\n]+"
    for match in re.compile(entry).finditer(data, start):
        path = match[0]
        if len(path) > _PATH_MAX:
            raise UsageError(f"{label} is not a list of paths: an entry has {len(path):,} bytes", _FORM)
        if path != path.strip() and not os.path.lexists(os.path.join(directory, path)):
            path = path.strip()
        if path:
            yield path if is_inside(path) else _relative(path, tops, label)


def _relative(given: bytes, tops: list[bytes], label: str) -> bytes:
    path = os.path.normpath(os.path.join(tops[0], given))
    if not (path + b"/").startswith(tuple(tops)):  # A home often has two names, such as /home and /gpfs/home.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    for top in tops:
        if (path + b"/").startswith(top):
            return path[len(top) :]
    raise UsageError(f"{label} lists {os.fsdecode(given)}, which is not inside {os.fsdecode(tops[0])}")
