"""Blank disks that scratch could use and does not, and how to add them. No disk is opened."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from slurm_scratch import mounts, readiness, roster
from slurm_scratch.config import Config
from slurm_scratch.disks import inventory
from slurm_scratch.disks.choice import choose, out_of_scope, rank
from slurm_scratch.disks.inventory import Disk
from slurm_scratch.units import format_size


class Mounted(NamedTuple):
    """What is under a root that has a filesystem to itself."""

    # Whole disks or partitions.
    paths: set[str]
    array: str = ""
    is_mirror: bool = False


def advice(config: Config) -> tuple[str, str] | None:
    """A finding and its fix."""
    if readiness.refusal(config):
        return None
    return judge(config, inventory.listing(), _mounted(config.root))


def _mounted(root: str) -> Mounted | None:
    device = roster.mounted_device(root)
    # Wiping a filesystem that is also mounted elsewhere would destroy more than scratch.
    if device is None or any(not mounts.is_below(m.point, root) for m in mounts.on_device(device)):
        return None
    top = roster.sysfs(device).resolve()
    if not (level := roster.attribute(top / "md/level")):
        return Mounted({f"/dev/{top.name}"})
    members = {f"/dev/{name}" for name in os.listdir(top / "slaves")}
    return Mounted(members, f"/dev/{top.name}", is_mirror=level != "raid0")


def judge(config: Config, disks: Sequence[Disk], mounted: Mounted | None) -> tuple[str, str] | None:
    root, policy = config.root, config.disks
    used = [disk for disk in disks if mounted and disk.path in mounted.paths]
    partitioned = {disk.parent for disk in disks}
    blank = [
        disk
        for disk in disks
        if not (out_of_scope(disk, policy) or disk.doubt or disk.holders or disk.looks_used)
        and disk.path not in partitioned
        and disk not in used
    ]
    best_rank = min((rank(disk, policy) for disk in used + blank), default=0)
    blank = [disk for disk in blank if rank(disk, policy) == best_rank]
    if not blank or (mounted and mounted.is_mirror):  # A blank disk is a mirror's spare.
        return None
    names = f"{', '.join(disk.id for disk in blank)} {'are' if len(blank) > 1 else 'is'} blank"
    unused, otherwise = sum(disk.size for disk in blank), "or else put the blank disks in disks.exclude"
    if not (mounted and used):
        steps = f"drain the node, empty or unmount {root}, and run `scratch provision`"
        return f"{root} leaves {format_size(unused)} unused: {names}", f"{steps}; {otherwise}"
    size = sum(disk.size for disk in used)
    share = f"{format_size(size)} of {format_size(size + unused)} ({size / (size + unused):.0%})"
    return f"{root} uses {share}: {names}", f"{_steps(config, used, blank, mounted.array)}; {otherwise}"


def _steps(config: Config, used: list[Disk], blank: list[Disk], array: str) -> str:
    root, policy = config.root, config.disks
    steps = [f"drain the node, and copy what must be kept out of {root}, which this erases"]
    steps.append(f"run `umount {root}`, and take it out of /etc/fstab")
    if array:
        steps.append(f"run `mdadm --stop {array}`")
    if partitions := [disk.id for disk in used if disk.parent and out_of_scope(disk, policy)]:
        steps.append(f"set `disks.partitions: [{', '.join([*policy.partitions, *partitions])}]`")
    # What is of another kind than the blank disks is given up.
    kept = [disk for disk in used if disk.parent or disk.kind == blank[0].kind]
    if len(choose(kept + blank, policy)) < len(kept + blank):
        steps.append("set `disks.use: all`")
    steps.append(f"run `scratch provision{''.join(f' --wipe {disk.id}' for disk in kept)}`")
    steps.append("run `scratch install --provision-at-boot`")
    return "; ".join(f"({number}) {step}" for number, step in enumerate(steps, 1))
