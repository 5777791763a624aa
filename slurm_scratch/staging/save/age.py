"""Tells what DEST had before an attempt began from what someone has put there since.

A file's ctime says so, but not if its directory was moved into DEST. So directories are noted first.
"""

import contextlib
import os
import time
from collections.abc import Iterable

from slurm_scratch import layout
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.attempt import SET_APART, Attempt
from slurm_scratch.staging.save.dest import Dest, ancestors, parent
from slurm_scratch.staging.save.formats import Directory, Header
from slurm_scratch.staging.save.spool import Spool

# The search of a large DEST ends after so many directories, or seconds.
_MOST_DIRECTORIES, _LONGEST = 5000, 1.0
_FILE = "directories"


def note_directories(dest: Dest) -> str:
    """Stores which directories DEST has. Returns the first symlink to a directory there, or nothing."""
    found, link = {b"": Directory(b"", os.stat(dest.path(b"")).st_ino)}, b""
    deadline = time.monotonic() + _LONGEST

    def children(name: bytes) -> list[tuple[bytes, int]] | None:
        """Each subdirectory's name and inode, which is 0 for a symlink. None if the listing is not whole."""
        listed = []
        with contextlib.suppress(OSError), os.scandir(dest.path(name)) as items:
            for item in items:
                if time.monotonic() > deadline:
                    return None
                if item.name.startswith(layout.SAVES.encode()) or SET_APART.fullmatch(item.name):
                    continue
                if item.is_dir(follow_symlinks=False) or (item.is_symlink() and os.path.isdir(item.path)):
                    child = os.path.join(name, item.name)
                    is_link = item.is_symlink() and child not in dest.typed
                    listed.append((child, 0 if is_link else item.stat().st_ino))
            return listed
        return None

    level = [b""]
    while level := level[: max(0, _MOST_DIRECTORIES - len(found))]:
        listings, names, level = dest.each(children, level), level, []
        for name, listed in zip(names, listings, strict=True):
            found[name].is_listed = listed is not None
            for child, inode in listed or ():
                if inode:
                    found[child] = Directory(child, inode)
                    level.append(child)
                elif not link:
                    link = child
    _write(dest.attempt, found.values())
    return dest.describe(link) if link else ""


def note_nothing(attempt: Attempt) -> None:
    """Stores that DEST was empty, as it has been made anew. So whatever it holds has come since."""
    _write(attempt, [Directory(b"", inode=0, is_listed=True)])


def _write(attempt: Attempt, rows: Iterable[Directory]) -> None:
    spool.write(f"{attempt.directory}/{_FILE}", Header(), Spool(Directory, rows), durable=False)


class Ages:
    """Use one for all of an attempt's saves, since they change the directories' own times."""

    def __init__(self, attempt_directory: str) -> None:
        self._noted: dict[bytes, Directory] = {}
        self._is_old: dict[bytes, bool] = {}
        # Files of which a save has replaced one name, and so moved the ctime of the others.
        self.relinked: set[int] = set()
        with contextlib.suppress(FileNotFoundError):
            self._noted = {
                row.name: row for row in spool.read_rows(f"{attempt_directory}/{_FILE}", Directory)
            }

    def was_there(self, dest: Dest, name: bytes, found: os.stat_result) -> bool:
        is_old = found.st_ctime_ns <= dest.attempt.terms.began or found.st_ino in self.relinked
        return is_old and all(self.has_stayed(dest, directory) for directory in (*ancestors(name), b""))

    def has_stayed(self, dest: Dest, directory: bytes) -> bool:
        if directory not in self._is_old:
            self._is_old[directory] = self._look(dest, directory)
        return self._is_old[directory]

    def _look(self, dest: Dest, directory: bytes) -> bool:
        began, found = dest.attempt.terms.began, os.stat(dest.path(directory))
        if found.st_ctime_ns <= began:
            return True
        if noted := self._noted.get(directory):
            return noted.inode == found.st_ino
        if (above := self._noted.get(parent(directory))) and above.is_listed:
            return False
        # A rename moves a directory's ctime alone, and the mtime of the one that it comes into.
        if not directory or found.st_ctime_ns == found.st_mtime_ns:
            return True
        return os.stat(dest.path(parent(directory))).st_mtime_ns <= began
