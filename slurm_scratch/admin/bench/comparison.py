"""Which benchmark results fall short: of the other nodes', or of an earlier run's. Pure functions."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from slurm_scratch.admin.bench.bench import BenchResult

# Latencies that differ by less are noise, whatever their ratio.
_LEAST_MS = 0.5
# Values by direction and unit, such as ("read", "MB/s").
_Figures = dict[tuple[str, str], float]


def mark_outliers(results: Sequence[BenchResult], tolerance: float) -> list[BenchResult]:
    usual = _usual(results)
    return [replace(r, outlier=_shortfalls(r, usual.get(r.name, {}), tolerance, "median")) for r in results]


def mark_regressions(
    results: Sequence[BenchResult], baseline: Sequence[BenchResult], tolerance: float
) -> list[BenchResult]:
    """A node is compared with itself if the baseline has it, and otherwise with the baseline's median."""
    usual = _usual(baseline)
    own = {(result.node, result.name): _figures(result) for result in baseline}
    marked = []
    for result in results:
        before = own.get((result.node, result.name)) or usual.get(result.name, {})
        marked.append(replace(result, regressions=_shortfalls(result, before, tolerance, "was")))
    return marked


def _figures(result: BenchResult) -> _Figures:
    """IOPS are left out, since the block size ties them to MB/s."""
    figures: _Figures = {}
    for way, rates in (("write", result.write), ("read", result.read)):
        if rates:
            figures |= {(way, "MB/s"): rates.mb_per_s, (way, "ms p99"): rates.p99_ms}
    return figures


def _usual(results: Sequence[BenchResult]) -> dict[str, _Figures]:
    """Each directory's medians: the better of two middle values, so that one of two nodes can be marked."""
    values: dict[str, dict[tuple[str, str], list[float]]] = {}
    for result in results:
        for key, value in _figures(result).items():
            values.setdefault(result.name, {}).setdefault(key, []).append(value)
    median = {"MB/s": statistics.median_high, "ms p99": statistics.median_low}
    return {
        name: {(way, unit): median[unit](found[way, unit]) for way, unit in found}
        for name, found in values.items()
    }


def _shortfalls(result: BenchResult, reference: _Figures, tolerance: float, label: str) -> tuple[str, ...]:
    short = []
    for (way, unit), value in _figures(result).items():
        wanted = reference.get((way, unit), value)
        if unit == "MB/s":
            worse = value < wanted * (1 - tolerance)
        else:  # A tail moves more from run to run than a mean does, so it gets the tolerance twice.
            worse = value * (1 - tolerance) ** 2 > wanted and value - wanted > _LEAST_MS
        if worse:
            short.append(f"{way} {value:,.1f} {unit} ({label} {wanted:,.1f})")
    return tuple(short)
