"""The manual's examples. A `bash` or `python` block is run by a test. An `sh` block installs something."""

import re

from tests.rigs.installed import CHECKOUT

# Words of the recipes that only tests/environments and tests/programs run, since their programs are large.
WITH_REAL_PROGRAMS = [
    "gmx mdrun",
    "finetune.py",
    "embed.py",
    "python fit.py",
    "import os, lightning",
    "submitit",
    "--logs",
    "tensorboard --logdir",
    "snakemake --cores",
    "snakemake --executor",
    "apptainer exec",
    "jupyter lab",
]
# How the manual of release 0.2 got past the time limit. Scripts like it must go on working.
REQUEUES_ITSELF = """#!/bin/bash
#SBATCH --time=24:00:00 --signal=USR1@600 --requeue --open-mode=append
scratch run --out ckpt:~/results/%j --every 30m --resume -- \\
    srun python long.py "$LOCAL_SCRATCH/ckpt" || exit
[[ -e ~/results/$SLURM_JOB_ID/done ]] || scontrol requeue "$SLURM_JOB_ID"
"""
# Its long.py, which needs two attempts.
LONG = """
import os, pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
state = pathlib.Path(sys.argv[1], "state")
if state.exists():
    state.write_text(state.read_text() + ", second half")
    state.with_name("done").touch()
else:
    print("working", flush=True)
    signal.sigwait([signal.SIGUSR1])
    state.write_text("first half")
"""


def examples(page):
    """Each as shell."""
    blocks = re.findall(r"^```(bash|python)\n(.*?)^```$", (CHECKOUT / page).read_text(), re.M | re.S)
    return [text if language == "bash" else f"python - <<'END'\n{text}END\n" for language, text in blocks]


def example(page, words):
    (found,) = (text for text in examples(page) if words in text)
    return found


def listing(page, words):
    """A block in any language, as it is."""
    blocks = re.findall(r"^```\w+\n(.*?)^```$", (CHECKOUT / page).read_text(), re.M | re.S)
    (found,) = (text for text in blocks if words in text)
    return found
