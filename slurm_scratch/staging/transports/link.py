"""A link between two nodes: several TCP streams, over which each block is spread evenly.

Clouds cap one flow well below the link. Slices are sent and received in one order, so frames keep theirs.
The streams can be divided into lanes, which are links of their own, so that each has a processor.
"""

import contextlib
import errno
import fcntl
import mmap
import socket
import struct
import termios
import threading
import time
from collections.abc import Iterator, Sequence

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import SecondaryError
from slurm_scratch.staging.files import frames
from slurm_scratch.staging.files.frames import Frame
from slurm_scratch.units import KiB, MiB

STREAMS = 8

_LEAST_SLICE = 64 * KiB
_STEP = struct.Struct("<I")
_LEAST_STEP, _MOST_STEP = 128 * KiB, MiB
# Pythons that were built for an old C library lack this name.
_TCP_NOTSENT_LOWAT = 25
# From struct tcp_info: timeouts in a row, and the milliseconds since anything was acknowledged.
_TCP_INFO = struct.Struct("=2xB53xI")
_DEAD_AFTER_TIMEOUTS = 3


def receive(connection: socket.socket, size: int) -> bytes:
    """Read `size` bytes, or fewer if the stream ends."""
    data = connection.recv(size, socket.MSG_WAITALL) if size else b""
    while len(data) < size and (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
        data += more
    return data


class Link:
    """A link to or from `peer`, on which several threads may send.

    It fails when the peer's kernel has not answered for `patience` seconds. A peer that only waits for its
    storage still answers. TCP_USER_TIMEOUT would not tell the two apart."""

    def __init__(self, streams: Sequence[socket.socket], peer: str, patience: float) -> None:
        interval = max(1, int(patience / 6))
        for stream in streams:
            stream.settimeout(None)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_NODELAY, 1),
                # Otherwise each stream queues megabytes, which count as the job's memory.
                (_TCP_NOTSENT_LOWAT, 256 * KiB),
                (socket.TCP_KEEPIDLE, interval),
                (socket.TCP_KEEPINTVL, interval),
                (socket.TCP_KEEPCNT, max(2, int(patience / interval) - 1)),
            ):
                stream.setsockopt(socket.IPPROTO_TCP, option, value)
        self._streams, self.peer, self._patience, self._lock = streams, peer, patience, threading.Lock()

    def lanes(self, count: int) -> list["Link"]:
        return [Link(self._streams[lane::count], self.peer, self._patience) for lane in range(count)]

    def _slices(self, data: memoryview) -> Iterator[tuple[socket.socket, memoryview]]:
        size = max(_LEAST_SLICE, -(-len(data) // len(self._streams)))
        return zip(self._streams, (data[at : at + size] for at in range(0, len(data), size)), strict=False)

    def _send(self, head: bytes, data: bytes | memoryview = b"") -> None:
        try:
            with self._lock:
                self._streams[0].sendall(head, socket.MSG_MORE if data else 0)
                for stream, part in self._slices(memoryview(data)):
                    stream.sendall(part)
        except OSError as error:
            raise self._failure("to", error) from None

    def _read(self, size: int) -> bytes:
        return receive(self._streams[0], size)

    def _fill(self, buffer: memoryview) -> memoryview:
        for stream, part in self._slices(buffer):
            done = 0
            while done < len(part):
                if not (count := stream.recv_into(part[done:], 0, socket.MSG_WAITALL)):
                    raise EOFError
                done += count
        return buffer

    def send(self, frame: Frame | None) -> None:
        """None ends a round."""
        if frame:
            self._send(frame.head, frame.data)
        else:
            self._send(frames.END)

    def frames(self) -> Iterator[Frame]:
        """Each frame's data is overwritten by the next one's."""
        buffer = memoryview(b"")

        def read_data(size: int) -> memoryview:
            nonlocal buffer
            if len(buffer) < size:  # A mapping is aligned, as a write past the page cache needs.
                buffer = memoryview(mmap.mmap(-1, max(size, frames.BLOCK), mmap.MAP_PRIVATE))
            return self._fill(buffer[:size])

        try:
            yield from frames.read_frames(self._read, read_data)
        except (OSError, EOFError) as error:
            raise self._failure("from", error) from None

    def gauge(self) -> Iterator[int]:
        """Send padding, and yield how much has arrived so far. Little is ever queued on a slow link."""
        padding, sent = memoryview(bytes(_MOST_STEP)), 0
        try:
            while True:
                size = min(max(_LEAST_STEP, sent // 4), _MOST_STEP)
                self._send(_STEP.pack(size), padding[:size])
                if sent:
                    if not self._read(1):
                        raise EOFError
                    yield sent
                sent += size
        except (OSError, EOFError) as error:
            raise self._failure("to", error) from None

    def end_gauge(self) -> None:
        self._send(_STEP.pack(0))
        with contextlib.suppress(OSError):
            self._read(1)

    def answer_gauge(self) -> float:
        """Receive what the peer's `gauge` sends, and return its rate in bytes a second."""
        buffer, total, start = memoryview(bytearray(_MOST_STEP)), 0, 0.0
        try:
            while size := _STEP.unpack(self._read(_STEP.size))[0]:
                start = start or time.monotonic()
                total += len(self._fill(buffer[:size]))
                self._streams[0].sendall(b".")
        except (OSError, EOFError, struct.error) as error:
            raise self._failure("from", error) from None
        return total / (time.monotonic() - start)

    def is_idle(self) -> bool:
        """Whether all that was sent has arrived."""
        return not any(any(fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4))) for stream in self._streams)

    def check(self) -> None:
        """Raise if sent data goes unanswered. Keepalive misses a path that drops only large packets."""
        for stream in self._streams:
            info = stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            timeouts, silence = _TCP_INFO.unpack(info)
            if timeouts >= _DEAD_AFTER_TIMEOUTS and silence > 1000 * self._patience:
                raise self._failure("to", OSError(errno.ETIMEDOUT, ""))

    def _failure(self, direction: str, error: Exception) -> ScratchError:
        if getattr(error, "errno", None) in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH):
            return ScratchError(
                f"the network {direction} {self.peer} has stopped carrying data",
                "try again, which resumes the copy; if it recurs, tell your admin, and use --via sbcast",
            )
        return SecondaryError(f"lost the connection {direction} {self.peer}")

    def close(self, discard: bool = False) -> None:
        """With `discard`, what is still queued is not sent."""
        for stream in self._streams:
            with contextlib.suppress(OSError):
                if discard:
                    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                stream.shutdown(socket.SHUT_RDWR)
            stream.close()
