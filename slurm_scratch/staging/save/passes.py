"""--every: finds one cut of all of a run's outputs on all nodes, and commits none until all are uploaded."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Stopped, Worker, as_failure
from slurm_scratch.staging.save import pause
from slurm_scratch.staging.save.caller import Save
from slurm_scratch.staging.save.cut import Finding, Look
from slurm_scratch.staging.save.formats import Ending
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.processes import Command, now
from slurm_scratch.staging.save.report import Spoilt

T = TypeVar("T")
R = TypeVar("R")

# The seconds without a change that make a moment a good one: between checkpoints, and not inside one.
_QUIET = 1.0
# The most seconds for which such a moment is awaited before a less quiet one will do.
_SEARCH = 15
# The seconds between looks, unless a listing takes longer.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 0.25
# So many tries at a cut are made while COMMAND runs, and so many more while it is paused.
_TRIES, _PAUSED_TRIES = 4, 2
# So many outputs are at work at a time.
_AT_ONCE = 8
# The seconds from a writer's death, which closes its half-written file, to the end of COMMAND.
_TIME_TO_END = 2.0


def on_each(work: Callable[[T], R], outputs: Sequence[T], at_once: int) -> list[R]:
    """Does the work for each output, and raises the first failure when all have ended."""

    def guarded(output: T) -> R | ScratchError:
        try:
            return work(output)
        except Exception as error:
            return as_failure(error)

    results = parallel.unordered(guarded, outputs, at_once)
    for result in results:
        if isinstance(result, ScratchError):
            raise result
    return [result for result in results if not isinstance(result, ScratchError)]


def probation(every: float, is_new: bool) -> float:
    """The seconds for which a file must have stayed open to be taken for a log, and not a checkpoint."""
    return min(max(every, 1), 30) if is_new else min(max(every, 5), 120)


class Pauser(Worker):
    command: Command
    _pause: pause.Pause | None = None

    def expect(self, token: str) -> None:
        """Call this before COMMAND starts."""
        self.command = Command(token, now())

    def pause(self) -> None:
        self._pause = pause.Pause(self.command)

    def go_on(self) -> bool:
        """False if the pause had run out."""
        paused, self._pause = self._pause, None
        return bool(paused and paused.end())

    def close(self) -> None:
        self.go_on()


class Passes:
    """`agents` is a channel on which `Pauser.expect` has been called."""

    def __init__(self, agents: Agents, saves: Sequence[Save], every: float) -> None:
        self._agents, self._saves, self._interval = agents, saves, every
        # COMMAND has ended, so no more cuts are made; and the final saves can wait no longer.
        self.ended, self._is_given_up = threading.Event(), False
        self._turns = {save: threading.Lock() for save in saves}
        self._cuts, self._needs_pause, self._listing_time = 0, False, 0.0

    @contextlib.contextmanager
    def taken_over(self, save: Save) -> Iterator[None]:
        """Gives an output to its final save, which waits for no other output's step."""
        self._is_given_up = True
        with self._turns[save]:
            yield

    def _each(self, step: Callable[[Save], R]) -> list[R]:
        def in_turn(save: Save) -> R:
            with self._turns[save]:
                if self._is_given_up:
                    raise Stopped
                return step(save)

        return on_each(in_turn, self._saves, _AT_ONCE)

    def save(self, is_asked_for: bool = False) -> bool:
        """Makes one pass; True if that saved something. A pass that a user waits for is less patient."""
        if all(self._each(Save.is_idle)):
            return False
        self._every = 0 if is_asked_for else self._interval
        self._start, self._longest_quiet, self._is_new_pass = time.monotonic(), 0.0, True
        self._has_seen_rewrite = False
        first = _TRIES - 1 if self._needs_pause else 0
        try:
            for number in range(first, _TRIES + _PAUSED_TRIES):
                if not self._await_good_moment():
                    return False
                self._needs_pause = number >= _TRIES
                fault = self._cut_paused() if self._needs_pause else self._cut()
                # COMMAND may have died before the cut, and only a final save keeps the last good copies.
                if self.ended.wait(_TIME_TO_END if self._has_seen_rewrite and not fault else 0):
                    return False
                try:
                    if not fault:
                        return self._upload_and_commit()
                except Spoilt as error:
                    fault = str(error)
                debug.trace(f"no cut yet, as {fault}")
        finally:
            with contextlib.suppress(ScratchError):
                self._each(lambda save: save.agents.on().try_call(Saver.unpin))
        raise _no_cut(fault)

    def _look(self) -> list[Look]:
        def look(save: Save) -> list[Look]:
            looks = save.look(is_final=False, is_new_pass=self._is_new_pass)
            save.require_all()
            return list(looks.values())

        start = time.monotonic()
        looks = [each for found in self._each(look) for each in found]
        self._is_new_pass, self._listing_time = False, time.monotonic() - start
        return looks

    def _await_good_moment(self) -> bool:
        """False if there is nothing to save."""
        while not self.ended.is_set():
            waited, looks = time.monotonic() - self._start, self._look()
            if not any(look.may_have_changes for look in looks):
                return False
            self._has_seen_rewrite |= any(look.has_shrunk or look.rewritten_for is not None for look in looks)
            quiet = min(look.quiet for look in looks)
            wanted = self._wanted_quiet(quiet, waited)
            is_patient = waited < probation(self._every, is_new=False) + 1
            if quiet >= wanted and not (is_patient and any(map(self._is_half_written, looks))):
                return True
            self.ended.wait(max(_SHORTEST_WAIT, min(wanted - quiet, _LONGEST_WAIT), self._listing_time))
        return False

    def _wanted_quiet(self, quiet: float, waited: float) -> float:
        """The seconds of quiet to wait for. Each search in vain halves what will do."""
        self._longest_quiet, search = max(self._longest_quiet, quiet), min(max(self._every, _QUIET), _SEARCH)
        return _QUIET if waited < search else min(_QUIET, self._longest_quiet) / 2 ** (waited // search)

    def _is_half_written(self, look: Look) -> bool:
        ages = (look.new_for, True), (look.rewritten_for, False)
        return any(age is not None and age < probation(self._every, is_new) for age, is_new in ages)

    def _findings(self, ask: Callable[[Save], dict[str, Finding]]) -> list[Finding]:
        def of_all(save: Save) -> list[Finding]:
            findings = ask(save)
            save.require_all()
            return list(findings.values())

        return [finding for found in self._each(of_all) for finding in found]

    def _cut(self) -> str:
        """Makes a cut from the last look. Returns why there is none, or nothing."""
        seized = self._findings(lambda save: save.ask(Saver.seize, False))
        if fault := _first_fault(seized):
            return fault
        confirmed = self._findings(lambda save: save.ask(Saver.confirm))
        before, after = [each.has_moved for each in seized], [each.has_moved for each in confirmed]
        # All were still when they met, before their tight looks or after; or all but one were throughout.
        is_one_moment = not any(before) or not any(after) or sum(map(max, before, after)) == 1
        return _first_fault(confirmed) or ("" if is_one_moment else "several nodes or outputs keep changing")

    def _cut_paused(self) -> str:
        # A second listing would find a writer that is not COMMAND's, but there may be no time for it.
        confirms = self._listing_time < pause.LONGEST / 4
        try:
            self._agents.on().call(Pauser.pause)
            self._look()
            findings = self._findings(lambda save: save.ask(Saver.seize, True))
            if confirms and not _first_fault(findings):
                findings = self._findings(lambda save: save.ask(Saver.confirm))
        except pause.Refused as error:
            raise _no_cut(f"its files keep changing, and {error}") from None
        finally:
            was_in_time, _ = self._agents.on().try_call(Pauser.go_on)
        if not all(was_in_time.values()):
            return f"they cannot be pinned in a pause of {pause.LONGEST:g}s"
        return _first_fault(findings)

    def _upload_and_commit(self) -> bool:
        if not any(self._each(Save.review)):
            return False
        self._cuts += 1
        try:
            self._each(lambda save: save.prepare(Ending.RUNNING, self._cuts))
        except ScratchError:
            with contextlib.suppress(ScratchError):
                self._each(Save.abandon)
            raise
        self._each(Save.commit)
        return True


def _first_fault(findings: list[Finding]) -> str:
    return next(filter(None, (finding.fault for finding in findings)), "")


def _no_cut(why: str) -> ScratchError:
    hint = (
        "DEST keeps the last save; the final save takes everything, and --exclude leaves a file out for good"
    )
    return ScratchError(f"nothing was saved, as no one moment of the results could be had: {why}", hint)
