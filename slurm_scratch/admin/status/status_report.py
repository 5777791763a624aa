"""Nodes' status as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from slurm_scratch.admin.status.status import NodeStatus
from slurm_scratch.slurm import hostlist
from slurm_scratch.text import counted, printable, table
from slurm_scratch.units import format_duration, format_size

# A JobStatus, a ParkedStatus or a cache entry, with its node. From the fleet, it says when it was "reported".
Row = Mapping[str, Any]

# A report that is older than this, three of the sweep's rounds, is shown with its age.
STALE = 15 * 60


def as_text(nodes: Sequence[NodeStatus], now: float) -> str:
    ready = [node for node in nodes if not node["problem"]]
    jobs = [{"node": node["node"], **job} for node in ready for job in node["jobs"]]
    parked = [{"node": node["node"], **item} for node in ready for item in node["parked"]]
    sections = [
        printable(f"{node['node']} is not ready: {node['problem']}") for node in nodes if node["problem"]
    ]
    if ready:
        heading = ["NODE", "ROOT", "SIZE", "FREE", "CACHED", *(["TRASH"] if ready[0]["trash"] else [])]
        sections.append(table(heading, [_node(node, now) for node in ready]))
        sections.append(jobs_text(jobs, now) or "No job has a directory here.")
    return "\n\n".join(filter(None, [*sections, parked_text(parked, now)]))


def jobs_text(jobs: Sequence[Row], now: float) -> str:
    heading = ["NODE", "JOB", "USER", "USED", "LIMIT", "AGE", "NAME"]
    return table(heading, [_job(job, now) for job in jobs]) if jobs else ""


def parked_text(items: Sequence[Row], now: float) -> str:
    heading = ["NODE", "JOB", "USER", "SIZE", "KEPT FOR", "TRIES", "RESCUE", "DIRECTORY", "LAST FAILURE"]
    rows = [_parked(item, now) for item in items]
    return f"Results that await rescue:\n{table(heading, rows)}" if rows else ""


def cache_text(entries: Sequence[Row], now: float, *, with_users: bool) -> str:
    """The nodes that hold copies of one data set share a line."""
    alike: dict[tuple[str, str, int, int], list[Row]] = {}
    for entry in entries:
        alike.setdefault((entry["user"], entry["source"], entry["files"], entry["bytes"]), []).append(entry)
    with_nodes = any("node" in entry for entry in entries)
    heading, rows = ["USER", "SOURCE", "FILES", "SIZE", "LAST USED", "JOBS", "NODES"], []
    for (user, source, files, size), copies in alike.items():
        nodes = hostlist.fold(dict.fromkeys(copy["node"] for copy in copies)) if with_nodes else ""
        idle = _time_between(max(copy["last_used"] for copy in copies), now)
        jobs = " ".join(dict.fromkeys(job for copy in copies for job in copy["jobs"]))
        rows.append([user, source, f"{files:,}", format_size(size), f"{idle} ago", jobs, nodes])
    shown = slice(0 if with_users else 1, None if with_nodes else -1)
    return table(heading[shown], [row[shown] for row in rows]) if rows else ""


def _time_between(start: float, end: float) -> str:
    return format_duration(max(0, end - start))


def _where(row: Row, now: float) -> str:
    age = now - row.get("reported", now)
    return f"{row['node']} ({format_duration(age)} ago)" if age > STALE else str(row["node"])


def _size(use: Row) -> str:
    return format_size(use["bytes"]) if use["exact"] else f"over {format_size(use['bytes'])}"


def _node(node: NodeStatus, now: float) -> list[str]:
    row = [node["node"], node["root"], *map(format_size, (node["size"], node["free"], node["cache_bytes"]))]
    if trash := node["trash"]:
        waited = _time_between(trash["since"] or 0, now)
        contents = f"{_size(trash)} in {counted(trash['items'], 'item')}, for up to {waited}"
        row.append(contents if trash["items"] else "empty")
    return row


def _job(job: Row, now: float) -> list[str]:
    limit = format_size(job["limit"]) if job["limit"] else "none"
    age = _time_between(job["started"], now)
    return [_where(job, now), job["job"], job["user"], _size(job), limit, age, job.get("name") or "-"]


def _parked(item: Row, now: float) -> list[str]:
    left = _time_between(now, item["kept_until"])
    rescue = [str(item["tries"]), _rescue(item, now), item["directory"], item["reason"].strip() or "-"]
    return [_where(item, now), item["job"], item["user"], _size(item), left, *rescue]


def _rescue(item: Row, now: float) -> str:
    if not (progress := item["progress"]) or item["state"] == "saved":
        return str(item["state"])
    amount = f"{format_size(progress['bytes'])} of {format_size(progress['total'])}"
    return f"{item['state']}, {amount} as of {_time_between(progress['updated'], now)} ago"
