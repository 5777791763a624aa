"""A job's size: from what it asked Slurm for, to a limit on its directory; and what it uses."""

import itertools
import os

from slurm_scratch.config import Config, Quota
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.jobs import quota, records, site, tree, user_dirs
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory, Size
from slurm_scratch.lean import suppress
from slurm_scratch.units import format_size

# Far above the ids that a site gives out by hand.
FIRST_PROJECT = 2_000_000_000
_FEWEST_INODES = 1000
# Slurm accepts counts that the kernel's fields cannot hold.
_LARGEST = 1 << 60


def with_limit(settings: Quota, record: Record) -> tuple[Record, str]:
    """The record with its limit, which is 0 for none, and a warning if that is not what the job asked for."""
    from slurm_scratch.slurm import queue

    most, job, warning = settings.max or _LARGEST, record.components[0], ""
    try:
        asked = queue.requested(job, settings.gres, site.client_env(), settings.timeout) * settings.unit
    except ScratchError as error:
        limit = min(settings.fallback or settings.max, most)
        given = f"a limit of {format_size(limit)}" if limit else "no limit"
        warning = f"cannot learn how much scratch this job asked for ({error}), so it has {given}"
        return record._replace(limit=limit), warning
    if asked > most:
        warning = f"this job asked for {format_size(asked)} of scratch, but the most is {format_size(most)}"
    return record._replace(limit=min(asked or settings.default, most), reserved=min(asked, most)), warning


def free_project(root: str) -> int:
    """An id that no job has and no file is charged to, or 0 if the disk keeps no such count.

    Files in the trash, parked or moved elsewhere stay charged, so no job inherits another's use.
    """
    taken = {record.project for record in records.read_all(root)}
    # Users can charge files to any ids. Trying them all in order would let one user slow every prolog.
    in_order = range(FIRST_PROJECT, FIRST_PROJECT + len(taken) + 256)
    at_random = (FIRST_PROJECT + int.from_bytes(os.urandom(3), "little") for _ in itertools.count())
    ids = (project for project in itertools.chain(in_order, at_random) if project not in taken)
    try:
        return next(project for project in ids if quota.usage(root, project) == Size(0, 0))
    except OSError:
        return 0


def enforce(config: Config, record: Record, directory: Directory) -> str:
    """Why the job's limit is not in force, if it is not. The job runs either way."""
    root = config.root
    inodes = max(record.limit // config.quota.bytes_per_inode, _FEWEST_INODES) if record.limit else 0
    try:
        if not record.project:
            raise quota.not_enforced(root)
        quota.set_limit(root, record.project, record.limit, inodes)
        quota.assign(directory, record.project)
        # A filesystem can count without enforcing. Only one that enforces shows the limit as its size.
        shown = os.fstatvfs(directory.fd)
        if record.limit and (shown.f_blocks - 1) * shown.f_frsize > record.limit:
            raise quota.not_enforced(root)
    except OSError as error:
        return f"the limit of {format_size(record.limit)} is not enforced: {explain(error)}"
    return ""


def release(root: str, record: Record) -> None:
    # If this fails, the id's next job overwrites the limit.
    with suppress(OSError):
        quota.set_limit(root, record.project, 0, 0)


def used(root: str, record: Record, patience: float) -> Size:
    """What a running job holds: what its quota is charged with, or else what can be counted in time."""
    if not (parent := user_dirs.open_for(root, record.user)):
        return Size(0, 0)
    with parent:
        name = record.name_in(root, parent)
        if record.project:
            with suppress(OSError):
                return quota.usage(root, record.project)
            # Only root may ask that. But inside a directory that has a limit, statvfs describes the quota.
            with suppress(OSError), Directory(name, parent) as own:
                shown = os.statvfs(own.fd)
                if abs(shown.f_blocks * shown.f_frsize - record.limit) < shown.f_frsize:
                    space = (shown.f_blocks - shown.f_bfree) * shown.f_frsize
                    return Size(space, shown.f_files - shown.f_ffree)
        return tree.count([f"/proc/self/fd/{parent.fd}/{name}"], patience)
