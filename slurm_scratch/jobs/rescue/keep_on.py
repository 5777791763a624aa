"""`python -I -m slurm_scratch.jobs.rescue.keep_on NODE`: the hold of results that no epilog waits for.

A sweep parks such results after a crash. No epilog keeps the node busy, so this process has the controller
keep it on: by SuspendExcNodes where it can, and otherwise by starting the node's idle time again and again.
"""

import contextlib
import os
import signal
import sys
import time

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import background, parked, places, settings, site
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import hold
from slurm_scratch.slurm import power

_SHORTEST_PAUSE, _LONGEST_PAUSE = 3, 60
_LOCK = "keep-on"


def _has_no_epilog(item: Parked) -> bool:
    return not (item.saved or os.path.exists(parked.hold_request(item.record.job)))


def start_if_needed(config: Config) -> None:
    """A sweep calls this before it starts the rescues, since those tell their users the deadline."""
    items = list(filter(_has_no_epilog, parked.read_all(config.root)))
    new = [
        item for item in items if time.time() < item.since + config.rescue.hold and not hold.deadline_of(item)
    ]
    if new and power.epilog_limit(site.client_env()) and hold.may_power_off(new[0].record.node):
        for item in new:
            hold.set_deadline(item, item.since + config.rescue.hold)
    if on_hold := [item for item in items if time.time() < hold.deadline_of(item)]:
        background.start("jobs.rescue.keep_on", on_hold[0].record.node)


def end_if_forgotten() -> None:
    """Every sweep ends with this, since a node may come back from a crash with no disk, or a blank one."""
    if (node := places.read(hold.exclusion_mark())) and not places.is_locked(_LOCK):
        background.start("jobs.rescue.keep_on", node)


class _Keeper:
    def __init__(self, node: str) -> None:
        self._node, self._power = node, power.Power(node, site.client_env())
        self._pause = min(max(self._power.suspend_time() / 3, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._due, self._is_kept_on = 0.0, False

    def renew(self) -> bool:
        """Whether the node is kept on. Even an exclusion needs renewing, as a reconfigure undoes it."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._pause
            with contextlib.suppress(ScratchError):
                self._is_kept_on = self._exclude() or self._power.restart_idle_time()
        return self._is_kept_on

    def _exclude(self) -> bool:
        try:
            # An exclusion that is the site's own gets no mark, and so is never undone.
            if not self._power.is_excluded():
                places.write(hold.exclusion_mark(), self._node)
                self._power.exclude(True)
        except (OSError, ScratchError):
            return False
        return True

    def release(self) -> None:
        """If this fails, the mark makes a later sweep try again."""
        if os.path.exists(hold.exclusion_mark()):
            if self._power.is_excluded():
                self._power.exclude(False)
            # The controller changes the list under no lock, so another node's change can undo ours.
            if not self._power.is_excluded():
                places.remove(hold.exclusion_mark())


def main(node: str) -> None:
    # A shutdown must end the exclusion, as a stateless node forgets the mark.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # The process that has the lock sees to all results. The wait is in case it is just ending.
    with contextlib.suppress(TimeoutError), places.Lock(_LOCK, 30):
        keeper = _Keeper(node)
        try:
            hold.hold(settings.load(), _has_no_epilog, keeper.renew)
        finally:
            keeper.release()


if __name__ == "__main__":
    main(sys.argv[1])
