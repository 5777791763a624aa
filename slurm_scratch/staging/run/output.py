"""One --out, as the caller of `run` sees it. Each has a channel of its own, so none waits for another."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import paths, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.run.node import OutputWorker
from slurm_scratch.staging.save import commit, resume, state, waiting
from slurm_scratch.staging.save.attempt import Attempt, discard, mount_point
from slurm_scratch.staging.save.caller import Save
from slurm_scratch.staging.save.claim import Claim
from slurm_scratch.staging.save.formats import Terms
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.resume import Brought
from slurm_scratch.staging.save.resumer import Resumer
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.stage_out import not_shared
from slurm_scratch.staging.stage_in.caller import StageInOptions
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_size

messages = functools.cache(progress.Messages)


class Output:
    claim: Claim

    def __init__(self, agents: Agents, spec: OutputSpec, terms: Terms, typed_dest: str = "") -> None:
        self.agents, self.spec, self._typed = agents.channel(), spec, typed_dest
        is_filtered = bool(spec.include or spec.exclude)
        self.terms = replace(terms, dest=spec.dest, nodes=tuple(agents.nodes), is_filtered=is_filtered)
        self.save = Save(self.agents, spec, messages().say)
        # The filesystem that DEST is on.
        self.mount = ""
        self.has_resumed = False

    @property
    def attempt(self) -> Attempt:
        return self.claim.attempt

    @property
    def has_stayed_empty(self) -> bool:
        """This is known only after the final save."""
        return not (self.save.saved.files or self.save.has_saved or self.has_resumed or self.terms.is_here)

    def _at_dest(self, step: str, work: Callable[[], None]) -> None:
        self.agents.here(step, lambda: self.claim.guarded(work))

    def begin(self) -> None:
        """Begins to claim DEST. That comes before the inputs are staged, as one of them may be DEST."""
        meter = self.agents.meter
        self.claim = self.agents.here("naming the attempt", lambda: Claim(self.terms, meter, os.environ, say))
        self._at_dest("claiming DEST", self.claim.begin)

    def catch_up(self, outputs: Sequence["Output"]) -> None:
        """Finishes this output's save if it lags behind the others. All of `outputs` must have begun."""
        if self.terms.resumes and len(outputs) > 1:
            claims = [output.claim for output in outputs]
            self._at_dest("comparing the outputs", lambda: self.claim.catch_up(claims))

    def conclude_claim(self) -> None:
        self._at_dest("claiming DEST", self.claim.conclude)
        self.mount = self.agents.here("finding DEST's mount", lambda: mount_point(self.attempt.root))
        self._attach()
        if self.terms.resumes:
            self.agents.call(Resumer.expect_inputs)
        elif self.claim.link:  # A link that is brought to PATH is a link there too.
            say(
                f"{self.claim.link} is a symlink to a directory, and a save writes through none",
                "results below that name will go to rescued-*; to save there, give it an --out of its own",
            )

    def _attach(self) -> None:
        sights = self.agents.call(Saver.attach, self.attempt, not self.agents.is_in_process)
        if blind := [node for node, sees in sights.items() if not sees]:
            raise not_shared(self.attempt, blind)
        self.save.attach(self.attempt, self.mount)

    def open(self) -> bool:
        """Makes PATH. Returns False if another `run` is using PATH, which must then be left as it is."""
        self.agents.on(self.agents.nodes[:1]).call(Resumer.take_turn, self.spec)
        self.agents.call(Saver.open, self.spec, self.attempt)
        return all(self.agents.call(Resumer.enter).values())

    def resume(self, config: Config, via: str) -> None:
        if not self.agents.here("reading DEST", lambda: resume.has_files(self.attempt)):
            self.tell_of_resume(Brought())
            return
        has_commit = self.agents.here("reading DEST", lambda: state.has_commit(self.attempt))
        cleared = self.agents.call(Resumer.clear, has_commit)
        if inputs := {node: each.inputs for node, each in cleared.items() if each.inputs}:
            say(f"what was saved takes the place of an input that differs: {hostlist.fold_messages(inputs)}")
        if others := {node: each.others for node, each in cleared.items() if each.others}:
            hint = f"it has been moved to {cleared[next(iter(others))].directory}"
            say(f"this is not part of what was saved: {hostlist.fold_messages(others)}", hint)
        self.tell_of_resume(self.bring(config, StageInOptions(via=via)))

    def bring(self, config: Config, options: StageInOptions, left_out: Sequence[str] = ()) -> Brought:
        brought = resume.bring(self.agents, config, self.spec, self.attempt, options, left_out)
        self.agents.call(Resumer.adopt)
        return brought

    def tell_of_resume(self, brought: Brought) -> None:
        dest, self.has_resumed = self.spec.shown_dest, bool(brought.files)
        if brought.files:
            amount = f"{counted(brought.files, 'file')} ({format_size(brought.bytes)})"
            removed = (
                f", leaving out {brought.left_out:,} that COMMAND had removed" if brought.left_out else ""
            )
            say(f"resumed with {amount} from {dest}{removed}")
            self._at_dest("noting the resume", lambda: state.note_resume(self.attempt))
        else:
            why = "COMMAND had removed all that is in" if brought.left_out else "nothing has been saved in"
            hint = "only a requeued job keeps its id; to carry on in a new job, give a DEST without %j or %A"
            say(
                f"nothing to resume, as {why} {dest}: COMMAND starts from the beginning",
                hint if paths.has_job_id(self._typed) else None,
            )
        nodes, labels = hostlist.fold(self.attempt.terms.nodes), hostlist.fold(self.attempt.terms.labels)
        if nodes != labels:
            say(f"{nodes} take the places of {labels}, whose names stay in DEST")

    def ready(self) -> None:
        """PATH is now as COMMAND will find it."""
        if any(self.agents.call(Resumer.begin).values()):
            self.claim.attempt = self.attempt.having(is_seeded=True)
            self._attach()
        self.agents.on(self.agents.nodes[:1]).call(Resumer.end_turn)
        for notice in self.claim.notices:
            say(notice)

    def register(self, job_dir: str, log: str, other_names: tuple[str, ...], can_rescue: bool) -> list[str]:
        """Returns the nodes that cannot be rescued."""
        has_notes = self.agents.call(OutputWorker.register, job_dir, log, other_names)
        if can_rescue and (due := [node for node, has_note in has_notes.items() if has_note]):
            self.agents.here("noting the rescue", lambda: waiting.announce(self.attempt, due))
        return [node for node, has_note in has_notes.items() if not has_note]

    def release(self, has_succeeded: bool) -> None:
        def release() -> None:
            commit.release(self.attempt, has_succeeded)
            if self.save.is_committed and not self.save.failures:  # A node that left the job needs no rescue.
                discard(f"{self.attempt.hidden}/ended-{self.attempt.name}")

        self._leave(release)

    def tidy(self, has_succeeded: bool) -> None:
        """This is called once no output of the run has anything left to save."""
        self._leave(lambda: state.tidy(self.attempt, self.save.has_saved, has_succeeded))

    def _leave(self, work: Callable[[], None]) -> None:
        if hasattr(self, "claim") and not self.agents.is_stuck_here:
            with contextlib.suppress(ScratchError):
                self.agents.here("leaving DEST", work)
