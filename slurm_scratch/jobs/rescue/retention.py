"""When parked results are tried again, and when they are given up."""

import contextlib
import os
import time
from collections import Counter
from functools import partial

from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config
from slurm_scratch.jobs import history, parked, places, space, trash
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import notices, rescue_queue
from slurm_scratch.units import format_date, format_duration, format_size

# Lustre, GPFS and automounted homes can arrive long after the first sweep of a boot.
_BOOT_GRACE = 3600


def tend(config: Config, report: Report, *, at_once: bool) -> None:
    """Start the rescues that are due, each in its own process."""
    enforce_max_size(config, report)
    dropped, due = report.paths("drop"), []
    for item in parked.read_all(config.root):
        if item.directory in dropped or parked.is_being_rescued(item):
            continue
        if item.saved:
            if not report.dry_run:
                parked.discard_saved(item)
        elif not config.rescue.enabled:
            if time.time() >= _expiry(config, item):
                drop_expired(config, item, report)
        elif at_once or _is_due(config, item):
            due.append(item)
    if not report.dry_run:
        for item in due:
            rescue_queue.add(item.name)
    started = {item.name for item in due} if report.dry_run or not due else rescue_queue.start(config)
    for item in due:
        if item.name in started:
            report.add(Outcome("rescue", item.directory, f"try {item.tries + 1} for {item.whose}"))
        else:
            waits = f"its rescue is queued, as rescue.parallel is {config.rescue.parallel}"
            report.add(Outcome("keep", item.directory, waits))


def _expiry(config: Config, item: Parked) -> float:
    return item.since + config.rescue.keep


def _is_due(config: Config, item: Parked) -> bool:
    now = time.time()
    return (
        rescue_queue.is_queued(item)
        or parked.is_retry_wanted(config.root, item.name)
        or not 0 <= now - item.tried < config.rescue.retry
        or item.tried < _expiry(config, item) <= now
        or was_last_try(config, item, now)
    )


def was_last_try(config: Config, item: Parked, began: float) -> bool:
    """Whether results go if the try at `began` fails: they have expired, and the try was a fair one."""
    # A clean-up that kills every try still lets each make progress.
    end = _expiry(config, item) + (config.rescue.keep if item.killed else 0)
    return began >= end and not _is_early_in_boot(item) and not item.in_place


def _is_early_in_boot(item: Parked) -> bool:
    """A job that ran in this boot has shown that the node's filesystems were there."""
    if item.record.boot == boot_id():
        return False
    if not os.path.exists(stamp := f"{places.RUN}/rescuing-since"):
        places.write(stamp, "")
    return time.time() - os.stat(stamp).st_mtime < _BOOT_GRACE


def drop_expired(config: Config, item: Parked, report: Report) -> None:
    why = f"rescue.keep is {format_duration(config.rescue.keep)}"
    report.carry_out(_dropped(item, why), partial(_drop, config, item, why))


def enforce_max_size(config: Config, report: Report) -> None:
    limit = space.share(config.root, config.rescue.max_size)
    items = [item for item in _droppable(config, report) if not _is_early_in_boot(item)]
    for item in over_limit(items, limit):
        _drop_if_idle(config, item, f"rescue.max_size is {format_size(limit)}", report)


def give_way(config: Config, report: Report, needed: int) -> bool:
    """Drop one job's results, if any can go: running jobs lack `needed` bytes that they reserved."""
    why = f"running jobs had reserved {format_size(needed)} more than was free"
    chosen = to_free(_droppable(config, report), needed)
    return any(_drop_if_idle(config, item, why, report) for item in chosen)


def crowding(config: Config) -> str:
    """Why the node should take no jobs, if it is parked results that leave less than health.min_free."""
    root, items = config.root, parked.read_all(config.root)
    size = sum(item.size for item in items)
    least, free = space.share(root, config.health.min_free), space.free(root)
    # What jobs hold and have left will come back. Until it has, the results must fill the disk on their own.
    is_busy = bool(places.names(places.state(root, "jobs")))
    with contextlib.suppress(PermissionError):
        leased = set(places.names(places.state(root, "leases"))) - {item.record.user for item in items}
        is_busy = is_busy or bool(leased or trash.read_all(root))
    capacity = space.share(root, 1.0)
    is_filled = capacity - size < least if is_busy else free + size >= least
    if not (size and free < least and is_filled):
        return ""
    return f"unsaved results fill {root}: they hold {format_size(size)}, and {format_size(free)} is free"


def _droppable(config: Config, report: Report) -> list[Parked]:
    """The parked jobs whose rescue has failed and that have been trimmed, or all if rescue is off."""
    gone = report.paths("drop")
    return [
        item
        for item in parked.read_all(config.root)
        if (item.trimmed or not config.rescue.enabled)
        and not (item.saved or item.in_place or item.directory in gone)
    ]


def over_limit(items: list[Parked], limit: int) -> list[Parked]:
    """The results to drop: any that could never fit in `limit`, then others until the rest do."""
    kept = [item for item in items if item.size <= limit]
    excess = sum(item.size for item in kept) - limit
    return [item for item in items if item.size > limit] + _oldest_of_largest_users(kept, excess)


def to_free(items: list[Parked], needed: int) -> list[Parked]:
    """The results to drop for `needed` bytes. Users who hold too little of that to help are spared."""
    sizes = _by_user(items)
    least = needed / 10 / max(len(sizes), 1)
    return _oldest_of_largest_users([item for item in items if sizes[item.record.uid] >= least], needed)


def _by_user(items: list[Parked]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for item in items:
        sizes[item.record.uid] += item.size
    return sizes


def _oldest_of_largest_users(items: list[Parked], amount: int) -> list[Parked]:
    """Choose the oldest of whoever holds the most, so that one user's failures do not cost another's."""
    kept, chosen = sorted((item for item in items if item.size), key=lambda item: item.since), []
    while amount > 0 and kept:
        [(uid, _)] = _by_user(kept).most_common(1)
        chosen.append(oldest := next(item for item in kept if item.record.uid == uid))
        kept.remove(oldest)
        amount -= oldest.size
    return chosen


def _drop_if_idle(config: Config, item: Parked, why: str, report: Report) -> bool:
    def drop() -> bool:
        try:
            with parked.lock(item.name):
                return _drop(config, item, why)
        except TimeoutError:  # It may yet be saved.
            return False

    return report.carry_out(_dropped(item, why), drop)


def _drop(config: Config, item: Parked, why: str) -> bool:
    if not parked.discard(item):
        return False
    history.add(config.root, "dropped", history.owner_of(item.record), bytes=item.size)
    message = f"{item.record.node} deleted the unsaved results of job {item.record.job} "
    message += f"({format_size(item.size)}) on {format_date(time.time())}: {why}"
    notices.leave(item, message + (f". Its rescue had failed: {item.reason}" if item.reason else ""))
    return True


def _dropped(item: Parked, why: str) -> Outcome:
    return Outcome("drop", item.directory, f"{why}, and the results of {item.whose} were not saved")
