"""Opens DEST's read-only directories for as long as a commit writes in them."""

import contextlib
import os
import stat
from collections.abc import Callable

from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.attempt import entries_of
from slurm_scratch.staging.save.dest import Dest, key, parent
from slurm_scratch.staging.save.formats import Entry, Header
from slurm_scratch.staging.save.listing import directory_entry
from slurm_scratch.staging.save.spool import Spool

# Another task's save may make a directory read-only again as often.
_TRIES = 20
_MARK = "opened-"


class ReadOnly:
    """A directory's mode is stored in the generation first, for whoever may have to finish the commit."""

    def __init__(self, dest: Dest, generation: str) -> None:
        self._dest, self._generation, self._modes = dest, generation, dict[bytes, int]()
        for mark in (entry for entry in entries_of(generation) if entry.startswith(_MARK)):
            with contextlib.suppress(FileNotFoundError):
                self._modes |= {row.path: row.mode for row in spool.read_rows(f"{generation}/{mark}", Entry)}

    def despite(self, name: bytes, action: Callable[[], object]) -> None:
        """Does something to a name, even if its directory is read-only."""
        directory = parent(name)
        for _ in range(_TRIES):
            try:
                action()
                return
            except PermissionError:
                found = os.stat(self._dest.path(directory))
                if not directory or found.st_uid != os.geteuid():
                    raise
                if not found.st_mode & stat.S_IWUSR:
                    self._open(directory, stat.S_IMODE(found.st_mode))
        action()

    def _mark(self, directory: bytes) -> str:
        return f"{self._generation}/{_MARK}{key(directory):016x}"

    def _open(self, directory: bytes, mode: int) -> None:
        self._modes[directory] = mode
        with contextlib.suppress(OSError):  # A full DEST must not stop a commit, which needs no room.
            spool.write(self._mark(directory), Header(), Spool(Entry, [directory_entry(directory, mode)]))
        os.chmod(self._dest.path(directory), mode | stat.S_IWUSR)

    def forget(self, directory: bytes) -> None:
        if self._modes.pop(directory, None) is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._mark(directory))

    def restore(self) -> None:
        for directory, mode in list(self._modes.items()):
            with contextlib.suppress(OSError):
                os.chmod(self._dest.path(directory), mode)
            self.forget(directory)
