"""Entries by name: in memory while they are few, and then in a temporary file."""

import contextlib
from collections.abc import Iterator
from typing import Any

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import manifest
from slurm_scratch.staging.files.manifest import Entry
from slurm_scratch.units import MiB

_IN_MEMORY = 16 * MiB
# About what Python needs for an entry, beside its names.
_OVERHEAD = 500


class NameTable:
    def __init__(self) -> None:
        self._recent: dict[bytes, Entry] = {}
        self._recent_size = 0
        self._database: Any = None

    def get(self, path: bytes) -> Entry | None:
        if (entry := self._recent.get(path)) or not self._database:
            return entry
        return next(self._select("where path = ?", path), None)

    def put(self, entry: Entry) -> None:
        """Add `entry` at the end, in place of any other with its path."""
        self._recent.pop(entry.path, None)
        self._recent[entry.path] = entry
        self._recent_size += _OVERHEAD + len(entry.path) + len(entry.detail or b"")
        if self._recent_size > _IN_MEMORY:
            self._spill()

    def entries(self, by_name: bool = False) -> Iterator[Entry]:
        if not self._database:
            return map(self._recent.__getitem__, sorted(self._recent) if by_name else self._recent)
        self._spill()
        return self._select("order by path" if by_name else "order by rowid")

    def _spill(self) -> None:
        with self._opened() as database:
            rows = ((path, manifest.pack(entry, 0)) for path, entry in self._recent.items())
            database.executemany("insert or replace into entries values (?, ?)", rows)
        self._recent, self._recent_size = {}, 0

    def _select(self, clause: str, *values: bytes) -> Iterator[Entry]:
        with self._opened() as database:
            for (record,) in database.execute(f"select record from entries {clause}", values):
                yield manifest.unpack(record, 0)[0]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import sqlite3

        try:
            if not self._database:
                self._database = sqlite3.connect("", check_same_thread=False)
                self._database.execute("create table entries (path blob primary key, record blob)")
            yield self._database
        except sqlite3.Error as error:
            raise ScratchError(
                f"cannot keep a list of names: {error}", "free some space in $TMPDIR"
            ) from None

    def __del__(self) -> None:
        if self._database:
            self._database.close()
