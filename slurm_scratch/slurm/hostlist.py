"""Slurm's host lists, such as n[01-04,7],gpu1. Order is kept, since it is the nodes' rank."""

import itertools
import re
from collections.abc import Iterable, Mapping

from slurm_scratch.errors import ScratchError

_RANGE = r"[0-9]+(?:-[0-9]+)?"
_HOST = rf"(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])+"
_MOST_HOSTS = 1 << 20
_MOST_MESSAGES = 4


def expand(hostlist: str) -> list[str]:
    if not re.fullmatch(rf"{_HOST}(?:,{_HOST})*", hostlist, re.ASCII):
        raise ScratchError(f"'{hostlist}' is not a list of nodes")
    hosts = []
    for pattern in re.findall(_HOST, hostlist, re.ASCII):
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        for parts in itertools.product(*choices):
            hosts.append("".join(parts))
            if len(hosts) > _MOST_HOSTS:
                raise ScratchError(f"'{hostlist}' names too many nodes")
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        if not 0 <= int(last or first) - int(first) < _MOST_HOSTS:
            raise ScratchError(f"'{span}' is not a range of nodes")
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))
    return numbers


def fold(hosts: Iterable[str]) -> str:
    """The shortest usual spelling of these hosts, in the order given."""
    folded = []
    for (prefix, numbered), group in itertools.groupby(hosts, _family):
        members = list(group)
        if len(members) == 1 or not numbered:
            folded += members
            continue
        spans: list[list[str]] = []
        for number in (host.removeprefix(prefix) for host in members):
            if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
                spans[-1][1:] = [number]
            else:
                spans.append([number])
        folded.append(f"{prefix}[{','.join('-'.join(span) for span in spans)}]")
    return ",".join(folded)


def _family(host: str) -> tuple[str, bool]:
    """The name without the number at its end, and whether it has one."""
    return host.rstrip("0123456789"), host[-1].isdigit()


def fold_messages(messages: Mapping[str, str]) -> str:
    """One line from a message for each node, such as 'n[3-5]: no space left; n7: killed'."""
    alike: dict[str, list[str]] = {}
    for node, message in messages.items():
        alike.setdefault(message, []).append(node)
    parts = [f"{fold(nodes)}: {message}" for message, nodes in alike.items()]
    rest = [node for nodes in list(alike.values())[_MOST_MESSAGES:] for node in nodes]
    return "; ".join(parts[:_MOST_MESSAGES] + ([f"and also {fold(rest)}"] if rest else []))
