"""POSIX access control lists, as Linux gives them in an extended attribute. See acl(5)."""

import errno
import os
import struct
from typing import NamedTuple

# The tags of the rules that a mode does not show.
USER, OWN_GROUP, GROUP = 2, 4, 8
_RULE = struct.Struct("<HHI")
_HEADER_SIZE = 4


class Rule(NamedTuple):
    tag: int
    # As in one octal digit of a mode.
    access: int
    # The uid of a USER, or the gid of a GROUP.
    id: int


def read(path: str | bytes | int, must_know: bool = False) -> list[Rule]:
    """Returns a file's rules, or none if it has only a mode.

    Some filesystems with no ACLs, such as `rclone mount`, answer with errors that could also be real
    faults. Those are raised only if the caller `must_know`."""
    try:
        packed = os.getxattr(path, "system.posix_acl_access")
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return []
        if error.errno in (errno.EIO, errno.EINVAL) and not must_know:
            return []
        raise
    return [Rule(*fields) for fields in _RULE.iter_unpack(packed[_HEADER_SIZE:])]


def plain_mode(mode: int, rules: list[Rule]) -> int:
    """The mode for a copy that has no ACL, which lets in no one whom the ACL kept out.

    Under an ACL the mode's group bits are a mask, and not the group's own access."""
    mask = group = mode >> 3 & 7
    others = mode & 7
    for rule in rules:
        if rule.tag in (OWN_GROUP, USER):
            group &= rule.access
        if rule.tag in (USER, GROUP):
            others &= rule.access & mask
    return mode & ~0o77 | group << 3 | others
