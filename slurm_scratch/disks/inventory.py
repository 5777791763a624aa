"""The node's disks and partitions as udev and sysfs know them. Nothing here opens a disk: see `probe`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyudev

from slurm_scratch.errors import ScratchError
from slurm_scratch.roster import attribute, pci_place
from slurm_scratch.text import by_numbers

ARRAY_NAME = "slurm-scratch"
# XFS allows 12 characters. A filesystem takes LABEL only once mkfs has finished.
LABEL, UNFINISHED_LABEL = "slurmscratch", "slurmscr-new"
MD_MEMBER = "linux_raid_member"
NOT_PROBED = "not probed"

_NOT_HARDWARE = re.compile(r"(loop|ram|zram|dm-|md|sr|fd)[\d_]")
_STABLE_LINKS = ("/dev/disk/by-id", "/dev/disk/by-partuuid", "/dev/disk/by-partlabel", "/dev/disk/by-path")
_PROPERTIES = ("DEVNAME", "DEVLINKS", "ID_BUS", "ID_PATH", "ID_MODEL_ENC", "ID_SERIAL_SHORT")
_NAMING = ("device/model", "device/serial", "serial")
_QUEUE = ("queue/logical_block_size", "queue/zoned", "queue/rotational")


@dataclass(frozen=True)
class Signature:
    kind: str
    label: str = ""


@dataclass(frozen=True)
class Membership:
    """What the md superblock on one of our disks says. `slot` counts from 0; a spare has none."""

    uuid: str
    level: int
    count: int
    slot: int | None


@dataclass(frozen=True)
class Array:
    """An md device that has claimed one of our disks."""

    path: str
    active: bool
    busy: str = ""
    signatures: tuple[Signature, ...] = ()


@dataclass(frozen=True)
class Disk:
    path: str
    ids: tuple[str, ...]  # Links under /dev/disk that outlast a reboot, the most readable first.
    model: str
    serial: str
    size: int
    sector: int
    nvme: bool
    transport: str
    parent: str = ""  # The disk that a partition is on.
    writable: bool = True
    rotates: bool = False
    # Of an NVMe disk: its PCI address, and the firmware's name for the slot there.
    address: str = ""
    slot: str = ""
    holders: tuple[str, ...] = ()
    looks_used: bool = False  # By udev's cache, which is good enough only for advice.
    doubt: str = ""  # Why a probe of this device would not be the whole truth about the disk.
    # The rest comes from `probe`.
    probe_error: str = NOT_PROBED
    busy: str = ""
    signatures: tuple[Signature, ...] = ()
    membership: Membership | None = None
    array: Array | None = None

    @property
    def id(self) -> str:
        return os.path.basename(self.ids[0]) if self.ids else self.path

    @property
    def kind(self) -> str:
        """The disk's name in disks.kinds, or empty if it is of none of those kinds."""
        if self.nvme:
            return "nvme"
        if self.transport != "ata":
            return ""
        return "sata-hdd" if self.rotates else "sata-ssd"

    @property
    def ours(self) -> bool:
        """Whether provisioning made all that is on this disk."""
        return bool(self.signatures) and all(map(_made_by_us, self.signatures))


def _made_by_us(signature: Signature) -> bool:
    if signature.kind == MD_MEMBER:
        return signature.label.rpartition(":")[2] == ARRAY_NAME
    return signature.kind in ("xfs", "ext4") and signature.label in (LABEL, UNFINISHED_LABEL)


def listing() -> list[Disk]:
    return from_records(records())


def records() -> list[dict[str, Any]]:
    """The raw facts about each block device, in a form that can be saved as JSON."""
    try:
        devices = list(pyudev.Context().list_devices(subsystem="block"))
    except ImportError:
        raise ScratchError("libudev is not installed", "install udev") from None
    return [_record(device) for device in devices if not _NOT_HARDWARE.match(device.sys_name)]


def _record(device: Any) -> dict[str, Any]:
    own = Path(device.sys_path)
    disk = own.parent if device.device_type == "partition" else own
    # With native multipath, "device" is the subsystem, and each controller in it has a transport.
    transports = [*disk.glob("device/transport"), *disk.glob("device/nvme*/transport")]
    controllers = sorted([*disk.glob("device/address"), *disk.glob("device/nvme*/address")])
    address, slot = pci_place(controllers[0].parent) if controllers else ("", "")
    return {
        "address": address,
        "slot": slot,
        "name": device.sys_name,
        "disk": disk.name,
        "contents": device.properties.get("ID_FS_TYPE") or device.properties.get("ID_PART_TABLE_TYPE", ""),
        "pending": not device.is_initialized,
        "transports": sorted({attribute(path) for path in transports}),
        "holders": sorted(path.name for path in own.glob("holders/*")),
        **{name: device.properties.get(name, "") for name in _PROPERTIES},
        **{name: attribute(own / name) for name in ("size", "ro", "hidden", "wwid")},
        **{name: attribute(disk / name) for name in (*_NAMING, *_QUEUE)},
    }


def from_records(found: list[dict[str, Any]]) -> list[Disk]:
    """One Disk for each namespace, disk or partition. The paths of a multipath disk are hidden."""
    usable = [r for r in found if r.get("DEVNAME") and r.get("hidden") != "1" and int(r.get("size") or 0)]
    disks = [_describe(record, usable) for record in usable]
    return sorted(disks, key=lambda disk: by_numbers(disk.path))


def _describe(record: dict[str, Any], everything: list[dict[str, Any]]) -> Disk:
    def text(name: str) -> str:
        return str(record.get(name, "")).strip()

    # sysfs cuts a SATA disk's model to 16 characters; udev has all of it.
    model = text("ID_MODEL_ENC").replace("\\x20", " ").strip() or text("device/model")
    serial = text("device/serial") or text("ID_SERIAL_SHORT") or text("serial")
    # The namespaces of one NVMe disk all claim the link that is made of its model and serial.
    shared = {link for other in everything if other is not record for link in other["DEVLINKS"].split()}
    ids = [link for link in text("DEVLINKS").split() if os.path.dirname(link) in _STABLE_LINKS]
    ids.sort(key=lambda link: (link in shared, "/by-id/" not in link, serial not in link, len(link), link))
    # udev calls a disk ATA even if it is in a USB enclosure.
    bus = "usb" if "-usb" in text("ID_PATH") else text("ID_BUS")
    return Disk(
        path=record["DEVNAME"],
        ids=tuple(ids),
        model=model,
        serial=serial,
        size=int(record["size"]) * 512,  # Whatever the sector size.
        sector=int(text("queue/logical_block_size") or 512),
        nvme=record["disk"].startswith("nvme"),
        transport="+".join(record.get("transports", ())) or bus,
        parent=f"/dev/{record['disk']}" if record["disk"] != record["name"] else "",
        writable=text("ro") != "1" and text("queue/zoned") in ("", "none"),
        rotates=text("queue/rotational") == "1",
        address=text("address"),
        slot=text("slot"),
        holders=tuple(record.get("holders", ())),
        looks_used=bool(text("contents")),
        doubt=_doubt(record, everything),
    )


def _doubt(record: dict[str, Any], everything: list[dict[str, Any]]) -> str:
    if record.get("pending"):  # It has no ids yet, so disks.exclude could miss it.
        return "udev has not named it yet"
    # Without native multipath, each path is a device of its own, and looks idle while another is in use.
    names = {r["name"]: (r["wwid"], r.get("device/serial")) for r in everything if r.get("wwid")}
    for other, name in names.items():
        if other != record["disk"] and name == names.get(record["disk"]):
            return f"/dev/{other} is the same disk, and nvme_core.multipath is off"
    return ""
