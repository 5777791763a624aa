"""Runs at most rescue.parallel rescues at once, of which one user gets at most half.

So a user whose file server is dead holds up nobody else. A sweep marks the rescues that are due, and
starts those that have room. Each that ends starts the next.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, parked, places
from slurm_scratch.jobs.parked import Parked


def _mark(name: str) -> str:
    return parked.in_memory(name, "queued")


def add(name: str) -> None:
    places.write(_mark(name), "")


def is_queued(item: Parked) -> bool:
    return os.path.exists(_mark(item.name))


def _share(config: Config) -> int:
    return max(config.rescue.parallel // 2, 1)


def start(config: Config) -> set[str]:
    """Start queued rescues, and return their names. First tries go first, then the longest waiting."""
    items, started = parked.read_all(config.root), set()
    running = [item for item in items if parked.is_being_rescued(item)]
    at_work = Counter(item.record.uid for item in running)
    for item in sorted(items, key=lambda item: item.tried):
        has_room = at_work.total() < config.rescue.parallel and at_work[item.record.uid] < _share(config)
        if has_room and item not in running and is_queued(item):
            background.start("jobs.rescue.rescue", config.root, item.name)
            at_work[item.record.uid] += 1
            started.add(item.name)
    return started


@contextlib.contextmanager
def turn(config: Config, name: str) -> Iterator[Parked | None]:
    """Yields the results if their rescue is still queued and has room. Two sweeps may have started it."""

    def take_one(kind: str, count: int) -> bool:
        for number in range(count):
            with contextlib.suppress(TimeoutError):
                locks.enter_context(places.Lock(f"{kind}-{number}", 0))
                return True
        return False

    with contextlib.ExitStack() as locks:
        item = None
        with contextlib.suppress(TimeoutError):
            locks.enter_context(parked.lock(name, patience=1))
            item = parked.find(config.root, name)
        if (
            item
            and is_queued(item)
            and take_one(f"rescue-of-{item.record.uid}", _share(config))
            and take_one("rescue", config.rescue.parallel)
        ):
            places.remove(_mark(name))
            yield item
        else:
            yield None
