"""What became of a user's results, kept in their home, where a login host can read it.

    ~/.local/state/slurm-scratch/jobs/
      NAME                    one output of one `run`; NAME is its attempt's, JOB.ATTEMPT.ARRAY.RANDOM
      NAME@NODE               that node's rescue of it
      JOB.ATTEMPT.0.all@NODE  what befell all that the node held of the job

Only `status` and `rescue` rely on these, so losing one loses no data. A thread writes them, and ignores
every failure: a home may be full, missing, or on a server that does not answer.
"""

import collections
import contextlib
import fnmatch
import json
import os
import pwd
import re
import threading
import time
from typing import Annotated, Any, NamedTuple

import msgspec

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files import descriptors

FORMAT = 1
DIRECTORY = ".local/state/slurm-scratch/jobs"
ALL = "all"
KEEP, MOST_FILES = 30 * 86400, 5000
# The longest that a process about to exit waits for a write, counted from when that began.
PATIENCE = 2.0
_PRUNED, _PRUNE_EVERY = ".pruned", 600
_NAME = re.compile(r"([0-9]{1,10})\.([0-9]{1,10})\.([0-9]{1,10})\.([0-9a-z]+)(?:@([\w.-]+))?", re.ASCII)


class Name(NamedTuple):
    job: int
    attempt: int
    array: int
    token: str
    node: str


_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1 << 36)]


class _File(NamedTuple):
    mtime: float
    name: str


class JournalEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    # An output is running, saved, empty or failed. A node's part is rescuing, rescued, parked or dropped.
    state: str = ""
    reason: str = ""
    updated: _Seconds = 0.0
    path: str = ""
    dest: str = ""
    # Of the last save; or what the node has rescued, of `total`.
    bytes: _Count = 0

    # Of an output. `task` is its index in an array, and `components` the ids in a heterogeneous job.
    cluster: str = ""
    task: str = ""
    components: str = ""
    started: _Seconds = 0.0
    saved: _Seconds = 0.0
    files: _Count = 0
    # The longest that one of its saves has taken.
    seconds: _Seconds = 0.0
    # Host lists: all nodes, those that held results when `run` ended, and those that have no rescue.
    nodes: str = ""
    unsaved: str = ""
    unrescuable: str = ""

    # Of a node's part. `moved` is when `bytes` last grew.
    total: _Count = 0
    moved: _Seconds = 0.0
    directory: str = ""
    until: _Seconds = 0.0
    # From the last try that copied anything. Later ones leave these as they are.
    rescued_to: str = ""
    rescued_bytes: _Count = 0
    # The user's choice of another DEST, from `scratch rescue --to`; and its inode, if the node was not
    # there to show that it shares that directory.
    to: str = ""
    to_inode: str = ""


def home() -> str:
    """The password database comes first, since jobs change $HOME and agents have none."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return os.environ.get("HOME") or os.devnull


def hosts(text: str) -> list[str]:
    return hostlist.expand(text) if text else []


def parse_name(name: str) -> Name | None:
    found = _NAME.fullmatch(name)
    return Name(int(found[1]), int(found[2]), int(found[3]), found[4], found[5] or "") if found else None


def open_directory() -> descriptors.Handle:
    return descriptors.open_directory(os.path.join(home(), DIRECTORY))


def read(directory: descriptors.Handle, name: str) -> JournalEntry:
    try:
        content = descriptors.read_text(directory, name)
    except OSError as error:
        raise ScratchError(f"cannot read ~/{DIRECTORY}/{name}: {explain(error)}") from None
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError):
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise ScratchError(f"a later version of slurm-scratch wrote ~/{DIRECTORY}/{name}")
        with contextlib.suppress(ScratchError):
            entry = msgspec.convert(fields, JournalEntry)
            for text in entry.nodes, entry.unsaved, entry.unrescuable:
                hosts(text)  # Raises if it is not a host list.
            return entry
    raise ScratchError(f"~/{DIRECTORY}/{name} is damaged")


class _Writer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # All that this process has said, so that a write makes up for an earlier one that failed.
        self._fields: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        self._waiting: dict[str, None] = {}
        self._thread: threading.Thread | None = None
        self._pruner: threading.Thread | None = None
        self._busy_since = 0.0

    def update(self, name: str, fields: dict[str, Any]) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # There may be no memory for a thread.
            self._fields[name] |= fields
            self._waiting[name] = None
            if not self._thread:
                self._busy_since, self._thread = time.monotonic(), parallel.spawn(self._work)

    def flush(self) -> None:
        deadline = self._busy_since + PATIENCE
        if writer := self._thread:
            writer.join(max(0, deadline - time.monotonic()))
        if pruner := self._pruner:
            pruner.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                name = next(iter(self._waiting))
                del self._waiting[name]
                fields, self._busy_since = dict(self._fields[name]), time.monotonic()
            with contextlib.suppress(Exception):
                _write(name, fields)
            # A write may have failed for a quota, so pruning follows that too. No later write waits for it.
            with contextlib.suppress(RuntimeError):
                self._pruner = self._pruner or parallel.spawn(_prune_if_due)


_writer = _Writer()


def update(name: str, **fields: str | float) -> None:
    """Has the thread set some fields of an entry. Outside a job there is nothing to keep."""
    if parse_name(name):
        _writer.update(name, {**fields, "updated": time.time()})


def update_node(job: str, attempt: str, node: str, **fields: str | float) -> None:
    update(f"{job}.{attempt}.0.{ALL}@{node}", **fields)


def set_other_dest(name: Name, dest: str, inode: str = "") -> bool:
    """Gives a node's rescue another DEST. Returns False if the journal cannot be written."""
    file = f"{name.job}.{name.attempt}.{name.array}.{name.token}@{name.node}"
    try:
        _write(file, {"to": dest, "to_inode": inode})
    except OSError:
        # An earlier choice would outrank the one that the node is about to be given.
        with contextlib.suppress(OSError, ScratchError):
            directory = open_directory()
            if read(directory, file).to:
                os.unlink(file, dir_fd=directory.fd)
        return False
    return True


def find(name: str) -> JournalEntry:
    """Returns an empty entry if there is none, or the home does not answer."""
    return next(iter(_read_in_time(name)), JournalEntry())


def longest_save(job: str) -> float:
    """Returns the seconds of the longest save in any of a job's attempts so far."""
    return max((entry.seconds for entry in _read_in_time(f"{job}.*")), default=0)


def _read_in_time(pattern: str) -> list[JournalEntry]:
    """Returns the entries whose names match, or as many as the home gives in time."""
    found = []

    def look() -> None:
        with contextlib.suppress(OSError):
            directory = open_directory()
            for name in fnmatch.filter(os.listdir(directory.fd), pattern):
                with contextlib.suppress(ScratchError):
                    found.append(read(directory, name))

    with contextlib.suppress(RuntimeError):
        parallel.spawn(look).join(PATIENCE)
    return list(found)


def flush() -> None:
    """Waits a short time for the writes, which would be lost if the process exited."""
    _writer.flush()


def _write(name: str, fields: dict[str, Any]) -> None:
    place = home()
    os.stat(place)  # A home that is not mounted must not be made on the node's own disk.
    os.makedirs(os.path.join(place, DIRECTORY), 0o700, exist_ok=True)
    directory, entry = open_directory(), JournalEntry()
    with contextlib.suppress(ScratchError):
        entry = read(directory, name)
    given = msgspec.to_builtins(msgspec.structs.replace(entry, **fields))
    descriptors.write_text(directory, name, json.dumps({"format": FORMAT, **given}) + "\n")


def _prune_if_due() -> None:
    """Pruning looks at every file, so not each task of a large array may do it."""
    with contextlib.suppress(OSError):
        directory = open_directory()
        last = descriptors.lstat(directory, _PRUNED)
        if not last or abs(time.time() - last.st_mtime) > _PRUNE_EVERY:
            with contextlib.suppress(OSError):
                descriptors.write_text(directory, _PRUNED, "")
            _prune(directory)


def _prune(directory: descriptors.Handle) -> None:
    """Whole jobs go: the old ones, then the oldest of those that needed no rescue, then of the rest."""
    # A temporary file belongs to no job, and is listed under its own name.
    jobs: dict[int | str, list[_File]] = collections.defaultdict(list)
    for name in os.listdir(directory.fd):
        parsed = parse_name(name)
        is_ours = parsed or name.startswith(descriptors.TEMPORARY)
        if is_ours and (found := descriptors.lstat(directory, name)):
            jobs[parsed.job if parsed else name].append(_File(found.st_mtime, name))
    excess = sum(map(len, jobs.values())) - MOST_FILES
    oldest = time.time() - KEEP

    def is_recent(files: list[_File]) -> bool:
        return max(files).mtime >= oldest

    def rank(files: list[_File]) -> tuple[bool, bool, float]:
        needed_rescue = any("@" in file.name for file in files)
        return is_recent(files), needed_rescue, max(files).mtime

    for files in sorted(jobs.values(), key=rank):
        if excess <= 0 and is_recent(files):
            break
        excess -= len(files)
        for file in files:
            with contextlib.suppress(OSError):
                os.unlink(file.name, dir_fd=directory.fd)
