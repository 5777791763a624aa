"""The last good copies: what a save replaced or removed while COMMAND had not yet succeeded."""

import contextlib
import errno
import os
import shutil

from slurm_scratch.staging.stage_out import rows
from slurm_scratch.staging.stage_out.attempt import Attempt
from slurm_scratch.staging.stage_out.dest import lstat
from slurm_scratch.staging.stage_out.rows import WAS_OPEN, Row


def directory(hidden: str, name: str) -> str:
    return f"{hidden}/replaced-{name}"


class Replaced:
    """A file goes by way of the generation's directory, so that this too fails once that is gone."""

    def __init__(self, attempt: Attempt, generation: str) -> None:
        self._generation = os.fsencode(generation)
        self._own = os.fsencode(directory(attempt.hidden, attempt.name))
        earlier = (os.fsencode(directory(attempt.hidden, name)) for name in attempt.earlier)
        self._earlier = list(filter(os.path.isdir, earlier))
        self.has_kept = False

    def _held(self, row: Row) -> bytes:
        return b"%b/old-%016x" % (self._generation, rows.key(row.name))

    def hold(self, row: Row, path: bytes) -> None:
        """Before it is replaced."""
        try:
            os.link(path, self._held(row), follow_symlinks=False)
        except (FileExistsError, FileNotFoundError):
            pass
        except OSError:  # Not every file server has hard links. The name is then empty for a moment.
            if not lstat(self._held(row)):
                self.take(row, path)

    def is_holding(self, row: Row, found: os.stat_result) -> bool:
        """An earlier try's `hold` has moved the file's ctime."""
        held = lstat(self._held(row))
        return bool(held and os.path.samestat(held, found))

    def take(self, row: Row, path: bytes) -> None:
        try:
            os.rename(path, self._held(row))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copy2(path, self._held(row), follow_symlinks=False)
            os.unlink(path)

    def keep(self, row: Row, is_sound: bool) -> None:
        """After it has been replaced. A sound file makes earlier runs' copies of it needless."""
        held, target = self._held(row), b"%b/%b" % (self._own, row.name)
        if lstat(held) and not (row.flags & WAS_OPEN and lstat(target)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._own, 0o700)
            try:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.rename(held, target)
            except (FileExistsError, NotADirectoryError, IsADirectoryError):  # It has been of another kind.
                os.rename(
                    held, b"%b/%b.%016x" % (self._own, os.path.basename(row.name)[:200], rows.key(row.name))
                )
            except FileNotFoundError:
                return
            self.has_kept = True
        if is_sound:
            self._unlink(row, self._earlier)

    def forget(self, row: Row) -> None:
        """COMMAND has removed it, and gone on."""
        self._unlink(row, [self._own, *self._earlier])

    def _unlink(self, row: Row, directories: list[bytes]) -> None:
        for top in directories:
            with contextlib.suppress(OSError):
                os.unlink(b"%b/%b" % (top, row.name))
                name = row.name
                while name:
                    name = name.rpartition(b"/")[0]
                    os.rmdir(b"%b/%b" % (top, name))
