"""Finds a site's own Prolog or Epilog that names our hook, but does not get as far as running it."""

import contextlib
import os
import re
from collections.abc import Iterator

import psutil

from slurm_scratch import layout
from slurm_scratch.admin.fault import Advice
from slurm_scratch.admin.install import install
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import exports, places, site, steps
from slurm_scratch.slurm import queue

# An indented `exit` is inside a condition or a function, and `exec >file` only redirects.
_CERTAIN_END = re.compile(r"^(exit\b|exec +[^\s0-9<>&{])", re.M)
# An `exit` with a failing status drains the node, which is seen soon enough.
_POSSIBLE_END = re.compile(r"^[^#\n]*\bexit *(0\b|;|\}|$)", re.M)


def callers(root: str, pattern: str, name: str) -> dict[str, str]:
    """Each script that `pattern` names and that calls the hook, with its text up to that line."""
    found = {}
    for path, text in install.programs(root, pattern):
        call = install.hook_call(name).search(text)
        if call and f"{install.HOOKS}/" not in os.path.realpath(path):
            found[path.removeprefix(root)] = text[: call.start()]
    return found


def early_exits(scripts: dict[str, str], name: str, *, only_certain: bool) -> Iterator[Advice]:
    for script, before in scripts.items():
        certain = _CERTAIN_END.search(before)
        if end := certain or (None if only_certain else _POSSIBLE_END.search(before)):
            line = before.count("\n", 0, end.start()) + 1
            verb = "ends" if certain else "can end"
            yield f"{script} {verb} at line {line}, before it runs our {name}", _fix(script, name)


def missed_jobs(script: str, name: str) -> Iterator[Advice]:
    """Evidence from this node's jobs that the hook was skipped, since `script` was last changed."""
    if os.geteuid():  # squeue may hide other users' jobs.
        return
    changed = os.stat(script).st_mtime
    if name == "prolog":
        jobs = _started_without_prolog(changed)
    else:
        jobs = _ended_without_epilog(changed) or site.missed_epilogs(changed)
    if jobs:
        yield f"{script} did not run our {name} for job {max(jobs, key=int)}", _fix(script, name)


def _fix(script: str, name: str) -> str:
    return f"call {install.HOOKS}/{name} at the start of {script}"


def _started_without_prolog(since: float) -> set[str]:
    # A job that is older than the last run of a hook may be older than the hooks.
    since = max(since, _mtime(layout.EXPORTS))
    jobs = set()
    for step in steps.running():
        with contextlib.suppress(psutil.Error):
            # The extern step may precede the Prolog.
            is_new = step.name != "extern" and psutil.Process(int(step.pid)).create_time() > since
            if is_new and not exports.is_published(step.job):
                jobs.add(step.job)
    return jobs and jobs & (_jobs_here() or set())


def _ended_without_epilog(since: float) -> set[str]:
    directory = layout.EXPORTS
    jobs = {job for job in places.names(directory) if _mtime(f"{directory}/{job}") > since}
    jobs -= {step.job for step in steps.running() if step.name != "extern"}
    if not jobs or (here := _jobs_here()) is None:
        return set()
    # Slurm may list only another component of a heterogeneous job, whose file is the same.
    running = {places.read(f"{directory}/{job}") for job in here}
    return {job for job in jobs if places.read(f"{directory}/{job}") not in {None, *running}}


def _mtime(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:
        return 0


def _jobs_here() -> set[str] | None:
    try:
        return set(queue.jobs_on(site.node(), site.client_env(), 2))
    except ScratchError:
        return None
