"""Three ranks under submitit, each of which counts in a file of its own."""

import os
import sys
import time
from pathlib import Path

import submitit


class Count(submitit.helpers.Checkpointable):
    def __call__(self, steps):
        rank = submitit.JobEnvironment().global_rank
        log = Path(os.environ["LOCAL_SCRATCH"], "ckpt", f"rank-{rank}")
        log.touch()
        while (done := len(log.read_text().split())) < steps * (rank + 1):
            with open(log, "a") as file:
                print(done, file=file)
            time.sleep(1 if "SLURM_RESTART_COUNT" not in os.environ else 0.05)


dest, steps = sys.argv[1:]
run = f"scratch run --out ckpt:{dest} --every 3s --resume -- {sys.executable}"
executor = submitit.SlurmExecutor("logs", python=run)
executor.update_parameters(time=5, nodes=2, additional_parameters={"ntasks": 3})
print(executor.submit(Count(), int(steps)).job_id)
