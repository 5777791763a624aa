"""The manual's examples, as they are written, on a real Slurm."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.rigs import manual, s3, trees
from tests.rigs.cluster import Cluster, wait_until
from tests.rigs.installed import CHECKOUT

pytestmark = pytest.mark.needs("zstd", "mpicc.mpich")

PAGES = ["README.md", "docs/staging.md", "docs/run.md", "docs/recipes.md", "docs/sources.md"]
URL = "http://10.77.0.254:9000"
PROJECT = {"images/train/a.jpg": "a", "images/val/b.jpg": "b", "model/weights": "w", "mesh/grid": "g"}
PROJECT |= {"packages/mypackage.py": "assert __file__.startswith('/local/')", "tools.sif": "image"}
TRAIN = """
import argparse, os, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--data", default=os.environ.get("SCRATCH_IN"))
parser.add_argument("--out", default=os.environ["LOCAL_SCRATCH"] + "/ckpt")
given = parser.parse_args()
assert given.data.startswith("/local/") and os.path.exists(given.data + "/train/a.jpg")
os.makedirs(given.out, exist_ok=True)
pathlib.Path(given.out, os.environ["SLURMD_NODENAME"]).write_text("trained")
"""
SOLVER = r"""
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank, size; char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    sprintf(name, "rank%d", rank);
    return size != 4 || !fopen(argv[1], "r") || fclose(fopen(name, "w")) || MPI_Finalize();
}
"""
STAND_INS = {
    "torchrun": '[[ $2 == 2 && $8 == n1 ]]; exec python "${@:11}"',
    "apptainer": '[[ -d $3 && $(cat "$4") == image ]]; exec "${@:5}"',
    "jupyter": 'touch "${2#*=}/work/notebook"',
    "rserver": 'env -i PATH="$PATH" "${1#*=}"',
    "rsession": '[[ -d $TMPDIR ]]; touch "$LOCAL_SCRATCH/work/session"',
    "matlab": 'touch "$3/figure"',
}
UPLOAD = f"""
import s3
client = s3.client("{URL}")
for bucket, key in ("models", "llama-70b/weights"), ("sets", "speech.tar"):
    client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key=key, Body=open("/project/images.tar", "rb").read())
"""
ENV = s3.environment(URL) | {"UCX_TLS": "tcp"}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, setup="ln -s /home/project /project") as cluster:
        home, project = cluster.home(), trees.write(cluster.home("project"), PROJECT)
        trees.write(home, {"train.py": TRAIN, "solver.c": SOLVER, "README.md": "text"})
        subprocess.run(["mpicc.mpich", "-o", "solver", "solver.c"], cwd=home, check=True)
        for archive in "images.tar", "imagenet.tar.zst":
            subprocess.run(["tar", "-caf", project / archive, "."], cwd=project / "images", check=True)
        for name, script in STAND_INS.items():
            path = f"/usr/local/bin/{name}"
            cluster.on("login", f"cat >{path}; chmod 755 {path}", stdin=f"#!/bin/bash -e\n{script}\n")
        shutil.copy(s3.__file__, home)
        exports = "export " + " ".join(f"{name}={value}" for name, value in ENV.items())
        cluster.shell(f"{exports}; python s3.py 10.77.0.254 9000 reads </dev/null >s3.log 2>&1 &")
        wait_until(lambda: "9000" in cluster.shell("ss -ltn").stdout, "the S3 server")
        cluster.shell(f"{exports}; python", stdin=UPLOAD)
        yield cluster


@pytest.mark.parametrize(
    "script",
    [pytest.param(text, id=f"{page}-{n}") for page in PAGES for n, text in enumerate(manual.examples(page))],
)
def test_an_example_for_users(cluster, script):
    cluster.shell("rm -rf results ondemand-work")
    # The rig adds the first line. Every command must succeed.
    directives = re.findall(r"^#SBATCH .*\n", script, re.M)
    exports = "--export=ALL," + ",".join(f"{name}={value}" for name, value in ENV.items())
    job = cluster.submit("".join([*directives, "set -e\n", script]), exports)
    assert job.wait() == "COMPLETED", job.output
    saved = [path for path in cluster.home().glob("[ro]*/**/*") if path.is_file()]
    assert bool(saved) == bool(re.search("results|ondemand", script))


def test_rolling_out_node_by_node():
    hooks = {"Prolog": "prolog", "Epilog": "epilog", "TaskProlog": "task-prolog"}
    conf = "".join(f"{key}=/etc/slurm/scratch-{name}\n" for key, name in hooks.items())
    setup = "scratch install\n" + manual.example("docs/admins.md", "for hook in")
    with Cluster(1, hooks=False, conf=conf + "PrologFlags=Alloc,DeferBatch", setup=setup) as cluster:
        running = cluster.submit('echo "[$LOCAL_SCRATCH]"; until [[ -e go ]]; do sleep 0.1; done')
        running.wait_for("[]")
        cluster.on("n1", "set -e\n" + manual.example("docs/admins.md", "touch /etc/slurm"))
        assert cluster.run("touch go; echo $LOCAL_SCRATCH").startswith("/local/scratch/alice/")
        assert (running.wait(), cluster.drained()) == ("COMPLETED", "")


def test_the_demo_prints_what_the_readme_says():
    def without_times(text):
        return re.sub(r" in [\d.]+s: .*", "", text)

    demo = subprocess.check_output([sys.executable, "-m", "tests.rigs.demo"], cwd=CHECKOUT, text=True)
    shown = re.search(r"```console\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)[1]
    assert without_times(demo) == without_times(shown)
