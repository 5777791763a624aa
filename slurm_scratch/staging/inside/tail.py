"""`scratch tail`: the end of a file in a running job's scratch, from each node that has it."""

import contextlib
import sys
import time

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import ids
from slurm_scratch.staging.inside.ls import missing
from slurm_scratch.staging.inside.node import Inspector, Text
from slurm_scratch.staging.inside.visit import Visit
from slurm_scratch.text import printable, say

# Seconds between looks, under --follow.
_PAUSE = 0.25


def _found(texts: dict[str, Text | None]) -> dict[str, Text]:
    return {node: text for node, text in texts.items() if text}


class Tail:
    def __init__(self, visit: Visit, path: str) -> None:
        self._visit, self._path = visit, path
        # The node whose text was printed last, and those whose failure has been told.
        self._last, self._told = "", set[str]()

    def show(self, lines: int, follows: bool) -> bool:
        """Returns False if some node has failed."""
        visit = self._visit
        texts = _found(visit.ask(Inspector.read_end, self._path, lines))
        if not texts:
            raise missing(visit, self._path)
        self._has_headings = len(texts) > 1
        if len(texts) == 1 and len(visit.job.nodes) > 1:
            self._last = next(iter(texts))
            say(f"{self._path} is on {self._last}")
        visit.ask(Inspector.end_with_job)
        self._print(texts)
        self._tell_of_failures()
        while follows and visit.working:
            time.sleep(_PAUSE)
            self._print(_found(visit.ask(Inspector.read_on)))
            if visit.failures.keys() - self._told and self._has_ended():
                say(f"job {visit.job.id} has ended")
                return not self._told
            self._tell_of_failures()
        return not visit.failures

    def _print(self, texts: dict[str, Text]) -> None:
        """Prints one node's text at a time, so that a long answer is not cut in the middle of a line."""
        for node, text in texts.items():
            if text.is_anew:
                say(f"{node}: {self._path} has been replaced or cut short")
            if text.data and node != self._last and (self._last or self._has_headings):
                gap = "\n" if self._last else ""
                sys.stdout.write(f"{gap}==> {node}: {printable(self._path)} <==\n")
                sys.stdout.flush()
            if text.data:
                self._last = node
            self._write_all(node, text)

    def _write_all(self, node: str, text: Text | None) -> None:
        while text:
            sys.stdout.buffer.write(text.data)
            sys.stdout.buffer.flush()
            text = self._visit.ask_one(node, Inspector.read_on) if text.has_more else None

    def _tell_of_failures(self) -> None:
        if new := self._visit.failures.keys() - self._told:
            self._told |= new
            error = self._visit.error(new)
            say(str(error), error.hint)

    def _has_ended(self) -> bool:
        number = int(self._visit.job.id)
        with contextlib.suppress(ScratchError):
            return not any(row.number == number and row.state == "RUNNING" for row in ids.own_jobs(number))
        return False
