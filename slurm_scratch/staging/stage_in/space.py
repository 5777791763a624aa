"""Refuses a copy that cannot fit, and says whether the job's limit or the disk is short."""

import math
import os

from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.writer import NoSpace
from slurm_scratch.staging.stage_in.spec import Gres
from slurm_scratch.units import format_size

SHARD_HINT = "split it across the nodes with --shard"


def require(directory: Handle, root: str, gres: Gres, name: str, size: int, inodes: int) -> None:
    here = disk = os.statvfs(directory.fd)
    # Inside a directory with a project quota, statvfs describes the quota.
    if os.path.isdir(root) and os.stat(root).st_dev == os.fstat(directory.fd).st_dev:
        disk = os.statvfs(root)
    free, on_disk = here.f_bavail * here.f_frsize, disk.f_bavail * disk.f_frsize
    if here.f_blocks and size > on_disk:
        message = f"{name} needs {format_size(size)}, but the disk has {format_size(on_disk)} free"
        raise NoSpace(message, f"stage less with --include, or {SHARD_HINT}")
    if here.f_blocks and size > free:
        limit = here.f_blocks * here.f_frsize
        enough = math.ceil((limit - free + size) * 1.05 / gres.unit)
        raise NoSpace(
            f"{name} needs {format_size(size)}, but this job has {format_size(free)} left of its limit of "
            + format_size(limit),
            f"ask for more with --gres={gres.name}:{enough}, or {SHARD_HINT}",
        )
    if here.f_files and inodes > here.f_favail:
        whose = "this job's limit" if here.f_files < disk.f_files else "the disk"
        message = f"{name} needs {inodes:,} inodes, but {whose} leaves {here.f_favail:,}"
        raise NoSpace(message, f"ask for more space, or {SHARD_HINT}")
