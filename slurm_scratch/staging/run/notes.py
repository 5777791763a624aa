"""The note in a job's directory that says which results `scratch run` has yet to save.

Its directory's existence is what keeps the job's files on the node. Format 2 adds `save`, and has one
output in each note.
"""

import contextlib
import json
import os
import stat
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.stage_out.attempt import Attempt
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.text import as_lines

FORMAT = 2


@dataclass(frozen=True)
class PendingSave:
    spec: OutputSpec
    attempt: Attempt
    # Where DEST's filesystem was mounted, and the node's boot, when COMMAND started.
    mount: str
    boot: str


class Note(NamedTuple):
    # Each PATH, relative to the job's directory if it is in it, and its DEST.
    outputs: list[tuple[str, str]]
    # In format 1, this begins the names of the temporary files that the node may have left at DEST.
    token: str
    # The job's output file, or nothing.
    log: str
    # Names the run on all of its nodes.
    run: str
    # Where the job's directory was.
    job_dir: str
    save: PendingSave | None


def write(job_dir: str, log: str, run: str, save: PendingSave) -> str:
    path, token = save.spec.full_path, os.urandom(6).hex()
    outputs = [[os.path.relpath(path, job_dir) if paths.is_within(path, job_dir) else path, save.spec.dest]]
    fields = {
        "format": FORMAT,
        "outputs": outputs,
        "token": token,
        "log": log,
        "run": run,
        "job_dir": job_dir,
    }
    text = json.dumps(fields | {"save": codec.encode(save)})
    job, name = descriptors.open_directory(job_dir), f"{token}.json"
    while True:
        with contextlib.suppress(FileNotFoundError):  # Another run, as it ended, removed the directory.
            directory = descriptors.below(job, layout.NOTES, 0o700)
            descriptors.write_text(directory, name, text, durable=True)
            break
        os.stat(job_dir)
    os.fsync(directory.fd)
    os.fsync(job.fd)
    return f"{job_dir}/{layout.NOTES}/{name}"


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
        outputs = [(path + "", dest + "") for path, dest in fields["outputs"]]
        token, run, was_at = fields["token"], fields.get("run", "0"), fields.get("job_dir", "") + ""
        is_sound = all(os.path.isabs(dest) and "\0" not in path for path, dest in outputs)
        if is_sound and token.isalnum() and run.isalnum():
            return Note(
                outputs,
                token,
                fields["log"] + "",
                run,
                was_at,
                codec.decode(PendingSave | None, fields.get("save")),
            )
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, zlib.error):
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
