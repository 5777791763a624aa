"""Whether Slurm's power saving may turn a node off, and how long an epilog may put that off."""

import math
import re
from collections.abc import Mapping

from slurm_scratch import process
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, slurm_config

# This and 0 stand for no limit on an epilog.
_NO_LIMIT = 65534
_LONGEST_ANSWER = 10


def epilog_limit() -> float:
    """The seconds after which an epilog drains its node, or 0 where nothing powers nodes off.

    This asks no controller, since nothing yet says how long that may take.
    """
    if not (path := slurm_config.find()):
        return 0
    lines = slurm_config.read(path)

    def value(key: str) -> str:
        return "".join(text for _, text in slurm_config.settings(lines, key)[-1:])

    limit = value("EpilogTimeout") or value("PrologEpilogTimeout")
    seconds = int(limit) if limit.isdecimal() and 0 < int(limit) < _NO_LIMIT else math.inf
    return seconds if value("SuspendProgram") else 0


def may_power_off(node: str, env: Mapping[str, str], patience: float) -> bool:
    """For a cluster that has a SuspendProgram. True if the controller does not say."""

    def show(*what: str) -> str:
        return process.run(["scontrol", *what], timeout=min(patience / 3, _LONGEST_ANSWER), env=env).stdout

    try:
        config, partitions = show("show", "config"), show("--all", "--oneliner", "show", "partition")
        return is_suspendable(node, show("--oneliner", "show", "node", node), partitions, config)
    except ScratchError:
        return True


def is_suspendable(node: str, own: str, partitions: str, config: str) -> bool:
    """From what scontrol shows, by the rules of slurmctld's power_save.c."""
    # An admin's request sets this flag, and so does a job in a partition with PowerDownOnIdle.
    if "POWER_DOWN" in _field(own, "State").split("+"):
        return True
    joined = set(_field(own, "Partitions").split(","))
    if joined & set(_field(config, "SuspendExcParts").split(",")):
        return False
    # "n[1-4]:2" keeps any two of those nodes on, so it promises nothing for this one.
    excluded = re.sub(r"[^:]*:[0-9]+,?", "", _field(config, "SuspendExcNodes"))
    if excluded not in ("", "(null)") and node in hostlist.expand(excluded):
        return False
    lines = [line for line in partitions.splitlines() if _field(line, "PartitionName") in joined]
    times = {_field(line, "SuspendTime") for line in lines} - {"", "GLOBAL"}
    # Later releases show the node's own time. Otherwise the longest of its partitions' holds.
    if own_time := _field(own, "SuspendTime"):
        return own_time.isdecimal()
    return all(map(str.isdecimal, times or [_field(config, "SuspendTime")]))


def _field(text: str, key: str) -> str:
    found = re.search(rf"(?<!\S){key} *= ?(\S*)", text)
    return found[1] if found else ""
