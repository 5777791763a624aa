"""Finds where in scratch COMMAND has written, for a run whose PATH stayed empty."""

import collections
import contextlib
import os
import time

from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.text import say

# Scratch may hold millions of staged files, so the search ends after so many seconds.
_SEARCH = 3.0
_MOST_NAMED = 5


def tell(agents: Agents, scratch: str, declared: list[str], is_temporary: bool) -> None:
    found, _ = agents.on().try_call(Finder.places, scratch, declared)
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
        """This is called just before COMMAND starts."""
        self._since, self._is_still_staging = time.time_ns(), is_still_staging

    def places(self, scratch: str, declared: list[str]) -> list[str]:
        """Returns the names beside the `declared` paths, or their parents, that are or contain a new file."""
        found, deadline = set[str](), time.monotonic() + _SEARCH
        # The search goes level by level, so that a large input does not use up the time. Each directory
        # comes with the name to report for a new file in it, which is empty on the way to a declared path.
        waiting = collections.deque([(scratch, "")])
        while waiting and time.monotonic() < deadline:
            directory, place = waiting.popleft()
            if directory in declared or place in found:
                continue
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                for entry in (entry for entry in entries if not entry.name.startswith(".scratch-")):
                    leads_to_path = not place and any(paths.is_within(path, entry.path) for path in declared)
                    own = "" if leads_to_path else place or os.path.relpath(entry.path, scratch)
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append((entry.path, own))
                    elif own and entry.is_file(follow_symlinks=False) and self._is_new(entry.stat()):
                        found.add(own)
                    if time.monotonic() > deadline:
                        break
        return sorted(found)

    def _is_new(self, found: os.stat_result) -> bool:
        """An input that arrives while COMMAND runs has a new ctime too, but its original's mtime."""
        return (found.st_mtime_ns if self._is_still_staging else found.st_ctime_ns) > self._since
