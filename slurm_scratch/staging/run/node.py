"""A node's side of `scratch run`: it makes PATH, brings DEST back, and keeps the note for the rescue."""

import os
from typing import NamedTuple

from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.run import events, here, journal, leftovers, notes, resume
from slurm_scratch.staging.run.leftovers import Leftovers
from slurm_scratch.staging.stage_out import closing
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.spec import OutputSpec


class Registration(NamedTuple):
    # Names the run on all of its nodes.
    run: str
    job_dir: str
    # The job's output file, or nothing.
    log: str


class OutputWorker(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self.saver = node.worker(Saver)
        self.registration: Registration | None = None
        self._note = ""
        # Agents that save alone may be killed at any moment, and a rescue must then clear up after them.
        self.is_alone = self.is_leading = False

    def promote(self, spec: OutputSpec, skipped: list[str]) -> None:
        resume.promote(spec, self.node.name, skipped, self.saver.attempt.directory, self.node.meter)

    def prepare(self, spec: OutputSpec, skipped: list[str]) -> resume.Resumed:
        """`skipped` names the rescues that are not to be brought back."""
        saver, policy = self.saver, self.saver.attempt.policy
        try:
            if not os.path.lexists(spec.full_path):
                descriptors.below(descriptors.open_directory(spec.scratch), spec.path)
        except OSError as error:
            raise ScratchError(f"cannot make {spec.full_path}: {explain(error)}") from None
        saver.open(spec)
        if policy.is_here:
            here.adopt(spec, saver.ledger, self.node.meter)
        resumed = resume.Resumed()
        if policy.resumes:
            resumed = resume.bring_back(
                spec, saver.attempt, self.node.name, saver.ledger, skipped, self.node.meter
            )
        saver.ledger.start_run()
        return resumed

    def gather_strays(self) -> str:
        return here.gather_strays(self.saver.spec, self.saver.attempt, self.node.name)

    def register(self, registration: Registration) -> bool:
        """False if there is no job directory for the note, and so can be no rescue."""
        saver, (run, job_dir, log) = self.saver, registration
        if job_dir and os.path.isdir(job_dir):
            save = notes.PendingSave(saver.spec, saver.attempt, saver.mount, boot_id())
            self._note = notes.write(job_dir, log, run, save)
        self.registration = registration
        return bool(self._note)

    def rescue(self) -> str:
        """Save alone. Returns a line for the user, if there was anything to save."""
        line = self.saver.rescue()
        events.rescued(self.saver)
        journal.flush()
        return line

    def conclude(self, keeps_note: bool = False) -> None:
        """This node need not save alone; nor, unless it `keeps_note`, be rescued."""
        self.registration = None
        if self.is_alone and not keeps_note:
            closing.mark_saved(self.saver.attempt, self.node.name)
        if self._note and not (keeps_note or self.is_leading):
            notes.remove(self._note)
        if self.saver.attempt.policy.is_here and not keeps_note:
            here.mark_saved(self.saver.spec)


class CommandWatcher(Worker):
    def begin(self) -> None:
        self._since = leftovers.now()

    def wait(self, token: str, directories: list[str], has_failed: bool) -> Leftovers:
        return leftovers.wait(token, self._since, directories, has_failed, self.node.meter)
