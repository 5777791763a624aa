"""A node's side of `scratch run`: it keeps the note for the rescue, and saves alone if the caller dies."""

import contextlib
import os
import signal
import time

from msgspec.structs import astuple, replace

from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter, NodeContext, Worker
from slurm_scratch.staging.files import open_files
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.locks import try_lock, unlock
from slurm_scratch.staging.run import events, journal, leftovers, notes, strays
from slurm_scratch.staging.run.leftovers import Leftovers
from slurm_scratch.staging.run.notes import Note
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.formats import Ending, Pending
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.rescue import Rescued
from slurm_scratch.staging.save.resumer import Resumer
from slurm_scratch.staging.save.spec import OutputSpec

# A file's time may be so many seconds behind the clock.
_CLOCK_STEP = 1


def reopen(saver: Saver, save: Pending, note: Note, directory: str) -> None:
    """Has `saver` take up a note's save. `directory` is where the job's directory is now."""
    spec = OutputSpec(*astuple(save.spec))
    names = [name for name in (note.job_dir, *note.other_names) if name]
    for name in names:
        if name == directory:
            continue
        if paths.is_within(spec.scratch, name):
            scratch = os.path.join(directory, paths.inside(name, spec.scratch))
            spec = replace(spec, scratch=scratch.rstrip("/"))
            break
        if paths.is_within(spec.full_path, name):
            spec = replace(spec, scratch=directory, path=paths.inside(name, spec.full_path))
            break
    saver.open(spec, Attempt(save.terms, save.hidden), dict.fromkeys(names, directory))
    saver.mount = save.mount
    if not save.terms.run:  # An earlier release did not note the mode that PATH began with.
        saver.index.mode = None


def save_alone(saver: Saver, ending: Ending, log: str, has_crashed: bool = False) -> Rescued:
    """Rescues all that this node holds of an output, and says so in `log`."""
    rescued = saver.rescue(ending, has_crashed)
    if rescued.line:
        notes.tell(log, rescued.line)
    if saver.attempt.terms.is_here and (stray := strays.save(saver)):
        notes.tell(log, strays.about(stray))
    return rescued


class OutputWorker(Worker):
    # From `register` on.
    _note: Note

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._saver, self._ending, self._has_unsaved = node.worker(Saver), Ending.FAILED, False
        # The note's lock; None if the note is not on disk.
        self._lock: Handle | None = None

    def register(self, job_dir: str, log: str, other_names: tuple[str, ...]) -> bool:
        """Writes the note. Returns False if the job has no directory here, and so can have no rescue."""
        saver, attempt = self._saver, self._saver.attempt
        self._save = Pending(saver.spec, attempt.terms, attempt.hidden, saver.mount, boot_id())
        self._note = notes.new(self._save, job_dir, log, other_names)
        if os.path.isdir(job_dir):
            self._lock = self._note.lock()
            try_lock(self._lock)
            self._note.write()
        self._has_unsaved = True
        return bool(self._lock)

    def note_ending(self, ending: Ending) -> None:
        """Adds to the note how COMMAND has ended, just before the final save."""
        self._ending, self._ended_at = ending, time.time() - _CLOCK_STEP
        self._note = replace(self._note, save=replace(self._save, ending=ending))
        if self._lock:
            self._note.write()

    def save_strays(self) -> str:
        return strays.save(self._saver)

    def rescue(self, ending: Ending) -> Rescued:
        rescued = self._saver.rescue(ending)
        events.rescued(self._saver, rescued)
        return rescued

    def conclude(self, keeps_note: bool, awaits_more: bool = False) -> None:
        """This node need not save alone; nor, unless it `keeps_note` or `awaits_more`, be rescued."""
        self._has_unsaved = False
        journal.flush()  # Once the note has gone, no rescue will say what became of the results.
        if self._lock and awaits_more:
            replace(self._note, saved_until=self._ended_at).write()
        elif self._lock and not keeps_note:
            self._note.remove()
        if self._saver.attempt.terms.is_here and not (keeps_note or awaits_more):
            strays.mark_saved(self._saver.spec)

    def abandoned(self) -> None:
        """A batch shell dies of SIGTERM and takes the caller with it, but steps live until SIGKILL."""
        if not (self._has_unsaved and self._await_turn()):
            return
        self.node.meter = Meter()
        is_outlived = bool(self._lock and leftovers.writer_in(self._note.job_dir))
        with contextlib.suppress(ScratchError, OSError):  # The note stays, so the node will rescue the rest.
            rescued = save_alone(self._saver, self._ending, self._note.log)
            events.rescued(self._saver, rescued)
            self.conclude(keeps_note=is_outlived or bool(rescued.fault))

    def _await_turn(self) -> bool:
        """Waits for the job's processes to end. Returns False if another run has taken over PATH."""
        if self._lock:
            unlock(self._lock)
        while open_files.job_is_working() and leftovers.marked(self._note.run):
            time.sleep(0.1)
        self.node.worker(Resumer).close()  # COMMAND has ended, so such a run may resume.
        while open_files.job_is_working():
            time.sleep(0.1)
        if not self._lock:
            return True
        with contextlib.suppress(ScratchError):
            return try_lock(self._lock) and not notes.read(self._note.job_dir, self._note.name).is_reused
        return False


class CommandWatcher(Worker):
    def expect(self, token: str) -> None:
        self._command = processes.Command(token, processes.now())

    def wait(self, scratch: str, directories: list[str], has_failed: bool) -> Leftovers:
        return leftovers.wait(self._command, scratch, directories, has_failed, self.node.meter)

    def kill(self, token: str) -> None:
        for pid in leftovers.marked(token):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
