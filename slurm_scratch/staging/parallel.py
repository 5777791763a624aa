"""Keeps many file operations in flight. The threads are daemons, so a dead server cannot hold up an exit."""

import collections
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from slurm_scratch import debug, mounts

T = TypeVar("T")
R = TypeVar("R")

MOST_WORKERS = 64
# The inode numbers and times of these filesystems mean the same on every node that mounts them.
_NETWORK = "nfs lustre gpfs beegfs ceph wekafs panfs cifs smb3 virtiofs 9p dvs pvfs2 afs fuse"
# Seconds between looks at whether there are enough threads.
_WINDOW = 0.05
# Items that wait for a thread, or to be used.
_QUEUED = 5
_END: Any = object()


def cpus() -> int:
    return len(os.sched_getaffinity(0))


def network_filesystem(device: int) -> str:
    """Returns the type of a filesystem that is on a server, and nothing for any other."""
    kind = next((mount.filesystem for mount in mounts.on_device(device)), "")
    return kind if kind.startswith(tuple(_NETWORK.split())) and kind != "fuseblk" else ""


class Growing:
    """A number of threads that grows while the work waits for storage and leaves the processor idle.
    Give the same one to each `ordered` that works on the same storage, one after another."""

    def __init__(self, least: int = 1, most: int = MOST_WORKERS) -> None:
        self.count, self._most = min(least, most), most
        self._since, self._waited = time.monotonic(), 0.0
        self._active: dict[int | None, float] = {}

    def waited(self, seconds: float, threads: list[threading.Thread]) -> None:
        """Counts the wait for one result, and raises `count` if the threads have been mostly idle."""
        self._waited += seconds
        if self.count == self._most or (elapsed := time.monotonic() - self._since) < _WINDOW:
            return
        ids = [threading.get_native_id(), *(thread.native_id for thread in threads)]
        before, self._active = self._active, {thread: _active_time(thread) for thread in ids}
        active = sum(now - before.get(thread, 0) for thread, now in self._active.items())
        if self._waited > elapsed / 2 and active < elapsed / 3:
            self.count = min(self._most, max(8, 2 * self.count))
            debug.trace(f"using {self.count} threads, as the work ran for {active:.3f}s of {elapsed:.3f}s")
        self._since, self._waited = time.monotonic(), 0.0


def _active_time(thread: int | None) -> float:
    """Returns the seconds that a thread has run or waited for a processor. Neither is a wait for storage."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
            return sum(map(int, file.read(100).split()[:2])) / 1e9
    except OSError:
        return 0


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def ordered(function: Callable[[T], R], items: Iterable[T], workers: int | Growing) -> Iterator[R]:
    """`map` on threads, which takes few items ahead of the results that were used."""
    workers = workers if isinstance(workers, Growing) else Growing(workers, workers)
    todo: queue.SimpleQueue[tuple[T, queue.SimpleQueue[Any]] | None] = queue.SimpleQueue()
    pending: collections.deque[queue.SimpleQueue[Any]] = collections.deque()
    threads: list[threading.Thread] = []
    abandoned = threading.Event()

    def work() -> None:
        while (task := todo.get()) and not abandoned.is_set():
            item, outcome = task
            _report(function, (item,), outcome)
            del task, item, outcome  # An idle thread must not keep them in memory.

    def awaited(get: Callable[[Any], R], argument: object) -> R:
        start = time.monotonic()
        result = get(argument)
        workers.waited(time.monotonic() - start, threads)
        return result

    try:
        for item in items:
            if workers.count <= 1:
                yield awaited(function, item)
                continue
            pending.append(queue.SimpleQueue())
            todo.put((item, pending[-1]))
            if len(threads) < min(workers.count, len(pending)):
                threads.append(spawn(work))
            while pending and (len(pending) >= workers.count + _QUEUED or not pending[0].empty()):
                yield awaited(_result, pending.popleft())
        while pending:
            yield awaited(_result, pending.popleft())
    finally:
        abandoned.set()
        for _ in threads:
            todo.put(None)
        join(threads if pending else [])


def unordered(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """`map` on threads, of which one that hangs keeps no other from the rest of the items."""
    results: dict[int, R] = {}
    todo = iter(enumerate(items))

    def work() -> None:
        for number, item in todo:
            results[number] = function(item)

    together(*[work] * min(workers, len(items)))
    return [results[number] for number in range(len(items))]


class Shared(Generic[T]):
    """An iterator for several threads. Each item goes to one of them."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._lock = iter(items), threading.Lock()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._lock:
            return next(self._items)


def interleave(runs: Iterable[Iterable[T]], workers: int) -> Iterator[T]:
    """The items of all the runs, as threads make them. A slow run holds up no other."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    todo, room, abandoned = Shared(runs), threading.Semaphore(_QUEUED + workers // 8), threading.Event()

    def work() -> Any:
        for item in itertools.chain.from_iterable(todo):
            room.acquire()
            if abandoned.is_set():
                break
            outcomes.put((item, None))
        return _END

    threads = [spawn(_report, work, (), outcomes) for _ in range(workers)]
    try:
        for _ in threads:
            while (item := _result(outcomes)) is not _END:
                room.release()
                yield item
    finally:
        abandoned.set()
        room.release(workers)
        join(threads)


def ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, made on another thread while the last few are being used."""
    return interleave([items], 1)


def for_each(function: Callable[[T], object], items: Iterable[T], workers: int | Growing) -> None:
    collections.deque(ordered(function, items, workers), maxlen=0)


def together(*functions: Callable[[], object]) -> None:
    """Run all at once. The first failure is raised without waiting for the others."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for function in functions:
        spawn(_report, function, (), outcomes)
    for _ in functions:
        _result(outcomes)


def spawn(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def join(threads: Iterable[threading.Thread], seconds: float = 2) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _report(
    function: Callable[..., R], arguments: tuple[Any, ...], outcome: "queue.SimpleQueue[Any]"
) -> None:
    try:
        outcome.put((function(*arguments), None))
    except BaseException as error:
        outcome.put((None, error))


def _result(outcome: "queue.SimpleQueue[Any]") -> Any:
    result, error = outcome.get()
    if error:
        raise error
    return result
