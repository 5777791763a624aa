"""Each command and option that has no benchmark of its own, on two nodes, beside what one would type
without it. Start-up is included."""

from benchmarks.jobs import each_median, in_turns
from benchmarks.result import Result
from tests.rigs import dataset
from tests.rigs.cluster import Cluster

COPY, BACK = "srun cp -a ~/images .", "srun -N1 -n1 cp -a kept ~/out"
FILL = "cp -a kept images"
PYTHON = "python -c 'import slurm_scratch as s; s.{}'"
# Ours, and its peer. Each starts in scratch, where `kept` is a copy of ~/images on every node.
IN_A_JOB = {
    "scratch path": "python -c pass",
    "scratch cache list": "python -c pass",
    "scratch stage-in ~/images": COPY,
    "scratch stage-in --via direct ~/images": COPY,
    "scratch stage-in --via sbcast ~/images": COPY,
    "scratch stage-in --shard ~/images": COPY,
    "scratch stage-in --follow-symlinks ~/images": COPY,
    "scratch stage-in --cache --writable ~/images": COPY,
    "scratch stage-in --cache --group $(id -gn) ~/images": COPY,
    "scratch stage-in --include '*0.jpg' ~/images": "srun rsync -a -f'+ */' -f'+ *0.jpg' -f'- *' ~/images .",
    "scratch stage-in --files-from ~/list ~/images": "srun rsync -a --files-from ~/list ~/images images",
    "scratch stage-in --dry-run ~/images 2>&1": "rsync -avn ~/images .",
    "scratch stage-out kept ~/out": BACK,
    f"{FILL}; scratch stage-out --remove images ~/out": f"{FILL}; mv images ~/out",
    f"{FILL}; scratch sync images": f"{FILL}; cp -a images ~/out; {COPY}",
    "scratch run -- true": "srun true",
    "scratch run --in ~/images --out out:~/out -- cp -a kept out": f"{COPY}; cp -a kept out; cp -a out ~/out",
    "mkdir ~/out; (cd ~/out; scratch run --here -- srun touch new)": "srun true",
    PYTHON.format("job_dir()"): "python -c pass",
    PYTHON.format('stage_in("~/images")'): COPY,
    PYTHON.format('stage_out("kept", "~/out")'): BACK,
    PYTHON.format('sync("kept")'): "srun find kept",
}
STEP = "srun --jobid=$JOB --overlap --chdir=/local/scratch/alice/$JOB"
FROM_OUTSIDE = {
    "scratch ls $JOB out/images/0000": f"{STEP} ls -l out/images/0000",
    "scratch tail $JOB out/log": f"{STEP} tail out/log",
    "scratch save $JOB": f"{STEP} rsync -a out/ ~/peer",
    "scratch status $JOB": f"{STEP} du -s .",
    "scratch status --mine": "squeue --me",
}


def _results(table, output):
    times = iter(each_median(output))
    for (ours, peer), our_time, peer_time in zip(table.items(), times, times, strict=True):
        yield Result(ours, our_time, peer, peer_time)


def _commands(table):
    return [command for pair in table.items() for command in pair]


def in_a_job(count=1000, turns=5):
    with Cluster(2, local="tmpfs:1G") as cluster:
        cluster.give(dataset.make("images", cluster.home(), count / 20_000))
        start = "cd $LOCAL_SCRATCH; srun cp -a ~/images kept; (cd kept; find . -name '*0.jpg') >~/list"
        clear = "srun rm -rf images out .scratch-work .scratch-ledgers; rm -rf ~/out"
        script = f"{start}\n{in_turns(_commands(IN_A_JOB), turns, clear)}"
        yield from _results(IN_A_JOB, cluster.run(script, "--nodes=2", timeout=900))


def from_outside(count=1000, turns=5):
    with Cluster(2, local="tmpfs:1G") as cluster:
        cluster.give(dataset.make("images", cluster.home(), count / 20_000))
        fill = "cd $LOCAL_SCRATCH/out; cp -a ~/images .; seq 100000 >log"
        command = f"""srun bash -c "{fill}"; echo ready; sleep 600"""
        job = cluster.submit(f"exec scratch run --out out:~/out -- bash -c '{command}'", "--nodes=2")
        job.wait_for("ready")
        # Otherwise both nodes' rsync may try to make it, and one fails.
        cluster.shell("mkdir ~/peer")
        script = f"set -e; JOB={job.id}\n{in_turns(_commands(FROM_OUTSIDE), turns)}"
        yield from _results(FROM_OUTSIDE, cluster.shell(script).stderr)


def measure():
    yield from in_a_job()
    yield from from_outside()
