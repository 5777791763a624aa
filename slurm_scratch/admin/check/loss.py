"""After a scratch disk has died: which one to pull, and whose data went with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slurm_scratch import readiness, roster
from slurm_scratch.admin.fault import Fault
from slurm_scratch.jobs.sweep import holdings
from slurm_scratch.roster import Holder, Member

# A message names this many lost jobs. JSON has them all.
_MOST_JOBS = 20


@dataclass(frozen=True)
class DiskFault(Fault):
    disks: tuple[Member, ...] = ()
    lost_jobs: tuple[Holder, ...] = ()
    jobs_listed: float | None = None


def faults(root: str) -> Iterator[Fault]:
    known = roster.load(root)
    # Until provisioning has finished in this boot, a disk may just be late.
    if not known or readiness.reported().outcome in ("none", "working"):
        return
    disks, is_lost = roster.failed(known)
    if not disks:
        return
    named = " and ".join(f"{_role(disk, known)} ({disk})" for disk in disks)
    if is_lost:
        jobs, listed = holdings.last_known()
        message = f"{root} has lost {named}; {roster.describe_jobs(jobs, listed, _MOST_JOBS)}"
        fix = "reseat the disk and reboot, or else replace it and tell those users that their data is gone"
        yield DiskFault("disk", message, fix, disks=tuple(disks), lost_jobs=tuple(jobs), jobs_listed=listed)
    else:
        message = f"{root} has lost {named}; the mirror still has all jobs' data"
        fix = "replace the disk, and reboot or add it with mdadm"
        yield DiskFault("disk", message, fix, disks=tuple(disks))


def counts(found: Sequence[Fault]) -> tuple[int, dict[str, int]]:
    """The failed disks, and the lost jobs by state."""
    losses = [fault for fault in found if isinstance(fault, DiskFault)]
    states: list[str] = [job.state for fault in losses for job in fault.lost_jobs]
    return sum(len(fault.disks) for fault in losses), {s: states.count(s) for s in ("running", "parked")}


def _role(disk: Member, known: roster.Roster) -> str:
    if len(known.members) == 1:
        return "its disk"
    return f"member {disk.number}" if disk.number else "a member"
