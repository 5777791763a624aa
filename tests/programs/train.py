"""A rank of a training run: a sharded checkpoint at each step, a `latest` pointer, the last two kept, and a
log that stays open. Each rank decides alone what to resume from, and says what it found there."""

import os
import random
import shutil
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

RANK, JOB = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_JOB_ID"])
TOP, END = Path(os.environ["LOCAL_SCRATCH"], "ckpt"), Path.home() / f"end-{JOB}"
LATEST, LOG = TOP / "latest", TOP / f"log-{RANK}"


def say(line):
    os.write(1, f"rank {RANK} {line}\n".encode())


def state(step):
    logged = LOG.read_bytes()
    return {
        f"weights-{RANK}": torch.arange(50_000) + step * (RANK + 1),
        f"label-{RANK}": f"step-{step} of job {JOB}.",
        f"log-{RANK}": (len(logged), zlib.crc32(logged)),
    }


def load():
    if not LATEST.exists():
        say("loaded step-0 of job 0.")
        return 0
    pointer, loaded = LATEST.read_text(), state(0)
    dcp.load(loaded, checkpoint_id=TOP / (name := pointer.split()[0]), no_dist=True)
    weights, label, (size, crc) = loaded.values()
    step = int(name.removeprefix("step-"))
    assert label == pointer, f"{label} is not {pointer}"
    assert torch.equal(weights, state(step)[f"weights-{RANK}"]), "the weights are of another step"
    assert zlib.crc32(LOG.read_bytes()[:size]) == crc, "the log is not the checkpoint's"
    say(f"loaded {label}")
    return step


def save(step):
    dcp.save(state(step), checkpoint_id=TOP / f"step-{step}")
    if RANK == 0:
        (TOP / "latest.new").write_text(f"step-{step} of job {JOB}.")
        os.replace(TOP / "latest.new", LATEST)
        say(f"wrote step-{step}")
    dist.barrier()
    for directory in TOP.glob("step-*"):
        if int(directory.name.removeprefix("step-")) < step - 1:
            shutil.rmtree(directory)


with LOG.open("a", buffering=1) as log:
    try:
        step = load()
    except BaseException as error:
        say(f"BAD RESUME: {error!r}")
        raise
    dist.init_process_group("gloo", f"tcp://n1:{20_000 + JOB}", rank=RANK, world_size=2)
    ends = torch.zeros(1)
    while not ends:
        step += 1
        time.sleep(random.Random(step).choice([0.02, 0.1, 0.3, 0.6]))
        print(f"step {step} of job {JOB}", file=log)
        save(step)
        dist.all_reduce(ends := torch.tensor([float(END.exists())]))
