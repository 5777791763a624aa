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
from slurm_scratch.staging.save.attempt import Overtaken, tag
from slurm_scratch.staging.save.formats import Ending, PartHeader
from slurm_scratch.staging.save.plan import Blocked
from slurm_scratch.staging.save.report import NotWhole, SetAside


def _tell(message: str, hint: str | None = None) -> None:
    messages().say(message, hint)


class Outcome(NamedTuple):
    failure: ScratchError | None
    # Whether some results are only on the nodes.
    has_unsaved: bool


class FinalSave:
    def __init__(self, output: Output) -> None:
        self._output, self._agents, self._save = output, output.agents, output.save
        self._attempt, self._spec, self._terms = output.attempt, output.spec, output.terms

    def make(self, ending: Ending, keeps_notes: bool, awaits_more: bool, can_rescue: bool) -> Outcome:
        """With `keeps_notes`, all nodes are left to the rescue even if the save succeeds. With only
        `awaits_more`, the rescue takes what is written later, and may change nothing that is saved."""
        agents, save = self._agents, self._save
        if self._terms.needs_success or awaits_more or keeps_notes:
            agents.on().try_call(OutputWorker.note_ending, ending)
        strays_failure = self._save_strays() if self._terms.is_here else None
        failure = self._save_finally(ending)
        unsaved = self._unsaved_nodes(failure, ending)
        keeps_notes |= bool(strays_failure)
        if keeps_notes:
            unsaved = agents.nodes
        saved = [node for node in agents.nodes if node not in unsaved]
        if not (unsaved and can_rescue):
            self._output.release(has_succeeded=ending is Ending.SUCCEEDED and not (failure or save.is_empty))
        elif save.is_committed and not keeps_notes:
            self._hand_over(saved, ending)
        events.ended(save, failure, unsaved)
        agents.on(saved).try_call(OutputWorker.conclude, keeps_note=False, awaits_more=awaits_more)
        agents.on(unsaved).try_call(OutputWorker.conclude, keeps_note=True)
        size = None if failure else save.saved.bytes
        usage.log_save("run", self._attempt.job, [save.saved.dest], str(failure or ""), size)
        for place in sorted(save.kept_in):
            if copies.is_last_good(self._attempt, place) and ending is Ending.FAILED:
                _tell(f"COMMAND did not succeed, so the files that its results replaced are kept in {place}")
            elif not paths.is_within(place, self._attempt.hidden):
                _tell(f"what COMMAND removed is kept in {place}")
        return Outcome(failure or strays_failure, bool(unsaved))

    def _save_finally(self, ending: Ending) -> ScratchError | None:
        had_results = self._save.has_saved or self._output.has_resumed
        try:
            saved = self._save.final(ending)
            if not had_results:  # Otherwise a PATH that has gone was only tidied up.
                self._save.require_path()
        except Exception as error:  # Whatever it was, the other outputs go on.
            failure = as_failure(error)
            _tell(str(failure), failure.hint)
            return failure
        if self._terms.needs_success and ending is Ending.FAILED and saved.copied_files:
            saved.dest = os.path.join(saved.dest, f"failed-{tag(self._attempt.name)}")
        _tell(saved.closing_line(), None if saved.files or had_results else self._empty_hint())
        return None

    def _unsaved_nodes(self, failure: ScratchError | None, ending: Ending) -> list[str]:
        """Returns the nodes that are left with results which DEST does not have, under any name."""
        save, nodes = self._save, self._agents.nodes
        if not failure or isinstance(failure, SetAside):
            return []
        if isinstance(failure, NotWhole | Blocked | Overtaken):
            rescued = self._rescue_now(ending)
            return [node for node in nodes if node not in rescued]
        if save.is_committed:
            return [node for node in nodes if node in save.failures] or nodes
        return nodes if save.holders or save.failures else []

    def _rescue_now(self, ending: Ending) -> list[str]:
        """Returns the nodes that have put all of their results into rescued-*."""
        with contextlib.suppress(ScratchError):
            self._agents.here("closing the attempt", self._take_away)
            rescues, _ = self._agents.on().try_call(OutputWorker.rescue, ending)
            for line in filter(None, (each.line for each in rescues.values())):
                _tell(line)
            return [node for node, each in rescues.items() if not each.fault]
        return []

    def _take_away(self) -> str:
        return commit.take_away(self._attempt.hidden, self._attempt.name, self._agents.meter)

    def _hand_over(self, saved: list[str], ending: Ending) -> None:
        """Writes an empty part for each `saved` node, so that the others' rescues commit without it."""

        def hand_over() -> None:
            if directory := self._take_away():
                for node in saved:
                    rescue.write_part(directory, PartHeader(node, None, self._attempt.terms, ending))
                rescue.finish(directory, self._agents.meter)

        with contextlib.suppress(ScratchError):
            self._agents.here("closing the attempt", hand_over)

    def _save_strays(self) -> ScratchError | None:
        hint = "give an absolute path for what belongs outside the directory"
        saved, failures = self._agents.on().try_call(OutputWorker.save_strays)
        if stray := next(filter(None, saved.values()), ""):
            _tell(strays.about(stray), hint)
        failures = {node: why for node, why in failures.items() if node not in self._agents.lost}
        if not failures:
            return None
        failure = self._agents.error(failures)
        _tell(f"what COMMAND wrote in .. is not saved: {failure}", hint)
        return failure

    def _empty_hint(self) -> str | None:
        if self._spec.include or self._spec.exclude:
            return f"--include and --exclude leave nothing of {self._spec.full_path}"
        if self._terms.is_here:
            return None
        place = os.path.join("$LOCAL_SCRATCH", self._spec.path)
        return f'COMMAND must write its results in the directory "{place}"; or use --here'
