"""Reads back an archive that a save has made."""

import contextlib
import gzip
import os
import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import zstandard

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.save import contents
from slurm_scratch.staging.save.archives.pack import Blocks, Runs
from slurm_scratch.staging.save.dest import key


class Member(NamedTuple):
    name: bytes
    mode: int
    # One of tarfile's.
    type: bytes
    link: bytes
    # They must be read before the next member is taken.
    blocks: Blocks
    runs: Runs | None


@contextlib.contextmanager
def members(path: str) -> Iterator[Iterator[Member]]:
    try:
        with (
            open(path, "rb") as file,
            tarfile.open(fileobj=_decompressed(path, file), mode="r|", bufsize=BLOCK // 16) as archive,
        ):
            yield _each_member(archive)
    except (OSError, ScratchError):
        raise
    except Exception as error:  # Each of the libraries has errors of its own.
        raise ScratchError(f"{path} is damaged: {str(error) or 'a member is missing'}") from None


def _decompressed(path: str, file: IO[bytes]) -> Any:
    if path.lower().endswith(".zst"):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return gzip.open(file) if path.lower().endswith("gz") else file


def _each_member(archive: Any) -> Iterator[Member]:
    while found := archive.next():
        archive.members.clear()
        name, link = os.fsencode(found.name).removeprefix(b"./"), os.fsencode(found.linkname)
        link = link.removeprefix(b"./") if found.islnk() else link
        runs = None if found.sparse is None else [(start, length) for start, length in found.sparse if length]
        blocks: Blocks = _blocks(archive.extractfile(found), found.size, runs) if found.isreg() else ()
        yield Member(name, found.mode, found.type, link, blocks, runs)


def _blocks(file: Any, size: int, runs: Runs | None) -> Blocks:
    """Whole blocks, as a digest needs them, but for those that are all hole."""
    end = 0
    for start, length in [(0, size)] if runs is None else runs:
        for offset in range(max(end, contents.block_start(start)), start + length, BLOCK):
            # The buffer around it would ask a stream whether it can seek.
            file.raw.seek(offset)
            yield offset, file.raw.read(BLOCK)
            end = offset + BLOCK


def digests(path: str, meter: Meter, *, with_directories: bool = False) -> Iterator[tuple[bytes, int]]:
    """The name and digest of each file and link. A directory's digest is 0."""
    found: dict[int, int] = {}
    with members(path) as each:
        for member in each:
            digest = contents.EMPTY
            for offset, data in member.blocks:
                digest = contents.add(digest, offset, data)
                meter.advance(0)
            if member.type == tarfile.LNKTYPE:
                digest = found.get(key(member.link), 0)
            elif member.type == tarfile.SYMTYPE:
                digest = key(member.link)
            if member.type != tarfile.DIRTYPE:
                found[key(member.name)] = digest
                yield member.name, digest
            elif with_directories:
                yield member.name, 0
