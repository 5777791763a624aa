"""How many short jobs a second the cluster ends, with our hooks and with their peers."""

import statistics
import time

from tests.rigs.cluster import Cluster, wait_until

_SIMPLE_HOOKS = """
cd /etc/slurm
directory='/local/scratch/$SLURM_JOB_USER/$SLURM_JOB_ID'
hook() { printf '#!/bin/sh\\nPATH=/usr/bin:/bin\\n%s\\n' "$2" >"$1"; chmod +x "$1"; }
hook prolog "mkdir -p $directory && chown \\$SLURM_JOB_UID $directory && chmod 700 $directory"
hook epilog "rm -rf $directory"
hook task-prolog "echo export LOCAL_SCRATCH=$directory"
"""
_SIMPLE_CONF = "Prolog=/etc/slurm/prolog\nEpilog=/etc/slurm/epilog\nTaskProlog=/etc/slurm/task-prolog\n"
SETUPS = {
    "no hooks": {"hooks": False},
    "mkdir and rm -rf hooks": {"hooks": False, "setup": _SIMPLE_HOOKS, "conf": _SIMPLE_CONF},
    "the same, with our PrologFlags": {
        "hooks": False,
        "setup": _SIMPLE_HOOKS,
        "conf": _SIMPLE_CONF + "PrologFlags=Alloc,DeferBatch",
    },
    "slurm-scratch": {},
}
# With no hooks, the files stay.
_JOB = 'cd "${LOCAL_SCRATCH:-/local/shared}" && for n in {1..20}; do echo >"$SLURM_JOB_ID.$n" || exit; done'


def jobs_per_second(count, options):
    with Cluster(4, local="xfs", **options) as cluster:
        if options == SETUPS["no hooks"]:
            for node in cluster.nodes:
                cluster.on(node, "install -d -m 1777 /local/shared")
        array = cluster.submit(_JOB, f"--array=1-{count}", "--hold", "--output=/dev/null")
        start = time.monotonic()
        cluster.on("login", f"scontrol release {array.id}")
        wait_until(lambda: not cluster.on("login", "squeue --noheader").stdout, "the jobs", timeout=600)
        seconds = time.monotonic() - start
        states = cluster.on("login", "squeue --noheader --array --states=all --format=%T").stdout.split()
        assert states == ["COMPLETED"] * count, set(states)
        return count / seconds


def compare(count, rounds=3):
    """The setups take turns, so that a busy moment costs each alike."""
    rates = {name: [] for name in SETUPS}
    for _ in range(rounds):
        for name, options in SETUPS.items():
            rates[name].append(jobs_per_second(count, options))
    print(f"Jobs a second, in arrays of {count}: the median of {rounds}, and the range")
    for name, each in rates.items():
        print(f"  {name:<40}{statistics.median(each):>8.1f}  {min(each):.1f} to {max(each):.1f}")
