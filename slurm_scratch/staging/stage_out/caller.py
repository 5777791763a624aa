"""stage-out, as its caller sees it: settle the names, then have every node write its part."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_scratch import layout, location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError, explain
from slurm_scratch.slurm import hostlist, transfer
from slurm_scratch.slurm.job import current_job
from slurm_scratch.staging import paths, progress
from slurm_scratch.staging.agents import codec
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.stage_out import conflicts
from slurm_scratch.staging.stage_out.listing import OutputSpec
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.upload import Report, open_destination
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_size

ROUTES = ("auto", "direct", "sgather")
_WAVES = 16


@dataclass(frozen=True)
class StageOutOptions:
    remove: bool = False
    via: str = "auto"
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    dry_run: bool = False


@dataclass
class Saved:
    """What --json prints."""

    path: str
    dest: str
    nodes: int = 0
    files: int = 0
    bytes: int = 0
    copied_files: int = 0
    copied_bytes: int = 0
    renamed: int = 0
    seconds: float = 0

    def closing_line(self) -> str:
        where = f"from {counted(self.nodes, 'node')} to {self.dest}"
        return progress.closing_line(
            "saved", self.path, self.files, self.bytes, self.copied_bytes, where, self.seconds
        )


def output_spec(
    root: str, scratch: str, path: str, dest: str, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> OutputSpec:
    Filter(include, exclude)  # Refuses a bad pattern here, and not on every node.
    relative, filled = paths.inside(scratch, path), paths.destination(dest)
    real, swept = (
        os.path.realpath(paths.common_part(filled)),
        [layout.scratch_dir(root), layout.cache_dir(root)],
    )
    if any(paths.is_within(real, os.path.realpath(directory)) for directory in (scratch, *swept)):
        raise UsageError(
            f"{dest} is inside scratch, which goes when the job ends", "give a DEST on shared storage"
        )
    return {
        "scratch": scratch,
        "path": relative,
        "dest": filled,
        "include": [*include],
        "exclude": [*exclude],
    }


def stage_out(path: str, dest: str, options: StageOutOptions, config: Config) -> Saved:
    if options.via not in ROUTES:
        raise UsageError(f"'{options.via}' is not a route", f"choose from {', '.join(ROUTES)}")
    spec = output_spec(
        config.root, str(location.job_dir(config)), path, dest, options.include, options.exclude
    )
    with Agents(current_job(), config.staging.stall_timeout) as agents:
        work = StageOut(agents, spec)
        work.look()
        saved = work.saved
        if options.dry_run:
            work.list_files()
            amount = f"{counted(saved.files, 'file')}, {format_size(saved.bytes)}"
            say(f"would save {saved.path} ({amount}) from {counted(saved.nodes, 'node')} to {saved.dest}")
            return saved
        work.save(work.indirect_nodes(options.via))
        say(saved.closing_line())
        if options.remove:
            work.remove()
        return saved


def blind_nodes(agents: Agents, dest: str, nodes: Sequence[str]) -> list[str]:
    """Make DEST and check that it can be written. Returns the nodes on which that path is something else."""
    directory = open_destination(paths.common_part(dest)).label
    probe = f"{directory}/.scratch-probe.{os.urandom(8).hex()}"
    try:
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        raise ScratchError(f"cannot write in {directory}: {explain(error)}") from None
    try:
        return [node for node, sees in agents.on(nodes).call(Saver.sees, probe).items() if not sees]
    finally:
        os.unlink(probe)


def not_shared(dest: str, nodes: list[str]) -> ScratchError:
    message = f"{hostlist.fold(nodes)}: {paths.common_part(dest)} is not the directory that it is here"
    return ScratchError(message, "give a DEST on storage that the nodes share")


class StageOut:
    """One pass over one output. A node that fails does not keep the others from saving theirs."""

    def __init__(self, agents: Agents, spec: OutputSpec) -> None:
        self._agents, self._spec, self._start = agents, spec, time.monotonic()
        self._failures: dict[str, ScratchError] = {}
        self._holders: list[str] = []
        self.saved = Saved(
            os.path.join(spec["scratch"], spec["path"]).rstrip("/"), paths.on_node(spec["dest"], "%N")
        )

    @property
    def _working(self) -> list[str]:
        return [node for node in self._holders if node not in self._failures]

    def look(self, is_interim: bool = False) -> None:
        holdings, self._failures = self._agents.on().attempt(Saver.look, self._spec)
        self._holders = [node for node, holding in holdings.items() if holding["exists"]]
        if not self._holders and self._failures:
            raise self._agents.error(self._failures)
        if not self._holders:
            raise Missing(f"{self.saved.path} does not exist" + " on any node" * (len(holdings) > 1))
        self.saved.nodes = len(self._holders)
        self.saved.files = sum(holding["files"] for holding in holdings.values())
        self.saved.bytes = sum(holding["bytes"] for holding in holdings.values())
        special = {node: holding["special"] for node, holding in holdings.items() if holding["special"]}
        if special and not is_interim:
            say(f"left out, as it is a FIFO, socket or device: {hostlist.fold_messages(special)}")

    def list_files(self) -> None:
        nodes = self._holders
        while nodes:
            found = self._agents.on(nodes).call(Saver.more_files)
            nodes = [node for node, files in found.items() if files]
            for node in nodes:
                where = f" from {node}" * (len(self._agents.nodes) > 1)
                for path, size in found[node]:
                    say(f"would copy {path} ({format_size(size)}){where}")

    def indirect_nodes(self, via: str) -> list[str]:
        """The nodes whose files must go through sgather."""
        dest = self._spec["dest"]
        blind = blind_nodes(self._agents, dest, [] if via == "sgather" else self._working)
        if via == "sgather" and not self._agents.is_in_process:
            return self._working
        if blind and (via == "direct" or not transfer.has_sgather()):
            raise not_shared(dest, blind)
        if blind:
            say(f"using sgather for {hostlist.fold(blind)}, where {self.saved.dest} is not shared")
        return blind

    def _settle_names(self) -> None:
        agents = self._agents
        listed, failures = agents.on(self._working).attempt(Saver.names, agents.nodes)
        self._failures |= failures
        # Each text is dropped as it is decoded: for a million files, it has 10 MB.
        names = conflicts.Names({node: _decoded(*listed.pop(node)) for node in list(listed)})
        verdicts = names.verdicts()
        if any(map(any, verdicts.values())):
            digests, failures = agents.on(self._working).attempt(Saver.digests, _as_text(verdicts))
            self._failures |= failures
            if not failures:
                verdicts = names.verdicts(
                    {node: codec.decode(bytes, digests.pop(node)) for node in list(digests)}
                )
        assigning = agents.on(self._working)
        self._failures |= assigning.attempt(Saver.assign, _as_text(verdicts), names.taken(), agents.nodes[0])[
            1
        ]

    def save(self, indirect: Sequence[str] = (), spread: tuple[float, threading.Event] | None = None) -> None:
        """`spread` makes it an interim pass: nodes take turns over so many seconds, or until the event."""
        agents, saved = self._agents, self.saved
        if len(agents.nodes) > 1 and paths.NODE not in self._spec["dest"]:
            self._settle_names()
        direct = [node for node in self._working if node not in indirect]
        if spread:
            reports = self._copy_in_waves(direct, *spread)
        else:
            with progress.shown(os.path.basename(saved.path), saved.bytes, agents.bytes_done):
                reports = self._copy(direct, False)
                if senders := [node for node in self._working if node in indirect]:
                    from slurm_scratch.staging.stage_out.sgather import gather

                    reports |= gather(agents, self._spec, senders)
        self._failures |= agents.on(self._working).attempt(Saver.finish)[1]
        saved.copied_files = sum(report["copied_files"] for report in reports.values())
        saved.copied_bytes = sum(report["copied_bytes"] for report in reports.values())
        saved.renamed = sum(report["renamed"][0] for report in reports.values())
        saved.seconds = round(time.monotonic() - self._start, 3)
        if saved.renamed and not spread:
            example = next(filter(None, (report["renamed"][1] for report in reports.values())))
            say(
                f"nodes hold different files of one name; kept {saved.renamed:,} under names like {example}",
                "put %N in DEST to give each node a directory of its own",
            )
        if self._failures:
            raise agents.error(self._failures)

    def _copy(self, nodes: list[str], is_interim: bool) -> dict[str, Report]:
        reports, failures = self._agents.on(nodes).attempt(Saver.copy, is_interim)
        self._failures |= failures
        return reports

    def _copy_in_waves(self, nodes: list[str], seconds: float, hurry: threading.Event) -> dict[str, Report]:
        size, reports = -(-len(nodes) // _WAVES), {}
        gap = seconds * size / max(1, len(nodes))
        while nodes:
            wave, start = nodes if hurry.is_set() else nodes[:size], time.monotonic()
            reports.update(self._copy(wave, True))
            if nodes := nodes[len(wave) :]:
                hurry.wait(start + gap - time.monotonic())
        return reports

    def remove(self) -> None:
        kept = self._agents.on(self._holders).call(Saver.remove)
        if kept := {node: why for node, why in kept.items() if why}:
            raise self._agents.error(
                {node: ScratchError(f"did not remove {why}") for node, why in kept.items()}
            )


class Missing(ScratchError):
    """No node has the PATH."""


def _as_text(verdicts: dict[str, bytearray]) -> dict[str, str]:
    return {node: codec.encode(verdict) for node, verdict in verdicts.items()}


def _decoded(keys: str, flags: str) -> tuple[bytes, bytes]:
    return codec.decode(bytes, keys), codec.decode(bytes, flags)
