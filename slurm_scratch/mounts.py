"""The mounts that this process sees. Hooks import this. See proc_pid_mountinfo(5)."""

import os
from collections.abc import Iterator
from typing import NamedTuple


class Mount(NamedTuple):
    device: int
    point: str
    filesystem: str
    source: str
    # Those of the filesystem, which all of its mounts share.
    options: frozenset[str]


def read_all() -> Iterator[Mount]:
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            yield parse(line)


def on_device(device: int) -> list[Mount]:
    """`device` is a file's st_dev, or a disk's st_rdev."""
    return [mount for mount in read_all() if mount.device == device]


def parse(line: bytes) -> Mount:
    fields = line.rstrip(b"\n").split(b" ")
    filesystem, source, options = map(_unescaped, fields[fields.index(b"-", 6) + 1 :][:3])
    device = os.makedev(*map(int, fields[2].split(b":")))
    return Mount(device, _unescaped(fields[4]), filesystem, source, frozenset(options.split(",")))


def _unescaped(field: bytes) -> str:
    """The kernel writes these in octal. Some filesystems put backslashes of their own in their options."""
    for byte in b" \t\n#\\" if b"\\" in field else b"":
        field = field.replace(b"\\%03o" % byte, bytes([byte]))
    return os.fsdecode(field)
