"""Tells whether the other attempts at a DEST have ended. In any doubt, they have not."""

import contextlib
import functools
import json
import os
import time

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import queue
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging.save.attempt import LOCAL, identity, job_of, restarts_of
from slurm_scratch.staging.save.formats import FORMAT

# Seconds after which a claim that cannot be read is given up.
_UNWRITTEN = 600


class Others:
    @functools.cached_property
    def _active(self) -> dict[str, queue.Started] | None:
        """The user's active jobs, or None if Slurm does not answer."""
        try:
            return queue.active_jobs(os.getuid(), client_env(), timeout=20)
        except ScratchError:
            return None

    def restarts(self, job: str) -> int | None:
        """How often a running job has been restarted, by Slurm's own count."""
        found = (self._active or {}).get(job)
        return found.restarts if found else None

    def may_be_ending(self, job: str) -> bool:
        if job == LOCAL:
            return False
        return self._active is None or (job in self._active and self._active[job].is_ending)

    def has_ended(self, name: str, directory: str, own_name: str) -> bool:
        job, restarts, ours = job_of(name), restarts_of(name), identity()
        try:
            with open(f"{directory}/claim") as file:
                owner = json.load(file)
            is_another_cluster = owner["cluster"] and ours["cluster"] and owner["cluster"] != ours["cluster"]
            if owner["format"] > FORMAT or is_another_cluster:
                return False
            is_dead = _is_dead(owner, ours)
        except (OSError, ValueError, KeyError, TypeError):  # It is being written, or never was.
            is_dead = is_older(directory, _UNWRITTEN)
        if job == LOCAL or (job, restarts) == (job_of(own_name), restarts_of(own_name)):
            return is_dead
        if job == job_of(own_name):
            return restarts < restarts_of(own_name)
        return self._active is not None and (job not in self._active or self._active[job].restarts > restarts)


def _is_dead(owner: dict[str, str], ours: dict[str, str]) -> bool:
    """Whether a claim's process has ended, which can be told only on that process's own machine."""
    if owner["host"] == ours["host"]:
        return identity(int(owner["pid"]))["started"] != str(owner["started"])
    is_another_boot = owner["host"].split()[0] != ours["host"].split()[0]
    return is_another_boot and owner.get("machine", ours["machine"]) == ours["machine"]


def is_older(path: str, seconds: float) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime < time.time() - seconds
    return False
