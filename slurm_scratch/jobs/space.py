"""Whether jobs need more space than is free."""

from __future__ import annotations

import os

from slurm_scratch.jobs import records
from slurm_scratch.lean import TYPE_CHECKING, suppress
from slurm_scratch.units import share_of

if TYPE_CHECKING:
    from slurm_scratch.config import Config


def share(root: str, amount: int | float) -> int:
    disk = os.statvfs(root)
    return share_of(amount, disk.f_blocks * disk.f_frsize)


def shortfall(config: Config, *, asked_for: bool = False) -> int:
    """The bytes to free, so that jobs can reach their limits and health.min_free holds.

    `asked_for` leaves out default limits, which Slurm does not count and most jobs never approach.
    """
    promised = 0
    if config.quota.enabled:
        from slurm_scratch.jobs import quota

        for record in records.read_all(config.root):
            with suppress(OSError):
                if record.project and not (asked_for and record.limit == config.quota.default):
                    promised += max(record.limit - quota.usage(config.root, record.project).size, 0)
    disk = os.statvfs(config.root)
    needed = max(promised, share(config.root, config.health.min_free))
    return max(needed - disk.f_bavail * disk.f_frsize, 0)


def lacks_inodes(root: str) -> bool:
    disk = os.statvfs(root)
    return disk.f_favail < disk.f_files // 20
