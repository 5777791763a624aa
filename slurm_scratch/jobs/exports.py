"""The ready-made lines that the task prolog and the profile.d snippet read, so that they need no Python."""

import os

from slurm_scratch import jobdir, layout
from slurm_scratch.config import Config
from slurm_scratch.jobs import places
from slurm_scratch.jobs.records import Record
from slurm_scratch.lean import suppress
from slurm_scratch.text import printable

TASK_PROLOG = "/etc/slurm-scratch/hooks/task-prolog"
APPTAINER_ENV = "/etc/slurm-scratch/apptainer.env"
# The last line, which tells the task prolog whether the others are an earlier attempt's.
_ATTEMPT = "\n# attempt "


def publish(config: Config, record: Record, warning: str = "") -> None:
    # Without the link, the task prolog gives TMPDIR its long name.
    with suppress(OSError):
        _link(layout.short_dir(config.root, record.job), record.directory(config.root))
    lines = lines_for(config, record, warning)
    if record.inode:
        lines.append(f"{jobdir.IDENTITY}{record.inode} {record.generation}")
    text = "\n".join(lines) + f"{_ATTEMPT}{record.attempt}\n"
    # Tasks of a heterogeneous job see the leader's id, but an adopted ssh session sees the component's.
    for job in record.ids:
        places.write(f"{layout.EXPORTS}/{job}", text, reader=record)


def _link(link: str, target: str) -> None:
    places.make_directory(parent := os.path.dirname(link), 0o711)
    if _is_safe(link):
        os.symlink(target, new := f"{parent}/.{os.urandom(4).hex()}")
        os.rename(new, link)


def _is_safe(link: str) -> bool:
    """Where the root is open to all, another user may have made the link's directory."""
    with suppress(OSError):
        return os.lstat(os.path.dirname(link)).st_uid in (0, os.geteuid())
    return False


def lines_for(config: Config, record: Record, warning: str = "") -> list[str]:
    """`warning` appears at the top of the batch script's output."""
    lines = [f"export {name}={layout.NOWHERE}" for name in ("SLURM_TMPDIR", "LOCAL_SCRATCH")]
    # A path that is not below a directory of the user's own could be made by anyone.
    with suppress(OSError):
        if os.lstat(layout.user_dir(config.root, record.user)).st_uid == record.uid:
            lines = _variables(config, record)
    return [*lines, f"print scratch: {record.node}: {printable(warning)}"] if warning else lines


def _variables(config: Config, record: Record) -> list[str]:
    directory, short = record.directory(config.root), layout.short_dir(config.root, record.job)
    named = directory if config.jobs.local_scratch == "job" else os.path.dirname(directory)
    lines = [f"export SLURM_TMPDIR={directory}", f"export LOCAL_SCRATCH={named}"]
    if config.jobs.tmpdir:
        lines.append(f"export TMPDIR={short if _is_safe(short) else directory}/{layout.TMP}")
        # PyTorch would keep its compiled kernels below TMPDIR, and so compile them again in each job.
        kernels = f"{layout.cache_dir(config.root)}/{record.user}/kernels-inductor"
        lines.append(f"export TORCHINDUCTOR_CACHE_DIR={kernels}")
        # A container fails to start if the file is missing, as after an upgrade with no `scratch install`.
        if os.path.exists(APPTAINER_ENV) and not _is_bound_by_site(os.path.commonpath([directory, short])):
            lines += [
                f"export {runtime}_ENV_FILE={APPTAINER_ENV}" for runtime in ("APPTAINER", "SINGULARITY")
            ]
    return lines


def _is_bound_by_site(root: str) -> bool:
    """Whether every Apptainer container has the scratch disk anyway."""
    try:
        lines = (places.read("/etc/apptainer/apptainer.conf") or "").splitlines()
    except OSError:
        return False
    return any("".join(line.split()).rstrip("/") == f"bindpath={root}" for line in lines)


def is_published(job: str) -> bool:
    """Whether a prolog has run for the job since boot, even one that failed, and no epilog yet."""
    return os.path.exists(f"{layout.EXPORTS}/{job}")


def lines_of(job: str, attempt: int) -> list[str]:
    """The job's published lines, or none if they were for an earlier attempt."""
    text, _, published_for = (places.read(f"{layout.EXPORTS}/{job}") or "").partition(_ATTEMPT)
    return [] if published_for and int(published_for) < attempt else text.splitlines()


def withdraw(root: str, *jobs: str) -> None:
    for job in jobs:
        places.remove(f"{layout.EXPORTS}/{job}")
        with suppress(OSError):
            if _is_safe(link := layout.short_dir(root, job)):
                os.unlink(link)


def site_task_prolog(config: Config) -> str:
    """The program that our task prolog chains, which is never itself."""
    chained = config.jobs.task_prolog
    return chained if chained and os.path.realpath(chained) != os.path.realpath(TASK_PROLOG) else ""


def publish_site_task_prolog(config: Config) -> None:
    line = site_task_prolog(config) + "\n"
    if places.read(f"{places.RUN}/task-prolog") != line:
        places.write(f"{places.RUN}/task-prolog", line)
