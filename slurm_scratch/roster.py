"""What must still be known once a scratch disk has died, and so is kept on the system disk.

disks.json   the disks under the root, written by provisioning: md records no serial numbers
jobs.json    the jobs that are running or parked there, written by each sweep
"""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from slurm_scratch import mounts
from slurm_scratch.boot import boot_id

DIRECTORY = Path("/var/lib/slurm-scratch")
FORMAT = 1
SYS = Path("/sys")
# How `describe_jobs` begins.
JOBS_ON_IT = "jobs on it"


@dataclass(frozen=True)
class Member:
    # Its place in the array, from 1. A spare has none.
    number: int | None
    link: str
    model: str
    serial: str
    # The PCI address, and the firmware's name for the slot at that address.
    address: str
    slot: str

    def __str__(self) -> str:
        known = {"serial": self.serial, "slot": self.slot, "PCI address": self.address}
        details = [f"{name} {value}" for name, value in known.items() if value]
        return ", ".join([self.model or os.path.basename(self.link), *details])


@dataclass(frozen=True)
class Roster:
    root: str
    boot: str
    # The number of the device that was mounted at the root in that boot.
    device: int
    members: tuple[Member, ...]
    # An image that is made from a node takes this file with it.
    host: str = ""


@dataclass(frozen=True)
class Holder:
    state: Literal["running", "parked"]
    job: str
    user: str


def attribute(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # Attributes differ between kinds of device, and go when a device does.
        return ""


def mounted_device(root: str) -> int | None:
    """From the mount table, since a stat fails on a filesystem that has shut down."""
    point = os.path.realpath(root)
    devices = [mount.device for mount in mounts.read_all() if mount.point == point]
    return devices[-1] if devices else None


def sysfs(device: int) -> Path:
    return SYS / f"dev/block/{os.major(device)}:{os.minor(device)}"


def pci_place(controller: Path) -> tuple[str, str]:
    """An NVMe controller's address, and its slot if the firmware names one."""
    address = attribute(controller / "address")
    for slot in sorted(SYS.glob("bus/pci/slots/*")) if address else ():
        if attribute(slot / "address") == address.rpartition(".")[0]:
            return address, slot.name
    return address, ""


class Failure(NamedTuple):
    # The members that no longer work, and whether the data is out of reach without them.
    disks: list[Member]
    is_lost: bool


def _has_size(disk: Path) -> bool:
    """A disk whose controller has died may stay listed, with no size."""
    return attribute(disk / "size") not in ("", "0")


def failed(roster: Roster) -> Failure:
    device = mounted_device(roster.root)
    if device is not None and (boot_id(), device) != (roster.boot, roster.device):
        return Failure([], False)  # Someone has mounted something else there.
    names = {member: os.path.basename(os.path.realpath(member.link)) for member in roster.members}
    gone = [member for member, name in names.items() if not _has_size(SYS / "class/block" / name)]
    if device is None or not (md := sysfs(device) / "md").is_dir():
        return Failure(gone, bool(gone))
    working = {
        member.name.removeprefix("dev-")
        for member in md.glob("dev-*")
        if "faulty" not in attribute(member / "state") and _has_size(member / "block")
    }
    if len(working) >= int(attribute(md / "raid_disks").partition(" ")[0] or 0):
        return Failure([], False)  # A mirror may have been given another disk by hand.
    is_lost = not (md / "degraded").exists() or not working or attribute(md / "array_state") == "broken"
    return Failure([member for member in names if names[member] not in working], is_lost)


def load(root: str) -> Roster | None:
    with contextlib.suppress(KeyError, TypeError):
        if (fields := _read("disks"))["root"] == root:
            members = tuple(Member(**member) for member in fields["members"])
            return Roster(root, fields["boot"], fields["device"], members, fields.get("host", ""))
    return None


def save(roster: Roster) -> None:
    _write("disks", asdict(roster))


def load_jobs() -> tuple[list[Holder], float | None]:
    """The jobs on the scratch disk, and when they were last listed."""
    with contextlib.suppress(KeyError, TypeError):
        fields = _read("jobs")
        return [Holder(**job) for job in fields["jobs"]], fields["time"]
    return [], None


def save_jobs(jobs: list[Holder], listed: float | None) -> None:
    _write("jobs", {"time": listed, "jobs": [asdict(job) for job in jobs]})


def forget(name: Literal["disks", "jobs"]) -> None:
    (DIRECTORY / f"{name}.json").unlink(missing_ok=True)


def describe_jobs(jobs: list[Holder], listed: float | None, most: int | None = None) -> str:
    groups = []
    for state in ("running", "parked"):
        if named := [f"{job.job} ({job.user})" for job in jobs if job.state == state]:
            more = f" and {len(named) - most} more" if most and len(named) > most else ""
            groups.append(f"{state}: {', '.join(named[:most])}{more}")
    when = time.strftime(" as of %Y-%m-%d %H:%M", time.localtime(listed)) if listed else ""
    return f"{JOBS_ON_IT}{when}: {'; '.join(groups) or ('none' if listed else 'not known')}"


def _read(name: str) -> dict[str, Any]:
    """A file's fields, or none if the file is missing, damaged or from a later release."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        fields: dict[str, Any] = json.loads((DIRECTORY / f"{name}.json").read_bytes())
        if fields["format"] <= FORMAT:
            return fields
    return {}


def _write(name: str, fields: dict[str, Any]) -> None:
    os.makedirs(DIRECTORY, 0o755, exist_ok=True)
    new = DIRECTORY / f".{name}.{os.getpid()}"
    try:
        with open(new, "w", encoding="utf-8") as file:
            # Who ran what is for root alone.
            os.fchmod(file.fileno(), 0o600 if name == "jobs" else 0o644)
            print(json.dumps({"format": FORMAT, **fields}), file=file, flush=True)
            os.fsync(file.fileno())
        os.replace(new, DIRECTORY / f"{name}.json")
    finally:
        new.unlink(missing_ok=True)
