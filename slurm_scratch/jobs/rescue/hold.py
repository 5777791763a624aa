"""`python -I -m slurm_scratch.jobs.rescue.hold JOBID`: the end of an epilog whose job left unsaved results.

Slurm powers off no node whose epilog is running, and in a cloud the disk goes with the node. So where it may
power this one off, the epilog waits here while the rescue is tried again and again. See also `keep_on`.
"""

import math
import os
import signal
import sys
import time
from collections.abc import Callable

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, parked, places, records, settings, site
from slurm_scratch.jobs.hooks import epilog
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import notices, rescue_queue
from slurm_scratch.log import log
from slurm_scratch.slurm import power

_PAUSE_BETWEEN_TRIES, _TICK = 10, 1
# A rescue that ends sooner than this is not worth a notice.
_QUIET = 5


def deadline_of(item: Parked) -> float:
    """When the hold of these results ends, or 0 if they have had none in this boot."""
    return float(places.read(parked.in_memory(item.name, "held")) or 0)


def set_deadline(item: Parked, deadline: float) -> None:
    places.write(parked.in_memory(item.name, "held"), str(deadline))


def may_power_off(node: str, patience: float = math.inf) -> bool:
    """A node that only `keep_on` has excluded from power saving will soon be back in it."""
    if os.path.exists(exclusion_mark()):
        return True
    return power.Power(node, site.client_env(), patience).suspend_time() < math.inf


def exclusion_mark() -> str:
    """The file that names this host's node while we may have it in SuspendExcNodes. It outlives a crash."""
    return f"/var/lib/slurm-scratch/kept-on.{os.uname().nodename}"


def _hasten(config: Config, wanted: Callable[[Parked], bool]) -> list[Parked]:
    """Returns the wanted results that are unsaved, having started those rescues that have had their pause."""
    unsaved = []
    for each in settings.each_root(config):
        for item in parked.read_all(each.root):
            if wanted(item) and not item.saved:
                unsaved.append(item)
                if config.rescue.enabled and _has_paused(config, item) and not parked.is_being_rescued(item):
                    rescue_queue.add(item.name)
        rescue_queue.start(each)
    return unsaved


def _has_paused(config: Config, item: Parked) -> bool:
    """The pause between tries grows with the wait, as each failure is logged."""
    pause = max(_PAUSE_BETWEEN_TRIES, (time.time() - item.since) / 60)
    return time.time() - item.tried >= min(pause, config.rescue.retry)


def wait(config: Config, deadline: float) -> list[Parked]:
    """Try all rescues until they have succeeded. Returns those that have not by the deadline."""
    while (unsaved := _hasten(config, lambda _: True)) and time.time() < deadline:
        time.sleep(_TICK)
    return unsaved


def hold(config: Config, wanted: Callable[[Parked], bool], keep_node_on: Callable[[], bool]) -> None:
    """Try each wanted rescue until its deadline, and tell its user. `keep_node_on` says whether it could."""
    told: dict[str, Parked] = {}
    while unsaved := _hasten(config, lambda item: wanted(item) and time.time() < deadline_of(item)):
        is_kept_on = keep_node_on()
        for item in unsaved:
            if item.name not in told and time.time() - item.since > _QUIET:
                told[item.name] = item
                _tell(item, is_kept_on)
        time.sleep(_TICK)
    for item in told.values():
        if parked.find(item.root, item.name):
            log(f"Slurm may now power {item.record.node} off with the results of {item.whose}", warning=True)
    background.report_to_fleet(config)


def _tell(item: Parked, is_kept_on: bool) -> None:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(deadline_of(item)))
    outlook = f"so it is kept on until {when}" if is_kept_on else "and it cannot be kept on"
    message = (
        f"Slurm may power {item.record.node} off, {outlook} to rescue the results of job {item.record.job}"
    )
    log(message, warning=not is_kept_on)
    notices.leave(item, f"{message}. What is not saved is lost if the disk goes with the node", dropped=False)


def _epilog_deadline(config: Config, began: float) -> float:
    """When the epilog must stop waiting, or 0 if Slurm leaves this node on."""
    limit = power.epilog_limit(site.client_env())
    # A site's own epilog needs some of Slurm's limit too.
    longest = min(config.rescue.hold, limit * 3 / 4, limit - 5)
    return began + longest if longest > 0 and may_power_off(site.node(), longest) else 0


def _finish_epilog(config: Config, job: str, name: str, deadline: float) -> None:
    """Repeat an epilog that could not park the results, as when another process kept the lock too long."""
    while (record := records.running(config.root, parked.job_of(name))) and record.name == name:
        if parked.find(config.root, name):  # They stay in place on a read-only disk.
            return
        # The alarm may end us in either wait. A request that outlived us would keep `keep_on` away.
        places.remove(request := parked.hold_request(job))
        _, warning = epilog.run(config, job, os.environ.get("SLURM_JOB_RESTART_COUNT", ""), None)
        if not warning or time.time() > deadline:
            return
        places.remove(request)
        time.sleep(_PAUSE_BETWEEN_TRIES)


def main(job: str) -> None:
    request = parked.hold_request(job)
    try:
        began, name, root = (places.read(request) or "").split(" ", 2)
        config = settings.load()
        if deadline := _epilog_deadline(config, float(began)):
            # A disk that hangs must not keep us past Slurm's limit.
            signal.alarm(max(math.ceil(deadline - time.time()), 0) + 2 * _TICK)
        _finish_epilog(config._replace(root=root), job, name, deadline)
        if deadline and (item := parked.find(root, name)):
            set_deadline(item, deadline)
            hold(config, lambda other: other.name == name, keep_node_on=lambda: True)
    finally:
        places.remove(request)


if __name__ == "__main__":
    main(sys.argv[1])
