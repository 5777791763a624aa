"""`scratch run`: stage in, run a command, and save its results however it ends."""

import contextlib
import os
import signal
import stat
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_scratch import layout, location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import Job, current_job, user_name
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import as_failure
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.run import inputs, signals
from slurm_scratch.staging.run.node import OutputWorker
from slurm_scratch.staging.stage_out import caller as outbound
from slurm_scratch.staging.stage_out.listing import OutputSpec
from slurm_scratch.text import counted, say

NOT_SAVED = os.EX_IOERR


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    inputs: inputs.Inputs
    outputs: Sequence[str]
    every: float | None
    resume: bool


def run(request: Request, config: Config) -> int:
    """The exit status."""
    inputs.check(request.inputs, request.command)
    job = current_job()
    if job or os.environ.get("LOCAL_SCRATCH"):
        return _Run(request, config, job, str(location.job_dir(config))).run()
    scratch = tempfile.mkdtemp(prefix="scratch-")
    work = _Run(request, config, None, scratch)
    try:
        return work.run()
    finally:
        if work.has_unsaved:
            say(f"the results are still in {scratch}")
        else:
            with contextlib.suppress(OSError):
                descriptors.remove(
                    descriptors.open_directory(os.path.dirname(scratch)), os.path.basename(scratch)
                )


class _Run:
    def __init__(self, request: Request, config: Config, job: Job | None, scratch: str) -> None:
        self._request, self._config, self._scratch = request, config, scratch
        # No step can start once a job is being killed, so the agents that will save are started now.
        self._agents = Agents(job, config.staging.stall_timeout, outlive=bool(request.outputs))
        self._ended = threading.Event()
        self._specs: list[OutputSpec] = []
        self._can_rescue = self.has_unsaved = False

    def run(self) -> int:
        request = self._request
        self._specs = _specs(self._config.root, self._scratch, request.outputs)
        if (request.every or request.resume) and not self._specs:
            raise UsageError("--every and --resume need an --out")
        with self._agents:
            env = self._prepare()
            with signals.signals_caught() as caught:
                self._register()
                passes = parallel.spawn(self._save_now_and_then, request.every) if request.every else None
                try:
                    status = signals.run(request.command, env, caught)
                except signals.CannotStart as error:
                    say(str(error))
                    status = error.exit_status
                self._ended.set()
                if not self._agents.job:  # With no node to rescue them, the results just stay where they are.
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                if passes:
                    passes.join()
                return status if self._save_finally() else status or NOT_SAVED

    def _prepare(self) -> dict[str, str]:
        """Returns COMMAND's environment."""
        agents, request = self._agents, self._request
        for spec in self._specs:
            if blind := outbound.blind_nodes(agents, spec["dest"], agents.nodes):
                raise outbound.not_shared(spec["dest"], blind)
        variables = inputs.stage(agents, self._scratch, self._config, request.inputs)
        for spec in self._specs if request.resume else ():
            writers = agents.nodes if paths.NODE in spec["dest"] else agents.nodes[:1]
            if failures := agents.on(writers).attempt(OutputWorker.promote, spec)[1]:
                say(f"some results stay in their rescued-* directory: {agents.error(failures)}")
        if self._specs and (
            count := max(agents.call(OutputWorker.prepare, self._specs, request.resume).values())
        ):
            say(f"resumed with {counted(count, 'file')}")
        env = {**os.environ, "LOCAL_SCRATCH": self._scratch}
        env.pop("SCRATCH_IN", None)
        return env | variables

    def _register(self) -> None:
        if not self._specs:
            return
        agents, job = self._agents, self._agents.job
        job_dir = layout.job_dir(self._config.root, user_name(), job.id) if job else ""
        noted = agents.call(
            OutputWorker.register, self._specs, os.urandom(6).hex(), agents.nodes, job_dir, _job_output()
        )
        self.has_unsaved = True
        self._can_rescue = self._config.rescue.enabled and any(noted.values())
        if job and (without := [node for node, has_note in noted.items() if not has_note]):
            say(f"{hostlist.fold(without)}: {job_dir} does not exist, so no results can be rescued")

    def _save_now_and_then(self, every: float) -> None:
        while not self._ended.wait(every):
            self._agents.on().attempt(OutputWorker.begin_pass)
            failures = [error for spec in self._specs if (error := self._save(spec, every / 2))]
            for error in failures:
                say(f"will try again to save: {error}", error.hint)
            if not failures:
                self._agents.on().attempt(OutputWorker.end_pass)

    def _save(self, spec: OutputSpec, spread: float | None = None) -> ScratchError | None:
        work = outbound.StageOut(self._agents, spec)
        try:
            work.look(is_interim=spread is not None)
            work.save(spread=None if spread is None else (spread, self._ended))
        except Exception as error:  # Whatever it was, COMMAND and the other outputs go on.
            return None if spread and isinstance(error, outbound.Missing) else as_failure(error)
        if spread is None:
            say(work.saved.closing_line())
        return None

    def _save_finally(self) -> bool:
        failures = [error for spec in self._specs if (error := self._save(spec))]
        for error in failures:
            say(str(error), error.hint)
        if all(isinstance(error, outbound.Missing) for error in failures):
            self.has_unsaved = False
            self._agents.on(None if self._specs else []).attempt(OutputWorker.mark_saved)
        elif self._can_rescue:
            say("not all results were saved; when the job ends, each node will rescue what it holds")
        elif self._agents.job:
            say("not all results were saved, and they will be deleted when the job ends")
        return not failures


def _specs(root: str, scratch: str, outputs: Sequence[str]) -> list[OutputSpec]:
    specs: list[OutputSpec] = []
    for text in outputs:
        path, _, dest = text.partition(":")
        if not path or not dest:
            raise UsageError(f"--out takes PATH:DEST, not '{text}'", "for example: --out ckpt:~/results/%j")
        spec = outbound.output_spec(root, scratch, path, dest)
        for other in specs:
            outer, inner = sorted(os.path.realpath(paths.on_node(w["dest"], "%N")) for w in (spec, other))
            if paths.is_within(inner, outer):
                hint = "their files could replace one another; give each a directory of its own, side by side"
                raise UsageError(f"two outputs would be saved in {outer}", hint)
        specs.append(spec)
    return specs


def _job_output() -> str:
    for fd in (2, 1):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode):
                return os.readlink(f"/proc/self/fd/{fd}")
    return ""
