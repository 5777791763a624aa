"""Files that go together: an SQLite database is whole only beside its own journal, and no other's."""

import contextlib
import os

JOURNALS = (b"-wal", b"-shm", b"-journal")
MAGIC = b"SQLite format 3\0"


def database_of(path: bytes) -> bytes:
    return path.rpartition(b"-")[0] if path.endswith(JOURNALS) else path


def is_database(path: bytes) -> bool:
    """An SQLite database is an empty file until its first transaction."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return MAGIC.startswith(file.read(len(MAGIC)))
    return False
