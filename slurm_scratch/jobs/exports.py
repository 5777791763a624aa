"""The ready-made lines that the task prolog and the profile.d snippet read, so that they need no Python."""

from __future__ import annotations

import os

from slurm_scratch import layout
from slurm_scratch.jobs import places
from slurm_scratch.lean import TYPE_CHECKING
from slurm_scratch.text import printable

if TYPE_CHECKING:
    from slurm_scratch.config import Config
    from slurm_scratch.jobs.records import Record

TASK_PROLOG = "/etc/slurm-scratch/hooks/task-prolog"
APPTAINER_ENV = "/etc/slurm-scratch/apptainer.env"
# The last line, which tells the task prolog whether the others are an earlier attempt's.
_ATTEMPT = "\n# attempt "


def publish(config: Config, record: Record, warning: str = "") -> None:
    text = "\n".join(lines_for(config, record, warning)) + f"{_ATTEMPT}{record.attempt}\n"
    # Tasks of a heterogeneous job see the leader's id, but an adopted ssh session sees the component's.
    for job in {record.job, *record.components}:
        places.write(f"{places.RUN}/jobs/{job}", text)


def lines_for(config: Config, record: Record, warning: str = "") -> list[str]:
    """`warning` appears at the top of the batch script's output."""
    directory = record.directory(config.root)
    named = directory if config.jobs.local_scratch == "job" else os.path.dirname(directory)
    lines = [f"export SLURM_TMPDIR={directory}", f"export LOCAL_SCRATCH={named}"]
    if config.jobs.tmpdir:
        lines.append(f"export TMPDIR={directory}/{layout.TMP}")
        # A container fails to start if the file is missing, as after an upgrade with no `scratch install`.
        if os.path.exists(APPTAINER_ENV) and not _is_bound_by_site(config.root):
            lines += [
                f"export {runtime}_ENV_FILE={APPTAINER_ENV}" for runtime in ("APPTAINER", "SINGULARITY")
            ]
    if warning:
        lines.append(f"print scratch: {record.node}: {printable(warning)}")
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
    return os.path.exists(f"{places.RUN}/jobs/{job}")


def lines_of(job: str, attempt: int) -> list[str]:
    """What is published, unless that was for an earlier attempt."""
    text, _, published_for = (places.read(f"{places.RUN}/jobs/{job}") or "").partition(_ATTEMPT)
    return [] if published_for and int(published_for) < attempt else text.splitlines()


def withdraw(*jobs: str) -> None:
    for job in jobs:
        places.remove(f"{places.RUN}/jobs/{job}")


def site_task_prolog(config: Config) -> str:
    """The program that our task prolog chains, which is never itself."""
    chained = config.jobs.task_prolog
    return chained if chained and os.path.realpath(chained) != os.path.realpath(TASK_PROLOG) else ""


def publish_site_task_prolog(config: Config) -> None:
    line = site_task_prolog(config) + "\n"
    if places.read(f"{places.RUN}/task-prolog") != line:
        places.write(f"{places.RUN}/task-prolog", line)
