"""`python -I -m slurm_scratch.jobs.sweep [hook]`: what the timer, cron and the hooks start."""

import sys

from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.jobs import settings
from slurm_scratch.jobs.sweep import sweep
from slurm_scratch.log import log

try:
    sweep.run(settings.load(), "hook" if sys.argv[1:] == ["hook"] else "timer")
except (ScratchError, OSError) as error:
    log(f"sweep: {explain(error)}", warning=True)
    sys.exit(1)
