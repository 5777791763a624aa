"""`scratch rescue --this-node`: the user makes the rescue, with credentials that the sweep's tries lack."""

import os

from slurm_scratch import config
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import parked, settings
from slurm_scratch.slurm.job import node_name
from slurm_scratch.staging.rescue import NodeRescue


def rescue(job: int) -> None:
    own = [
        (item, item.since + each.rescue.keep)
        for each in settings.each_root(config.load())
        for item in parked.read_all(each.root)
        if item.record.job == str(job) and item.record.uid == os.getuid()
    ]
    if not own:
        hint = f"`scratch status {job}` names the nodes that do; run this there, with srun -w NODE"
        raise ScratchError(f"{node_name()} holds no parked results of job {job}", hint)
    for item, until in own:
        work = NodeRescue(item.directory, item.record.job, str(item.record.attempt), item.record.node, until)
        if failures := work.run():
            raise failures[0]
        # The sweep's next try then has nothing to copy, and frees the space.
        work.forget()
        parked.ask_for_retry(item)
