"""Whether a source may be cached for a group: only if that shows no member anything new."""

import contextlib
import errno
import grp
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from slurm_scratch.errors import UsageError, explain_with_path
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK, Manifest
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.disk import OnDisk

# From RFC 7530: an entry's type, flags and access, and the length of the name that follows.
_ACE = struct.Struct(">IIII")
_ALLOW, _DENY = 0, 1
_INHERIT_ONLY, _IS_GROUP = 0x8, 0x40
_NFS4_BITS = {os.R_OK: 0x1, os.X_OK: 0x20}


class Group(NamedTuple):
    name: str
    gid: int


def find_group(name: str) -> Group:
    """One that the caller is in."""
    try:
        found = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"--group: there is no group '{name}'", "`id` lists yours") from None
    if found.gr_gid not in (os.getegid(), *os.getgroups()):
        raise UsageError(f"--group: you are not in {name}", "`id` lists your groups")
    return Group(found.gr_name, found.gr_gid)


def objection(source: Source, listing: Manifest, group: Group, meter: Meter) -> str | None:
    """Why the source must be cached privately, or None if the group may share it."""
    needs: Iterable[tuple[str, int]]
    if isinstance(source, OnDisk):
        tops, needs = [source.label], _needs(source, listing)
    elif source.archive_paths:
        tops, needs = list(source.archive_paths), [(path, os.R_OK) for path in source.archive_paths]
    else:
        return "nothing shows who else may read it"
    entered: set[PurePath] = set()

    def why_not(path: str, access: int) -> str | None:
        meter.advance(0, path)
        if path in tops or os.path.islink(path):
            path = os.path.realpath(path)
            for directory in reversed(PurePath(path).parents):
                if directory not in entered and not grants(str(directory), group, os.X_OK):
                    return f"{group.name} cannot enter {directory}"
                entered.add(directory)
        if not os.access(path, access):
            return f"you cannot read {path}"
        return None if grants(path, group, access) else f"{group.name} cannot read {path}"

    workers = source.tree.workers if isinstance(source, OnDisk) else 1
    try:
        return next(filter(None, parallel.ordered(lambda need: why_not(*need), needs, workers)), None)
    except OSError as error:
        return f"cannot check {explain_with_path(error)}"


def _needs(source: OnDisk, listing: Manifest) -> Iterator[tuple[str, int]]:
    """A link's text is no secret from those who can list its directory."""
    for entry in listing:
        if entry.kind != SYMLINK:
            access = os.R_OK | os.X_OK if entry.kind == DIRECTORY else os.R_OK
            yield os.fsdecode(source.tree.full_path(entry.path)), access


def grants(path: str, group: Group, access: int) -> bool:
    """Whether every member has this access, whoever they are and whatever other groups they are in."""
    found = os.stat(path)
    try:
        return nfs4_grants(os.getxattr(path, "system.nfs4_acl"), found.st_gid, group, access)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
    mask = (found.st_mode & stat.S_IRWXG) >> 3
    rules = acl.read(path, must_know=True) or [acl.Rule(acl.OWN_GROUP, mask, 0)]
    of_groups: dict[int, bool] = {}
    for rule in rules:
        is_enough = rule.access & mask & access == access
        if rule.tag == acl.USER and not is_enough:
            return False
        if rule.tag in (acl.OWN_GROUP, acl.GROUP):
            gid = found.st_gid if rule.tag == acl.OWN_GROUP else rule.id
            of_groups[gid] = of_groups.get(gid, False) or is_enough
    if group.gid in of_groups:
        return of_groups[group.gid]
    return all(of_groups.values()) and found.st_mode & access == access


def nfs4_grants(packed: bytes, owning_gid: int, group: Group, access: int) -> bool:
    """The first entry that speaks of a right decides it. Anyone who is denied may be a member."""
    wanted = sum(bit for ours, bit in _NFS4_BITS.items() if access & ours)
    at = 4
    with contextlib.suppress(struct.error):
        while wanted:
            kind, flags, rights, length = _ACE.unpack_from(packed, at)
            who = os.fsdecode(packed[at + _ACE.size :][:length])
            at += _ACE.size + length + -length % 4
            if flags & _INHERIT_ONLY or who == "OWNER@":
                continue
            if kind == _DENY and rights & wanted:
                return False
            is_named = flags & _IS_GROUP and who.partition("@")[0] in (group.name, str(group.gid))
            is_ours = is_named or who == "EVERYONE@" or (who == "GROUP@" and owning_gid == group.gid)
            if kind == _ALLOW and is_ours:
                wanted &= ~rights
    return not wanted
