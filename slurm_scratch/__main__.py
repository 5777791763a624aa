from slurm_scratch.cli.main import main

main()
