"""What is left for the admin to do after `scratch install`."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from slurm_scratch import config, readiness
from slurm_scratch.admin.fault import Advice
from slurm_scratch.admin.install import containers, site_scripts
from slurm_scratch.admin.install.install import HOOKS, INCLUDE, calls_our_hook, has_task_prolog
from slurm_scratch.errors import UsageError
from slurm_scratch.slurm import slurm_config
from slurm_scratch.slurm.slurm_config import Setting

HOOK_NAMES = {"Prolog": "prolog", "Epilog": "epilog", "TaskProlog": "task-prolog"}
_FLAGS = ["Alloc", "DeferBatch"]
_MOST_LINKS = 40
_REINSTALL = "install into a root-owned environment that all can read, such as /opt/slurm-scratch"


def after_install(root: str = "") -> Iterator[Advice]:
    try:
        site = config.load(root + config.DEFAULT_PATH)
    except UsageError as error:
        yield f"warning: {error}", error.hint
    else:
        if site.jobs.task_prolog and not has_task_prolog(root):
            yield "warning: nothing runs jobs.task_prolog now", f"set TaskProlog={site.jobs.task_prolog}"
        # An image's chroot may have no /proc.
        if not root and os.path.isdir("/proc/self") and (refusal := readiness.refusal(site)):
            yield f"warning: {refusal}, so the prolog would refuse jobs", "run `scratch provision`, or reboot"
    yield from on_interpreter([sys.executable, str(Path(__file__).parents[2])])
    if root and not _is_in_image(root, sys.executable):
        yield (
            f"warning: {root} lacks {sys.executable}, which the hooks and units run",
            "install the package inside the image, or copy this environment and its Python there",
        )
    if not root and not os.path.isdir("/run/systemd/system"):
        line = f"*/5 * * * * root {sys.executable} -I -m slurm_scratch.jobs.sweep"
        yield "systemd is not running, so no timer sweeps", f"if this node never runs it, give cron: {line}"
    yield from on_slurm_conf(root)
    if not root:
        yield from containers.on_task_prolog()


def _is_in_image(root: str, program: str) -> bool:
    """An image's absolute links point into the image."""
    reached, pending, links = Path("/"), list(Path(program).parts), 0
    while pending and links < _MOST_LINKS:
        step = Path(os.path.normpath(reached / pending.pop(0)))
        if os.path.islink(inside := f"{root}{step}"):
            pending[:0] = Path(os.readlink(inside)).parts
            links += 1
        else:
            reached = step
    return os.path.isfile(f"{root}{reached}")


def on_interpreter(paths: list[str]) -> Iterator[Advice]:
    """Root runs this code for every job, and so does every user who stages data."""
    starts = [*map(Path, paths), *(Path(path).resolve() for path in paths)]
    chain = {step for start in starts for step in (start, *start.parents)}
    found = {path: path.stat() for path in sorted(chain)}
    if closed := [path for path, status in found.items() if not status.st_mode & stat.S_IXOTH]:
        yield f"warning: job users cannot run slurm-scratch, as {closed[0]} is closed to them", _REINSTALL
    for path, status in found.items():
        shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid)
        sticky = status.st_mode & stat.S_ISVTX and str(path) not in paths
        if status.st_uid or (shared and not sticky):
            yield f"warning: a user can write to {path}, and so run code as root in the hooks", _REINSTALL
            break


def on_slurm_conf(root: str, *, installing: bool = True) -> Iterator[Advice]:
    include = f"add 'Include {INCLUDE}' to slurm.conf on every host, then run `scontrol reconfigure`"
    if not (path := slurm_config.find(root)):
        yield "found no slurm.conf", include
        return
    lines = slurm_config.read(path, root)
    hooks = {key: slurm_config.settings(lines, key) for key in HOOK_NAMES}
    if not has_task_prolog(root):
        del hooks["TaskProlog"]
    flags = slurm_config.settings(lines, "PrologFlags")
    if any(hooks.values()):
        for key, given in hooks.items():
            if given:
                yield from _on_hook(root, key, given, installing=installing)
            else:
                yield f"{path} has no {key}", f"add {key}={HOOKS}/{HOOK_NAMES[key]}"
        yield from _on_flags(flags)
        return
    yield f"{path} does not run the hooks yet", include
    if flags:
        yield from _on_dropped(flags[-1], _FLAGS, "that Include would drop", "put")


def _on_hook(root: str, key: str, given: list[Setting], *, installing: bool) -> Iterator[Advice]:
    name = HOOK_NAMES[key]
    ours = [setting for setting in given if calls_our_hook(root, setting.value, name)]
    theirs = [setting for setting in given if setting not in ours]
    for _, value in ours:
        scripts = site_scripts.callers(root, value, name)
        early = list(site_scripts.early_exits(scripts, name, only_certain=not installing))
        yield from early
        jobs_can_tell = not (installing or root or key == "TaskProlog")
        if jobs_can_tell and not early and len(scripts) == len(ours) == 1:
            yield from site_scripts.missed_jobs(next(iter(scripts)), name)
    # Whatever Slurm makes of repeated lines, it runs the last.
    if not theirs or (not installing and given[-1] in ours):
        return
    line, value = theirs[-1]
    if ours:
        yield f"{key} is set at both {ours[-1].line.place} and {line.place}", _how_to_run_both(key, value)
    else:
        why = f"so do not include {INCLUDE}" if installing else "and it does not run our hook"
        yield f"{line.place} already sets {key}, {why}", _how_to_run_both(key, value)


def _on_flags(given: list[Setting]) -> Iterator[Advice]:
    """Of several PrologFlags lines, Slurm keeps only the last."""
    last = _flags(given[-1].value) if given else []
    if len(given) > 1 and given[-1].line.file == INCLUDE:
        yield from _on_dropped(given[-2], last, f"the Include of {INCLUDE} drops", "move")
    elif missing := _lacking(last, _FLAGS):
        yield f"PrologFlags lacks {' and '.join(missing)}", f"set PrologFlags={','.join(last + missing)}"


def _on_dropped(site: Setting, kept: list[str], what: str, verb: str) -> Iterator[Advice]:
    if lost := _lacking(kept, own := _flags(site.value)):
        fix = f"{verb} it above that line, and set PrologFlags={','.join(own + _lacking(own, _FLAGS))}"
        yield f"{what} {','.join(lost)} from the PrologFlags at {site.line.place}", fix


def _flags(value: str) -> list[str]:
    return [flag for flag in value.split(",") if flag]


def _lacking(have: list[str], wanted: list[str]) -> list[str]:
    return [flag for flag in wanted if flag.lower() not in map(str.lower, have)]


def _how_to_run_both(key: str, theirs: str) -> str:
    ours = f"{HOOKS}/{HOOK_NAMES[key]}"
    if key == "TaskProlog":
        return f"set only TaskProlog={ours}, and jobs.task_prolog: {theirs} in {config.DEFAULT_PATH}"
    if "*" in theirs:
        return f"link {ours} into {os.path.dirname(theirs)}, under a name that {theirs} matches"
    # Many sites' scripts exit early, or end in `exit 0`.
    return f"add '{ours} || exit' at the start of {theirs}; from Slurm 24.05, a later {key} line works too"
