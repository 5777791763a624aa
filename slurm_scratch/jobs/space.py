"""Whether jobs need more space than is free."""

import os

from slurm_scratch.config import Config
from slurm_scratch.jobs import records
from slurm_scratch.lean import Callable, suppress
from slurm_scratch.units import share_of

_LEAST_FREE_INODES_PERCENT = 5


def share(root: str, amount: int | float) -> int:
    disk = os.statvfs(root)
    return share_of(amount, disk.f_blocks * disk.f_frsize)


def shortfall(config: Config) -> int:
    """The bytes to free, so that jobs can reach their limits and health.min_free holds."""
    needed = max(_unused(config, lambda record: record.limit), share(config.root, config.health.min_free))
    return max(needed - free(config.root), 0)


def reserved_shortfall(config: Config) -> int:
    """The bytes to free, so that jobs get what they asked Slurm for."""
    return max(_unused(config, lambda record: record.reserved) - free(config.root), 0)


def free(root: str) -> int:
    disk = os.statvfs(root)
    return disk.f_bavail * disk.f_frsize


def _unused(config: Config, allowance: Callable[[records.Record], int]) -> int:
    unused = 0
    if config.quota.enabled:
        from slurm_scratch.jobs import quota

        for record in records.read_all(config.root):
            with suppress(OSError):
                if record.project:
                    unused += max(allowance(record) - quota.usage(config.root, record.project).bytes, 0)
    return unused


def lacks_inodes(root: str) -> bool:
    disk = os.statvfs(root)
    return disk.f_favail < disk.f_files * _LEAST_FREE_INODES_PERCENT // 100
