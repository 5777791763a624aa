"""Faults in the filesystem at the root: its mount, a write to it, its space and its modes."""

import errno
import fcntl
import mmap
import os
import stat
import tempfile
from collections.abc import Iterator

from slurm_scratch import layout, mounts, readiness, sharing
from slurm_scratch.admin.check import fullness
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import Config
from slurm_scratch.errors import explain
from slurm_scratch.jobs import site
from slurm_scratch.jobs.rescue import retention

# The share of the check's timeout for finding out what fills the disk.
_FOR_FULLNESS = 0.7
_REMOUNT = "see dmesg, then repair or replace the disk and reboot"


def faults(config: Config, timeout: float = 1) -> Iterator[Fault]:
    root = config.root
    if refusal := readiness.refusal(config):
        yield Fault("mount", refusal, "run `scratch provision`, and `scratch devices` if that fails")
        return
    try:
        disk = os.statvfs(root)
        if disk.f_flag & os.ST_RDONLY:
            yield Fault("write", f"{root} is read-only", _REMOUNT)
            return
        if os.access(root, os.W_OK):
            _try_write(root)
        if os.geteuid() == 0:
            sharing.announce(root, site.node())
        if shared := sharing.fault(root):
            yield Fault("mount", str(shared), shared.hint or "")
        if os.geteuid() == 0 and (crowded := retention.crowding(config)):
            yield Fault("space", crowded, "see why their rescue fails with `scratch status`")
        yield from fullness.faults(config, disk, timeout * _FOR_FULLNESS)
        yield from _mode_faults(root)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.lexists(root):
            # The first prolog makes it, on whatever holds its parent.
            yield Fault.warning("mount", f"{root} does not exist", "run `scratch provision`")
        else:
            yield Fault("write", f"cannot write to {root}: {explain(error)}", _REMOUNT)
        return
    if config.quota.enabled and not {"prjquota", "pquota"} & mounts.of(root).options:
        message = f"quota.enabled is set, but {root} is not mounted with prjquota, so jobs have no limit"
        yield Fault.warning("mount", message, "unmount it, and run `scratch provision`")


def _try_write(root: str) -> None:
    """Direct I/O reaches the disk without waiting, as fsync might, for all that jobs have written."""
    state = layout.state_dir(root)
    try:
        with tempfile.TemporaryFile(buffering=0, dir=state if os.path.isdir(state) else root) as file:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                file.write(mmap.mmap(-1, 4096))  # Direct I/O needs an aligned buffer.
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                fcntl.fcntl(file, fcntl.F_SETFL, 0)
                file.write(b"probe")
                os.fsync(file.fileno())
    except OSError as error:
        if error.errno != errno.ENOSPC:  # That is a fault of space, which has a better fix.
            raise


def _mode_faults(root: str) -> Iterator[Fault]:
    found = os.stat(root)
    fix = f"chown root {root}; chmod 755 {root}"
    if not found.st_mode & stat.S_IXOTH:
        yield Fault("modes", f"{root} has {_access(found)}, so jobs cannot reach their directories", fix)
    elif found.st_uid or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        yield Fault.warning("modes", f"{root} has {_access(found)}, so a user can write to it", fix)
    # The next prolog makes those that are missing, and puts the modes right. home is the site's.
    for name, mode in layout.MODES.items():
        if name == "home" or not os.path.lexists(path := f"{root}/{name}"):
            continue
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode):
            yield Fault("modes", f"{path} is not a directory", "move it away")
        elif (found.st_uid, stat.S_IMODE(found.st_mode)) != (0, mode):
            fix = f"chown root {path}; chmod 00{mode:o} {path}"
            yield Fault.warning("modes", f"{path} has {_access(found)}", fix)


def _access(found: os.stat_result) -> str:
    return f"mode {stat.S_IMODE(found.st_mode):o} and owner {found.st_uid or 'root'}"
