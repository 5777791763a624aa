"""The ways to start agents. Whichever it is, the same JSON goes to and from them."""

import abc
import contextlib
import json
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Mapping

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import step
from slurm_scratch.slurm.job import Job, client_env, current_job
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import server
from slurm_scratch.staging.agents.protocol import Message, NodeContext

Receive = Callable[[str, Message], None]
_AGENT = "slurm_scratch.staging.agent"


class Launcher(abc.ABC):
    nodes: list[str]

    @abc.abstractmethod
    def start(self, first: Message, receive: Receive) -> None:
        """`receive` is called from other threads. An agent's end is the message {"lost": why}."""

    @abc.abstractmethod
    def send(self, message: Message) -> None:
        """To every agent. This never blocks."""

    @abc.abstractmethod
    def close(self, grace: float) -> None:
        """Give the agents so many seconds to end."""


class Srun(Launcher):
    """A step of the job, whose agents go on when this process is killed."""

    def __init__(self, job: Job) -> None:
        self._job, self.nodes, self._is_first_step = job, job.nodes, True

    def start(self, first: Message, receive: Receive) -> None:
        self._first, self._receive, self._lock = first, receive, threading.Lock()
        # Until some agent has spoken, why each has ended.
        self._ended: dict[str, Message] | None = {} if len(self._job.groups) == 1 < len(self.nodes) else None
        self._step = step.Step(self._job, _AGENT, first, self._screen)

    def _screen(self, node: str, message: Message) -> None:
        with self._lock:
            if self._ended is not None and "lost" in message:
                self._ended.setdefault(node, message)
                if len(self._ended) < len(self.nodes):
                    return
                self._try_survivors(self._ended)
            elif self._is_first_step:
                self._receive(node, message)
            ended, self._ended = self._ended or {}, None
        for other, why in ended.items():
            self._receive(other, why)

    def _try_survivors(self, ended: dict[str, Message]) -> None:
        """A job with --no-kill outlives a node, which its variables still name."""
        with contextlib.suppress(ScratchError):
            job = current_job({**client_env(), "SLURM_JOB_ID": self._job.id})
            if job and set(job.nodes) < set(self.nodes):
                self._step = step.Step(job, _AGENT, self._first, self._receive)
                self._is_first_step = False
                for node in self.nodes:
                    ended[node] = {"lost": "the job has lost this node"}
                    if node in job.nodes:
                        del ended[node]

    def send(self, message: Message) -> None:
        self._step.send(message)

    def close(self, grace: float) -> None:
        self._step.close(grace)


class InProcess(Launcher):
    """One agent, on threads of this process."""

    def __init__(self, node: str, context: NodeContext | None = None) -> None:
        self.nodes, self._context = [node], context
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def start(self, first: Message, receive: Receive) -> None:
        name = self.nodes[0]
        self.agent = server.Agent(
            name, lambda message: receive(name, json.loads(json.dumps(message))), self._context
        )
        self._thread = parallel.spawn(self.agent.serve, map(json.loads, iter(self._lines.get, "")))
        self.send({"nodes": self.nodes, **first})

    def send(self, message: Message) -> None:
        self._lines.put(json.dumps(message))

    def close(self, grace: float) -> None:
        self._lines.put("")
        self._thread.join(grace)


class LocalProcesses(Launcher):
    """A forked process for each node, with no Slurm and no root, for tests of what several nodes do.

    Each works in a directory of its own, so a path below `ROOT` is another place on every node. Make it
    before any thread is started. `prepare` runs first in each process, and is given its node."""

    ROOT = "/proc/self/cwd"

    def __init__(self, roots: Mapping[str, str], prepare: Callable[[str], object] = lambda _: None) -> None:
        self.nodes, self.pids = list(roots), dict[str, int]()
        self._pipes: dict[str, tuple[int, int]] = {}
        self._lines: list[queue.SimpleQueue[bytes]] = []
        for node, root in roots.items():
            (stdin, to_agent), (from_agent, stdout) = os.pipe(), os.pipe()
            if not (pid := os.fork()):
                try:
                    os.dup2(stdin, 0)
                    os.dup2(stdout, 1)
                    for fd in stdin, stdout, *(fd for ends in self._pipes.values() for fd in ends):
                        os.close(fd)
                    os.close(to_agent)
                    os.close(from_agent)
                    os.chdir(root)
                    os.environ["SLURMD_NODENAME"] = node
                    prepare(node)
                    server.main()
                finally:
                    os._exit(1)
            os.close(stdin)
            os.close(stdout)
            self.pids[node], self._pipes[node] = pid, (to_agent, from_agent)

    def start(self, first: Message, receive: Receive) -> None:
        def watch(node: str, stdout: int) -> None:
            step.read_messages(open(stdout, "rb"), receive)  # noqa: SIM115
            receive(node, {"lost": "the agent ended"})

        for node, (stdin, stdout) in self._pipes.items():
            self._lines.append(step.feed(open(stdin, "wb")))  # noqa: SIM115
            parallel.spawn(watch, node, stdout)
        self.send({"nodes": self.nodes, **first})

    def send(self, message: Message) -> None:
        for lines in self._lines:
            lines.put(step.as_line(message))

    def close(self, grace: float) -> None:
        for lines in self._lines:
            lines.put(b"")
        deadline = time.monotonic() + grace
        for pid in self.pids.values():
            with contextlib.suppress(ChildProcessError):
                while not os.waitpid(pid, os.WNOHANG)[0]:
                    if time.monotonic() > deadline:
                        os.kill(pid, signal.SIGKILL)
                    time.sleep(0.002)
