"""Calls a worker's method on all of a job's nodes at once, and turns what goes wrong into one error."""

import itertools
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import Job, node_name
from slurm_scratch.slurm.step import Message, Step
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import server as agent
from slurm_scratch.staging.agents.protocol import Meter, NodeContext, SecondaryError, Stopped, W

P = ParamSpec("P")
R = TypeVar("R")

_SILENCE = 30.0
_CALLER = ""


def folded(failures: Mapping[str, ScratchError], name_nodes: bool = True) -> ScratchError:
    """One error for all, without those that only follow from another."""
    causes = {
        node: error for node, error in failures.items() if not isinstance(error, SecondaryError)
    } or failures
    if _CALLER in causes or not name_nodes:
        return causes.get(_CALLER) or next(iter(causes.values()))
    hint = next(filter(None, (error.hint for error in causes.values())), None)
    return ScratchError(hostlist.fold_messages({node: str(error) for node, error in causes.items()}), hint)


class Agents:
    """Use as a context manager. With one node that is this one, or no job, it all runs in this process,
    unless `outlive` asks for agents, which go on when this process is killed."""

    def __init__(self, job: Job | None, stall_timeout: float, *, outlive: bool = False) -> None:
        self.job, self._stall_timeout = job, stall_timeout
        self.nodes = job.nodes if job else [node_name()]
        is_here = not job or (self.nodes == [node_name()] and not outlive)
        self.local = NodeContext(self.nodes[0]) if is_here else None
        # The caller's own work, such as reading a source for the nodes.
        self.meter = Meter()
        self.lost: dict[str, ScratchError] = {}
        self._step: Step | None = None
        self._inbox: queue.SimpleQueue[tuple[str, Message]] = queue.SimpleQueue()
        self._beats: dict[str, tuple[int, int, str]] = {}
        self._silence = dict.fromkeys(self.nodes, 0.0)
        self._ids = itertools.count()
        # The id of the last call that each node was given, and of the last that it answered.
        self._asked: dict[str, int] = {}
        self._answered: dict[str, int | None] = {}

    def __enter__(self) -> "Agents":
        return self

    def __exit__(self, *_: object) -> None:
        self.meter.stopped = True
        if self.local:
            self.local.close()
        elif self._step:
            self._step.send({"goodbye": True})
            self._step.close(1 if self.lost else 5)

    def start(self) -> None:
        """Agents take a moment to start, which the caller can spend on something else."""
        if self.job and not self.local and not self._step:
            self._step = Step(self.job, agent.__name__, self._receive)

    def _receive(self, node: str, message: Message) -> None:
        self._silence[node] = 0
        if "beat" in message:
            self._beats[node] = message["beat"]
        else:
            self._answered[node] = message.get("id")
            self._inbox.put((node, message))

    def readmit(self) -> None:
        """Take back the nodes that were given up as stuck, and have answered after all."""
        for node in list(self.lost):
            if self._answered.get(node) == self._asked.get(node, -1):
                del self.lost[node]

    def bytes_done(self) -> int:
        return self.local.meter.bytes if self.local else sum(beat[0] for beat in list(self._beats.values()))

    def on(self, nodes: Sequence[str] | None = None, beside: Callable[[], None] | None = None) -> "Call":
        """The nodes for a call, if not all, and what the caller does meanwhile."""
        return Call(self, nodes, beside)

    def call(self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> dict[str, R]:
        return self.on().call(method, *args, **kwargs)

    def error(self, failures: Mapping[str, ScratchError]) -> ScratchError:
        return folded(failures, name_nodes=self.job is not None)

    def run(
        self, call: "Call", method: Callable[..., R], arguments: Sequence[Any], patient: bool
    ) -> tuple[dict[str, R], dict[str, ScratchError]]:
        nodes = self.nodes if call.nodes is None else call.nodes
        target = [method.__module__, *method.__qualname__.split(".")]
        if not nodes:
            return {}, {}
        if self.local:
            try:
                return {nodes[0]: agent.bound(self.local, target)(*arguments)}, {}
            except (ScratchError, OSError, Stopped) as error:
                return {}, {nodes[0]: agent.as_failure(error)}
        self.start()
        assert self._step
        number = next(self._ids)
        # A lost node may still be at an earlier call, which a new one would disturb.
        if live := [node for node in nodes if node not in self.lost]:
            self._asked.update(dict.fromkeys(live, number))
            chosen = live if self.lost else call.nodes
            self._step.send({"id": number, "call": target, "arguments": arguments, "nodes": chosen})
        if call.beside:
            parallel.spawn(self._run_beside, call.beside, number)
        results, failures = self._gather({*nodes, *[_CALLER] * bool(call.beside)}, number, patient)
        in_order = {node: failures[node] for node in (_CALLER, *nodes) if node in failures}
        return {node: results[node] for node in nodes if node in results}, in_order

    def _run_beside(self, work: Callable[[], None], number: int) -> None:
        try:
            work()
            self._inbox.put((_CALLER, {"id": number, "result": None}))
        except Exception as error:
            self._inbox.put((_CALLER, {"id": number, "failure": agent.as_failure(error)}))

    def _gather(self, waiting: set[str], number: int, patient: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        results: dict[str, Any] = {}
        failures: dict[str, ScratchError] = {}
        deadline = float("inf")
        messages = self._messages(waiting)
        while True:
            failures.update({node: error for node, error in self.lost.items() if node in waiting})
            waiting.difference_update(failures)
            if failures and not patient:
                # Wait a moment for nodes that fail alike, and longer if the cause is still unknown.
                known = not all(isinstance(error, SecondaryError) for error in failures.values())
                deadline = min(deadline, time.monotonic() + (0.5 if known else 5))
            if not waiting or time.monotonic() > deadline:
                return results, failures
            node, message = next(messages)
            if "lost" in message:
                self._lose(node, message["lost"])
            elif message.get("id") == number and node in waiting:
                waiting.remove(node)
                if "result" in message:
                    results[node] = message["result"]
                else:
                    kind = SecondaryError if message.get("is_secondary") else ScratchError
                    failures[node] = message.get("failure") or kind(message["error"], message["hint"])

    def _messages(self, waiting: set[str]) -> Iterator[tuple[str, Message]]:
        """What arrives, or an empty message now and then. Time is counted in these waits and not by
        the clock, so that a suspended job is not taken for a stalled one."""
        stalled, steps, wait = 0.0, -1, 0.1
        while True:
            try:
                yield self._inbox.get(timeout=wait)
                continue
            except queue.Empty:
                before, steps = steps, self.meter.steps + sum(beat[1] for beat in list(self._beats.values()))
                stalled = stalled + wait if steps == before else 0
            for node in waiting - {_CALLER}:
                self._silence[node] += wait
                # An agent's first word waits for the scheduler, prologs and a cold start of Python.
                limit = min(_SILENCE, self._stall_timeout) if node in self._beats else 600
                if self._silence[node] > limit + 2 * agent.BEAT:
                    self._lose(node, f"the agent gave no sign of life for {limit:g}s")
            if stalled > self._stall_timeout + 4 * agent.BEAT and waiting - {_CALLER} <= self._beats.keys():
                for node in waiting:
                    self._lose(node, f"nothing has moved for {self._stall_timeout:g}s")
            yield _CALLER, {}

    def _lose(self, node: str, why: str) -> None:
        # An agent may not have said where it was. In a stage-in, the sender is near the same file.
        file = self._beats.get(node, (0, 0, ""))[2] or self.meter.file
        kind = SecondaryError if node == _CALLER else ScratchError
        self.lost.setdefault(node, kind(f"{why}, at {file}" if file else why))


class Call:
    def __init__(
        self, agents: Agents, nodes: Sequence[str] | None, beside: Callable[[], None] | None
    ) -> None:
        self.agents, self.nodes, self.beside = agents, nodes, beside

    def call(self, method: Callable[Concatenate[W, P], R], *args: P.args, **_: P.kwargs) -> dict[str, R]:
        """Each node's result. The first failure ends it. Arguments and results travel as JSON."""
        results, failures = self.agents.run(self, method, args, patient=False)
        if failures:
            raise self.agents.error(failures)
        return results

    def attempt(
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **_: P.kwargs
    ) -> tuple[dict[str, R], dict[str, ScratchError]]:
        """The results and the failures, when every node has one or the other."""
        return self.agents.run(self, method, args, patient=True)
