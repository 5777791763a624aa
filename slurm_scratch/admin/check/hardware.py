"""Faults in md arrays and NVMe disks: all of the node's, since a node needs its system disk too."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from slurm_scratch.admin.fault import Fault
from slurm_scratch.roster import attribute, pci_place

# From linux/nvme_ioctl.h, and the NVMe base specification's SMART / Health Information log page.
_ADMIN_COMMAND = 0xC0484E41
_GET_LOG_PAGE, _HEALTH_PAGE, _HEALTH_PAGE_SIZE, _ALL_NAMESPACES = 0x02, 0x02, 512, 0xFFFFFFFF
_CRITICAL_WARNING, _PERCENTAGE_USED = 0, 5
_WARNING_BITS = (
    "few spare blocks",
    "temperature out of range",
    "reliability degraded",
    "media read-only",
    "power-loss protection failed",
    "persistent memory read-only",
)
_TEMPERATURE = 0b10


def array_faults(sys: Path = Path("/sys")) -> Iterator[Fault]:
    for md in sorted(sys.glob("block/md*/md")):
        if fault := _array_fault(md):
            yield fault


def _array_fault(md: Path) -> Fault | None:
    device, state = f"/dev/{md.parent.name}", attribute(md / "array_state")
    members = sorted(md.glob("dev-*"))
    # The container of a firmware RAID set is always inactive. The volumes in it are "external:/md127/0".
    if not members or attribute(md / "metadata_version") in ("external:imsm", "external:ddf"):
        return None
    detail = f"see `mdadm --detail {device}`"
    if state == "inactive":
        names = ", ".join(member.name.removeprefix("dev-") for member in members)
        message = f"{device} is inactive: a member is missing, and it has only {names}"
        # Nothing runs on such an array. If jobs need it, the missing mount is the critical fault.
        return Fault.warning("array", message, f"{detail}, and put the disk back or rebuild the array")
    # RAID0 never marks a member faulty, but the link to a disk that has gone leads nowhere.
    lost = [
        member.name.removeprefix("dev-")
        for member in members
        if "faulty" in attribute(member / "state") or not (member / "block").exists()
    ]
    which = f" ({', '.join(lost)})" if lost else ""
    name = f"{device} ({attribute(md / 'level')})"
    if short := int(attribute(md / "degraded") or 0):
        total = attribute(md / "raid_disks").partition(" ")[0]
        message = f"{name} is degraded: {short} of {total} members failed or missing{which}"
        if attribute(md / "sync_action") == "recover":
            return Fault.warning("array", f"{message}, and is rebuilding", "wait; see /proc/mdstat")
        return Fault("array", message, f"{detail}, replace the disk, and add it with `mdadm {device} --add`")
    if state == "broken" or (lost and not (md / "degraded").exists()):
        return Fault("array", f"{name} has lost a member{which}", f"{detail}, replace the disk, and reboot")
    return None


def nvme_faults(max_wear: int, sys: Path = Path("/sys")) -> Iterator[Fault]:
    for controller in sorted(sys.glob("class/nvme/nvme*")):
        if attribute(controller / "transport") != "pcie":
            continue
        model, serial = attribute(controller / "model"), attribute(controller / "serial")
        _, slot = pci_place(controller)
        name = f"{controller.name} ({model}, {f'slot {slot}, ' if slot else ''}serial {serial})"
        state = attribute(controller / "state")
        if state == "dead":
            yield Fault("nvme", f"{name} is dead", "see dmesg, and replace the disk")
        elif state == "live" and (page := _health_page(f"/dev/{controller.name}")):
            yield from health_page_faults(name, page, max_wear)


def health_page_faults(name: str, page: bytes, max_wear: int) -> Iterator[Fault]:
    warnings, wear = page[_CRITICAL_WARNING], page[_PERCENTAGE_USED]
    if warnings:
        named = ", ".join(text for bit, text in enumerate(_WARNING_BITS) if warnings >> bit & 1)
        fix = "check the node's cooling" if warnings == _TEMPERATURE else "replace the disk"
        yield Fault("nvme", f"{name} has a critical warning: {named or hex(warnings)}", fix)
    if wear >= max_wear:
        # Disks that were bought together wear out together.
        fix = "plan to replace it, or raise health.max_wear"
        yield Fault.warning("nvme", f"{name} has used {wear}% of its rated life", fix)


def _health_page(device: str) -> bytes | None:
    """None where the page cannot be read: by a user, in a container, or from some virtual disks."""
    page = ctypes.create_string_buffer(_HEALTH_PAGE_SIZE)
    which = (_HEALTH_PAGE_SIZE // 4 - 1) << 16 | _HEALTH_PAGE
    fields = (_GET_LOG_PAGE, _ALL_NAMESPACES, ctypes.addressof(page), _HEALTH_PAGE_SIZE, which)
    # No timeout of our own: when a command outlasts one, the kernel resets the controller.
    command = bytearray(struct.pack("=B3xI16xQ4xII28x", *fields))
    try:
        descriptor = os.open(device, os.O_RDONLY)
        try:
            return None if fcntl.ioctl(descriptor, _ADMIN_COMMAND, command) else page.raw
        finally:
            os.close(descriptor)
    except OSError:
        return None
