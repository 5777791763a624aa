"""The side of `scratch run` that is the user's command. It takes the steps of a run in their order."""

import contextlib
import os
import signal
import tempfile
import time

from msgspec.structs import replace

from slurm_scratch import location
from slurm_scratch.config import Config
from slurm_scratch.slurm import command as slurm_command
from slurm_scratch.slurm.job import current_job
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.run import (
    due,
    earlier,
    fixed_path,
    here,
    inputs,
    journal,
    leftovers,
    misplaced,
    ranks,
    signals,
)
from slurm_scratch.staging.run.launch import Launch
from slurm_scratch.staging.run.node import CommandWatcher
from slurm_scratch.staging.run.output import Output
from slurm_scratch.staging.run.outputs import Outputs
from slurm_scratch.staging.run.request import NOT_SAVED, Request, check_apart, split_output
from slurm_scratch.staging.run.time_limit import UNFINISHED, TimeLimit
from slurm_scratch.staging.save import processes
from slurm_scratch.staging.save.attempt import remove_tree
from slurm_scratch.staging.save.spec import output_spec
from slurm_scratch.staging.stage_in import background
from slurm_scratch.text import say


def run(request: Request, config: Config) -> int:
    """Returns the exit status of `scratch run`."""
    request.check()
    due.await_rescues(inputs.places(request.inputs), config)
    inputs.check(request.inputs, request.command, request.here)
    job = current_job()
    if job:
        scratch = str(location.job_dir(config))
        if key := ranks.key_for(request, scratch):
            rank = ranks.meet(request, config, job, scratch, key)
            if isinstance(rank, ranks.Follower):
                return rank.run(config, job)
            return Run(request, config, rank.agents, scratch, rank).run()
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
    def __init__(
        self,
        request: Request,
        config: Config,
        agents: Agents,
        scratch: str,
        leader: ranks.Leader | None = None,
    ) -> None:
        self._request, self._config, self._agents, self._scratch = request, config, agents, scratch
        self._token, self._leader = os.urandom(6).hex(), leader
        self._limit: TimeLimit | None = None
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
            status, _ = self._run_command(launch, stack.enter_context(signals.signals_caught()))
            return status

    def _run_and_save(self) -> int:
        job, request = self._agents.job, self._request
        with contextlib.ExitStack() as stack:
            stack.callback(journal.flush)
            stack.enter_context(self._agents)
            if self._leader:
                stack.enter_context(self._leader)
            if job and request.requeue:
                self._limit = stack.enter_context(
                    TimeLimit(self._agents, job.id, self._scratch, request.grace)
                )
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
            status, has_failed = self._run_command(launch, caught)
            is_saved = self._save(command, has_failed)
            outcome = self._conclude(is_saved, has_failed, caught)
            if self._leader:
                self._leader.status = outcome
            return status or outcome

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
        """Returns the path of scratch for COMMAND, and the other names that the job's directory has."""
        agents, request, real = self._agents, self._request, self._scratch
        if not agents.job:
            return real, []
        job_dir = location.own_dir(self._config)
        names = set(agents.call(fixed_path.Renamer.enter, job_dir).values())
        if request.needs_fixed_path and self._scratch == job_dir:
            dest = agents.here("reading the outputs' paths", lambda: request.first_dest(job_dir))
            real = fixed_path.take(agents, job_dir, dest, request.resume)
            names.add(real)
        return real, sorted(names - {job_dir})

    def _prepare(self, real: str) -> Launch:
        agents, request, directory = self._agents, self._request, ""
        slurm_command.warn_of_swait(request.command)
        agents.call(CommandWatcher.expect, self._token)
        if job_dir := location.own_dir(self._config):
            earlier.rescue(agents, job_dir, [output.spec for output in self._outputs])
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

    def _run_command(self, launch: Launch, caught: signals.Caught) -> tuple[int, bool]:
        """Returns COMMAND's exit status, and whether COMMAND has failed in any rank."""
        leader, limit, background = self._leader, self._limit, self._background
        if background:
            background.start()
        if leader:
            leader.admit(launch)
        if limit:
            limit.watch(lambda: self._outputs.longest_save, lambda number: self._signal(caught, number))
        status = launch.run(self._request.command, caught, self._outputs.start_saving)
        has_other_failed = leader.wait(status) if leader else False
        has_failed = has_other_failed or status != 0
        self._outputs.stop_saving()
        # Once COMMAND has been warned, what it leaves running must be killed in time too.
        if limit and not limit.has_warned:
            limit.stop()
        has_time = not (caught.has_had_term or (limit and limit.has_warned))
        if background and (failure := background.close(has_succeeded=has_time and not has_failed)):
            say(str(failure), failure.hint)
            return status or failure.exit_status, True
        return status, has_failed

    def _signal(self, caught: signals.Caught, number: int) -> None:
        """Gives the time limit's signal to COMMAND, in every rank."""
        if self._leader:
            self._leader.signal(number)
        caught.give(number)
        if number == signal.SIGKILL:
            time.sleep(1)  # An srun must still be there to lead to its tasks.
            self._agents.channel().on().try_call(CommandWatcher.kill, self._token)

    def _conclude(self, is_saved: bool, has_failed: bool, caught: signals.Caught) -> int:
        """Tidies DEST, and requeues unfinished work. Returns the status for a COMMAND that exited with 0."""
        is_unfinished = bool(self._limit and self._limit.has_warned)
        self._outputs.tidy(has_succeeded=is_saved and not (has_failed or is_unfinished))
        if self._limit and is_unfinished:
            journal.flush()
            has_changed = any(output.save.has_saved for output in self._outputs)
            self._limit.try_requeue(is_saved, has_changed, caught)
        if not is_saved:
            return NOT_SAVED
        return UNFINISHED if is_unfinished else 0

    def _save(self, command: processes.Command, has_failed: bool) -> bool:
        """Makes the final saves, and returns whether everything is saved."""
        agents, directories = self._agents, [output.spec.full_path for output in self._outputs]
        if not agents.job:  # With no node to rescue them, the results just stay where they are.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        left = self._await_leftovers(command, directories, has_failed)
        if self._limit:
            self._limit.stop()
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
            found.append(leftovers.wait(command, self._scratch, directories, has_failed, Meter()))

        # The caller may be on a login host. A rank is on a node, whose agent looks.
        beside = None if self._agents.is_in_process or self._leader else on_this_host
        nodes = self._agents.on(beside=beside)
        on_nodes, _ = nodes.try_call(CommandWatcher.wait, self._scratch, directories, has_failed)
        found += [*on_nodes.values(), leftovers.Leftovers()]
        return max(found, key=lambda left: (bool(left.writing), left.is_in_scratch, left.processes))
