"""`python -I -m slurm_scratch.jobs.rescue NAME`: one try at saving a parked job's results.

Root reads nothing in the parked directory. The copy is a process of the user's, and all that comes
back from it is a status and one line of text.
"""

import contextlib
import ctypes
import os
import pwd
import resource
import select
import signal
import subprocess
import sys
import time

from slurm_scratch.config import Config
from slurm_scratch.errors import explain
from slurm_scratch.jobs import emptying, parked, places, reserve, retention, settings, tree
from slurm_scratch.jobs.outcome import Report
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.records import Record
from slurm_scratch.log import log
from slurm_scratch.process import SYSTEM_PATH
from slurm_scratch.units import format_duration

_PR_SET_PDEATHSIG = 1


def run(config: Config, name: str) -> None:
    report = Report()
    try:
        lock = parked.lock(name)
    except TimeoutError:
        return
    with lock:
        if item := parked.load(places.state(config.root, f"parked/{name}")):
            _try(config, item, report)
    retention.hold_to_size(config, report)
    emptying.empty(config, report)


def _try(config: Config, item: Parked, report: Report) -> None:
    expired = retention.has_expired(config, item)
    item = item._replace(tries=item.tries + 1, tried=time.time())
    _note(config, item)
    whose = f"job {item.record.job} of {item.record.user}"
    if not (reason := copy_as_user(config, item)):
        log(f"rescue: saved the results of {whose}")
        parked.discard(config.root, item.name)
        return
    item = item._replace(tried=time.time(), size=tree.measure(f"{item.path}/data"), reason=reason)
    _note(config, item)
    log(f"rescue: try {item.tries} for {whose} failed: {reason}", warning=True)
    if expired:
        retention.drop_expired(config, item, report)


def _note(config: Config, item: Parked) -> None:
    # A full disk is no reason to leave results on it.
    with contextlib.suppress(OSError):
        reserve.with_room(config.root, lambda: parked.save(item))


def copy_as_user(config: Config, item: Parked) -> str:
    """Why the results are not saved, or nothing if they are."""
    record, limits = item.record, config.rescue
    command = [sys.executable, "-I", "-m", "slurm_scratch.staging.rescue"]
    command += ["--job", record.job, "--attempt", str(record.attempt), "--node", record.node]
    command += ["--keep-until", str(int(item.since + limits.keep)), item.directory]
    groups, env = _account(record)
    prctl = ctypes.CDLL(None).prctl

    def confine() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (limits.memory, limits.memory))
        # The lock and the time limit both end with this process.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
            env=env,
            user=record.uid,
            group=record.gid,
            extra_groups=groups,
            umask=0o077,
            start_new_session=True,
            preexec_fn=confine,  # noqa: PLW1509 - this process has no threads.
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"cannot start {sys.executable} as {record.user}: {explain(error)}"
    return _await(child, limits.timeout)


def _account(record: Record) -> tuple[list[int], dict[str, str]]:
    env = {"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", "USER": record.user}
    with contextlib.suppress(KeyError):
        # The name may since have been given to someone else.
        if (account := pwd.getpwnam(record.user)).pw_uid == record.uid:
            return os.getgrouplist(record.user, record.gid), {**env, "HOME": account.pw_dir}
    return [record.gid], env


def _await(child: "subprocess.Popen[bytes]", timeout: float) -> str:
    assert child.stderr
    deadline, said, pipe = time.monotonic() + timeout, b"", child.stderr.fileno()
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (more := os.read(pipe, 1 << 16)):
            break
        said = (said + more)[-8192:]
    try:
        status = child.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        # A process that is stuck on a dead file server outlives this. Holding the lock until it
        # ends keeps more from piling up behind it.
        child.wait()
        return f"it did not end in {format_duration(timeout)}"
    if status < 0:
        return f"it was killed by signal {-status}"
    last_line = said.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("scratch: ")
    return (last_line[: parked.REASON_LENGTH] or f"exit status {status}") if status else ""


if __name__ == "__main__":
    run(settings.load(), sys.argv[1])
