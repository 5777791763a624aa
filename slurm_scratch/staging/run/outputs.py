"""All the outputs of one `run`, from their claims to their final saves."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from slurm_scratch import layout, location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import parallel, requests
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import SecondaryError
from slurm_scratch.staging.run import events, journal, logs
from slurm_scratch.staging.run.final import FinalSave, Outcome
from slurm_scratch.staging.run.leftovers import Leftovers
from slurm_scratch.staging.run.output import Output, messages
from slurm_scratch.staging.save.formats import Ending
from slurm_scratch.staging.save.passes import Passes, Pauser, on_each
from slurm_scratch.text import say

R = TypeVar("R")

# So many outputs are saved to one filesystem at a time.
_AT_ONCE = 8
# Seconds for which an output's final save waits for a pass that another output may be holding up.
_PATIENCE = 2.0


class Outputs:
    def __init__(self, agents: Agents, outputs: Sequence[Output], every: float | None) -> None:
        self._agents, self._outputs, self._every = agents, outputs, every
        self._turns = collections.defaultdict[str, threading.Semaphore](lambda: threading.Semaphore(_AT_ONCE))
        self._pausers = agents.channel()
        self._passes = Passes(self._pausers, [output.save for output in outputs], every or 0)
        self._passing = threading.Lock()
        self._can_rescue = self.has_unsaved = False
        # In seconds.
        self.longest_save = 0.0

    def __iter__(self) -> Iterator[Output]:
        return iter(self._outputs)

    def _each(self, work: Callable[[Output], R]) -> list[R]:
        def in_turn(output: Output) -> R:
            with self._turns[output.mount]:
                return work(output)

        return on_each(in_turn, self._outputs, len(self._outputs))

    def claim(self, token: str) -> None:
        self._pausers.call(Pauser.expect, token)
        self._each(Output.begin)
        self._each(lambda output: output.catch_up(self._outputs))
        self._each(Output.conclude_claim)

    def open(self, config: Config, via: str) -> None:
        """Makes and resumes each PATH, after the inputs are staged. The copy of --here is open already."""
        # In one order for all runs, as each takes a lock; and a PATH before those that are inside it.
        for output in sorted(self._outputs, key=lambda output: output.spec.path):
            if not output.terms.is_here and output.open() and output.terms.resumes:
                output.resume(config, via)
        self._each(Output.ready)

    def withdraw(self) -> None:
        """Gives up each DEST, since COMMAND will not start."""
        self._each(lambda output: output.release(has_succeeded=False))
        self._each(lambda output: output.tidy(has_succeeded=False))

    def register(self, config: Config, other_names: Sequence[str]) -> None:
        """Leaves the notes for the rescue. `other_names` are those that runs have given the directory."""
        job, is_enabled, job_dir = self._agents.job, config.rescue.enabled, location.own_dir(config)
        short = [layout.short_dir(os.path.normpath(f"{job_dir}/../../.."), job.id)] if job else []
        log, names = next(iter(logs.own_files()), ""), (*short, *other_names)
        # The same nodes lack a directory for every output.
        unnoted, *_ = self._each(lambda output: output.register(job_dir, log, names, is_enabled))
        self.has_unsaved = True
        self._can_rescue = is_enabled and unnoted != self._agents.nodes
        for output in self._outputs:
            events.started(output.save, job, unnoted if self._can_rescue else self._agents.nodes)
        if job and unnoted:
            say(f"{hostlist.fold(unnoted)}: {job_dir} does not exist, so no results can be rescued")

    def start_saving(self) -> None:
        if self._outputs:
            requests.serve(self._agents, self._outputs[0].spec.scratch, self._save_on_request)
        if self._every:
            parallel.spawn(self._keep_saving)

    def stop_saving(self) -> None:
        self._passes.ended.set()

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        if (seconds := time.monotonic() - start) > self.longest_save:
            self.longest_save = seconds
            journal.update(self._outputs[0].attempt.name, seconds=seconds)

    def _pass(self, is_asked_for: bool = False) -> bool:
        with self._passing, self._timed():
            has_saved = not self._passes.ended.is_set() and self._passes.save(is_asked_for)
            if has_saved:
                for output in self._outputs:
                    events.saved_meanwhile(output.save)
        return has_saved

    def _save_on_request(self) -> requests.Answer:
        if self._outputs[0].terms.needs_success:
            raise ScratchError("--on-success saves nothing before COMMAND has ended")
        has_saved = self._pass(is_asked_for=True)
        if not has_saved and self._passes.ended.is_set():
            raise ScratchError(requests.ENDED)
        for output in self._outputs:
            if output.save.failures:
                raise self._agents.error(output.save.failures)
        saved = (output.save.saved for output in self._outputs)
        outputs = [requests.SavedOutput(each.path, each.dest, each.files, each.bytes) for each in saved]
        return requests.Answer(outputs, has_saved)

    def _keep_saving(self) -> None:
        while not self._passes.ended.wait(self._every):
            try:
                self._pass()
            except SecondaryError:  # The final saves have taken over.
                pass
            except ScratchError as failure:  # Whatever it was, COMMAND goes on.
                for output in self._outputs:
                    events.failed_meanwhile(output.save, failure)
                if self._agents.has_lost_for_good:
                    hint = "a save needs every node; DEST keeps the last one until COMMAND ends"
                    messages().say(f"--every makes no more saves: {failure}", hint)
                    return
                messages().say(f"will try again to save: {failure}", failure.hint)

    def finish(self, has_failed: bool, left: Leftovers) -> bool:
        """Makes the final saves, and returns whether everything is saved."""
        ending = Ending.FAILED if has_failed or left.writing else Ending.SUCCEEDED
        awaits_more = bool(left.processes) and (has_failed or left.is_in_scratch) and self._can_rescue
        keeps_notes = (awaits_more and has_failed) or bool(left.writing)
        if left.processes and not left.writing:
            fate = "is left to the rescue" if awaits_more else "is not saved"
            say(f"COMMAND has left processes running; what they write from now on {fate}")
        if self._passing.acquire(timeout=_PATIENCE if len(self._outputs) > 1 else -1):
            self._passing.release()

        def finish(output: Output) -> Outcome:
            with self._passes.taken_over(output.save):
                return FinalSave(output).make(ending, keeps_notes, awaits_more, self._can_rescue)

        with self._timed():
            return self._report(self._each(finish), left.writing)

    def tidy(self, has_succeeded: bool) -> None:
        if not self.has_unsaved:
            self._each(lambda output: output.tidy(has_succeeded))

    def _report(self, outcomes: list[Outcome], still_open: str) -> bool:
        self.has_unsaved = any(outcome.has_unsaved for outcome in outcomes)
        if still_open:
            message = f"a process that COMMAND left is still writing {still_open}, so that may be saved short"
            say(message, "have COMMAND wait for what it starts, or stop it")
        is_saved = not still_open and not any(outcome.failure for outcome in outcomes)
        if not is_saved and self.has_unsaved and self._can_rescue:
            say("not all results were saved; when the job ends, each node will rescue what it holds")
        elif not is_saved and self.has_unsaved and self._agents.job:
            say("not all results were saved, and they will be deleted when the job ends")
        return is_saved
