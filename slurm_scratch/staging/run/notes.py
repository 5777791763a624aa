"""The note in a job's directory that says which results `scratch run` has yet to save.

Its directory's existence is what keeps the job's files on the node. Format 1 has no `save`, and may have
several outputs. Format 2 has a `save` of release 0.2's, which save/legacy.py reads.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterator

import msgspec

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.locks import work_directory
from slurm_scratch.staging.save import legacy
from slurm_scratch.staging.save.formats import Pending
from slurm_scratch.text import as_lines

FORMAT = 3


class Note(msgspec.Struct, frozen=True):
    """These fields are stored, so none may be renamed."""

    format: int
    # Each PATH, relative to the job's directory if it is in it, and its DEST.
    outputs: list[tuple[str, str]]
    # Names the note. In format 1, it also begins the names of temporary files at DEST.
    token: str
    # The job's output file, or nothing.
    log: str
    # Names the run on all of its nodes.
    run: str = "0"
    # Where the job's directory was, and the other paths by which symlinks may name it.
    job_dir: str = ""
    other_names: tuple[str, ...] = ()
    # A later run has worked in PATH, so what that holds must not be committed as this run's.
    is_reused: bool = False
    save: Pending | None = None
    # If not 0, all that was written before this time is saved, and the attempt at DEST is over. The note
    # only stays for a process that COMMAND left in scratch.
    saved_until: float = 0

    @property
    def name(self) -> str:
        return f"{self.token}.json"

    @property
    def path(self) -> str:
        """A note that has a `save` has one output, and this is its PATH."""
        path, _ = self.outputs[0]
        return path

    def check_place(self) -> None:
        """Raises if the results were outside the job's directory, in a scratch that is not there now.

        That may be a name of the directory that the note does not know, so they may still exist."""
        if self.save and os.path.isabs(self.path) and not os.path.isdir(self.save.spec.scratch):
            raise ScratchError(f"cannot find {self.save.spec.scratch}, where the results were")

    def lock(self) -> descriptors.Handle:
        """Opens the lock that the note's run holds for as long as it may save."""
        return work_directory(self.job_dir, f"/note/{self.name}")

    def write(self) -> None:
        job, text = descriptors.open_directory(self.job_dir), json.dumps(msgspec.to_builtins(self))
        while True:
            with contextlib.suppress(FileNotFoundError):  # Another run, as it ended, removed the directory.
                directory = descriptors.below(job, layout.NOTES, 0o700)
                descriptors.write_text(directory, self.name, text, durable=True)
                break
            os.stat(self.job_dir)  # Raises if the job's directory itself has gone.
        os.fsync(directory.fd)
        os.fsync(job.fd)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.job_dir}/{layout.NOTES}/{self.name}")
        with contextlib.suppress(OSError):
            os.rmdir(f"{self.job_dir}/{layout.NOTES}")


def new(save: Pending, job_dir: str, log: str, other_names: tuple[str, ...]) -> Note:
    path, token = os.path.join(save.spec.scratch, save.spec.path), save.terms.name.rpartition(".")[2]
    # What COMMAND writes in .. is saved too.
    path = os.path.dirname(path) if save.terms.is_here else path.rstrip("/")
    top = next((name for name in (job_dir, *other_names) if paths.is_within(path, name)), None)
    outputs = [(os.path.relpath(path, top) if top else path, save.spec.dest)]
    return Note(FORMAT, outputs, token, log, save.terms.run or "0", job_dir, other_names, save=save)


def names(job_dir: str) -> list[str]:
    found = os.listdir(f"{job_dir}/{layout.NOTES}")
    return sorted(name for name in found if not name.startswith(descriptors.TEMPORARY))


def readable(job_dir: str) -> Iterator[Note]:
    """Leaves out the notes that are damaged, or that go meanwhile as their runs end."""
    with contextlib.suppress(FileNotFoundError):
        for name in names(job_dir):
            with contextlib.suppress(ScratchError):
                yield read(job_dir, name)


def read(job_dir: str, name: str) -> Note:
    try:
        directory = descriptors.open_directory(f"{job_dir}/{layout.NOTES}")
        fields = json.loads(descriptors.read_text(directory, name))
        if fields["format"] > FORMAT:
            raise ScratchError("a later version of slurm-scratch wrote the note of this job's results")
        if fields["format"] < FORMAT and fields.get("save") is not None:
            fields["save"] = msgspec.to_builtins(legacy.pending(fields["save"]))
        note = msgspec.convert(fields, Note)
        is_sound = all(os.path.isabs(dest) and "\0" not in path for path, dest in note.outputs)
        if is_sound and note.token.isalnum() and note.run.isalnum():
            return msgspec.structs.replace(note, format=FORMAT)
    except (OSError, ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError):
        pass
    raise ScratchError(f"{layout.NOTES}/{name} is not a note of results")


def tell(log: str, message: str, hint: str | None = None, flags: int = 0) -> bool:
    """Adds a line to the job's output. Returns False if `log` is no longer a file that can be written."""
    flags |= os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW
    with contextlib.suppress(OSError, ValueError), open(os.open(log, flags, 0o600), "ab") as file:
        is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        return is_file and file.write(as_lines(message, hint).encode()) > 0
    return False
