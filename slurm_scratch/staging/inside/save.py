"""`scratch save`: has each `run` of a job save now, and waits for that."""

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.inside.node import Inspector
from slurm_scratch.staging.inside.visit import Visit
from slurm_scratch.staging.requests import Answer


def save_now(visit: Visit) -> list[Answer]:
    answers = [answer for own in visit.ask(Inspector.ask_runs, visit.job.id).values() for answer in own]
    if not answers:
        visit.require_all()
        raise ScratchError(
            f"job {visit.job.id} has no `scratch run` with --out or --here whose COMMAND is running",
            f"copy its files with: srun --jobid={visit.job.id} --overlap -N1 -n1 scratch stage-out PATH DEST",
        )
    return answers
