"""Times shell commands on a test cluster. Each gets a job, and so an empty scratch, of its own."""

import collections
import re
import statistics

from benchmarks.touch import touch_memory
from tests.rigs import slowfs
from tests.rigs.cluster import wait_until

# Succeeds while there is a sweep or a rescue. The sampler of peaks lives on for as long as jobs keep coming.
AT_WORK = "pgrep -af 'slurm_scratch[.]jobs[.]' | grep -qv 'jobs[.]peaks'"


def timed(cluster, command, *, before=":", check=":", slow=False, touch=True):
    """With `slow`, /slow on the first node is a new mount of the user's home, at 1 ms an operation."""
    wait_until(lambda: cluster.on("login", AT_WORK, check=False).returncode, "sweeps", 600)
    if slow:
        cluster.on("n1", f"umount /slow; rmdir /slow; {slowfs.mount('slow')}")
    if touch:
        touch_memory()
    script = f"cd $LOCAL_SCRATCH; {before}; sync; TIMEFORMAT='took %R'; time {{ {command}; }}; {check}"
    output = cluster.run(script, f"--nodes={len(cluster.nodes)}", timeout=900)
    return float(re.search(r"^took (\S+)$", output, re.MULTILINE)[1])


def medians(cluster, rounds, commands, **options):
    """The commands take turns, so that a busy moment costs each of them alike."""
    times = [[timed(cluster, command, **options) for command in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def in_turns(commands, turns, before=":"):
    """A script for commands that are too short for a job each. `each_median` reads what it prints."""
    lines = [
        f"{before}; TIMEFORMAT='took {n} %R'; time {{ {each}; }} >/dev/null"
        for n, each in enumerate(commands)
    ]
    return "\n".join([f"for turn in $(seq {turns}); do", *lines, "done"])


def each_median(output):
    times = collections.defaultdict(list)
    for number, seconds in re.findall(r"^took (\d+) (\S+)$", output, re.MULTILINE):
        times[number].append(float(seconds))
    return [statistics.median(each) for each in times.values()]
