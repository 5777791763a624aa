"""Lets one caller at a time fill a target, so that many ranks or jobs that ask at once get one copy."""

import contextlib
import fcntl
import os
import time

from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import head_start, node_name
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.locks import try_lock, unlock, work_directory
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.stage_in.node import Receiver
from slurm_scratch.staging.stage_in.spec import Answer, State, TransferSpec
from slurm_scratch.staging.stage_in.target import has_receipt
from slurm_scratch.text import say

# The seconds after which a caller says that it is waiting for another.
_SAY_AFTER = 5


class Claim:
    """Callers on one node queue before they start agents. Agents then claim the target on every node."""

    def __init__(self, agents: Agents, scratch: str, lock: str) -> None:
        self._agents = agents
        self._work: Handle | None = None
        self._queue: Handle | None = None
        if not agents.is_in_process and node_name() in agents.nodes:
            with contextlib.suppress(ScratchError, OSError):  # The agents will say what is wrong.
                self._work = work_directory(scratch, lock)
                self._queue = descriptors.below(self._work, "queue")
        self._head_start = head_start(len(agents.nodes))

    def is_first(self) -> bool:
        return not self._queue or (try_lock(self._queue) and not self._head_start)

    def take(self, transfer: TransferSpec, asked: float) -> dict[str, State]:
        """Claim the target on every node, and return their states: none if another caller made the copy."""
        if self._work and self._queue:
            fcntl.flock(self._queue.fd, fcntl.LOCK_EX)
            if self._is_done_by_another(self._work, transfer.receipt, asked):
                return {}
        agents, pause, has_said = self._agents, 0.02, False
        while True:
            transfer.id = os.urandom(8).hex()
            # Everyone tries the first node first, and nobody waits while holding a claim.
            answers = agents.on(agents.nodes[:1]).call(Receiver.claim, transfer, time.monotonic() - asked)
            first = answers[agents.nodes[0]].state
            if first not in ("busy", "done"):
                answers |= agents.on(agents.nodes[1:]).call(Receiver.claim, transfer, 0)
                if all(answer.state != "busy" for answer in answers.values()):
                    break
            agents.call(Receiver.release, False)
            if first == "done":
                return {}
            if not has_said and time.monotonic() - asked > _SAY_AFTER:
                has_said = True
                say(f"waiting for another copy of {_title(transfer)} to finish")
            time.sleep(pause * (1 + os.urandom(1)[0] / 256))
            pause = min(2 * pause, 0.25)
        if refusal := _refusal(transfer, answers):
            agents.call(Receiver.release, False)
            raise refusal
        if notices := {node: answer.notice for node, answer in answers.items() if answer.notice}:
            say(f"{_title(transfer)} is not cached on {hostlist.fold_messages(notices)}")
        return {node: answer.state for node, answer in answers.items()}

    def _is_done_by_another(self, work: Handle, key: str, asked: float) -> bool:
        while not has_receipt(work, key, time.monotonic() - asked):
            if try_lock(work):
                unlock(work)
                if time.monotonic() >= asked + self._head_start:
                    return has_receipt(work, key, time.monotonic() - asked)
            time.sleep(0.1)
        return True

    def close(self) -> None:
        if self._queue:
            unlock(self._queue)


def _title(transfer: TransferSpec) -> str:
    return transfer.title if transfer.members or transfer.adapter else transfer.target


def _refusal(transfer: TransferSpec, answers: dict[str, Answer]) -> UsageError | None:
    directory, taken = os.path.join(transfer.scratch, os.path.dirname(transfer.target)), Tally()
    for name, old, new in sorted({case for answer in answers.values() for case in answer.taken}):
        taken.add(f"{old} and {new} would both be {os.path.join(directory, name)}")
    hint = "give each its own --to, or delete the first one's copy"
    return UsageError(str(taken), hint) if taken else None
