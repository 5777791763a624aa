"""What to benchmark, and on which nodes."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slurm_scratch import config, location, readiness
from slurm_scratch.admin.bench import fio
from slurm_scratch.admin.bench.fio import Profile, Rates
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm.job import Job, job_id, node_name
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.text import counted, say

LOCAL = "local scratch"
# The p99 latency of reads at which each verdict ends.
_EXCELLENT_MS, _ACCEPTABLE_MS, _STALLING_MS = 5, 10, 20
_LEAST_RUNTIME = 0.1


@dataclass(frozen=True)
class BenchResult:
    node: str
    # The directory; or LOCAL, whose path differs from job to job.
    name: str
    write: Rates | None = None
    read: Rates | None = None
    error: str | None = None
    hint: str | None = None
    # How this result falls short of the other nodes, and of the baseline.
    outlier: tuple[str, ...] = ()
    regressions: tuple[str, ...] = ()

    @property
    def verdict(self) -> str | None:
        if not self.read:
            return None
        if self.read.p99_ms < _EXCELLENT_MS:
            return "excellent"
        if self.read.p99_ms <= _ACCEPTABLE_MS:
            return "acceptable"
        return "stalls likely" if self.read.p99_ms <= _STALLING_MS else "training will collapse at scale"

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "BenchResult":
        write, read = (
            Rates(**{key: float(value) for key, value in found[way].items()}) if found[way] else None
            for way in ("write", "read")
        )
        return cls(str(found["node"]), str(found["name"]), write, read, found["error"], found["hint"])


def choose_profile(base: Profile, **given: Any) -> Profile:
    """`base`, with each number that was given."""
    profile = replace(base, **{name: value for name, value in given.items() if value is not None})
    if not profile.block_size or profile.block_size % fio.ALIGNMENT:
        raise UsageError("--block-size must be a multiple of 4K")
    if profile.file_size < profile.block_size:
        raise UsageError("--file-size must be at least --block-size")
    if profile.runtime < _LEAST_RUNTIME:
        raise UsageError(f"--runtime must be at least {_LEAST_RUNTIME}s")
    return profile


def targets(directories: Sequence[str]) -> dict[str, str]:
    """The directories to measure, by name."""
    if "" in directories:
        raise UsageError("a directory's name is empty")
    paths = [os.path.abspath(os.path.expanduser(directory)) for directory in directories]
    try:
        local = _local_scratch()
    except ScratchError as error:
        local = ""
        if not paths:
            say(f"measuring only the current directory: {error}", error.hint)
    paths = paths or list(filter(None, [local, os.getcwd()]))
    return {LOCAL if path == local else path: path for path in paths}


def _local_scratch() -> str:
    settings = config.load()
    if os.geteuid() or job_id() or os.environ.get("LOCAL_SCRATCH") or not os.path.isdir(settings.root):
        return str(location.job_dir(settings))
    if refusal := readiness.refusal(settings):
        raise ScratchError(refusal, "run `scratch check`")
    return settings.root


def on_this_node(directories: dict[str, str], profile: Profile) -> Iterator[BenchResult]:
    fio.program()
    for path in directories.values():
        if not os.path.isdir(path):
            raise UsageError(f"{path} is not a directory")
    for name, path in directories.items():
        say(f"{path}: {profile}")
        yield _measure(name, path, profile)


def on_all_nodes(job: Job, directories: dict[str, str], profile: Profile) -> Iterator[BenchResult]:
    """One directory after another, so that all the nodes load shared storage at the same time."""
    with Agents(job, 3 * profile.patience, outlive=True, warn_after=math.inf) as agents:
        for name, path in directories.items():
            say(f"{path}, on {counted(len(job.nodes), 'node')}: {profile}")
            yield from agents.call(Bench.measure, name, path, profile).values()


class Bench(Worker):
    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._measuring = threading.Lock()

    def measure(self, name: str, path: str, profile: Profile) -> BenchResult:
        with self._measuring:
            return _measure(name, path, profile)

    def close(self) -> None:
        """Stop fio, and wait until `measure` has deleted its files."""
        while not self._measuring.acquire(timeout=0.1):
            import psutil

            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()


def _measure(name: str, path: str, profile: Profile) -> BenchResult:
    try:
        return BenchResult(node_name(), name, *fio.measure(path, profile))
    except ScratchError as error:
        return BenchResult(node_name(), name, error=str(error), hint=error.hint)
