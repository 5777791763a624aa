"""Compares what the jobs say they wrote with what is on the disks."""

import subprocess
import time
from typing import NamedTuple

from tests.rigs.cluster import USERS
from tests.soak.nodes import SWEEP
from tests.soak.plan import ARCHIVE

REPLACED = "replaced by a later attempt's archive"
SITE_FILE = "/local/home/site-file"
# An idle node should hold only the top directories, an empty one for each user, the reserve, the usage
# log, the node's name, and the records of jobs that may come back.
_LEFTOVERS = """
exec 2>&1; cd /local
find scratch cache .slurm-scratch -mindepth 2 \\
  -regextype egrep -regex '.slurm-scratch/(reserve|usage|nodes|users|requeued|ended)/.*' -prune \\
  -o -type d -regex '(cache/.groups|.slurm-scratch/leases)/[^/]*' -o -printf '%s %p\\n'
[ ! -d .job ] || find .job -mindepth 1 -printf '%s %p\\n'
find /run/slurm-scratch/jobs -type f -printf '%s %p\\n'
"""


class Entry(NamedTuple):
    """A line that job.sh reported."""

    user: str
    job: str
    what: str
    attempt: str
    node: str
    details: list[str]

    def __str__(self):
        return f"{self.job} of {self.user}, attempt {self.attempt} on {self.node}: {' '.join(self.details)}"


def ledger(cluster):
    entries = []
    for user in USERS:
        for file in sorted((cluster.home(user) / "ledger").iterdir()):
            for what, attempt, node, *details in map(str.split, file.read_text().splitlines()):
                entries.append(Entry(user, file.name, what, attempt, node, details))
    return entries


def declared_results(entries):
    """What was made under `scratch run`, or before a `scratch stage-out` that succeeded."""
    declared = {(entry.job, entry.attempt) for entry in entries if entry.what == "declared"}
    return [entry for entry in entries if entry.what == "made" and (entry.job, entry.attempt) in declared]


def unpack(directory, top):
    """Makes `top` what a directory DEST would be, from the archive in `directory` and those beside it."""
    beside = directory / f"{ARCHIVE}.d"
    places = {path: top / path.parent.relative_to(beside) for path in beside.glob(f"*/**/{ARCHIVE}")}
    top.mkdir()
    for archive, place in ({directory / ARCHIVE: top} | places).items():
        if archive.exists():
            place.mkdir(parents=True, exist_ok=True)
            subprocess.run(["tar", "-xpf", archive, "-C", place], check=True)
    return top


def where_saved(dest, result, is_archive):
    """Only the documented names count, and only with every byte right."""
    stem, size = result.details
    expected = f"{result.job} {result.attempt} {result.node} {stem}".ljust(int(size))
    name = f"{stem}.{result.attempt}"
    places = {
        "saved": [dest / name, dest / f"{name}.{result.node}"],
        "rescued": dest.glob(f"rescued-*.{result.attempt}/{result.node}/{name}"),
        "kept as a last good copy": dest.glob(f"replaced-*/{name}*"),
    }
    for outcome, paths in places.items():
        if any(path.is_file() and path.read_text() == expected for path in paths):
            return outcome
    attempts = (int(path.suffix[1:]) for path in dest.glob("first-*"))
    if is_archive and max(attempts, default=0) > int(result.attempt):
        return REPLACED
    return "lost"


def leftovers(cluster, patience=100):
    """Each path that the timer's sweeps do not remove, with its size. An empty file counts as one byte.

    A slurmstepd that could not reach the controller lives on for a minute, and its job's files with it.
    """
    deadline = time.monotonic() + patience
    while True:
        found = {}
        for node in cluster.nodes:
            for line in cluster.on(node, f"{SWEEP}\n{_LEFTOVERS}", check=False).stdout.splitlines():
                size, _, path = line.partition(" ")
                found[f"{node}:{path}"] = max(int(size), 1) if size.isdigit() else 1
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(2)


def bystanders_deleted(cluster):
    """The jobs leave links to these."""
    gone = [
        f"{node}:{SITE_FILE}"
        for node in cluster.nodes
        if cluster.on(node, f"test -e {SITE_FILE}", check=False).returncode
    ]
    return gone + [f"~{user}/data" for user in USERS if not (cluster.home(user) / "data/large").exists()]


def logs(cluster):
    return {
        log.name: log.read_text(errors="replace")
        for user in USERS
        for log in (cluster.home(user) / "logs").iterdir()
    }
