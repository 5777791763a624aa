"""Results that an earlier run of this job has left unsaved in a PATH that another run is about to use.

Their rescue would otherwise come at the job's end, and take the later run's files for theirs.
"""

import contextlib
import os
import time

from msgspec.structs import astuple

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker, as_failure
from slurm_scratch.staging.run import events, journal, leftovers, notes
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.formats import Pending
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.stage_in.target import try_lock
from slurm_scratch.text import say

# Seconds for the agent of a run that has just been killed to notice that.
_TO_NOTICE = 3.0


def rescue(agents: Agents, job_dir: str, wanted: list[OutputSpec]) -> None:
    """`wanted` are this run's outputs."""
    said, failures = agents.channel().on().attempt(Predecessors.rescue, job_dir, wanted)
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
        lines, tops = [], [os.path.realpath(spec.full_path) for spec in wanted]
        deadline = time.monotonic() + _TO_NOTICE
        for name in self._notes_on(job_dir, tops):
            lock = notes.lock_for(f"{job_dir}/{layout.NOTES}/{name}")
            while not (has_ended := try_lock(lock)) and time.monotonic() < deadline:
                self.node.meter.advance(0)
                time.sleep(0.05)
            if has_ended and name in self._notes_on(job_dir, tops):
                lines.append(self._settle(job_dir, notes.read(job_dir, name), [spec.dest for spec in wanted]))
        return lines

    def _notes_on(self, job_dir: str, tops: list[str]) -> list[str]:
        """A note may go at any moment, as its run ends."""
        names, found = [], []
        with contextlib.suppress(FileNotFoundError):
            names = notes.names(job_dir)
        for name in names:
            with contextlib.suppress(ScratchError):
                note = notes.read(job_dir, name)
                path = os.path.realpath(os.path.join(job_dir, note.outputs[0][0]))
                overlaps = any(paths.is_within(path, top) or paths.is_within(top, path) for top in tops)
                if overlaps and note.save and not note.is_reused:
                    found.append(name)
        return found

    def _settle(self, job_dir: str, note: notes.Note, dests: list[str]) -> str:
        assert note.save
        what = f"what an earlier run left unsaved in {os.path.join(job_dir, note.outputs[0][0])}"
        try:
            fault = self._rescue(note.save, dict.fromkeys(note.other_names, job_dir))
        except (ScratchError, OSError) as error:
            fault = str(as_failure(error))
            # For one DEST, the later run would have replaced those files there too.
            if note.save.spec.dest not in dests:
                raise ScratchError(f"COMMAND could overwrite {what}: {fault}") from None
        if fault:
            notes.write(note.save, job_dir, note.log, note.other_names, is_reused=True)
            return f"cannot rescue {what}: {fault}; what is there at the job's end will go to rescued-*"
        notes.remove(notes.path_for(note.save, job_dir))
        return f"rescued {what} to {paths.on_node(note.save.spec.dest, self.node.name)}"

    def _rescue(self, save: Pending, moved: dict[str, str]) -> str:
        """Returns why that is not complete, or nothing. Raises if DEST does not take it."""
        if leftovers.marked(save.terms.run):
            return "its COMMAND is still at work"
        os.umask(save.terms.umask)
        saver = Saver(self.node)
        saver.open(OutputSpec(*astuple(save.spec)), Attempt(save.terms, save.hidden), moved)
        saver.mount = save.mount
        if not (rescued := saver.rescue(save.ending)).fault:
            events.rescued(saver, rescued)
            journal.flush()
        return rescued.fault
