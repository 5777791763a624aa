"""Slurm starts the next job without waiting for a rescue. So a job that reads DEST waits for it here."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, queue
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.save import rescue
from slurm_scratch.staging.save.attempt import Attempt, entries_of, job_of, owned

# Seconds to wait: for a rescue to begin, and for one that has begun to move again.
TO_BEGIN, TO_MOVE = 90.0, 600.0
# Seconds between a rescue's signs of life, between looks at them, and between questions to Slurm.
_PULSE, _POLL, _ASK_EVERY = 5.0, 0.2, 15.0


def announce(attempt: Attempt, nodes: Sequence[str]) -> None:
    """Stores that these nodes will rescue what the attempt does not save."""
    with open(f"{attempt.directory}/due", "w") as file:
        file.write(hostlist.fold(nodes))


def due(directory: str) -> list[str]:
    with contextlib.suppress(OSError, ScratchError), open(f"{directory}/due") as file:
        return hostlist.expand(file.read())
    return []


@contextlib.contextmanager
def shown_as_busy(directory: str, node: str, meter: Meter) -> Iterator[None]:
    """A rescue's sign of life is the name of a file, since a listing is all that NFS reliably refreshes."""
    ended = threading.Event()

    def new_name() -> str:
        return f"{directory}/busy-{node}@{os.urandom(4).hex()}"

    def beat() -> None:
        name = new_name()
        with contextlib.suppress(OSError):
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600))
            steps = meter.steps
            while not ended.wait(_PULSE):
                if meter.steps != steps:
                    steps, older, name = meter.steps, name, new_name()
                    os.rename(older, name)
            os.unlink(name)

    beating = parallel.spawn(beat) if directory else None
    try:
        yield
    finally:
        ended.set()
        if beating:
            beating.join(1)


def for_rescue(hidden: str, name: str, meter: Meter, say: Callable[[str], None]) -> None:
    """Waits until each node's part is there, or that node is down or has let the time pass."""
    signs: set[str] = set()
    down: set[str] = set()
    moved_at, asked_at = time.monotonic(), None
    while directory := owned(hidden, "run", "ended").get(name):
        late = set(due(directory)) - rescue.nodes_with_parts(directory) - down
        busy = {
            entry for entry in entries_of(directory) if entry.removeprefix("busy-").partition("@")[0] in late
        }
        now = time.monotonic()
        if busy != signs:
            signs, moved_at = busy, now
        if not late or now > moved_at + (TO_MOVE if busy else TO_BEGIN):
            return
        if asked_at is None or now > asked_at + _ASK_EVERY:
            with contextlib.suppress(ScratchError):
                down = queue.down_nodes(hostlist.fold(due(directory)), client_env(), timeout=20)
            if asked_at is None and (awaited := hostlist.fold(sorted(late - down))):
                say(f"waiting for {awaited} to rescue the results of job {job_of(name)}")
            asked_at = now
            continue
        meter.advance(0)
        time.sleep(_POLL)
