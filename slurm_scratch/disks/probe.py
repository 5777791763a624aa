"""What is on each disk and who is using it, read from the disk rather than udev's cache. Needs root."""

import contextlib
import errno
import json
import os
import re
import stat
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from slurm_scratch import mounts, process
from slurm_scratch.disks.inventory import MD_MEMBER, Array, Disk, Membership, Signature
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.units import MiB

_TIMEOUT = 30


def probe(disks: list[Disk], wanted: Callable[[Disk], bool] = lambda _: True) -> list[Disk]:
    """Returns the disks. Each wanted one has its contents and users filled in, or a new `probe_error`."""
    partitioned = {disk.parent for disk in disks}
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda d: _contents(d, d.path in partitioned) if wanted(d) else d, disks))
    hidden = _hidden_users()
    hidden |= {disk.parent: hidden[disk.path] for disk in disks if disk.path in hidden}
    # One at a time: while we hold a partition, its disk looks busy.
    arrays: dict[str, Array] = {}
    return [disk if disk.probe_error else _users(disk, arrays, hidden) for disk in read]


def _contents(disk: Disk, partitioned: bool) -> Disk:
    try:
        found = signatures(disk.path) or ((Signature("partitions"),) if partitioned else ())
        disk = replace(disk, signatures=found)
        if disk.ours and found[0].kind == MD_MEMBER:
            superblock = process.run(["mdadm", "--examine", disk.path], timeout=_TIMEOUT).stdout
            disk = replace(disk, membership=parse_superblock(superblock))
    except (ScratchError, OSError, ValueError) as error:
        return replace(disk, probe_error=explain(error))
    return replace(disk, probe_error=disk.doubt)


def _users(disk: Disk, arrays: dict[str, Array], hidden: dict[str, str]) -> Disk:
    try:
        if disk.membership and len(disk.holders) == 1 and disk.holders[0].startswith("md"):
            name = disk.holders[0]
            arrays[name] = array = arrays.get(name) or _array(name, hidden)
            return replace(disk, array=array, busy=array.busy and f"in {array.path}, {array.busy}")
        return replace(disk, busy=busy(disk.path, disk.holders) or hidden.get(disk.path, ""))
    except (ScratchError, OSError, ValueError) as error:
        return replace(disk, probe_error=explain(error))


def _array(name: str, hidden: dict[str, str]) -> Array:
    path = f"/dev/{name}"
    if Path(f"/sys/block/{name}/md/array_state").read_text().strip() in ("inactive", "clear"):
        return Array(path, active=False)
    if used := busy(path) or hidden.get(path):
        return Array(path, active=True, busy=used)
    try:
        return Array(path, active=True, signatures=signatures(path))
    except OSError:  # It has lost a member since it started, and must be put together again.
        return Array(path, active=False)


def signatures(path: str) -> tuple[Signature, ...]:
    """Every filesystem, partition table and volume header that libblkid knows."""
    command = ["wipefs", "--no-act", "--json", "--output=TYPE,LABEL", path]
    listed = json.loads(process.run(command, timeout=_TIMEOUT).stdout.strip() or "{}").get("signatures", [])
    if not listed:
        # libblkid also finds nothing on a disk that it cannot read.
        with open(path, "rb") as device:
            device.read(MiB)
            device.seek(max(0, device.seek(0, os.SEEK_END) - MiB))
            device.read(MiB)
    return tuple(dict.fromkeys(Signature(item["type"], item["label"] or "") for item in listed))


def busy(path: str, holders: tuple[str, ...] = ()) -> str:
    """Who has the device, if anyone. O_EXCL sees mounts in any namespace, swap, LVM, LUKS and md."""
    if holders:
        return f"held by {', '.join(holders)}"
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        mounted = mounts.on_device(os.stat(path).st_rdev)
        return f"mounted at {mounted[0].point}" if mounted else "in use"
    return ""


def _hidden_users() -> dict[str, str]:
    """By path, the users that O_EXCL cannot see: loop devices, and writers such as a virtual machine."""
    users = {}
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            users[os.fsdecode(backing.read_bytes()).rstrip("\n")] = f"held by {backing.parent.parent.name}"
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                # Following the link could hang on a dead file server. Its own mode says how it was opened.
                with contextlib.suppress(OSError):
                    if os.lstat(link := f"/proc/{pid}/fd/{number}").st_mode & stat.S_IWUSR:
                        users[os.readlink(link)] = f"open for writing in process {pid}"
    return users


def parse_superblock(text: str) -> Membership:
    """`text` is the plain output of `mdadm --examine`, since its --export form leaves out the slot."""
    fields = dict(re.findall(r"^ *(\w[\w ]*?) : (.*)$", text, re.MULTILINE))
    if fields.get("Raid Level") not in ("raid0", "raid1", "raid10") or "Array UUID" not in fields:
        raise ValueError("its md superblock is not one that provisioning writes")
    slot = re.fullmatch(r"Active device (\d+)", fields.get("Device Role", ""))
    return Membership(
        uuid=fields["Array UUID"],
        level=int(fields["Raid Level"].removeprefix("raid")),
        count=int(fields.get("Raid Devices", "")),
        slot=int(slot[1]) if slot else None,
    )
