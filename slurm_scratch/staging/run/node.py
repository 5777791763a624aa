"""A node's side of `scratch run`: it keeps the note for the rescue, and saves alone if the caller dies."""

import contextlib
import functools
import os
import signal
import time
from typing import NamedTuple

from msgspec.structs import replace

from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter, NodeContext, Worker
from slurm_scratch.staging.files import open_files
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.run import events, journal, leftovers, notes, strays
from slurm_scratch.staging.run.leftovers import Leftovers
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.formats import Ending, Pending
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.rescue import Rescued
from slurm_scratch.staging.save.resume import Resumer
from slurm_scratch.staging.stage_in.target import try_lock, unlock


class Registration(NamedTuple):
    # The job's directory, by its own name.
    job_dir: str
    # The job's output file, or nothing.
    log: str
    # The other paths by which symlinks may name the job's directory.
    other_names: tuple[str, ...] = ()


class OutputWorker(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self.saver = node.worker(Saver)
        self._registration: Registration | None = None
        self._note, self._ending = "", Ending.FAILED
        self._lock: Handle | None = None

    def register(self, registration: Registration) -> bool:
        """False if there is no job directory for the note, and so can be no rescue."""
        saver, attempt = self.saver, self.saver.attempt
        self._pending = Pending(saver.spec, attempt.terms, attempt.hidden, saver.mount, boot_id())
        if registration.job_dir and os.path.isdir(registration.job_dir):
            self._lock = notes.lock_for(notes.path_for(self._pending, registration.job_dir))
            try_lock(self._lock)
            self._note = notes.write(self._pending, *registration)
        self._registration = registration
        return bool(self._note)

    def note_ending(self, ending: Ending) -> None:
        self._ending = ending
        if self._note and self._registration:
            notes.write(replace(self._pending, ending=ending), *self._registration)

    def save_strays(self) -> str:
        return strays.save(self.saver)

    def rescue(self, ending: Ending) -> Rescued:
        rescued = self.saver.rescue(ending)
        events.rescued(self.saver, rescued)
        journal.flush()
        return rescued

    def conclude(self, keeps_note: bool = False) -> None:
        """This node need not save alone; nor, unless it `keeps_note`, be rescued."""
        self._registration = None
        if self._note and not keeps_note:
            notes.remove(self._note)
        if self.saver.attempt.terms.is_here and not keeps_note:
            strays.mark_saved(self.saver.spec)

    def abandoned(self) -> None:
        """A batch shell dies of SIGTERM and takes the caller with it, but steps live until SIGKILL."""
        if not self._registration:
            return
        if not self._await_turn(self._registration.job_dir):
            return
        self.node.meter, tell = Meter(), functools.partial(notes.tell, self._registration.log)
        with contextlib.suppress(ScratchError, OSError):  # The note stays, so the node will rescue the rest.
            if self.saver.attempt.terms.is_here and (stray := self.save_strays()):
                tell(strays.about(stray))
            rescued = self.rescue(self._ending)
            if rescued.line:
                tell(rescued.line)
            self.conclude(keeps_note=bool(rescued.fault))

    def _await_turn(self, job_dir: str) -> bool:
        """Until the job's processes have ended. False if the script has gone on to another run in PATH."""
        if self._lock:
            unlock(self._lock)
        while open_files.job_is_working() and leftovers.marked(self.saver.attempt.terms.run):
            time.sleep(0.1)
        self.node.worker(Resumer).close()  # COMMAND has ended, so such a run may resume.
        while open_files.job_is_working():
            time.sleep(0.1)
        if not self._lock:
            return True
        with contextlib.suppress(ScratchError):
            return try_lock(self._lock) and not notes.read(job_dir, os.path.basename(self._note)).is_reused
        return False


class CommandWatcher(Worker):
    def expect(self, token: str) -> None:
        self._command = processes.Command(token, processes.now())

    def wait(self, directories: list[str], has_failed: bool) -> Leftovers:
        return leftovers.wait(self._command, directories, has_failed, self.node.meter)


class Killer(Worker):
    def kill(self, token: str) -> None:
        for pid in leftovers.marked(token):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
