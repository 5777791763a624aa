"""run --background, as its caller sees it: link each input at once, and copy it while COMMAND runs."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import as_failure
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.files.manifest import Manifest
from slurm_scratch.staging.files.reader import Changed, Tree
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.files.writer import NoSpace
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.subset import Siblings
from slurm_scratch.staging.stage_in import claims, doubts, visibility
from slurm_scratch.staging.stage_in.caller import Staged, StageIn, StageInOptions
from slurm_scratch.staging.stage_in.spec import BackgroundSpec, TransferSpec
from slurm_scratch.staging.stage_in.swaps import Swapper
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_duration, format_size

_LEAVE_OUT = "leave out --background, or stage that input first with `scratch stage-in`"
# The seconds for which a copy that was told to stop may hold up the save.
_PATIENCE = 2


class Output(NamedTuple):
    """An --out: the full path of its PATH, and the directory that holds its DEST on every node."""

    path: str
    dest: str


class _Linked(NamedTuple):
    """A source whose copy is still to be made."""

    staging: "_Linking"
    source: OnDisk
    listing: Manifest
    transfer: TransferSpec


class _Linking(StageIn):
    """A stage-in that makes only links, and adds to `linked` what `copy` is to be given later."""

    outputs: Sequence[Output]
    linked: list[_Linked]

    def _stage(self, source: Source, overlays: bool = False) -> dict[str, Staged]:
        assert isinstance(source, OnDisk)
        self._check(source)
        staged, listing = self._result(source.label, source.name), self._list(source)
        transfer = self._describe(source, listing)
        spec = BackgroundSpec(source.label, is_tree=os.path.isdir(source.label), is_linking=True)
        linking = replace(transfer, background=spec, receipt=f"{transfer.receipt} links")
        self._run(source, listing, linking, staged)
        # Another caller may have made the links, and may end first.
        if staged.via or not (staged.cached_nodes or _overlap(source.label, os.path.realpath(self._scratch))):
            transfer.background = spec._replace(is_linking=False)
            transfer.receipt = os.urandom(8).hex()  # Each caller finds out for itself what is local.
            self.linked.append(_Linked(self, source, listing, transfer))
        return self._results(source, listing, staged, b"")

    def _check(self, source: OnDisk) -> None:
        labels = source.labels if isinstance(source, Siblings) else {source.name: source.label}
        for output in self.outputs:
            dest = os.path.realpath(output.dest)
            for name, label in labels.items():
                if _overlap(label, dest) or _overlap(self._result(label, name).path, output.path):
                    message = "--background is for inputs that stay as they are"
                    raise UsageError(f"{message}, and {label} is part of an --out", _LEAVE_OUT)
        if self._agents.is_in_process:
            return
        seeing = visibility.seeing(self._agents, self._agents.nodes, source.tree, is_vouched_for=True)
        if blind := hostlist.fold([node for node in self._agents.nodes if node not in seeing]):
            message = f"--background needs shared storage, and {blind} cannot see {source.label}"
            raise UsageError(message, _LEAVE_OUT)

    def _run(self, source: OnDisk, listing: Manifest, transfer: TransferSpec, staged: Staged) -> None:
        with contextlib.closing(claims.Claim(self._agents, self._scratch, transfer.lock)) as claim:
            self._transfer(source, transfer, claim, lambda: listing, staged)

    def copy(self, linked: _Linked) -> None:
        self._asked, self._delivery.shows_progress = time.monotonic(), False
        source = linked.source
        self._run(source, linked.listing, linked.transfer, self._result(source.label, source.name))


def _overlap(one: str, other: str) -> bool:
    return paths.is_within(one, other) or paths.is_within(other, one)


class Background:
    """Call `link` for the inputs, `start` just before COMMAND, and `close` when that has ended."""

    def __init__(self, agents: Agents, outputs: Sequence[Output]) -> None:
        self._agents, self._copying, self._outputs = agents, agents.channel(), outputs
        self._token, self._linked = os.urandom(8).hex(), list[_Linked]()
        self._thread: threading.Thread | None = None
        self._reporting = threading.Lock()
        self._has_reported = self._is_closing = self._is_settled = False
        # A source that has changed fails the run. A copy that fails does not, as the links still work.
        self._change: ScratchError | None = None
        self._has_copy_failed = False

    def link(
        self, scratch: str, config: Config, options: StageInOptions, given: Sequence[str]
    ) -> list[Staged]:
        staging = _Linking(self._copying, scratch, config, options)
        staging.outputs, staging.linked = self._outputs, self._linked
        return staging.stage(given)

    def start(self) -> None:
        if not self._linked:
            return
        self._copying.call(Swapper.begin, self._token)
        say(f"copying {self._title} in the background, so `find -type f` and `tar` may see links")
        self._start = time.monotonic()
        self._thread = parallel.spawn(self._copy)

    def close(self, has_succeeded: bool) -> ScratchError | None:
        """Stops the copy. Returns why the run must fail, if it must.

        Unless COMMAND `has_succeeded`, no time is spent on looking at the sources again."""
        if not self._thread:
            return None
        self._is_closing, agents = True, self._agents.channel()
        self._report("COMMAND ended first")
        self._thread.join(_PATIENCE)
        kept_open, _ = agents.on().try_call(Swapper.end, self._token)
        files = Tally()
        for path in sorted({path for found in kept_open.values() for path in found}):
            files.add(path)
        if files:
            hint = "COMMAND opened it before the copy came; stage it first, without --background"
            say(f"held open on shared storage throughout, so its copy was of no use: {files}", hint)
        if has_succeeded and not (self._is_settled or self._change):
            self._check_sources(agents)
        return self._change

    @property
    def _title(self) -> str:
        return ", ".join(linked.source.title for linked in self._linked)

    def _copy(self) -> None:
        why = "what room is left is for results"
        try:
            for linked in self._linked:
                linked.staging.copy(linked)
        except NoSpace:
            pass
        except Changed as error:
            why, self._change = "a source has changed", _mixed(error)
        except Exception as error:
            why, self._has_copy_failed = f"the copy failed: {as_failure(error)}", True
        is_whole = self._report(why)
        if is_whole and not self._is_closing:
            self._check_sources(self._agents.channel())
            self._is_settled = True

    def _report(self, why_not_all: str) -> bool:
        """Stop the copy and say how far it got, once. True if that is all the way."""
        with self._reporting:
            if self._has_reported:
                return False
            self._has_reported = True
            by_node, _ = self._agents.channel().on().try_call(Swapper.stop, self._token)
        local = total = 0
        for linked in self._linked:
            sizes = [by_node.get(node, {}).get(linked.transfer.id, 0) for node in self._agents.nodes]
            local += _local(linked, sizes)
            total += linked.listing.size
        where = f"on {counted(len(self._agents.nodes), 'node')}"
        if local == total and self._has_copy_failed:
            say(f"some of {self._title} may be read in place: {why_not_all}")
        elif local == total:
            seconds = format_duration(time.monotonic() - self._start)
            say(f"all of {self._title} ({format_size(total)}) is local {where} after {seconds}")
        else:
            amount = f"{format_size(local)} of {self._title} ({format_size(total)})"
            say(f"{amount} is local {where}, and the rest is read in place: {why_not_all}")
        return local == total and not self._has_copy_failed

    def _check_sources(self, agents: Agents) -> None:
        """Look for changes in the sources. The copy notices one only in a file that it has yet to read."""
        try:
            for linked in self._linked:
                tree = agents.here("opening an input", functools.partial(_as_it_is_now, linked.source))
                look = functools.partial(doubts.look_again, tree, linked.listing, agents.meter)
                if doubted := agents.here("checking an input for changes", look):
                    target = linked.transfer.target
                    top = os.path.dirname(target) if linked.transfer.members else target
                    doubts.settle_swapped(agents, tree, doubted, os.path.join(linked.transfer.scratch, top))
        except Changed as error:
            self._change = _mixed(error)
        except ScratchError as error:
            say(f"cannot tell whether the inputs have changed: {error}")


def _as_it_is_now(source: OnDisk) -> Tree:
    """Open the source again by its path, as the links do. That may no longer lead to what was listed."""
    fresh.refresh_way_to(source.label)
    if not os.path.exists(source.label):
        raise Changed(f"{source.label} vanished while it was being copied")
    return Tree(source.label, source.tree.follow)


def _local(linked: _Linked, sizes: list[int]) -> int:
    """The bytes that every node which is to have them has, given each node's count."""
    if not linked.transfer.is_sharded:
        return min(*sizes, linked.listing.size)
    shares = [0] * len(sizes)
    for entry in linked.listing:
        shares[entry.owner] += entry.size
    return sum(map(min, shares, sizes))


def _mixed(error: Changed) -> ScratchError:
    return ScratchError(f"{error}, so COMMAND may have read two versions of its input", _LEAVE_OUT)
