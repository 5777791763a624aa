"""Whether COMMAND will get Slurm's TERM, and time to act on it, when the job is ended early.

With proctrack/cgroup, Slurm signals only the process that it started, and with proctrack/pgid its group.
Either way it kills the rest of the step as soon as that process has ended, which a shell does at once.
"""

import contextlib
import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm.job import ask_slurm
from slurm_scratch.text import say


def warn_if_out_of_reach(command: Sequence[str]) -> None:
    top = os.environ.get("SLURM_TASK_PID", "")
    if not (top.isdecimal() and "SLURMD_NODENAME" in os.environ) or int(top) == os.getpid() or os.isatty(0):
        return
    name = os.path.basename(command[0])
    # srun's tasks are the top processes of a step of their own.
    if name != "srun" and not _is_passed_on(int(top)) and _step_dies_with_its_shell():
        say(
            f"at scancel or the time limit, {name} will be killed with no chance to handle TERM",
            "if it needs that, write `exec scratch run ...` as the script's last line, or start it with srun",
        )


def _is_passed_on(shell: int) -> bool:
    """Whether the script looks like `trap 'kill $!' TERM; scratch run ... & wait`."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell ignores it for what it starts with &.
        return False
    with contextlib.suppress(OSError):
        if mask := re.search(rb"^SigCgt:\s(\w+)", Path(f"/proc/{shell}/status").read_bytes(), re.MULTILINE):
            caught = {number for number in signal.Signals if int(mask[1], 16) & 1 << (number - 1)}
            # For a trap on EXIT, bash catches every fatal signal, such as SYS, and dies.
            return signal.SIGTERM in caught and signal.SIGSYS not in caught
    return False


def _step_dies_with_its_shell() -> bool:
    with contextlib.suppress(OSError, ScratchError):
        # This spares the controller a question from each job at nearly every site.
        if b"/step_" in Path("/proc/self/cgroup").read_bytes():
            return True
        shown = ask_slurm("scontrol", "show", "config", timeout=5)
        return bool(re.search(r"^ProctrackType\s*= proctrack/(cgroup|pgid)", shown, re.MULTILINE))
    return False
