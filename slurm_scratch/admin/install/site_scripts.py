"""Finds a site's own Prolog or Epilog that names our hook, but does not get as far as running it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from slurm_scratch.admin.fault import Advice
from slurm_scratch.admin.install import install
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import exports, places, site
from slurm_scratch.slurm import queue

# An indented one is inside a condition or a function, and `exec >file` only redirects.
_CERTAIN_END = re.compile(r"^(exit\b|exec +[^\s0-9<>&{])", re.M)
# One that fails drains the node, which is seen soon enough.
_POSSIBLE_END = re.compile(r"^[^#\n]*\bexit *(0\b|;|\}|$)", re.M)


def callers(root: str, pattern: str, name: str) -> dict[str, str]:
    """Each script that `pattern` names and that calls the hook, with its text up to that line."""
    found = {}
    for path in Path(root or "/").glob(pattern.lstrip("/") or "-"):
        with contextlib.suppress(OSError):
            call = install.hook_call(name).search(text := places.read(str(path), 1 << 16) or "")
            if call and f"{install.HOOKS}/" not in os.path.realpath(path):
                found[str(path).removeprefix(root)] = text[: call.start()]
    return found


def early_exits(scripts: dict[str, str], name: str, *, only_certain: bool) -> Iterator[Advice]:
    for script, before in scripts.items():
        certain = _CERTAIN_END.search(before)
        if end := certain or (None if only_certain else _POSSIBLE_END.search(before)):
            line = before.count("\n", 0, end.start()) + 1
            yield (
                f"{script} {'ends' if certain else 'can end'} at line {line}, before it runs our {name}",
                _move(script, name),
            )


def missed_jobs(script: str, name: str) -> Iterator[Advice]:
    """Evidence from this node's jobs that the hook was skipped, since `script` was last changed."""
    if os.geteuid():  # squeue may hide other users' jobs.
        return
    changed = os.stat(script).st_mtime
    if name == "prolog":
        jobs = _started_unannounced(changed)
    else:
        jobs = _ended_unannounced(changed) or site.missed_epilogs(changed)
    if jobs:
        yield f"{script} did not run our {name} for job {max(jobs, key=int)}", _move(script, name)


def _move(script: str, name: str) -> str:
    return f"call {install.HOOKS}/{name} at the start of {script}"


def _started_unannounced(since: float) -> set[str]:
    # A job that is older than the last run of a hook may be older than the hooks.
    since = max(since, _changed(f"{places.RUN}/jobs"))
    jobs = {job for job, start in _steps() if start > since and not exports.is_published(job)}
    return jobs and jobs & (_jobs_here() or set())


def _ended_unannounced(since: float) -> set[str]:
    directory = f"{places.RUN}/jobs"
    jobs = {job for job in places.names(directory) if _changed(f"{directory}/{job}") > since}
    jobs -= {job for job, _ in _steps()}
    if not jobs or (here := _jobs_here()) is None:
        return set()
    # Slurm may list only another component of a heterogeneous job, whose file is the same.
    running = {places.read(f"{directory}/{job}") for job in here}
    return {job for job in jobs if places.read(f"{directory}/{job}") not in {None, *running}}


def _changed(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:
        return 0


def _steps() -> Iterator[tuple[str, float]]:
    """The job and start of each step but the extern one, which may precede the Prolog."""
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if process.info["name"] == "slurmstepd" and process.uids().real == 0:
                title = " ".join(process.cmdline())
                if step := re.match(r"slurmstepd: \[([0-9]+)\.(?!extern)", title):
                    yield step[1], process.create_time()


def _jobs_here() -> set[str] | None:
    try:
        return set(queue.jobs_on(site.node(), site.client_env(), 2))
    except ScratchError:
        return None
