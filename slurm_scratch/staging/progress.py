"""A bar on a terminal, or a plain line now and then in a log."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slurm_scratch.staging import parallel
from slurm_scratch.text import counted, printable, say
from slurm_scratch.units import KiB, format_duration, format_size

_LOG_EVERY = 30.0
_BAR = 20
# With so many files, and this many bytes or fewer in each, their number says more than their size.
_MANY, _SMALL = 100, 256 * KiB


class Files(NamedTuple):
    total: int | None
    done: Callable[[], float]


def _as_files(count: float) -> str:
    return counted(round(count), "file")


def line(
    name: str,
    done: float,
    total: int | None,
    seconds: float,
    bar: bool = False,
    amount: Callable[[float], str] = format_size,
) -> str:
    rate = done / max(seconds, 1e-3)
    if not total:
        return f"{name}: {amount(done)}, {amount(rate)}/s"
    part = min(1, done / total)
    drawn = f"[{'#' * int(part * _BAR):{_BAR}}] " if bar else ""
    left = f", {format_duration(max(0, total - done) / rate)} left" if rate else ""
    return f"{name}: {drawn}{part:.0%} of {amount(total)}, {amount(rate)}/s{left}"


@contextlib.contextmanager
def shown(
    name: str, total: int | None, done: Callable[[], float], files: Files | None = None
) -> Iterator[None]:
    """`done` counts from wherever it stands now."""
    ended, start, before = threading.Event(), time.monotonic(), done()
    files_before = files.done() if files else 0
    terminal = bool(sys.stderr) and sys.stderr.isatty()

    def draw(text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)

    def text(title: str) -> str:
        size, seconds = done() - before, time.monotonic() - start
        if files:
            count = files.done() - files_before
            judged = files.total or count
            if judged >= _MANY and (total or size) <= judged * _SMALL:
                return line(title, count, files.total, seconds, terminal, _as_files)
        return line(title, size, total, seconds, terminal)

    def report() -> None:
        while not ended.wait(0.25 if terminal else min(_LOG_EVERY, max(10, time.monotonic() - start))):
            if terminal:
                draw(text(printable(name)[:20]))
            else:
                say(text(name))

    reporter = parallel.spawn(report)
    try:
        yield
    finally:
        ended.set()
        reporter.join(1)
        if terminal:
            draw("")


def closing_line(verb: str, name: str, files: int, size: int, copied: int, where: str, seconds: float) -> str:
    rate = f"{format_size(copied / max(seconds, 1e-3))}/s"
    moved = "nothing had changed" if size and not copied else rate
    if 0 < copied < size:
        moved = f"{format_size(copied)} had changed, {rate}"
    amount = f"{counted(files, 'file')}, {format_size(size)}"
    return f"{verb} {name} ({amount}) {where} in {format_duration(seconds)}: {moved}"


class Messages:
    """`say` on a thread of its own: the job's output may be on the very file server that has stalled."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[str, str | None, threading.Event]] = queue.SimpleQueue()
        self._is_behind = False
        parallel.spawn(self._write)

    def say(self, message: str, hint: str | None = None) -> None:
        written = threading.Event()
        self._queue.put((message, hint, written))
        self._is_behind = not written.wait(0 if self._is_behind else 2)

    def _write(self) -> None:
        while True:
            message, hint, written = self._queue.get()
            say(message, hint)
            written.set()
            self._is_behind = not self._queue.empty()
