"""All the work that a hook must not wait for.

Any number may run at once, and any may be killed: each step is one rename, and the next sweep goes on.
"""

import contextlib
import math
import os
import sys
from functools import partial
from typing import Literal

from slurm_scratch import process, readiness
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import background, history, legacy, peaks, places, records, reserve, settings, site
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.rescue import keep_on, notices, retention
from slurm_scratch.jobs.sweep import emptying, holdings, orphans, tmp_fs
from slurm_scratch.slurm import node_state

# A hook's sweep may follow any job, so it leaves alone what costs the controller or the disk more.
# An admin's waits its turn behind the others, and retries rescues without their pause.
Caller = Literal["hook", "timer", "admin"]
_CHECK_TIMEOUT = 60


def run(config: Config, caller: Caller, *, dry_run: bool = False) -> list[Outcome]:
    report = Report(dry_run=dry_run)
    try:
        if not dry_run:
            holdings.update(config.root)
        refusal = readiness.refusal(config)
        for each in settings.each_root(config):
            if not (refusal and each is config) and places.is_laid_out(each.root):
                _sweep(each, caller, report)
        if refusal:
            raise ScratchError(refusal, "run `scratch check`, then `scratch provision`")
    finally:
        if not dry_run:
            with contextlib.suppress(OSError):
                keep_on.end_if_forgotten()
            background.report_to_fleet(config)
    return report.outcomes


def _sweep(config: Config, caller: Caller, report: Report) -> None:
    root, thorough = config.root, caller != "hook"
    if not report.dry_run:
        with places.Lock():
            legacy.migrate(root)
    # Another sweep may be waiting for the controller.
    with contextlib.suppress(TimeoutError), places.Lock("orphans", _patience(caller)):
        orphans.collect(config, report, thorough=thorough)
    if not report.dry_run:
        with contextlib.suppress(OSError):  # /run may be full.
            keep_on.start_if_needed(config)
    tmp_fs.clear(root, report)
    if thorough and not report.dry_run:
        with contextlib.suppress(OSError):  # The disk may be read-only.
            notices.retry(root)
            history.prune(root)
            peaks.sample(root, records.read_all(root))
    retention.tend(config, report, at_once=caller == "admin")
    tidy(config, report, caller)


def _patience(caller: Caller) -> float:
    return math.inf if caller == "admin" else 0


def tidy(config: Config, report: Report, caller: Caller = "hook") -> None:
    """Free what may be freed, and drain the node if parked results fill it even so."""
    make_room = partial(emptying.make_room, config, report, thorough=caller != "hook")
    emptying.empty(config, report, patience=_patience(caller), then=make_room)
    if not report.dry_run and config.root == settings.load().root:
        # One at a time, or a slow check could drain the node after a later one has found it sound.
        with contextlib.suppress(OSError, ScratchError), places.Lock("crowded", _CHECK_TIMEOUT):
            _drain_while_crowded(config)


def _drain_while_crowded(config: Config) -> None:
    """A site need not have our health check, so the sweep runs it until the node has been resumed."""
    mark, is_crowded = places.state(config.root, "crowded"), retention.crowding(config)
    if not (is_crowded or os.path.exists(mark)):
        return
    with contextlib.suppress(OSError):
        reserve.with_room(config.root, lambda: places.write(mark, ""))
    check = [sys.executable, "-I", "-m", "slurm_scratch", "check", "--critical", "--drain", "--timeout=15"]
    process.run(check, timeout=_CHECK_TIMEOUT)
    # A check that could not finish finds no fault, but resumes nothing.
    node = process.run(["scontrol", "show", "node", site.node()], timeout=10, env=site.client_env())
    if not is_crowded and not node_state.parse(node.stdout).reason.startswith(site.OUR_DRAIN):
        places.remove(mark)
