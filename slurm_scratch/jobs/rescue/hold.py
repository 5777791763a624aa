"""`python -I -m slurm_scratch.jobs.rescue.hold JOBID`: the end of an epilog that has parked results.

Slurm powers off no node whose epilog is running, and in a cloud the disk goes with the node. So where it may
power this one off, the epilog waits here while the rescue is tried again and again.
"""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, parked, places, settings, site
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import notices, rescue_queue
from slurm_scratch.log import log
from slurm_scratch.slurm import power

_PAUSE_BETWEEN_TRIES, _TICK = 10, 1
# A rescue that ends sooner than this is not worth a notice.
_QUIET = 5


def wait(config: Config, deadline: float, wanted: Callable[[Parked], bool] = lambda _: True) -> list[Parked]:
    """Try rescues again until they have succeeded. Returns those that have not by the deadline."""
    while True:
        left = [item for item in parked.read_all(config.root) if wanted(item) and not item.saved]
        now = time.time()
        if not left or now >= deadline:
            return left
        for item in left:
            # The pause grows with the wait, as each failure is logged.
            pause = min(max(_PAUSE_BETWEEN_TRIES, (now - item.since) / 60), config.rescue.retry)
            if config.rescue.enabled and now - item.tried >= pause and not rescue_queue.is_running(item):
                rescue_queue.add(item.name)
        rescue_queue.start(config)
        time.sleep(min(_TICK, deadline - now))


def _deadline(config: Config, item: Parked, began: float) -> float:
    """0 if Slurm leaves this node on."""
    if not (config.rescue.hold and (limit := power.epilog_limit())):
        return 0
    # A site's own epilog needs some of Slurm's limit too.
    longest = min(config.rescue.hold, limit * 3 / 4, limit - 5)
    is_held = longest > 0 and power.may_power_off(item.record.node, site.client_env(), longest)
    return began + longest if is_held else 0


def _hold(config: Config, item: Parked, deadline: float) -> None:
    def is_held(other: Parked) -> bool:
        return other.name == item.name

    # A disk that hangs must not keep us past Slurm's limit.
    signal.alarm(max(math.ceil(deadline - time.time()), 0) + 2 * _TICK)
    node, when = item.record.node, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(deadline))
    log(f"epilog: holds {node} until {when} at the latest, for the results of {item.whose}")
    if wait(config, min(time.time() + _QUIET, deadline), is_held):
        message = f"Slurm may power {node} off, so it is kept on until {when} to rescue the results of job "
        message += f"{item.record.job}. What is not saved by then is lost if the disk goes with the node"
        notices.leave(config.root, item, message, dropped=False)
    if wait(config, deadline, is_held):
        log(f"epilog: Slurm may now power {node} off with the results of {item.whose}", warning=True)
    background.report_to_fleet(config)


def main(job: str) -> None:
    request = f"{parked.HOLDS}/{job}"
    try:
        began = os.stat(request).st_mtime
        name, root = (places.read(request) or "").split(" ", 1)
        config = settings.load()._replace(root=root)
        item = parked.find(root, name)
        if deadline := _deadline(config, item, began) if item else 0:
            with contextlib.suppress(OSError):
                places.write(parked.in_memory(name, "held"), str(deadline))
    finally:
        places.remove(request)
    if item and deadline:
        _hold(config, item, deadline)


if __name__ == "__main__":
    main(sys.argv[1])
