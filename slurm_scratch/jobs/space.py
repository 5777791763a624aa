"""Whether jobs need more space than is free."""

import contextlib
import os

from slurm_scratch.config import Config
from slurm_scratch.jobs import records
from slurm_scratch.units import share_of


def share(root: str, amount: int | float) -> int:
    disk = os.statvfs(root)
    return share_of(amount, disk.f_blocks * disk.f_frsize)


def shortfall(config: Config) -> int:
    """The bytes to free, so that jobs can reach their limits and health.min_free holds."""
    promised = 0
    if config.quota.enabled:
        from slurm_scratch.jobs import quota

        for record in records.read_all(config.root):
            with contextlib.suppress(OSError):
                if record.project:
                    promised += max(record.limit - quota.usage(config.root, record.project).size, 0)
    disk = os.statvfs(config.root)
    needed = max(promised, share(config.root, config.health.min_free))
    return max(needed - disk.f_bavail * disk.f_frsize, 0)


def lacks_inodes(root: str) -> bool:
    disk = os.statvfs(root)
    return disk.f_favail < disk.f_files // 20
