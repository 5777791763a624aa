"""A node's side of `scratch run`: prepares the outputs, keeps the note, and saves alone if it must."""

import contextlib
import json
import os
import time

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.protocol import Meter, NodeContext, Worker
from slurm_scratch.staging.files import descriptors, open_files
from slurm_scratch.staging.run import notes, resume
from slurm_scratch.staging.stage_out import conflicts
from slurm_scratch.staging.stage_out.listing import OutputSpec
from slurm_scratch.staging.stage_out.node import Saver

# How long nodes that have lost their caller wait for one another.
_PATIENCE = 60


class OutputWorker(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._saver = node.worker(Saver)
        self._specs: list[OutputSpec] = []
        self._note = ""

    def promote(self, spec: OutputSpec) -> None:
        resume.promote(spec, self.node.name, self.node.meter)

    def prepare(self, specs: list[OutputSpec], resumes: bool) -> int:
        """Returns the number of files that were brought back."""
        count = 0
        for spec in specs:
            path = os.path.join(spec["scratch"], spec["path"])
            try:
                if not os.path.lexists(path):
                    descriptors.below(descriptors.open_directory(spec["scratch"]), spec["path"])
            except OSError as error:
                raise ScratchError(f"cannot make {path}: {explain(error)}") from None
            if resumes:
                versions = resume.bring_back(spec, self.node.name, self.node.meter)
                self._saver.inherited[spec["path"]] = versions, time.time_ns()
                count += len(versions)
        if count:
            time.sleep(0.02)  # File times come from a clock that lags by up to a tick.
        return count

    def register(self, specs: list[OutputSpec], run: str, nodes: list[str], job_dir: str, log: str) -> bool:
        """False if there is no job directory for the note, and so can be no rescue."""
        if job_dir and os.path.isdir(job_dir):
            self._note = notes.write(job_dir, self._saver.token, specs, log, run)
        self._specs, self._run, self._nodes = specs, run, nodes
        return bool(self._note)

    def begin_pass(self) -> None:
        self._pass_began = time.time_ns() - 20_000_000

    def end_pass(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._note, ns=(self._pass_began, self._pass_began))

    def mark_saved(self) -> None:
        self._specs = []
        if self._note:
            notes.remove(self._note)

    def abandoned(self) -> None:
        """A batch shell dies of SIGTERM and takes the caller with it, but steps live until SIGKILL."""
        if not self._specs:
            return
        while open_files.job_is_working():
            time.sleep(0.2)
        self.node.meter, is_saved = Meter(), True
        for spec in self._specs:
            try:
                self._save_alone(spec)
            except (ScratchError, OSError):  # The note stays, and so the node will rescue the rest.
                is_saved = False
        if is_saved:
            self.mark_saved()

    def _save_alone(self, spec: OutputSpec) -> None:
        exists = self._saver.look(spec)["exists"]
        if len(self._nodes) > 1 and paths.NODE not in spec["dest"]:
            names = self._exchange_names(f"{spec['dest']}/{notes.mailbox(self._run)}")
            verdicts = {self.node.name: codec.encode(names.verdicts()[self.node.name])}
            self._saver.assign(verdicts, names.taken(), self._nodes[0])
        if exists:
            self._saver.copy(False)
            self._saver.finish()

    def _exchange_names(self, path: str) -> conflicts.Names:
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
            listed[node] = codec.decode(bytes, keys), codec.decode(bytes, flags)
        with contextlib.suppress(OSError):
            descriptors.write_text(mailbox, f"{self.node.name} has read", "")
            if set(os.listdir(path)).issuperset(f"{node} has read" for node in self._nodes):
                descriptors.remove(descriptors.open_directory(os.path.dirname(path)), os.path.basename(path))
        return conflicts.Names(listed)
