"""Slurm starts a dependent job without waiting for a rescue. So an input that is in a DEST waits here."""

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import queue
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.save.attempt import entries_of, hidden_directory, job_of, owned, restarts_of
from slurm_scratch.text import say

# Seconds that the last node has to commit the rescues, before the reader does.
_TO_COMMIT = 30
# A reader that has waited in vain leaves this file in the attempt's directory, with `_signs_of_life` in it.
_OVERDUE = "overdue"


def await_rescues(sources: Iterable[str], config: Config) -> None:
    def wait() -> None:
        on_disk = {os.path.expanduser(source) for source in sources if "://" not in source}
        since = time.monotonic()
        for hidden in _hidden_directories(on_disk, agents.meter):
            _await_attempts(hidden, since, agents.meter)

    with Agents(None, config.staging.stall_timeout) as agents:
        agents.here("looking for rescues", wait)


def _hidden_directories(sources: set[str], meter: Meter) -> Iterator[str]:
    """Yields the hidden directory of each DEST that is, or contains, one of `sources`.

    No directory is listed, as it may be large."""

    def place_of(source: str) -> str:
        meter.advance(0, source)
        with contextlib.suppress(OSError, ValueError):  # The stage-in will say what is wrong.
            if stat.S_ISREG(os.lstat(source).st_mode) and not _may_be_archive(source):
                return os.path.dirname(source)
        return source

    places = set(parallel.ordered(place_of, sources, parallel.Growing()))
    real = {PurePath(os.path.realpath(place)) for place in places if "\0" not in place}
    for dest in sorted({str(each) for path in real for each in (path, *path.parents)}):
        meter.advance(0, dest)
        fresh.refresh(dest)
        for_each_node = os.path.join(dest, paths.NODE)
        for name in hidden_directory(dest, _may_be_archive(dest)), hidden_directory(for_each_node):
            yield from filter(os.path.isdir, (name, f"{name}-{os.geteuid()}"))


def _may_be_archive(path: str) -> bool:
    return path.lower().endswith(paths.ARCHIVES) and not os.path.isdir(path)


def _await_attempts(hidden: str, since: float, meter: Meter) -> None:
    """The time for a rescue to begin counts from `since`, so waits for rescues that never come overlap."""
    from slurm_scratch.staging.save import waiting

    attempts = []
    with contextlib.suppress(PermissionError):  # They are another user's.
        attempts = [name for name, path in owned(hidden, "run", "ended").items() if waiting.due(path)]
    ended, is_certain = _of_ended_jobs(attempts)
    for name in ended:
        if directory := owned(hidden, "run", "ended").get(name):
            signs = _signs_of_life(directory)
            may_come = signs or time.monotonic() < since + waiting.TO_BEGIN
            if may_come and signs != _signs_when_overdue(directory):
                _await_attempt(hidden, name, meter)
        if directory := owned(hidden, "run", "ended").get(name):
            hint = f"`scratch status {job_of(name)}` shows where they are"
            say(f"{os.path.dirname(hidden)} is read without the last results of job {job_of(name)}", hint)
            if is_certain:
                with contextlib.suppress(OSError):
                    Path(directory, _OVERDUE).write_text(_signs_of_life(directory))


def _signs_of_life(directory: str) -> str:
    return " ".join(sorted(entry for entry in entries_of(directory) if entry.startswith(("busy-", "part-"))))


def _signs_when_overdue(directory: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return Path(directory, _OVERDUE).read_text()
    return None


def _await_attempt(hidden: str, name: str, meter: Meter) -> None:
    from slurm_scratch.staging.save import rescue, waiting

    waiting.for_rescue(hidden, name, meter, say)
    ended, deadline = f"{hidden}/ended-{name}", time.monotonic() + _TO_COMMIT
    with contextlib.suppress(OSError, ScratchError):
        if all(rescue.is_whole(ended, node) for node in waiting.due(ended)):
            while name in owned(hidden, "ended") and time.monotonic() < deadline:
                meter.advance(0)
                time.sleep(0.2)
            rescue.finish(ended, meter)


def _of_ended_jobs(attempts: Iterable[str]) -> tuple[list[str], bool]:
    """Returns the attempts that have ended, and whether Slurm has said so. If not, any may have ended."""
    own = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_RESTART_COUNT') or 0}."
    others = [name for name in attempts if not name.startswith(own)]
    try:
        active = queue.active_jobs(os.getuid(), client_env(), timeout=20) if others else {}
    except ScratchError:
        return others, False
    running = {job: started.restarts for job, started in active.items() if not started.is_ending}
    return [name for name in others if running.get(job_of(name)) != restarts_of(name)], True
