"""Notes which disks are under the root while they can still be asked, and names those that have gone."""

import os

from slurm_scratch import config, roster
from slurm_scratch.boot import boot_id
from slurm_scratch.disks import inventory
from slurm_scratch.errors import explain
from slurm_scratch.roster import Member, Roster
from slurm_scratch.text import say


def remember(root: str, *, is_new: bool) -> None:
    """Note the root's disks after provisioning has succeeded. `is_new` says that it made the filesystem."""
    before, device = roster.load(root), roster.mounted_device(root)
    is_same_mount = before and (before.boot, before.device) == (boot_id(), device) and not is_new
    if before and is_same_mount and roster.failed(before).is_lost:
        return
    members, wanted = _under(device) if device else ([], 0)
    links, numbers = {m.link for m in members}, {m.number for m in members}
    try:
        if before and not is_new and any(m.link in links for m in before.members):
            if len(members) < wanted:  # A mirror that lacks a disk.
                members += [m for m in before.members if m.link not in links and m.number not in numbers]
        else:
            if before:
                _say_what_went(before, [m for m in before.members if not os.path.exists(m.link)])
            roster.forget("jobs")
        if device and members:
            roster.save(Roster(root, boot_id(), device, tuple(members), config.host()))
        else:
            roster.forget("disks")
    except OSError as error:
        hint = "`scratch check` cannot name a dead disk"
        say(f"cannot write in {roster.DIRECTORY}: {explain(error)}", hint)


def name_missing(root: str) -> None:
    """Name the disks that have gone, after provisioning has failed."""
    if (known := roster.load(root)) and (missing := roster.failed(known).disks):
        _say_what_went(known, missing)


def _say_what_went(known: Roster, missing: list[Member]) -> None:
    for member in missing:
        say(f"{known.root} had a disk that is now missing: {member}")
    jobs, listed = roster.load_jobs()
    if jobs:
        say(f"{known.root} had these {roster.describe_jobs(jobs, listed)}")


def _under(device: int) -> tuple[list[Member], int]:
    """The disks that hold a filesystem, and how many there should be."""
    top = roster.sysfs(device).resolve()
    places = {
        member.name.removeprefix("dev-"): roster.attribute(member / "slot") for member in top.glob("md/dev-*")
    } or {top.name: "0"}
    members = []
    for disk in inventory.listing():
        if (place := places.get(os.path.basename(disk.path))) is not None and disk.ids:
            number = int(place) + 1 if place.isdecimal() else None
            members.append(Member(number, disk.ids[0], disk.model, disk.serial, disk.address, disk.slot))
    return members, int(roster.attribute(top / "md/raid_disks").partition(" ")[0] or 1)
