"""Runs the COMMAND of `scratch run`, so that it gets each signal once.

A terminal and some set-ups of Slurm signal COMMAND themselves. Others, and `kill`, reach only this process.
The signal does not say which it was, but a second, idle child does: it is signalled whenever COMMAND is.
"""

import collections
import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slurm_scratch.errors import explain
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.run import reach
from slurm_scratch.staging.run.forwarding import Forwarder
from slurm_scratch.text import say

_PASSED_ON = [
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "URG")
]
# The most that may lie between two deliveries of a signal that was sent to the whole job.
_SAME_MOMENT = 0.5
# Stands for COMMAND's end among the numbers of signals.
_ENDED = 0
_WITNESS = """
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, _: os.write(1, bytes([number])))
os.write(1, b"\\0")
os.read(0, 1)
"""


class Arrival(NamedTuple):
    number: int
    when: float
    # How long the programs that a script leaves behind may take over it. Slurm's KillWait is 30 s by
    # default, and the results are still to be saved.
    patience: float = 20


class Caught:
    """A queue that a signal handler may add to. SimpleQueue allows that, but in Python 3.11 its `get`
    waits for ever if the process is held up for the length of the timeout."""

    def __init__(self) -> None:
        self.has_had_term, self._arrivals = False, collections.deque[Arrival]()
        self._read_end, self._write_end = map(Handle, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))

    def put(self, arrival: Arrival) -> None:
        self._arrivals.append(arrival)
        with contextlib.suppress(BlockingIOError):
            os.write(self._write_end.fd, b"!")

    def take(self, timeout: float) -> list[Arrival]:
        """Returns the signals that have come. If there is none, it waits up to `timeout` for the first."""
        poller = select.poll()
        poller.register(self._read_end.fd, select.POLLIN)
        if poller.poll(timeout * 1000):
            os.read(self._read_end.fd, select.PIPE_BUF)
        return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def handle(self, number: int, _: object) -> None:
        self.has_had_term |= number == signal.SIGTERM
        self.put(Arrival(number, time.monotonic()))

    def give(self, number: int) -> None:
        """Signals COMMAND at once. Whoever gives it a TERM must also give a KILL if it takes too long."""
        self.put(Arrival(number, time.monotonic() - _SAME_MOMENT, math.inf))


@contextlib.contextmanager
def signals_caught() -> Iterator[Caught]:
    """Meanwhile no signal but SIGKILL ends this process."""
    caught = Caught()
    before = {number: signal.getsignal(number) for number in _PASSED_ON}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # As under nohup, which COMMAND should inherit.
            signal.signal(number, caught.handle)
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    caught: Caught,
    cwd: str | None,
    has_started: Callable[[], object],
) -> int:
    """Returns COMMAND's exit status, as a shell would give it."""
    reach.warn_if_out_of_reach(command)
    pipe, numbers = subprocess.PIPE, [str(int(number)) for number in _PASSED_ON]
    # If this process is killed, the witness's last words would only puzzle the user.
    with subprocess.Popen(
        [sys.executable, "-IS", "-c", _WITNESS, *numbers], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    ) as witness:
        assert witness.stdout
        os.read(witness.stdout.fileno(), 1)
        os.set_blocking(witness.stdout.fileno(), False)
        try:
            child = subprocess.Popen(command, env=env, cwd=cwd, close_fds=False)
        except OSError as error:
            say(f"cannot start {command[0]}: {explain(error)}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        forwarder = Forwarder(child.pid)
        parallel.spawn(_wake_at_end, child, caught)
        has_started()
        _pass_on(caught, witness.stdout.fileno(), child, forwarder)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _wake_at_end(child: "subprocess.Popen[bytes]", caught: Caught) -> None:
    child.wait()
    caught.put(Arrival(_ENDED, 0))


def _pass_on(caught: Caught, witness: int, child: "subprocess.Popen[bytes]", forwarder: Forwarder) -> None:
    witnessed: dict[int, float] = {}
    waiting: list[Arrival] = []
    while (is_following := forwarder.follow()) or child.returncode is None:
        # The timeout also lets a handler run when another thread took the signal.
        waiting += caught.take(timeout=0.02 if waiting or is_following else 0.2)
        with contextlib.suppress(BlockingIOError):
            witnessed.update(dict.fromkeys(os.read(witness, 256), time.monotonic()))
        for arrival in list(waiting):
            has_reached_command = witnessed.get(arrival.number, -math.inf) > arrival.when - _SAME_MOMENT
            if arrival.number == _ENDED or has_reached_command:
                waiting.remove(arrival)
            elif time.monotonic() > arrival.when + _SAME_MOMENT:
                waiting.remove(arrival)
                forwarder.forward(arrival.number, arrival.patience)
