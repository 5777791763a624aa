"""The note in a job's directory that says which results `scratch run` has yet to save.

Its directory's existence is what keeps the job's files on the node. Its mtime is the start of the last
pass that succeeded: what has not changed since, and is at DEST, is known to be saved.
"""

import contextlib
import json
import os
from typing import NamedTuple

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.stage_out.listing import OutputSpec

FORMAT = 1


class Note(NamedTuple):
    # Each PATH, relative to the job's directory if it is in it, and its DEST.
    outputs: list[tuple[str, str]]
    # Begins the names of the temporary files that the node may have left at DEST.
    token: str
    # The job's output file, or nothing.
    log: str
    saved_until_ns: int
    # Names the run on all of its nodes.
    run: str
    # Where the job's directory was.
    job_dir: str


def mailbox(run: str) -> str:
    """The directory in DEST through which agents that have lost their caller compare their files' names."""
    return f".scratch-names.{run}"


def write(job_dir: str, token: str, specs: list[OutputSpec], log: str, run: str) -> str:
    outputs = []
    for spec in specs:
        path = os.path.join(spec["scratch"], spec["path"])
        outputs.append(
            [os.path.relpath(path, job_dir) if paths.is_within(path, job_dir) else path, spec["dest"]]
        )
    text = json.dumps(
        {"format": FORMAT, "outputs": outputs, "token": token, "log": log, "run": run, "job_dir": job_dir}
    )
    job, name = descriptors.open_directory(job_dir), f"{token}.json"
    while True:
        directory = descriptors.below(job, layout.NOTES, 0o700)
        with contextlib.suppress(FileNotFoundError):  # Another run, as it ended, removed the directory.
            descriptors.write_text(directory, name, text, durable=True)
            break
    os.utime(name, ns=(0, 0), dir_fd=directory.fd)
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
        if (
            all(os.path.isabs(dest) and "\0" not in path for path, dest in outputs)
            and token.isalnum()
            and run.isalnum()
        ):
            saved_until_ns = os.lstat(name, dir_fd=directory.fd).st_mtime_ns
            return Note(outputs, token, fields["log"] + "", saved_until_ns, run, was_at)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise ScratchError(f"{layout.NOTES}/{name} is not a note of results")
