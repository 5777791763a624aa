"""`scratch run`: stage in, run a command, and save its results however it ends."""

import collections
import contextlib
import itertools
import os
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from slurm_scratch import layout, location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import command as slurm_command
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import current_job
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter, SecondaryError
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.writer import NoSpace
from slurm_scratch.staging.run import events, here, inputs, journal, leftovers, signals
from slurm_scratch.staging.run.node import CommandWatcher, Registration
from slurm_scratch.staging.run.output import FinalSave, Output, messages
from slurm_scratch.staging.save import processes, resume
from slurm_scratch.staging.save.attempt import remove_tree
from slurm_scratch.staging.save.formats import Ending, Mode, Terms
from slurm_scratch.staging.save.passes import Passes, Pauser
from slurm_scratch.staging.save.spec import OutputSpec, output_spec
from slurm_scratch.staging.stage_in import background
from slurm_scratch.text import say

R = TypeVar("R")

NOT_SAVED = os.EX_IOERR
# So many outputs are saved to one filesystem at a time.
_AT_ONCE = 8
# Seconds for which an output's final save waits for a pass that another output may be holding up.
_PATIENCE = 2.0


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    inputs: inputs.Inputs
    outputs: Sequence[str] = ()
    every: float | None = None
    resume: bool = False
    # None if neither --mirror nor --no-mirror is given.
    mirror: bool | None = None
    here: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    per_node: bool = False
    on_success: bool = False

    @property
    def saves(self) -> bool:
        return bool(self.outputs or self.here)

    def check(self) -> None:
        of_saves = (
            self.every,
            self.resume,
            self.mirror is not None,
            self.on_success,
            self.include,
            self.exclude,
        )
        if any(of_saves) and not self.saves:
            raise UsageError(
                "--every, --resume, --mirror, --on-success, --include and --exclude need an --out, or --here"
            )
        if self.per_node and not self.here:
            raise UsageError("--per-node needs --here")
        if self.on_success and self.every:
            raise UsageError("--on-success saves nothing before COMMAND has ended, so it cannot have --every")


def run(request: Request, config: Config) -> int:
    """The exit status."""
    inputs.check(request.inputs, request.command, request.here)
    request.check()
    job = current_job()
    if request.here and job:
        here.check(request.command, len(job.nodes), request.per_node)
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
        self._token, self._pausers = os.urandom(6).hex(), agents.channel()
        self._outputs: list[Output] = []
        self._turns = collections.defaultdict[str, threading.Semaphore](lambda: threading.Semaphore(_AT_ONCE))
        self._can_rescue = self.has_unsaved = False
        self._cwd: str | None = None
        self._background: background.Background | None = None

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
                self._each(lambda output: output.tidy(has_succeeded=False))
                raise
            if not (self._outputs or self._background):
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

        results = parallel.unordered(guarded, self._outputs, len(self._outputs))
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
            agents.call(CommandWatcher.expect, self._token)
            self._pausers.call(Pauser.expect, self._token)
            self._each(lambda output: output.begin(os.environ))
            self._each(lambda output: output.settle(self._outputs))
            self._each(Output.conclude_claim)
        if request.here:
            variables = self._stage_here(self._outputs[0])
        else:
            if request.inputs.background:
                specs = (output.spec for output in self._outputs)
                places = [background.Output(spec.full_path, paths.common_part(spec.dest)) for spec in specs]
                self._background = background.Background(agents, places)
            variables = inputs.stage(
                agents, self._scratch, self._config, request.inputs, background=self._background
            )
        # In one order for all runs, as each takes a lock; and a PATH before those that are inside it.
        for output in sorted(self._outputs[request.here :], key=lambda output: output.spec.path):
            if output.open() and request.resume:
                output.resume(self._config, request.inputs.options.via)
        self._each(Output.ready)
        base = {name: value for name, value in os.environ.items() if name != "SCRATCH_IN"}
        tokens = " ".join([*base.get(processes.VARIABLE, "").split()[-8:], self._token])
        return slurm_command.environment(
            {"LOCAL_SCRATCH": self._scratch, processes.VARIABLE: tokens, **variables}, base
        )

    def _stage_here(self, output: Output) -> dict[str, str]:
        """Returns the variables to set for COMMAND."""
        agents, given, spec = self._agents, self._request.inputs, output.spec
        agents.call(here.Copy.clear, spec.scratch)
        variables = inputs.stage(
            agents, spec.scratch, self._config, given, lambda source: here.place_of(source, spec)
        )
        output.open()
        unwanted = [
            *_job_outputs(),
            *([os.path.realpath(os.path.expanduser(given.env))] if given.env else []),
        ]
        left_out = [
            resume.pattern_for(path, spec.dest)
            for path in unwanted
            if paths.is_within(os.path.dirname(path), spec.dest)
        ]
        try:
            if self._request.resume or not given.texts:
                brought = output.bring(self._config, given.options, ["/slurm-*.out", *left_out])
        except (Changed, NoSpace) as error:
            error.hint = here.NARROW
            raise
        if self._request.resume:
            output.tell_of_resume(brought)
        directories = (
            agents.here("listing directories", lambda: here.subdirectories(spec.dest)) if given.texts else []
        )
        output.agents.call(here.Copy.adopt, directories)
        # From a salloc shell on a login host, only srun's tasks can be in the copy.
        self._cwd = spec.full_path if os.path.isdir(spec.full_path) else None
        return variables | {"PWD" if self._cwd else "SLURM_REMOTE_CWD": spec.full_path}

    def _read_outputs(self) -> list[Output]:
        request, root = self._request, self._config.root
        terms = Terms(
            Mode.WHOLE if request.every or request.resume else Mode.PLAIN,
            resumes=request.resume,
            mirrors=request.mirror is not False,
            needs_success=request.on_success,
            run=self._token,
        )
        outputs = []
        if request.here:
            spec = here.output(root, self._scratch, request.inputs, request.include, request.exclude)
            own = replace(terms, is_here=True, lists_results=bool(request.inputs.texts))
            outputs.append(Output(self._agents, spec, own))
        for text in request.outputs:
            path, dest = _split(text, self._scratch)
            self._agents.meter.advance(0, dest)
            spec = output_spec(root, self._scratch, path, dest, request.include, request.exclude)
            outputs.append(Output(self._agents, spec, terms, dest))
        _check_apart([output.spec for output in outputs])
        return outputs

    def _register(self) -> None:
        if not self._outputs:
            return
        job, is_enabled = self._agents.job, self._config.rescue.enabled
        job_dir = location.own_dir(self._config)
        other_names = (layout.short_dir(os.path.normpath(f"{job_dir}/../../.."), job.id),) if job else ()
        registration = Registration(job_dir, next(iter(_job_outputs()), ""), other_names)
        without = self._each(lambda output: output.register(registration, is_enabled))[0]
        self.has_unsaved = True
        self._can_rescue = is_enabled and without != self._agents.nodes
        for output in self._outputs:
            events.started(output.save, job, without if self._can_rescue else self._agents.nodes)
        if job and without:
            say(f"{hostlist.fold(without)}: {job_dir} does not exist, so no results can be rescued")

    def _run_command(self, env: Mapping[str, str], caught: signals.Caught) -> int:
        every, command = self._request.every, processes.Command(self._token, processes.now())
        passes = Passes(self._pausers, [output.save for output in self._outputs], every or 0)
        saving: list[threading.Thread] = []

        def has_started() -> None:
            saving.extend([parallel.spawn(self._keep_saving, passes, every)] if every else [])

        if self._background:
            self._background.start()
        try:
            status = signals.run(self._request.command, env, caught, self._cwd, has_started)
        except signals.CannotStart as error:
            say(str(error))
            status = error.exit_status
        passes.ended.set()
        if self._background and (failure := self._background.close(has_succeeded=not status)):
            say(str(failure), failure.hint)
            status = status or failure.exit_status
        if not self._outputs:
            return status
        if not self._agents.job:  # With no node to rescue them, the results just stay where they are.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        left = self._await_leftovers(command, has_failed=status != 0)
        if left.processes and not left.writing:
            say("COMMAND has left processes running; what they write from now on is not saved")
        ending = Ending.FAILED if status or left.writing else Ending.SUCCEEDED
        keeps_notes = bool(left.writing or (left.processes and status and self._can_rescue))
        for thread in saving:
            thread.join(_PATIENCE if len(self._outputs) > 1 else None)

        def finish(output: Output) -> FinalSave:
            with passes.taken_over(output.save):
                return output.finish(ending, keeps_notes, self._can_rescue)

        results = self._each(finish)
        is_saved = self._conclude(results, left.writing)
        if not self.has_unsaved:
            self._each(lambda output: output.tidy(has_succeeded=is_saved and not status))
        return status if is_saved else status or NOT_SAVED

    def _keep_saving(self, passes: Passes, every: float) -> None:
        while not passes.ended.wait(every):
            try:
                for output in self._outputs if passes.save() else ():
                    events.saved_meanwhile(output.save)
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

    def _await_leftovers(self, command: processes.Command, has_failed: bool) -> leftovers.Leftovers:
        agents, directories = self._agents, [output.spec.full_path for output in self._outputs]
        found: list[leftovers.Leftovers] = []

        def on_this_host() -> None:
            found.append(leftovers.wait(command, directories, has_failed, Meter()))

        beside = None if agents.is_in_process else on_this_host
        waited = agents.on(beside=beside).attempt(CommandWatcher.wait, directories, has_failed)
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
