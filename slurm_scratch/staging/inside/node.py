"""A node's side of a look inside a running job."""

import contextlib
import glob
import os
import signal
import stat
from typing import IO, NamedTuple, TypedDict

from slurm_scratch import layout, location
from slurm_scratch.errors import ScratchError, UsageError, explain
from slurm_scratch.slurm.job import job_id
from slurm_scratch.staging import paths, requests
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.units import KiB

# Everything goes through srun's stdio, which is slow.
MOST_LISTED = 10_000
_MOST_READ, _STEP = 512 * KiB, 64 * KiB
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class Item(TypedDict):
    name: str
    node: str
    # file, directory, symlink or other.
    kind: str
    bytes: int
    modified: float
    target: str | None


class Listed(NamedTuple):
    items: list[Item]
    omitted: int


class Text(NamedTuple):
    data: bytes
    has_more: bool
    # The file has been replaced or cut short, and this is from its start.
    is_anew: bool = False


class Inspector(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._file: IO[bytes] | None = None

    def list_path(self, given: str) -> Listed | None:
        """Lists a directory, one file, or what a pattern matches. Returns None if there is no such thing."""
        path = _find(given)
        if os.path.isdir(path):
            top, names = path, [name for name in os.listdir(path) if not name.startswith(".scratch-")]
        elif path:
            top, names = os.path.dirname(path), [os.path.basename(path)]
        else:
            top, names = _matching(given)
        items = (_item(self.node.name, top, name) for name in sorted(names)[:MOST_LISTED])
        return Listed(list(filter(None, items)), max(0, len(names) - MOST_LISTED)) if top else None

    def read_end(self, given: str, lines: int) -> Text | None:
        """Returns a file's last lines, or None if there is no file. `read_on` gives any that do not fit."""
        self._given, self._file = given, _open(given)
        if not self._file:
            return None
        self._file.seek(self._start_of_last(self._file, lines))
        return self._read(self._file)

    def end_with_job(self) -> None:
        """Agents ignore SIGTERM, so one that follows a file would hold up the job's end for KillWait."""
        import ctypes

        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python lets only its main thread do this.

    def read_on(self) -> Text | None:
        """Returns what has been added since the last read. A replaced file is first read to its end."""
        old = self._file
        if old and os.fstat(old.fileno()).st_size < old.tell():
            old.seek(0)
            return self._read(old)._replace(is_anew=True)
        text = self._read(old) if old else None
        if (text and text.data) or not (new := _open(self._given)):
            return text
        if old and os.path.sameopenfile(old.fileno(), new.fileno()):
            new.close()
            return text
        self.close()
        self._file = new
        return self._read(new)._replace(is_anew=bool(old))

    def _read(self, file: IO[bytes]) -> Text:
        self.node.meter.advance(0)
        data = file.read(_MOST_READ)
        return Text(data, len(data) == _MOST_READ)

    def _start_of_last(self, file: IO[bytes], lines: int) -> int:
        size = os.fstat(file.fileno()).st_size
        if not lines:
            return size
        # A newline that ends the file begins no line.
        for end in range(size - 1, 0, -_STEP):
            self.node.meter.advance(0)
            start = max(0, end - _STEP)
            block = os.pread(file.fileno(), end - start, start)
            if block.count(b"\n") >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1
            lines -= block.count(b"\n")
        return 0

    def ask_runs(self, job: str) -> list[requests.Answer]:
        return requests.ask_each(location.real_dir(job) or str(location.path()), self.node.meter)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _places(given: str) -> list[tuple[str, str]]:
    """Returns each directory that `given` may be relative to, and the path that it then means."""
    if not given:
        raise UsageError("'' is not a path", "check that the variable that holds it is set")
    if not os.path.isdir(scratch := str(location.path())):
        raise ScratchError("the job has no directory here")
    real, places = os.path.realpath(scratch), []
    for top in [*_here_copies(scratch), real]:
        with contextlib.suppress(UsageError):
            places.append((top, os.path.join(real, paths.inside(scratch, os.path.join(top, given)))))
    if not places:
        raise UsageError(f"{given} is not inside {scratch}", "give a path relative to the job's scratch")
    return places


def _here_copies(scratch: str) -> list[str]:
    """Returns the directory in which the COMMAND of each `run --here` is working."""
    job_dir = location.real_dir(job_id() or "") or scratch
    if not os.path.isdir(f"{job_dir}/{layout.NOTES}"):
        return []
    from slurm_scratch.staging.run import notes

    specs = (note.save.spec for note in notes.readable(job_dir) if note.save and note.save.terms.is_here)
    return [os.path.realpath(os.path.join(spec.scratch, spec.path)) for spec in specs]


def _find(given: str) -> str:
    return next((path for _, path in _places(given) if os.path.lexists(path)), "")


def _matching(pattern: str) -> tuple[str, list[str]]:
    for top, path in _places(pattern):
        if names := glob.glob(os.path.relpath(path, top), root_dir=top):
            return top, names
    return "", []


def _item(node: str, directory: str, name: str) -> Item | None:
    path = os.path.join(directory, name)
    try:
        found = os.lstat(path)
        target = os.readlink(path) if stat.S_ISLNK(found.st_mode) else None
    except FileNotFoundError:
        return None
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), "other")
    size = found.st_size if kind == "file" else 0
    return Item(name=name, node=node, kind=kind, bytes=size, modified=found.st_mtime, target=target)


def _open(given: str) -> IO[bytes] | None:
    try:
        path = _find(given)
        # To open a FIFO would wake its writer, and to read it would take the job's data.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ScratchError(f"{given} is not a regular file", "`scratch ls` shows what is in a directory")
        return open(path, "rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ScratchError(f"cannot read {given}: {explain(error)}") from None
