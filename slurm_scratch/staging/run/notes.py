"""The note in a job's directory that says which results `scratch run` has yet to save.

Its directory's existence is what keeps the job's files on the node. Format 1 has no `save`, and may have
several outputs. Format 2 has a `save` of release 0.2's, which save/legacy.py reads.
"""

import contextlib
import json
import os
import stat
from typing import NamedTuple

import msgspec

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.save import legacy
from slurm_scratch.staging.save.formats import Pending
from slurm_scratch.staging.stage_in.target import work_directory
from slurm_scratch.text import as_lines

FORMAT = 3


class _Stored(msgspec.Struct):
    format: int
    outputs: list[tuple[str, str]]
    token: str
    log: str
    run: str = "0"
    job_dir: str = ""
    other_names: tuple[str, ...] = ()
    is_reused: bool = False


class Note(NamedTuple):
    # Each PATH, relative to the job's directory if it is in it, and its DEST.
    outputs: list[tuple[str, str]]
    # In format 1, this begins the names of the temporary files that the node may have left at DEST.
    token: str
    # The job's output file, or nothing.
    log: str
    # Names the run on all of its nodes.
    run: str
    # Where the job's directory was, and its other names.
    job_dir: str
    other_names: tuple[str, ...]
    save: Pending | None
    # A later run has worked in PATH, so what that holds must not be committed as this run's.
    is_reused: bool = False

    def check_place(self) -> None:
        """Raises if the results were outside the job's directory, by all names that it is known to have had,
        in a scratch that is not there. That may be yet another name, so they are not known to have gone."""
        if self.save and os.path.isabs(self.outputs[0][0]) and not os.path.isdir(self.save.spec.scratch):
            raise ScratchError(f"cannot find {self.save.spec.scratch}, where the results were")


def path_for(save: Pending, job_dir: str) -> str:
    return f"{job_dir}/{layout.NOTES}/{_token(save)}.json"


def _token(save: Pending) -> str:
    return save.terms.name.rpartition(".")[2]


def lock_for(path: str) -> descriptors.Handle:
    """The note's run holds this for as long as it may save."""
    notes, name = os.path.split(path)
    return work_directory(os.path.dirname(notes), f"/note/{name}")


def write(
    save: Pending, job_dir: str, log: str, other_names: tuple[str, ...], is_reused: bool = False
) -> str:
    path, token = os.path.join(save.spec.scratch, save.spec.path), _token(save)
    # What COMMAND writes in .. is saved too.
    path = os.path.dirname(path) if save.terms.is_here else path.rstrip("/")
    top = next((name for name in (job_dir, *other_names) if paths.is_within(path, name)), None)
    outputs = [(os.path.relpath(path, top) if top else path, save.spec.dest)]
    stored = _Stored(FORMAT, outputs, token, log, save.terms.run or "0", job_dir, other_names, is_reused)
    text = json.dumps(msgspec.to_builtins(stored) | {"save": msgspec.to_builtins(save)})
    job, name = descriptors.open_directory(job_dir), f"{token}.json"
    while True:
        with contextlib.suppress(FileNotFoundError):  # Another run, as it ended, removed the directory.
            directory = descriptors.below(job, layout.NOTES, 0o700)
            descriptors.write_text(directory, name, text, durable=True)
            break
        os.stat(job_dir)
    os.fsync(directory.fd)
    os.fsync(job.fd)
    return path_for(save, job_dir)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(path))


def names(job_dir: str) -> list[str]:
    return sorted(
        name for name in os.listdir(f"{job_dir}/{layout.NOTES}") if not name.startswith(".scratch-tmp.")
    )


def read(job_dir: str, name: str) -> Note:
    try:
        directory = descriptors.open_directory(f"{job_dir}/{layout.NOTES}")
        fields = json.loads(descriptors.read_text(directory, name))
        if fields["format"] > FORMAT:
            raise ScratchError("a later version of slurm-scratch wrote the note of this job's results")
        stored, save = msgspec.convert(fields, _Stored), fields.get("save")
        if save is not None:
            save = msgspec.convert(save, Pending) if stored.format == FORMAT else legacy.pending(save)
        is_sound = all(os.path.isabs(dest) and "\0" not in path for path, dest in stored.outputs)
        if is_sound and stored.token.isalnum() and stored.run.isalnum():
            return Note(
                stored.outputs,
                stored.token,
                stored.log,
                stored.run,
                stored.job_dir,
                stored.other_names,
                save,
                stored.is_reused,
            )
    except (OSError, ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError):
        pass
    raise ScratchError(f"{layout.NOTES}/{name} is not a note of results")


def tell(log: str, message: str, hint: str | None = None) -> None:
    """Add a line to the job's output, if that is still a file."""
    with contextlib.suppress(OSError, ValueError):
        append(log, as_lines(message, hint).encode(), 0)


def append(path: str, line: bytes, flags: int) -> bool:
    """NFS may report a failure only at close."""
    flags |= os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o600), "ab") as file:
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode) and file.write(line) > 0
