"""What the user is told of a save, and whether it counts as a success."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import progress
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.cut import Look
from slurm_scratch.staging.save.plan import HINT_FOR_BLOCKED
from slurm_scratch.staging.save.upload import Uploaded
from slurm_scratch.text import counted

Say = Callable[[str, str | None], None]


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


class Report:
    """Use one for all the saves of an output, so that no warning is repeated."""

    def __init__(self, saved: Saved, say: Say) -> None:
        self._saved, self._say, self._said = saved, say, set[str]()

    def _say_once(self, subject: str, message: str, hint: str | None = None) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._say(message, hint)

    def of_looks(self, looks: Mapping[str, Look]) -> None:
        if special := {node: look.special for node, look in looks.items() if look.special}:
            listed = hostlist.fold_messages(special)
            self._say_once("special", f"left out, as it is a FIFO, socket or device: {listed}")
        if dangling := {node: look.dangling for node, look in looks.items() if look.dangling}:
            listed = hostlist.fold_messages(dangling)
            message = f"saved as a link that leads nowhere once the job ends: {listed}"
            hint = "its target is missing, or is a directory that holds the link"
            self._say_once("dangling", message, hint)

    def of_commit(
        self, attempt: Attempt, uploads: Mapping[str, Uploaded], outcome: Applied, is_final: bool
    ) -> ScratchError | None:
        """Returns why the commit is no success, if it is none."""
        saved, terms = self._saved, attempt.terms
        saved.copied_files += sum(done.files for done in uploads.values())
        saved.copied_bytes += sum(done.bytes for done in uploads.values())
        saved.renamed = sum(done.renamed for done in uploads.values())
        unsaved = self._unsaved(outcome)
        failures = [unsaved]
        if conflict := _conflict(attempt, uploads, outcome, is_final):
            if is_final:
                failures.append(conflict)
            elif not unsaved:
                self._say_once(outcome.conflicts.first, str(conflict), conflict.hint)
        if is_final and (unseen := next((done.unseen for done in uploads.values() if done.unseen), "")):
            message = f"COMMAND removed or moved {unseen} without having been given its files, so those stay"
            failures.append(SetAside(message, "add it to --in; all that COMMAND wrote has been saved"))
        if saved.renamed:
            renamed = self._renamed(attempt, uploads)
            if terms.is_here and is_final:
                failures.append(renamed)
            else:
                self._say_once("renamed", str(renamed), renamed.hint)
        if spared := outcome.spared:
            self._say_once(spared.first, f"someone else has changed {spared}, so that is not removed")
        return next(filter(None, failures), None)

    def _unsaved(self, outcome: Applied) -> ScratchError | None:
        if outcome.blocked and (outcome.unsaved or not outcome.aside):
            return ScratchError(str(outcome.blocked), HINT_FOR_BLOCKED)
        if outcome.unsaved:
            files = counted(len(outcome.unsaved), "file")
            return Spoilt(f"{files} changed in {self._saved.dest} during the save")
        if outcome.blocked:
            return SetAside(str(outcome.blocked), f"what could not take its name is in {outcome.aside_in}")
        return None

    def _renamed(self, attempt: Attempt, uploads: Mapping[str, Uploaded]) -> SetAside:
        example = next(done.first_renamed for done in uploads.values() if done.first_renamed)
        what = f"different files of one name; kept {self._saved.renamed:,} under names like {example}"
        if attempt.terms.folds_case:
            message = f"{self._saved.dest} ignores case, and there are {what}"
            return SetAside(message, "give the files names that differ in more")
        if attempt.terms.is_here:
            return SetAside(f"nodes hold {what}", "put each rank's number in the names of its files")
        return SetAside(f"nodes hold {what}", "put %N in DEST to give each node a directory of its own")


def _conflict(
    attempt: Attempt, uploads: Mapping[str, Uploaded], outcome: Applied, is_final: bool
) -> SetAside | None:
    """A final save also answers for what an earlier pass has put in rescued-*."""
    earlier = {node: done.aside for node, done in uploads.items() if done.aside and is_final}
    if not (name := outcome.conflicts or next(iter(earlier.values()), "")):
        return None
    hint = f"this job's version is in {outcome.aside_in or attempt.rescue_directory(next(iter(earlier)))}"
    if attempt.terms.lists_results:
        message = f"COMMAND was not given {name} as it is, so that stays"
        return SetAside(message, f"{hint}; to let COMMAND change a file, add it to --in")
    return SetAside(f"someone else has changed {name}, so that stays as it is", hint)
