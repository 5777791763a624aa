"""Tells what kind of archive --extract was given, from its contents, and what its directory is called."""

import os
import re

from slurm_scratch.staging.sources.archives import compression, tar_format
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.blob import Blob

_SUFFIX = r"(?i)(?<=.)\.(tar\.(gz|xz|bz2|zstd?|lzma|z)|tar|tgz|txz|tbz2?|tzst|zip)\Z"
_ISO_MAGIC, _ISO_START, _ISO_END = b"CD001", 32769, 32774


def has_suffix(name: str) -> bool:
    return bool(re.search(_SUFFIX, name))


def _start(blob: Blob) -> bytes:
    return bytes(blob.read(0, min(tar_format.RECORD, blob.entry.size)))


def starts_archive(blob: Blob) -> bool:
    start = _start(blob)
    return bool(tar_format.is_header(start) or compression.recognise(start) or start.startswith(b"PK\3\4"))


def directory_name(name: str) -> str:
    stem = re.sub(_SUFFIX, "", name)
    return stem if stem != name else os.path.splitext(name)[0]


def open_archive(blob: Blob) -> Source:
    if not blob.entry.size:
        raise blob.cut_short()
    name, start = directory_name(blob.name), _start(blob)
    # A plain tar starts with a member's name, which may look like any format's first bytes.
    is_plain = tar_format.is_header(start)
    decoder = None if is_plain else compression.recognise(start)
    # An ISO image starts with zeros, as an empty tar does.
    if not any(start) and blob.entry.size > _ISO_END and blob.read(_ISO_START, _ISO_END) == _ISO_MAGIC:
        raise blob.not_an_archive("an ISO image")
    if is_plain or decoder or tar_format.starts_like_tar(start):
        from slurm_scratch.staging.sources.archives.tar import Tar

        return Tar(blob, name, decoder or iter)
    from slurm_scratch.staging.sources.archives import foreign
    from slurm_scratch.staging.sources.archives.zip import Zip

    if kind := foreign.name(start):
        raise blob.not_an_archive(kind)
    return Zip(blob, name, start)
