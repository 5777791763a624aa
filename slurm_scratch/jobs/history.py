"""The usage log: what each job held, and what became of its results. `scratch report` sums it.

usage/YYYY-MM-DD has a line of JSON for each event of that day in UTC. Every line has format, time, event,
job, started, uid and user.

deleted    bytes and files that were deleted, and what the job marked: cache_hits, cache_bytes, staged_bytes,
           saved_bytes and relay_bytes. A tree that goes in several parts has a line for each.
peak       the most bytes that the job was seen to hold while it ran.
parked, failed, rescued, dropped    the fate of results; the last has bytes.
"""

import os
import time

from slurm_scratch import layout
from slurm_scratch.jobs import places
from slurm_scratch.jobs.records import Record
from slurm_scratch.lean import Any, Iterator, NamedTuple, dumps, loads, suppress

FORMAT = 1
KEEP = 366 * 86400
_MOST_DIGITS = 16
# Days are compared as text, so a year must have four digits.
_LATEST_TIME = 1 << 37


class Owner(NamedTuple):
    """One attempt of a job. Its label goes into a tree's name in the trash, and so outlasts the record."""

    job: str
    started: int
    uid: int
    user: str

    @property
    def label(self) -> str:
        return f"{self.job}.{self.started}.{self.uid}.{self.user}"


def owner_of(record: Record) -> Owner:
    return Owner(record.job, int(record.started), record.uid, record.user[:40])


def owner_in(label: str) -> Owner | None:
    with suppress(ValueError):
        job, started, uid, user = label.split(".", 3)
        return Owner(job, int(started), int(uid), user)
    return None


class Deleted:
    """Counts what was deleted. Call an instance with each file and directory that is gone."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(("bytes", "files", "cache_hits", "cache_bytes", *layout.FIGURES), 0)

    def __call__(self, name: str, found: os.stat_result, is_last_link: bool) -> None:
        self.counts["files"] += 1
        self.counts["bytes"] += found.st_blocks * 512 if is_last_link else 0
        if name.startswith(layout.HIT):
            self.counts["cache_hits"] += 1
            self._add("cache_bytes", name.removeprefix(layout.HIT))
        elif name.startswith(layout.COUNT):
            figure, _, rest = name.removeprefix(layout.COUNT).partition(".")
            if figure in layout.FIGURES:
                self._add(figure, rest)

    def _add(self, figure: str, text: str) -> None:
        size = text.partition(".")[0]
        if size.isdecimal() and len(size) <= _MOST_DIGITS:
            self.counts[figure] += int(size)


def add(root: str, event: str, owner: Owner, **counts: int) -> None:
    """A line that cannot be written is lost, and stops nothing."""
    now = time.time()
    line = dumps({"format": FORMAT, "time": int(now), "event": event, **owner._asdict(), **counts})
    with suppress(OSError):
        places.make_directory(directory := places.state(root, "usage"), 0o700)
        file = os.open(f"{directory}/{_day(now)}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, f"{line}\n".encode())
        finally:
            os.close(file)


def read(root: str, since: float, until: float) -> Iterator[dict[str, Any]]:
    """Passes over lines from a newer version, and those that a full disk or a power cut has spoilt."""
    directory = places.state(root, "usage")
    for day in places.names(directory):
        if _day(since) <= day <= _day(until):
            with suppress(FileNotFoundError), open(f"{directory}/{day}", "rb") as lines:
                for line in lines:
                    with suppress(ValueError, KeyError, TypeError):
                        # A spoilt line has no end, so the next one is joined to it.
                        event = loads(line[line.rindex(b'{"format": ') :].decode())
                        if _is_readable(event) and int(since) <= event["time"] < until:
                            yield event


def _is_readable(event: dict[str, Any]) -> bool:
    if event["format"] > FORMAT:
        return False
    texts = [event[name] for name in ("event", "job", "user")]
    numbers = [event["uid"], event["started"], *(event.get(name, 0) for name in Deleted().counts)]
    return all(type(text) is str for text in texts) and all(type(number) is int for number in numbers)


def prune(root: str) -> None:
    directory = places.state(root, "usage")
    for day in places.names(directory):
        if day < _day(time.time() - KEEP):
            places.remove(f"{directory}/{day}")


def _day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(min(max(moment, 0), _LATEST_TIME)))
