"""A node's health in Prometheus's text format. No label holds a user's text, and the series are fixed."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, get_args

from slurm_scratch.admin import deadline
from slurm_scratch.admin.check import backing, loss
from slurm_scratch.admin.fault import Fault, Kind
from slurm_scratch.admin.report import usage_report
from slurm_scratch.admin.status import status
from slurm_scratch.admin.status.status import NodeStatus
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places

# For counting files, so that a healthy check takes under a second.
_PATIENCE = 0.15
_LAST_DAY = {
    "jobs": "Jobs whose directories were deleted",
    "bytes": "Space that those jobs held",
    "largest_bytes": "The most that one of them held",
    "staged_bytes": "Data that those jobs staged in",
    "relay_bytes": "The part of it that came from other nodes",
    "saved_bytes": "Results that those jobs saved",
    "cache_hits": "Times that those jobs found their data cached",
    "cache_bytes": "Data that they so did not have to read",
    "parked": "Jobs that ended with unsaved results",
    "failed_tries": "Tries at a rescue that failed",
    "rescued": "Jobs whose results were rescued",
    "dropped": "Jobs whose results were given up",
    "dropped_bytes": "Space that those results held",
}


def last_day(config: Config) -> dict[str, int]:
    now = time.time()
    return usage_report.total(usage_report.by_user(config.root, now - 86400, now + 1))


def publish(config: Config, faults: Sequence[Fault], timeout: float = 3) -> list[Fault]:
    """Replace health.textfile. Returns a fault if that fails.

    This takes up to three eighths of the check's `timeout`, so by default both fit in NHC's 5 s.
    """
    path = config.health.textfile
    parts: dict[str, Callable[[], Any]] = {
        "metrics": lambda: status.survey(config, None, _PATIENCE),
        "usage": lambda: last_day(config),
    }
    answers = deadline.gather(parts, timeout / 4).values()
    node, usage = (None if isinstance(answer, ScratchError) else answer for answer in answers)
    text = render(node, faults, usage, backing.of(config).kind)
    if error := deadline.call("textfile", lambda: places.write(path, text), timeout / 8):
        return [Fault.warning("config", f"cannot write {path}: {error}", "correct health.textfile")]
    return []


def render(
    node: NodeStatus | None,
    faults: Sequence[Fault],
    usage: dict[str, int] | None = None,
    on: backing.Kind = "missing",
) -> str:
    """Where the disk could not be read, its figures are left out rather than given as 0."""
    found = Counter((fault.kind, fault.severity) for fault in faults)
    every = itertools.product(get_args(Kind), ("critical", "warning"))
    counts = {f'{{kind="{kind}",severity="{severity}"}}': found[kind, severity] for kind, severity in every}
    text = _gauge("ready", "1 if the node has no critical fault.", int(not any(f.critical for f in faults)))
    text += _gauge("faults", "Faults that scratch check found.", counts)
    text += _gauge("check_timestamp_seconds", "When this was measured.", int(time.time()))
    kinds = {f'{{kind="{kind}"}}': int(kind == on) for kind in get_args(backing.Kind)}
    text += _gauge("backing", "1 for what the root is on.", kinds)
    failed_disks, lost_jobs = loss.counts(faults)
    text += _gauge("failed_disks", "Scratch disks that have failed or gone.", failed_disks)
    lost = {f'{{state="{state}"}}': count for state, count in lost_jobs.items()}
    text += _gauge("lost_jobs", "Jobs whose data went with them.", lost)
    if not node or node["problem"]:
        return text
    parked = node["parked"]
    text += _gauge("size_bytes", "Size of the scratch filesystem.", node["size"])
    text += _gauge("free_bytes", "Space that jobs can still use.", node["free"])
    text += _gauge("jobs", "Jobs that have a directory.", len(node["jobs"]))
    text += _gauge("cached_bytes", "Data sets kept between jobs.", node["cache_bytes"])
    text += _gauge("parked_jobs", "Ended jobs whose results await rescue.", len(parked))
    text += _gauge("parked_bytes", "Space that those jobs hold.", sum(item["bytes"] for item in parked))
    failed, states = [item for item in parked if item["reason"]], Counter(item["state"] for item in parked)
    text += _gauge("failed_rescues", "Parked jobs whose last rescue failed.", len(failed))
    text += _gauge("running_rescues", "Rescues that are running.", states["copying"])
    text += _gauge("queued_rescues", "Rescues that are queued.", states["queued"])
    moving = [item["progress"] for item in parked if item["state"] == "copying" and item["progress"]]
    left = sum(max(progress["total"] - progress["bytes"], 0) for progress in moving)
    text += _gauge("rescue_remaining_bytes", "What the running rescues have yet to copy.", left)
    text += _gauge("cache_entries", "Data sets in the cache.", node["cache_entries"])
    if usage:
        for name, meaning in _LAST_DAY.items():
            text += _gauge(f"last_day_{name}", f"{meaning}, in the last 24 hours.", usage[name])
    if trash := node["trash"]:
        text += _gauge("trash_items", "Trees that await deletion.", trash["items"])
        text += _gauge("trash_bytes", "Space that they hold, as far as it was counted.", trash["bytes"])
        text += _gauge("trash_counted", "1 if all of the trash was counted in time.", int(trash["exact"]))
    return text


def _gauge(name: str, meaning: str, values: int | dict[str, int]) -> str:
    name = f"slurm_scratch_{name}"
    series = values if isinstance(values, dict) else {"": values}
    samples = "".join(f"{name}{labels} {value}\n" for labels, value in series.items())
    return f"# HELP {name} {meaning}\n# TYPE {name} gauge\n{samples}"
