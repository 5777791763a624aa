"""Which disks may hold scratch, and which of those go into a new array. Pure functions."""

import os
import re
from collections.abc import Iterable

from slurm_scratch.config import Disks
from slurm_scratch.disks.inventory import Disk
from slurm_scratch.units import MiB, format_size

# mkfs.xfs refuses 300 MB or less.
_SMALLEST = 320 * MiB
# These are ordinary local disks as far as the kernel can tell.
_NOT_SCRATCH = {
    "a network volume": r"Amazon Elastic Block Store|MSFT NVMe Accelerator|nvme_card-pd",
    "a boot card": r"Dell ?BOSS|BOSS-N|NS204i",
}


def has_id(disk: Disk, name: str) -> bool:
    """`name` is a stable link, in full or without its directory."""
    return any(name in (link, os.path.basename(link)) for link in disk.ids)


def _matches(disk: Disk, patterns: Iterable[str]) -> bool:
    # A partition also answers to the ids of its disk.
    links = [*disk.ids, *(re.sub(r"-part\d+$", "", link) for link in disk.ids if disk.parent)]
    names = [disk.model, *links, *map(os.path.basename, links)]
    expressions = [".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns]
    return any(re.fullmatch(expression, name, re.DOTALL) for expression in expressions for name in names)


def _not_local(disk: Disk, policy: Disks) -> str | None:
    if disk.kind not in policy.kinds:
        return "not NVMe" if policy.kinds == ("nvme",) else "not in disks.kinds"
    if disk.nvme and disk.transport != "pcie":
        return f"attached over {disk.transport or 'an unknown transport'}"
    return next((what for what, models in _NOT_SCRATCH.items() if re.search(models, disk.model, re.I)), None)


def out_of_scope(disk: Disk, policy: Disks) -> str | None:
    """Why this disk is not for scratch, whatever it holds. This needs no probe."""
    # A wildcard only narrows the choice. It takes a whole name to let in another kind of disk.
    whole_names = [name for name in policy.include if "*" not in name]
    if _matches(disk, policy.exclude):
        return "in disks.exclude"
    if disk.parent:
        if not any(has_id(disk, name) for name in policy.partitions):
            return "a partition, and not in disks.partitions"
    elif policy.include and not _matches(disk, policy.include):
        return "not in disks.include"
    elif (why := _not_local(disk, policy)) and not _matches(disk, whole_names):
        return why
    if not disk.writable:
        return "read-only or zoned"
    if disk.size < _SMALLEST:
        return f"smaller than {format_size(_SMALLEST)}"
    return None


def why_unavailable(disk: Disk) -> str | None:
    if disk.probe_error:
        return f"cannot be probed: {disk.probe_error}"
    return f"busy: {disk.busy}" if disk.busy else None


def rejection(disk: Disk, policy: Disks) -> str | None:
    """Why this disk must not join a new array, or None if it may."""
    if why := out_of_scope(disk, policy) or why_unavailable(disk):
        return why
    if disk.signatures:
        return f"holds {', '.join(signature.kind for signature in disk.signatures)}"
    return None


def rank(disk: Disk, policy: Disks) -> int:
    """0 for the best of disks.kinds, and for a disk of another kind that is included by name."""
    return policy.kinds.index(disk.kind) if disk.kind in policy.kinds else 0


def _likeness(disk: Disk) -> tuple[str, int, int]:
    # Google Cloud numbers the model of each local controller: nvme_card0, nvme_card1 and so on.
    return re.sub(r"^nvme_card\d+$", "nvme_card", disk.model), disk.size, disk.sector


def why_passed_over(disk: Disk, chosen: Iterable[Disk], policy: Disks) -> str:
    if any(rank(other, policy) < rank(disk, policy) for other in chosen):
        return "of a later kind in disks.kinds"
    return "unlike the others; disks.use: all would take it"


def choose(eligible: list[Disk], policy: Disks) -> list[Disk]:
    """The named partitions, and whole disks of the best kind.

    Unless disks.use is all, the whole disks are those of one model and size that give the most space.
    """
    ordered = sorted(eligible, key=lambda disk: disk.id)
    groups: dict[object, list[Disk]] = {}
    whole = [disk for disk in ordered if not disk.parent]
    best_rank = min((rank(disk, policy) for disk in whole), default=0)
    for disk in whole:
        if rank(disk, policy) == best_rank:
            groups.setdefault("all" if policy.use == "all" else _likeness(disk), []).append(disk)
    best = max(groups.values(), key=lambda group: (sum(d.size for d in group), len(group)), default=[])
    return best + [disk for disk in ordered if disk.parent]
