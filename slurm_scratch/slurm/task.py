"""The node's end of a `step.Step`."""

import io
import json
import os
import select
import threading
from collections.abc import Iterator
from typing import Any

# Tasks' output is interleaved in pieces of up to 1 KiB, and a site's TaskProlog may print into it.
_MARK = b"\x1eslurm-scratch "
_PART = 640
_writing = threading.Lock()
# The caller sends an empty line after this many seconds with nothing to say.
PULSE = 1.0


class _Stdin(io.RawIOBase):
    """A stdin that ends with srun. Slurm leaves the real one open if srun is killed, as at a script's end."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        wait = 2 * PULSE
        while not select.select([0], [], [], wait)[0]:
            if _has_srun_gone():  # Silence alone is no proof: the caller may only be stopped.
                return 0
            wait = min(1.2 * wait, 60)
        return os.readv(0, [buffer])


def _has_srun_gone() -> bool:
    import socket

    try:
        address = os.environ["SLURM_SRUN_COMM_HOST"], int(os.environ["SLURM_SRUN_COMM_PORT"])
        socket.create_connection(address, timeout=5).close()
    except (OSError, KeyError, ValueError) as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def name() -> str:
    return os.environ["SLURMD_NODENAME"]


def messages() -> Iterator[dict[str, Any]]:
    """What the caller sends, until it goes away."""
    return (json.loads(line) for line in io.BufferedReader(_Stdin()) if line.endswith(b"}\n"))


def reply(message: dict[str, Any]) -> None:
    text = json.dumps(message, separators=(",", ":"))
    with _writing:
        for start in range(0, len(text), _PART):
            end = start + _PART
            os.write(1, _MARK + f"{name()} {'.' if end >= len(text) else '+'}{text[start:end]}\n".encode())


def parse_line(line: bytes) -> tuple[str, str, bool] | None:
    """The node, the text, and whether that ends its message; None for a line that is not `reply`'s."""
    _, marked, rest = line.partition(_MARK)
    if not marked or not rest.endswith(b"\n"):
        return None
    node, _, text = rest[:-1].decode().partition(" ")
    return node, text[1:], text[0] == "."
