"""Finds the scratch directory of whoever is asking: in a job, in an ssh shell, or with no Slurm."""

import os
import shutil
import stat
from pathlib import Path

from slurm_scratch import config as configuration
from slurm_scratch import jobdir, layout
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.sharing import refuse_shared
from slurm_scratch.slurm.job import job_id, user_name


def job_dir(config: Config | None = None) -> Path:
    """The `path` to stage into or save from. Raises where that would mix several nodes' or users' files."""
    config = config or configuration.load()
    found = path(config)
    refuse_shared(str(found), config.root)
    has_own_directory = bool(jobdir.published(job_id() or "").path)
    # A script may name a directory of its own, but a profile that it reads may name one that is everyone's.
    if has_own_directory and found.exists() and os.getuid() not in (0, found.stat().st_uid):
        hint = "a profile may have set it; after that, add `export LOCAL_SCRATCH=$SLURM_TMPDIR`"
        raise ScratchError(
            f"LOCAL_SCRATCH is {found}, which is not yours, so others could read your files", hint
        )
    return found


def own_dir(config: Config) -> str:
    """This job's directory by its own name, whatever LOCAL_SCRATCH or `root` is now; "" outside a job."""
    job = job_id()
    return (jobdir.published(job).path or layout.job_dir(config.root, user_name(), job)) if job else ""


def real_dir(job: str) -> str:
    """Where a running job's directory is on this node, by either name; or "". For its user, or root."""
    own, identity = jobdir.published(job)
    return jobdir.find(own, identity) if own else ""


def may_rename(scratch: Path | str) -> bool:
    """Whether `scratch` is this job's directory, is not yet renamed, and root could find it if it were."""
    own, identity = jobdir.published(job_id() or "")
    if str(scratch) != own:
        return False
    parent = os.open(os.path.dirname(own), os.O_RDONLY | os.O_DIRECTORY)
    try:
        return jobdir.identify(os.path.basename(own), parent) == identity
    finally:
        os.close(parent)


def path(config: Config | None = None) -> Path:
    """This job's scratch directory: what LOCAL_SCRATCH names on each of its nodes."""
    config = config or configuration.load()
    job, given = job_id(), os.environ.get("LOCAL_SCRATCH")
    user_dir = os.path.dirname(own_dir(config)) or layout.user_dir(config.root, user_name())
    if given and not (job and _is_another_jobs(given, user_dir, job)):
        return Path(os.path.abspath(given))
    job = job or _only_job_here(user_dir)
    if job:
        return Path(user_dir) if config.jobs.local_scratch == "user" else Path(user_dir, job)
    if shutil.which("srun"):
        raise ScratchError(
            "this is not inside a Slurm job", "run it under sbatch or salloc, or set LOCAL_SCRATCH yourself"
        )
    return _stand_in()


def _is_another_jobs(given: str, user_dir: str, job: str) -> bool:
    """A shell that was started from inside another job inherits that job's LOCAL_SCRATCH."""
    parent, name = os.path.split(given)
    if parent != user_dir:
        return False
    # On the login host of a salloc, nothing is published, and the directory is not there to look at.
    return name.isdigit() or (name.startswith(jobdir.RENAMED) and real_dir(job) not in (given, ""))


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
    own = Path(os.environ.get("TMPDIR") or "/tmp", f"slurm-scratch-{os.getuid()}").absolute()
    own.mkdir(0o700, exist_ok=True)
    found = own.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise ScratchError(f"{own} is not a private directory of yours", "set LOCAL_SCRATCH to one that is")
    return own
