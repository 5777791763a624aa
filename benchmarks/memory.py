"""The largest process, and the time, while two nodes stage and save very many small files."""

import re

from benchmarks.result import Result
from tests.rigs.cluster import Cluster

# Runs a command, and watches the peak memory of all of the user's processes meanwhile.
_WATCH = """
import psutil, re, subprocess, sys, time
start, peak, child = time.perf_counter(), 0, subprocess.Popen(sys.argv[1:])
while child.poll() is None:
    for process in psutil.process_iter(["username"]):
        try:
            if process.info["username"] == "alice":
                status = open(f"/proc/{process.pid}/status").read()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\\s*(\\d+)", status))])
        except OSError:
            pass
    time.sleep(0.1)
print("measured", peak / 1024, time.perf_counter() - start)
sys.exit(child.returncode)
"""
_FILL = """
import os, sys
for number in range(int(sys.argv[1])):
    if not number % 1000:
        os.makedirs(directory := f"/many/set/{number // 1000}")
    open(f"{directory}/sample-{number:09}.json", "w").close()
"""
# Each node makes its share of the files, and then all wait until a pass of --every has saved them.
_COMMAND = """
import os, sys, time
count, node = int(sys.argv[1]), os.environ["SLURMD_NODENAME"]
os.chdir(os.environ["LOCAL_SCRATCH"] + "/out")
for number in range(count):
    if not number % 1000:
        os.makedirs(directory := f"{node}/{number // 1000}")
    open(f"{directory}/sample-{number:09}.json", "w").close()
open(last := f"{node}/job-{os.environ['SLURM_JOB_ID']}", "w").close()
while not os.path.exists(f"/many/out/{last}"):
    time.sleep(1)
"""


def _cluster():
    return Cluster(2, local="tmpfs", setup="mkdir /many; mount -t tmpfs tmpfs /many")


def _watched(cluster, commands):
    """The MiB and the seconds of each, in one job."""
    (cluster.home() / "watch.py").write_text(_WATCH)
    script = "\n".join(f"python watch.py scratch {command}" for command in commands)
    found = re.findall(r"measured (\S+) (\S+)", cluster.run(script, "--nodes=2", timeout=1800))
    return [(float(peak), float(took)) for peak, took in found]


def staging(counts=(100_000, 1_000_000)):
    seconds, commands = {}, {"stage-in": "/many/set", "stage-out": "set /many/out"}
    for count in counts:
        with _cluster() as cluster:
            cluster.shell(f"python - {count}", stdin=_FILL)
            found = _watched(cluster, map(" ".join, commands.items()))
        for name, (peak, took) in zip(commands, found, strict=True):
            seconds[name, count] = took / count * 1e6
            yield Result(f"memory, {name} of {count:,} files", peak, "the limit", 128, 1, "MiB")
    few, many = counts
    for name in commands:
        work = f"time for each file, {name} of {many:,}"
        yield Result(work, seconds[name, many], f"of {few:,}", seconds[name, few], 1.25, "us")


def saving(count=1_000_000):
    """Each job makes a pass and a final save. The second brings all of the files to both nodes first."""
    with _cluster() as cluster:
        (cluster.home() / "command.py").write_text(_COMMAND)
        for name, new in ("run --every", count // 2), ("run --resume", 0):
            line = f"run --out out:/many/out --every 10s --resume -- srun python command.py {new}"
            ((peak, _),) = _watched(cluster, [line])
            yield Result(f"memory, {name} of {count:,} files", peak, "the limit", 128, 1, "MiB")


def measure():
    yield from staging()
    yield from saving()
