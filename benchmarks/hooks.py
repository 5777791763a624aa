"""What the hooks add to each job, measured on a node of the test cluster with scratch on XFS."""

import json

from benchmarks.jobs import AT_WORK
from benchmarks.result import Result
from tests.rigs.cluster import Cluster
from tests.rigs.node import HOOKS, Node

FILES = 100_000

# Runs on the node. The commands take turns, so that a busy moment costs each of them alike.
_TIMER = """
import json, os, statistics, subprocess, sys, time
rounds, commands = json.load(sys.stdin)
times = {name: [] for name in commands}
for job in range(100, 100 + rounds):
    env = {"SLURM_JOB_ID": str(job), "SLURM_JOB_USER": "alice", "SLURMD_NODENAME": "n1"}
    env |= {"SLURM_JOB_UID": "61001", "SLURM_JOB_GID": "61001"}
    for name, (before, command) in commands.items():
        if before:
            subprocess.run(["/bin/bash", "-ec", before], env={**os.environ, **env}, check=True)
        start = time.perf_counter()
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
        times[name].append(time.perf_counter() - start)
print(json.dumps({name: statistics.median(each) for name, each in times.items()}))
"""
_SETTLE = f"while {AT_WORK}; do sleep 0.02; done"
_FILL = f"for d in {{1..100}}; do mkdir -p $d; (cd $d; touch {{1..{FILES // 100}}}); done; sync -f ."


def _medians(node, rounds, **commands):
    """Each command is the shell that prepares for it, and its arguments."""
    node.reset()
    return json.loads(node.run("python /tmp/timer.py", stdin=json.dumps([rounds, commands])).stdout)


def measure():
    with Cluster(1, local="xfs:4G") as cluster:
        node = Node(cluster)
        node.run("cat >/tmp/timer.py; echo '#!/bin/sh' >/tmp/empty; chmod +x /tmp/empty", stdin=_TIMER)
        prolog, epilog = f"{HOOKS}/prolog", f"{HOOKS}/epilog"

        python = [str(cluster.bin / "python"), "-IS", "-c", ""]
        took = _medians(node, 40, prolog=("", [prolog]), python=("", python))
        yield Result("prolog", took["prolog"], "python -IS", took["python"], target=2.5)

        first = (f"{prolog}; /tmp/empty", ["/tmp/empty"])
        took = _medians(node, 40, warm=first, task=("", [f"{HOOKS}/task-prolog"]), sh=("", ["/tmp/empty"]))
        yield Result("task prolog", took["task"], "an empty sh script", took["sh"], target=2)

        job = f"{_SETTLE}; {prolog}; cd /local/scratch/alice/$SLURM_JOB_ID"
        took = _medians(
            node,
            3,
            empty=(job, [epilog]),
            full=(f"{job}; {_FILL}", [epilog]),
            rm=(f"{_SETTLE}; mkdir /local/tree; cd /local/tree; {_FILL}", ["/bin/rm", "-rf", "/local/tree"]),
        )
        work = f"epilog, {FILES:,} files"
        yield Result(work, took["full"], "rm -rf", took["rm"], target=1 / 20)
        yield Result(work, took["full"], "epilog, no files", took["empty"], target=1.5)
