"""The kernel's project quotas, on XFS or ext4. See quotactl(2) and ioctl_xfs_fsgetxattr(2)."""

import ctypes
import errno
import fcntl
import os
import struct

from slurm_scratch import mounts
from slurm_scratch.jobs.tree import Directory, Size

_Q_GETQUOTA, _Q_SETQUOTA, _PRJQUOTA, _QIF_LIMITS = 0x800007, 0x800008, 2, 5
# struct if_dqblk: hard, soft and used for space, the same for inodes, two times, and the valid fields.
# Limits of space are in KiB, and its use in bytes.
_DQBLK = struct.Struct("8QI4x")
# struct fsxattr: flags, extent size, extents, project id, and more that we keep as it is.
_FSXATTR = struct.Struct("4I12s")
_PROJINHERIT = 0x200
# The direction bits of an ioctl's number are laid out differently on POWER.
_READ, _WRITE = (1 << 30, 1 << 31) if os.uname().machine.startswith("ppc") else (1 << 31, 1 << 30)
_FSGETXATTR, _FSSETXATTR = _READ | 0x1C581F, _WRITE | 0x1C5820


def usage(root: str, project: int) -> Size:
    try:
        answer = _quotactl(_Q_GETQUOTA, root, project, bytes(_DQBLK.size))
    except FileNotFoundError:  # How XFS says that the project has no use and no limit.
        return Size(0, 0)
    _, _, space, _, _, inodes, *_ = _DQBLK.unpack(answer)
    return Size(space, inodes)


def set_limit(root: str, project: int, size: int, inodes: int) -> None:
    """A `size` or `inodes` of 0 means no limit."""
    kib = (size + 1023) // 1024
    _quotactl(_Q_SETQUOTA, root, project, _DQBLK.pack(kib, 0, 0, inodes, 0, 0, 0, 0, _QIF_LIMITS))


def assign(directory: Directory, project: int) -> None:
    """Charge all that is made below `directory` from now on to `project`, or with 0 to none."""
    attributes = fcntl.ioctl(directory.fd, _FSGETXATTR, bytes(_FSXATTR.size))
    flags, extent, extents, _, rest = _FSXATTR.unpack(attributes)
    flags = flags | _PROJINHERIT if project else flags & ~_PROJINHERIT
    fcntl.ioctl(directory.fd, _FSSETXATTR, _FSXATTR.pack(flags, extent, extents, project, rest))


def _quotactl(command: int, root: str, project: int, argument: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(argument, len(argument))
    if ctypes.CDLL(None, use_errno=True).quotactl(command << 8 | _PRJQUOTA, _device(root), project, buffer):
        number = ctypes.get_errno()
        if number in (errno.ESRCH, errno.ENOSYS, errno.ENOTBLK, errno.EINVAL):
            raise not_enforced(root)
        raise OSError(number, os.strerror(number))
    return buffer.raw


def not_enforced(root: str) -> OSError:
    return OSError(errno.ENOTSUP, f"{root} is not mounted with prjquota")


def _device(root: str) -> bytes:
    for mount in mounts.on_device(os.stat(root).st_dev):
        if os.path.exists(mount.source):
            return os.fsencode(mount.source)
    raise not_enforced(root)
