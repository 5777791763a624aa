"""The one routine that saves an output: review, upload, plan, commit, apply. It leads the nodes."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.save import commit, copies, names, spool, state
from slurm_scratch.staging.save.age import Ages, note_nothing
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.archives import ours
from slurm_scratch.staging.save.archives.joining import Joining
from slurm_scratch.staging.save.attempt import Attempt, cannot_write, entries_of, is_shut_out, make_root
from slurm_scratch.staging.save.cut import Look
from slurm_scratch.staging.save.dest import Dest
from slurm_scratch.staging.save.formats import Change, CommitHeader, Ending, PartHeader
from slurm_scratch.staging.save.index import Outcome
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.plan import Part, Plan
from slurm_scratch.staging.save.report import NoSuchPath, NotWhole, Report, Saved, Say, Spoilt
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.upload import Uploaded

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W", bound=Worker)

# While COMMAND runs, so many nodes upload at a time.
_WAVE = 64
_FINAL_TRIES = 3
# A stage-out has no rescue behind it, so it publishes what it has after so many seconds, and goes on.
_ROUND = 30.0


class Save:
    """Makes all the saves of one output. `agents` is a channel on which `Saver.open` has been called."""

    attempt: Attempt

    def __init__(self, agents: Agents, spec: OutputSpec, say: Say) -> None:
        self.agents, self._spec, self._say = agents, spec, say
        self.saved = Saved(spec.full_path, spec.shown_dest)
        self.failures: dict[str, ScratchError] = {}
        # The nodes that have PATH, and those whose files go through sgather.
        self.holders: list[str] = []
        self.indirect: Sequence[str] = ()
        self.is_empty, self.has_saved = True, False
        # Whether the final save has been committed, if only in part.
        self.is_committed = False
        # Whether the last archive went to rescued-*.
        self._is_aside = False
        self.kept_in: set[str] = set()
        self._report = Report(self.saved, say)
        self._generation, self._is_new_dest, self._may_append = "", False, True
        self._ages: Ages | None = None
        # Files and bytes that more than one node has counted.
        self._repeated: list[tuple[int, int]] = []
        # Work at DEST that was given up as stalled may yet go on.
        self._dest_lock = threading.Lock()

    def attach(self, attempt: Attempt, mount: str) -> None:
        self.attempt, self._mount = attempt, mount

    @property
    def _working(self) -> list[str]:
        return [node for node in self.agents.nodes if node not in self.failures]

    @property
    def _working_directly(self) -> list[str]:
        return [node for node in self._working if node not in self.indirect]

    def ask(
        self, method: Callable[Concatenate[Saver, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, R]:
        """Calls a method on each node that has not failed, and takes note of those that now do."""
        return self._ask_on(self._working, method, *args, **kwargs)

    def _ask_on(
        self, nodes: Sequence[str], method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, R]:
        answers, failures = self.agents.on(nodes).try_call(method, *args, **kwargs)
        self.failures |= failures
        return answers

    def require_all(self) -> None:
        """A run goes on only without a node that it has lost, and only if it need not be whole."""
        if not self.failures or not (self.attempt.is_run or self.attempt.is_whole):
            return
        error, is_lost = self.agents.error(self.failures), self.failures.keys() <= self.agents.lost.keys()
        if not is_lost:
            raise error
        if self.attempt.is_whole:
            raise NotWhole(str(error), error.hint)

    def _at_dest(self, step: str, work: Callable[[], R]) -> R:
        """Does the caller's own work at DEST, one piece at a time."""

        def alone() -> R:
            with self._dest_lock:
                try:
                    return work()
                except (OSError, ScratchError) as error:
                    self.attempt.check_not_taken_over(entries_of(self.attempt.hidden))
                    if isinstance(error, OSError):
                        raise cannot_write(self.attempt.root, error) from None
                    raise

        self.agents.meter.file = self.attempt.root
        return self.agents.here(step, alone)

    def is_idle(self) -> bool:
        """Whether no node has changed anything since a look that found nothing to save."""
        answers, failures = self.agents.on().try_call(Saver.is_idle)
        return not failures and all(answers.values())

    def look(self, is_final: bool = True, is_new_pass: bool = True) -> dict[str, Look]:
        looks, self.failures = self.agents.on().try_call(Saver.look, is_final, is_new_pass)
        if not looks:
            raise self.agents.error(self.failures)
        self.holders = [node for node, look in looks.items() if look.exists]
        self.is_empty = all(look.is_empty for look in looks.values())
        self.saved.nodes = len(self.holders)
        self.saved.files = sum(look.files for look in looks.values())
        self.saved.bytes = sum(look.bytes for look in looks.values())
        # Every node has what came from DEST, so the one that has changed most of it says what is left.
        inherited = sorted(look.inherited for look in looks.values() if look.exists)
        self._repeated = inherited[1:]
        if is_final:
            self._report.of_looks(looks)
        return looks

    def require_path(self) -> None:
        if not self.holders and self.failures:
            raise self.agents.error(self.failures)
        if not self.holders:
            where = " on any node" if len(self.agents.nodes) > 1 else ""
            raise NoSuchPath(f"{self.saved.path} does not exist{where}")

    def final(self, ending: Ending, is_looked_at: bool = False) -> Saved:
        """Raises unless every result of every node is under its name at DEST."""
        start, tries_left, verifies = time.monotonic(), _FINAL_TRIES, True
        self.saved.copied_files = self.saved.copied_bytes = 0
        if not is_looked_at:
            self.look()
        files = progress.Files(self.saved.files, self.agents.files_done)
        with progress.shown(
            os.path.basename(self.saved.path), self.saved.bytes, self.agents.bytes_done, files
        ):
            while True:
                try:
                    self.review(verifies)
                    self.prepare(ending, state.FINAL, tolerates_spoilt=tries_left == 1)
                    if self.commit():
                        break
                    verifies = False
                except Spoilt as error:
                    debug.trace(f"trying again: {error}")
                    if not (tries_left := tries_left - 1):
                        raise
                self.look(is_new_pass=False)
        if self.attempt.is_run:
            self.saved.files -= sum(files for files, _ in self._repeated)
            self.saved.bytes -= sum(size for _, size in self._repeated)
        self.saved.seconds = round(time.monotonic() - start, 3)
        return self.saved

    def review(self, verifies: bool = False) -> bool:
        """Compares the cut with DEST. True if any node has something to commit."""
        self.require_all()
        self._at_dest("opening DEST", self._reopen)
        found = self._ask_on(self._working_directly, Saver.review, verifies, self._is_new_dest)
        if self.indirect:
            from slurm_scratch.staging.save.sgather import Packer

            self._ask_on(self.indirect, Packer.review)
        self.require_all()
        self._has_changes = any(found.values()) or self._is_aside
        return self._has_changes

    def _reopen(self) -> None:
        attempt = self.attempt
        if os.path.basename(attempt.directory) not in (entries := entries_of(attempt.hidden)):
            if is_shut_out(attempt.name, entries):
                attempt.check()
            make_root(attempt.root, self._mount)
            attempt.make_directory()
            self._is_new_dest = True
            # The rescue of a node that has left the job takes our directory too.
            if f"ended-{attempt.name}" not in entries:
                self._say(
                    f"{attempt.root} has been moved or emptied, so everything is saved there anew", None
                )
                note_nothing(attempt)
                self._ages = None
        attempt.check()
        commit.finish_pending(attempt.directory, self.agents.meter)
        for generation in commit.generations(attempt.directory):
            commit.remove_generation(generation)

    def prepare(self, ending: Ending, cut: int, tolerates_spoilt: bool = False) -> None:
        """Uploads and plans a save. If that fails, nothing of the save is left at DEST."""
        try:
            self._settle_names()
            self._uploads = self._upload(ending)
            is_dest_full = any(done.is_dest_full for done in self._uploads.values())
            if is_dest_full and self._at_dest("making room", lambda: self._make_room(ending)):
                self._uploads = self._upload(ending)
            self._judge_uploads(tolerates_spoilt)
            self._ending = ending
            self._plan = self._at_dest("planning", lambda: self._make_plan(cut))
            self._announce_commit()
        except ScratchError:
            self.abandon()
            raise

    def _announce_commit(self) -> None:
        """A node with no note of a commit would, in its rescue, take those files for someone else's.

        What COMMAND had changed since would then stay in rescued-*, and DEST would hold two moments."""
        _, failures = self.agents.on(self._uploaders()).try_call(Saver.expect_commit)
        if failures and self.attempt.is_whole and self._ending is Ending.RUNNING:
            raise self.agents.error(failures)

    def abandon(self) -> None:
        generation, self._generation = self._generation, ""
        if generation and not (self.agents.is_stuck_here or self.agents.is_stalled):
            with contextlib.suppress(ScratchError):
                self._at_dest("clearing up", lambda: commit.remove_generation(generation))

    def _make_room(self, ending: Ending) -> bool:
        has_gone_on = self.attempt.terms.resumes and ending is not Ending.FAILED and not self.has_saved
        if has_made_room := copies.make_room(Dest(self.attempt), has_gone_on):
            commit.remove_generation(self._generation)
        return has_made_room

    def _settle_names(self) -> None:
        terms = self.attempt.terms
        if not terms.folds_case and (len(terms.nodes) == 1 or self.attempt.is_per_node):
            return

        def gathered(undigested: list[bytes]) -> names.Names:
            bids = self.ask(Saver.bids, undigested).items()
            offers = {
                terms.nodes.index(node): functools.partial(spool.unpack, names.Bid, own) for node, own in bids
            }
            return names.Names(offers, self._at_dest("opening DEST", lambda: Dest(self.attempt)))

        found = gathered([])
        if undigested := found.undigested():
            found = gathered(list(undigested.packed()))
        rulings = self._at_dest("settling names", found.rulings)
        self._repeated.append(found.twins())
        self.ask(
            Saver.obey, {terms.nodes[place]: list(own.packed()) for place, own in rulings.items() if own}
        )
        self.require_all()

    def _upload(self, ending: Ending) -> dict[str, Uploaded]:
        def open_generation() -> None:
            self._generation = commit.new_generation(self.attempt.directory)
            if not self.attempt.terms.is_archive:
                os.mkdir(f"{self._generation}/tree")

        self._at_dest("opening DEST", open_generation)
        is_archive = self.attempt.terms.is_archive
        if is_archive and self._at_dest("looking for the archive", self._is_archive_current):
            return dict.fromkeys(self._working, Uploaded(is_packed=False))
        seconds = None if self.attempt.is_run or self.indirect else _ROUND
        may_append = self._may_append and not (self.attempt.terms.needs_success and ending is Ending.FAILED)
        direct, uploads = self._working_directly, dict[str, Uploaded]()
        for wave in parallel.batched(direct, _WAVE if ending is Ending.RUNNING else len(direct) or 1):
            uploads |= self._ask_on(wave, Saver.upload, self._generation, may_append, seconds)
        if senders := [node for node in self._working if node in self.indirect]:
            from slurm_scratch.staging.save.sgather import gather

            uploads |= gather(self.agents, self._spec, self.attempt, self._generation, senders)
        if is_archive:
            idle = self._at_dest("looking for the archive", lambda: self._with_nothing_to_pack(uploads))
            uploads |= dict.fromkeys(idle, Uploaded(is_packed=False))
        return uploads

    def _with_nothing_to_pack(self, uploads: dict[str, Uploaded]) -> list[str]:
        """An archive that is there is not replaced by an empty one."""
        void = [node for node, done in uploads.items() if done.is_void and done.has_part]
        if self.attempt.joins_packs and len(void) < len(self.attempt.terms.nodes):
            return []
        return [node for node in void if os.path.isfile(self.attempt.dest_of(node))]

    def _is_archive_current(self) -> bool:
        attempt, dest = self.attempt, Dest(self.attempt)
        if not self.holders:
            return True
        places = range(len(attempt.terms.nodes) if attempt.is_per_node else 1)
        is_unchanged = (attempt.terms.resumes or self.has_saved) and not self._has_changes
        return is_unchanged and all(ours.is_as_left(dest, attempt.directory, place) for place in places)

    def _judge_uploads(self, tolerates_spoilt: bool) -> None:
        """A run commits all of a cut or nothing. A stage-out publishes what it can, and then fails."""
        uploads, self._faults = self._uploads, dict[str, ScratchError]()
        if self.failures or any(done.unwritable for done in uploads.values()):
            self._at_dest("checking DEST", self.attempt.check)  # If we were shut out, that is the cause.
        self.require_all()
        for node, done in uploads.items():
            if done.unwritable:
                self._faults[node] = ScratchError(done.unwritable)
            elif done.unreadable:
                self._faults[node] = NotWhole(done.unreadable)
            elif done.spoilt:
                self._faults[node] = Spoilt(done.spoilt, "copy it when nothing is writing to it")
        self._uploads = {node: done for node, done in uploads.items() if done.has_part}
        is_spoilt = bool(self._faults) and all(isinstance(fault, Spoilt) for fault in self._faults.values())
        needs_all = self.attempt.is_run or self.attempt.is_whole or (is_spoilt and not tolerates_spoilt)
        if not self._uploads or (self._faults and needs_all):
            raise self.agents.error(self._faults or self.failures)

    def _uploaders(self) -> list[str]:
        """The nodes that have written a part of this save themselves, and so update their indexes."""
        return [node for node, done in self._uploads.items() if done.is_packed and node not in self.indirect]

    def _make_plan(self, cut: int) -> Plan:
        attempt, generation, uploads = self.attempt, self._generation, self._uploads.values()
        dest, meter, is_final = Dest(attempt), self.agents.meter, self._ending is not Ending.RUNNING
        self._ages = self._ages or Ages(attempt.directory)
        is_complete = len(uploads) == len(attempt.terms.nodes)
        is_partial = not is_complete or bool(self._faults) or any(done.has_more for done in uploads)
        is_partial |= is_final and any(done.aside for done in uploads)
        plan = Plan(dest, self._ages, self._ending, meter, is_partial=is_partial)
        entries_of(generation)  # An NFS client then knows of what the nodes have written there.
        parts = [self._part(node) for node, done in self._uploads.items() if done.is_packed]
        if attempt.terms.is_archive:
            joining = Joining(dest, attempt.directory, self._keeps_older(), meter)
            parts = joining.of_uploads(generation, parts)
            plan.listed = joining.aliases
            ours.note(dest, parts, is_final)
        plan.make(parts, moves_trees=is_complete)
        if plan.steps or state.is_kept(attempt):
            commit.prepare(generation, attempt, plan, CommitHeader(attempt.terms, self._ending), cut)
        return plan

    def _part(self, node: str) -> Part:
        place, path = self.attempt.terms.nodes.index(node), f"{self._generation}/part-{node}"
        if self.attempt.terms.is_archive and not self.attempt.joins_packs:
            return Part(place, ())
        header = spool.read_header(path, PartHeader)
        return Part(place, spool.read_rows(path, Change), header.mode, header.mode_before)

    def _keeps_older(self) -> bool:
        return any(done.keeps_older for done in self._uploads.values())

    def commit(self) -> bool:
        """Commits and applies what `prepare` has planned. False if a stage-out has more to do."""
        outcome, uploads = self._at_dest("committing", self._seal_and_apply), self._uploads.values()
        outcome.add_findings_of(self._plan)
        self.is_committed = self._ending is not Ending.RUNNING
        self.kept_in |= outcome.kept_in
        if not self._plan.is_diverted:
            aside, unsaved = frozenset(outcome.aside), frozenset(outcome.unsaved)
            settled = Outcome(outcome.since, aside, unsaved, outcome.is_partial)
            self.agents.on(self._uploaders()).try_call(Saver.accept, settled)
        failure = self._report.of_commit(self.attempt, self._uploads, outcome, is_final=self.is_committed)
        has_more = any(done.has_more for done in uploads)
        if has_more and not any(done.unwritable or done.spoilt for done in uploads):
            return False
        if failed := self._faults | self.failures:
            raise self.agents.error({node: failed[node] for node in self.agents.nodes if node in failed})
        self._is_aside = self.attempt.terms.is_archive and bool(outcome.aside)
        # What someone has changed cannot be extended, so it is uploaded whole next time.
        self._may_append = not outcome.unsaved
        if failure:
            raise failure
        return True

    def _seal_and_apply(self) -> Applied:
        attempt, generation, plan, outcome = self.attempt, self._generation, self._plan, Applied()
        if plan.steps or self._ending is Ending.SUCCEEDED:
            commit.overtake(attempt)
        if plan.steps or state.is_kept(attempt):
            commit.seal(generation)
            attempt.check()
            outcome = commit.apply(generation, self.agents.meter)
        self._generation, self._is_new_dest = "", False
        with contextlib.suppress(OSError):
            self._tidy(generation, outcome)
        self.has_saved |= bool(plan.steps) and not plan.is_diverted
        return outcome

    def _tidy(self, generation: str, outcome: Applied) -> None:
        attempt, is_sound = self.attempt, self._ending is not Ending.FAILED
        is_first = bool(self._plan.steps) and not self.has_saved
        if is_first and attempt.terms.resumes and is_sound:
            copies.move_on(Dest(attempt))
        if is_first and attempt.is_run and not self._plan.is_diverted:
            state.supersede(attempt)
            commit.drop_uploads(attempt)
        if attempt.is_per_node and not attempt.terms.is_archive:
            for node in self.holders:
                os.makedirs(attempt.dest_of(node), exist_ok=True)
        commit.remove_generation(generation)
        if attempt.terms.is_archive and outcome.aside and is_sound and not self._keeps_older():
            ours.drop_superseded(Dest(attempt))
