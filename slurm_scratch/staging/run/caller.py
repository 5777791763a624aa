"""`scratch run`: stage in, run a command, and save its results however it ends."""

import contextlib
import os
import signal
import tempfile

from msgspec.structs import replace

from slurm_scratch import location
from slurm_scratch.config import Config
from slurm_scratch.slurm import command as slurm_command
from slurm_scratch.slurm.job import current_job
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.run import fixed_path, here, inputs, journal, leftovers, misplaced, signals
from slurm_scratch.staging.run.launch import Launch
from slurm_scratch.staging.run.node import CommandWatcher
from slurm_scratch.staging.run.output import Output
from slurm_scratch.staging.run.outputs import Outputs
from slurm_scratch.staging.run.request import Request, check_apart, split_output
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.attempt import remove_tree
from slurm_scratch.staging.save.spec import output_spec
from slurm_scratch.staging.stage_in import background
from slurm_scratch.text import say

NOT_SAVED = os.EX_IOERR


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
    if request.needs_fixed_path:
        scratch = fixed_path.make_temporary(request.first_dest(), request.resume)
    else:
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
        self._token = os.urandom(6).hex()
        self._outputs = Outputs(agents, [], None)
        self._background: background.Background | None = None

    @property
    def has_unsaved(self) -> bool:
        return self._outputs.has_unsaved

    def run(self) -> int:
        return self._run_and_save() if self._request.saves else self._run_only()

    def _run_only(self) -> int:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._agents)
            launch = Launch(self._scratch, self._scratch, self._token, self._stage_inputs())
            if not self._background:
                stack.close()  # Nothing is left for the agents to do, and swait would wait for their step.
            return self._run_command(launch, stack.enter_context(signals.signals_caught()))

    def _run_and_save(self) -> int:
        with contextlib.ExitStack() as stack:
            stack.callback(journal.flush)
            stack.enter_context(self._agents)
            try:
                self._outputs = self._read_outputs()
                real, other_names = self._name_directory()
                launch = self._prepare(real)
                caught = stack.enter_context(signals.signals_caught())
                self._outputs.register(self._config, other_names)
            except BaseException:
                self._outputs.withdraw()
                raise
            command = processes.Command(self._token, processes.now())
            status = self._run_command(launch, caught)
            is_saved = self._save(command, has_failed=status != 0)
            return status if is_saved else status or NOT_SAVED

    def _read_outputs(self) -> Outputs:
        agents, request, root, outputs = self._agents, self._request, self._config.root, []
        terms = request.terms(self._token)
        if request.here:
            own = replace(terms, is_here=True, lists_results=bool(request.inputs.texts))
            outputs.append(Output(agents, here.output(agents, root, self._scratch, request), own))

        def read() -> None:
            for text in request.outputs:
                path, dest = split_output(text, self._scratch)
                agents.meter.advance(0, dest)
                spec = output_spec(root, self._scratch, path, dest, request.include, request.exclude)
                outputs.append(Output(agents, spec, terms, dest))
            check_apart([output.spec for output in outputs])

        agents.here("reading the outputs' paths", read)
        return Outputs(agents, outputs, request.every)

    def _name_directory(self) -> tuple[str, list[str]]:
        """The path of scratch for COMMAND, and all that the job's directory is called besides its own."""
        agents, request, real = self._agents, self._request, self._scratch
        if not agents.job:
            return real, []
        job_dir = location.own_dir(self._config)
        names = set(agents.call(fixed_path.Renamer.enter, job_dir).values())
        if request.needs_fixed_path and self._scratch == job_dir:
            dest = agents.here("reading the outputs' paths", lambda: request.first_dest(job_dir))
            names.add(real := fixed_path.take(agents, job_dir, dest, request.resume))
        return real, sorted(names - {job_dir})

    def _prepare(self, real: str) -> Launch:
        agents, request, directory = self._agents, self._request, ""
        slurm_command.warn_of_swait(request.command)
        agents.call(CommandWatcher.expect, self._token)
        self._outputs.claim(self._token)
        if request.here:
            copy = next(iter(self._outputs))
            variables, directory = here.stage(agents, copy, self._config, request), copy.spec.full_path
        else:
            variables = self._stage_inputs()
        self._outputs.open(self._config, request.inputs.options.via)
        agents.call(misplaced.Finder.begin, bool(self._background))
        if request.here:
            agents.call(here.Place.keep)
        return Launch(self._scratch, real, self._token, variables, directory)

    def _stage_inputs(self) -> dict[str, str]:
        """Returns the variables to set for COMMAND."""
        agents, given = self._agents, self._request.inputs
        if given.background:
            specs = (output.spec for output in self._outputs)
            places = [background.Output(spec.full_path, paths.common_part(spec.dest)) for spec in specs]
            self._background = background.Background(agents, places)
        return inputs.stage(agents, self._scratch, self._config, given, background=self._background)

    def _run_command(self, launch: Launch, caught: signals.Caught) -> int:
        if self._background:
            self._background.start()
        status = launch.run(self._request.command, caught, self._outputs.start_saving)
        self._outputs.stop_saving()
        if self._background and (failure := self._background.close(has_succeeded=not status)):
            say(str(failure), failure.hint)
            return status or failure.exit_status
        return status

    def _save(self, command: processes.Command, has_failed: bool) -> bool:
        """True if everything is saved."""
        agents, directories = self._agents, [output.spec.full_path for output in self._outputs]
        if not agents.job:  # With no node to rescue them, the results just stay where they are.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        left = self._await_leftovers(command, directories, has_failed)
        if left.processes and not left.writing:
            say("COMMAND has left processes running; what they write from now on is not saved")
        is_saved = self._outputs.finish(has_failed, left)
        if not self.has_unsaved and any(output.has_stayed_empty for output in self._outputs):
            is_temporary = bool(agents.job) or not os.environ.get("LOCAL_SCRATCH")
            misplaced.tell(agents, self._scratch, directories, is_temporary)
        return is_saved

    def _await_leftovers(
        self, command: processes.Command, directories: list[str], has_failed: bool
    ) -> leftovers.Leftovers:
        found: list[leftovers.Leftovers] = []

        def on_this_host() -> None:
            found.append(leftovers.wait(command, directories, has_failed, Meter()))

        beside = None if self._agents.is_in_process else on_this_host
        waited = self._agents.on(beside=beside).attempt(CommandWatcher.wait, directories, has_failed)
        found += [*waited[0].values(), leftovers.Leftovers()]
        return max(found, key=lambda left: (bool(left.writing), left.processes))
