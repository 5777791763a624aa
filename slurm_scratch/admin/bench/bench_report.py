"""Benchmark results as a table and as JSON, and that JSON read back as a baseline."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict

from slurm_scratch.admin.bench.bench import BenchResult
from slurm_scratch.admin.bench.fio import Profile, Rates
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.slurm.hostlist import fold
from slurm_scratch.text import printable, say, table
from slurm_scratch.units import MiB

FORMAT = 1
_BUSY_LOAD = 0.8


def as_json(profile: Profile, results: Sequence[BenchResult]) -> str:
    listed = [{**asdict(result), "verdict": result.verdict} for result in results]
    return json.dumps({"format": FORMAT, "profile": asdict(profile), "results": listed}, indent=2)


def load_baseline(path: str, profile: Profile, names: Collection[str]) -> list[BenchResult]:
    """The results in `path`, if they can be compared with a run of `profile` in these directories."""
    try:
        with open(path, "rb") as file:
            found = json.loads(file.read(64 * MiB))
        if found["format"] != FORMAT:
            raise UsageError(f"{path} is from another version of slurm-scratch", "make a new baseline")
        before = asdict(Profile(**found["profile"]))
        results = [result for result in map(BenchResult.from_json, found["results"]) if result.read]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {explain(error)}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{path} is not the output of `scratch bench --json`") from None
    now = asdict(profile)
    if differences := [f"{key} {before[key]}, not {now[key]}" for key in now if before[key] != now[key]]:
        raise UsageError(f"{path} was measured with {'; '.join(differences)}", "give the same options again")
    known = dict.fromkeys(result.name for result in results)
    if not known.keys() & names:
        hint = f"it has {', '.join(known)}" if known else "make a new baseline"
        raise UsageError(f"{path} has no figures for {' or '.join(names)}", hint)
    for name in names:
        if name not in known:
            say(f"{path} has no figures for {name}, so it is not compared")
    return results


def as_text(results: Sequence[BenchResult], *, with_nodes: bool) -> str:
    heading = ["NODE", "DIRECTORY", "WRITE MB/s", "IOPS", "p99 ms", "READ MB/s", "IOPS", "p99 ms", "VERDICT"]
    rows, notes = [], []
    for result in results:
        marks = {"outlier": result.outlier, "regression": result.regressions}
        verdict = ", ".join([result.verdict or "failed", *(mark.upper() for mark in marks if marks[mark])])
        rows.append([result.node, result.name, *_cells(result.write), *_cells(result.read), verdict])
        where = f"{result.node}: {result.name}" if with_nodes else result.name
        notes += [printable(f"{mark}: {where}: {'; '.join(how)}") for mark, how in marks.items() if how]
    first = 0 if with_nodes else 1
    return "\n".join([table(heading[first:], [row[first:] for row in rows]), *notes])


def _cells(rates: Rates | None) -> list[str]:
    return [f"{rates.mb_per_s:,.1f}", f"{rates.iops:,.0f}", f"{rates.p99_ms:,.2f}"] if rates else ["-"] * 3


def remarks(results: Sequence[BenchResult], *, with_nodes: bool) -> Iterator[tuple[str, str | None]]:
    """A message and a hint for each failure or doubtful verdict, with like nodes folded."""
    alike: dict[tuple[str, str | None], list[str]] = {}
    for result in results:
        if result.error:
            alike.setdefault((f"{result.name}: {result.error}", result.hint), []).append(result.node)
        elif result.read and result.read.cpu_load > _BUSY_LOAD and result.verdict != "excellent":
            doubt = f"{result.name}: the CPUs were all busy, so the storage may be better than its verdict"
            alike.setdefault((doubt, "give it more CPUs, or use fewer --workers"), []).append(result.node)
    for (message, hint), nodes in alike.items():
        yield f"{fold(nodes)}: {message}" if with_nodes else message, hint
