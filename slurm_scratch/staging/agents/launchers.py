"""The ways to start agents. Whichever it is, the same JSON goes to and from them."""

import abc
import contextlib
import json
import queue
import threading

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import step
from slurm_scratch.slurm.job import Job, client_env, current_job
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import server
from slurm_scratch.staging.agents.protocol import Message

Receive = step.Receive
_AGENT = "slurm_scratch.staging.agent"


class Launcher(abc.ABC):
    nodes: list[str]

    @abc.abstractmethod
    def start(self, first: Message, receive: Receive) -> None:
        """`receive` is called from other threads. An agent's end is the message {"lost": why}."""

    @abc.abstractmethod
    def send(self, message: Message) -> None:
        """Send a message to every agent, without blocking."""

    @abc.abstractmethod
    def close(self, grace: float) -> None:
        """Give the agents so many seconds to end."""


class Srun(Launcher):
    """A step of the job, whose agents go on when this process is killed."""

    def __init__(self, job: Job) -> None:
        self._job, self.nodes, self._is_first_step = job, job.nodes, True

    def start(self, first: Message, receive: Receive) -> None:
        self._first, self._receive, self._lock = first, receive, threading.Lock()
        may_try_again = len(self._job.groups) == 1 and len(self.nodes) > 1
        # Why each agent has ended. This is kept back until one speaks, as a second step may still succeed.
        self._ended: dict[str, Message] | None = {} if may_try_again else None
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
        """Start a step on the nodes that are left, and leave only the others in `ended`.

        A job with --no-kill outlives a node, which its variables still name."""
        with contextlib.suppress(ScratchError):
            job = current_job({**client_env(), "SLURM_JOB_ID": self._job.id})
            if job and set(job.nodes) < set(self.nodes):
                self._step = step.Step(job, _AGENT, self._first, self._receive)
                self._is_first_step = False
                for node in self.nodes:
                    if node in job.nodes:
                        ended.pop(node, None)
                    else:
                        ended[node] = {"lost": "the job has lost this node"}

    def send(self, message: Message) -> None:
        self._step.send(message)

    def close(self, grace: float) -> None:
        self._step.close(grace)


class InProcess(Launcher):
    """One agent, on threads of this process."""

    def __init__(self, node: str) -> None:
        self.nodes = [node]
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def start(self, first: Message, receive: Receive) -> None:
        name = self.nodes[0]
        self.agent = server.Agent(name, lambda message: receive(name, json.loads(json.dumps(message))))
        self._thread = parallel.spawn(self.agent.serve, map(json.loads, iter(self._lines.get, "")))
        self.send({"nodes": self.nodes, **first})

    def send(self, message: Message) -> None:
        self._lines.put(json.dumps(message))

    def close(self, grace: float) -> None:
        self._lines.put("")
        self._thread.join(grace)
