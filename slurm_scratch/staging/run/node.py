"""A node's side of `scratch run`: prepares the outputs, keeps the note, and saves alone if it must."""

import contextlib
import json
import os
import time

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter, Node, Worker, from_text, to_text
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files import open_files as processes
from slurm_scratch.staging.run import notes
from slurm_scratch.staging.run import resume as resuming
from slurm_scratch.staging.stage_out import conflicts as merging
from slurm_scratch.staging.stage_out.listing import Wish
from slurm_scratch.staging.stage_out.node import Saver

# How long nodes that have lost their caller wait for one another.
_PATIENCE = 60


class Keeper(Worker):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._saver = node.worker(Saver)
        self._wishes: list[Wish] = []
        self._note = ""

    def promote(self, wish: Wish) -> None:
        resuming.promote(wish, self.node.name, self.node.meter)

    def prepare(self, wishes: list[Wish], resume: bool) -> int:
        """Returns the number of files that were brought back."""
        count = 0
        for wish in wishes:
            path = os.path.join(wish["scratch"], wish["path"])
            try:
                if not os.path.lexists(path):
                    descriptors.below(descriptors.open_directory(wish["scratch"]), wish["path"])
            except OSError as error:
                raise ScratchError(f"cannot make {path}: {explain(error)}") from None
            if resume:
                versions = resuming.bring_back(wish, self.node.name, self.node.meter)
                self._saver.inherited[wish["path"]] = versions, time.time_ns()
                count += len(versions)
        if count:
            time.sleep(0.02)  # File times come from a clock that lags by up to a tick.
        return count

    def promise(self, wishes: list[Wish], run: str, nodes: list[str], job_dir: str, log: str) -> bool:
        """False if there is no job directory for the note, and so can be no rescue."""
        if job_dir and os.path.isdir(job_dir):
            self._note = notes.write(job_dir, self._saver.token, wishes, log, run)
        self._wishes, self._run, self._nodes = wishes, run, nodes
        return bool(self._note)

    def begin_pass(self) -> None:
        self._pass_began = time.time_ns() - 20_000_000

    def end_pass(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._note, ns=(self._pass_began, self._pass_began))

    def fulfil(self) -> None:
        self._wishes = []
        if self._note:
            notes.remove(self._note)

    def abandoned(self) -> None:
        """A batch shell dies of SIGTERM and takes the caller with it, but steps live until SIGKILL."""
        if not self._wishes:
            return
        while processes.job_is_working():
            time.sleep(0.2)
        self.node.meter, is_saved = Meter(), True
        for wish in self._wishes:
            try:
                self._save_alone(wish)
            except (ScratchError, OSError):  # The note stays, and so the node will rescue the rest.
                is_saved = False
        if is_saved:
            self.fulfil()

    def _save_alone(self, wish: Wish) -> None:
        exists = self._saver.look(wish)["exists"]
        if len(self._nodes) > 1 and paths.NODE not in wish["dest"]:
            names = self._exchange_names(f"{wish['dest']}/{notes.mailbox(self._run)}")
            verdicts = {self.node.name: to_text(names.verdicts()[self.node.name])}
            self._saver.assign(verdicts, names.taken(), self._nodes[0])
        if exists:
            self._saver.copy(False)
            self._saver.finish()

    def _exchange_names(self, path: str) -> merging.Names:
        """Through DEST, the one place that the nodes still share."""
        os.makedirs(path, 0o700, exist_ok=True)
        mailbox, deadline = descriptors.open_directory(path), time.monotonic() + _PATIENCE
        descriptors.write_text(mailbox, self.node.name, json.dumps(self._saver.names(self._nodes)))
        while not set(os.listdir(path)).issuperset(self._nodes):
            if time.monotonic() > deadline:
                raise ScratchError("the other nodes did not list their files")
            time.sleep(0.1)
        listed = {}
        for node in self._nodes:
            with open(f"{path}/{node}") as file:
                keys, flags = json.load(file)
            listed[node] = from_text(keys), from_text(flags)
        with contextlib.suppress(OSError):
            descriptors.write_text(mailbox, f"{self.node.name} has read", "")
            if set(os.listdir(path)).issuperset(f"{node} has read" for node in self._nodes):
                descriptors.remove(descriptors.open_directory(os.path.dirname(path)), os.path.basename(path))
        return merging.Names(listed)
