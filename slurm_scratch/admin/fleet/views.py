"""What `check`, `status` and `cache list` show with --fleet."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from slurm_scratch.admin.check import backing
from slurm_scratch.admin.fleet import schema
from slurm_scratch.admin.fleet.nodes import Fleet, by_message, in_order
from slurm_scratch.admin.status import status_report
from slurm_scratch.slurm import hostlist
from slurm_scratch.text import counted, printable
from slurm_scratch.units import format_size

# Their messages hold amounts, which differ from node to node.
_MEASURED_KINDS = ("space", "stuck")


def faults_by_node(fleet: Fleet) -> dict[str, list[schema.Fault]]:
    """A node that is powered down or deleted is at fault only if it took unsaved results with it."""
    found = {}
    for report in fleet.reports:
        silence = fleet.silent.get(report.node)
        if not silence or silence.is_fault:
            found[report.node] = list(report.faults)
        elif any(item.state not in ("saved", "lost") for item in report.parked):
            message = f"{silence.why}, and had unsaved results"
            fix = "see whose with `scratch status --fleet`, and bring it back if its disk remains"
            found[report.node] = [schema.Fault("report", message, fix, critical=False)]
    for node, silence in fleet.silent.items():
        if silence.is_fault:
            fix = "see whether it is up, and run `scratch check` there"
            found.setdefault(node, []).append(schema.Fault("report", silence.why, fix, critical=False))
    return {node: found[node] for node in in_order(found) if found[node]}


def fault_lines(faults: dict[str, list[schema.Fault]]) -> list[str]:
    """A line for each fault, however many nodes have it; the critical ones first."""
    alike: dict[tuple[bool, str], dict[str, schema.Fault]] = {}
    for node, own in faults.items():
        for fault in own:
            shape = re.sub("[0-9].*", "", fault.message) if fault.kind in _MEASURED_KINDS else fault.message
            alike.setdefault((not fault.critical, shape), {}).setdefault(node, fault)
    lines = []
    for _, group in sorted(alike.items()):
        node, fault = next(iter(group.items()))
        example = f" (as on {node})" if len({other.message for other in group.values()}) > 1 else ""
        severity = "critical" if fault.critical else "warning"
        lines.append(f"{hostlist.fold(group)}: {severity}: {fault.message}{example}; fix: {fault.fix}")
    return lines


def backing_lines(fleet: Fleet) -> list[str]:
    current = [report for report in fleet.reports if report.node not in fleet.silent]
    places = {report.node: backing.PLACES.get(report.backing) for report in current}
    return by_message({node: f"scratch is {place}" for node, place in places.items() if place})


def of_user(fleet: Fleet, user: str) -> Fleet:
    """The fleet with only what is the user's, and only the nodes that hold any of it."""
    reports = []
    for report in fleet.reports:
        cached = [entry for entry in report.cached if entry.user == user]
        own = msgspec.structs.replace(
            report,
            jobs=[job for job in report.jobs if job.user == user],
            parked=[item for item in report.parked if item.user == user],
            cached=cached,
            cache_entries=len(cached),
            cache_bytes=sum(entry.bytes for entry in cached),
        )
        if own.jobs or own.parked or own.cached:
            reports.append(own)
    return fleet._replace(reports=reports)


def rows(fleet: Fleet, part: str) -> list[dict[str, Any]]:
    """`part` is "jobs", "parked" or "cached". Each row also has its node, and the time of the report."""
    return [
        {"node": report.node, "reported": report.time, **row}
        for report in fleet.reports
        for row in msgspec.to_builtins(getattr(report, part))
    ]


def silence_lines(fleet: Fleet) -> list[str]:
    return by_message({node: silence.why for node, silence in fleet.silent.items()})


def status_text(fleet: Fleet, now: float) -> str:
    current = [report for report in fleet.reports if report.node not in fleet.silent]
    unready = {report.node: f"is not ready: {report.problem}" for report in current if report.problem}
    lines = [_totals(current), *by_message(unready), *backing_lines(fleet), *silence_lines(fleet)]
    parked = status_report.parked_text(rows(fleet, "parked"), now) or "No results await rescue."
    return "\n".join(map(printable, lines)) + f"\n\n{parked}"


def user_text(fleet: Fleet, user: str, now: float) -> str:
    sections = [
        status_report.jobs_text(rows(fleet, "jobs"), now),
        status_report.parked_text(rows(fleet, "parked"), now),
        status_report.cache_text(rows(fleet, "cached"), now, with_users=False),
    ]
    return "\n\n".join(filter(None, sections)) or printable(f"No node reports anything of {user}'s.")


def _totals(reports: Sequence[schema.State]) -> str:
    size, free = sum(report.size for report in reports), sum(report.free for report in reports)
    cached = sum(report.cache_bytes for report in reports)
    jobs = {job.job for report in reports for job in report.jobs}
    space = f"{format_size(free)} free of {format_size(size)}, {format_size(cached)} cached"
    return f"{counted(len(reports), 'node')} reporting: {space}, {counted(len(jobs), 'job')}"
