"""A disk that is short of space or inodes: who holds them, and whether they will come back."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from slurm_scratch import layout, readiness
from slurm_scratch.admin import deadline
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places, records, sizes, trash, tree
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Size
from slurm_scratch.units import MiB, format_size, share_of

# Seconds for each of the three counts in `_holders`, which must all fit in the shortest --timeout.
_PATIENCE = 0.2
# With less free than this, no job can run.
_EXHAUSTED = Size(MiB, 1)


class Holders(NamedTuple):
    jobs: list[tuple[Record, Size]]
    # The least that stays in use once jobs have ended and the sweep has done all that it may.
    lasting: Size


def faults(config: Config, disk: os.statvfs_result, timeout: float) -> Iterator[Fault]:
    root, total = config.root, disk.f_blocks * disk.f_frsize
    if not total:  # Some filesystems give no size, and some count no inodes.
        return
    least = share_of(config.health.min_free, total)
    wanted = Size(max(least, _EXHAUSTED.bytes), max(disk.f_files * least // total, _EXHAUSTED.inodes))
    free = Size(disk.f_bavail * disk.f_frsize, disk.f_favail)
    used = Size((disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree)
    short = {}
    if free.bytes < wanted.bytes:
        short["bytes"] = f"{format_size(free.bytes)} free of {format_size(total)}"
    if disk.f_files and free.inodes < wanted.inodes:
        short["inodes"] = f"{free.inodes:,} inodes free of {disk.f_files:,}"
    if not short:
        return
    busy = bool(places.names(places.state(root, "jobs")) or (os.geteuid() == 0 and trash.read_all(root)))
    found = deadline.call("holders", lambda: _holders(root, used), timeout)
    holders = Holders([], Size(0, 0) if busy else used) if isinstance(found, ScratchError) else found
    for unit, left in short.items():
        temporary = getattr(used, unit) - getattr(holders.lasting, unit)
        will_recover = getattr(free, unit) + temporary >= getattr(wanted, unit)
        is_exhausted = getattr(free, unit) < getattr(_EXHAUSTED, unit)
        # While jobs come and go, a disk that is merely low is left until the node is idle.
        critical = not will_recover and (is_exhausted or not busy)
        fix = f"see what holds it with `scratch status` and `du -x {root}`, and run `scratch sweep`"
        named = "" if critical else _largest(holders, unit)
        if named:
            fix = "wait for that job to end, or cancel it; quota.enabled holds jobs to a size"
        yield Fault("space", f"{root} has only {left}{named}", fix, critical)


def _largest(holders: Holders, unit: str) -> str:
    if not holders.jobs:
        return ""
    # A job that was too large to count in time ranks above those that were counted.
    ranks = [(not size.exact, getattr(size, unit)) for _, size in holders.jobs]
    record, size = holders.jobs[ranks.index(max(ranks))]
    amount = f"{size.inodes:,} inodes" if unit == "inodes" else format_size(size.bytes)
    return f"; the largest job is {record.job} of {record.user}, with {'' if size.exact else 'over '}{amount}"


def _holders(root: str, used: Size) -> Holders:
    running = records.read_all(root)
    jobs = [(job, sizes.used(root, job, _PATIENCE / len(running))) for job in running]
    ours = [places.state(root, name) for name in ("trash", "parked", "tmp")]
    areas = layout.scratch_dir(root), layout.cache_dir(root)
    others = list({f"{root}/{name}" for name in os.listdir(root)} - {*areas, layout.state_dir(root)})
    for area in areas:
        for name in places.names(area):
            (others if places.why_foreign(root, f"{area}/{name}") else ours).append(f"{area}/{name}")
    temporary = tree.count(ours, _PATIENCE)
    # A job also holds the files that it has deleted and keeps open, which no count finds. So where the
    # disk is all below the root, only what is seen to be someone else's is taken to last.
    if temporary.exact and not (running and readiness.is_mount_point(root)):
        return Holders(jobs, Size(used.bytes - temporary.bytes, used.inodes - temporary.inodes))
    return Holders(jobs, tree.count(others, _PATIENCE))
