"""Calls a worker's method on all of a job's nodes at once, and turns what goes wrong into one error."""

import copy
import inspect
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import Job, node_name
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import codec, launchers
from slurm_scratch.staging.agents.connection import Connection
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
_CALLER = ""


class Agents:
    """Use as a context manager, and from one thread at a time; `channel` gives others.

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
        # Nodes that were given up in a call, with its id. They get no other until they have answered it.
        self._stuck: dict[str, tuple[object, ScratchError]] = {}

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
        return {node: error for node, (_, error) in self._stuck.items()} | self._connection.lost

    @property
    def has_lost_for_good(self) -> bool:
        """An agent that is only stuck may come back."""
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
        """Work of the caller's own that may hang on a file server. It shows progress through `meter`."""
        number = self._connection.new_call(self._channel)
        parallel.spawn(self._run_here, step, work, number)
        results, failures = self._gather({_CALLER}, number, patient=True)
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
        number, lost = self._connection.new_call(self._channel), self.lost
        if live := [node for node in call.nodes if node not in lost]:
            if debug.is_on:
                debug.trace(f"calling {method.__qualname__} on {hostlist.fold(live)}")
            message = {"id": number, "channel": self._channel, "call": codec.name_of(method)}
            is_for_all = live == self._connection.launcher.nodes
            message |= {"nodes": None if is_for_all else live, "arguments": codec.encode(arguments)}
            self._connection.launcher.send(message)
        if call.beside:
            parallel.spawn(self._run_here, f"the caller's part of {method.__qualname__}", call.beside, number)
        results, failures = self._gather({*call.nodes, *[_CALLER] * bool(call.beside)}, number, patient)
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
            for node in late if waited > _FIRST_WORD else ():
                connection.lost[node] = ScratchError(f"the agent gave no sign of life for {_FIRST_WORD:g}s")

    def _take(self, node: str, message: Message) -> object:
        """The id that a message answers."""
        number = tuple(message.get("id", ()))
        if node in self._stuck and self._stuck[node][0] == number:
            del self._stuck[node]
        return number

    def _run_here(self, step: str, work: Callable[[], object], number: object) -> None:
        try:
            with traced(step, self.meter):
                outcome = {"result": work()}
        except Exception as error:
            outcome = {"failure": as_failure(error)}
        self._inbox.put((_CALLER, {"id": number, **outcome}))

    def _gather(
        self, waiting: set[str], number: object, patient: bool
    ) -> tuple[dict[str, Any], dict[str, ScratchError]]:
        results: dict[str, Any] = {}
        failures: dict[str, ScratchError] = {}
        deadline = float("inf")
        messages = self._messages(waiting, number)
        if _CALLER in waiting:
            self._stuck.pop(_CALLER, None)
        while True:
            failures |= {node: self._placed(node, why) for node, why in self.lost.items() if node in waiting}
            waiting.difference_update(failures)
            if failures and not patient:
                # Wait a moment for nodes that fail alike, and longer if the cause is still unknown.
                known = not all(isinstance(error, SecondaryError) for error in failures.values())
                deadline = min(deadline, time.monotonic() + (0.5 if known else 5))
            if not waiting or time.monotonic() > deadline:
                return results, failures
            node, message = next(messages)
            if self._take(node, message) == number and node in waiting:
                waiting.remove(node)
                if "result" in message:
                    results[node] = message["result"]
                else:
                    failures[node] = message.get("failure") or codec.decode_error(message["error"])

    def _messages(self, waiting: set[str], number: object) -> Iterator[tuple[str, Message]]:
        """What arrives, or an empty message now and then. Time is counted in these waits and not by
        the clock, so that a suspended job is not taken for a stalled one."""
        ticks, steps, moved = 0, -1, 0
        heard: dict[str, tuple[int, int]] = {}
        limit = min(_SILENCE, self._stall_timeout)
        while True:
            try:
                yield self._inbox.get(timeout=_TICK)
                continue
            except queue.Empty:
                ticks += 1
            for node in waiting - {_CALLER}:
                if heard.get(node, (-1, 0))[0] != (count := self._connection.heard[node]):
                    heard[node] = count, ticks
                elif (ticks - heard[node][1]) * _TICK > limit + 2 * BEAT and not self.is_in_process:
                    self._stuck[node] = number, ScratchError(f"the agent gave no sign of life for {limit:g}s")
            if steps != (steps := self.meter.steps + sum(p.steps for p in list(self._progress.values()))):
                moved = ticks
            self._judge_stall(waiting, number, ticks - moved)
            yield _CALLER, {}

    def _judge_stall(self, waiting: set[str], number: object, ticks: int) -> None:
        if ticks * _TICK > self._stall_timeout + 4 * BEAT:
            for node in waiting:
                kind = SecondaryError if node == _CALLER else ScratchError
                self._stuck.setdefault(
                    node, (number, kind(f"nothing has moved for {self._stall_timeout:g}s"))
                )
        elif self._warn_after < self._stall_timeout and ticks == round(self._warn_after / _TICK):
            why = ScratchError(f"nothing has moved for {format_duration(self._warn_after)}")
            stalled = self.error({node: self._placed(node, why) for node in waiting - {_CALLER} or waiting})
            say(f"{stalled}; waiting up to {format_duration(self._stall_timeout)} for the storage to answer")

    def _placed(self, node: str, error: ScratchError) -> ScratchError:
        # An agent may not have said where it was. In a stage-in, the sender is near the same file.
        file = self._progress.get(node, Progress()).file or self.meter.file
        return type(error)(f"{error}, at {file}", error.hint) if file and not error.hint else error


class Call:
    def __init__(self, agents: Agents, nodes: Sequence[str], beside: Callable[[], object] | None) -> None:
        self._agents, self.nodes, self.beside = agents, nodes, beside

    def call(self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> dict[str, R]:
        """Each node's result. The first failure ends it."""
        results, failures = self._agents._run(self, method, _by_name(method, args, kwargs), patient=False)
        if failures:
            raise self._agents.error(failures)
        return results

    def attempt(
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[dict[str, R], dict[str, ScratchError]]:
        """The results and the failures, when every node has one or the other."""
        return self._agents._run(self, method, _by_name(method, args, kwargs), patient=True)


def _by_name(
    method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    return dict(list(inspect.signature(method).bind(None, *args, **kwargs).arguments.items())[1:])
