"""One command's right to save to one DEST, and the hidden directory there in which saves are prepared.

    .scratch-saves/
      run-NAME/            an attempt that is going on; ended-NAME once it has been taken away
        claim              who it is
        GENERATION/        one save: tree/, tail-*, part-NODE, record, and `commit` until it is applied
      record-NAME          the names that PATH held, and those that COMMAND removed
      rescue-NAME@NODE     what a node held when it was rescued
      replaced-NAME/       the last good copies
      shut-JOB.N           the job's attempts before N may no longer save

NAME is JOB.ATTEMPT.ARRAY.RANDOM.
"""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from typing import Literal

from slurm_scratch import mounts
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import paths
from slurm_scratch.staging.files.open_files import times_of
from slurm_scratch.staging.stage_out import rows

# How COMMAND stands at a save. A plain stage-out counts as having succeeded.
Ending = Literal["running", "succeeded", "failed"]


class Overtaken(ScratchError):
    """A later attempt has claimed DEST."""


@dataclass(frozen=True)
class Policy:
    # `run` keeps last good copies, and what others write meanwhile.
    is_run: bool = False
    # All nodes or none: --every or --resume.
    is_whole: bool = False
    resumes: bool = False
    mirror: bool = False
    # --here: DEST holds much that is not a result.
    is_here: bool = False

    @property
    def keeps_record(self) -> bool:
        return self.is_whole or self.mirror


@dataclass(frozen=True)
class Traits:
    """What DEST's filesystem can do."""

    keeps_times: bool = True
    folds_case: bool = False
    can_extend: bool = False


@dataclass(frozen=True)
class Attempt:
    name: str
    dest: str
    hidden: str
    nodes: list[str]
    umask: int
    policy: Policy = Policy()
    traits: Traits = Traits()
    # By DEST's own clock. What has changed there since is someone else's, unless we know it for ours.
    began: int = 0
    # Earlier runs, whose rescues no longer count once we have saved.
    supersedes: list[str] = field(default_factory=list)
    # Earlier runs whose last good copies go when ours make them needless.
    earlier: list[str] = field(default_factory=list)

    @property
    def job(self) -> str:
        """Empty outside a job."""
        return job_of(self.name).removeprefix("local")

    @property
    def root(self) -> str:
        return paths.common_part(self.dest)

    @property
    def directory(self) -> str:
        return f"{self.hidden}/run-{self.name}"

    @property
    def record(self) -> str:
        return f"{self.hidden}/record-{self.name}"

    def found_in(self, hidden: str) -> "Attempt":
        """As seen by someone to whom DEST has another path."""
        dest = os.path.dirname(hidden).rstrip("/") + self.dest[len(self.root.rstrip("/")) :]
        return dataclasses.replace(self, hidden=hidden, dest=dest or "/")

    def rescue_directory(self, node: str) -> str:
        return f"{paths.on_node(self.dest, node)}/rescued-{tag(self.name)}/{node}"

    def is_shut_out(self, entries: list[str]) -> bool:
        job, _, number = tag(self.name).partition(".")
        marks = (entry.removeprefix(f"shut-{job}.") for entry in entries)
        return any(mark.isdecimal() and int(mark) > int(number) for mark in marks)

    def check(self) -> None:
        """Call this after making something, as whoever shuts us out does so before looking at it."""
        entries = entries_of(self.hidden)
        if self.is_shut_out(entries):
            raise Overtaken(f"a later job or attempt has taken over {self.root}")
        if os.path.basename(self.directory) not in entries:
            raise ScratchError(f"{self.root} was moved or emptied during the save")

    def make_directory(self) -> None:
        for is_last in (False, False, False, True):
            try:
                make_hidden(self.hidden)
                os.mkdir(self.directory, 0o700)
                break
            except FileNotFoundError:  # Another job has just removed the hidden directory, as it was empty.
                if is_last:
                    raise
        with open(f"{self.directory}/claim", "x") as file:
            json.dump({"format": rows.FORMAT, **identity()}, file)

    def reopen(self, mount: str) -> bool:
        """Raises unless we may save. True if our directory had gone, and has been made again."""
        try:
            if is_gone := os.path.basename(self.directory) not in (entries := entries_of(self.hidden)):
                if self.is_shut_out(entries):
                    self.check()
                make_root(self.root, mount)
                self.make_directory()
            self.check()
        except OSError as error:
            raise cannot_write(self.root, error) from None
        return is_gone


def job_of(name: str) -> str:
    return name.partition(".")[0]


def tag(name: str) -> str:
    """JOB.ATTEMPT"""
    return ".".join(name.split(".")[:2])


def entries_of(hidden: str) -> list[str]:
    try:
        return [entry for entry in os.listdir(hidden) if not entry.endswith(".tmp")]
    except (FileNotFoundError, NotADirectoryError):
        return []


def identity(pid: int | None = None) -> dict[str, str]:
    """Tells a process from any other, on any host. `started` is empty for one that has ended."""
    pid = pid or os.getpid()
    times = times_of(f"/proc/{pid}")
    return {
        "host": f"{boot_id()} {os.stat('/proc/self/ns/pid').st_ino}",
        "pid": str(pid),
        "started": str(times.started) if times else "",
        "cluster": os.environ.get("SLURM_CLUSTER_NAME", ""),
    }


def make_hidden(hidden: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(hidden)
    if os.path.islink(hidden):
        raise ScratchError(f"{hidden} is a symlink", "remove it")


def mount_point(path: str) -> str:
    real = os.path.realpath(path)
    return max(
        (mount.point for mount in mounts.read_all() if paths.is_within(real, mount.point)),
        key=len,
        default="/",
    )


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
