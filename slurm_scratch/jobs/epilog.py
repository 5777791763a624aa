"""Takes a job's directory away, in a time that does not depend on what is in it."""

import os
import time

from slurm_scratch.config import Config
from slurm_scratch.errors import explain
from slurm_scratch.jobs import background, exports, places, records, reserve, retire

# slurmd runs no Prolog for a job that it still remembers, and forgets ended jobs at most once in two seconds.
# The controller restarts a requeued job just one second after it may be forgotten, counting from our return.
_REQUEUE_PAUSE = 2


def run(config: Config, job: str, restarts: str) -> tuple[str, str]:
    """What was done, and a warning if something is left to the sweep."""
    requeued = False
    try:
        # The node takes no new job while an epilog runs.
        with places.Lock(patience=5):
            record = _find(config.root, job)
            # The Epilog of a requeued job already sees the next attempt's count.
            requeued = restarts not in ("", str(record.attempt if record else 0))
            outcome = _end(config, job, record) + ("; the job is requeued" if requeued else ""), ""
    except (OSError, records.NewerFormatError) as error:
        outcome = "has ended", f"its directory stays for now: {explain(error)}"
    if os.path.isdir(places.state(config.root, "jobs")):
        background.start("sweep", "hook")
    if requeued:
        time.sleep(_REQUEUE_PAUSE)
    return outcome


def _find(root: str, job: str) -> records.Record | None:
    # For a job that the controller has forgotten, Slurm gives the wrong user and no leader.
    record = records.load(records.path(root, job))
    return record or next((found for found in records.read_all(root) if job in found.components), None)


def _end(config: Config, job: str, record: records.Record | None) -> str:
    root = config.root
    if not record:
        exports.withdraw(job)
        return "has no record here"
    if others := [component for component in record.components if component != job]:
        reserve.with_room(root, lambda: records.save(root, record._replace(components=others)))
        if job != record.job:
            exports.withdraw(job)
        return f"has ended; {record.directory(root)} stays for {', '.join(others)}"
    return f"has ended; {record.directory(root)} {retire.retire(config, record)}"
