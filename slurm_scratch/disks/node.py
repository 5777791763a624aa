"""Looks at the node before a plan is made. Nothing here changes it."""

import contextlib
import os
import re
from pathlib import Path

from slurm_scratch import layout, process, readiness, roster
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config, host
from slurm_scratch.disks import inventory
from slurm_scratch.disks.choice import out_of_scope
from slurm_scratch.disks.plan import PARALLELCLUSTER_SCRIPT, Node
from slurm_scratch.disks.probe import probe
from slurm_scratch.errors import ScratchError

# The kernel gives the first PID namespace this fixed inode number.
_HOST_PID_NAMESPACE = 0xEFFFFFFC


def require_real_node() -> None:
    """An image build sees the disks of the machine that builds it."""
    if os.geteuid() != 0:
        raise ScratchError("provisioning needs root, even for a dry run", "run it with sudo")
    try:
        confined = (
            os.stat("/proc/self/ns/pid").st_ino != _HOST_PID_NAMESPACE
            or _identity("/") != _identity("/proc/1/root")
            or not os.path.exists("/run/udev/control")
        )
    except OSError:
        confined = True
    if confined:
        raise ScratchError(
            "will not provision in a chroot, a container or a private mount namespace, or without udev",
            "in a node image, run `scratch install --provision-at-boot` instead",
        )


def _identity(directory: str) -> tuple[int, list[str]]:
    """The directory's inode, and its mount's id, which differs in a bind mount or another namespace."""
    descriptor = os.open(directory, os.O_PATH)
    try:
        details = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
        return os.fstat(descriptor).st_ino, [line for line in details if line.startswith("mnt_id:")]
    finally:
        os.close(descriptor)


def settle() -> None:
    """Wait for udev, which opens each disk that changes, and assembles arrays."""
    # Another device may be what keeps udev busy, so a timeout is no failure.
    with contextlib.suppress(ScratchError):
        process.run(["udevadm", "settle", "--timeout=30"], timeout=40)


def observe(config: Config) -> Node:
    settle()
    # Only candidates are opened, so that a dead network volume cannot hold up the boot.
    disks = probe(inventory.listing(), lambda disk: not out_of_scope(disk, config.disks))
    mounted = readiness.is_mount_point(config.root)
    our_kinds = {found.kind for disk in disks if disk.ours for found in (disk.array or disk).signatures}
    return Node(
        disks=tuple(disks),
        root_mounted=mounted,
        root_data="" if mounted else data_below(config.root) or running_job(config.root),
        md_devices=frozenset(name for name in os.listdir("/sys/block") if name.startswith("md")),
        parallelcluster=_has_parallelcluster(),
        lacks_ext4_quotas="ext4" in {config.disks.filesystem, *our_kinds} and _lacks_module("quota_v2"),
        remembered=_remembered(config.root),
    )


def _remembered(root: str) -> tuple[roster.Member, ...]:
    known = roster.load(root)
    return known.members if known and known.host in ("", host()) else ()


def _has_parallelcluster() -> bool:
    try:
        return b"pvcreate" in Path(PARALLELCLUSTER_SCRIPT).read_bytes()
    except FileNotFoundError:
        return False


def _lacks_module(name: str) -> bool:
    """A kernel that came with no list of its modules may have this one built in."""
    if os.path.isdir(f"/sys/module/{name}") or not os.path.isdir(f"/lib/modules/{os.uname().release}"):
        return False
    tried = process.run(["modprobe", "--dry-run", "--verbose", name], timeout=30, check=False)
    # A dry run trusts its index, and hardening guides turn a module off with `install NAME /bin/true`.
    files = re.findall(r"^insmod (\S+)", tried.stdout, re.MULTILINE)
    is_off = re.search(r"^install \S*\b(true|false)\b", tried.stdout, re.MULTILINE)
    return bool(tried.returncode or is_off) or not all(map(os.path.exists, files))


def data_below(root: str) -> str:
    """The first file below `root`, if any. A boot without disks leaves directories and our own state."""
    if not os.path.isdir(root):
        return root if os.path.lexists(root) else ""
    state = layout.state_dir(root)
    ignored = {f"{root}/.job", *(f"{state}/{name}" for name in ("trash", "users", "leases"))}
    pending, device = [root], os.stat(root).st_dev
    while pending:
        directory = pending.pop()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    found = entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False) and found.st_dev == device:
                        if entry.path not in ignored:
                            pending.append(entry.path)
                    elif state not in (directory, os.path.dirname(directory)):
                        return entry.path
        except OSError:
            return directory
    return ""


def running_job(root: str) -> str:
    """A job needs its directory even while that is empty. The prolog's records hold the boot's id."""
    boot = boot_id().encode()
    for record in Path(layout.state_dir(root)).glob("jobs/[!.]*"):
        with contextlib.suppress(FileNotFoundError):
            if boot in record.read_bytes():
                return f"the directory of job {record.name}"
    return ""
