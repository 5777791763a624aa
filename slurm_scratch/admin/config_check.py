"""Judges a config file on its own, with no node and no root."""

import os

from slurm_scratch import config
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import parse

_PROGRAMS = (("jobs", "task_prolog"), ("health", "program"))


def faults(path: str) -> list[Fault]:
    """Every mistake in the file, in its order, then each program that it names and this host lacks."""
    settings, mistakes = parse.review(config.read(path))
    found = [
        Fault("config", f"{path}:{mistake.line}: {mistake.message}", mistake.hint or "correct it", False)
        for mistake in mistakes
    ]
    for section, key in _PROGRAMS:
        if (program := settings.get(section, {}).get(key)) and (why := _why_unusable(program)):
            message = f"{path}: {section}.{key}: {program} {why} on this host"
            found.append(Fault("config", message, "correct the path, or see that the nodes have it", False))
    return found


def _why_unusable(program: str) -> str:
    """By its mode, since root may be the one who runs it."""
    try:
        mode = os.stat(program).st_mode
    except PermissionError:
        return ""
    except OSError:
        return "does not exist"
    return "" if os.path.isfile(program) and mode & 0o111 else "is not executable"
