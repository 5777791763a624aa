"""All the nodes' reports, set against Slurm's list of nodes."""

import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from slurm_scratch import process
from slurm_scratch.admin.fleet.directory import Directory
from slurm_scratch.admin.fleet.schema import State
from slurm_scratch.admin.status.status_report import STALE
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, slurm_config
from slurm_scratch.slurm.job import client_env
from slurm_scratch.text import by_numbers, say
from slurm_scratch.units import format_duration

_SINFO_TIMEOUT = 5
# sinfo's marks for a node that is powered down, or is on its way down or up.
_POWER_SAVING = ("~", "%", "#")


class Silence(NamedTuple):
    why: str
    # False where the silence is to be expected.
    is_fault: bool


class Fleet(NamedTuple):
    # In the order of the nodes' names.
    reports: list[State]
    # The nodes that have no recent report. Some have an old one.
    silent: dict[str, Silence]


def load(directory: Directory) -> Fleet:
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(_slurm_states)
        reports, failures = directory.states()
    states, now = asked.result(), time.time()
    silent = {node: Silence(why, is_fault=True) for node, why in failures.items()}
    for node in {*reports, *(states or ())} - failures.keys():
        age = now - reports[node].time if node in reports else None
        if age is not None and age <= STALE:
            continue
        why = "has never reported" if age is None else f"has not reported for over {_rounded(age)}"
        if states is not None and node not in states:
            silent[node] = Silence("is no longer in Slurm", is_fault=False)
        elif states and states[node].endswith(_POWER_SAVING):
            silent[node] = Silence("is powered down", is_fault=False)
        else:
            silent[node] = Silence(why, is_fault=True)
    return Fleet([reports[node] for node in in_order(reports)], {n: silent[n] for n in in_order(silent)})


def _rounded(age: float) -> str:
    """The age is rounded down coarsely, so that nodes which fell silent together share a line."""
    unit = max(unit for unit in (STALE, 3600, 86400) if unit <= age)
    return format_duration(age // unit * unit)


def _slurm_states() -> dict[str, str] | None:
    """Each node's state, such as idle or idle~; None if Slurm cannot be asked."""
    if not slurm_config.find():  # sinfo would look for a controller in DNS.
        return None
    try:
        sinfo = ["sinfo", "--noheader", "--all", "--local", "--format=%T %N"]
        listed = process.run(sinfo, timeout=_SINFO_TIMEOUT, env=client_env()).stdout
        rows = re.findall(r"^(\S+) (\S+)$", listed, re.MULTILINE)
        return {node: state for state, nodes in rows for node in hostlist.expand(nodes)}
    except ScratchError as error:
        say(f"cannot tell which nodes have never reported: {error}")
        return None


def in_order(nodes: Iterable[str]) -> list[str]:
    return sorted(nodes, key=by_numbers)


def by_message(messages: dict[str, str]) -> list[str]:
    """A line for each message, with the nodes that it is true of."""
    alike: dict[str, list[str]] = {}
    for node in in_order(messages):
        alike.setdefault(messages[node], []).append(node)
    return [f"{hostlist.fold(nodes)}: {message}" for message, nodes in alike.items()]
