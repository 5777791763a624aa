"""`scratch run` inside srun: the ranks of a step that have the same outputs act as one run.

One of them leads. It stages, saves, and stays until the last has ended. The others only run their COMMAND.
A rank counts from when it reaches its node's hub, so none waits for one that never calls `run`.
"""

import contextlib
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm.job import Job, ranks_group
from slurm_scratch.staging import parallel, paths, requests
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.locks import try_lock, work_directory
from slurm_scratch.staging.run import hub, inputs, signals
from slurm_scratch.staging.run.hub import Count, Dismissal, Hub, TimeIsUp, Welcome
from slurm_scratch.staging.run.launch import Launch
from slurm_scratch.staging.run.request import NOT_SAVED, Request, split_output
from slurm_scratch.staging.save import processes
from slurm_scratch.text import counted, say

# Seconds that a leader's agents are given to reach a node, before a rank there tries to lead.
_HEAD_START = 1.5
_POLL, _SLOWEST_POLL = 0.05, 1.0


def key_for(request: Request, scratch: str) -> str:
    """The key is the same for all ranks that act as one, and empty for a run that is alone."""
    if not (request.saves and (group := ranks_group())):
        return ""
    typed = (split_output(text, scratch) for text in request.outputs)
    outputs = sorted((paths.inside(scratch, path), paths.destination(dest)) for path, dest in typed)
    copy = (os.getcwd(), _inputs_of(request)) if request.here else None
    # A run inside a rank's COMMAND must not wait for that rank.
    return f"/ranks/{(group, os.environ.get(processes.VARIABLE), outputs, copy)!r}"


def _inputs_of(request: Request) -> str:
    given = request.inputs
    return repr((given.texts, given.cached, given.options, given.env))


def _options_of(request: Request) -> str:
    times = request.every, request.requeue, request.grace
    return repr((request.terms(""), times, request.include, request.exclude))


def meet(request: Request, config: Config, job: Job, scratch: str, key: str) -> "Leader | Follower":
    directory, turn = work_directory(scratch, key), _turn()
    while True:
        if follower := _join(request, directory):
            return follower
        candidate = work_directory(scratch, f"{key}/candidate")
        if time.monotonic() >= turn and try_lock(candidate):
            with contextlib.ExitStack() as stack:
                agents = stack.enter_context(Agents(job, config.staging.stall_timeout, outlive=True))
                channel = agents.channel()
                if all(channel.on(agents.nodes[:1]).call(Hub.elect, scratch, key).values()):
                    channel.call(Hub.open, scratch, key)
                    stack.pop_all()
                    return Leader(request, agents, channel, candidate)
            turn = _turn() + _HEAD_START
        del candidate  # With it goes the lock.
        time.sleep(_POLL)


def _turn() -> float:
    """Returns when this rank may try to lead. A try costs a step on every node, so node 0 goes first."""
    node_id = os.environ.get("SLURM_NODEID", "")
    place = int(node_id) if node_id.isdecimal() else 0
    return time.monotonic() + _HEAD_START * math.log2(1 + place)


def _join(request: Request, directory: Handle) -> "Follower | None":
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
        connection.connect(requests.address(directory, hub.SOCKET))
        messages = requests.receive(connection, Welcome | TimeIsUp | Dismissal)
        first = next(messages, None)
        if isinstance(first, Welcome):
            return Follower(request, connection, first, messages)
        if isinstance(first, Dismissal):
            error = ScratchError(first.failure, first.hint)
            error.exit_status = first.status
            raise error
    connection.close()
    return None


class Leader:
    """Use as a context manager, within that of `agents`."""

    def __init__(self, request: Request, agents: Agents, hubs: Agents, candidate: Handle) -> None:
        self._request, self.agents, self._hubs = request, agents, hubs
        # This keeps the other ranks on its node from trying to lead.
        self._candidate = candidate
        self._lock = threading.Lock()
        # The ranks whose COMMAND succeeds exit with this.
        self.status = NOT_SAVED

    def __enter__(self) -> "Leader":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        dismissal = Dismissal(self.status)
        if isinstance(error, ScratchError):
            dismissal = Dismissal(error.exit_status, str(error), error.hint)
        with self._lock:
            self._hubs.on().try_call(Hub.dismiss, dismissal)

    def admit(self, launch: Launch) -> None:
        self._welcome = Welcome(launch, _inputs_of(self._request), _options_of(self._request))
        with self._lock:
            self._hubs.on().try_call(Hub.admit, self._welcome)

    def signal(self, number: int) -> None:
        with self._lock:
            self._hubs.on().try_call(Hub.signal, number)

    def wait(self, own_status: int) -> bool:
        """Waits for the last rank to end. Returns whether any other has failed, or was on a lost node."""
        pause, is_told = _POLL, not own_status
        while True:
            while at_work := self._count(then_shut=False).at_work:
                if pause == _SLOWEST_POLL and not is_told:
                    others = counted(at_work, "other rank")
                    say(f"COMMAND has ended with {own_status}, but this rank stays to save for {others}")
                    is_told = True
                pause = min(1.2 * pause, _SLOWEST_POLL)
                time.sleep(pause)
            count = self._count(then_shut=True)
            if not count.at_work:
                return count.has_failed
            self.admit(self._welcome.launch)

    def _count(self, then_shut: bool) -> Count:
        with self._lock:
            counts, failures = self._hubs.on().try_call(Hub.count, then_shut)
            # The ranks of an agent that is only stuck may be at work.
            stuck = 0 if self._hubs.has_lost_for_good else len(failures)
        has_failed = bool(failures) or any(count.has_failed for count in counts.values())
        return Count(stuck + sum(count.at_work for count in counts.values()), has_failed)


class Follower:
    def __init__(
        self, request: Request, connection: socket.socket, welcome: Welcome, messages: Iterator[Any]
    ) -> None:
        self._request, self._connection, self._welcome = request, connection, welcome
        self._messages, self._is_warned = messages, False
        self._dismissals = queue.SimpleQueue[Dismissal | None]()

    def run(self, config: Config, job: Job) -> int:
        """Returns this rank's exit status."""
        launch = self._launch(config, job)
        with signals.signals_caught() as caught:
            parallel.spawn(self._listen, caught)
            status = launch.run(self._request.command, caught)
            with contextlib.suppress(OSError):
                self._connection.sendall(b"%d" % status)
            # srun must hear of a failure at once, since the others may be waiting for this rank.
            if status and not self._is_warned:
                return status
            dismissal = self._dismissals.get()
        if not dismissal:
            say("the rank that saves for this one has gone; each node saves what it holds when the job ends")
        return status or (dismissal.status if dismissal else NOT_SAVED)

    def _launch(self, config: Config, job: Job) -> Launch:
        request, launch = self._request, self._welcome.launch
        if _options_of(request) != self._welcome.options:
            hint = "give them all the same options for saving, such as --every, --resume and --exclude"
            raise UsageError("another rank saves the same outputs, but with other options", hint)
        if _inputs_of(request) == self._welcome.inputs:
            return launch
        with Agents(job, config.staging.stall_timeout) as agents:
            return replace(launch, variables=inputs.stage(agents, launch.scratch, config, request.inputs))

    def _listen(self, caught: signals.Caught) -> None:
        for message in self._messages:
            if isinstance(message, Dismissal):
                self._dismissals.put(message)
                return
            self._is_warned = True
            caught.give(message.signal)
        self._dismissals.put(None)
