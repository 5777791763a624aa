"""Gives a result the access that it would have had if COMMAND had written it at DEST."""

import contextlib
import os
import stat
from typing import NamedTuple

from slurm_scratch.staging.files.descriptors import if_supported

_ACCESS, _DEFAULT, _NFS4 = "system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl"
# On Lustre, a file takes its striping from the directory in which it is created.
_STRIPING = "lustre.lov"
_READ_WRITE, _RUN = 0o666, 0o111


class Access(NamedTuple):
    mode: int
    group: int
    # The name and value of each extended attribute that decides access or striping.
    acls: tuple[tuple[str, bytes], ...]

    @property
    def has_default_acl(self) -> bool:
        return any(name == _DEFAULT for name, _ in self.acls)


def of(path: bytes | int, found: os.stat_result) -> Access:
    acls = []
    for name in (_ACCESS, _NFS4, _DEFAULT, _STRIPING) if stat.S_ISDIR(found.st_mode) else (_ACCESS, _NFS4):
        with contextlib.suppress(OSError):
            acls.append((name, os.getxattr(path, name)))
    return Access(stat.S_IMODE(found.st_mode), found.st_gid, tuple(acls))


def give(path: bytes | int, wanted: Access) -> None:
    now, mode = of(path, os.stat(path)), wanted.mode
    if now == wanted:
        return
    if now.group != wanted.group:
        try:
            os.chown(path, -1, wanted.group)
        except OSError:  # We are not in that group, and ours gets no more than anyone.
            mode = mode & ~0o2070 | (mode & 0o007) << 3
    for name, _ in set(now.acls) - set(wanted.acls):
        with contextlib.suppress(OSError):
            os.removexattr(path, name)
    for name, value in set(wanted.acls) - set(now.acls):
        with contextlib.suppress(OSError) if name == _STRIPING else if_supported():
            os.setxattr(path, name, value)
    if stat.S_IMODE(os.stat(path).st_mode) != mode:  # On NFSv4, a chmod may discard entries.
        with if_supported():
            os.chmod(path, mode)


def give_group(path: bytes | int, group: int | None) -> None:
    if group is not None:
        give(path, of(path, os.stat(path))._replace(group=group))


def asked_for(mode: int, umask: int) -> int:
    """The mode that a program gave to open() or mkdir(), so that a default ACL has the same say."""
    for full in 0o666, 0o777:
        if mode & 0o777 == full & ~umask:
            return full
    return mode & 0o777


def needs_chmod(mode: int, umask: int, parent: Access) -> bool:
    """Whether a new file or directory has bits that it does not get by asking."""
    return bool(mode & (umask | 0o7000)) and not parent.has_default_acl


def is_usual(mode: int, umask: int) -> bool:
    """Whether a program gets this mode without asking for a particular one."""
    return mode in (0o666 & ~umask, 0o777 & ~umask)


def when_replacing(old: Access, mode: int, before: int) -> Access:
    """A file that replaces `old` gets that access, changed as COMMAND changed `before` into `mode`."""
    added = mode & ~before
    if before < 0 or added & _READ_WRITE:
        return old._replace(mode=mode)
    kept = old.mode & mode if before & ~mode else old.mode
    # No one may run the file who may not read it.
    runners = added & _RUN & (kept | mode & 0o700) >> 2
    return old._replace(mode=kept | runners | added & ~_RUN | mode & 0o600)


def for_directory(now: int, mode: int, before: int) -> int:
    """Like `when_replacing`. A directory keeps the setgid bit, by which a project hands down its group."""
    has_only_lost_bits = before >= 0 and not mode & ~before
    return (mode & (now | 0o700) if has_only_lost_bits else mode) | now & stat.S_ISGID
