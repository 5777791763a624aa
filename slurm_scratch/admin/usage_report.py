"""`scratch report`: the usage log, summed by user."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypedDict

from slurm_scratch.errors import UsageError
from slurm_scratch.jobs import history
from slurm_scratch.text import table
from slurm_scratch.units import format_size, parse_duration

_COUNTED = ("files", "cache_hits", "cache_bytes")


class UserUsage(TypedDict):
    user: str
    uid: int
    # Each attempt of a requeued job counts as one.
    jobs: int
    bytes: int
    files: int
    largest_bytes: int
    cache_hits: int
    cache_bytes: int
    parked: int
    failed_tries: int
    rescued: int
    dropped: int
    dropped_bytes: int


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


def by_user(root: str, since: float, until: float) -> list[UserUsage]:
    """Whoever used the most comes first."""
    counts: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    sizes: defaultdict[tuple[str, int], Counter[tuple[str, int]]] = defaultdict(Counter)
    for line in filter(_is_whole, history.read(root, since, until)):
        who, event, size = (line["user"], line["uid"]), line["event"], line.get("bytes", 0)
        if event == "deleted":
            sizes[who][line["job"], line["started"]] += size
            counts[who].update({name: line.get(name, 0) for name in _COUNTED})
        else:
            counts[who].update({event: 1, f"{event}_bytes": size})
    users = [_usage(*who, counted, list(sizes[who].values())) for who, counted in counts.items()]
    return sorted(users, key=lambda user: (-user["bytes"], user["user"]))


def _is_whole(line: dict[str, Any]) -> bool:
    texts = [line.get(name) for name in ("event", "job", "user")]
    numbers = [line.get("uid"), line.get("started"), *(line.get(name, 0) for name in ("bytes", *_COUNTED))]
    return all(type(text) is str for text in texts) and all(type(number) is int for number in numbers)


def _usage(user: str, uid: int, counts: Counter[str], sizes: list[int]) -> UserUsage:
    return UserUsage(
        user=user,
        uid=uid,
        jobs=len(sizes),
        bytes=sum(sizes),
        files=counts["files"],
        largest_bytes=max(sizes, default=0),
        cache_hits=counts["cache_hits"],
        cache_bytes=counts["cache_bytes"],
        parked=counts["parked"],
        failed_tries=counts["failed"],
        rescued=counts["rescued"],
        dropped=counts["dropped"],
        dropped_bytes=counts["dropped_bytes"],
    )


def total(users: Sequence[UserUsage]) -> dict[str, int]:
    names = [name for name in UserUsage.__annotations__ if name not in ("user", "uid")]
    summed = {name: sum(user[name] for user in users) for name in names}  # type: ignore[literal-required]
    return {**summed, "largest_bytes": max((user["largest_bytes"] for user in users), default=0)}


def as_text(users: Sequence[UserUsage]) -> str:
    def row(name: str, use: dict[str, int]) -> list[str]:
        sizes = [format_size(use[field]) for field in ("bytes", "largest_bytes")]
        counts = [f"{use[field]:,}" for field in ("cache_hits", "parked", "rescued", "dropped")]
        return [name, f"{use['jobs']:,}", *sizes, *counts]

    rows = [row(user["user"], total([user])) for user in users] + [row("(all)", total(users))]
    return table(["USER", "JOBS", "TOTAL", "LARGEST", "CACHE HITS", "PARKED", "RESCUED", "DROPPED"], rows)
