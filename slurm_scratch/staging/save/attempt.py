"""One command's right to save to one DEST, and the hidden directory there in which saves are prepared.

    .scratch-saves/
      run-NAME/              an attempt that is going on
        claim                the process that it belongs to
        due                  the nodes that will rescue what it does not save
        overdue              a stage-in has waited for them in vain
        directories          those that DEST had when it began
        GENERATION/          one save: its uploads, part-NODE, state, and `plan` until it becomes `commit`
      ended-NAME/            the same once it has been taken away, with the rescues' part-NODE and busy-NODE
      overtaken-NAME/        the same once a later attempt has started without its rescue
      state-NAME             what a resume must know of its last commit
      replaced-NAME/         the last good copies; in replaced-NAME.spare/, those that give way to a save
      shut-JOB.N             the job's attempts before N may no longer save

NAME is JOB.ATTEMPT.ARRAY.RANDOM. An attempt can commit only while its directory has its name.
"""

import contextlib
import errno
import functools
import json
import os
import re
from dataclasses import dataclass
from typing import Any, AnyStr

import msgspec
import xxhash

from slurm_scratch import layout, mounts
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.open_files import times_of
from slurm_scratch.staging.save.formats import FORMAT, Mode, Terms

LOCAL = "local"
# The directories at the top of DEST that hold what is not part of its state.
SET_APART = re.compile(rb"(rescued|removed|failed)-([1-9]\d*|local)\.(0|[1-9]\d*)")
_OWNED = re.compile(r"(?P<kind>[a-z]+)-(?P<name>(?:\d+|local)\.\d+\.\d+\.[0-9a-f]+)")
# For a step in the hidden directory that another job's may cross.
_TRIES = 4


class Overtaken(ScratchError):
    """A later attempt has claimed DEST."""


@dataclass(frozen=True)
class Attempt:
    terms: Terms
    hidden: str

    @classmethod
    def found_in(cls, hidden: str, terms: Terms) -> "Attempt":
        """Takes DEST from `hidden`, as DEST may have been moved, or have another path on this host."""
        below = terms.dest.removeprefix(root_of(terms).rstrip("/"))
        dest = os.path.dirname(hidden).rstrip("/") + below
        return cls(msgspec.structs.replace(terms, dest=dest or "/"), hidden)

    def having(self, **fields: Any) -> "Attempt":
        return Attempt(msgspec.structs.replace(self.terms, **fields), self.hidden)

    @property
    def name(self) -> str:
        return self.terms.name

    @property
    def job(self) -> str:
        """The job's id, which is empty outside a job."""
        return job_of(self.name).removeprefix(LOCAL)

    @property
    def is_run(self) -> bool:
        return self.terms.mode is not Mode.COPY

    @property
    def is_whole(self) -> bool:
        return self.terms.mode is Mode.WHOLE or self.terms.is_archive

    @property
    def is_per_node(self) -> bool:
        """Whether DEST has a %N."""
        return paths.NODE in self.terms.dest

    @property
    def joins_packs(self) -> bool:
        """Whether several nodes make one archive."""
        return self.terms.is_archive and len(self.terms.nodes) > 1 and not self.is_per_node

    @property
    def root(self) -> str:
        return root_of(self.terms)

    @property
    def directory(self) -> str:
        return f"{self.hidden}/run-{self.name}"

    def dest_of(self, node: str) -> str:
        return paths.on_node(self.terms.dest, self.terms.labels[self.terms.nodes.index(node)])

    def archive_name(self, place: int) -> bytes:
        return os.fsencode(os.path.relpath(self.dest_of(self.terms.nodes[place]), self.root))

    @functools.cached_property
    def prefixes(self) -> list[bytes]:
        """For each node, what comes before a path in its name at DEST. An archive has NAME.d for that."""
        ending = ".d" if self.terms.is_archive else ""
        own = (os.path.relpath(self.dest_of(node) + ending, self.root) for node in self.terms.nodes)
        return [b"" if directory == "." else os.fsencode(directory + "/") for directory in own]

    def prefix_of_results(self, place: int) -> bytes:
        """In an archive, a member's name is its path."""
        return b"" if self.terms.is_archive else self.prefixes[place]

    def apart(self, kind: str, place: int) -> bytes:
        """The name of one of the directories in `SET_APART`."""
        return self.prefixes[place] + os.fsencode(f"{kind}-{tag(self.name)}")

    def aside(self, place: int) -> bytes:
        """The name of a node's directory in rescued-*."""
        return b"%b/%b" % (self.apart("rescued", place), os.fsencode(self.terms.nodes[place]))

    def rescue_directory(self, node: str) -> str:
        return os.path.join(self.root, os.fsdecode(self.aside(self.terms.nodes.index(node))))

    def check(self) -> None:
        """Raises if this attempt may no longer save.

        Call this after making something, as a later attempt shuts us out before it looks at that."""
        entries = entries_of(self.hidden)
        self.check_not_taken_over(entries)
        if os.path.basename(self.directory) not in entries:
            raise ScratchError(f"{self.root} was moved or emptied during the save")

    def check_not_taken_over(self, entries: list[str]) -> None:
        """`entries` are those of the hidden directory."""
        if is_shut_out(self.name, entries):
            raise Overtaken(f"a later job or attempt has taken over {self.root}")
        if f"ended-{self.name}" in entries and os.path.basename(self.directory) not in entries:
            raise ScratchError(f"a node has begun to rescue this job to {self.root}, as after a reboot")

    def make_directory(self) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self.hidden)
                if os.path.islink(self.hidden):
                    raise ScratchError(f"{self.hidden} is a symlink", "remove it")
                os.mkdir(self.directory, 0o700)
                break
            except FileNotFoundError:  # Another job has just removed the hidden directory, as it was empty.
                if not tries_left:
                    raise
        with open(f"{self.directory}/claim", "x") as file:
            json.dump({"format": FORMAT, **identity()}, file)


def root_of(terms: Terms) -> str:
    """The directory that holds every node's DEST."""
    is_beside = terms.is_archive and paths.NODE not in terms.dest
    return os.path.dirname(terms.dest) if is_beside else paths.common_part(terms.dest)


def hidden_directory(dest: str, is_archive: bool = False) -> str:
    """DESTs that share a directory, such as a-%N, b-%N and c.tar, each have their own."""
    root = root_of(Terms(dest=dest, is_archive=is_archive))
    hidden = f"{root.rstrip('/')}/{layout.SAVES}"
    if root == dest:
        return hidden
    pattern = os.path.relpath(paths.on_node(dest, "%N"), root)
    return f"{hidden}.{xxhash.xxh3_64_hexdigest(os.fsencode(pattern))}"


def holds_results(directory: str) -> bool:
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        os.scandir(os.fsencode(directory)) as items,
    ):
        return any(
            not (item.name.startswith(b".scratch-") or SET_APART.fullmatch(item.name)) for item in items
        )
    return False


def job_of(name: str) -> str:
    return name.partition(".")[0]


def restarts_of(name: str) -> int:
    return int(name.split(".")[1])


def array_of(name: str) -> int:
    """The id of the job's array, or 0 if the job is not a task of one."""
    return int(name.split(".")[2])


def are_siblings(name: str, other: str) -> bool:
    """Tasks of one array may share a DEST, in which each has files of its own."""
    array = array_of(name)
    return job_of(name) != job_of(other) and array != 0 and array == array_of(other)


def tag(name: str) -> str:
    """The JOB.ATTEMPT with which an attempt's name begins."""
    return ".".join(name.split(".")[:2])


def names_in(directory: AnyStr) -> list[AnyStr]:
    """A directory that is not there has none."""
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def entries_of(directory: str) -> list[str]:
    """Leaves out our temporary files, and so is not for a directory that holds the user's names."""
    return [entry for entry in names_in(directory) if not entry.endswith(".tmp")]


def owned(hidden: str, *kinds: str) -> dict[str, str]:
    """For each attempt that has an entry of one of these kinds, that entry's path."""
    matches = filter(None, map(_OWNED.fullmatch, sorted(entries_of(hidden))))
    return {match["name"]: f"{hidden}/{match.string}" for match in matches if match["kind"] in kinds}


def is_shut_out(name: str, entries: list[str]) -> bool:
    marks = (entry.removeprefix(f"shut-{job_of(name)}.") for entry in entries)
    return any(mark.isdecimal() and int(mark) > restarts_of(name) for mark in marks)


def shut_out(hidden: str, name: str) -> None:
    """This attempt of a job and those before it may no longer save, even if a frozen node of theirs wakes."""
    job, below = job_of(name), restarts_of(name) + 1
    if job == LOCAL:
        return
    os.close(os.open(f"{hidden}/shut-{job}.{below}", os.O_WRONLY | os.O_CREAT, 0o666))
    directory = descriptors.open_directory(hidden)
    with descriptors.if_supported():
        os.fsync(directory.fd)
    for entry in entries_of(hidden):
        if (lower := entry.removeprefix(f"shut-{job}.")).isdecimal() and int(lower) < below:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{hidden}/{entry}")


def identity(pid: int | None = None) -> dict[str, str]:
    """Tells a process from any other, on any host. `started` is empty for one that has ended."""
    pid = pid or os.getpid()
    times = times_of(f"/proc/{pid}")
    return {
        "machine": os.uname().nodename,
        "host": f"{boot_id()} {os.stat('/proc/self/ns/pid').st_ino}",
        "pid": str(pid),
        "started": str(times.started) if times else "",
        "cluster": os.environ.get("SLURM_CLUSTER_NAME", ""),
    }


def remove_tree(path: str) -> None:
    """Removes a tree that others may be removing too, or still adding to."""
    for tries_left in reversed(range(_TRIES)):
        try:
            descriptors.remove(descriptors.open_directory(os.path.dirname(path)), os.path.basename(path))
            return
        except OSError as error:
            if not os.path.lexists(path):
                return
            if not tries_left or error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.ESTALE):
                raise


def discard(directory: str) -> None:
    """Removes an attempt's directory: under another name first, so that nothing more is committed in it."""
    hidden, entry = os.path.split(directory)
    with contextlib.suppress(OSError):
        os.rename(directory, gone := f"{hidden}/gone-{entry.partition('-')[2]}{os.urandom(2).hex()}")
        remove_tree(gone)
    with contextlib.suppress(OSError):
        os.rmdir(hidden)


def mount_point(path: str) -> str:
    real = os.path.realpath(path)
    points = (mount.point for mount in mounts.read_all() if paths.is_within(real, mount.point))
    return max(points, key=len, default="/")


def make_root(root: str, mount: str) -> None:
    """What is made in a mount point while nothing is mounted there lands on the node's own disk."""
    with contextlib.suppress(OSError):
        os.listdir(mount)  # An automounter acts on this.
    if mount_point(root) != mount:
        raise ScratchError(f"cannot write in {root}: {mount} is no longer mounted as it was")
    os.makedirs(root, exist_ok=True)


def cannot_write(directory: str, error: OSError) -> ScratchError:
    reason = "it is not a directory" if isinstance(error, FileExistsError) else explain(error)
    return ScratchError(f"cannot write in {directory}: {reason}")
