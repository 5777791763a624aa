"""Frames in files of a bounded size, for the tools of Slurm's that move one file at a time."""

import os
from collections.abc import Iterator

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.units import MiB


def size_for(directory: str) -> int:
    """Chooses a segment's size. Each costs a request to the controller, but needs room beside the data."""
    disk = os.statvfs(directory)
    return max(2 * MiB, min(256 * MiB, disk.f_bavail * disk.f_frsize // 32))


def write(path: str, batches: Iterator[Batch], limit: int) -> bool:
    """Fill a segment with the next batches. False if there were none left."""
    size = 0
    try:
        with open(path, "wb") as segment:
            while size < limit and (batch := next(batches, None)) is not None:
                head, data, _ = frames.encode(batch)
                size += segment.write(head) + segment.write(data)
            segment.write(frames.END)
    except OSError as error:
        raise ScratchError(f"cannot write {path}: {explain(error)}") from None
    return size > 0


def read(path: str) -> Iterator[Batch]:
    """Yields a segment's batches. The segment is deleted as soon as it is open."""
    try:
        with open(path, "rb") as segment:
            os.unlink(path)
            for frame in frames.read_frames(segment.read):
                yield frames.decode(frame)
    except (FileNotFoundError, EOFError):
        raise ScratchError("a segment did not arrive whole") from None
