"""The name by which `jobs.rescue`, of this release or an earlier one, starts `run.rescue`."""

from slurm_scratch.staging.run.rescue import main

if __name__ == "__main__":
    main()
