"""Finds the scratch directory of whoever is asking: in a job, in an ssh shell, or with no Slurm."""

import os
import shutil
import stat
from pathlib import Path

from slurm_scratch import config as configuration
from slurm_scratch import layout
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm.job import job_id, user_name


def job_dir(config: Config | None = None) -> Path:
    """This job's scratch directory: what LOCAL_SCRATCH names on each of its nodes."""
    config = config or configuration.load()
    job, given = job_id(), os.environ.get("LOCAL_SCRATCH")
    user_dir = layout.user_dir(config.root, user_name())
    # A shell that was started from inside another job inherits that job's LOCAL_SCRATCH.
    inherited = job and given and os.path.dirname(given) == user_dir and os.path.basename(given).isdigit()
    if given and not inherited:
        return Path(os.path.abspath(given))
    job = job or _only_job_here(user_dir)
    if job:
        return Path(user_dir) if config.jobs.local_scratch == "user" else Path(user_dir, job)
    if shutil.which("srun"):
        raise ScratchError(
            "this is not inside a Slurm job", "run it under sbatch or salloc, or set LOCAL_SCRATCH yourself"
        )
    return _stand_in()


def _only_job_here(user_dir: str) -> str | None:
    try:
        jobs = sorted(name for name in os.listdir(user_dir) if name.isascii() and name.isdigit())
    except OSError:
        return None
    if len(jobs) > 1:
        raise ScratchError(
            f"you have several jobs on this node: {', '.join(jobs)}", "set SLURM_JOB_ID to one"
        )
    return jobs[0] if jobs else None


def _stand_in() -> Path:
    """On a machine with no Slurm, one private directory serves all of a user's commands."""
    path = Path(os.environ.get("TMPDIR") or "/tmp", f"slurm-scratch-{os.getuid()}").absolute()
    path.mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise ScratchError(f"{path} is not a private directory of yours", "set LOCAL_SCRATCH to one that is")
    return path
