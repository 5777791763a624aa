"""Takes a job's directory away, in a time that does not depend on what is in it."""

import os

from slurm_scratch.config import Config
from slurm_scratch.errors import explain
from slurm_scratch.jobs import background, exports, places, records, reserve, retire


def run(config: Config, job: str) -> tuple[str, str]:
    """What was done, and a warning if something is left to the sweep."""
    try:
        # The node takes no new job while an epilog runs.
        with places.Lock(patience=5):
            outcome = _end(config, job), ""
    except (OSError, records.NewerFormatError) as error:
        outcome = "has ended", f"its directory stays for now: {explain(error)}"
    if os.path.isdir(places.state(config.root, "jobs")):
        background.start("sweep", "hook")
    return outcome


def _end(config: Config, job: str) -> str:
    # For a job that the controller has forgotten, Slurm gives the wrong user and no leader.
    root = config.root
    record = records.load(records.path(root, job))
    record = record or next((found for found in records.read_all(root) if job in found.components), None)
    if not record:
        exports.withdraw(job)
        return "has no record here"
    if others := [component for component in record.components if component != job]:
        reserve.with_room(root, lambda: records.save(root, record._replace(components=others)))
        if job != record.job:
            exports.withdraw(job)
        return f"has ended; {record.directory(root)} stays for {', '.join(others)}"
    return f"has ended; {record.directory(root)} {retire.retire(config, record)}"
