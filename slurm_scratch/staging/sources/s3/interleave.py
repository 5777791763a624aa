"""Runs several downloads at once, and passes on each one's blocks as they come."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from slurm_scratch.staging import parallel

T = TypeVar("T")

_DONE = object()


def interleave(runs: Iterator[Iterable[T]], workers: int) -> Iterator[T]:
    """The items of all the runs. A slow run holds up no other, and each worker holds one item at most."""
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, lock, abandoned = threading.Semaphore(2 + workers // 8), threading.Lock(), threading.Event()

    def next_run() -> Iterable[T] | None:
        with lock:
            return None if abandoned.is_set() else next(runs, None)

    def work() -> None:
        try:
            for run in iter(next_run, None):
                for item in run:
                    room.acquire()
                    if abandoned.is_set():
                        return
                    outcomes.put((item, None))
            outcomes.put((_DONE, None))
        except BaseException as error:
            outcomes.put((None, error))

    threads = [parallel.spawn(work) for _ in range(workers)]
    try:
        for _ in threads:
            while (outcome := outcomes.get())[0] is not _DONE:
                if outcome[1]:
                    raise outcome[1]
                room.release()
                yield outcome[0]
    finally:
        abandoned.set()
        room.release(workers)
        deadline = time.monotonic() + 2
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
