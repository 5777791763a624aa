"""Tries on DEST what a save will do there, so that COMMAND does not run for hours in vain."""

import contextlib
import os
from collections.abc import Iterator

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.dest import same_time

_TIME = 1_600_000_000_123_456_789


def probe(attempt: Attempt) -> Attempt:
    @contextlib.contextmanager
    def needed(what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write in {attempt.root}: {explain(error)}, when trying to {what}"
            raise ScratchError(message, "give a DEST on a filesystem that can, and has room") from None

    claim, path = f"{attempt.directory}/claim", f"{attempt.directory}/probe"
    with needed("make a file"):
        with open(claim, "rb") as source:
            text = source.read()
        file = Handle(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        descriptors.write_all(file.fd, text, 0)
        os.fsync(file.fd)
        with contextlib.suppress(OSError):
            os.utime(file.fd, ns=(_TIME, _TIME))
        file.close()
    with needed("rename a file over another"):
        os.rename(path, claim)
        keeps_times = same_time(_TIME, os.lstat(claim).st_mtime_ns)
    can_extend = False
    with contextlib.suppress(OSError):
        file = Handle(os.open(claim, os.O_RDWR))
        descriptors.write_all(file.fd, b"\n", len(text))
        file.close()
        can_extend = os.lstat(claim).st_size == len(text) + 1
    can_link = False
    with contextlib.suppress(OSError):
        os.link(claim, path)
        can_link = os.path.samestat(os.lstat(claim), os.lstat(path))
        os.unlink(path)
    folds_case = os.path.lexists(f"{attempt.directory}/CLAIM") and not attempt.terms.is_archive
    return attempt.having(
        keeps_times=keeps_times, folds_case=folds_case, can_extend=can_extend, can_link=can_link
    )
