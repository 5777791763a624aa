"""What keeps a pyxis container from starting, or from seeing its job's directory."""

import os
import shutil
from collections.abc import Iterator

from slurm_scratch.admin.fault import Advice
from slurm_scratch.admin.install import install
from slurm_scratch.jobs import places
from slurm_scratch.slurm import slurm_config
from slurm_scratch.slurm.job import client_env, slurm_version

# Slurm's releases, as first and last of a range, that start the TaskProlog through slurmstepd, whose
# libraries a container lacks.
_BREAK_PYXIS = (((24, 11, 0), (24, 11, 6)), ((25, 5, 0), (25, 5, 1)))


def has_enroot() -> bool:
    """Enroot's directory is no sign that it is installed, since we make that ourselves."""
    configured = any(os.path.exists(f"{directory}/enroot.conf") for directory in install.ENROOT)
    return configured or bool(shutil.which("enroot", path=client_env()["PATH"]))


def on_task_prolog() -> Iterator[Advice]:
    """Advises `install --no-task-prolog`, if this node's Slurm needs it."""
    if not (path := slurm_config.find()):  # Slurm's commands would look for a controller in DNS.
        return
    named = slurm_config.settings(slurm_config.read(path), "TaskProlog")[-1:]
    is_ours = any(install.calls_our_hook("", value, "task-prolog") for _, value in named)
    if not is_ours and not install.has_task_prolog():
        return
    version = slurm_version("scontrol") or slurm_version("slurmd") or ()
    if any(first <= version <= last for first, last in _BREAK_PYXIS):
        step = "run `scratch install --no-task-prolog` on every host"
        if is_ours and named[0].line.file != install.INCLUDE:
            step = f"take TaskProlog out of {named[0].line.place}, and {step}"
        release = "{}.{:02}.{}".format(*version)
        yield f"on Slurm {release}, a TaskProlog fails every pyxis container", f"if you use pyxis, {step}"


def on_mounts() -> Iterator[Advice]:
    for file in install.files():
        if file.target.startswith(install.ENROOT) and places.read(file.target) != file.text:
            finding = f"{file.target} is missing or out of date, so containers lack scratch or fail to start"
            yield finding, "run `scratch install`"
