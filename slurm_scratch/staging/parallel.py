"""Keeps many file operations in flight. The threads are daemons, so a dead server cannot hold up an exit."""

import collections
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_WORKERS = 64
# A local filesystem answers in a few microseconds, and a file server in no less than this.
_ROUND_TRIP = 60e-6


def cpus() -> int:
    return len(os.sched_getaffinity(0))


def workers_for(directory: int) -> int:
    """How many operations to keep in flight below a directory: 1 where there is no latency to hide."""
    fastest = 1.0
    for _ in range(2):
        unknown = b".scratch-" + os.urandom(8).hex().encode()  # No cache can answer for this name.
        start = time.perf_counter()
        os.access(unknown, os.F_OK, dir_fd=directory)
        fastest = min(fastest, time.perf_counter() - start)
        if fastest < _ROUND_TRIP:
            return 1
    return min(MOST_WORKERS, max(8, round(cpus() * fastest / 60e-6)))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def ordered(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map` on threads, which takes few items ahead of the results that were used."""
    if workers <= 1:
        yield from map(function, items)
        return
    todo: queue.SimpleQueue[tuple[T, queue.SimpleQueue[Any]] | None] = queue.SimpleQueue()
    pending: collections.deque[queue.SimpleQueue[Any]] = collections.deque()
    threads: list[threading.Thread] = []
    abandoned = threading.Event()
    try:
        for item in items:
            pending.append(queue.SimpleQueue())
            todo.put((item, pending[-1]))
            if len(threads) < min(workers, len(pending)):
                threads.append(spawn(_work, function, todo, abandoned))
            while pending and (len(pending) > workers + 4 or not pending[0].empty()):
                yield _result(pending.popleft())
        while pending:
            yield _result(pending.popleft())
    finally:
        abandoned.set()
        for _ in threads:
            todo.put(None)
        deadline = time.monotonic() + 2
        for thread in threads if pending else ():
            thread.join(max(0, deadline - time.monotonic()))


def ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, made on another thread while the last few are being used."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    iterator, end, abandoned = iter(items), object(), threading.Event()
    spawn(_work, lambda _: next(iterator, end), requests, abandoned)
    try:
        for _ in range(8):
            requests.put((None, outcomes))
        while (item := _result(outcomes)) is not end:
            requests.put((None, outcomes))
            yield item
    finally:
        abandoned.set()
        requests.put(None)


def for_each(function: Callable[[T], object], items: Iterable[T], workers: int) -> None:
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


def _work(function: Callable[[T], R], todo: "queue.SimpleQueue[Any]", abandoned: threading.Event) -> None:
    while (task := todo.get()) and not abandoned.is_set():
        _report(function, task[:1], task[1])
        del task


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
