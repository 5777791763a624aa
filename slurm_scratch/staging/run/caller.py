"""`scratch run`: stage in, run a command, and save its results however it ends."""

import collections
import contextlib
import functools
import itertools
import os
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from slurm_scratch import layout, location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import command as slurm_command
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import current_job, user_name
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.run import events, here, inputs, journal, leftovers, signals
from slurm_scratch.staging.run.ending import FinalSave
from slurm_scratch.staging.run.node import CommandWatcher, Registration
from slurm_scratch.staging.run.output import Output
from slurm_scratch.staging.stage_out.apply import remove_tree
from slurm_scratch.staging.stage_out.attempt import Ending, Policy
from slurm_scratch.staging.stage_out.spec import OutputSpec, output_spec
from slurm_scratch.text import say

R = TypeVar("R")

NOT_SAVED = os.EX_IOERR
# So many outputs are saved to one filesystem at a time.
_AT_ONCE = 8


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    inputs: inputs.Inputs
    outputs: Sequence[str] = ()
    every: float | None = None
    resume: bool = False
    mirror: bool = False
    here: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @property
    def saves(self) -> bool:
        return bool(self.outputs or self.here)


def run(request: Request, config: Config) -> int:
    """The exit status."""
    inputs.check(request.inputs, request.command)
    if not request.saves and (
        request.every or request.resume or request.mirror or request.include or request.exclude
    ):
        raise UsageError("--every, --resume, --mirror, --include and --exclude need an --out, or --here")
    job = current_job()
    # No step can start once a job is being killed, so the agents that will save are started now.
    agents = Agents(job, config.staging.stall_timeout, outlive=request.saves)
    if job or os.environ.get("LOCAL_SCRATCH"):
        return Run(request, config, agents, str(location.job_dir(config))).run()
    scratch = tempfile.mkdtemp(prefix="scratch-")
    work = Run(request, config, agents, scratch)
    try:
        return work.run()
    finally:
        if work.has_unsaved:
            say(f"the results are still in {scratch}")
        else:
            with contextlib.suppress(OSError):
                remove_tree(scratch)


class Run:
    def __init__(self, request: Request, config: Config, agents: Agents, scratch: str) -> None:
        self._request, self._config, self._agents, self._scratch = request, config, agents, scratch
        self._token, self._ended = os.urandom(6).hex(), threading.Event()
        self._outputs: list[Output] = []
        self._turns = collections.defaultdict[str, threading.Semaphore](lambda: threading.Semaphore(_AT_ONCE))
        self._can_rescue = self.has_unsaved = False
        self._cwd: str | None = None

    def run(self) -> int:
        with contextlib.ExitStack() as stack:
            stack.callback(journal.flush)
            stack.enter_context(self._agents)
            try:
                env = self._prepare()
                caught = stack.enter_context(signals.signals_caught())
                self._register()
            except BaseException:
                self._each(lambda output: output.release(has_succeeded=False))
                raise
            if not self._outputs:
                stack.close()  # Nothing is left for the agents to do, and swait would wait for their step.
                caught = stack.enter_context(signals.signals_caught())
            return self._run_command(env, caught)

    def _each(self, work: Callable[[Output], R]) -> list[R]:
        """On all outputs at once. The first failure is raised when all have ended."""

        def guarded(output: Output) -> R | ScratchError:
            try:
                with self._turns[output.mount]:
                    return work(output)
            except ScratchError as error:
                return error

        results = list(parallel.ordered(guarded, self._outputs, len(self._outputs) + 1))
        for result in results:
            if isinstance(result, ScratchError):
                raise result
        return [result for result in results if not isinstance(result, ScratchError)]

    def _prepare(self) -> dict[str, str]:
        """Returns COMMAND's environment."""
        agents, request = self._agents, self._request
        self._outputs = agents.here("reading the outputs' paths", self._read_outputs)
        if self._outputs:
            slurm_command.warn_of_swait(request.command)
            agents.call(CommandWatcher.begin)
            self._each(lambda output: output.claim(os.environ))
        if request.here:
            spec = self._outputs[0].spec
            variables = here.stage(agents, self._config, spec, request.inputs, _job_outputs())
            self._cwd = variables.get("PWD")
        else:
            variables = inputs.stage(agents, self._scratch, self._config, request.inputs)
        self._each(Output.prepare)
        base = {name: value for name, value in os.environ.items() if name != "SCRATCH_IN"}
        marks = " ".join([*base.get(leftovers.VARIABLE, "").split()[-8:], self._token])
        return slurm_command.environment(
            {"LOCAL_SCRATCH": self._scratch, leftovers.VARIABLE: marks, **variables}, base
        )

    def _read_outputs(self) -> list[Output]:
        request, root = self._request, self._config.root
        is_whole = bool(request.every or request.resume)
        policy = functools.partial(Policy, True, is_whole, request.resume, request.mirror)
        outputs = []
        if request.here:
            spec = here.output(root, self._scratch, request.inputs, request.include, request.exclude)
            outputs.append(Output(self._agents, spec, policy(is_here=True)))
        for text in request.outputs:
            path, dest = _split(text, self._scratch)
            self._agents.meter.advance(0, dest)
            spec = output_spec(root, self._scratch, path, dest, request.include, request.exclude)
            outputs.append(Output(self._agents, spec, policy(), dest))
        _check_apart([output.spec for output in outputs])
        return outputs

    def _register(self) -> None:
        if not self._outputs:
            return
        job = self._agents.job
        job_dir = layout.job_dir(self._config.root, user_name(), job.id) if job else ""
        registration = Registration(self._token, job_dir, next(iter(_job_outputs()), ""))
        without = self._each(
            lambda output: output.register(registration, self._config.staging.stall_timeout)
        )[0]
        self.has_unsaved = True
        self._can_rescue = self._config.rescue.enabled and without != self._agents.nodes
        for output in self._outputs:
            events.started(output.save, job, without if self._can_rescue else self._agents.nodes)
        if job and without:
            say(f"{hostlist.fold(without)}: {job_dir} does not exist, so no results can be rescued")

    def _run_command(self, env: Mapping[str, str], caught: signals.Caught) -> int:
        every, since = self._request.every, leftovers.now()
        passes = {
            output: parallel.spawn(output.keep_saving, every, self._ended, self._turns[output.mount])
            for output in (self._outputs if every else ())
        }
        try:
            status = signals.run(self._request.command, env, caught, self._cwd)
        except signals.CannotStart as error:
            say(str(error))
            status = error.exit_status
        self._ended.set()
        if not self._outputs:
            return status
        if not self._agents.job:  # With no node to rescue them, the results just stay where they are.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        left = self._await_leftovers(since, has_failed=status != 0)
        if left.processes and not left.writing:
            say("COMMAND has left processes running; what they write from now on is not saved")
        ending: Ending = "failed" if status or left.writing else "succeeded"
        keeps_notes = bool(left.writing or (left.processes and status and self._can_rescue))

        def finish(output: Output) -> FinalSave:
            if output in passes:
                passes[output].join()
            with self._turns[output.mount]:
                return output.finish(ending, keeps_notes, self._can_rescue)

        results = list(parallel.ordered(finish, self._outputs, len(self._outputs) + 1))
        return status if self._conclude(results, left.writing) else status or NOT_SAVED

    def _await_leftovers(self, since: int, has_failed: bool) -> leftovers.Leftovers:
        agents, directories = self._agents, [output.spec.full_path for output in self._outputs]
        found: list[leftovers.Leftovers] = []

        def on_this_host() -> None:
            found.append(leftovers.wait(self._token, since, directories, has_failed, Meter()))

        beside = None if agents.is_in_process else on_this_host
        waited = agents.on(beside=beside).attempt(CommandWatcher.wait, self._token, directories, has_failed)
        found += [*waited[0].values(), leftovers.Leftovers()]
        return max(found, key=lambda left: (bool(left.writing), left.processes))

    def _conclude(self, results: list[FinalSave], still_open: str) -> bool:
        """True if everything is saved."""
        self.has_unsaved = any(result.has_unsaved for result in results)
        if still_open:
            message = f"a process that COMMAND left is still writing {still_open}, so that may be saved short"
            say(message, "have COMMAND wait for what it starts, or stop it")
        is_saved = not still_open and not any(result.failure for result in results)
        if not is_saved and self.has_unsaved and self._can_rescue:
            say("not all results were saved; when the job ends, each node will rescue what it holds")
        elif not is_saved and self.has_unsaved and self._agents.job:
            say("not all results were saved, and they will be deleted when the job ends")
        return is_saved


def _split(text: str, scratch: str) -> tuple[str, str]:
    path, _, dest = text.partition(":")
    example = "for example: --out ckpt:~/results/%j"
    if not path or not dest:
        raise UsageError(f"--out takes PATH:DEST, not '{text}'", example)
    if dest.startswith("//"):
        raise UsageError(f"--out takes PATH:DEST, and {text} is a URL", example)
    if not os.path.lexists(os.path.join(scratch, path)):
        if set(path) & set("*?["):
            hint = f"choose from a directory: --out DIR:{dest} --include '{os.path.basename(path)}'"
            raise UsageError(
                f"--out {path} is a pattern, but PATH is a directory that COMMAND writes in", hint
            )
        if path.startswith("$"):
            hint = "PATH is relative to $LOCAL_SCRATCH"
            raise UsageError(f"--out {path} has a variable that the shell did not expand", hint)
    return path, dest


def _check_apart(specs: Sequence[OutputSpec]) -> None:
    dests = sorted(os.path.join(os.path.realpath(spec.shown_dest), "") for spec in specs)
    for outer, inner in itertools.pairwise(dests):
        if paths.is_within(inner, outer):
            hint = "their files could replace one another; give each a directory of its own, side by side"
            raise UsageError(f"two outputs would be saved in {outer.rstrip('/')}", hint)


def _job_outputs() -> list[str]:
    """The files that stderr and stdout are."""
    files = []
    for fd in (2, 1):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode):
                files.append(os.readlink(f"/proc/self/fd/{fd}"))
    return files
