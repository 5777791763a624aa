"""`scratch report`: the usage log, summed by user."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from slurm_scratch.errors import UsageError
from slurm_scratch.jobs import history
from slurm_scratch.text import table
from slurm_scratch.units import format_size, parse_duration

_COUNTED = ("files", "cache_hits", "cache_bytes")
# Each attempt of a requeued job counts as one job.
_FIGURES = (
    *("jobs", "bytes", "files", "largest_bytes", "cache_hits", "cache_bytes"),
    *("parked", "failed_tries", "rescued", "dropped", "dropped_bytes"),
)


def moment(text: str, option: str) -> float:
    """From a date, with or without a time, in the node's zone; or from how long ago it was."""
    typed = text.strip()
    try:
        # As a duration, 2026-03 would be so many days and hours.
        if day := re.fullmatch(r"([0-9]{4})-([0-9]{1,2})(?:-([0-9]{1,2}))?", typed):
            return datetime(int(day[1]), int(day[2]), int(day[3] or 1)).timestamp()
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(typed).timestamp()
        age = typed.lower().removeprefix("now-").removesuffix(" ago")
        return max(0, time.time() - (0 if age == "now" else parse_duration(age)))
    except (ValueError, OverflowError, OSError):
        hint = "write a date such as 2026-03-01 or 2026-03-01T14:00, or how long ago, such as 7d"
        raise UsageError(f"{option} is '{text}', which is not a time", hint) from None


def by_user(root: str, since: float, until: float) -> list[dict[str, Any]]:
    """Each one's user, uid and _FIGURES. Whoever used the most comes first."""
    counts: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    sizes: defaultdict[tuple[str, int], Counter[tuple[str, int]]] = defaultdict(Counter)
    for line in history.read(root, since, until):
        who, event, size = (line["user"], line["uid"]), line["event"], line.get("bytes", 0)
        if event == "deleted":
            sizes[who][line["job"], line["started"]] += size
            counts[who].update({name: line.get(name, 0) for name in _COUNTED})
        else:
            counts[who].update({"failed_tries" if event == "failed" else event: 1, f"{event}_bytes": size})
    users: list[dict[str, Any]] = []
    for (user, uid), counted in counts.items():
        jobs = sizes[user, uid].values()
        counted.update(jobs=len(jobs), bytes=sum(jobs), largest_bytes=max(jobs, default=0))
        users.append({"user": user, "uid": uid, **{name: counted[name] for name in _FIGURES}})
    return sorted(users, key=lambda user: (-user["bytes"], user["user"]))


def total(users: Sequence[dict[str, Any]]) -> dict[str, int]:
    summed = {name: sum(user[name] for user in users) for name in _FIGURES}
    return summed | {"largest_bytes": max((user["largest_bytes"] for user in users), default=0)}


def as_text(users: Sequence[dict[str, Any]]) -> str:
    def row(name: str, use: dict[str, int]) -> list[str]:
        sizes = [format_size(use[field]) for field in ("bytes", "largest_bytes")]
        counts = [f"{use[field]:,}" for field in ("cache_hits", "parked", "rescued", "dropped")]
        return [name, f"{use['jobs']:,}", *sizes, *counts]

    rows = [row(user["user"], user) for user in users] + [row("(all)", total(users))]
    return table(["USER", "JOBS", "TOTAL", "LARGEST", "CACHE HITS", "PARKED", "RESCUED", "DROPPED"], rows)
