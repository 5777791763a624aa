"""Whether a source may be cached for a group: only if that shows no member anything new."""

import contextlib
import errno
import functools
import grp
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from slurm_scratch.errors import UsageError, explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import acl
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.manifest import SYMLINK, Manifest
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.disk import OnDisk

# From RFC 7530: an entry's type, flags and access, and the length of the name that follows.
_ACE = struct.Struct(">IIII")
_ALLOW, _DENY = 0, 1
_INHERIT_ONLY, _IS_GROUP = 0x8, 0x40
_NFS4_BITS = {os.R_OK: 0x1, os.X_OK: 0x20}
_ENTER = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY
_OPEN_DIRECTORIES = 128


class Group(NamedTuple):
    name: str
    gid: int


def find_group(name: str) -> Group:
    """Look up a group by name or gid, and refuse one that the caller is not in."""
    try:
        found = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"--group: there is no group '{name}'", "`id` lists yours") from None
    if found.gr_gid not in (os.getegid(), *os.getgroups()):
        raise UsageError(f"--group: you are not in {name}", "`id` lists your groups")
    return Group(found.gr_name, found.gr_gid)


class Audience:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._entered = functools.lru_cache(_OPEN_DIRECTORIES)(self._enter)

    def _enter(self, path: str) -> Handle | str:
        """A directory that the group can reach, or why it cannot. A member may be renaming those on the way,
        so each is judged once it is open, and the next is opened from it."""
        directory = None
        for step in (*reversed(PurePath(path).parents), PurePath(path)):
            parent = directory.fd if directory else None
            directory = Handle(os.open(step.name or "/", _ENTER, dir_fd=parent))
            if not grants(f"/proc/self/fd/{directory.fd}", self._group, os.X_OK):
                return f"{self._group.name} cannot enter {step}"
        assert directory
        return directory

    def why_not(self, file: Handle) -> str | None:
        """Why the group may not have an open file or directory, going by where that really is."""
        opened, found = f"/proc/self/fd/{file.fd}", os.fstat(file.fd)
        path = os.readlink(opened)
        if isinstance(parent := self._entered(os.path.dirname(path)), str):
            return parent
        if not os.path.samestat(found, os.lstat(os.path.basename(path) or ".", dir_fd=parent.fd)):
            return f"{path} has just moved"
        access = os.R_OK | os.X_OK if stat.S_ISDIR(found.st_mode) else os.R_OK
        if not os.access(opened, access):
            return f"you cannot read {path}"
        return None if grants(opened, self._group, access) else f"{self._group.name} cannot read {path}"


def objection(source: Source, listing: Manifest, group: Group, meter: Meter) -> str | None:
    """Why the source must be cached privately, or None if the group may share it."""
    if not isinstance(source, OnDisk) and not source.archive_files:
        return "nothing shows who else may read it"
    files = _listed(source, listing) if isinstance(source, OnDisk) else source.archive_files
    audience = Audience(group)

    def why_not(path: str, ctime_ns: int) -> str | None:
        meter.advance(0, path)
        try:
            file = Handle(os.open(path, os.O_PATH))
            # The copy vouches for the file that was listed, so that must be the one that is checked.
            if ctime_ns and os.fstat(file.fd).st_ctime_ns != ctime_ns:
                return f"{path} has just changed"
            return audience.why_not(file)
        except OSError as error:
            return f"cannot check {path}: {explain(error)}"

    workers = source.tree.workers if isinstance(source, OnDisk) else 1
    return next(filter(None, parallel.ordered(lambda file: why_not(*file), files, workers)), None)


def _listed(source: OnDisk, listing: Manifest) -> Iterator[tuple[str, int]]:
    """Each path, with its ctime. A link's text is no secret from those who can list it."""
    for entry in listing:
        if entry.kind != SYMLINK:
            yield os.fsdecode(source.tree.full_path(entry.path)), entry.ctime_ns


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
    at = 4  # The count of entries comes first.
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
