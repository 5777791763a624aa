"""A bar on a terminal, or a plain line now and then in a log."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator

from slurm_scratch.staging import parallel
from slurm_scratch.text import counted, printable, say
from slurm_scratch.units import format_duration, format_size

_LOG_EVERY = 30.0
_BAR = 20


def line(name: str, done: float, total: int | None, seconds: float, bar: bool = False) -> str:
    rate = done / max(seconds, 1e-3)
    if not total:
        return f"{name}: {format_size(done)}, {format_size(rate)}/s"
    part = min(1, done / total)
    drawn = f"[{'#' * int(part * _BAR):{_BAR}}] " if bar else ""
    left = f", {format_duration(max(0, total - done) / rate)} left" if rate else ""
    return f"{name}: {drawn}{part:.0%} of {format_size(total)}, {format_size(rate)}/s{left}"


@contextlib.contextmanager
def shown(name: str, total: int | None, done: Callable[[], float]) -> Iterator[None]:
    """`done` counts from wherever it stands now."""
    ended, start, before = threading.Event(), time.monotonic(), done()
    terminal = bool(sys.stderr) and sys.stderr.isatty()

    def draw(text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)

    def report() -> None:
        while not ended.wait(0.25 if terminal else min(_LOG_EVERY, max(10, time.monotonic() - start))):
            text = line(
                printable(name)[:20] if terminal else name,
                done() - before,
                total,
                time.monotonic() - start,
                terminal,
            )
            (draw if terminal else say)(text)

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
        self._queue.put((message, hint, written := threading.Event()))
        self._is_behind = not written.wait(0 if self._is_behind else 2)

    def _write(self) -> None:
        while True:
            message, hint, written = self._queue.get()
            say(message, hint)
            written.set()
            self._is_behind = not self._queue.empty()
