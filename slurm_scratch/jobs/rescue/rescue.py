"""`python -I -m slurm_scratch.jobs.rescue.rescue ROOT NAME`: one try at saving a parked job's results.

Root reads no note. The copy is a process of the user's, and so is the trimming after a failure.
"""

import math
import os
import sys
import time

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, history, parked, settings, tree
from slurm_scratch.jobs.outcome import Report
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import as_user, hold, notices, rescue_queue, retention
from slurm_scratch.jobs.sweep import sweep
from slurm_scratch.log import log

# A site's own epilog may kill all of a user's processes just as ours has started a rescue.
_PAUSE_AFTER_KILL = 3
_WAIT_FOR_HOLD = 3


def run(config: Config, name: str) -> None:
    report = Report()
    with rescue_queue.turn(config, name) as item:
        if not item:
            return
        _try(config, item, report)
    rescue_queue.start(config)
    retention.enforce_max_size(config, report)
    sweep.tidy(config, report)
    background.report_to_fleet(config)


def _try(config: Config, item: Parked, report: Report) -> None:
    root, owner, began = config.root, history.owner_of(item.record), time.time()
    was_killed, before = item.killed, item.size
    item = _copy(config, item)
    if item.killed and not was_killed:
        time.sleep(_PAUSE_AFTER_KILL)
        notices.tell(config, item.record, notices.find_logs(config, item), _killed_message(item))
        item = _copy(config, item)
    if item.saved:
        log(f"rescue: saved the results of {item.whose}")
        history.add(root, "rescued", owner)
        parked.discard_saved(item)
        return
    before = before or tree.measure(item.directory)
    logs = notices.find_logs(config, item, "logs" if item.in_place else "trim")
    item = item._replace(size=tree.measure(item.directory), trimmed=True, logs=logs or item.logs)
    parked.save_anywhere(item)
    if before > item.size:
        history.add(root, "deleted", owner, bytes=before - item.size)
    if retention.was_last_try(config, item, began):
        retention.drop_expired(config, item, report)


def _copy(config: Config, item: Parked) -> Parked:
    record, limits = item.record, config.rescue
    item = item._replace(tries=item.tries + 1, tried=time.time())
    parked.save_anywhere(item)
    arguments = ["--job", record.job, "--attempt", str(record.attempt), "--node", record.node]
    if dest := parked.take_request(item):
        arguments.append(f"--to={dest}")
    arguments += ["--keep-until", str(int(_kept_until(config, item))), item.directory]
    done = as_user.run(record, "staging.rescue", arguments, limits.memory, limits.timeout, item.name)
    item = item._replace(tried=time.time(), reason=done.failure, killed=done.killed, saved=not done.failure)
    if done.failure:
        parked.save_anywhere(item)
        log(f"rescue: try {item.tries} for {item.whose} failed: {done.failure}", warning=True)
        history.add(config.root, "failed", history.owner_of(record))
    return item


def _kept_until(config: Config, item: Parked) -> float:
    """On a node that Slurm may power off, nothing is promised beyond the hold."""
    request = parked.hold_request(item.record.job)
    # The epilog may still be deciding.
    while (
        time.time() - item.since < _WAIT_FOR_HOLD and os.path.exists(request) and not hold.deadline_of(item)
    ):
        time.sleep(0.02)
    deadline = hold.deadline_of(item)
    return min(deadline if deadline > time.time() else math.inf, item.since + config.rescue.keep)


def _killed_message(item: Parked) -> str:
    return (
        f"the rescue of job {item.record.job}'s results on {item.record.node} was cut short: {item.reason}. "
        "It will go on from where it was. If that keeps happening, the site's clean-up may be killing it: "
        "tell your admin"
    )


if __name__ == "__main__":
    run(settings.load()._replace(root=sys.argv[1]), sys.argv[2])
