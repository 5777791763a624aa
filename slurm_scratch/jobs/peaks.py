"""The most that each running job has been seen to hold. The kernel keeps no such figure, so it is sampled.

The timer's sweep takes one sample, which would miss a short job. So a prolog starts
`python -I -m slurm_scratch.jobs.peaks ROOT`, which looks whenever the disk's use changes. A node has one such
process, and it ends once no job there is younger than the timer's period.
"""

import os
import sys
import time

from slurm_scratch.jobs import background, history, places, records
from slurm_scratch.jobs.records import Record
from slurm_scratch.lean import suppress

_PEAKS = f"{places.RUN}/peaks"
_YOUNG, _TICK, _LEAST_CHANGE = 300, 0.1, 1 << 20
# The watcher looks for young jobs this often, so one process serves a stream of short ones.
_ROUND = 3
# The longest that one sample takes, and the most of a CPU that the watcher uses.
_PATIENCE, _CPU_SHARE = 2, 0.02


def sample(root: str, jobs: list[Record]) -> None:
    from slurm_scratch.jobs import sizes

    places.make_directory(_PEAKS, 0o700)
    for record in jobs:
        with suppress(OSError):
            if (size := sizes.used(root, record, _PATIENCE / len(jobs)).bytes) > _peak(record):
                with places.Lock():
                    if os.path.exists(records.path(root, record.job)):
                        places.write(f"{_PEAKS}/{record.name}", str(max(size, _peak(record))))


def log(root: str, record: Record) -> None:
    """Move the peak of a job that is being retired to the usage log."""
    if size := _peak(record):
        history.add(root, "peak", history.owner_of(record), bytes=size)
        places.remove(f"{_PEAKS}/{record.name}")


def _peak(record: Record) -> int:
    return int(places.read(f"{_PEAKS}/{record.name}") or 0)


def start_watching(root: str) -> None:
    if not places.is_locked("peaks"):
        background.start("jobs.peaks", root)


def _young(root: str) -> list[Record]:
    return [record for record in records.read_all(root) if 0 <= time.time() - record.started < _YOUNG]


def _watch(root: str) -> None:
    free, next_round = 0, time.monotonic() + _ROUND
    while True:
        disk, began = os.statvfs(root), time.process_time()
        if abs(disk.f_bfree * disk.f_frsize - free) >= _LEAST_CHANGE:
            free = disk.f_bfree * disk.f_frsize
            sample(root, _young(root))
        if time.monotonic() > next_round:
            if not _young(root):
                return
            next_round = time.monotonic() + _ROUND
        time.sleep(max(_TICK, (time.process_time() - began) / _CPU_SHARE))


if __name__ == "__main__":
    # A prolog that found the lock taken has left its job to us, so look once more after releasing it.
    with suppress(OSError):
        while _young(sys.argv[1]):
            with places.Lock("peaks", _TICK):
                _watch(sys.argv[1])
