"""How provisioning tells the prolog whether this node may take jobs.

The outcome is kept under /run, so it speaks for this boot only. No plan depends on it: what
provisioning knows of an array comes from the disks.
"""

from __future__ import annotations

import os

from slurm_scratch import mounts
from slurm_scratch.lean import TYPE_CHECKING

if TYPE_CHECKING:  # Hooks import this.
    from typing import Literal

    from slurm_scratch.config import Config

    # mounted: a filesystem must be mounted at the root. plain: the root is an ordinary directory.
    Outcome = Literal["working", "failed", "mounted", "plain"]

OUTCOME_FILE = "/run/slurm-scratch/provision"
# `scratch install --provision-at-boot` makes this link.
BOOT_UNIT_LINK = "/etc/systemd/system/multi-user.target.wants/slurm-scratch-provision.service"


def report(outcome: Outcome, reason: str = "") -> None:
    os.makedirs(os.path.dirname(OUTCOME_FILE), 0o755, exist_ok=True)
    with open(f"{OUTCOME_FILE}.new", "w", encoding="utf-8", errors="backslashreplace") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(f"{outcome} {reason}")
    os.replace(file.name, OUTCOME_FILE)


def reported() -> tuple[str, str]:
    """This boot's latest outcome, which is "none" before the first, and its reason."""
    try:
        with open(OUTCOME_FILE, encoding="utf-8") as file:
            outcome, _, reason = file.read().partition(" ")
    except FileNotFoundError:
        return "none", ""
    return outcome, reason


def is_mount_point(path: str) -> bool:
    """Unlike os.path.ismount, this sees a bind mount from the same filesystem."""
    wanted = os.path.realpath(path)
    return wanted in mounts.points()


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
        return None
    return f"{config.root} is not mounted ({why})"
