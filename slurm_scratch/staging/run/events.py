"""What `run` and the rescue keep in the journal. A home that hangs or fails stops none of this."""

import os
import threading
import time
from collections.abc import Sequence

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import Job
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.run import journal
from slurm_scratch.staging.save.caller import Save
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.report import NoSuchPath, SetAside
from slurm_scratch.staging.save.rescue import Rescued

# Seconds between a rescue's reports.
PULSE = 5
_REASON_LENGTH = 500


def started(save: Save, job: Job | None, unrescuable: Sequence[str]) -> None:
    # Only a heterogeneous job has components.
    groups = range(len(job.groups)) if job and len(job.groups) > 1 else ()
    journal.update(
        save.attempt.name,
        state="running",
        started=time.time(),
        path=save.saved.path,
        dest=save.saved.dest,
        cluster=os.environ.get("SLURM_CLUSTER_NAME", ""),
        task=os.environ.get("SLURM_ARRAY_TASK_ID", ""),
        components=" ".join(os.environ.get(f"SLURM_JOB_ID_HET_GROUP_{group}", "0") for group in groups),
        nodes=hostlist.fold(save.attempt.terms.nodes),
        unrescuable=hostlist.fold(unrescuable),
    )


def _last_save(save: Save) -> dict[str, float]:
    return {"saved": time.time(), "files": save.saved.files, "bytes": save.saved.bytes}


def _reason(failure: object) -> str:
    return str(failure or "")[:_REASON_LENGTH]


def saved_meanwhile(save: Save) -> None:
    journal.update(save.attempt.name, reason="", **_last_save(save))


def failed_meanwhile(save: Save, failure: ScratchError) -> None:
    journal.update(save.attempt.name, reason=_reason(failure))


def ended(save: Save, failure: ScratchError | None, unsaved: Sequence[str]) -> None:
    """`unsaved` are the nodes that keep their note, and so will be rescued."""
    is_saved = not failure or isinstance(failure, SetAside)
    journal.update(
        save.attempt.name,
        state="saved" if is_saved else "empty" if isinstance(failure, NoSuchPath) else "failed",
        reason=_reason(f"{failure}; {failure.hint}" if isinstance(failure, SetAside) else failure),
        path=save.saved.path,
        dest=save.saved.dest,
        unsaved=hostlist.fold(unsaved),
        **(_last_save(save) if is_saved else {}),
    )


def rescued(saver: Saver, outcome: Rescued, entry: str = "") -> None:
    name = entry or f"{saver.attempt.name}@{saver.node.name}"
    journal.update(name, state="rescued", reason="", directory="", bytes=0, **_copied(outcome))


def _copied(outcome: Rescued) -> dict[str, str | int]:
    return {"rescued_to": outcome.directory, "rescued_bytes": outcome.bytes} if outcome.directory else {}


class RescueReport:
    """Keeps the journal up to date during one try at rescuing an output. `name` is the output's attempt."""

    def __init__(self, saver: Saver, name: str, path: str, dest: str, parked: str, until: float) -> None:
        self._saver, self._name, self._ended = saver, f"{name}@{saver.node.name}", threading.Event()
        # What `scratch rescue` has asked for.
        self.before = journal.find(self._name)
        now, dest = time.time(), paths.on_node(dest, "%N")
        journal.update(self._name, state="rescuing", path=path, dest=dest, directory=parked, until=until)
        journal.update(self._name, bytes=0, total=0, moved=now)
        self._reporter = parallel.spawn(self._report)

    def _report(self) -> None:
        saver, before = self._saver, 0
        while not self._ended.wait(PULSE):
            done = saver.node.meter.bytes
            total = saver.cut.changed_bytes if hasattr(saver, "cut") else 0  # It may not be open yet.
            moved = {"moved": time.time()} if done != before else {}
            before = done
            journal.update(self._name, bytes=done, total=max(done, total), **moved)

    def end(self, outcome: Rescued, failure: ScratchError | None) -> None:
        self._ended.set()
        self._reporter.join()
        if failure:
            journal.update(self._name, state="parked", reason=_reason(failure), **_copied(outcome))
        else:
            rescued(self._saver, outcome, self._name)
