"""Slurm's environment, host lists and commands."""
