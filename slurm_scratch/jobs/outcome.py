"""One thing that the sweep did or would do, with its reason."""

from collections.abc import Callable
from typing import NamedTuple

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.log import log

_PAST = {
    "delete": "deleted",
    "drop": "dropped",
    "evict": "evicted",
    "keep": "kept",
    "park": "parked",
    "rescue": "started to rescue",
    "trash": "trashed",
}


class Outcome(NamedTuple):
    action: str
    path: str
    reason: str
    # Why the action failed, if it did.
    error: str = ""

    def sentence(self, *, dry_run: bool = False) -> str:
        if self.error:
            return f"cannot {self.action} {self.path}: {self.error}"
        verb = f"would {self.action}" if dry_run else _PAST[self.action]
        return f"{verb} {self.path}: {self.reason}"


class Report:
    """Carries out decisions, or in a dry run does not, and keeps the list."""

    def __init__(self, *, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        self.outcomes: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        # The other actions follow from a line that is already in the log, or repeat at every sweep.
        if not self.dry_run and (outcome.error or outcome.action in ("drop", "evict", "park", "trash")):
            log(f"sweep: {outcome.sentence()}", warning=bool(outcome.error) or outcome.action == "drop")

    def paths(self, action: str) -> set[str]:
        return {outcome.path for outcome in self.outcomes if outcome.action == action}

    def carry_out(self, outcome: Outcome, action: Callable[[], object]) -> bool:
        """`action` returns False if the reason no longer holds. A failure does not end the sweep."""
        try:
            if not self.dry_run and action() is False:
                return False
        except (OSError, ScratchError) as error:
            outcome = outcome._replace(error=explain(error))
        self.add(outcome)
        return not outcome.error
