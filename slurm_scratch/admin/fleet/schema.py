"""The files that each node keeps in fleet.directory, apart so that a command reads only what it needs.

NODE.state   its health and what it holds
NODE.usage   its use, by day and user
NODE.jobs    whose each job was, by day

All are JSON. A later release may add fields that have defaults, and COLUMNS at the end.
Any other change raises FORMAT.
"""

from typing import Annotated

from msgspec import Meta, Raw, Struct

FORMAT = 1

Moment = Annotated[float, Meta(ge=0, le=1 << 36)]
NodeName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]


class Header(Struct):
    format: int


class Fault(Struct, frozen=True):
    kind: str
    message: str
    fix: str
    critical: bool


class Job(Struct):
    job: str
    user: str
    directory: str
    started: float
    limit: int | None
    bytes: int
    exact: bool


class Progress(Struct):
    bytes: int
    total: int
    updated: float


class Parked(Struct):
    job: str
    attempt: int
    user: str
    directory: str
    since: float
    kept_until: float
    tries: int
    reason: str
    # As in `scratch status`; or "unreachable" or "lost" once the node no longer has their filesystem.
    state: str
    progress: Progress | None
    bytes: int
    exact: bool
    filesystem: str = ""


class Cached(Struct):
    user: str
    source: str
    files: int
    bytes: int
    last_used: float
    jobs: list[str]


class State(Header):
    node: NodeName
    time: Moment
    version: str
    root: str
    backing: str
    faults: list[Fault]
    problem: str | None
    size: int
    free: int
    jobs: list[Job]
    parked: list[Parked]
    cache_entries: int
    cache_bytes: int
    # Each user's largest.
    cached: list[Cached]


COLUMNS = (
    *("jobs", "bytes", "files", "largest_bytes", "staged_bytes", "saved_bytes", "relay_bytes"),
    *("cache_hits", "cache_bytes", "parked", "failed_tries", "rescued", "dropped", "dropped_bytes"),
)


class UserDay(Struct, array_like=True, gc=False):
    user: str
    uid: int
    # In the order of COLUMNS.
    figures: tuple[int, ...]


class Day(Struct, array_like=True, gc=False):
    # Since 1970, in UTC.
    day: int
    # A node that comes back with blank disks starts a new log, so a day can have several entries.
    filesystem: str
    # Decoded only for the days that are asked about.
    content: Raw


class Log(Header):
    node: NodeName
    time: Moment
    days: list[Day]


class Usage(Log):
    """A day's content is a list[UserDay]."""


class Owners(Log):
    """A day's content maps each user's name to the ids of their jobs."""
