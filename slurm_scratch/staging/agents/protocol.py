"""What runs on each node: objects whose methods a `agents.Agents` calls, in an agent or in its own process."""

import binascii
import threading
import zlib
from typing import TypeVar

from slurm_scratch.errors import ScratchError


class Stopped(Exception):
    """The caller no longer wants this work."""


class SecondaryError(ScratchError):
    """A failure that is likely to be the effect of another node's, whose message is the one to show."""


class Meter:
    """Counts work for progress reports and to notice a stall, and is where work learns to stop."""

    def __init__(self) -> None:
        self.bytes = self.steps = 0
        self.file = ""
        self.stopped = False
        self._lock = threading.Lock()

    def advance(self, size: int, file: str | None = None) -> None:
        if self.stopped:
            raise Stopped
        with self._lock:
            self.bytes, self.steps = self.bytes + size, self.steps + 1
            self.file = self.file if file is None else file


class Worker:
    def __init__(self, node: "NodeContext") -> None:
        self.node = node

    def close(self) -> None:
        """Let go of everything, and leave no unfinished file."""

    def abandoned(self) -> None:
        """The caller died. This comes before `close`."""


W = TypeVar("W", bound=Worker)


class NodeContext:
    def __init__(self, name: str) -> None:
        self.name, self.meter = name, Meter()
        self.workers: dict[type[Worker], Worker] = {}
        self._lock = threading.RLock()  # One worker may ask for another as it is made.

    def worker(self, kind: type[W]) -> W:
        """This node's one worker of a kind."""
        with self._lock:
            if kind not in self.workers:
                self.workers[kind] = kind(self)
            worker = self.workers[kind]
        assert isinstance(worker, kind)
        return worker

    def close(self) -> None:
        self.meter.stopped = True
        for worker in list(self.workers.values()):
            worker.close()


def to_text(data: bytes | bytearray) -> str:
    """Bytes as an argument or a result."""
    return binascii.b2a_base64(zlib.compress(data, 1), newline=False).decode()


def from_text(text: str) -> bytes:
    return zlib.decompress(binascii.a2b_base64(text))
