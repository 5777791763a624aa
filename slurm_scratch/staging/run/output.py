"""One --out, as the caller of `run` sees it. Each has a channel of its own, so none waits for another."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Mapping

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import as_failure
from slurm_scratch.staging.run import ending, events, resume
from slurm_scratch.staging.run.node import OutputWorker, Registration
from slurm_scratch.staging.run.orphans import Standby
from slurm_scratch.staging.stage_out import claim, closing, record
from slurm_scratch.staging.stage_out.attempt import Attempt, Ending, Policy, mount_point
from slurm_scratch.staging.stage_out.caller import not_shared
from slurm_scratch.staging.stage_out.dest import symlinked_directory
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.save import NoSuchPath, Save
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_size

_messages = functools.cache(progress.Messages)


class Output:
    def __init__(self, agents: Agents, spec: OutputSpec, policy: Policy, typed_dest: str = "") -> None:
        self._agents, self.spec, self._policy, self._typed = agents.channel(), spec, policy, typed_dest
        self.save = Save(self._agents, spec, _messages().say)
        self.attempt: Attempt | None = None
        # The filesystem that DEST is on.
        self.mount = ""
        self._skipped: list[str] = []

    def claim(self, env: Mapping[str, str]) -> None:
        """Before the inputs are staged, as one of them may be DEST."""
        agents = self._agents
        attempt = agents.here("claiming DEST", lambda: self._claim(env))
        sights = agents.call(Saver.attach, attempt, not agents.is_in_process)
        if blind := [node for node, sees in sights.items() if not sees]:
            raise not_shared(attempt, blind)
        # With no job there is no other attempt, and nothing need be in DEST meanwhile.
        is_needed = bool(attempt.job or self._policy.keeps_record)
        if not is_needed:
            self.release(has_succeeded=False)
        self.save.attach(attempt, self.mount, expects_directory=is_needed)
        if self._policy.resumes:
            writers = agents.nodes if paths.NODE in attempt.dest else agents.nodes[:1]
            if failures := agents.on(writers).attempt(OutputWorker.promote, self.spec, self._skipped)[1]:
                say(f"some results stay in their rescued-* directory: {agents.error(failures)}")

    def _claim(self, env: Mapping[str, str]) -> Attempt:
        made = claim.DestClaim(self.spec.dest, self._agents.nodes, self._policy, self._agents.meter, env)
        self.attempt, self._notices = made.attempt, made.notices
        self.mount = mount_point(made.attempt.root)
        if self._policy.resumes:
            self._skipped = [*made.accounted, *record.summary(made.attempt.record).overtaken]
            tags = {tag for node in self._agents.nodes for tag in resume.rescues_in(self.spec, node)}
            self.attempt = dataclasses.replace(
                made.attempt, supersedes=sorted({*made.attempt.supersedes, *tags})
            )
        # A link that is brought to PATH is a link there too.
        if not (self._policy.is_here or self._policy.resumes) and (
            link := symlinked_directory(made.attempt.root)
        ):
            say(
                f"{link} is a symlink to a directory, and a save writes through none",
                "results below that name will go to rescued-*; to save there, give it an --out of its own",
            )
        return self.attempt

    def prepare(self) -> None:
        found = self._agents.call(OutputWorker.prepare, self.spec, self._skipped)
        if self._policy.resumes:
            self._agents.here("reading the record", lambda: self._tell_of_resume(max(found.values())))

    def _tell_of_resume(self, resumed: resume.Resumed) -> None:
        assert self.attempt
        facts, dest = record.summary(self.attempt.record), self.spec.shown_dest
        if resumed.files:
            amount = f"{counted(resumed.files, 'file')} ({format_size(resumed.bytes)})"
            removed = f", leaving out {resumed.left_out:,} that COMMAND had removed" * bool(resumed.left_out)
            say(f"resumed with {amount} from {dest}{removed}")
            if not facts.has_commit:
                record.amend(self.attempt.record, facts._replace(has_commit=True))
        else:
            why = "COMMAND had removed all that is in" if resumed.left_out else "nothing has been saved in"
            say(f"nothing to resume, as {why} {dest}: COMMAND starts from the beginning", self._resume_hint())
        if facts.left_out:
            say(
                f"the last save left out {facts.left_out}, which kept changing; it may be older than the rest"
            )
        for notice in self._notices:
            say(notice)

    def _resume_hint(self) -> str | None:
        if paths.has_job_id(self._typed):
            return "only a requeued job keeps its id; to carry on in a new job, give a DEST without %j or %A"
        if paths.NODE in self.spec.dest:
            return "with %N, a node resumes only what a node of its name saved"
        return None

    def register(self, registration: Registration, stall_timeout: float) -> list[str]:
        """Returns the nodes that cannot be rescued."""
        if not self._agents.is_in_process:
            self._agents.call(Standby.arm, stall_timeout)
        has_notes = self._agents.call(OutputWorker.register, registration)
        return [node for node, has_note in has_notes.items() if not has_note]

    def keep_saving(self, every: float, stop: threading.Event, turn: threading.Semaphore) -> None:
        while not stop.wait(every):
            try:
                with turn:
                    if self.save.interim(every, stop):
                        events.saved_meanwhile(self.save)
            except NoSuchPath:
                pass
            except Exception as error:  # Whatever it was, COMMAND goes on.
                failure = as_failure(error)
                events.failed_meanwhile(self.save, failure)
                if self._agents.has_lost_for_good:
                    hint = "a save needs every node; DEST keeps the last one until COMMAND ends"
                    _messages().say(f"--every makes no more saves: {failure}", hint)
                    return
                _messages().say(f"will try again to save: {failure}", failure.hint)

    def finish(self, how: Ending, keeps_notes: bool, can_rescue: bool) -> ending.FinalSave:
        if self._policy.is_here:
            self._gather_strays()
        result = ending.save_finally(
            self._agents, self.save, how, _messages().say, self._empty_hint(), keeps_notes
        )
        if not result.failure or not result.has_unsaved or not can_rescue:
            self.release(has_succeeded=how == "succeeded" and not result.failure)
        return result

    def _gather_strays(self) -> None:
        hint = "give an absolute path for what belongs outside the directory"
        strays, failures = self._agents.on().attempt(OutputWorker.gather_strays)
        if failures := {node: error for node, error in failures.items() if node not in self._agents.lost}:
            _messages().say(f"what COMMAND wrote in .. is not saved: {self._agents.error(failures)}", hint)
        if stray := next(filter(None, strays.values()), ""):
            is_filtered = bool(self.spec.include or self.spec.exclude)
            fate = "that is saved" + ", unless --include or --exclude leaves it out," * is_filtered
            _messages().say(f"COMMAND wrote in .., which is not the real one; {fate} as {stray}", hint)

    def _empty_hint(self) -> str | None:
        if self.spec.include or self.spec.exclude:
            return f"--include and --exclude leave nothing of {self.spec.full_path}"
        if self._policy.is_here:
            return None
        place = os.path.join("$LOCAL_SCRATCH", self.spec.path)
        return f'COMMAND must write its results in the directory "{place}"; or use --here'

    def release(self, has_succeeded: bool) -> None:
        attempt = self.attempt
        if attempt and not self._agents.is_stuck_here:
            with contextlib.suppress(ScratchError):
                self._agents.here("leaving DEST", lambda: closing.release(attempt, has_succeeded))
