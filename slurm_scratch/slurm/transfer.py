"""Slurm's own tools for moving one file between the nodes of a job."""

import os
import re
import shutil

from slurm_scratch import process
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.slurm.job import Job, client_env, step_network
from slurm_scratch.slurm.step import step_env

# Every node gets its own copy of a segment, over links that may be slow. Each block has a shorter limit.
_WHOLE_CALL = 6 * 3600


def sbcast(job: Job, source: str, target: str, block_timeout: float) -> None:
    """Given its leader's id, sbcast covers every component of a heterogeneous job."""
    options = ["--force", f"--jobid={job.id}", f"--timeout={max(10, int(block_timeout))}", "--send-libs=no"]
    process.run(["sbcast", *options, source, target], timeout=_WHOLE_CALL, env=client_env())


def has_sgather() -> bool:
    return bool(shutil.which("sgather", path=client_env()["PATH"]))


def is_plain(path: str) -> bool:
    """sgather quotes nothing, and hands its paths to scp."""
    return bool(re.fullmatch(r"/[\w@.+/-]+", path, re.ASCII))


def sgather(job: Job, source: str, target: str) -> None:
    """Copy `source` from each node that has it to `target`.HOSTNAME: directly if that is under /home or
    /scratch, and otherwise to the job's first node with scp."""
    if len(job.groups) > 1:
        raise ScratchError(
            "sgather cannot reach all of a heterogeneous job", "choose a DEST that the nodes share"
        )
    for path in source, target:
        if not is_plain(path):
            raise ScratchError(f"sgather cannot handle the characters in {path}")
    # sgather's own srun takes these as its options.
    step = {"OVERLAP": "1", "MEM_PER_NODE": "0", "GRES": "none", "CPU_BIND": "none", "MPI_TYPE": "none"}
    step |= {"NETWORK": network} if (network := step_network()) else {}
    shape = {"JOBID": job.id, "NNODES": str(len(job.nodes)), "NODELIST": hostlist.fold(job.nodes)}
    env = step_env(job) | {f"SLURM_{name}": value for name, value in (step | shape).items()}
    env |= {name: os.environ[name] for name in ("HOME", "SSH_AUTH_SOCK", "KRB5CCNAME") if name in os.environ}
    process.run(["sgather", "--keep", "--force", source, target], timeout=_WHOLE_CALL, env=env)
