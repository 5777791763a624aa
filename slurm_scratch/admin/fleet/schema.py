"""The two files that each node keeps in fleet.directory. Both are JSON.

NODE.state   its health and what it holds
NODE.usage   its use, by day and user. It is apart because it is larger, and few commands need it.

A later release may add fields that have defaults. Any other change raises FORMAT.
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


# A user's name and uid, and their figures in the order of the day's `columns`.
UserDay = tuple[str, int, tuple[int, ...]]


class Day(Struct):
    # Since 1970, in UTC.
    day: int
    # A node that comes back with blank disks starts a new log, so a day can have several entries.
    filesystem: str
    columns: tuple[str, ...]
    # These are decoded only when they are needed: a list[UserDay], and each user's job ids by name.
    users: Raw
    jobs: Raw


class Usage(Header):
    node: NodeName
    time: Moment
    days: list[Day]
