"""The caller's end of the protocol: it greets the agents, and passes each answer to the call that waits."""

import collections
import itertools
import queue
import threading
from typing import NamedTuple

from slurm_scratch import __version__, debug
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.launchers import Launcher
from slurm_scratch.staging.agents.protocol import Message, Progress

# Not a SimpleQueue, whose `get` may overlook its timeout in Python 3.11.
Inbox = queue.Queue[tuple[str, Message]]


class CallId(NamedTuple):
    channel: int
    number: int


class Connection:
    """Several threads may use one connection, each through a channel of its own."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.greeted: set[str] = set()
        # The nodes that will never answer again.
        self.lost: dict[str, ScratchError] = {}
        # How many messages each node has sent.
        self.heard = collections.Counter[str]()
        self.progress: dict[int, dict[str, Progress]] = {}
        self._inboxes: dict[int, Inbox] = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._is_started = False

    def start(self, expected: str = "") -> None:
        with self._lock:
            if not self._is_started:
                first = {"version": __version__, "debug": debug.is_on, "expected": expected}
                self.launcher.start(first, self._receive)
                self._is_started = True

    def open_channel(self) -> tuple[int, Inbox]:
        with self._lock:
            channel = len(self._inboxes)
            self._inboxes[channel], self.progress[channel] = queue.Queue(), {}
        return channel, self._inboxes[channel]

    def new_call(self, channel: int) -> CallId:
        return CallId(channel, next(self._ids))

    def _receive(self, node: str, message: Message) -> None:
        self.heard[node] += 1
        if node in self.lost:
            return
        if "lost" in message:
            self.lost[node] = ScratchError(message["lost"])
        elif node not in self.greeted:
            self._greet(node, message)
        elif "debug" in message:
            debug.trace(message["debug"], node)
            return
        elif "beat" in message:
            for channel, progress in message["beat"].items():
                self.progress[int(channel)][node] = Progress(*progress)
            return
        else:
            channel = CallId(*message["id"]).channel
            self.progress[channel][node] = Progress(*message["progress"])
            self._inboxes[channel].put((node, message))
            return
        for inbox in list(self._inboxes.values()):  # Any channel may be waiting for this node.
            inbox.put((node, {}))

    def _greet(self, node: str, message: Message) -> None:
        if (version := message.get("hello", "of another release")) == __version__:
            debug.trace("the agent has started", node)
            self.greeted.add(node)
        else:
            self.lost[node] = ScratchError(
                f"it has slurm-scratch {version}, but this command is {__version__}",
                "ask your admin to install the same release on all of the job's nodes",
            )

    def close(self, grace: float) -> None:
        if self._is_started:
            self.launcher.send({"goodbye": True})
            self.launcher.close(grace)
