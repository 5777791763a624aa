"""The one routine that saves an output: cut, upload, commit, apply. It runs in whoever leads the nodes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, TypeVar

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import parallel, paths, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.stage_out import apply, conflicts, rows
from slurm_scratch.staging.stage_out.apply import Applied
from slurm_scratch.staging.stage_out.attempt import Attempt, Ending, cannot_write
from slurm_scratch.staging.stage_out.commit import Commit
from slurm_scratch.staging.stage_out.cut import Look, probation
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.staging.stage_out.upload import Checks, Uploaded
from slurm_scratch.text import counted

P = ParamSpec("P")
R = TypeVar("R")
Say = Callable[[str, str | None], None]

# The seconds without a change that make a moment a good one: between checkpoints, and not inside one.
_QUIET = 1.0
# While COMMAND runs, so many nodes upload at a time.
_WAVE = 64
_FINAL_TRIES = 3
# A stage-out has no rescue behind it, so it publishes what it has after so many seconds, and goes on.
_ROUND = 30.0
_AT_REST = "copy it when nothing is writing to it"


class NoSuchPath(ScratchError):
    """No node has the PATH."""


class NotApplied(ScratchError):
    """DEST could be written, but this save may not be applied there."""


class SetAside(ScratchError):
    """All results are safe, but some are in rescued-* and not under their names."""


@dataclass
class Saved:
    """What --json prints."""

    path: str
    dest: str
    nodes: int = 0
    files: int = 0
    bytes: int = 0
    copied_files: int = 0
    copied_bytes: int = 0
    renamed: int = 0
    seconds: float = 0

    def closing_line(self) -> str:
        where = f"from {counted(self.nodes, 'node')} to {self.dest}"
        return progress.closing_line(
            "saved", self.path, self.files, self.bytes, self.copied_bytes, where, self.seconds
        )


def _problems(uploads: dict[str, Uploaded]) -> list[dict[str, ScratchError]]:
    """By node: the files that changed after the cut, those that cannot be read, and cannot be written."""
    return [
        {node: ScratchError(done.spoilt, _AT_REST) for node, done in uploads.items() if done.spoilt},
        {node: ScratchError(done.unreadable) for node, done in uploads.items() if done.unreadable},
        {node: ScratchError(done.unwritable) for node, done in uploads.items() if done.unwritable},
    ]


class Save:
    """One for all the passes over an output. `agents` is its channel, with `Saver.open` called."""

    attempt: Attempt

    def __init__(self, agents: Agents, spec: OutputSpec, say: Say) -> None:
        self._agents, self._spec, self._say = agents, spec, say
        self.saved = Saved(spec.full_path, spec.shown_dest)
        self.failures: dict[str, ScratchError] = {}
        self.holders: list[str] = []
        # The nodes whose files go through sgather.
        self.indirect: Sequence[str] = ()
        self.has_kept_copies = self._is_whole = False
        self._said: set[str] = set()
        # A final save begins by looking for what the earlier ones put at DEST.
        self._tries_left, self._is_unchecked = _FINAL_TRIES, False
        self._generation, self._is_used, self._is_new_dest = "", False, False
        # Work at DEST that was given up as stalled may yet go on.
        self._at_dest = threading.Lock()

    def attach(self, attempt: Attempt, mount: str, expects_directory: bool = True) -> None:
        self.attempt, self._mount, self._expects_directory = attempt, mount, expects_directory
        self._is_whole = attempt.policy.is_whole

    @property
    def _working(self) -> list[str]:
        return [node for node in self._agents.nodes if node not in self.failures]

    @property
    def _checks(self) -> Checks:
        return Checks(saved=self._is_unchecked or self._is_new_dest, inherited=self._is_new_dest)

    def ask(
        self, method: Callable[Concatenate[Saver, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, R]:
        """Calls it on each node that has not failed, and takes note of those that now do."""
        answers, failures = self._agents.on(self._working).attempt(method, *args, **kwargs)
        self.failures |= failures
        return answers

    def _say_once(self, subject: str, message: str, hint: str | None = None) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._say(message, hint)

    def _here(self, step: str, work: Callable[[], R]) -> R:
        def alone() -> R:
            with self._at_dest:
                return work()

        self._agents.meter.file = self.attempt.root
        return self._agents.here(step, alone)

    def look(self, is_final: bool = True, is_new_pass: bool = True) -> dict[str, Look]:
        looks, self.failures = self._agents.on().attempt(Saver.look, is_final, is_new_pass)
        self.holders = [node for node, look in looks.items() if look.exists]
        if not self.holders and self.failures and not (looks and self._is_whole):
            raise self._agents.error(self.failures)
        if not self.holders and not self.failures:
            raise NoSuchPath(f"{self.saved.path} does not exist" + " on any node" * (len(looks) > 1))
        self.saved.nodes = len(self.holders)
        self.saved.files = sum(look.files for look in looks.values())
        self.saved.bytes = sum(look.bytes for look in looks.values())
        if is_final:
            self._tell_of_oddities(looks)
        return looks

    def _tell_of_oddities(self, looks: dict[str, Look]) -> None:
        if special := {node: look.special for node, look in looks.items() if look.special}:
            names = hostlist.fold_messages(special)
            self._say_once("special", f"left out, as it is a FIFO, socket or device: {names}")
        if dangling := {node: look.dangling for node, look in looks.items() if look.dangling}:
            names = hostlist.fold_messages(dangling)
            hint = "its target is missing, or is a directory that holds the link"
            self._say_once("dangling", f"saved as a link that leads nowhere once the job ends: {names}", hint)

    def interim(self, every: float, stop: threading.Event) -> bool:
        """While COMMAND runs. True if it has saved something."""
        start, is_new_pass, self._longest_quiet = time.monotonic(), True, 0.0
        while not stop.is_set():
            began = time.monotonic()
            looks = self.look(is_final=False, is_new_pass=is_new_pass)
            self._require_all()
            if not any(look.has_changes for look in looks.values()):
                return False
            is_new_pass, waited = False, began - start
            quiet = min(look.quiet for look in looks.values())
            wanted = self._wanted_quiet(quiet, waited, every)
            left_out = self._confirm(every, waited) if quiet >= wanted else None
            if left_out is None:
                stop.wait(max(0.02, min(wanted - quiet, 0.25), time.monotonic() - began))
            elif not stop.is_set() and self._upload_and_apply("running", left_out):
                return True
        return False

    def _wanted_quiet(self, quiet: float, waited: float, every: float) -> float:
        """For a program that is never quiet for long, half of its longest pause, and in time less."""
        self._longest_quiet, search = max(self._longest_quiet, quiet), min(max(every, _QUIET), 15)
        return _QUIET if waited < search else min(_QUIET, self._longest_quiet) / 2 ** (waited // search)

    def _confirm(self, every: float, waited: float) -> str | None:
        """None if the listings are not a cut. Otherwise the files that it leaves out."""
        limit = probation(every, is_new=False) + 1
        patience = (waited > limit) + (waited > 3 * limit)
        verdicts, self.failures = self._agents.on().attempt(Saver.confirm, every, patience)
        self._require_all()
        if unsettled := next(filter(None, (verdict.unsettled for verdict in verdicts.values())), None):
            debug.trace(f"no cut yet, as {unsettled} is being written")
            return None
        left_out = next(filter(None, (verdict.left_out for verdict in verdicts.values())), "")
        if left_out:
            hint = "it is saved when it rests, or when COMMAND ends; --exclude leaves it out for good"
            self._say_once(left_out, f"{left_out} keeps changing, so this save leaves it out", hint)
        return left_out

    def final(self, ending: Ending, is_looked_at: bool = False) -> Saved:
        """Raises unless every result of every node is under its name at DEST."""
        start = time.monotonic()
        self.saved.copied_files = self.saved.copied_bytes = 0
        if not is_looked_at:
            self.look()
        self._tries_left, self._is_unchecked = _FINAL_TRIES, True
        with progress.shown(os.path.basename(self.saved.path), self.saved.bytes, self._agents.bytes_done):
            self._require_all()
            while not self._upload_and_apply(ending, ""):
                self.look(is_new_pass=False)
                self._require_all()
        self.saved.seconds = round(time.monotonic() - start, 3)
        return self.saved

    def _require_all(self) -> None:
        if self.failures and self._is_whole:
            error = self._agents.error(self.failures)
            is_lost = self.failures.keys() <= self._agents.lost.keys()
            raise NotApplied(str(error), error.hint) if is_lost else error

    def _upload_and_apply(self, ending: Ending, left_out: str) -> bool:
        """False if it must be tried again."""
        self._here("opening DEST", self._open_generation)
        if len(self._agents.nodes) > 1 and paths.NODE not in self._spec.dest:
            self._settle_names()
            self._require_all()
        uploads = self._upload(ending)
        spoilt, unreadable, unwritable = _problems(uploads)
        has_more = any(done.has_more for done in uploads.values())
        if self.failures or unwritable:
            self._here("checking DEST", lambda: self._check_and_make_room(uploads))
        if self._is_whole:
            self.failures |= unwritable
            self._require_all()
        if spoilt or not has_more:  # A round that only ran out of time is not a try.
            self._tries_left -= 1
        is_last_try = ending != "running" and self._tries_left <= 0
        if spoilt and not is_last_try:
            debug.trace(f"trying again: {self._agents.error(spoilt)}")
            return False
        if not uploads:
            raise self._agents.error(self.failures)

        is_partial = bool(spoilt or unreadable or unwritable or has_more)
        outcome = self._here("committing", lambda: self._commit(list(uploads), ending, is_partial, left_out))
        direct = [node for node in uploads if node not in self.indirect]
        self._agents.on(direct).attempt(Saver.accept, outcome.aside, outcome.unsaved)
        self._report(uploads, outcome)
        if has_more and not (spoilt or unwritable):
            return False
        if failed := spoilt | unreadable | unwritable | self.failures:
            raise self._agents.error({node: failed[node] for node in self._agents.nodes if node in failed})
        return self._judge(outcome, is_last_try or ending == "running")

    def _judge(self, outcome: Applied, is_last_try: bool) -> bool:
        if outcome.blocked and outcome.aside and not outcome.unsaved:
            raise SetAside(str(outcome.blocked), f"what could not take its name is in {outcome.aside_in}")
        if outcome.blocked:
            hint = "something of another kind may have that name, or its directory's; move it away"
            raise ScratchError(str(outcome.blocked), hint)
        if outcome.unsaved and is_last_try:
            files = counted(len(outcome.unsaved), "file")
            raise ScratchError(f"{files} changed in {self.saved.dest} during the save")
        return not outcome.unsaved

    def _open_generation(self) -> None:
        attempt = self.attempt
        had_root = os.path.isdir(attempt.root)
        is_gone = attempt.reopen(self._mount)
        if is_gone and (self._expects_directory or not had_root):
            self._is_new_dest = True
            # The rescue of a node that has left the job takes our directory too.
            if not os.path.isdir(f"{attempt.hidden}/ended-{attempt.name}"):
                message = f"{attempt.root} has been moved or emptied, so everything is saved there anew"
                self._say(message, None)
        self._expects_directory = True
        try:
            apply.finish_pending(attempt.directory, self._agents.meter)
            generations = (f"{attempt.directory}/{name}" for name in os.listdir(attempt.directory))
            left = [path for path in generations if os.path.isdir(f"{path}/tree")]
            self._generation = max(left, default=f"{attempt.directory}/{os.urandom(4).hex()}")
            self._is_used = bool(left)
            if not left:
                os.mkdir(self._generation)
                os.mkdir(f"{self._generation}/tree")
        except OSError as error:
            attempt.check()
            raise cannot_write(attempt.root, error) from None

    def _settle_names(self) -> None:
        names = conflicts.Names(self.ask(Saver.names, self._checks))
        verdicts = names.verdicts()
        if any(map(any, verdicts.values())):
            digests = self.ask(Saver.digests, verdicts)
            if digests.keys() == verdicts.keys():
                verdicts = names.verdicts(digests)
        self.ask(Saver.assign, verdicts, names.taken())

    def _upload(self, ending: Ending) -> dict[str, Uploaded]:
        seconds = None if self.attempt.policy.is_run or self.indirect else _ROUND
        direct, uploads = [node for node in self._working if node not in self.indirect], dict[str, Uploaded]()
        for wave in parallel.batched(direct, _WAVE if ending == "running" else len(direct) or 1):
            done, failures = self._agents.on(wave).attempt(
                Saver.upload, self._generation, self._checks, self._is_used, seconds
            )
            uploads |= done
            self.failures |= failures
        if senders := [node for node in self._working if node in self.indirect]:
            from slurm_scratch.staging.stage_out.sgather import gather

            uploads |= gather(self._agents, self._spec, self.attempt, self._generation, senders)
        return uploads

    def _check_and_make_room(self, uploads: dict[str, Uploaded]) -> None:
        self.attempt.check()  # If we were shut out, that is the cause.
        # What cannot be committed would only keep DEST full.
        if self._is_whole and any(done.is_dest_full for done in uploads.values()):
            with contextlib.suppress(OSError):
                apply.remove_generation(self._generation)

    def _commit(self, nodes: list[str], ending: Ending, is_partial: bool, left_out: str) -> Applied:
        attempt, generation, meter = self.attempt, self._generation, self._agents.meter
        parts = {attempt.nodes.index(node): rows.read(f"{generation}/part-{node}") for node in nodes}
        try:
            has_steps = Commit(attempt, generation, parts, meter).write(
                ending, is_tree_exact=not self._is_used, is_partial=is_partial, left_out=left_out
            )
            attempt.check()
            outcome = apply.apply(generation, meter) if has_steps else Applied()
        except (OSError, ScratchError) as error:
            attempt.check()
            raise cannot_write(attempt.root, error) if isinstance(error, OSError) else error from None
        self._is_new_dest = self._is_unchecked = False
        with contextlib.suppress(OSError):
            for node in self.holders if paths.NODE in attempt.dest else ():
                os.makedirs(paths.on_node(attempt.dest, node), exist_ok=True)
            apply.remove_generation(generation)
        return outcome

    def _report(self, uploads: dict[str, Uploaded], outcome: Applied) -> None:
        saved = self.saved
        self.has_kept_copies |= outcome.has_kept
        saved.copied_files += sum(done.files for done in uploads.values())
        saved.copied_bytes += sum(done.bytes for done in uploads.values())
        saved.renamed = sum(done.renamed[0] for done in uploads.values())
        if saved.renamed:
            example = next(filter(None, (done.renamed[1] for done in uploads.values())))
            why, hint = "nodes hold", "put %N in DEST to give each node a directory of its own"
            if self.attempt.traits.folds_case:
                why = f"{saved.dest} ignores case, and there are"
                hint = "give the files names that differ in more"
            message = f"{why} different files of one name; kept {saved.renamed:,} under names like {example}"
            self._say_once("renamed", message, hint)
        if outcome.conflicts:
            message = f"someone else has changed {outcome.conflicts}, so that stays as it is"
            self._say_once(outcome.conflicts.first, message, f"this job's version is in {outcome.aside_in}")
