"""`scratch rescue`: a user's request that a job's parked results be tried again now, or go to another DEST.

Only a job gets a user onto a node, so a short one runs this module there. Its epilog starts the try.
"""

import os
import sys
import tempfile
from typing import TypedDict

from slurm_scratch import config, mounts, process
from slurm_scratch.admin.status import job_status
from slurm_scratch.errors import ScratchError, UsageError, explain, explain_with_path
from slurm_scratch.jobs import parked, settings
from slurm_scratch.slurm import hostlist, ids
from slurm_scratch.slurm.ids import JobId
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging import parallel
from slurm_scratch.staging.run import journal
from slurm_scratch.staging.run.journal import Name
from slurm_scratch.staging.save.spec import output_spec

# Seconds to wait for a node to take the job, and for that to end.
_IMMEDIATE, _TIMEOUT = 10, 90
_AT_ONCE = 8
# Every host has these, so results that a node put there would pass for saved.
_ON_EACH_HOST = ("/tmp", "/var/tmp", "/dev/shm", "/run")
# A site may refuse a job that has none of these.
_FOR_SUBMITTING = ("SLURM_ACCOUNT", "SLURM_QOS", "SLURM_RESERVATION")


class Asked(TypedDict):
    """What --json prints for a node."""

    node: str
    # now; later, at the node's own next try; or failed.
    state: str
    # Why the state is not "now".
    reason: str | None


def ask(text: str, to: str | None, nodelist: str | None) -> list[Asked]:
    wanted = ids.parse(text)
    dest = "" if to is None else _make_dest(to)
    parts, warnings = _parked_parts(wanted)
    nodes = sorted({name.node for name in parts}) if nodelist is None else hostlist.expand(nodelist)
    if warnings and not nodes:
        raise ScratchError(warnings[0], "name the job's nodes with -w")
    if not nodes:
        hint = f"see `scratch status {text.strip()}`; if your home is full, name the job's nodes with -w"
        raise ScratchError(f"no parked results of job {text.strip()} are on record", hint)

    def ask_node(node: str) -> Asked:
        own = [name for name in parts if name.node == node]
        jobs = {str(name.job) for name in own} or {str(wanted.number)}
        failure = ""
        try:
            if dest and not _sees(node, dest):
                return Asked(node=node, state="failed", reason=f"it does not see {dest} as this host does")
        except ScratchError as error:
            failure = str(error)
        inode = str(os.stat(dest).st_ino) if dest and failure else ""
        unwritten = [name for name in own if dest and not journal.set_other_dest(name, dest, inode)]
        try:
            if not failure:
                _run_on(node, sys.executable, "-m", __name__, dest, *jobs)
        except ScratchError as error:
            failure = str(error)
        if failure:
            return Asked(node=node, state="later" if own and not unwritten else "failed", reason=failure)
        return Asked(node=node, state="now", reason=None)

    return list(parallel.ordered(ask_node, nodes, _AT_ONCE))


def _make_dest(to: str) -> str:
    """DEST is made on this host, so that one which will not do is refused at once."""
    root = config.load().root
    if "%" in to.replace("%%", ""):
        raise UsageError("--to takes no patterns", "write %% for a percent sign")
    dest = output_spec(root, f"{root}/scratch", ".", to).dest
    for directory in root, *_ON_EACH_HOST:
        if mounts.is_below(os.path.realpath(dest), os.path.realpath(directory)):
            raise UsageError(f"--to {to}: each host has its own {directory}", "give a DEST on shared storage")
    try:
        os.makedirs(dest, exist_ok=True)
    except OSError as error:
        raise ScratchError(f"cannot make {dest}: {explain(error)}") from None
    if not os.access(dest, os.W_OK | os.X_OK):
        raise ScratchError(f"you cannot write in {dest}")
    return dest


def _parked_parts(wanted: JobId) -> tuple[list[Name], list[str]]:
    """Also returns why any of the journal cannot be read."""
    parts = []
    by_job, warnings = job_status.read_journal(wanted, is_slurm_silent=False)
    for entries in by_job.values():
        is_task = any(wanted.has_task(entry.task) for entry in entries.values())
        for name, entry in entries.items():
            is_meant = is_task if wanted.tasks else wanted.number in (name.job, name.array)
            if is_meant and name.node and entry.state in ("parked", "rescuing"):
                parts.append(name)
    return parts, warnings


def _sees(node: str, dest: str) -> bool:
    """Whether a file that is made here shows on the node, which may have its own directory of that name."""
    with tempfile.NamedTemporaryFile(dir=dest, prefix=".scratch-") as file:
        return "seen" in _run_on(node, "sh", "-c", 'test ! -e "$0" || echo seen', file.name).split()


def _run_on(node: str, *command: str) -> str:
    env = client_env() | {name: os.environ[name] for name in _FOR_SUBMITTING if name in os.environ}
    sinfo = ["sinfo", "--noheader", f"--nodes={node}", "--Node", "--format=%R"]
    if not (partitions := process.run(sinfo, timeout=_TIMEOUT, env=env).stdout.split()):
        raise ScratchError("it is in no partition that you can use")
    srun = ["srun", "--job-name=scratch-rescue", f"--nodelist={node}", f"--partition={','.join(partitions)}"]
    srun += ["--nodes=1", "--ntasks=1", "--time=1", f"--immediate={_IMMEDIATE}", "--chdir=/", "--quiet"]
    return process.run([*srun, *command], timeout=_TIMEOUT, env=env).stdout


def _ask_here(dest: str, *jobs: str) -> None:
    items = [item for each in settings.each_root(config.load()) for item in parked.read_all(each.root)]
    if not (own := [item for item in items if item.record.job in jobs and item.record.uid == os.getuid()]):
        raise ScratchError("it holds no parked results of that job")
    for item in own:
        parked.ask_for_retry(item, dest)


if __name__ == "__main__":
    try:
        _ask_here(*sys.argv[1:])
    except (OSError, ScratchError) as failure:
        sys.exit(explain_with_path(failure))
