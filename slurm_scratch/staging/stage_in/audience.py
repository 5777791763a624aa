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

from slurm_scratch.errors import UsageError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.descriptors import Handle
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


class Audience:
    def __init__(self, group: Group) -> None:
        self._group, self._entered = group, set[str]()

    def why_not(self, file: Handle) -> str | None:
        """Why the group may not have an open file or directory, going by where that really is."""
        group, opened = self._group, f"/proc/self/fd/{file.fd}"
        path = os.readlink(opened)
        if (parent := os.path.dirname(path)) not in self._entered:
            for directory in map(str, reversed(PurePath(path).parents)):
                if directory not in self._entered and not grants(directory, group, os.X_OK):
                    return f"{group.name} cannot enter {directory}"
            self._entered.add(parent)
        access = os.R_OK | os.X_OK if stat.S_ISDIR(os.fstat(file.fd).st_mode) else os.R_OK
        if not os.access(opened, access):
            return f"you cannot read {path}"
        return None if grants(opened, group, access) else f"{group.name} cannot read {path}"


def objection(source: Source, listing: Manifest, group: Group, meter: Meter) -> str | None:
    """Why the source must be cached privately, or None if the group may share it."""
    files: Iterable[tuple[str, int | None]]
    if isinstance(source, OnDisk):
        files = _listed(source, listing)
    elif source.archive_paths:
        files = [(path, None) for path in source.archive_paths]
    else:
        return "nothing shows who else may read it"
    audience = Audience(group)

    def why_not(path: str, ctime_ns: int | None) -> str | None:
        meter.advance(0, path)
        try:
            file = Handle(os.open(path, os.O_PATH))
            # The copy vouches for the file that was listed, so that must be the one that is checked.
            if ctime_ns is not None and os.fstat(file.fd).st_ctime_ns != ctime_ns:
                return f"{path} has just changed"
            return audience.why_not(file)
        except OSError as error:
            return f"cannot check {path}: {explain(error)}"

    workers = source.tree.workers if isinstance(source, OnDisk) else 1
    return next(filter(None, parallel.ordered(lambda file: why_not(*file), files, workers)), None)


def _listed(source: OnDisk, listing: Manifest) -> Iterator[tuple[str, int | None]]:
    """Each path, with its ctime if it is a file. A link's text is no secret from those who can list it."""
    for entry in listing:
        if entry.kind != SYMLINK:
            path = os.fsdecode(source.tree.full_path(entry.path))
            yield path, None if entry.kind == DIRECTORY else entry.ctime_ns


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
