"""What a node's scratch holds, as far as the caller may know."""

import contextlib
import json
import os
import re
from collections.abc import Collection
from typing import Any, TypedDict

from slurm_scratch import cachedir, layout, process, readiness
from slurm_scratch import config as configuration
from slurm_scratch.admin import deadline
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import parked, records, settings, site, sizes, trash, tree
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.rescue import rescue_queue
from slurm_scratch.slurm.job import Job, client_env, node_name, user_name
from slurm_scratch.staging.agents.protocol import Worker

# How long to count the files of any one kind: jobs', parked, or in the trash.
PATIENCE = 2.0
_TIMEOUT = 15
_TOO_MANY_BYTES = 1 << 62


class Use(TypedDict):
    bytes: int
    # False if counting was cut short, so that `bytes` is only the least it can be.
    exact: bool


class JobStatus(Use):
    job: str
    name: str | None
    user: str
    directory: str
    started: float
    limit: int | None


class RescueProgress(TypedDict):
    """How far a rescue has come, as its latest try reported."""

    bytes: int
    total: int
    updated: float


class ParkedStatus(Use):
    job: str
    attempt: int
    user: str
    directory: str
    since: float
    kept_until: float
    tries: int
    reason: str
    # copying, queued (behind other rescues), waiting (for its next try), or saved (from a read-only disk).
    state: str
    progress: RescueProgress | None


class TrashStatus(Use):
    items: int
    since: float | None


class NodeStatus(TypedDict):
    node: str
    root: str
    # Why the node is not ready. If it is set, the rest is empty.
    problem: str | None
    size: int
    free: int
    jobs: list[JobStatus]
    parked: list[ParkedStatus]
    cache_entries: int
    cache_bytes: int
    # Only root may look.
    trash: TrashStatus | None


def of_this_node(config: Config, job: str | None = None) -> NodeStatus:
    found = deadline.call("status", lambda: survey(config, job), _TIMEOUT)
    if isinstance(found, ScratchError):
        return unready(config, f"cannot read {config.root}: {found}")
    return found


def of_job(config: Config, job: Job) -> list[NodeStatus]:
    if job.nodes == [node_name()]:
        return [of_this_node(config, job.id)]
    from slurm_scratch.staging.agents.client import Agents

    with Agents(job, 4 * _TIMEOUT) as agents:
        return list(agents.call(Surveyor.survey, job.id).values())


class Surveyor(Worker):
    def survey(self, job: str) -> NodeStatus:
        """The node uses its own config, which need not be the caller's."""
        return of_this_node(configuration.load(), job)


def unready(config: Config, problem: str | None) -> NodeStatus:
    return NodeStatus(
        node=site.node(),
        root=config.root,
        problem=problem,
        size=0,
        free=0,
        jobs=[],
        parked=[],
        cache_entries=0,
        cache_bytes=0,
        trash=None,
    )


def survey(config: Config, job: str | None = None, patience: float = PATIENCE) -> NodeStatus:
    """Root sees everything, and a user only their own. With `job`, the other jobs are left out."""
    root, uid = config.root, os.geteuid()
    status = unready(config, readiness.refusal(config))
    if not status["problem"] and not os.path.isdir(root):
        status["problem"] = f"{root} does not exist"
    if status["problem"]:
        return status
    disk = os.statvfs(root)
    status["size"], status["free"] = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    # Jobs stay where they began if `root` is changed.
    for own in settings.each_root(config):
        status["jobs"] += _jobs(own.root, job, patience)
        status["parked"] += _all_parked(own, patience)
    entries = cachedir.entries(root, user_name() if uid else None)
    status["cache_entries"], status["cache_bytes"] = len(entries), sum(entry.size for entry in entries)
    if uid == 0:
        waiting = trash.read_all(root)
        since = waiting[0].since if waiting else None
        size = tree.count([item.path for item in waiting], patience)
        status["trash"] = {"items": len(waiting), "since": since, **_use(size)}
    return status


def _jobs(root: str, job: str | None, patience: float) -> list[JobStatus]:
    jobs = [record for record in records.read_all(root) if os.geteuid() in (0, record.uid)]
    jobs = [record for record in jobs if job in (None, record.job, *record.components)]
    jobs.sort(key=lambda record: int(record.job))
    return [_job(root, record, patience / len(jobs)) for record in jobs]


def _all_parked(config: Config, patience: float) -> list[ParkedStatus]:
    items = [item for item in parked.read_all(config.root) if os.geteuid() in (0, item.record.uid)]
    copying = parked.being_copied() if items else set()
    return [_parked(config, item, _rescue_state(item, copying), patience / len(items)) for item in items]


def _job(root: str, record: Record, patience: float) -> JobStatus:
    return {
        "job": record.job,
        "name": None,
        "user": record.user,
        "directory": record.find(root),
        "started": record.started,
        "limit": record.limit if record.project else None,
        **_use(sizes.used(root, record, patience)),
    }


def _rescue_state(item: parked.Parked, copying: set[str]) -> str:
    if item.name in copying:
        return "copying"
    if item.saved:
        return "saved"
    return "queued" if rescue_queue.is_queued(item) else "waiting"


def _parked(config: Config, item: parked.Parked, state: str, patience: float) -> ParkedStatus:
    return {
        "job": item.record.job,
        "attempt": item.record.attempt,
        "user": item.record.user,
        "directory": item.directory,
        "since": item.since,
        "kept_until": item.since + config.rescue.keep,
        "tries": item.tries,
        "reason": item.reason,
        "state": state,
        "progress": _progress(item.directory),
        **_use(tree.Size(item.size, 0) if item.size else tree.count([item.directory], patience)),
    }


def _progress(directory: str) -> RescueProgress | None:
    """The job's user wrote the file, so nothing is taken from it but two numbers in range."""
    parent, name = os.path.split(directory)
    with (
        contextlib.suppress(OSError, ValueError, TypeError, KeyError),
        tree.Directory(parent) as above,
        tree.Directory(name, above) as own,
    ):
        text, updated = own.read(layout.PROGRESS, 200)
        done, total = (json.loads(text)[key] for key in ("bytes", "total"))
        if all(type(number) is int and 0 <= number < _TOO_MANY_BYTES for number in (done, total)):
            return RescueProgress(bytes=done, total=total, updated=updated)
    return None


def _use(size: tree.Size) -> Use:
    return Use(bytes=size.bytes, exact=size.exact)


def cache_row(entry: cachedir.CacheEntry) -> dict[str, Any]:
    return {
        "user": entry.user,
        "source": entry.source,
        "files": entry.files,
        "bytes": entry.size,
        "last_used": entry.last_used,
        "jobs": entry.jobs,
    }


def job_names(jobs: Collection[str]) -> dict[str, str]:
    """Only the controller knows jobs' names, so there are none unless it answers promptly."""
    # A name may hold any character, line ends included.
    end = os.urandom(8).hex()
    squeue = ["squeue", "--noheader", "--all", f"--jobs={','.join(jobs)}", f"--format=%A %j{end}"]
    try:
        listed = process.run(squeue, timeout=2, env=client_env()).stdout
    except ScratchError:
        return {}
    return dict(re.findall(rf"(\d+) (.*?){end}\n", listed, re.DOTALL))
