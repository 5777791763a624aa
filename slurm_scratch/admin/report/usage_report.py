"""`scratch report`: the usage log, summed by user."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from slurm_scratch.errors import UsageError
from slurm_scratch.jobs import history
from slurm_scratch.text import table
from slurm_scratch.units import format_size, parse_duration

_COUNTED = ("files", "cache_hits", "cache_bytes", "staged_bytes", "saved_bytes", "relay_bytes")
# Each attempt of a requeued job counts as one job.
FIGURES = (
    *("jobs", "bytes", "files", "largest_bytes", "cache_hits", "cache_bytes"),
    *("staged_bytes", "saved_bytes", "relay_bytes"),
    *("parked", "failed_tries", "rescued", "dropped", "dropped_bytes"),
)
# A user's name and uid; a job's id and start.
_Who = tuple[str, int]
_Attempt = tuple[str, int]


def moment(text: str, option: str) -> float:
    """`text` is a date in the node's zone, with or without a time, or else says how long ago."""
    typed = text.strip()
    try:
        # As a duration, 2026-03 would be so many days and hours.
        if date := re.fullmatch(r"([0-9]{4})-([0-9]{1,2})(?:-([0-9]{1,2}))?", typed):
            year, month, day = map(int, date.groups(default="1"))
            return datetime(year, month, day).timestamp()
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(typed).timestamp()
        age = typed.lower().removeprefix("now-").removesuffix(" ago")
        return max(0, time.time() - (0 if age == "now" else parse_duration(age)))
    except (ValueError, OverflowError, OSError):
        hint = "write a date such as 2026-03-01 or 2026-03-01T14:00, or how long ago, such as 7d"
        raise UsageError(f"{option} is '{text}', which is not a time", hint) from None


def by_user(root: str, since: float, until: float) -> list[dict[str, Any]]:
    """A row for each user, with "user", "uid" and FIGURES. Whoever used the most comes first."""
    counts: defaultdict[_Who, Counter[str]] = defaultdict(Counter)
    deleted: defaultdict[_Who, Counter[_Attempt]] = defaultdict(Counter)
    peaks: defaultdict[_Who, dict[_Attempt, int]] = defaultdict(dict)
    for line in history.read(root, since, until):
        who, attempt = (line["user"], line["uid"]), (line["job"], line["started"])
        event, size = line["event"], line.get("bytes", 0)
        if event == "deleted":
            deleted[who][attempt] += size
            counts[who].update({name: line.get(name, 0) for name in _COUNTED})
        elif event == "peak":
            peaks[who][attempt] = max(size, peaks[who].get(attempt, 0))
        else:
            counts[who].update({"failed_tries" if event == "failed" else event: 1, f"{event}_bytes": size})
    users: list[dict[str, Any]] = []
    for who, counted in counts.items():
        # A job that was never sampled held at least what it left.
        jobs = [max(left, peaks[who].get(attempt, 0)) for attempt, left in deleted[who].items()]
        counted.update(jobs=len(jobs), bytes=sum(jobs), largest_bytes=max(jobs, default=0))
        user, uid = who
        users.append({"user": user, "uid": uid, **{name: counted[name] for name in FIGURES}})
    return ranked(users)


def ranked(users: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(users, key=lambda user: (-user["bytes"], user["user"]))


def combine(figure: str, values: Iterable[int]) -> int:
    return max(values, default=0) if figure == "largest_bytes" else sum(values)


def total(users: Sequence[dict[str, Any]]) -> dict[str, int]:
    return {name: combine(name, (user.get(name, 0) for user in users)) for name in FIGURES}


def as_text(users: Sequence[dict[str, Any]]) -> str:
    def row(name: str, use: dict[str, int]) -> list[str]:
        sizes = [use[field] for field in ("bytes", "largest_bytes", "staged_bytes", "saved_bytes")]
        sizes.append(use["cache_bytes"] + use["relay_bytes"])
        counts = [f"{use[field]:,}" for field in ("cache_hits", "parked", "rescued", "dropped")]
        return [name, f"{use['jobs']:,}", *map(format_size, sizes), *counts]

    rows = [row(user["user"], user) for user in users] + [row("(all)", total(users))]
    sizes = ["TOTAL", "PEAK", "STAGED", "SAVED", "READS AVOIDED"]
    return table(["USER", "JOBS", *sizes, "CACHE HITS", "PARKED", "RESCUED", "DROPPED"], rows)
