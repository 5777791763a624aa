"""Finds where in scratch COMMAND has written, for a run whose PATH stayed empty."""

import contextlib
import os
import time
from collections.abc import Iterator

from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.text import say

# Scratch may hold millions of staged files, so the search ends after so many seconds.
_SEARCH = 3.0
_MOST_NAMED = 5


def tell(agents: Agents, scratch: str, declared: list[str], is_temporary: bool) -> None:
    found = agents.on().attempt(Finder.places, scratch, declared)[0]
    if places := {node: _listed(names) for node, names in found.items() if names}:
        where = hostlist.fold_messages(places) if agents.job else next(iter(places.values()))
        fate = "is about to be deleted" if is_temporary else "is not saved"
        say(
            f"what COMMAND wrote elsewhere in {scratch} {fate}: {where}",
            "to keep such a place, make it the PATH of an --out",
        )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


class Finder(Worker):
    def begin(self, is_still_staging: bool) -> None:
        """Just before COMMAND."""
        self._since, self._is_still_staging = time.time_ns(), is_still_staging

    def places(self, scratch: str, declared: list[str]) -> list[str]:
        """The names beside the `declared` paths, or beside their parents, that are or hold a new file."""
        self._deadline = time.monotonic() + _SEARCH
        beside = sorted(self._beside(scratch, declared), key=_changed, reverse=True)
        return sorted(os.path.relpath(entry.path, scratch) for entry in beside if self._has_new_file(entry))

    def _beside(self, directory: str, declared: list[str]) -> Iterator[os.DirEntry[str]]:
        for entry in self._entries(directory) if directory not in declared else ():
            if any(paths.is_within(path, entry.path) for path in declared):
                yield from self._beside(entry.path, declared)
            else:
                yield entry

    def _has_new_file(self, top: os.DirEntry[str]) -> bool:
        waiting = [top]
        while waiting:
            with contextlib.suppress(OSError):
                if (entry := waiting.pop()).is_dir(follow_symlinks=False):
                    waiting += self._entries(entry.path)
                elif entry.is_file(follow_symlinks=False) and self._is_new(entry.stat()):
                    return True
            if time.monotonic() > self._deadline:
                break
        return False

    def _is_new(self, found: os.stat_result) -> bool:
        """An input that arrives while COMMAND runs has a new ctime too, but its original's mtime."""
        return (found.st_mtime_ns if self._is_still_staging else found.st_ctime_ns) > self._since

    def _entries(self, directory: str) -> list[os.DirEntry[str]]:
        self.node.meter.advance(0)
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            return [entry for entry in entries if not entry.name.startswith(".scratch-")]
        return []


def _changed(entry: os.DirEntry[str]) -> int:
    with contextlib.suppress(OSError):
        return entry.stat(follow_symlinks=False).st_ctime_ns
    return 0
