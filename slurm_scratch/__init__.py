"""Private, self-cleaning NVMe scratch for Slurm jobs, with fast staging to every node."""

from slurm_scratch.errors import ScratchError

__version__ = "0.1.0"
__all__ = ["ScratchError"]
