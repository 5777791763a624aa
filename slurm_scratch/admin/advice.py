"""What is left for the admin to do after `scratch install`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from slurm_scratch import config, readiness
from slurm_scratch.admin import slurm_config
from slurm_scratch.admin.install import HOOKS, INCLUDE, calls_our_hook
from slurm_scratch.errors import UsageError

HOOK_NAMES = {"Prolog": "prolog", "Epilog": "epilog", "TaskProlog": "task-prolog"}
_OWN_ENVIRONMENT = "install into a root-owned environment that all can read, such as /opt/slurm-scratch"

# A finding, and what to do about it.
Advice = tuple[str, str | None]


def after_install(root: str = "") -> Iterator[Advice]:
    try:
        site = config.load(root + config.DEFAULT_PATH)
    except UsageError as error:
        yield f"warning: {error}", error.hint
    else:
        # An image's chroot may have no /proc.
        if not root and os.path.isdir("/proc/self") and (refusal := readiness.refusal(site)):
            yield f"warning: {refusal}, so the prolog would refuse jobs", "run `scratch provision`, or reboot"
    yield from on_interpreter([sys.executable, str(Path(__file__).parents[1])])
    if not root and not os.path.isdir("/run/systemd/system"):
        line = f"*/5 * * * * root {sys.executable} -I -m slurm_scratch.jobs.sweep"
        yield "systemd is not running, so no timer sweeps", f"if this node never runs it, give cron: {line}"
    yield from on_slurm_conf(root)


def on_interpreter(paths: list[str]) -> Iterator[Advice]:
    """Root runs this code for every job, and so does every user who stages data."""
    chain = {
        step
        for path in paths
        for start in (Path(path), Path(path).resolve())
        for step in (start, *start.parents)
    }
    found = {path: path.stat() for path in sorted(chain)}
    if closed := [path for path, status in found.items() if not status.st_mode & 0o001]:
        yield (
            f"warning: job users cannot run slurm-scratch, as {closed[0]} is closed to them",
            _OWN_ENVIRONMENT,
        )
    for path, status in found.items():
        shared = status.st_mode & 0o002 or (status.st_mode & 0o020 and status.st_gid)
        sticky = status.st_mode & 0o1000 and str(path) not in paths
        if status.st_uid or (shared and not sticky):
            yield (
                f"warning: a user can write to {path}, and so run code as root in the hooks",
                _OWN_ENVIRONMENT,
            )
            break


def on_slurm_conf(root: str, *, installing: bool = True) -> Iterator[Advice]:
    include = f"add 'Include {INCLUDE}' to slurm.conf on every host, then run `scontrol reconfigure`"
    if not (path := slurm_config.find(root)):
        yield "found no slurm.conf", include
        return
    lines = slurm_config.read(path, root)
    given = {key: slurm_config.settings(lines, key) for key in (*HOOK_NAMES, "PrologFlags")}
    if not any(given.values()):
        yield f"{path} does not run the hooks yet", include
        return
    for key, name in HOOK_NAMES.items():
        ours = [line for line, value in given[key] if calls_our_hook(root, value, name)]
        theirs = [(line, value) for line, value in given[key] if line not in ours]
        if not installing and ours and ours[-1] is given[key][-1][0]:
            continue  # Whatever Slurm makes of repeated lines, it runs the last.
        if theirs and ours:
            hint = _beside(key, theirs[-1][1])
            yield f"{key} is set at both {ours[-1].place} and {theirs[-1][0].place}", hint
        elif theirs:
            line, value = theirs[-1]
            why = f"so do not include {INCLUDE}" if installing else "and it does not run our hook"
            yield f"{line.place} already sets {key}, {why}", _beside(key, value)
        elif not ours:
            yield f"{path} has no {key}", f"add {key}={HOOKS}/{name}"
    flags = [flag for _, value in given["PrologFlags"][-1:] for flag in value.split(",") if flag]
    if missing := [flag for flag in ("Alloc", "DeferBatch") if flag.lower() not in map(str.lower, flags)]:
        yield f"PrologFlags lacks {' and '.join(missing)}", f"set PrologFlags={','.join(flags + missing)}"


def _beside(key: str, theirs: str) -> str:
    ours = f"{HOOKS}/{HOOK_NAMES[key]}"
    if key == "TaskProlog":
        return f"set only TaskProlog={ours}, and jobs.task_prolog: {theirs} in {config.DEFAULT_PATH}"
    if "*" in theirs:
        return f"link {ours} into {os.path.dirname(theirs)}, under a name that {theirs} matches"
    where = "start" if key == "Prolog" else "end"
    return f"add '{ours} || exit' at the {where} of {theirs}; from Slurm 24.05, a later {key} line works too"
