"""Starts work that must outlive the hook or the sweep that asks for it."""

import os
import sys
import time

from slurm_scratch.config import Config

_NO_STDIO = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in (0, 1, 2)]
_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
_SYSTEMD_PATIENCE = 3
_SIGKILL = 9


def start(module: str, *arguments: str) -> None:
    """Run a module of this package as root, in a unit of its own or else in a process group of its own."""
    command = [sys.executable, "-I", "-m", f"slurm_scratch.{module}", *arguments]
    if not (os.path.isdir("/run/systemd/system") and _start_unit(module, command)):
        # Slurm waits for a hook's output to close, then kills its process group. This call returns
        # only when the child has left both. conda's Pythons cannot give it a session.
        os.posix_spawn(command[0], command, _ENV, file_actions=_NO_STDIO, setpgroup=0)


def report_to_fleet(config: Config) -> None:
    """The report has a process of its own, so that a hung mount holds up nothing else."""
    if config.fleet.directory:
        start("admin.fleet.publish")


def _start_unit(module: str, command: list[str]) -> bool:
    # Starting a fixed unit would do nothing while it is still deleting an earlier job's files.
    unit = f"--unit=slurm-scratch-{module.rpartition('.')[2]}-{os.urandom(4).hex()}"
    options = ["--quiet", "--no-block", "--collect", unit, f"--description=slurm-scratch {module}"]
    try:
        child = os.posix_spawn(
            "/usr/bin/systemd-run", ["systemd-run", *options, *command], _ENV, file_actions=_NO_STDIO
        )
    except OSError:
        return False
    deadline = time.monotonic() + _SYSTEMD_PATIENCE
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return status == 0
        time.sleep(0.002)
    os.kill(child, _SIGKILL)
    return False
