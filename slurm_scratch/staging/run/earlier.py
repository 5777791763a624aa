"""Results that an earlier run of this job has left unsaved in a PATH that another run is about to use.

Their rescue would otherwise come at the job's end, and take the later run's files for theirs.
"""

import os
import time

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker, as_failure
from slurm_scratch.staging.files.locks import try_lock
from slurm_scratch.staging.run import events, journal, leftovers, notes
from slurm_scratch.staging.run.node import reopen, save_alone
from slurm_scratch.staging.run.notes import Note
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.text import say

# Seconds for the agent of a run that has just been killed to notice that.
_TO_NOTICE = 3.0


def rescue(agents: Agents, job_dir: str, wanted: list[OutputSpec]) -> None:
    """`wanted` are this run's outputs."""
    said, failures = agents.channel().on().try_call(Predecessors.rescue, job_dir, wanted)
    for node, lines in said.items():
        for line in lines:
            say(f"{node}: {line}")
    if failures:
        reasons = hostlist.fold_messages({node: str(why) for node, why in failures.items()})
        hint = "give this run another PATH; the earlier results are tried again when the job ends"
        raise ScratchError(f"cannot rescue an earlier run of this job: {reasons}", hint)


class Predecessors(Worker):
    def rescue(self, job_dir: str, wanted: list[OutputSpec]) -> list[str]:
        """Returns what to tell the user."""
        lines, deadline = [], time.monotonic() + _TO_NOTICE
        for note in _notes_on(job_dir, wanted):
            lock = note.lock()
            while not (has_ended := try_lock(lock)) and time.monotonic() < deadline:
                time.sleep(0.05)
            if not has_ended:
                continue
            # The note's run may have rewritten or removed it before it let go of the lock.
            current = next((each for each in _notes_on(job_dir, wanted) if each.name == note.name), None)
            if current and current.saved_until:  # What PATH gets from now on is the later run's to save.
                note.remove()
            elif current:
                lines.append(self._settle(current, [spec.dest for spec in wanted]))
        return lines

    def _settle(self, note: Note, dests: list[str]) -> str:
        ((path, dest),) = note.outputs
        what = f"what an earlier run left unsaved in {os.path.join(note.job_dir, path)}"
        try:
            fault = "its COMMAND is still at work" if leftovers.marked(note.run) else self._rescue(note)
        except (ScratchError, OSError) as error:
            fault = str(as_failure(error))
            # For one DEST, the later run would have replaced those files there too.
            if dest not in dests:
                raise ScratchError(f"COMMAND could overwrite {what}: {fault}") from None
        if fault:
            replace(note, is_reused=True).write()
            return f"cannot rescue {what}: {fault}; what is there at the job's end will go to rescued-*"
        note.remove()
        return f"rescued {what} to {paths.on_node(dest, self.node.name)}"

    def _rescue(self, note: Note) -> str:
        """Returns why the rescue is not complete, or nothing. Raises if DEST does not take the files."""
        assert note.save
        os.umask(note.save.terms.umask)
        saver = Saver(self.node)
        reopen(saver, note.save, note, note.job_dir)
        rescued = save_alone(saver, note.save.ending, log="")
        if not rescued.fault:
            events.rescued(saver, rescued)
            journal.flush()
        return rescued.fault


def _notes_on(job_dir: str, wanted: list[OutputSpec]) -> list[Note]:
    def overlaps(note: Note) -> bool:
        path = os.path.realpath(os.path.join(job_dir, note.path))
        tops = (os.path.realpath(spec.full_path) for spec in wanted)
        return any(paths.is_within(path, top) or paths.is_within(top, path) for top in tops)

    return [note for note in notes.readable(job_dir) if note.save and not note.is_reused and overlaps(note)]
