"""Settles whether a file whose ctime moved during the copy was given another name, or was rewritten.

Only its contents can tell, as a program may keep the size and set the mtime back.
"""

from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files.copying import digest
from slurm_scratch.staging.files.manifest import Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.stage_in.audience import Audience
from slurm_scratch.staging.stage_in.node import Receiver


def settle(
    agents: Agents, nodes: list[str], tree: Tree, listing: Manifest, audience: Audience | None
) -> None:
    """Raises `Changed` unless each node's copy of such a file is as the source is now."""
    if not (numbers := tree.doubted.union(*agents.on(nodes).call(Receiver.doubted).values())):
        return
    entries = {entry.number: entry for entry in listing if entry.number in numbers}

    def read(entry: Entry) -> tuple[int, str]:
        file = tree.open(entry)
        if audience and audience.why_not(file):  # A chmod moves the ctime too.
            raise tree.changed(entry)
        found = digest(file, entry.size, agents.meter)
        tree.check(entry, file)
        return entry.number, found

    step = "reading the files whose ctime has moved"
    digests = agents.here(step, lambda: list(parallel.ordered(read, entries.values(), tree.workers)))
    for unlike in agents.on(nodes).call(Receiver.drop_unlike, digests).values():
        if unlike:
            raise tree.changed(entries[unlike[0]])
