"""`make demo`: one job on a throwaway three-node Slurm."""

from tests.rigs import dataset
from tests.rigs.cluster import Cluster

JOB = """DATA=$(scratch stage-in ~/audio)
stat -c '%A %U %n' "$LOCAL_SCRATCH"
cd "$LOCAL_SCRATCH"
srun bash -c "mkdir out; cat $DATA/*/*.wav | cksum >out/\\$(hostname)"
scratch stage-out out ~/results/%j"""


def _show(command, output=""):
    print(f"$ {command}\n{output}", end="", flush=True)


def main():
    print("Starting a three-node Slurm in namespaces, with the hooks installed", flush=True)
    with Cluster(3) as cluster:
        cluster.give(dataset.make("audio", cluster.home(), 0.25))
        job = cluster.submit(JOB, "--nodes=3")
        _show("cat job.sh", f"#!/bin/bash\n{JOB}\n")
        state = job.wait()
        _show("sbatch --wait --nodes=3 job.sh; cat slurm-*.out", job.output)
        assert state == "COMPLETED"
        results = "grep . results/*/*"
        _show(results, cluster.shell(results).stdout)
        for node in cluster.nodes:
            listing = f"ls -d /local/scratch/alice/{job.id}"
            _show(f"{listing}  # on {node}", cluster.on(node, f"! {listing} 2>&1").stdout)
    print("The cluster is down")


if __name__ == "__main__":
    main()
