"""A sync as its caller sees it. Of many ranks that ask at once, one does the work for all."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from slurm_scratch import debug, layout, location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm.job import current_job, head_start, node_name
from slurm_scratch.staging import paths, progress
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files.locks import try_lock, unlock, work_directory
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.sync import node
from slurm_scratch.staging.sync.node import Syncer
from slurm_scratch.staging.sync.plan import Bid, Plan
from slurm_scratch.staging.transports.relay import Relay
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_duration, format_size

R = TypeVar("R")

# Other ranks may still be writing.
_TRIES = 5


@dataclass
class Synced:
    """What --json prints. The counts are 0 for a caller whose sync another has made."""

    path: str
    nodes: int
    copied_files: int = 0
    copied_bytes: int = 0
    removed_files: int = 0
    seconds: float = 0


def sync(given: str, config: Config) -> Synced:
    asked, scratch = time.time_ns(), str(location.job_dir(config))
    path = _resolved(given, scratch)
    with Agents(current_job(), config.staging.stall_timeout) as agents, contextlib.ExitStack() as stack:
        work = Sync(agents, scratch, path, config)
        if agents.is_in_process:
            if not os.path.lexists(work.synced.path):
                raise ScratchError(f"{work.synced.path} does not exist")
            return work.synced
        is_on_a_node = node_name() in agents.nodes and os.path.isdir(scratch)
        if is_on_a_node:
            queue = work_directory(scratch, "/sync-queue")
            fcntl.flock(queue.fd, fcntl.LOCK_EX)
            stack.callback(unlock, queue)
            if _is_done_by_another(scratch, path, asked, len(agents.nodes)):
                return work.synced
        work.take_turn()
        if not (is_on_a_node and node.is_synced_since(scratch, path, asked)):
            work.run()
        return work.synced


def _resolved(given: str, scratch: str) -> str:
    """Returns PATH relative to scratch. `given` starts from the current directory if that is in scratch."""
    real, start = os.path.realpath(scratch), scratch
    with contextlib.suppress(FileNotFoundError):
        start = os.getcwd() if paths.is_within(os.getcwd(), real) else scratch
    path = os.path.realpath(os.path.join(start, os.path.expanduser(given))) if given else ""
    # A link to a file, or one that leads out of scratch, is synced as the link that it is.
    if not (os.path.isdir(path) and paths.is_within(path, real)) and given:
        directory, name = os.path.split(os.path.join(start, os.path.expanduser(given)).rstrip("/"))
        path = os.path.join(os.path.realpath(directory), name)
    path = paths.inside(scratch, path)
    if path.startswith(".scratch-") or path == layout.TMP:
        raise UsageError(f"{given} is each node's own", "give a directory that your program writes in")
    return path


def _is_done_by_another(scratch: str, path: str, asked: int, nodes: int) -> bool:
    """Waits while a sync is under way."""
    turn, deadline = node.turn(scratch), time.monotonic() + head_start(nodes)
    while not node.is_synced_since(scratch, path, asked):
        if try_lock(turn):
            unlock(turn)
            if time.monotonic() >= deadline:
                return node.is_synced_since(scratch, path, asked)
        time.sleep(0.05)
    return True


class Sync:
    def __init__(self, agents: Agents, scratch: str, path: str, config: Config) -> None:
        self._agents, self._scratch, self._path, self._settings = agents, scratch, path, config.staging
        self.synced = Synced(os.path.join(scratch, path).rstrip("/"), len(agents.nodes))

    def take_turn(self) -> None:
        """The first node decides between callers. The turn ends with the agents."""
        for nodes in self._agents.nodes[:1], self._agents.nodes[1:]:
            self._agents.on(nodes).call(Syncer.take_turn, self._scratch)

    def run(self) -> None:
        agents, synced, start = self._agents, self.synced, time.monotonic()
        for tries_left in reversed(range(_TRIES)):
            try:
                plan = self._deliver()
                break
            except Changed as error:
                debug.trace(f"trying again: {error}")
                if not tries_left:
                    raise Changed(
                        f"nothing was synced: {error}", "sync when nothing is writing to it"
                    ) from None
        self._require_all(agents.on().try_call(Syncer.apply))
        self._require_all(agents.on().try_call(Syncer.conclude))
        synced.copied_files, synced.copied_bytes, synced.removed_files = plan.files, plan.bytes, plan.removed
        synced.seconds = round(time.monotonic() - start, 3)
        done = [f"copied {counted(plan.files, 'file')} ({format_size(plan.bytes)})"] if plan.files else []
        done += [f"removed {counted(plan.removed, 'file')}"] if plan.removed else []
        where = f"on {counted(synced.nodes, 'node')} in {format_duration(synced.seconds)}"
        say(f"synced {synced.path} {where}: {', '.join(done) or 'no file had changed'}")

    def _require_all(self, answers: tuple[dict[str, R], dict[str, ScratchError]]) -> dict[str, R]:
        """Unlike `Agents.call`, this fails only once no node is at work."""
        results, failures = answers
        if failures:
            raise self._agents.error(failures)
        return results

    def _deliver(self) -> Plan:
        """Plans the sync, and brings the files to each node that needs them. Nothing in PATH changes yet."""
        agents = self._agents
        offers = self._require_all(agents.on().try_call(Syncer.bids, self._path))
        plan = agents.here("planning", lambda: Plan([self._metered(own) for own in offers.values()]))
        if plan.is_empty:
            raise ScratchError(f"{self.synced.path} does not exist on any node")
        agents.call(Syncer.expect, list(plan.orders.packed()))
        if any(order.holders and order.entry.kind == FILE for order in plan.orders):
            self._carry(plan)
        self._require_all(agents.on().try_call(Syncer.verify))
        return plan

    def _metered(self, packed: list[bytes]) -> Iterator[Bid]:
        for bid in spool.unpack(Bid, packed):
            self._agents.meter.steps += 1
            yield bid

    def _carry(self, plan: Plan) -> None:
        agents, name = self._agents, os.path.basename(self.synced.path)
        if not self._settings.relay:
            hint = "go through shared storage, with stage-out and stage-in"
            raise ScratchError("sync needs the relay, which this site has turned off", hint)
        files = progress.Files(plan.files, lambda: agents.files_done() / len(agents.nodes))
        with (
            contextlib.closing(Relay(agents, agents.nodes, Syncer, self._settings, plan.bytes)) as relay,
            progress.shown(name, plan.bytes, lambda: agents.bytes_done() / len(agents.nodes), files),
        ):
            relay.send(())
