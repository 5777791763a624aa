"""The paths that users type: places inside scratch, and DEST with its patterns."""

import os
import re
from collections.abc import Mapping
from typing import AnyStr

from slurm_scratch.errors import UsageError
from slurm_scratch.slurm.job import user_name

_PATTERN = re.compile(r"%(\d{0,2})(.?)", re.DOTALL)
# What sbatch gives for %a outside an array.
_NO_TASK = "4294967294"
# sbatch pads a number to no more digits than this.
_WIDEST = 10
# Stands for %N until a node puts its own name there. No path can hold it.
NODE = "\0"
# Linux follows no more symlinks than this in one path.
MOST_LINKS = 40
# A DEST with one of these endings is an archive.
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.zst")


def typed(given: str) -> str:
    if not given or "\0" in given:
        raise UsageError(f"'{given}' is not a path", "check that the variable that holds it is set")
    return given


def inside(scratch: str, given: str) -> str:
    """Returns `given` relative to `scratch`, which is empty for that directory itself."""
    path = os.path.normpath(os.path.join(scratch, os.path.expanduser(typed(given))))
    for base in (scratch, os.path.realpath(scratch)):
        if is_within(path, base):
            return os.path.relpath(path, base) if path != base else ""
    raise UsageError(f"{given} is not inside {scratch}", "give a path relative to $LOCAL_SCRATCH")


def is_within(path: AnyStr, directory: AnyStr) -> bool:
    nothing = path[:0]
    return os.path.join(path, nothing).startswith(os.path.join(directory, nothing))


def destination(given: str, env: Mapping[str, str] = os.environ) -> str:
    """Returns an absolute DEST with its patterns filled in, but for `NODE`."""
    job = env.get("SLURM_JOB_ID") or "local"
    values = {
        "j": job,
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": env.get("SLURM_ARRAY_TASK_ID", _NO_TASK),
        "x": env.get("SLURM_JOB_NAME", "local"),
        "u": user_name(),
    }

    def filled(match: re.Match[str]) -> str:
        width, letter = match.groups()
        if letter in values:
            value = values[letter]
            if letter in "jAa" and value.isdigit():
                value = value.zfill(min(_WIDEST, int(width or 0)))
            return _component(value)
        if letter in ("%", "N"):
            return NODE if letter == "N" else "%"
        hint = "DEST takes %j %A %a %x %u and %N; write %% for a percent sign"
        raise UsageError(f"'{match[0]}' in {given} is not a pattern", hint)

    # Only what was typed is a pattern: not a home or working directory, nor a job's name.
    head, slash, rest = typed(given).partition("/")
    if head.startswith("~") and "%" not in head:
        home = os.path.abspath(os.path.expanduser(head)).replace("%", "%%")
        # Patterns are filled in last, since normpath cuts a path at `NODE` in Python 3.11.0 to 3.11.4.
        return _PATTERN.sub(filled, os.path.normpath(home + slash + rest))
    path = _PATTERN.sub(filled, given)
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd(), path)
    return path.rstrip("/").removesuffix("/.") or "/"


def _component(text: str) -> str:
    """A job's name stays one name in a path, whatever it holds."""
    name = "".join(char if char != "/" and char.isprintable() else "_" for char in text)
    return os.fsdecode(os.fsencode(name if name.strip(".") else "_" + name)[:200])


def has_job_id(given: str) -> bool:
    return any(letter in ("j", "A") for _, letter in _PATTERN.findall(given))


def on_node(dest: str, node: str) -> str:
    return dest.replace(NODE, node)


def common_part(dest: str) -> str:
    """Returns the directory that contains every node's DEST."""
    return os.path.dirname(dest.partition(NODE)[0]) if NODE in dest else dest
