"""Judges a config file on its own, with no node and no root."""

import os
import re
from collections.abc import Iterator

from slurm_scratch import config
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import Config, parse

_KERNEL_NAME = re.compile(r"/dev/(?!disk/).*|nvme[0-9]+n[0-9]+(p[0-9]+)?|[sv]d[a-z][0-9]*")


def faults(path: str) -> list[Fault]:
    """Every mistake in the file, in its order, then each setting that loads but cannot work."""
    settings, mistakes = parse.review(config.read(path))
    found = [(f":{mistake.line}: {mistake.message}", mistake.hint or "correct it") for mistake in mistakes]
    found += [(f": {message}", fix) for message, fix in _unworkable(config.from_settings(settings))]
    return [Fault("config", path + message, fix, False) for message, fix in found]


def _unworkable(site: Config) -> Iterator[tuple[str, str]]:
    # The job's user runs the first, and root the second.
    programs = (
        ("jobs.task_prolog", site.jobs.task_prolog, 0o011),
        ("health.program", site.health.program, 0o111),
    )
    for key, program, bits in programs:
        if program and (why := _why_unusable(program, bits)):
            yield f"{key}: {program} {why} on this host", "correct the path, or see that the nodes have it"
    for key in "include", "exclude", "partitions":
        for name in filter(_KERNEL_NAME.fullmatch, getattr(site.disks, key)):
            why = "matches no disk, since such names change between boots"
            yield f"disks.{key}: {name} {why}", "use an id from `scratch devices`"
    root, fallback = site.root, site.disks.fallback
    if fallback not in ("", root) and os.path.commonpath([root, fallback]) in (root, fallback):
        yield f"disks.fallback: {fallback} and {root} lie one inside the other", "choose another fallback"
    if site.staging.via == "relay" and not site.staging.relay:
        yield "staging.via: relay is never used, since staging.relay is false", "change one of them"
    if (textfile := site.health.textfile) and not textfile.endswith(".prom"):
        yield f"health.textfile: {textfile} is not read by node_exporter", "end its name in .prom"


def _why_unusable(program: str, bits: int) -> str:
    """By its mode, since whoever checks it is not the one who runs it."""
    try:
        mode = os.stat(program).st_mode
    except PermissionError:
        return ""
    except OSError:
        return "does not exist"
    if not os.path.isfile(program) or not mode & 0o111:
        return "is not executable"
    return "" if mode & bits else "is executable only by its owner"
