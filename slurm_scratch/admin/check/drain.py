"""Drains a node for its critical faults, and undoes only its own drain."""

from collections.abc import Sequence

from slurm_scratch import process, roster
from slurm_scratch.admin.fault import Fault
from slurm_scratch.jobs.site import OUR_DRAIN
from slurm_scratch.slurm import node_state
from slurm_scratch.slurm.job import client_env
from slurm_scratch.text import printable

_LONGEST_CAUSE = 200


def apply(node: str, faults: Sequence[Fault]) -> str | None:
    """Bring the node's state into line with its faults, and say what was done."""
    state = node_state.parse(_scontrol("show", "node", node))
    reason, drained = state.reason, state.has("DRAIN")
    critical = [fault for fault in faults if fault.critical]
    if reason and not reason.startswith(OUR_DRAIN):
        return f"left {node} as it is, with the reason '{reason}'" if critical else None
    if critical:
        more = f" (and {len(critical) - 1} more)" if len(critical) > 1 else ""
        # Every user can read a node's reason, so it must not say whose jobs were there.
        cause = critical[0].message.partition(f"; {roster.JOBS_ON_IT}")[0]
        wanted = OUR_DRAIN + printable(cause).replace('"', "'")[:_LONGEST_CAUSE] + more
        if drained and reason == wanted:
            return None
        _scontrol("update", f"NodeName={node}", "State=DRAIN", f"Reason={wanted}")
        return f"drained {node}"
    # A part that could not be checked may still be at fault. `scontrol reboot ASAP` drains too, and
    # keeps an earlier reason.
    unsure = any(fault.kind == "check" for fault in faults)
    if not (drained and reason) or unsure or state.has("REBOOT"):
        return None
    # RESUME would also bring back a node that Slurm has set DOWN.
    _scontrol("update", f"NodeName={node}", "State=UNDRAIN")
    return f"resumed {node}"


def _scontrol(*arguments: str) -> str:
    return process.run(["scontrol", *arguments], timeout=10, env=client_env()).stdout
