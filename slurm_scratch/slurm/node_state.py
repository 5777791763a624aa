"""Whether a node is in service, from `scontrol show node`."""

import re
from typing import NamedTuple

_OUT_OF_SERVICE = ("DRAIN", "DOWN", "FAIL", "REBOOT", "POWER")


class NodeState(NamedTuple):
    flags: list[str]
    # Empty for a node that is in service.
    reason: str

    def has(self, *beginnings: str) -> bool:
        return any(flag.startswith(beginnings) for flag in self.flags)


def parse(shown: str) -> NodeState:
    flags = re.search(r"^\s+State=(\S+)", shown, re.MULTILINE)
    reason = re.search(r"^\s+Reason=(.*?)(?: \[\S+\])?$", shown, re.MULTILINE)
    state = NodeState(flags[1].split("+") if flags else [], reason[1] if reason else "")
    # Slurm 24.11 goes on showing the reason after an UNDRAIN.
    return state if state.has(*_OUT_OF_SERVICE) else state._replace(reason="")
