"""Stage-out through sgather: nodes pack segments, and the caller unpacks them into DEST."""

import contextlib
import os
import tempfile

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import transfer
from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import segments
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, Entry, Manifest
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_out.listing import OutputSpec
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.upload import Report, open_destination


class _Arrivals:
    """One node's entries."""

    def __init__(self, destination: Destination) -> None:
        self.destination, self.size = destination, 0
        self._directories, self._links = Manifest(), Manifest()

    def unpack(self, segment: str) -> None:
        for batch in segments.read(segment):
            for piece in batch:
                if piece.entry.kind == FILE:
                    self.destination.write(piece)
                    self.size += piece.length
                elif piece.entry.kind != DIRECTORY:
                    self._links.add(piece.entry)
                elif piece.entry.path:
                    self.destination.make_directory(piece.entry)
                    self._directories.add(piece.entry)

    def link(self) -> None:
        for entry in self._links:
            self.destination.make_link(entry)

    def finish(self) -> None:
        for entry in reversed(self._directories):
            self.destination.finish_directory(entry)
        self.destination.finish_directory(Entry(0, DIRECTORY, 0, 0, 0, 0, 0, 0, b""))


def gather(agents: Agents, spec: OutputSpec, nodes: list[str]) -> dict[str, Report]:
    assert agents.job
    work = f"{spec['scratch']}/{layout.WORK}"
    outbox = f"{work}/results-{os.urandom(6).hex()}"
    hosts = agents.on(nodes).call(Saver.start_packing, outbox)
    with contextlib.ExitStack() as stack:
        inbox = stack.enter_context(
            tempfile.TemporaryDirectory(prefix=".scratch-gather.", dir=_inbox(agents, work))
        )
        arrivals = {node: _Arrivals(open_destination(paths.on_node(spec["dest"], node))) for node in nodes}
        for arrival in arrivals.values():
            stack.callback(arrival.destination.close)
        sending, limit = nodes, 4 * segments.size_for(inbox) // len(nodes)
        while sending := [
            node for node, has_more in agents.on(sending).call(Saver.pack, limit).items() if has_more
        ]:
            transfer.sgather(agents.job, outbox, f"{inbox}/from")
            for node in sending:
                try:
                    arrivals[node].unpack(f"{inbox}/from.{hosts[node][0]}")
                except ScratchError as error:
                    raise agents.error({node: error}) from None
        for step in _Arrivals.link, _Arrivals.finish:
            for arrival in arrivals.values():
                step(arrival)
    return {
        node: {
            "copied_files": arrival.destination.files,
            "copied_bytes": arrival.size,
            "renamed": hosts[node][1],
        }
        for node, arrival in arrivals.items()
    }


def _inbox(agents: Agents, work: str) -> str:
    """sgather writes directly under /home and /scratch. Elsewhere it uses scp to the first node."""
    home = os.path.expanduser("~")
    if home.startswith(("/home/", "/scratch/")) and transfer.is_plain(home):
        with (
            contextlib.suppress(OSError),
            tempfile.NamedTemporaryFile(prefix=".scratch-probe.", dir=home) as probe,
        ):
            if all(agents.call(Saver.sees, probe.name).values()):
                return home
    if node_name() != agents.nodes[0]:
        raise ScratchError("sgather cannot deliver to this host", f"run stage-out on {agents.nodes[0]}")
    os.makedirs(work, 0o700, exist_ok=True)
    return work
