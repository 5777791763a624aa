"""The fleet's use, from the nodes' sums for each day."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from slurm_scratch.admin.fleet.schema import Usage, UserDay
from slurm_scratch.admin.report import usage_report
from slurm_scratch.errors import ScratchError

DAY = 86400
KEPT_DAYS = 92

_USERS = msgspec.json.Decoder(list[UserDay])


def whole_days(since: float, until: float, now: float) -> range:
    """The days in UTC that the period touches, as far as the reports go back."""
    return range(int(max(since // DAY, now // DAY - KEPT_DAYS)), -int(-until // DAY))


def by_user(reports: Iterable[Usage], days: range) -> list[dict[str, Any]]:
    """As `usage_report.by_user`. A job counts once on each of its nodes."""
    gc.disable()  # It would go through the rows again and again as they pile up, and find no cycle.
    # By the names of the figures, since releases may differ in those.
    rows: dict[tuple[str, ...], dict[tuple[str, int], list[tuple[int, ...]]]] = {}
    for report in reports:
        for day in report.days:
            if day.day in days:
                alike = rows.setdefault(day.columns, defaultdict(list))
                try:
                    for user, uid, figures in _USERS.decode(day.users):
                        alike[user, uid].append(figures)
                except ValueError:
                    hint = f"delete {report.node}.usage in fleet.directory, and the node will write it again"
                    raise ScratchError(f"the report of {report.node} is damaged", hint) from None
    parts = defaultdict(list)
    for columns, users in rows.items():
        for who, own in users.items():
            by_column = zip(columns, zip(*own, strict=False), strict=False)
            parts[who].append({name: usage_report.combine(name, values) for name, values in by_column})
    return usage_report.ranked(
        {"user": user, "uid": uid, **usage_report.total(own)} for (user, uid), own in parts.items()
    )


def owner_of(job: str, reports: Iterable[Usage]) -> str | None:
    """The user whose job of that id ended last."""
    quoted, found = f'"{job}"'.encode(), []
    for day in (day for report in reports for day in report.days):
        if quoted in bytes(day.jobs):
            users = msgspec.json.decode(day.jobs, type=dict[str, list[str]])
            found += [(day.day, user) for user, jobs in users.items() if job in jobs]
    return max(found)[1] if found else None
