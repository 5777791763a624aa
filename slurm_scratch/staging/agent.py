"""The name by which callers of every release start an agent. Each import here costs every node."""

import gc
import sys

gc.set_threshold(100_000)  # Imports and copies make objects by the thousand, and few cycles.
# msgspec loads this if it is installed, which doubles its own cost. We use none of its types.
sys.modules.setdefault("typing_extensions", None)  # type: ignore[arg-type]

from slurm_scratch.staging.agents.server import main  # noqa: E402

__all__ = ["main"]
