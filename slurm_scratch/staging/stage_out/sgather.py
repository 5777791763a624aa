"""Stage-out through sgather: nodes pack segments, and the caller unpacks them into DEST."""

import contextlib
import functools
import os
import tempfile

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import transfer
from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import segments
from slurm_scratch.staging.stage_out.attempt import Attempt
from slurm_scratch.staging.stage_out.dest import Dest, flush_filesystem
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.packing import RemoteUpload
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.staging.stage_out.stage import Stage
from slurm_scratch.staging.stage_out.upload import Uploaded


def gather(
    agents: Agents, spec: OutputSpec, attempt: Attempt, generation: str, nodes: list[str]
) -> dict[str, Uploaded]:
    """Leaves the generation as the nodes' own uploads would."""
    assert agents.job
    work = f"{spec.scratch}/{layout.WORK}"
    outbox, dest = f"{work}/results-{os.urandom(6).hex()}", Dest(attempt)
    hosts = agents.on(nodes).call(Saver.start_packing, outbox)
    stage = Stage(f"{generation}/tree", dest, attempt.umask, reuses=True)
    unpackers = {node: RemoteUpload(stage, dest) for node in nodes}

    def finish() -> dict[str, Uploaded]:
        uploads = {node: unpacker.finish() for node, unpacker in unpackers.items()}
        flush_filesystem(stage.top)
        for node, unpacker in unpackers.items():
            unpacker.part.write(f"{generation}/part-{node}", {}, durable=False)
        return uploads

    with tempfile.TemporaryDirectory(prefix=".scratch-gather.", dir=_inbox(agents, work)) as inbox:
        sending, limit = nodes, 4 * segments.size_for(inbox) // len(nodes)
        while sending := [
            node for node, has_more in agents.on(sending).call(Saver.pack, limit).items() if has_more
        ]:
            transfer.sgather(agents.job, outbox, f"{inbox}/from")
            for node in sending:
                batches = segments.read(f"{inbox}/from.{hosts[node]}")
                try:
                    agents.here(
                        "unpacking a segment", functools.partial(unpackers[node].take, batches, agents.meter)
                    )
                except ScratchError as error:
                    raise agents.error({node: error}) from None
    return agents.here("flushing DEST", finish)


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
