"""Whether Slurm's power saving may turn a node off, and the ways to put that off.

The rules are those of slurmctld's power_save.c. It suspends a node that is idle or down, drained or not, once
that has had no job for its SuspendTime.
"""

import math
import re
from collections.abc import Mapping

from slurm_scratch import process
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, slurm_config

# This value and 0 both stand for no limit on an epilog.
_NO_LIMIT = 65534
_LONGEST_ANSWER = 10
# The flags that a node in service may have.
_HARMLESS = {"CLOUD", "DYNAMIC_NORM", "DYNAMIC_FUTURE", "PLANNED", "RESERVED", "COMPLETING", "NOT_RESPONDING"}


def epilog_limit(env: Mapping[str, str]) -> float:
    """The seconds after which an epilog drains its node, or 0 where nothing powers nodes off.

    This asks no controller, since nothing yet says how long that may take.
    """
    path = slurm_config.find(env=env)
    lines = slurm_config.read(path) if path else []
    if not slurm_config.last(lines, "SuspendProgram"):
        return 0
    limit = slurm_config.last(lines, "EpilogTimeout") or slurm_config.last(lines, "PrologEpilogTimeout")
    return int(limit) if limit.isdecimal() and 0 < int(limit) < _NO_LIMIT else math.inf


class Power:
    """One node of a cluster that has a SuspendProgram. `patience` is for all the questions of one call."""

    def __init__(self, node: str, env: Mapping[str, str], patience: float = math.inf) -> None:
        self._node, self._env, self._timeout = node, env, min(patience / 3, _LONGEST_ANSWER)

    def _scontrol(self, *words: str) -> str:
        return process.run(["scontrol", "--oneliner", *words], timeout=self._timeout, env=self._env).stdout

    def suspend_time(self) -> float:
        """How long the node may be idle, or 0 if the controller does not say."""
        try:
            config, own = self._scontrol("show", "config"), self._scontrol("show", "node", self._node)
            return suspend_time(self._node, own, self._scontrol("--all", "show", "partition"), config)
        except ScratchError:
            return 0

    def is_excluded(self) -> bool:
        return _is_excluded(self._node, self._scontrol("show", "config"))

    def exclude(self, wanted: bool) -> None:
        """Put the node in SuspendExcNodes or take it out, until the next `scontrol reconfigure`.

        Raises before Slurm 23.02, and if that list has a count such as n[1-4]:2.
        """
        self._scontrol("update", f"SuspendExcNodes{'+' if wanted else '-'}={self._node}")

    def restart_idle_time(self) -> bool:
        """Returns False for a node that is out of service, since the command would put it back in service."""
        state, *flags = _field(self._scontrol("show", "node", self._node), "State").split("+")
        if state in ("ALLOCATED", "MIXED"):
            return True
        if state != "IDLE" or not _HARMLESS.issuperset(flags):
            return False
        # A node that is not drained keeps its state, and counts as last busy now.
        self._scontrol("update", f"NodeName={self._node}", "State=UNDRAIN")
        return True


def suspend_time(node: str, own: str, partitions: str, config: str) -> float:
    """How long the node may be idle, which may be for ever. The texts are what scontrol shows."""
    # An admin's request sets this flag, and so does a job in a partition with PowerDownOnIdle.
    if "POWER_DOWN" in _field(own, "State").split("+"):
        return 0
    joined = set(_field(own, "Partitions").split(","))
    if joined & set(_field(config, "SuspendExcParts").split(",")) or _is_excluded(node, config):
        return math.inf
    lines = [line for line in partitions.splitlines() if _field(line, "PartitionName") in joined]
    times = {_field(line, "SuspendTime") for line in lines} - {"", "GLOBAL"}
    # Later releases show the node's own time. Otherwise the longest of its partitions' holds.
    if own_time := _field(own, "SuspendTime"):
        times = {own_time}
    return max(
        int(text) if text.isdecimal() else math.inf for text in times or [_field(config, "SuspendTime")]
    )


def _is_excluded(node: str, config: str) -> bool:
    # "n[1-4]:2" keeps any two of those nodes on, so it promises nothing for this one.
    excluded = re.sub(r"[^:]*:[0-9]+,?", "", _field(config, "SuspendExcNodes"))
    return excluded not in ("", "(null)") and node in hostlist.expand(excluded)


def _field(text: str, key: str) -> str:
    found = re.search(rf"(?<!\S){key} *= ?(\S*)", text)
    return found[1] if found else ""
