"""Lets one caller at a time fill a target, so that many ranks or jobs that ask at once get one copy."""

import contextlib
import fcntl
import os
import time

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging.agents.client import Crew
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.stage_in import target as landing
from slurm_scratch.staging.stage_in.node import Order, Receiver, State
from slurm_scratch.text import say


class Turn:
    """Callers on one node queue before they start agents. Agents then claim the target on every node."""

    def __init__(self, crew: Crew, scratch: str, target: str) -> None:
        self._crew = crew
        self._work: Handle | None = None
        self._queue: Handle | None = None
        if not crew.local and node_name() in crew.nodes:
            with contextlib.suppress(ScratchError, OSError):  # The agents will say what is wrong.
                self._work = landing.work_directory(scratch, target)
                self._queue = descriptors.below(self._work, "queue")
        # In a step, it is likely that the first node's ranks are asking too.
        self._deference = (
            min(5.0, 1 + len(crew.nodes) / 100) if os.environ.get("SLURM_NODEID", "0") != "0" else 0
        )

    def is_first(self) -> bool:
        return not self._queue or (landing.try_lock(self._queue) and not self._deference)

    def claim(self, order: Order, asked: float) -> dict[str, State]:
        """Each node's state once all are ours; nothing if another caller has made the copy meanwhile."""
        if self._work and self._queue:
            fcntl.flock(self._queue.fd, fcntl.LOCK_EX)
            if self._is_done_by_another(self._work, order["key"], asked):
                return {}
        crew, pause, has_said = self._crew, 0.02, False
        while True:
            order["transfer"] = os.urandom(8).hex()
            # Everyone tries the first node first, and nobody waits while holding a claim.
            answers = crew.on(crew.nodes[:1]).call(Receiver.claim, order, time.monotonic() - asked)
            first = answers[crew.nodes[0]][0]
            if first not in ("busy", "done"):
                answers |= crew.on(crew.nodes[1:]).call(Receiver.claim, order, 0)
                if all(state != "busy" for state, _ in answers.values()):
                    break
            crew.call(Receiver.release, False)
            if first == "done":
                return {}
            if not has_said and time.monotonic() - asked > 5:
                has_said = True
                say(f"waiting for another copy of {order['target']} to finish")
            time.sleep(pause * (1 + os.urandom(1)[0] / 256))
            pause = min(2 * pause, 0.25)
        if notices := {node: notice for node, (_, notice) in answers.items() if notice}:
            say(f"{order['target']} is not cached on {hostlist.fold_messages(notices)}")
        return {node: state for node, (state, _) in answers.items()}

    def _is_done_by_another(self, work: Handle, key: str, asked: float) -> bool:
        while not landing.has_receipt(work, key, time.monotonic() - asked):
            if landing.try_lock(work):
                landing.unlock(work)
                if time.monotonic() >= asked + self._deference:
                    return landing.has_receipt(work, key, time.monotonic() - asked)
            time.sleep(0.1)
        return True

    def close(self) -> None:
        if self._queue:
            landing.unlock(self._queue)
