"""`python -m benchmarks [NAME...]`: run the benchmarks, as root, on a machine that is otherwise idle."""

import importlib
import sys

from benchmarks import chart

NAMES = ("hooks", "broadcast", "copying", "memory", "cache", "extract", "readers", "s3", "health")


def line(result):
    verdict = "" if result.target is None else f" (target {result.target:.3g}{', MISSED' * result.missed})"
    figures = f"{result.ours:.4g} {result.unit}; {result.peer_name}: {result.peer:.4g} {result.unit}"
    return f"{result.work}: {figures}; ratio {result.ratio:.3g}{verdict}"


def main(names):
    if unknown := set(names).difference(NAMES):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    for name in names or NAMES:
        print(f"# {name}", flush=True)
        results = []
        for result in importlib.import_module(f"benchmarks.{name}").measure():
            print(line(result), flush=True)
            results.append(result)
        if name == "broadcast":
            chart.PATH.write_text(
                chart.draw([r for r in results if r.work.endswith(" to 8 nodes") and r.unit == "s"])
            )
            print(f"Drew {chart.PATH}")


main(sys.argv[1:])
