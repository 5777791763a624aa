"""Tells what kind of source the user named. Each kind is imported only when it is needed."""

import gc
import os

from slurm_scratch.errors import ScratchError, UsageError, explain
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
    if not given or "\0" in given:
        raise UsageError(f"'{given}' is not a path", "check that the variable that holds it is set")
    if given.startswith("s3://"):
        return _open_url(given, extract, no_sign_request, request_payer)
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


def _open_url(url: str, extract: bool, no_sign_request: bool, request_payer: bool) -> Source:
    was_collecting = gc.isenabled()
    gc.disable()  # Collecting would take a third of the time that botocore needs to load.
    try:
        from slurm_scratch.staging.sources.s3.source import open_url

        return open_url(url, extract, no_sign_request, request_payer)
    except ModuleNotFoundError as error:
        hint = "ask your admin for the slurm-scratch-s3 package, or with pip install the s3 extra"
        raise ScratchError(f"s3:// sources need {error.name}, which is missing", hint) from None
    finally:
        if was_collecting:
            gc.enable()
