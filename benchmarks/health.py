"""How long `scratch check` takes, and whether `scratch bench` gives the figure that fio gives by hand."""

import json
import statistics
import subprocess
import tempfile

from benchmarks.result import Result
from tests.rigs.cluster import Cluster
from tests.rigs.installed import environment

# The same pattern as a person would type it. fio lays out the files before it reads them.
FIO = """fio --name=loader --output-format=json --group_reporting --thread --numjobs=32 --nrfiles=2
    --filesize=3m --bs=1m --rw=randread --file_service_type=random --direct=1
    --time_based --ramp_time=250ms --runtime=1500ms"""


def _on_node(cluster, command):
    """The median time of a command, taken on the node so that entering it does not count."""
    times = cluster.on("n1", f"set -e; TIMEFORMAT=%R; for _ in 1 2 3 4 5; do time {command} >/dev/null; done")
    return statistics.median(map(float, times.stderr.split()))


def _check():
    with Cluster(1, config="health: {textfile: /run/scratch.prom, min_free: 0}\n") as cluster:
        cluster.run("true")
        yield Result("check, idle node", _on_node(cluster, "scratch check"), "the promise", 1, target=1)
        fill = "cd $LOCAL_SCRATCH; seq 100000 | xargs touch; echo ready; sleep 600"
        cluster.submit(fill).wait_for("ready")
        yield Result(
            "check, a job with 100,000 files", _on_node(cluster, "scratch check"), "the promise", 1, target=1
        )
        du = _on_node(cluster, "du -s /local")
        yield Result("status, a job with 100,000 files", _on_node(cluster, "scratch status"), "du", du)


def _report(command, directory):
    return json.loads(subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout)


def _bench():
    command = [environment() / "bin/scratch", "bench", "--quick", "--json", "."]
    ours, theirs = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            ours.append(_report(command, directory)["results"][0]["read"]["mb_per_s"])
            theirs.append(_report(FIO.split(), directory)["jobs"][0]["read"]["bw_bytes"] / 1e6)
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    yield Result("bench --quick, reads", ours, "fio by hand", theirs, unit="MB/s")


def measure():
    yield from _check()
    yield from _bench()
