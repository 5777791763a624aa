"""All the work that a hook must not wait for.

Any number may run at once, and any may be killed: each step is one rename, and the next sweep goes on.
"""

import contextlib
import os
from functools import partial
from typing import Literal

from slurm_scratch import readiness
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import history, places
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.rescue import notices, retention
from slurm_scratch.jobs.sweep import emptying, holdings, orphans, tmp_fs

# A hook's sweep may follow any job, so it leaves alone what costs the controller or the disk more.
# An admin's waits its turn behind the others, and retries rescues without their pause.
Caller = Literal["hook", "timer", "admin"]


def run(config: Config, caller: Caller, *, dry_run: bool = False) -> list[Outcome]:
    if not dry_run:
        holdings.update(config.root)
    if refusal := readiness.refusal(config):
        raise ScratchError(refusal, "run `scratch check`, then `scratch provision`")
    # Until a prolog has run, whatever is below the root is someone else's.
    if not os.path.isdir(places.state(config.root, "jobs")):
        return []
    report, thorough = Report(dry_run=dry_run), caller != "hook"
    patience = float("inf") if caller == "admin" else 0

    try:
        with places.Lock("orphans", patience):
            orphans.collect(config, report, thorough=thorough)
    except TimeoutError:  # Another sweep is waiting for the controller.
        pass
    tmp_fs.clear(config.root, report)
    if thorough and not dry_run:
        with contextlib.suppress(OSError):  # The disk may be read-only.
            notices.retry(config.root)
            history.prune(config.root)
    retention.tend(config, report, at_once=caller == "admin")
    emptying.empty(
        config, report, patience=patience, then=partial(emptying.make_room, config, report, thorough=thorough)
    )
    return report.outcomes
