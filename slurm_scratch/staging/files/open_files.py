"""What the user's other processes on this node are doing. psutil cannot tell a shared writable mapping
without reading every page table, and would add its import to each agent's start."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from slurm_scratch import proc_stat

# Where it is in a line of /proc/PID/maps.
_MAPPED_INODE = 4


def own_processes() -> Iterator[str]:
    for name in os.listdir("/proc"):
        with contextlib.suppress(OSError):
            if name.isdigit() and os.stat(f"/proc/{name}").st_uid == os.getuid():
                yield f"/proc/{name}"


class Times(NamedTuple):
    """When a process started, and how much processor time it has used, in clock ticks."""

    started: int
    used: int


def times_of(process: str) -> Times | None:
    """Returns None for a process that has ended."""
    with contextlib.suppress(OSError):
        if not (found := proc_stat.read(process)).is_zombie:
            return Times(found.started, found.used)
    return None


class Writers:
    """Holds the real path of each file that is open, or mapped, for writing."""

    def __init__(self) -> None:
        # A process in a container knows a file by another path, but by the same name.
        # For each name: the links in /proc to the open files, and the inodes of the mapped ones.
        self._names: dict[bytes, set[bytes | int]] = {}
        for process in own_processes():
            with contextlib.suppress(OSError):
                for number in os.listdir(f"{process}/fd"):
                    with contextlib.suppress(OSError):
                        if os.lstat(link := f"{process}/fd/{number}".encode()).st_mode & stat.S_IWUSR:
                            self._add(os.readlink(link), link)
                with open(f"{process}/maps", "rb") as maps:
                    for fields in (line.rstrip(b"\n").split(None, 5) for line in maps if b" rw-s " in line):
                        self._add(path=fields[-1], file=int(fields[_MAPPED_INODE]))

    def _add(self, path: bytes, file: bytes | int) -> None:
        self._names.setdefault(os.path.basename(path), set()).add(file)

    def has_name(self, path: bytes) -> bool:
        """Whether any file of this name is being written. This quick first test looks at no file."""
        return path.rpartition(b"/")[2] in self._names

    def __contains__(self, path: bytes) -> bool:
        files = self._names.get(path.rpartition(b"/")[2])
        return bool(files and self._is_among(path, files))

    def only_appends(self, path: bytes) -> bool:
        """Whether all who write to the file have opened it with O_APPEND."""
        for file in self._names.get(path.rpartition(b"/")[2], ()):
            if self._is_among(path, {file}) and (isinstance(file, int) or not _flags(file) & os.O_APPEND):
                return False
        return True

    def has_mapped(self, path: bytes) -> bool:
        files = self._names.get(path.rpartition(b"/")[2], ())
        return self._is_among(path, {file for file in files if isinstance(file, int)})

    def _is_among(self, path: bytes, files: set[bytes | int]) -> bool:
        for file in files:
            with contextlib.suppress(OSError):
                found = os.stat(path)
                if found.st_ino == file if isinstance(file, int) else os.path.samestat(found, os.stat(file)):
                    return True
        return False


def _flags(link: bytes) -> int:
    with contextlib.suppress(OSError), open(link.replace(b"/fd/", b"/fdinfo/"), "rb") as file:
        return int(file.read().partition(b"flags:")[2].split()[0], 8)
    return 0


def job_is_working() -> bool:
    """Whether this job has a process on this node, other than its staging agents."""
    ours = {f"{name}={os.environ.get(name)}".encode() for name in ("SLURM_JOB_ID", "SLURMD_NODENAME")}
    for process in own_processes():
        with contextlib.suppress(OSError), open(f"{process}/environ", "rb") as environ:
            if ours.issubset(environ.read().split(b"\0")):
                with open(f"{process}/cmdline", "rb") as command:
                    if b"slurm_scratch.staging.agent" not in command.read():
                        return True
    return False
