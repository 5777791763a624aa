"""Whether this node may take jobs: what provisioning says, and whether the root is on its own disk.

The outcome is kept under /run, so it speaks for this boot only. No plan depends on it: what
provisioning knows of an array comes from the disks.
"""

import os

from slurm_scratch import mounts
from slurm_scratch.config import Config
from slurm_scratch.lean import NamedTuple, suppress

OUTCOME_FILE = "/run/slurm-scratch/provision"
# `scratch install --provision-at-boot` makes this link.
BOOT_UNIT_LINK = "/etc/systemd/system/multi-user.target.wants/slurm-scratch-provision.service"
FSTAB = "/etc/fstab"
# A symlink for each host, since hosts may share /var/lib, to the mount that held the root for its last job.
MOUNT_LINKS = "/var/lib/slurm-scratch/mounts"


class Report(NamedTuple):
    # none, until the first report; working; failed; mounted; or plain, if the root is an ordinary directory.
    outcome: str
    reason: str


def report(outcome: str, reason: str = "") -> None:
    os.makedirs(os.path.dirname(OUTCOME_FILE), 0o755, exist_ok=True)
    with open(f"{OUTCOME_FILE}.new", "w", encoding="utf-8", errors="backslashreplace") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(f"{outcome} {reason}")
    os.replace(file.name, OUTCOME_FILE)


def reported() -> Report:
    try:
        with open(OUTCOME_FILE, encoding="utf-8") as file:
            outcome, _, reason = file.read().partition(" ")
    except FileNotFoundError:
        return Report("none", "")
    return Report(outcome, reason)


def is_mount_point(path: str) -> bool:
    """Unlike os.path.ismount, this sees a bind mount from the same filesystem."""
    return os.path.realpath(path) in mounts.points()


def refusal(config: Config) -> str | None:
    """Why a job's scratch would land on the wrong disk, or None if the root is fit for use."""
    if is_mount_point(config.root):
        return None
    outcome, reason = reported()
    if outcome == "failed":
        why = f"provisioning failed: {reason}"
    elif outcome == "working":
        why = "provisioning has not finished"
    elif outcome == "mounted":
        why = "it was unmounted after provisioning"
    elif config.disks.expect:
        why = f"disks.expect is {config.disks.expect}"
    elif outcome == "none" and os.path.lexists(BOOT_UNIT_LINK):
        why = "provisioning has not run since boot"
    else:
        return _missing_mount(config.root)
    return f"{config.root} is not mounted ({why})"


def remember_mount(root: str) -> None:
    """Note which mount holds `root`. If that mount went missing, later jobs would fill the disk below it."""
    point, link = mounts.holding(root), _mount_link()
    if point != _remembered_mount():
        with suppress(OSError):
            os.makedirs(MOUNT_LINKS, 0o755, exist_ok=True)
            os.chmod(MOUNT_LINKS, 0o755)
            with suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(point, link)


def _mount_link() -> str:
    return f"{MOUNT_LINKS}/{os.uname().nodename}"


def _remembered_mount() -> str:
    with suppress(OSError):
        return os.readlink(_mount_link())
    return "/"


def _missing_mount(root: str) -> str | None:
    real, holder = os.path.realpath(root), mounts.holding(root)
    expected = dict.fromkeys(mounts.at_boot(FSTAB), f"{FSTAB} lists it")
    expected.setdefault(
        _remembered_mount(), f"jobs have used it; if it is gone for good, delete {_mount_link()}"
    )
    for point, why in expected.items():
        # A mount point above `holder` does not matter, since `holder` hides it.
        if len(point) > len(holder) and mounts.is_below(real, point):
            return f"{point} is not mounted ({why})"
    parent = os.path.dirname(real)
    if os.path.exists(real) or parent == holder:
        return None
    if not os.path.isdir(parent) or not os.listdir(parent):
        return f"{parent} is not mounted (it is missing or empty; if it needs no mount, make {real})"
    return None
