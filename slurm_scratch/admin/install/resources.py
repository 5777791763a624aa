"""What this node's scratch offers to Slurm: the values for slurm.conf, from the hardware."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_scratch import layout, readiness
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places
from slurm_scratch.text import printable
from slurm_scratch.units import MiB, format_size, share_of

if TYPE_CHECKING:
    from slurm_scratch.disks.inventory import Disk


@dataclass(frozen=True)
class Capacity:
    """The size of a filesystem, in bytes."""

    # What slurmd reports for TmpFS. It drains a node whose TmpDisk is more.
    total: int
    # What jobs may fill: less the blocks that the filesystem keeps for root.
    usable: int

    @classmethod
    def of(cls, path: str) -> "Capacity":
        disk = os.statvfs(path)
        kept_for_root = disk.f_bfree - disk.f_bavail
        return cls(disk.f_blocks * disk.f_frsize, (disk.f_blocks - kept_for_root) * disk.f_frsize)

    @property
    def tmp_disk(self) -> int:
        """In MiB, and 1% short, so that another version of mkfs drains no node."""
        return self.total * 99 // 100 // MiB

    def gres_count(self, config: Config) -> int:
        """Jobs that fill this many units still leave health.min_free."""
        return max(0, self.usable - share_of(config.health.min_free, self.total)) // config.quota.unit


@dataclass(frozen=True)
class Offer:
    node: str
    tmp_fs: str
    tmp_disk: int
    gres: str
    gres_count: int
    gres_unit: int
    features: tuple[str, ...]

    @property
    def node_words(self) -> str:
        """For a NodeName line, or for `slurmd --conf`."""
        words = [f"TmpDisk={self.tmp_disk}"]
        words += [f"Gres={self.gres}:{self.gres_count}"] if self.gres_count else []
        words += [f"Features={','.join(self.features)}"] if self.features else []
        return " ".join(words)

    @property
    def lines(self) -> str:
        return (
            f"TmpFS={self.tmp_fs}\n"
            f"GresTypes={self.gres}\n"
            f"# Add these to the node's line. One count of {self.gres} is {format_size(self.gres_unit)}.\n"
            f"NodeName={printable(self.node)} {self.node_words}"
        )


def offer(config: Config, node: str) -> Offer:
    # pyudev takes longer to import than `scratch check` can spare.
    from slurm_scratch.disks import inventory
    from slurm_scratch.disks.choice import out_of_scope

    if refusal := readiness.refusal(config):
        raise ScratchError(refusal, "run `scratch provision` first")
    if not os.path.isdir(config.root):
        raise ScratchError(f"{config.root} does not exist", "run `scratch provision` first")
    capacity, quota = Capacity.of(config.root), config.quota
    disks = inventory.listing()
    candidates = [disk for disk in disks if not out_of_scope(disk, config.disks)]
    named = features(candidates, backing_devices(os.stat(config.root).st_dev))
    tmp_fs = layout.tmp_fs(config.root)
    if os.geteuid() == 0:  # Slurm finds no room in a TmpFS that is missing, and drains the node.
        for path in layout.state_dir(config.root), tmp_fs:
            places.make_directory(path, layout.MODES[os.path.relpath(path, config.root)])
    return Offer(node, tmp_fs, capacity.tmp_disk, quota.gres, capacity.gres_count(config), quota.unit, named)


def features(candidates: Iterable["Disk"], backing: set[str]) -> tuple[str, ...]:
    """A feature for each model of disk, and `nvme` if scratch lies wholly on local NVMe."""
    disks = list(candidates)
    # Slurm gives , & | * [ ] ( ) and = meanings in a constraint.
    models = {re.sub(r"[^a-z0-9]+", "_", disk.model.lower()).strip("_") for disk in disks} - {""}
    nvme = {disk.path for disk in disks if disk.nvme} | {disk.parent for disk in disks if disk.nvme}
    on_nvme = ["nvme"] if backing and backing <= nvme else []
    return (*on_nvme, *sorted(f"disk_{model}" for model in models))


def backing_devices(number: int, sys: Path = Path("/sys")) -> set[str]:
    """The whole disks below a filesystem's device, through any md and device-mapper layers."""

    def disks(device: Path) -> set[str]:
        if members := list(device.glob("slaves/*")):
            return {disk for member in members for disk in disks(member.resolve())}
        return {f"/dev/{device.parent.name if (device / 'partition').exists() else device.name}"}

    top = sys / f"dev/block/{os.major(number)}:{os.minor(number)}"
    return disks(top.resolve()) if top.exists() else set()
