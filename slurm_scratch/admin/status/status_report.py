"""Nodes' status as tables."""

from collections.abc import Sequence

from slurm_scratch.admin.status.status import JobStatus, NodeStatus, ParkedStatus, Use
from slurm_scratch.text import counted, printable, table
from slurm_scratch.units import format_duration, format_size


def as_text(nodes: Sequence[NodeStatus], now: float) -> str:
    ready = [node for node in nodes if not node["problem"]]
    jobs = [[node["node"], *_job(job, now)] for node in ready for job in node["jobs"]]
    parked = [[node["node"], *_parked(item, now)] for node in ready for item in node["parked"]]
    sections = [
        printable(f"{node['node']} is not ready: {node['problem']}") for node in nodes if node["problem"]
    ]
    if ready:
        heading = ["NODE", "ROOT", "SIZE", "FREE", "CACHED", *(["TRASH"] if ready[0]["trash"] else [])]
        sections.append(table(heading, [_node(node, now) for node in ready]))
        heading = ["NODE", "JOB", "USER", "USED", "LIMIT", "AGE", "NAME"]
        sections.append(table(heading, jobs) if jobs else "No job has a directory here.")
    if parked:
        heading = ["NODE", "JOB", "USER", "SIZE", "KEPT FOR", "TRIES", "RESCUE", "DIRECTORY", "LAST FAILURE"]
        sections.append(f"Results that await rescue:\n{table(heading, parked)}")
    return "\n\n".join(sections)


def _size(use: Use) -> str:
    return format_size(use["bytes"]) if use["exact"] else f"over {format_size(use['bytes'])}"


def _node(node: NodeStatus, now: float) -> list[str]:
    row = [node["node"], node["root"], *map(format_size, (node["size"], node["free"], node["cache_bytes"]))]
    if trash := node["trash"]:
        waited = format_duration(max(0, now - (trash["since"] or 0)))
        held = f"{_size(trash)} in {counted(trash['items'], 'item')}, for up to {waited}"
        row.append(held if trash["items"] else "empty")
    return row


def _job(job: JobStatus, now: float) -> list[str]:
    limit = format_size(job["limit"]) if job["limit"] else "none"
    age = format_duration(max(0, now - job["started"]))
    return [job["job"], job["user"], _size(job), limit, age, job["name"] or "-"]


def _parked(item: ParkedStatus, now: float) -> list[str]:
    left = format_duration(max(0, item["kept_until"] - now))
    rescue = [str(item["tries"]), _rescue(item, now), item["directory"], item["reason"].strip() or "-"]
    return [item["job"], item["user"], _size(item), left, *rescue]


def _rescue(item: ParkedStatus, now: float) -> str:
    if not (progress := item["progress"]) or item["state"] == "saved":
        return item["state"]
    amount = f"{format_size(progress['bytes'])} of {format_size(progress['total'])}"
    return f"{item['state']}, {amount} as of {format_duration(max(0, now - progress['updated']))} ago"
