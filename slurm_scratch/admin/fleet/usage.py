"""The fleet's use, from the nodes' sums for each day."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import msgspec

from slurm_scratch.admin.fleet.directory import Directory
from slurm_scratch.admin.fleet.schema import COLUMNS, Owners, Usage, UserDay
from slurm_scratch.admin.report import usage_report

DAY = 86400
KEPT_DAYS = 92

_USERS = msgspec.json.Decoder(list[UserDay])
_JOBS = msgspec.json.Decoder(dict[str, list[str]])


def whole_days(since: float, until: float, now: float) -> range:
    """The days in UTC that the period touches, as far as the reports go back."""
    return range(int(max(since // DAY, now // DAY - KEPT_DAYS)), math.ceil(until / DAY))


def by_user(directory: Directory, days: range) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """As `usage_report.by_user`, and why each unread node is left out. A job counts on each of its nodes."""

    def of_node(report: Usage) -> list[UserDay]:
        return _summed(row for day in report.days if day.day in days for row in _USERS.decode(day.content))

    nodes, failures = directory.read_all(Usage, of_node)
    users = [
        {"user": row.user, "uid": row.uid, **dict(zip(COLUMNS, row.figures, strict=True))}
        for row in _summed(row for rows in nodes.values() for row in rows)
    ]
    return usage_report.ranked(users), failures


def _summed(rows: Iterable[UserDay]) -> list[UserDay]:
    """A row for each user. Releases may differ in how many columns they write."""
    figures = defaultdict(list)
    for row in rows:
        figures[row.user, row.uid].append(row.figures)
    summed = []
    for (user, uid), own in figures.items():
        columns = zip_longest(*own, [0] * len(COLUMNS), fillvalue=0)
        summed.append(UserDay(user, uid, tuple(map(usage_report.combine, COLUMNS, columns))))
    return summed


def owner_of(job: str, directory: Directory) -> str | None:
    """The user whose job of that id ended last."""
    quoted = f'"{job}"'.encode()

    def of_node(report: Owners) -> list[tuple[int, str]]:
        days = [day for day in report.days if quoted in bytes(day.content)]
        return [
            (day.day, user) for day in days for user, ids in _JOBS.decode(day.content).items() if job in ids
        ]

    owners, _ = directory.read_all(Owners, of_node)
    _, user = max((owner for found in owners.values() for owner in found), default=(0, None))
    return user
