"""SCRATCH_DEBUG=1: each step, with its node and time, on stderr."""

import os
import time
from collections.abc import Callable

from slurm_scratch.text import say

_START = time.monotonic()
# Test this before work that only a trace needs.
is_on = os.environ.get("SCRATCH_DEBUG", "").strip().lower() not in ("", "0", "no", "false", "off")
# An agent has no stderr that anyone reads, and sends its lines to the caller.
forward: Callable[[str], None] | None = None


def trace(text: str, node: str = "") -> None:
    """`text` may reach a job's log, so it must hold no secret."""
    if not is_on:
        return
    if forward:
        forward(text)
    else:
        here = os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
        say(f"debug {time.monotonic() - _START:7.3f} {node or here}: {text}")
