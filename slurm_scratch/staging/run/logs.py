"""The job's log."""

import contextlib
import os
import stat


def own_files() -> list[str]:
    """The files that stderr and stdout are."""
    files = []
    for fd in (2, 1):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode):
                files.append(os.readlink(f"/proc/self/fd/{fd}"))
    return files
