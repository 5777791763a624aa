"""Tells what kind of archive --extract was given, from its contents, and what its directory is called."""

import os
import re

from slurm_scratch.staging.sources.archives import compression, tar_format
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.blob import Blob


def directory_name(name: str) -> str:
    stem = re.sub(r"(?i)(?<=.)\.(tar\.(gz|xz|bz2|zstd?)|tar|tgz|txz|tbz2?|tzst|zip)\Z", "", name)
    return stem if stem != name else os.path.splitext(name)[0]


def open_archive(blob: Blob) -> Source:
    if not blob.entry.size:
        raise blob.cut_short()
    name, start = directory_name(blob.name), bytes(blob.read(0, min(tar_format.RECORD, blob.entry.size)))
    # A plain tar starts with a member's name, which may look like any format's first bytes.
    is_plain = tar_format.is_header(start)
    decoder = None if is_plain else compression.recognise(start)
    if is_plain or decoder or not any(start):
        from slurm_scratch.staging.sources.archives.tar import Tar

        return Tar(blob, name, decoder or iter)
    size = blob.entry.size
    if start.startswith(b"PK") or b"PK\5\6" in bytes(blob.read(max(0, size - 512), size)):
        from slurm_scratch.staging.sources.archives.zip import Zip

        return Zip(blob, name)
    raise blob.not_an_archive()
