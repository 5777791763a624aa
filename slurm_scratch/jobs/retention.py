"""When parked results are tried again, and when they are given up."""

import time
from collections import Counter
from functools import partial

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, parked, space
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.units import format_duration, format_size


def has_expired(config: Config, item: Parked) -> bool:
    return time.time() >= item.since + config.rescue.keep


def tend(config: Config, report: Report, *, at_once: bool) -> None:
    """Start the rescues that are due, each in its own process: one dead file server holds up no other."""
    hold_to_size(config, report)
    dropped = {outcome.path for outcome in report.outcomes if outcome.action == "drop"}
    for item in parked.read_all(config.root):
        if item.directory in dropped or _is_being_rescued(item):
            continue
        # Expired results get a last try, after which the rescue drops them.
        due = at_once or has_expired(config, item) or not 0 <= time.time() - item.tried < config.rescue.retry
        if config.rescue.enabled and due:
            reason = f"try {item.tries + 1} for job {item.record.job} of {item.record.user}"
            start = partial(background.start, "rescue", item.name)
            report.attempt(Outcome("rescue", item.directory, reason), start)
        elif has_expired(config, item):
            drop_expired(config, item, report)


def drop_expired(config: Config, item: Parked, report: Report) -> None:
    why = f"rescue.keep is {format_duration(config.rescue.keep)}"
    report.attempt(_dropped(item, why), partial(parked.discard, config.root, item.name))


def hold_to_size(config: Config, report: Report) -> None:
    limit = space.share(config.root, config.rescue.max_size)

    def discard(item: Parked) -> bool:
        try:
            with parked.lock(item.name):
                return parked.discard(config.root, item.name)
        except TimeoutError:  # It may yet be saved.
            return False

    for item in over_limit(parked.read_all(config.root), limit):
        why = f"rescue.max_size is {format_size(limit)}"
        report.attempt(_dropped(item, why), partial(discard, item))


def over_limit(items: list[Parked], limit: int) -> list[Parked]:
    """Those to drop: any that could never fit, then the oldest of whoever holds the most.

    So one user's failures do not push out another's. Results that have not been tried have no size yet.
    """
    dropped = [item for item in items if item.size > limit]
    kept = sorted((item for item in items if 0 < item.size <= limit), key=lambda item: item.since)
    held: Counter[int] = Counter()
    for item in kept:
        held[item.record.uid] += item.size
    while held.total() > limit:
        uid = held.most_common(1)[0][0]
        dropped.append(oldest := next(item for item in kept if item.record.uid == uid))
        kept.remove(oldest)
        held[uid] -= oldest.size
    return dropped


def _is_being_rescued(item: Parked) -> bool:
    try:
        with parked.lock(item.name):
            return False
    except TimeoutError:
        return True


def _dropped(item: Parked, why: str) -> Outcome:
    whose = f"job {item.record.job} of {item.record.user}"
    return Outcome("drop", item.directory, f"{why}, and the results of {whose} were not saved")
