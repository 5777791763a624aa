"""The largest process, and the time, while two nodes stage very many small files in and out."""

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


def measure(counts=(100_000, 1_000_000)):
    seconds = {}
    for count in counts:
        with Cluster(2, local="tmpfs", setup="mkdir /many; mount -t tmpfs tmpfs /many") as cluster:
            cluster.shell(f"cat >watch.py <<'E'{_WATCH}E\npython - {count}", stdin=_FILL)
            commands = {"stage-in": "/many/set", "stage-out": "set /many/out"}
            script = "\n".join(f"python watch.py scratch {name} {rest}" for name, rest in commands.items())
            found = re.findall(r"measured (\S+) (\S+)", cluster.run(script, "--nodes=2", timeout=1800))
        for name, (peak, took) in zip(commands, found, strict=True):
            seconds[name, count] = float(took) / count * 1e6
            yield Result(f"memory, {name} of {count:,} files", float(peak), "the limit", 128, 1, "MiB")
    few, many = counts
    for name in commands:
        work = f"time for each file, {name} of {many:,}"
        yield Result(work, seconds[name, many], f"of {few:,}", seconds[name, few], 1.25, "us")
