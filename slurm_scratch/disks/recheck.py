"""Looks at each disk again just before a command overwrites it: another program may have taken it since."""

from slurm_scratch.disks import commands, inventory
from slurm_scratch.disks.choice import why_unavailable
from slurm_scratch.disks.commands import Command
from slurm_scratch.disks.inventory import Disk, Signature
from slurm_scratch.disks.plan import Plan
from slurm_scratch.disks.probe import probe, signatures
from slurm_scratch.errors import ScratchError

_HINT = "if another program sets up these disks, turn it off or let it finish; then see `scratch devices`"


class Recheck:
    """Call `before` just before each of a plan's commands, in their order."""

    def __init__(self, chosen: Plan) -> None:
        self._disks = {disk.path: disk for disk in (*chosen.members, *chosen.wiped)}
        # What the plan was willing to lose on each device.
        self._expected = {path: disk.signatures for path, disk in self._disks.items()}
        if chosen.action == "finish":
            self._expected |= {d.array.path: d.array.signatures for d in chosen.members if d.array}

    def before(self, command: Command) -> None:
        paths = [path for path in self._expected if path in command] if commands.overwrites(command) else []
        wanted = self._disks.keys() & paths
        now = {d.path: d for d in probe(inventory.listing(), lambda d: d.path in wanted)} if wanted else {}
        for path in paths:
            if planned := self._disks.get(path):
                name, why = planned.id, change(planned, now.get(path), self._expected[path])
            else:
                name, why = path, _new_contents(signatures(path), self._expected[path])
            if why:
                message = f"{name} changed after the plan was made ({why}), so it is not written to"
                raise ScratchError(message, _HINT)
            if command == commands.erase(path):
                self._expected[path] = ()


def change(planned: Disk, now: Disk | None, expected: tuple[Signature, ...]) -> str | None:
    """Why the plan no longer holds for this disk, or None if it does."""
    if not now:
        return "it is gone"
    if (now.model, now.serial, now.size) != (planned.model, planned.serial, planned.size):
        return f"{now.path} is another disk now"
    return why_unavailable(now) or _new_contents(now.signatures, expected)


def _new_contents(found: tuple[Signature, ...], expected: tuple[Signature, ...]) -> str | None:
    new = [signature.kind for signature in found if signature not in expected]
    return f"holds {', '.join(new)}" if new else None
