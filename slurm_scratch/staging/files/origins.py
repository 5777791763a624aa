"""What stage-in brought from a disk, and when, so that a save does not copy it back over its source."""

import contextlib
import json
import os
import time
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from slurm_scratch import layout
from slurm_scratch.staging.files import chunks
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, Entry, Manifest


class Origin(NamedTuple):
    """`copy`, a path relative to scratch, was the same as `source` at the time `when`."""

    copy: str
    source: str
    when: int
    # This node's number, for a copy that was sharded.
    share: int
    file: str

    def entries(self) -> Iterator[tuple[Entry, int]]:
        """Yields each entry with its copy's inode, or with 0 if it is no directory.

        Renaming a directory changes no time of the files in it, so only the inode shows that."""
        manifest, inodes = Manifest(), array("Q")
        with contextlib.suppress(OSError, ValueError), open(self.file, "rb") as file:
            file.readline()
            for chunk in chunks.read(file):
                manifest.add_chunk(chunk)
            inodes.frombytes(file.read())
        left = iter(inodes)
        for entry in manifest:
            inode = next(left, 0) if entry.kind == DIRECTORY else 0
            if entry.owner in (EVERY_NODE, self.share):
                yield entry, inode


def inode_of(found: os.stat_result) -> int:
    return found.st_ino ^ (found.st_dev & 0xFFFFFF) << 40


def add(scratch: str, key: str, copy: str, source: str, share: int, manifest: Manifest) -> None:
    def inode(entry: Entry) -> int:
        with contextlib.suppress(OSError):
            return inode_of(os.lstat(os.path.join(top, entry.path)))
        return 0

    top = os.fsencode(os.path.join(scratch, copy))
    os.makedirs(directory := f"{scratch}/{layout.LEDGERS}", 0o700, exist_ok=True)
    with open(f"{directory}/in-{key}", "wb") as file:
        file.write(json.dumps([copy, source, time.time_ns(), share]).encode() + b"\n")
        chunks.write(file, manifest.chunks())
        file.write(array("Q", (inode(entry) for entry in manifest if entry.kind == DIRECTORY)))


def read_all(scratch: str) -> Iterator[Origin]:
    directory = f"{scratch}/{layout.LEDGERS}"
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        with contextlib.suppress(OSError, ValueError, TypeError):
            if name.startswith("in-"):
                with open(path := f"{directory}/{name}", "rb") as file:
                    origin = Origin._make([*json.loads(file.readline()), path])
                yield origin
