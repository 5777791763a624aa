"""What a user's COMMAND needs, so that the job steps which it starts work under `scratch run`."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence

from slurm_scratch.slurm.job import job_id
from slurm_scratch.text import say

# Programs that start their command on the job's nodes.
LAUNCHERS = ("srun", "mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun", "ibrun")
# srun passes on every variable whose name starts with SLURM. etc/hooks/task-prolog reads this one.
_FOR_TASK_PROLOG = "SLURM_SCRATCH_EXPORTS"


def environment(variables: Mapping[str, str], base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`base` with `variables` set, such that srun's tasks get them too, whatever --export says."""
    env = {**base, **variables}
    if not (job := job_id(base)):
        return env
    # sbatch leaves its --export here, as srun's default. srun reads the list only as far as a NONE.
    names = [name for name in variables if name.upper() not in ("ALL", "NONE")]
    for option in ("SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"):
        if base.get(option, "").upper() not in ("", "ALL"):
            env[option] = ",".join([*names, base[option]])
    # An --export on srun's own command line outranks those.
    lines = [f"export {name}={value}" for name, value in variables.items() if "\n" not in value]
    return env | {_FOR_TASK_PROLOG: f"{job}:" + "\n".join(lines)}


def warn_of_swait(command: Sequence[str]) -> None:
    """swait returns when the job has no step left, and ours lasts for as long as COMMAND."""
    if shutil.which("swait") and any(re.search(r"(?m)^[^#\n]*\bswait\b", _text(word)) for word in command):
        say(
            "swait would never return, because it also waits for the step that `scratch run` keeps",
            "start steps with `srun ... &` and end with `wait`, or use stage-in and stage-out",
        )


def _text(word: str) -> str:
    """The start of the script that `word` names, or else the word."""
    path = shutil.which(word) or word
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if b"\0" not in (start := file.read(1 << 16)):
                return os.fsdecode(start)
    return word
