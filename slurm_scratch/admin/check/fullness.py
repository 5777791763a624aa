"""A disk that is short of space or inodes: who holds them, and whether they will come back."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_scratch import layout, readiness
from slurm_scratch.admin import deadline
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places, quota, records, trash, tree
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Size
from slurm_scratch.units import MiB, format_size, share_of

# For each of three counts, and for all of them. They must fit in the shortest --timeout.
_PATIENCE, _TIMEOUT = 0.2, 0.8


class Count(NamedTuple):
    size: Size
    # False if it was cut short, so that `size` is only the least it can be.
    exact: bool


class Holders(NamedTuple):
    jobs: list[tuple[Record, Count]]
    # The least that stays in use once jobs have ended and the sweep has done all that it may.
    lasting: Size


def faults(config: Config, disk: os.statvfs_result) -> Iterator[Fault]:
    root, size, free = config.root, disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    least = share_of(config.health.min_free, size)
    used = Size((disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree)
    short = []
    # Some filesystems give no size, and some count no inodes.
    if size and free < max(least, MiB):
        short.append((0, f"{format_size(free)} free of {format_size(size)}", free, max(least, MiB), MiB))
    if size and disk.f_files and disk.f_favail < (fewest := max(1, disk.f_files * least // size)):
        short.append((1, f"{disk.f_favail:,} inodes free of {disk.f_files:,}", disk.f_favail, fewest, 1))
    if not short:
        return
    busy = bool(places.names(places.state(root, "jobs")) or (os.geteuid() == 0 and trash.read_all(root)))
    found = deadline.gather({"holders": lambda: _holders(root, used)}, _TIMEOUT)["holders"]
    holders = Holders([], Size(0, 0) if busy else used) if isinstance(found, ScratchError) else found
    for which, left, available, wanted, exhausted in short:
        returns = available + used[which] - holders.lasting[which] >= wanted
        # While jobs come and go, one that is merely low is left until the node is idle.
        critical = not returns and (available < exhausted or not busy)
        fix = f"see what holds it with `scratch status` and `du -x {root}`, and run `scratch sweep`"
        if named := "" if critical else _largest(holders, which):
            fix = "wait for that job to end, or cancel it; quota.enabled holds jobs to a size"
        yield Fault("space", f"{root} has only {left}{named}", fix, critical)


def _largest(holders: Holders, which: int) -> str:
    if not holders.jobs:
        return ""
    record, (size, exact) = max(holders.jobs, key=lambda job: (not job[1].exact, job[1].size[which]))
    amount = f"{size.inodes:,} inodes" if which else format_size(size.bytes)
    return f"; the largest job is {record.job} of {record.user}, with {'' if exact else 'over '}{amount}"


def _holders(root: str, used: Size) -> Holders:
    running = records.read_all(root)
    jobs = [(job, _of_job(root, job, _PATIENCE / len(running))) for job in running]
    ours = [places.state(root, name) for name in ("trash", "parked", "tmp")]
    areas = layout.scratch_dir(root), layout.cache_dir(root)
    others = list({f"{root}/{name}" for name in os.listdir(root)} - {*areas, layout.state_dir(root)})
    for area in areas:
        for name in places.names(area):
            (others if places.why_foreign(root, f"{area}/{name}") else ours).append(f"{area}/{name}")
    passing = count(ours, _PATIENCE)
    # A job also holds the files that it has deleted and keeps open, which no count finds. So where the
    # disk is all below the root, only what is seen to be someone else's is taken to last.
    if passing.exact and not (running and readiness.is_mount_point(root)):
        return Holders(jobs, Size(used.bytes - passing.size.bytes, used.inodes - passing.size.inodes))
    return Holders(jobs, count(others, _PATIENCE).size)


def _of_job(root: str, record: Record, patience: float) -> Count:
    try:
        if record.project:
            return Count(Size(*quota.usage(root, record.project)), True)
    except OSError:  # Only root may ask.
        pass
    return count([record.find(root)], patience)


def count(paths: Iterable[str], patience: float) -> Count:
    end = time.monotonic() + patience

    def tick() -> None:
        if time.monotonic() > end:
            raise TimeoutError  # An OSError, at which `tree.size` returns what it has.

    sizes = [tree.size(path, tick) for path in paths if time.monotonic() <= end]
    total = Size(sum(size.bytes for size in sizes), sum(size.inodes for size in sizes))
    return Count(total, time.monotonic() <= end)
