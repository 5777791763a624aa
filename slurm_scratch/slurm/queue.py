"""What the controller knows of a node's jobs.

Only fields that hold no user's text are asked for: a job's name can imitate any other field.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from slurm_scratch import process
from slurm_scratch.errors import ScratchError

_SQUEUE = ("squeue", "--noheader", "--all", "--local")
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDING = ("COMPLETING", "STAGE_OUT")


def jobs_on(node: str, env: Mapping[str, str], timeout: float) -> dict[str, int]:
    """The uid for each job that is running, suspended or completing on `node`. Raises if in any doubt."""
    # %A is the id that hooks get, also for an array's task or a heterogeneous job's component.
    answer = process.run([*_SQUEUE, f"--nodelist={node}", "--format=%A %U"], timeout=timeout, env=env)
    lines = answer.stdout.splitlines()
    if "error" in answer.stderr and not lines:
        raise ScratchError(f"squeue failed: {answer.stderr.strip().splitlines()[-1]}")
    if odd := [line for line in lines if not re.fullmatch(r"[0-9]+ [0-9]+", line)]:
        raise ScratchError(f"squeue printed '{odd[0]}' instead of a job")
    return {job: int(uid) for job, uid in map(str.split, lines)}


class Started(NamedTuple):
    """A job that may have processes."""

    restarts: int
    # In seconds since the epoch.
    since: int
    is_ending: bool


def _started(selection: str, env: Mapping[str, str], timeout: float) -> dict[str, Started]:
    """The jobs that have started, of those that the option `selection` picks. Raises if in any doubt."""
    # --states would leave out a running job that has a flag, such as SIGNALING or RESIZING.
    command = [*_SQUEUE, selection, "--Format=JobID:12,RestartCnt:12,State:20,StartTime:20"]
    listed = process.run(command, timeout=timeout, env={**env, "SLURM_TIME_FORMAT": "%s"}).stdout
    jobs = {}
    for line in listed.splitlines():
        if not (found := re.fullmatch(r"([0-9]+) +([0-9]+) +([A-Z_]+) +(\S+) *", line)):
            raise ScratchError("squeue printed something other than jobs")
        job, restarts, state, since = found.groups()
        if state not in _WAITING:
            jobs[job] = Started(int(restarts), int(since) if since.isdecimal() else 0, state in _ENDING)
    return jobs


def restarts_on(node: str, env: Mapping[str, str], timeout: float) -> dict[str, int]:
    """The restart count of each job that has started on `node` and is not ending."""
    jobs = _started(f"--nodelist={node}", env, timeout)
    return {job: started.restarts for job, started in jobs.items() if not started.is_ending}


def attempt_of(job: str, env: Mapping[str, str], timeout: float) -> Started:
    """A running job's restart count, and when that attempt started. Raises if in any doubt."""
    started = _started(f"--jobs={job}", env, timeout).get(job)
    if not started or started.is_ending:
        raise ScratchError(f"squeue does not list job {job} as running")
    return started


def active_jobs(uid: int, env: Mapping[str, str], timeout: float) -> dict[str, Started]:
    """Each of a user's jobs that may have processes. Raises if in any doubt."""
    return _started(f"--user={uid}", env, timeout)


def down_nodes(nodes: str, env: Mapping[str, str], timeout: float) -> set[str]:
    """Those of a host list that are down, powered off or not responding."""
    command = ["sinfo", "--noheader", "--all", "--Node", f"--nodes={nodes}", "--format=%N %T"]
    lines = process.run(command, timeout=timeout, env=env).stdout.splitlines()
    states = (line.partition(" ") for line in lines)
    return {node for node, _, state in states if state.startswith("down") or state.endswith(("*", "~"))}


def requested(job: str, gres: str, env: Mapping[str, str], timeout: float) -> int:
    """How many of a GRES the job asked for on each node."""
    command = [*_SQUEUE, f"--jobs={job}", "--Format=JobID:12,tres-per-node:2000"]
    # The id of an array or of a heterogeneous job also selects its other members.
    for line in process.run(command, timeout=timeout, env=env).stdout.splitlines():
        listed, _, request = line.partition(" ")
        if listed == job:
            return gres_count(request.strip(), gres)
    raise ScratchError(f"squeue does not list job {job}")


def gres_count(request: str, gres: str) -> int:
    """How many of `gres` a list has, such as 'gres:scratch:10' or, since 23.02, 'gres/scratch:fast:1K'."""
    total = 0
    for item in request.split(","):
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", item))
        if name == gres:
            count = number(rest[-1]) if rest else None
            total += 1 if count is None else count
    return total


def number(text: str) -> int | None:
    """Parse a number as Slurm writes it, where 2K is 2048."""
    match = re.fullmatch(r"([0-9]{1,20})([kmgtp]?)", text.lower())
    return int(match[1]) * 1024 ** " kmgtp".index(match[2] or " ") if match else None
