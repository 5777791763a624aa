"""What `scratch devices` and `scratch provision` print, as data for --json and as text."""

import shlex
from typing import Any

from slurm_scratch.config import Disks
from slurm_scratch.disks.choice import choose, out_of_scope, rejection, why_passed_over
from slurm_scratch.disks.inventory import Disk
from slurm_scratch.disks.plan import Plan
from slurm_scratch.text import printable, table
from slurm_scratch.units import format_size


def _identity(disk: Disk) -> dict[str, Any]:
    return {"device": disk.path, "id": disk.id, "model": disk.model, "serial": disk.serial, "size": disk.size}


def devices(disks: list[Disk], policy: Disks) -> dict[str, Any]:
    in_use = [disk for disk in disks if disk.ours and not out_of_scope(disk, policy)]
    chosen = choose([disk for disk in disks if not rejection(disk, policy)], policy)
    rows = []
    for disk in disks:
        if disk in in_use:
            state, reason = "scratch", disk.probe_error or disk.busy or "not mounted"
        elif why := rejection(disk, policy):
            state, reason = "rejected", why
        elif in_use:
            state, reason = "eligible", "scratch was built without it"
        elif disk in chosen:
            state, reason = "eligible", ""
        else:
            state, reason = "eligible", f"left out, as {why_passed_over(disk, chosen, policy)}"
        details = {"ids": disk.ids, "sector": disk.sector, "partition_of": disk.parent or None}
        rows.append({**_identity(disk), **details, "state": state, "reason": reason})
    models: dict[str, dict[str, Any]] = {}
    for row in rows:
        if not row["partition_of"]:
            total = models.setdefault(row["model"], {"model": row["model"], "count": 0, "size": 0})
            total["count"] += 1
            total["size"] += row["size"]
    return {"disks": rows, "models": list(models.values())}


def devices_text(report: dict[str, Any]) -> str:
    if not report["disks"]:
        return "no disks"
    disks = [
        [
            *(row[key] or "-" for key in ("device", "id", "model", "serial")),
            format_size(row["size"]),
            row["state"] + (f" ({row['reason']})" if row["reason"] else ""),
        ]
        for row in report["disks"]
    ]
    models = [[row["model"] or "-", str(row["count"]), format_size(row["size"])] for row in report["models"]]
    heading = ["DEVICE", "ID", "MODEL", "SERIAL", "SIZE", "STATE"]
    return table(heading, disks) + "\n\n" + table(["MODEL", "DISKS", "TOTAL"], models)


def plan(chosen: Plan) -> dict[str, Any]:
    return {
        "action": chosen.action,
        "summary": chosen.summary,
        "members": [_identity(disk) for disk in chosen.members],
        "notes": chosen.notes,
        "commands": chosen.commands,
    }


def plan_text(chosen: Plan) -> str:
    """Members are listed by number, so that an earlier boot's log shows which disk has gone missing."""
    lines = [chosen.summary]
    for slot, disk in enumerate(chosen.members):
        if chosen.is_new_array:
            role = f"member {slot + 1}"
        elif disk.membership:
            role = "spare" if disk.membership.slot is None else f"member {disk.membership.slot + 1}"
        else:
            role = "disk"
        lines.append(f"  {role}: {disk.id} ({disk.path}, {format_size(disk.size)})")
    lines += [f"  note: {note}" for note in chosen.notes]
    lines += [f"  $ {shlex.join(command)}" for command in chosen.commands]
    return "\n".join(map(printable, lines))
