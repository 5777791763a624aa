"""A few files that hold back space and inodes, so that hooks can work on a disk that a job has filled."""

from __future__ import annotations

import errno
import os

from slurm_scratch.jobs import places
from slurm_scratch.lean import TYPE_CHECKING, suppress

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

_PIECES = 32
_PIECE_SIZE = 256 << 10


def fill(root: str) -> None:
    """Put back what was spent, if there is room to spare."""
    directory = places.state(root, "reserve")
    missing = {str(number) for number in range(_PIECES)}.difference(places.names(directory))
    disk = os.statvfs(root)
    if disk.f_bavail * disk.f_frsize < 2 * len(missing) * _PIECE_SIZE:
        return
    for name in missing:
        try:
            with open(f"{directory}/{name}", "wb") as piece:
                os.posix_fallocate(piece.fileno(), 0, _PIECE_SIZE)
        except OSError:
            with suppress(OSError):  # The disk may be read-only.
                os.unlink(f"{directory}/{name}")
            return


def release(root: str) -> None:
    for name in places.names(directory := places.state(root, "reserve")):
        places.remove(f"{directory}/{name}")


def with_room(root: str, action: Callable[[], T]) -> T:
    """Do `action`, which must be safe to repeat, spending the reserve piece by piece if the disk is full."""
    directory = places.state(root, "reserve")
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (pieces := places.names(directory)):
                raise
            places.remove(f"{directory}/{pieces[0]}")
