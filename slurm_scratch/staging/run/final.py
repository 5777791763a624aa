"""An output's save once COMMAND has ended, and what becomes of the results that it cannot commit."""

import contextlib
import os
from typing import NamedTuple

from slurm_scratch import usage
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import as_failure
from slurm_scratch.staging.run import events, strays
from slurm_scratch.staging.run.node import OutputWorker
from slurm_scratch.staging.run.output import Output, messages
from slurm_scratch.staging.save import commit, copies, rescue
from slurm_scratch.staging.save.attempt import Overtaken
from slurm_scratch.staging.save.caller import NotWhole, SetAside
from slurm_scratch.staging.save.formats import Ending, PartHeader
from slurm_scratch.staging.save.plan import Blocked


class Outcome(NamedTuple):
    failure: ScratchError | None
    # Whether some results are only on the nodes.
    has_unsaved: bool


class FinalSave:
    def __init__(self, output: Output) -> None:
        self._output, self._agents, self._save = output, output.agents, output.save
        self._attempt, self._spec, self._terms = output.attempt, output.spec, output.terms

    def make(self, ending: Ending, keeps_notes: bool, can_rescue: bool) -> Outcome:
        agents, save, tell = self._agents, self._save, messages().say
        if self._terms.needs_success or keeps_notes:
            agents.on().attempt(OutputWorker.note_ending, ending)
        strays_failure = self._save_strays() if self._terms.is_here else None
        keeps_notes |= bool(strays_failure)
        failure, safe = self._save_finally(ending), agents.nodes
        if isinstance(failure, NotWhole | Blocked | Overtaken):
            safe = self._rescue_now(ending)
        elif failure and save.is_committed and not isinstance(failure, SetAside):
            safe = [node for node in agents.nodes if node not in save.failures] if save.failures else []
        elif failure and not isinstance(failure, SetAside) and save.holders + list(save.failures):
            safe = []
        has_unsaved = safe != agents.nodes or keeps_notes
        if not (has_unsaved and can_rescue):
            self._output.release(has_succeeded=ending is Ending.SUCCEEDED and not (failure or save.is_empty))
        elif save.is_committed and not keeps_notes:
            self._hand_over(safe, ending)
        events.ended(save, failure, [node for node in agents.nodes if keeps_notes or node not in safe])
        agents.on(safe).attempt(OutputWorker.conclude, keeps_notes)
        agents.on([node for node in agents.nodes if node not in safe]).attempt(OutputWorker.conclude, True)
        size = None if failure else save.saved.bytes
        usage.log_save("run", self._attempt.job, [save.saved.dest], str(failure or ""), size)
        for place in sorted(save.kept_in):
            if copies.is_last_good(self._attempt, place) and ending is Ending.FAILED:
                tell(
                    f"COMMAND did not succeed, so the files that its results replaced are kept in {place}",
                    None,
                )
            elif not paths.is_within(place, self._attempt.hidden):
                tell(f"what COMMAND removed is kept in {place}", None)
        return Outcome(failure or strays_failure, has_unsaved)

    def _save_finally(self, ending: Ending) -> ScratchError | None:
        save, tell = self._save, messages().say
        try:
            had_results = save.has_saved or self._output.has_resumed
            saved = save.final(ending)
            if not had_results:  # Otherwise a PATH that has gone was only tidied up.
                save.require_path()
            if self._terms.needs_success and ending is Ending.FAILED and saved.copied_files:
                saved.dest = os.path.join(
                    saved.dest, os.path.basename(os.fsdecode(self._attempt.apart("failed", 0)))
                )
            tell(saved.closing_line(), None if saved.files or had_results else self._empty_hint())
        except Exception as error:  # Whatever it was, the other outputs go on.
            failure = as_failure(error)
            tell(str(failure), failure.hint)
            return failure
        return None

    def _rescue_now(self, ending: Ending) -> list[str]:
        """The nodes that have put all that they hold into rescued-*."""
        with contextlib.suppress(ScratchError):
            self._agents.here(
                "closing the attempt",
                lambda: commit.take_away(self._attempt.hidden, self._attempt.name, self._agents.meter),
            )
            rescues = self._agents.on().attempt(OutputWorker.rescue, ending)[0]
            for line in filter(None, (each.line for each in rescues.values())):
                messages().say(line, None)
            return [node for node, each in rescues.items() if not each.fault]
        return []

    def _hand_over(self, saved: list[str], ending: Ending) -> None:
        """These nodes need no rescue, so the commit of the others' must not wait for theirs."""

        def hand_over() -> None:
            attempt, meter = self._attempt, self._agents.meter
            if directory := commit.take_away(attempt.hidden, attempt.name, meter):
                for node in saved:
                    rescue.write_part(directory, PartHeader(node, None, attempt.terms, ending))
                rescue.finish(directory, meter)

        with contextlib.suppress(ScratchError):
            self._agents.here("closing the attempt", hand_over)

    def _save_strays(self) -> ScratchError | None:
        hint = "give an absolute path for what belongs outside the directory"
        saved, failures = self._agents.on().attempt(OutputWorker.save_strays)
        if stray := next(filter(None, saved.values()), ""):
            messages().say(strays.about(stray), hint)
        if not (failures := {node: why for node, why in failures.items() if node not in self._agents.lost}):
            return None
        messages().say(f"what COMMAND wrote in .. is not saved: {self._agents.error(failures)}", hint)
        return self._agents.error(failures)

    def _empty_hint(self) -> str | None:
        if self._spec.include or self._spec.exclude:
            return f"--include and --exclude leave nothing of {self._spec.full_path}"
        if self._terms.is_here:
            return None
        place = os.path.join("$LOCAL_SCRATCH", self._spec.path)
        return f'COMMAND must write its results in the directory "{place}"; or use --here'
