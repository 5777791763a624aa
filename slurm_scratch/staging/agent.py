"""The name by which callers of every release start an agent."""

from slurm_scratch.staging.agents.server import main

__all__ = ["main"]
