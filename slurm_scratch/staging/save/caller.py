"""The one routine that saves an output: review, upload, plan, commit, apply. It leads the nodes."""

import contextlib
import functools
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
from slurm_scratch.staging.save import commit, copies, names, spool, state
from slurm_scratch.staging.save.age import Ages, note_nothing
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.attempt import Attempt, cannot_write, entries_of, is_shut_out, make_root
from slurm_scratch.staging.save.cut import Look
from slurm_scratch.staging.save.dest import Dest
from slurm_scratch.staging.save.formats import Change, CommitHeader, Ending, Listed, PartHeader
from slurm_scratch.staging.save.index import Outcome
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.plan import HINT_FOR_BLOCKED, Part, Plan
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.upload import Uploaded
from slurm_scratch.text import counted

P = ParamSpec("P")
R = TypeVar("R")
Say = Callable[[str, str | None], None]

# While COMMAND runs, so many nodes upload at a time.
_WAVE = 64
_FINAL_TRIES = 3
# A stage-out has no rescue behind it, so it publishes what it has after so many seconds, and goes on.
_ROUND = 30.0


class NoSuchPath(ScratchError):
    """No node has the PATH."""


class NotWhole(ScratchError):
    """DEST can be written, but this save is not all of a cut, and so may not be committed."""


class Spoilt(ScratchError):
    """A file changed between the cut and its upload."""


class SetAside(ScratchError):
    """All results are safe, but some are not under their names."""

    exit_status = os.EX_IOERR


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


class Save:
    """One for all the passes over an output. `agents` is its channel, with `Saver.open` called."""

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
        self._said: set[str] = set()
        self._generation, self._is_new_dest, self._may_append = "", False, True
        self._ages: Ages | None = None
        # Files and bytes that more than one node has counted.
        self._repeated: list[tuple[int, int]] = []
        # Work at DEST that was given up as stalled may yet go on.
        self._at_dest = threading.Lock()

    def attach(self, attempt: Attempt, mount: str) -> None:
        self.attempt, self._mount = attempt, mount

    @property
    def _working(self) -> list[str]:
        return [node for node in self.agents.nodes if node not in self.failures]

    def ask(
        self, method: Callable[Concatenate[Saver, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, R]:
        """Calls it on each node that has not failed, and takes note of those that now do."""
        answers, failures = self.agents.on(self._working).attempt(method, *args, **kwargs)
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

    def _say_once(self, subject: str, message: str, hint: str | None = None) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._say(message, hint)

    def _here(self, step: str, work: Callable[[], R]) -> R:
        def alone() -> R:
            with self._at_dest:
                try:
                    return work()
                except (OSError, ScratchError) as error:
                    if is_shut_out(self.attempt.name, entries_of(self.attempt.hidden)):
                        self.attempt.check()
                    raise (
                        cannot_write(self.attempt.root, error) if isinstance(error, OSError) else error
                    ) from None

        self.agents.meter.file = self.attempt.root
        return self.agents.here(step, alone)

    def look(self, is_final: bool = True, is_new_pass: bool = True) -> dict[str, Look]:
        looks, self.failures = self.agents.on().attempt(Saver.look, is_final, is_new_pass)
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
            self._tell_of_oddities(looks)
        return looks

    def require_path(self) -> None:
        if not self.holders and self.failures:
            raise self.agents.error(self.failures)
        if not self.holders:
            where = " on any node" if len(self.agents.nodes) > 1 else ""
            raise NoSuchPath(f"{self.saved.path} does not exist{where}")

    def _tell_of_oddities(self, looks: dict[str, Look]) -> None:
        if special := {node: look.special for node, look in looks.items() if look.special}:
            listed = hostlist.fold_messages(special)
            self._say_once("special", f"left out, as it is a FIFO, socket or device: {listed}")
        if dangling := {node: look.dangling for node, look in looks.items() if look.dangling}:
            listed = hostlist.fold_messages(dangling)
            hint = "its target is missing, or is a directory that holds the link"
            self._say_once(
                "dangling", f"saved as a link that leads nowhere once the job ends: {listed}", hint
            )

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
        """After the cut. Whether any node has something to commit."""
        self.require_all()
        self._here("opening DEST", self._reopen)
        direct = [node for node in self._working if node not in self.indirect]
        found, failures = self.agents.on(direct).attempt(Saver.review, verifies, self._is_new_dest)
        self.failures |= failures
        if self.indirect:
            from slurm_scratch.staging.save.sgather import Packer

            self.failures |= self.agents.on(self.indirect).attempt(Packer.review)[1]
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
        """Uploads and plans. If that fails, nothing of it is left at DEST."""
        try:
            self._settle_names()
            self._uploads = self._upload(ending)
            if any(done.is_dest_full for done in self._uploads.values()) and self._here(
                "making room", lambda: self._make_room(ending)
            ):
                self._uploads = self._upload(ending)
            self._judge_uploads(tolerates_spoilt)
            self._header = CommitHeader(self.attempt.terms, ending)
            self._plan = self._here("planning", lambda: self._make_plan(cut))
            self.agents.on(self._direct()).attempt(Saver.expect_commit)
        except ScratchError:
            self.abandon()
            raise

    def abandon(self) -> None:
        generation, self._generation = self._generation, ""
        if generation and not (self.agents.is_stuck_here or self.agents.is_stalled):
            with contextlib.suppress(ScratchError):
                self._here("clearing up", lambda: commit.remove_generation(generation))

    def _make_room(self, ending: Ending) -> bool:
        has_gone_on = self.attempt.terms.resumes and ending is not Ending.FAILED and not self.has_saved
        if has_made_room := copies.make_room(Dest(self.attempt), has_gone_on):
            commit.remove_generation(self._generation)
        return has_made_room

    def _settle_names(self) -> None:
        terms = self.attempt.terms
        if not terms.folds_case and (len(terms.nodes) == 1 or paths.NODE in terms.dest):
            return

        def gathered(undigested: list[bytes]) -> names.Names:
            bids = self.ask(Saver.bids, undigested).items()
            offers = {
                terms.nodes.index(node): functools.partial(spool.unpack, names.Bid, own) for node, own in bids
            }
            return names.Names(offers, self._here("opening DEST", lambda: Dest(self.attempt)))

        found = gathered([])
        if undigested := found.undigested():
            found = gathered(list(undigested.packed()))
        rulings = self._here("settling names", found.rulings)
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

        self._here("opening DEST", open_generation)
        if self.attempt.terms.is_archive and self._here("looking for the archive", self._is_archive_current):
            return dict.fromkeys(self._working, Uploaded(is_packed=False))
        seconds = None if self.attempt.is_run or self.indirect else _ROUND
        may_append = self._may_append and not (self.attempt.terms.needs_success and ending is Ending.FAILED)
        direct, uploads = [node for node in self._working if node not in self.indirect], dict[str, Uploaded]()
        for wave in parallel.batched(direct, _WAVE if ending is Ending.RUNNING else len(direct) or 1):
            done, failures = self.agents.on(wave).attempt(Saver.upload, self._generation, may_append, seconds)
            uploads |= done
            self.failures |= failures
        if senders := [node for node in self._working if node in self.indirect]:
            from slurm_scratch.staging.save.sgather import gather

            uploads |= gather(self.agents, self._spec, self.attempt, self._generation, senders)
        if self.attempt.terms.is_archive:
            idle = self._here("looking for the archive", lambda: self._with_nothing_to_pack(uploads))
            uploads |= dict.fromkeys(idle, Uploaded(is_packed=False))
        return uploads

    def _with_nothing_to_pack(self, uploads: dict[str, Uploaded]) -> list[str]:
        """An archive that is there is not replaced by an empty one."""
        void = [node for node, done in uploads.items() if done.is_void and done.has_part]
        if paths.NODE not in self.attempt.terms.dest and len(void) < len(self.attempt.terms.nodes):
            return []
        return [node for node in void if os.path.isfile(self.attempt.dest_of(node))]

    def _is_archive_current(self) -> bool:
        from slurm_scratch.staging.save import archive

        attempt, dest = self.attempt, Dest(self.attempt)
        nodes = attempt.terms.nodes[:1] if archive.is_one_for_all(attempt) else attempt.terms.nodes
        is_unchanged = (attempt.terms.resumes or self.has_saved) and not self._has_changes
        is_current = is_unchanged and all(archive.is_as_left(dest, attempt.directory, node) for node in nodes)
        return is_current or not self.holders

    def _judge_uploads(self, tolerates_spoilt: bool) -> None:
        """A run commits all of a cut or nothing. A stage-out publishes what it can, and then fails."""
        uploads, self._faults = self._uploads, dict[str, ScratchError]()
        if self.failures or any(done.unwritable for done in uploads.values()):
            self._here("checking DEST", self.attempt.check)  # If we were shut out, that is the cause.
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
        if (
            not self._uploads
            or (self._faults and (self.attempt.is_run or self.attempt.is_whole))
            or (is_spoilt and not tolerates_spoilt)
        ):
            raise self.agents.error(self._faults or self.failures)

    def _direct(self) -> list[str]:
        return [node for node, done in self._uploads.items() if done.is_packed and node not in self.indirect]

    def _make_plan(self, cut: int) -> Plan:
        attempt, generation, uploads = self.attempt, self._generation, self._uploads.values()
        self._ages = self._ages or Ages(attempt.directory)

        def part(node: str) -> Part:
            path = f"{generation}/part-{node}"
            header, place = spool.read_header(path, PartHeader), attempt.terms.nodes.index(node)
            return Part(place, spool.read_rows(path, Change), header.mode, header.mode_before)

        is_complete = len(uploads) == len(attempt.terms.nodes)
        is_partial = not is_complete or bool(self._faults) or any(done.has_more for done in uploads)
        is_partial |= self._header.ending is not Ending.RUNNING and any(done.aside for done in uploads)
        plan = Plan(Dest(attempt), self._ages, self._header.ending, self.agents.meter, is_partial=is_partial)
        entries_of(generation)  # An NFS client then knows of what the nodes have written there.
        parts = self._archives(plan, part) if attempt.terms.is_archive else map(part, self._uploads)
        plan.make(parts, moves_trees=is_complete)
        if plan.steps or state.is_kept(attempt):
            commit.prepare(generation, attempt, plan, self._header, cut)
        return plan

    def _archives(self, plan: Plan, part: Callable[[str], Part]) -> list[Part]:
        from slurm_scratch.staging.save import archive

        attempt, generation, nodes = self.attempt, self._generation, self._direct()
        loses = any(done.keeps_older for done in self._uploads.values())
        if nodes and archive.is_one_for_all(attempt):
            plan.listed = Spool(
                Listed, archive.aliases({each.place: each.changes for each in map(part, nodes)})
            )
            archive.join(generation, attempt, self.agents.meter)
            nodes = nodes[:1]
        dest, meter = Dest(attempt), self.agents.meter
        uploads = {attempt.terms.nodes.index(node): archive.pack_in(generation, node) for node in nodes}
        parts = [
            archive.part_for(dest, attempt.directory, place, *os.path.split(upload), loses, meter)
            for place, upload in uploads.items()
        ]
        if parts:
            archive.note_ours(dest, parts, is_final=self._header.ending is not Ending.RUNNING)
        return parts

    def commit(self) -> bool:
        """After `prepare`. False if a stage-out has more to do."""
        outcome = self._here("committing", self._seal_and_apply)
        plan, uploads = self._plan, self._uploads.values()
        self.is_committed = self._header.ending is not Ending.RUNNING
        is_partial = plan.is_partial or outcome.is_partial
        if not plan.is_diverted:
            settled = Outcome(outcome.since, frozenset(outcome.aside), frozenset(outcome.unsaved), is_partial)
            self.agents.on(self._direct()).attempt(Saver.accept, settled)
        self._report(outcome)
        has_more = any(done.has_more for done in uploads)
        if has_more and not any(done.unwritable or done.spoilt for done in uploads):
            return False
        if failed := self._faults | self.failures:
            raise self.agents.error({node: failed[node] for node in self.agents.nodes if node in failed})
        self._is_aside = self.attempt.terms.is_archive and bool(outcome.aside)
        self._judge(outcome)
        return True

    def _seal_and_apply(self) -> Applied:
        attempt, generation, plan, outcome = self.attempt, self._generation, self._plan, Applied()
        is_sound = self._header.ending is not Ending.FAILED
        if plan.steps or self._header.ending is Ending.SUCCEEDED:
            commit.overtake(attempt)
        if plan.steps or state.is_kept(attempt):
            commit.seal(generation)
            attempt.check()
            outcome = commit.apply(generation, self.agents.meter)
        self._generation, self._is_new_dest = "", False
        with contextlib.suppress(OSError):
            if attempt.terms.resumes and is_sound and plan.steps and not self.has_saved:
                copies.move_on(Dest(attempt))
            if attempt.is_run and plan.steps and not (self.has_saved or plan.is_diverted):
                state.supersede(attempt)
            for node in (
                self.holders if paths.NODE in attempt.terms.dest and not attempt.terms.is_archive else ()
            ):
                os.makedirs(attempt.dest_of(node), exist_ok=True)
            commit.remove_generation(generation)
            loses = any(done.keeps_older for done in self._uploads.values())
            if attempt.terms.is_archive and outcome.aside and is_sound and not loses:
                from slurm_scratch.staging.save import archive

                archive.drop_superseded(Dest(attempt))
        self.has_saved |= bool(plan.steps) and not plan.is_diverted
        return outcome

    def _report(self, outcome: Applied) -> None:
        saved, uploads = self.saved, self._uploads.values()
        self.kept_in |= outcome.kept_in
        saved.copied_files += sum(done.files for done in uploads)
        saved.copied_bytes += sum(done.bytes for done in uploads)
        saved.renamed = sum(done.renamed for done in uploads)
        if saved.renamed:
            example = next(filter(None, (done.first_renamed for done in uploads)))
            why, hint = "nodes hold", "put %N in DEST to give each node a directory of its own"
            if self.attempt.terms.folds_case:
                why, hint = (
                    f"{saved.dest} ignores case, and there are",
                    "give the files names that differ in more",
                )
            elif self.attempt.terms.is_here:
                hint = "put each rank's number in the names of its files"
            self._renamed = (
                f"{why} different files of one name; kept {saved.renamed:,} under names like {example}"
            )
            if not self.attempt.terms.is_here or self._header.ending is Ending.RUNNING:
                self._say_once("renamed", self._renamed, hint)
        if spared := self._plan.spared:
            self._say_once(spared.first, f"someone else has changed {spared}, so that is not removed")

    def _judge(self, outcome: Applied) -> None:
        plan, terms = self._plan, self.attempt.terms
        blocked, conflicts = plan.blocked or outcome.blocked, plan.conflicts or outcome.conflicts
        # What someone has changed cannot be extended, so it is uploaded whole next time.
        self._may_append = not outcome.unsaved
        if blocked and (outcome.unsaved or not outcome.aside):
            raise ScratchError(str(blocked), HINT_FOR_BLOCKED)
        if outcome.unsaved:
            raise Spoilt(
                f"{counted(len(outcome.unsaved), 'file')} changed in {self.saved.dest} during the save"
            )
        if blocked:
            raise SetAside(str(blocked), f"what could not take its name is in {outcome.aside_in}")
        earlier = {node: done.aside for node, done in self._uploads.items() if done.aside}
        if conflicts or (earlier and self._header.ending is not Ending.RUNNING):
            name = conflicts or next(iter(earlier.values()))
            message = f"someone else has changed {name}, so that stays as it is"
            place = outcome.aside_in or self.attempt.rescue_directory(next(iter(earlier)))
            hint = f"this job's version is in {place}"
            if terms.lists_results:
                message = f"COMMAND was not given {name} as it is, so that stays"
                hint += "; to let COMMAND change a file, add it to --in"
            if self._header.ending is not Ending.RUNNING:
                raise SetAside(message, hint)
            self._say_once(conflicts.first, message, hint)
        unseen = next(filter(None, (done.unseen for done in self._uploads.values())), "")
        if unseen and self._header.ending is not Ending.RUNNING:
            raise SetAside(
                f"COMMAND removed or moved {unseen} without having been given its files, so those stay",
                "add it to --in; all that COMMAND wrote has been saved",
            )
        if self.saved.renamed and terms.is_here and self._header.ending is not Ending.RUNNING:
            raise SetAside(self._renamed, "put each rank's number in the names of its files")
