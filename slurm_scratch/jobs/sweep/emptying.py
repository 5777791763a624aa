"""Empties the trash: at idle priority, unless jobs need the space."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

import psutil

from slurm_scratch import mounts
from slurm_scratch.config import Config
from slurm_scratch.jobs import places, records, reserve, space, trash
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.rescue import retention

# A sweep that finds the trash locked leaves this file, so that the lock's holder makes room once more.
_ROOM_WANTED = f"{places.RUN}/room-wanted"


class Pace:
    """Keeps this process at idle priority unless the disk is short. Each call may look, once a second."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._next_look = 0.0
        self._usual = os.getpriority(os.PRIO_PROCESS, 0)

    def __enter__(self) -> "Pace":
        self()
        return self

    def __exit__(self, *_: object) -> None:
        self._set(idle=False)

    def __call__(self) -> None:
        if time.monotonic() >= self._next_look:
            self._set(idle=not (space.shortfall(self._config) or space.lacks_inodes(self._config.root)))
            self._next_look = time.monotonic() + 1

    def _set(self, *, idle: bool) -> None:
        # A container may forbid either.
        with contextlib.suppress(OSError, psutil.Error):
            psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE if idle else psutil.IOPRIO_CLASS_NONE)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, 19 if idle else self._usual)


def empty(config: Config, report: Report, *, patience: float = 0, then: Callable[[Pace], None]) -> None:
    """Empty the trash, call `then`, and empty it again. Only one process does so at a time."""
    seen: set[str] = set()
    is_due = True  # Whether `then` has yet to be called.

    def waiting() -> list[trash.Item]:
        return [item for item in trash.read_all(config.root) if item.path not in seen]

    # Whoever found the lock taken has left their work to us, so look once more after releasing it.
    while is_due or waiting():
        try:
            lock = places.Lock("trash", 0 if report.dry_run else patience)
        except TimeoutError:
            with contextlib.suppress(OSError):
                if is_due and not report.dry_run:
                    places.write(_ROOM_WANTED, "")
            return
        with lock, Pace(config) as pace:
            while items := waiting():
                for item in items:
                    seen.add(item.path)
                    delete = partial(trash.delete, config.root, item, pace)
                    report.carry_out(Outcome("delete", item.path, "it is trash"), delete)
            if is_due:
                if not report.dry_run:
                    places.remove(_ROOM_WANTED)
                then(pace)
        is_due = not report.dry_run and os.path.exists(_ROOM_WANTED)
    if not report.dry_run:
        is_idle_ram = mounts.is_in_memory(config.root) and not records.read_all(config.root)
        if is_idle_ram:
            reserve.release(config.root)
        else:
            reserve.fill(config.root)


def make_room(config: Config, report: Report, pace: Pace, *, thorough: bool) -> None:
    """Once the trash is empty, free what jobs still lack: from the cache, and last from parked results."""
    if not (thorough or space.shortfall(config) or mounts.is_in_memory(config.root)):
        return
    from slurm_scratch.jobs.sweep import evict

    # One job's results go at a time, since the cache entries that they link into can then go too.
    while (unmet := evict.trim(config, report, pace)) > 0 and space.reserved_shortfall(config):
        if report.dry_run:
            retention.give_way(config, report, min(unmet, space.reserved_shortfall(config)))
            return
        _await_freed_space(config, pace)
        if not retention.give_way(config, report, space.reserved_shortfall(config)):
            return
        _await_freed_space(config, pace)
    if not report.dry_run and retention.crowding(config):
        _await_freed_space(config, pace)


def _await_freed_space(config: Config, pace: Pace) -> None:
    """Wait until the shortfall stops falling, as XFS frees a deleted file's blocks in the background."""
    before = float("inf")
    while True:
        for item in trash.read_all(config.root):
            with contextlib.suppress(OSError):  # `empty` reports it.
                trash.delete(config.root, item, pace)
        if not 0 < (needed := space.shortfall(config)) < before:
            return
        before = needed
        time.sleep(1)
