"""Agents that have lost their caller save by themselves, led by the job's first node.

A batch shell dies of SIGTERM and takes the caller with it, but steps live until SIGKILL.
"""

import contextlib
import functools
import os
import time

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents import mailbox
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter, Worker
from slurm_scratch.staging.files import open_files
from slurm_scratch.staging.run import ending, journal, notes
from slurm_scratch.staging.run.node import OutputWorker
from slurm_scratch.staging.stage_out import closing
from slurm_scratch.staging.stage_out.save import Save, Say


class Standby(Worker):
    def arm(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout

    def abandoned(self) -> None:
        output = self.node.worker(OutputWorker)
        if not output.registration:
            return
        while open_files.job_is_working():
            time.sleep(0.1)
        self.node.meter, say = Meter(), functools.partial(notes.tell, output.registration.log)
        with contextlib.suppress(ScratchError, OSError):  # The note stays, so the node will rescue the rest.
            self._save(output, say)
        journal.flush()

    def _save(self, output: OutputWorker, say: Say) -> None:
        saver, attempt = output.saver, output.saver.attempt
        try:
            attempt.check()
            with contextlib.suppress(FileExistsError):
                os.mkdir(mail := f"{attempt.directory}/mail")
        except (ScratchError, OSError):
            if line := output.rescue():
                say(line, None)
            output.conclude()
            return
        output.is_alone, output.is_leading = True, self.node.name == attempt.nodes[0]
        if not output.is_leading:
            mailbox.follow(mail, self.node)
            return
        leader = mailbox.Leader(mail, attempt.nodes, self.node)
        with Agents(None, self._stall_timeout, launcher=leader) as agents:
            # A node that has gone is rescued by itself, and then so are the others.
            agents.call(Standby.arm, self._stall_timeout)
            save = Save(agents, saver.spec, say)
            save.attach(attempt, saver.mount)
            result = ending.save_finally(agents, save, "failed", say, empty_hint=None, keeps_notes=False)
        if not result.has_unsaved:
            closing.release(attempt, has_succeeded=False)
            output.is_leading = False
            output.conclude()
