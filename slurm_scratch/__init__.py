"""Private, self-cleaning NVMe scratch for Slurm jobs, with fast staging to every node."""

from slurm_scratch.errors import ScratchError

__version__ = "0.3.0"
__all__ = ["ScratchError", "job_dir", "stage_in", "stage_out", "sync"]

# Every hook imports this package, so the functions are loaded only when they are asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from slurm_scratch.api import job_dir, stage_in, stage_out, sync
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'slurm_scratch' has no attribute '{name}'")
        from slurm_scratch import api

        return getattr(api, name)
