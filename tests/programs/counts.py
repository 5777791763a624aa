"""Three ranks under submitit, each of which counts in a file of its own."""

import os
import time
from pathlib import Path

import submitit


class Train(submitit.helpers.Checkpointable):
    def __call__(self):
        rank, steps = submitit.JobEnvironment().global_rank, int(os.environ["STEPS"])
        log = Path(os.environ["LOCAL_SCRATCH"], "ckpt", f"rank-{rank}")
        log.touch()
        while (done := len(log.read_text().split())) < steps * (rank + 1):
            with open(log, "a") as file:
                print(done, file=file)
            print("counted", flush=True)
            time.sleep(0.5 if "SLURM_RESTART_COUNT" not in os.environ else 0.05)
