"""Files that go together: an SQLite database is whole only beside its own journal, and no other's."""

import contextlib
import os
from collections.abc import Container

JOURNALS = (b"-wal", b"-shm", b"-journal")
MAGIC = b"SQLite format 3\0"


def database_of(path: bytes) -> bytes:
    return path.rpartition(b"-")[0] if path.endswith(JOURNALS) else path


def stale_journals(path: bytes, start: bytes, journals: Container[bytes]) -> tuple[bytes, ...]:
    """If a file that begins with `start` is a database, the endings of the journals that it does not have."""
    if not start.startswith(MAGIC):
        return ()
    return tuple(end for end in JOURNALS if path + end not in journals)


def is_database(path: bytes) -> bool:
    """An SQLite database is an empty file until its first transaction."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return MAGIC.startswith(file.read(len(MAGIC)))
    return False
