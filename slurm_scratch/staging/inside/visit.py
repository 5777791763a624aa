"""Reaches the nodes of one of the user's running jobs, and goes on without those that are dead."""

import os
from collections.abc import Callable, Collection
from typing import Concatenate, ParamSpec, TypeVar

from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist, ids
from slurm_scratch.slurm.ids import QueuedJob
from slurm_scratch.slurm.job import Job
from slurm_scratch.staging.agents import launchers
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Message, W

P = ParamSpec("P")
R = TypeVar("R")

# Seconds after which a node that has fallen silent is given up.
_TIMEOUT = 15
_RUNNING = ("RUNNING", "SIGNALING", "RESIZING")


def running_job(text: str, nodelist: str | None = None) -> Job:
    """The job that is returned has only the nodes of `nodelist`, or of the component that `text` names."""
    wanted, text = ids.parse(text), text.strip()
    rows = ids.own_jobs(wanted.number)
    if wanted.tasks:
        rows = [row for row in rows if wanted.has_task(row.shown.partition("_")[2])]
    rows.sort(key=_component)
    chosen = [row for row in rows if wanted.component in (None, _component(row))]
    if not chosen:
        raise ScratchError(f"you have no running job {text}", f"if it has ended, see `scratch status {text}`")
    if not (running := [row for row in chosen if row.state in _RUNNING]):
        hint = f"`scratch status {text}` shows what there is of its results"
        raise ScratchError(f"job {text} is {chosen[0].state.lower()}, and not running", hint)
    if "+" in rows[0].shown:
        number = rows[0].shown.partition("+")[0]
    elif len(running) > 1:
        hint = f"name one, such as {running[0].shown}"
        raise UsageError(f"{len(running):,} tasks of the array {text} are running", hint)
    else:
        number, rows = str(running[0].number), running
    job = Job(number, tuple(tuple(hostlist.expand(row.nodes)) if row in running else () for row in rows))
    nodes = job.nodes if nodelist is None else hostlist.expand(nodelist)
    if not nodes or (others := [node for node in nodes if node not in job.nodes]):
        given = hostlist.fold(others) if nodes else f"'{nodelist}'"
        raise UsageError(f"job {text} is not on {given}", f"its nodes are {hostlist.fold(job.nodes)}")
    return _only(job, nodes)


def _component(row: QueuedJob) -> int:
    return int(row.shown.partition("+")[2] or 0)


def _only(job: Job, nodes: Collection[str]) -> Job:
    wanted = set(nodes)
    groups = (tuple(node for node in group if node in wanted) for group in job.groups)
    return Job(job.id, tuple(groups), is_part=True)


class _Srun(launchers.Srun):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.unreachable: set[str] = set()

    def start(self, first: Message, receive: launchers.Receive) -> None:
        def noting(node: str, message: Message) -> None:
            if message.get("is_unreachable"):
                self.unreachable.add(node)
            receive(node, message)

        super().start(first, noting)


class Visit:
    """Use as a context manager. A node that has failed is in `failures`, and is asked nothing more."""

    def __init__(self, job: Job) -> None:
        os.chdir("/")  # srun refuses to start in a directory that has been deleted.
        self.job, self.failures = job, dict[str, ScratchError]()
        self._start()

    def _start(self) -> None:
        job = _only(self.job, self.working)
        self._launcher = _Srun(job)
        self._agents = Agents(job, _TIMEOUT, launcher=self._launcher)

    def __enter__(self) -> "Visit":
        return self

    def __exit__(self, *_: object) -> None:
        self._agents.__exit__()

    @property
    def working(self) -> list[str]:
        return [node for node in self.job.nodes if node not in self.failures]

    def ask(self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> dict[str, R]:
        answers, failures = self._agents.on(self.working).try_call(method, *args, **kwargs)
        if dead := self._launcher.unreachable & failures.keys():
            # srun gives up the whole step if it cannot start one task.
            self._agents.__exit__()
            self.failures |= {node: failures[node] for node in dead}
            self._start()
            return self.ask(method, *args, **kwargs)
        self.failures |= failures
        return answers

    def ask_one(self, node: str, method: Callable[[W], R]) -> R | None:
        answers, failures = self._agents.on([node]).try_call(method)
        self.failures |= failures
        return answers.get(node)

    def error(self, nodes: Collection[str] | None = None) -> ScratchError:
        return self._agents.error({node: self.failures[node] for node in sorted(nodes or self.failures)})

    def require_all(self) -> None:
        if self.failures:
            raise self.error()
