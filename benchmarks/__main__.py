"""`python -m benchmarks [NAME[.PART]...]`: run the benchmarks, as root, on an otherwise idle machine."""

import importlib
import sys

from benchmarks import chart

NAMES = (
    "hooks",
    "throughput",
    "commands",
    "broadcast",
    "stages",
    "copying",
    "saving",
    "small_files",
    "memory",
    "cache",
    "background",
    "environment",
    "extract",
    "readers",
    "s3",
    "health",
)


def line(result):
    verdict = "" if result.target is None else f" (target {result.target:.3g}{', MISSED' * result.missed})"
    figures = f"{result.ours:.4g} {result.unit}; {result.peer_name}: {result.peer:.4g} {result.unit}"
    return f"{result.work}: {figures}; ratio {result.ratio:.3g}{verdict}"


def main(names):
    if unknown := {name.partition(".")[0] for name in names}.difference(NAMES):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    for name in names or NAMES:
        print(f"# {name}", flush=True)
        module, _, part = name.partition(".")
        results = []
        for result in getattr(importlib.import_module(f"benchmarks.{module}"), part or "measure")():
            print(line(result), flush=True)
            results.append(result)
        if charted := [result for result in results if result.work.endswith(" to 8 nodes, once")]:
            chart.PATH.write_text(chart.draw(charted))
            print(f"Drew {chart.PATH}")


main(sys.argv[1:])
