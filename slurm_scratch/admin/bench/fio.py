"""Runs fio in one directory with a data loader's pattern, and leaves nothing behind."""

import contextlib
import errno
import json
import mmap
import os
import resource
import shutil
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from slurm_scratch import process
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm.job import client_env
from slurm_scratch.units import MiB, format_duration, format_size

# Direct I/O needs its buffers and its blocks aligned to this.
ALIGNMENT = 4096
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Profile:
    workers: int = 32
    files: int = 64
    file_size: int = 3 * MiB
    block_size: int = MiB
    depth: int = 1
    runtime: float = 180
    ramp: float = 5
    direct: bool = True

    @property
    def size(self) -> int:
        return self.workers * self.files * self.file_size

    @property
    def patience(self) -> float:
        """How long one pass may take: its set time, and the files written at a crawl of 5 MiB/s."""
        return self.ramp + self.runtime + 120 + self.size / (5 * MiB)

    def __str__(self) -> str:
        time = format_duration(self.ramp + self.runtime)
        return f"{format_size(self.size)} of files, {time} of writes, then {time} of reads"


# As many workers as in the full run, since latency, and so the verdict, depends on their number.
QUICK = Profile(files=2, runtime=1.5, ramp=0.25)


@dataclass(frozen=True)
class Rates:
    mb_per_s: float
    iops: float
    p99_ms: float
    # The share of the CPUs open to fio that it kept busy. Near 1, requests wait for a CPU, not the disk.
    cpu_load: float = 0


def program() -> str:
    if found := shutil.which("fio", path=client_env()["PATH"]):
        return found
    raise ScratchError("fio is not installed", "install the fio package, or put fio on PATH")


def measure(directory: str, profile: Profile) -> tuple[Rates, Rates]:
    """The rates of random writes, and then of random reads."""
    try:
        # ramfs and some FUSE filesystems give their size as 0.
        if (disk := shutil.disk_usage(directory)).total and disk.free < profile.size:
            needs = f"needs {format_size(profile.size)}, but {format_size(disk.free)} is free"
            raise ScratchError(needs, "use fewer --files or --workers; --quick needs 192 MiB")
        _allow_open_files(profile.workers * profile.files + 100)
        with _workspace(directory) as workspace:
            if profile.direct:
                _try_direct_io(workspace)
            # A block that was never written is read without touching the disk, so fill the files first.
            _fio(workspace, profile, "write", "--rw=write", "--end_fsync=1")
            timed = [
                "--time_based",
                "--file_service_type=random",
                f"--ramp_time={round(profile.ramp * 1000)}ms",
                f"--runtime={round(profile.runtime * 1000)}ms",
            ]
            write = _fio(workspace, profile, "write", "--rw=randwrite", *timed)
            return write, _fio(workspace, profile, "read", "--rw=randread", *timed)
    except OSError as error:
        raise ScratchError(explain(error)) from None


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > hard:
        raise ScratchError(f"needs {count} open files, but the limit is {hard}", "use fewer --files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


@contextlib.contextmanager
def _workspace(directory: str) -> Iterator[str]:
    """A new directory, under a name that is safe for fio, which gives ':', '$' and '\\' special meanings."""

    def stop(number: int, _: object) -> None:
        # Slurm sends TERM twice, and people press Ctrl-C twice.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as undo:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # An agent ignores them all.
                undo.callback(signal.signal, number, signal.signal(number, stop))
        path = tempfile.mkdtemp(prefix=".scratch-bench-", dir=directory)
        undo.callback(shutil.rmtree, path)
        descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        undo.callback(os.close, descriptor)
        undo.callback(signal.pthread_sigmask, signal.SIG_BLOCK, _STOP_SIGNALS)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield f"/proc/{os.getpid()}/fd/{descriptor}/."


def _try_direct_io(workspace: str) -> None:
    try:
        probe = os.open(f"{workspace}/probe", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DIRECT, 0o600)
        try:
            os.write(probe, mmap.mmap(-1, ALIGNMENT))
        finally:
            os.close(probe)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        hint = "--buffered measures it through the page cache"
        raise ScratchError("this filesystem does not support direct I/O", hint) from None


def _fio(workspace: str, profile: Profile, direction: str, *options: str) -> Rates:
    command = [
        program(),
        "--output-format=json",
        "--name=loader",
        f"--directory={workspace}",
        "--filename_format=$jobnum.$filenum",
        # Workers that are processes would live on when fio is killed.
        "--thread",
        "--group_reporting",
        "--create_serialize=0",
        "--percentile_list=99",
        f"--numjobs={profile.workers}",
        f"--nrfiles={profile.files}",
        f"--filesize={profile.file_size}",
        f"--bs={profile.block_size}",
        f"--iodepth={profile.depth}",
        # With libaio a filesystem may do the I/O inside the submit call, so count from before that.
        "--lat_percentiles=1",
        f"--ioengine={'psync' if profile.depth == 1 else 'libaio'}",
        f"--direct={int(profile.direct)}",
        *options,
    ]
    output = process.run(command, timeout=profile.patience, env=client_env()).stdout
    try:
        # fio may print notes before its report.
        report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        group = report["jobs"][0]
        found = group[direction]
        p99 = found["lat_ns"]["percentile"]["99.000000"] / 1e6
        # These are percentages of one CPU, for the average worker.
        load = (group["usr_cpu"] + group["sys_cpu"]) / 100 * profile.workers / len(os.sched_getaffinity(0))
        mb_per_s = found["bw_bytes"] / 1e6
        return Rates(round(mb_per_s, 2), round(found["iops"], 1), round(p99, 3), round(load, 2))
    except (ValueError, LookupError):
        hint = "try a longer --runtime; fio must be version 3 or later"
        raise ScratchError(f"fio reported no finished {direction}", hint) from None
