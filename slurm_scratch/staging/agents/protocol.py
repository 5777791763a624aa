"""What runs on each node: workers, whose methods `client.Agents` calls.

Each message is a JSON object. The caller sends

    {"nodes": [...], "version": V, "debug": D, "expected": class}      first
    {"id": [C, N], "channel": C, "nodes": [...] or null, "call": "module:Class.method", "arguments": {...}}
    {"goodbye": true}                                                  last, unless it is killed

and an agent sends

    {"hello": V}                                                       first; it ends if V is not the caller's
    {"beat": {C: progress}}                                            twice a second
    {"id": [C, N], "progress": ..., "result": ...}, or with "error" in place of the result
    {"debug": text}
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError, explain_with_path

T = TypeVar("T")
Message = dict[str, Any]
Resource = Literal["source", "network", "disk"]
# Seconds between an agent's signs of life.
BEAT = 0.5
_UNTIMED = contextlib.nullcontext()


class Stopped(Exception):
    """The caller no longer wants this work."""


class SecondaryError(ScratchError):
    """A failure that is likely to be the effect of another node's, whose message is the one to show."""


def as_failure(error: Exception) -> ScratchError:
    if isinstance(error, ScratchError):
        return error
    if isinstance(error, Stopped):
        return SecondaryError("the copy was stopped")
    if isinstance(error, OSError):
        return ScratchError(explain_with_path(error))
    return ScratchError(
        f"{type(error).__name__}: {error}", "this is a bug in slurm-scratch; please report it"
    )


class Progress(NamedTuple):
    bytes: int = 0
    steps: int = 0
    file: str = ""
    files: int = 0


class Meter:
    """Counts work, to report progress and to notice a stall. `advance` raises once `stopped` is set."""

    def __init__(self) -> None:
        self.bytes = self.steps = self.files = 0
        self.file = ""
        self.stopped = False
        self._lock = threading.Lock()
        # For each resource: the threads that wait for it, since when, and the seconds before that.
        self._waits: dict[Resource, tuple[int, float, float]] = {}

    def advance(self, size: int, file: str | None = None, files: int = 0) -> None:
        """Count one step, which moved `size` bytes and completed so many `files`."""
        if self.stopped:
            raise Stopped
        with self._lock:
            self.bytes, self.steps, self.files = self.bytes + size, self.steps + 1, self.files + files
            self.file = self.file if file is None else file

    def progress(self) -> Progress:
        return Progress(self.bytes, self.steps, self.file[-200:], self.files)

    def waiting_for(self, resource: Resource) -> contextlib.AbstractContextManager[None]:
        """Under SCRATCH_DEBUG, counts the time in which at least one thread is inside."""
        return self._timed(resource) if debug.is_on else _UNTIMED

    def timed(self, resource: Resource, items: Iterable[T]) -> Iterator[T]:
        """Yields `items`, and counts the time that each takes to come as a wait for `resource`."""
        iterator = iter(items)
        while True:
            with self.waiting_for(resource):
                taken = list(itertools.islice(iterator, 1))
            if not taken:
                return
            yield taken.pop()

    @contextlib.contextmanager
    def _timed(self, resource: Resource) -> Iterator[None]:
        self._count(resource, 1)
        try:
            yield
        finally:
            self._count(resource, -1)

    def _count(self, resource: Resource, change: int) -> float:
        with self._lock:
            now = time.monotonic()
            threads, since, seconds = self._waits.get(resource, (0, now, 0))
            seconds += now - since if threads else 0
            self._waits[resource] = threads + change, now, seconds
        return seconds

    def waits(self) -> dict[Resource, float]:
        return {resource: self._count(resource, 0) for resource in list(self._waits)}


class Worker:
    """The caller may call a worker's public methods, whose annotations say how to decode the JSON."""

    def __init__(self, node: "NodeContext") -> None:
        self.node = node

    def close(self) -> None:
        """Let go of everything, and leave no unfinished file."""

    def abandoned(self) -> None:
        """Runs before `close` if the caller has died."""


W = TypeVar("W", bound=Worker)


class NodeContext:
    """What the workers of one channel share on a node."""

    def __init__(self, name: str) -> None:
        self.name, self.meter = name, Meter()
        self.workers: dict[type[Worker], Worker] = {}
        self._lock = threading.RLock()  # One worker may ask for another as it is made.

    def worker(self, kind: type[W]) -> W:
        """The one worker of a kind."""
        with self._lock:
            if kind not in self.workers:
                self.workers[kind] = kind(self)
            worker = self.workers[kind]
        assert isinstance(worker, kind)
        return worker

    def close(self) -> None:
        self.meter.stopped = True
        for worker in list(self.workers.values()):
            with contextlib.suppress(OSError, ScratchError):
                worker.close()
