"""`python -I -m slurm_scratch.jobs.rescue.rescue NAME [queued]`: one try at saving a parked job's results.

Root reads no note. The copy is a process of the user's, and so is the trimming after a failure.
"""

import sys
import time

from slurm_scratch.config import Config
from slurm_scratch.jobs import history, parked, settings, tree
from slurm_scratch.jobs.outcome import Report
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import as_user, notices, rescue_queue, retention
from slurm_scratch.jobs.sweep import emptying
from slurm_scratch.log import log

# A site's own epilog may kill all of a user's processes just as ours has started a rescue.
_PAUSE_AFTER_KILL = 3


def run(config: Config, name: str) -> None:
    report = Report()
    with rescue_queue.turn(config, name) as item:
        if not item:
            return
        _try(config, item, report)
    rescue_queue.start(config)
    retention.hold_to_size(config, report)
    emptying.empty(config, report, then=lambda pace: emptying.make_room(config, report, pace))


def _try(config: Config, item: Parked, report: Report) -> None:
    root, owner, began = config.root, history.owner_of(item.record), time.time()
    was_killed, before = item.killed, item.size
    item = _copy(config, item)
    if item.killed and not was_killed:
        time.sleep(_PAUSE_AFTER_KILL)
        notices.tell(config, item.record, _logs(config, item, "logs"), _killed(item))
        item = _copy(config, item)
    if item.saved:
        log(f"rescue: saved the results of {item.whose}")
        history.add(root, "rescued", owner)
        parked.discard_saved(root, item)
        return
    before = before or tree.measure(item.directory)
    logs = _logs(config, item, "logs" if item.in_place else "trim")
    item = item._replace(size=tree.measure(item.directory), trimmed=True, logs=logs or item.logs)
    parked.save_anywhere(root, item)
    if before > item.size:
        history.add(root, "deleted", owner, bytes=before - item.size)
    if retention.was_last_try(config, item, began):
        retention.drop_expired(config, item, report)


def _copy(config: Config, item: Parked) -> Parked:
    record, limits = item.record, config.rescue
    item = item._replace(tries=item.tries + 1, tried=time.time())
    parked.save_anywhere(config.root, item)
    arguments = ["--job", record.job, "--attempt", str(record.attempt), "--node", record.node]
    arguments += ["--keep-until", str(int(item.since + limits.keep)), item.directory]
    failure, _, killed = as_user.run(
        record, "staging.rescue", arguments, limits.memory, limits.timeout, item.name
    )
    item = item._replace(tried=time.time(), reason=failure, killed=killed, saved=not failure)
    if failure:
        parked.save_anywhere(config.root, item)
        log(f"rescue: try {item.tries} for {item.whose} failed: {failure}", warning=True)
        history.add(config.root, "failed", history.owner_of(record))
    return item


def _logs(config: Config, item: Parked, action: str) -> str:
    """Do `action`, which also names the job's output files. Root only hands that text back, in a notice."""
    arguments = [action, item.directory, item.record.directory(config.root)]
    # Deleting many inputs takes time, however short the site has made a try.
    timeout = max(config.rescue.timeout, 600)
    done = as_user.run(item.record, notices.MODULE, arguments, config.rescue.memory, timeout)
    if done.failure:
        log(f"rescue: all of the directory of {item.whose} stays: {done.failure}")
    return next((line for line in done.said.split("\n") if line.startswith("[") and line.isprintable()), "")


def _killed(item: Parked) -> str:
    return (
        f"the rescue of job {item.record.job}'s results on {item.record.node} was cut short: {item.reason}. "
        "It will go on from where it was. If that keeps happening, the site's clean-up may be killing it: "
        "tell your admin"
    )


if __name__ == "__main__":
    site = settings.load()
    if sys.argv[2:] != ["queued"]:
        rescue_queue.add(sys.argv[1])
    run(site, sys.argv[1])
