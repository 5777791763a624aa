"""The one way to run an external command to its end."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence

from slurm_scratch.errors import ScratchError, explain

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run(
    command: Sequence[str],
    *,
    timeout: float,
    check: bool = True,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run `command` with no shell, a closed stdin, and a fixed environment to which `env` adds.

    Raises ScratchError if it cannot start, outlasts `timeout` or, with `check`, fails.
    """
    name = os.path.basename(command[0])
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": SYSTEM_PATH, "LC_ALL": "C", **(env or {})},
            encoding="utf-8",
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise ScratchError(f"{name} is not installed", f"install it, or put {name} on PATH") from None
    except OSError as error:
        raise ScratchError(f"cannot start {name}: {explain(error)}") from None
    try:
        stdout, stderr = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ScratchError(f"{name} gave no answer in {timeout:g}s") from None
    finally:
        if child.poll() is None:
            child.kill()
            # A process that is stuck on a dead disk outlives SIGKILL, so this wait has a limit too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
    if check and child.returncode:
        said = "; ".join(stderr.strip().splitlines()[-3:])
        raise ScratchError(f"{name} failed: {said or f'exit status {child.returncode}'}")
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)
