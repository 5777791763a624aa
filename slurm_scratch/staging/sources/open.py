"""Tells what kind of source the user named. Each kind is imported only when it is needed."""

import os

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import paths
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.disk import OnDisk


def open_source(
    given: str,
    *,
    extract: bool,
    follow_symlinks: bool,
    no_sign_request: bool = False,
    request_payer: bool = False,
) -> Source:
    if paths.typed(given).startswith("s3://"):
        try:
            from slurm_scratch.staging.sources.s3.source import open_url
        except ModuleNotFoundError as error:
            hint = "ask your admin for the slurm-scratch-s3 package, or with pip install the s3 extra"
            raise ScratchError(f"s3:// sources need {error.name}, which is missing", hint) from None
        return open_url(given, extract, no_sign_request, request_payer)
    path = os.path.expanduser(given).rstrip("/") or "/"
    try:
        os.stat(path)
    except OSError as error:
        raise ScratchError(f"cannot read {path}: {explain(error)}") from None
    if not os.path.isfile(path) and not os.path.isdir(path):
        raise ScratchError(f"{path} is neither a file nor a directory", "write it to a file first")
    if extract and os.path.isfile(path):
        from slurm_scratch.staging.sources import blob
        from slurm_scratch.staging.sources.archives import detect, parts

        found = parts.find(path)
        return detect.open_archive(parts.Joined(found) if found else blob.FileBlob(path))
    return OnDisk(path, follow_symlinks)
