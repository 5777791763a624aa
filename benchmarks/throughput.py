"""A flood of near-empty jobs, beside hooks that only run mkdir and rm."""

import statistics

from benchmarks.result import Result
from tests.soak.throughput import SETUPS, jobs_per_second

JOBS, TURNS = 200, 5
PEER = "mkdir and rm -rf hooks"


def measure():
    turns = [[jobs_per_second(JOBS, SETUPS[name]) for name in ("slurm-scratch", PEER)] for _ in range(TURNS)]
    ours, peer = (1000 / statistics.median(rates) for rates in zip(*turns, strict=True))
    print("jobs a second in each turn:", ", ".join(f"{a:.1f} beside {b:.1f}" for a, b in turns))
    # That is 0.6 of the peer's jobs a second.
    yield Result("a near-empty job", ours, PEER, peer, target=1 / 0.6, unit="ms")
