"""Reads /proc/PID/stat. See proc_pid_stat(5)."""

import os
from typing import NamedTuple

# Where these are among the fields that follow the name.
_STATE, _PARENT, _GROUP, _TERMINAL, _USER_TIME, _SYSTEM_TIME, _STARTED = 0, 1, 2, 4, 11, 12, 19


class Stat(NamedTuple):
    name: str
    parent: int
    group: int
    is_stopped: bool
    is_zombie: bool
    has_terminal: bool
    # When it started, and how much processor time it has used, in clock ticks.
    started: int
    used: int


def read(directory: str) -> Stat:
    """`directory` is a process's or a thread's. One that is just ending may give an IndexError."""
    with open(f"{directory}/stat", "rb") as file:
        head, _, rest = file.read().rpartition(b")")
    fields = rest.split()
    return Stat(
        name=os.fsdecode(head.partition(b"(")[2]),
        parent=int(fields[_PARENT]),
        group=int(fields[_GROUP]),
        is_stopped=fields[_STATE] in (b"T", b"t"),
        is_zombie=fields[_STATE] == b"Z",
        has_terminal=fields[_TERMINAL] != b"0",
        started=int(fields[_STARTED]),
        used=int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME]),
    )
