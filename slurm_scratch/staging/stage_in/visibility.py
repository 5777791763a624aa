"""Which nodes see the very source that the caller does. Nodes that were cloned from one image agree even
in inode numbers and times, so those prove it only on a filesystem that is known to be on a server."""

import contextlib
import fcntl
import os
import struct
from typing import TYPE_CHECKING, NamedTuple

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files import descriptors, fresh
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.reader import Tree

if TYPE_CHECKING:  # Agents import this.
    from slurm_scratch.staging.agents.client import Agents

# struct flock: type, whence, start, length, process.
_LOCK = struct.Struct("hhqqi4x")
# Pythons that were built for an old C library lack these names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37


class Sighting(NamedTuple):
    # The number, size and times of the source's inode.
    inode: tuple[int, ...]
    # The filesystem's type, if it is on a server.
    server: str
    # Whether the caller's lock shows on its directory, as it does for nodes that are containers on one host.
    is_locked: bool = False


def _sight(tree: Tree) -> Sighting:
    found = tree.stat(b"")
    inode = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return Sighting(inode, parallel.network_filesystem(found.st_dev))


def _directory(tree: Tree) -> Handle:
    return Handle(os.open(".", descriptors.DIRECTORY_FLAGS, dir_fd=tree.top.fd))


class Witness(Worker):
    def look(self, path: str, locked_byte: int) -> Sighting | None:
        fresh.refresh_way_to(path)
        try:
            sighting = _sight(tree := Tree(path))
        except (OSError, ScratchError):
            return None
        if not sighting.server:
            with contextlib.suppress(OSError):
                directory = _directory(tree)
                wanted = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, locked_byte, 1, 0)
                kind, _, start, *_ = _LOCK.unpack(fcntl.fcntl(directory.fd, _F_OFD_GETLK, wanted))
                return sighting._replace(is_locked=(kind, start) == (fcntl.F_RDLCK, locked_byte))
        return sighting


def seeing(agents: "Agents", nodes: list[str], tree: Tree, is_vouched_for: bool) -> list[str]:
    """Returns the nodes that see the caller's `tree`. If the user has vouched that it is shared, an equal
    inode is enough."""
    ours, byte = _sight(tree), int.from_bytes(os.urandom(7), "little")
    with contextlib.ExitStack() as stack:
        if not ours.server:
            # This read lock hinders no one, since a directory cannot have a write lock.
            with contextlib.suppress(OSError):
                stack.callback((directory := _directory(tree)).close)
                fcntl.fcntl(directory.fd, _F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0))
        sightings = agents.on(nodes).call(Witness.look, os.fsdecode(tree.real_path), byte)
    return [
        node
        for node, theirs in sightings.items()
        if theirs
        and (theirs.inode, theirs.server) == (ours.inode, ours.server)
        and (theirs.server or theirs.is_locked or is_vouched_for)
    ]
