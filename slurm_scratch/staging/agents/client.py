"""Calls a worker's method on all of a job's nodes at once, and turns what goes wrong into one error."""

import copy
import inspect
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import Job, node_name
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import codec, launchers
from slurm_scratch.staging.agents.connection import CallId, Connection
from slurm_scratch.staging.agents.protocol import (
    BEAT,
    Message,
    Meter,
    NodeContext,
    Progress,
    SecondaryError,
    W,
    Worker,
    as_failure,
)
from slurm_scratch.staging.agents.server import traced
from slurm_scratch.text import say
from slurm_scratch.units import format_duration

P = ParamSpec("P")
R = TypeVar("R")

# An agent beats whatever its work is waiting for, so one that is silent for this long is taken for dead.
_SILENCE = 30.0
# An agent's first word waits for the scheduler, prologs and a cold start of Python.
_FIRST_WORD = 600.0
_TICK = 0.1
# Stands among the names of nodes for the caller's own work.
_CALLER = ""


class _Stuck(NamedTuple):
    """The call in which a node was given up, and why."""

    call_id: CallId
    error: ScratchError


class Agents:
    """Use as a context manager, from one thread at a time. Any other thread needs a `channel` of its own.

    With one node that is this one, or no job, the agent is in this process, unless `outlive` asks for one
    that goes on when this process is killed. A call in which nothing moves draws a warning after
    `warn_after` seconds, and fails after `stall_timeout`."""

    def __init__(
        self,
        job: Job | None,
        stall_timeout: float,
        *,
        outlive: bool = False,
        warn_after: float = 120,
        launcher: launchers.Launcher | None = None,
    ) -> None:
        if not launcher:
            is_remote = job and (outlive or job.nodes != [node_name()])
            launcher = launchers.Srun(job) if job and is_remote else launchers.InProcess(node_name())
        self.job, self.nodes, self._connection = job, launcher.nodes, Connection(launcher)
        self.is_in_process = isinstance(launcher, launchers.InProcess)
        self.is_on_this_host = not isinstance(launcher, launchers.Srun)
        self._stall_timeout, self._warn_after = stall_timeout, warn_after
        self._open_channel()

    def _open_channel(self) -> None:
        self._channel, self._inbox = self._connection.open_channel()
        self._progress = self._connection.progress[self._channel]
        # The caller's own work, such as reading a source for the nodes.
        self.meter = Meter()
        # A node that is stuck in a call gets no other until it has answered that one.
        self._stuck: dict[str, _Stuck] = {}

    def channel(self) -> "Agents":
        """The same agents with workers of their own, whose calls neither wait for nor stall with ours."""
        other = copy.copy(self)
        other._open_channel()
        return other

    def only(self, nodes: Sequence[str]) -> "Agents":
        """A channel to some of the nodes."""
        other = self.channel()
        other.nodes = list(nodes)
        return other

    def __enter__(self) -> "Agents":
        return self

    def __exit__(self, *_: object) -> None:
        self.meter.stopped = True
        self._connection.close(1 if self.lost else 5)

    def start(self, expected: type[Worker]) -> None:
        """Have the agents start and import a worker, while the caller does something else."""
        self._connection.start(codec.name_of(expected))

    @property
    def lost(self) -> dict[str, ScratchError]:
        return {node: stuck.error for node, stuck in self._stuck.items()} | self._connection.lost

    @property
    def has_lost_for_good(self) -> bool:
        """Whether some agent will never answer again. One that is only stuck may come back."""
        return bool(self._connection.lost)

    @property
    def is_stalled(self) -> bool:
        """Whether some node's work was given up as stalled."""
        return bool(self._stuck)

    @property
    def is_stuck_here(self) -> bool:
        """Whether the caller's own work was given up as stalled."""
        return _CALLER in self._stuck

    def in_process(self) -> NodeContext:
        """The workers themselves, for data that need not be encoded. One call must have been made."""
        launcher = self._connection.launcher
        assert isinstance(launcher, launchers.InProcess)
        return launcher.agent.channels[self._channel]

    def bytes_done(self) -> int:
        return sum(progress.bytes for progress in list(self._progress.values()))

    def files_done(self) -> int:
        return sum(progress.files for progress in list(self._progress.values()))

    def on(self, nodes: Sequence[str] | None = None, beside: Callable[[], object] | None = None) -> "Call":
        """The nodes for a call, if not all, and what the caller does meanwhile."""
        return Call(self, self.nodes if nodes is None else nodes, beside)

    def call(self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> dict[str, R]:
        return self.on().call(method, *args, **kwargs)

    def here(self, step: str, work: Callable[[], R]) -> R:
        """Run work of the caller's own that may hang on a file server. It must advance `meter` as it goes."""
        call_id = self._connection.new_call(self._channel)
        parallel.spawn(self._run_here, step, work, call_id)
        results, failures = self._gather({_CALLER}, call_id, patient=True)
        if failures:
            raise failures[_CALLER]
        result: R = results[_CALLER]
        return result

    def error(self, failures: Mapping[str, ScratchError]) -> ScratchError:
        """One error for all, without those that only follow from another."""
        causes = {node: error for node, error in failures.items() if not isinstance(error, SecondaryError)}
        causes = causes or dict(failures)
        if _CALLER in causes or not (self.job or len(self.nodes) > 1):
            return causes.get(_CALLER) or next(iter(causes.values()))
        hint = next(filter(None, (error.hint for error in causes.values())), None)
        text = hostlist.fold_messages({node: str(why) for node, why in causes.items()})
        first, *others = causes.values()
        if all(type(other) is type(first) for other in others):
            return codec.reworded(type(first), text, vars(first) | {"hint": hint})
        return ScratchError(text, hint)

    def _run(
        self, call: "Call", method: Callable[..., R], arguments: Mapping[str, object], patient: bool
    ) -> tuple[dict[str, R], dict[str, ScratchError]]:
        if not call.nodes:
            return {}, {}
        self._await_greetings(call.nodes)
        call_id, lost = self._connection.new_call(self._channel), self.lost
        if live := [node for node in call.nodes if node not in lost]:
            if debug.is_on:
                debug.trace(f"calling {method.__qualname__} on {hostlist.fold(live)}")
            message = {"id": call_id, "channel": self._channel, "call": codec.name_of(method)}
            is_for_all = live == self._connection.launcher.nodes
            message |= {"nodes": None if is_for_all else live, "arguments": codec.encode(arguments)}
            self._connection.launcher.send(message)
        waiting = set(call.nodes)
        if call.beside:
            step = f"the caller's part of {method.__qualname__}"
            parallel.spawn(self._run_here, step, call.beside, call_id)
            waiting.add(_CALLER)
        results, failures = self._gather(waiting, call_id, patient)
        kind = codec.annotations(method)["return"]
        return (
            {node: codec.decode(kind, results.pop(node)) for node in call.nodes if node in results},
            {node: failures[node] for node in (_CALLER, *call.nodes) if node in failures},
        )

    def _await_greetings(self, nodes: Sequence[str]) -> None:
        """No call goes to an agent before it has shown that it is of this release."""
        connection, waited = self._connection, 0.0
        connection.start()
        while not self._inbox.empty():
            self._take(*self._inbox.get())
        while late := set(nodes) - connection.greeted - connection.lost.keys():
            try:
                self._take(*self._inbox.get(timeout=_TICK))
            except queue.Empty:
                waited += _TICK
                if waited - _TICK < _SILENCE <= waited and not self._channel:
                    say(f"still waiting for Slurm to start our step on {hostlist.fold(sorted(late))}")
            if waited > _FIRST_WORD:
                connection.lost.update({node: _silent_for(_FIRST_WORD) for node in late})

    def _take(self, node: str, message: Message) -> CallId | None:
        """Returns the call that a message answers, if any. A node that was stuck in it is free again."""
        call_id = CallId(*message["id"]) if "id" in message else None
        if node in self._stuck and self._stuck[node].call_id == call_id:
            del self._stuck[node]
        return call_id

    def _run_here(self, step: str, work: Callable[[], object], call_id: CallId) -> None:
        try:
            with traced(step, self.meter):
                outcome = {"result": work()}
        except Exception as error:
            outcome = {"failure": as_failure(error)}
        self._inbox.put((_CALLER, {"id": call_id, **outcome}))

    def _gather(
        self, waiting: set[str], call_id: CallId, patient: bool
    ) -> tuple[dict[str, Any], dict[str, ScratchError]]:
        results: dict[str, Any] = {}
        failures: dict[str, ScratchError] = {}
        deadline = float("inf")
        messages = self._messages(waiting, call_id)
        if _CALLER in waiting:
            self._stuck.pop(_CALLER, None)
        while True:
            for node, why in self.lost.items():
                if node in waiting:
                    failures[node] = self._with_file(node, why)
            waiting.difference_update(failures)
            if failures and not patient:
                # Wait a moment for nodes that fail alike, and longer if the cause is still unknown.
                known = not all(isinstance(error, SecondaryError) for error in failures.values())
                deadline = min(deadline, time.monotonic() + (0.5 if known else 5))
            if not waiting or time.monotonic() > deadline:
                return results, failures
            node, message = next(messages)
            if self._take(node, message) == call_id and node in waiting:
                waiting.remove(node)
                if "result" in message:
                    results[node] = message["result"]
                else:
                    failures[node] = message.get("failure") or codec.decode_error(message["error"])

    def _messages(self, waiting: set[str], call_id: CallId) -> Iterator[tuple[str, Message]]:
        """Yields what arrives, and an empty message for each tick in which nothing does. Time is counted in
        ticks and not by the clock, so that a suspended job is not taken for a stalled one."""
        ticks, last_steps, moved_at = 0, -1, 0
        # For each node: how many messages it has sent, and the tick at which that last changed.
        heard: dict[str, int] = {}
        heard_at: dict[str, int] = {}
        limit = min(_SILENCE, self._stall_timeout)
        while True:
            try:
                yield self._inbox.get(timeout=_TICK)
                continue
            except queue.Empty:
                ticks += 1
            for node in waiting - {_CALLER}:
                if heard.get(node) != (count := self._connection.heard[node]):
                    heard[node], heard_at[node] = count, ticks
                elif (ticks - heard_at[node]) * _TICK > limit + 2 * BEAT and not self.is_in_process:
                    self._stuck[node] = _Stuck(call_id, _silent_for(limit))
            steps = self.meter.steps + sum(progress.steps for progress in list(self._progress.values()))
            if steps != last_steps:
                last_steps, moved_at = steps, ticks
            self._judge_stall(waiting, call_id, ticks - moved_at)
            yield _CALLER, {}

    def _judge_stall(self, waiting: set[str], call_id: CallId, ticks: int) -> None:
        if ticks * _TICK > self._stall_timeout + 4 * BEAT:
            for node in waiting:
                kind = SecondaryError if node == _CALLER else ScratchError
                error = kind(f"nothing has moved for {self._stall_timeout:g}s")
                self._stuck.setdefault(node, _Stuck(call_id, error))
        elif self._warn_after < self._stall_timeout and ticks == round(self._warn_after / _TICK):
            why = ScratchError(f"nothing has moved for {format_duration(self._warn_after)}")
            nodes = waiting - {_CALLER} or waiting
            stalled = self.error({node: self._with_file(node, why) for node in nodes})
            say(f"{stalled}; waiting up to {format_duration(self._stall_timeout)} for the storage to answer")

    def _with_file(self, node: str, error: ScratchError) -> ScratchError:
        # An agent may not have said where it was. In a stage-in, the sender is near the same file.
        file = self._progress.get(node, Progress()).file or self.meter.file
        return type(error)(f"{error}, at {file}", error.hint) if file and not error.hint else error


class Call:
    def __init__(self, agents: Agents, nodes: Sequence[str], beside: Callable[[], object] | None) -> None:
        self._agents, self.nodes, self.beside = agents, nodes, beside

    def call(self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> dict[str, R]:
        """Returns each node's result, or raises soon after the first failure."""
        results, failures = self._agents._run(self, method, _by_name(method, args, kwargs), patient=False)
        if failures:
            raise self._agents.error(failures)
        return results

    def try_call(
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[dict[str, R], dict[str, ScratchError]]:
        """Waits until every node has a result or a failure, and returns both kinds."""
        return self._agents._run(self, method, _by_name(method, args, kwargs), patient=True)


def _silent_for(seconds: float) -> ScratchError:
    return ScratchError(f"the agent gave no sign of life for {seconds:g}s")


def _by_name(
    method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    _self, *arguments = inspect.signature(method).bind(None, *args, **kwargs).arguments.items()
    return dict(arguments)
