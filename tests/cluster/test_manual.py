"""The manual's examples, as they are written, on a real Slurm."""

import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.rigs import manual, mpi, s3, trees
from tests.rigs.cluster import Cluster, wait_until
from tests.rigs.installed import CHECKOUT

pytestmark = pytest.mark.needs("zstd", "mpicc.mpich")

PAGES = ["README.md"]
PAGES += [f"docs/{name}.md" for name in ("start", "staging", "run", "recipes", "sources", "inputs")]
URL = "http://10.77.0.254:9000"
IMAGES = {"train/a.jpg": "a", "val/b.jpg": "b"}
PROJECT = {f"images/{name}": text for name, text in IMAGES.items()}
PROJECT |= {"model/weights": "w", "mesh/grid": "g", "pytorch.sqsh": "image"}
PROJECT["packages/mypackage.py"] = """
import os
os.write(1, f"{os.environ['SLURMD_NODENAME']} imported {os.path.realpath(__file__)}\\n".encode())
"""
TRAIN = """
import argparse, os, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--data", default=os.environ.get("SCRATCH_IN"))
parser.add_argument("--out", default=os.environ["LOCAL_SCRATCH"] + "/ckpt")
given = parser.parse_args()
data = pathlib.Path(given.data).resolve()
read = "".join(path.read_text() for path in sorted(data.rglob("*.jpg")))
name = "task" + os.environ.get("SLURM_ARRAY_TASK_ID", os.environ["SLURM_PROCID"])
os.makedirs(given.out, exist_ok=True)
pathlib.Path(given.out, name).write_text(f"{read} from /{data.parts[1]}/{data.parts[2]}")
"""
SOLVER = r"""
int main(int argc, char **argv) {
    int rank, size; char name[32], grid[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    sprintf(name, "rank%d", rank);
    sprintf(grid, "%s/grid", argv[1]);
    FILE *field = fopen(name, "w");
    fprintf(field, "%c, %d of %d", fgetc(fopen(grid, "r")), rank, size);
    return fclose(field) || finalize_together();
}
"""
STAND_INS = {
    "torchrun": '[[ $2 == 2 && $8 == n1 ]]; exec python "${@:11}"',
    "rserver": 'env -i PATH="$PATH" "${1#*=}"',
    "rsession": '[[ -d $TMPDIR ]]; echo history >"$LOCAL_SCRATCH/work/session"',
    "matlab": 'echo plot >"$3/figure"',
}
PYXIS = """
[[ $(cat "${1#*=}") == image && $2 == *=$PWD:$PWD && $3 == *=$PWD ]]
exec /usr/bin/srun "${@:4}"
"""
STAND_INS["srun"] = f'[[ $1 == --container-image=* ]] || exec /usr/bin/srun "$@"{PYXIS}'
UPLOAD = f"""
import s3
client = s3.client("{URL}")
objects = {{"models/llama-70b/weights": "model/weights", "sets/speech.tar": "images.tar"}}
for name, file in objects.items():
    bucket, _, key = name.partition("/")
    client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key=key, Body=open("/project/" + file, "rb").read())
"""
ENV = s3.environment(URL) | {"UCX_TLS": "tcp"}


class Result(NamedTuple):
    """What an example does. JOB stands for the job's id."""

    # All that it adds to ~/results and ~/ondemand-work.
    saved: dict | None = None
    # All that the first node's scratch holds at the end, where that is the point.
    staged: dict | None = None
    # Patterns, each of which a line of the job's output must match.
    printed: tuple = ()


def below(directory, files):
    return {f"{directory}/{name}": text for name, text in files.items()}


TRAINED = below("results/JOB", {"task0": "ab from /local/scratch", "task1": "ab from /local/scratch"})
# By words that only one example has. A new example needs an entry, here or in RESULTS.
TESTED_APART = manual.WITH_REAL_PROGRAMS
RESULTS = {
    "--out ~/results/$SLURM_JOB_ID": Result({"results/JOB/task0": "ab from /home/project"}),
    "8:00:00\nexec scratch run --in /project/images": Result(
        {"results/JOB/task0": "ab from /local/scratch"},
        printed=(
            r"^scratch: staged images \(.* to 1 node in ",
            "^scratch: saved .*/JOB/ckpt .* from 1 node to ",
        ),
    ),
    "--container-image": Result(TRAINED),
    "--every 10m -- srun python train.py": Result(TRAINED),
    "--in README.md": Result(
        {"results/count": "0 1 4 /local/scratch/alice/JOB/README.md\n"}, printed=("^0 1 4 ",)
    ),
    "# now on every node": Result(TRAINED),
    "--dry-run": Result(
        staged=below("mine/images", IMAGES), printed=(r"would stage images \(1 file, 1 B\)",)
    ),
    "scratch cache list": Result(staged={"model/weights": "w"}, printed=(r"/project/model +1 .* JOB$",)),
    "import ScratchError": Result(
        {"results/JOB/count.txt": "1"}, staged={"images/train/a.jpg": "a", "count.txt": "1"}
    ),
    "--every 10m --resume": Result(TRAINED),
    "--in DATA=/project/images --in MODEL": Result(TRAINED, printed=("^weights$",)),
    'print("running in"': Result(printed=("running in /local/",)),
    "torchrun": Result(TRAINED),
    "--array=1-4": Result({f"results/JOB/{n}/task{n}": "ab from /local/cache" for n in range(1, 5)}),
    "~/solver": Result({f"results/JOB/rank{n}": f"g, {n} of 4" for n in range(4)}),
    "import mypackage": Result(printed=("^n1 imported /local/cache/", "^n2 imported /local/cache/")),
    "rserver": Result({"ondemand-work/JOB/session": "history\n"}),
    "matlab": Result({"ondemand-work/JOB/figure": "plot\n"}),
    "imagenet.tar.zst": Result(staged=below("imagenet", IMAGES) | {"llama-70b/weights": "w"}),
    "speech.tar": Result({"results/JOB/task0": "ab from /local/scratch"}),
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, setup="ln -s /home/project /project") as cluster:
        home, project = cluster.home(), trees.write(cluster.home("project"), PROJECT)
        trees.write(home, {"train.py": TRAIN, "long.py": manual.LONG, "README.md": "text"})
        mpi.build(home / "solver", SOLVER)
        for archive in "images.tar", "imagenet.tar.zst":
            subprocess.run(["tar", "-caf", project / archive, "."], cwd=project / "images", check=True)
        for name, script in STAND_INS.items():
            path = f"/usr/local/bin/{name}"
            cluster.on("login", f"cat >{path}; chmod 755 {path}", stdin=f"#!/bin/bash -e\n{script}\n")
        cluster.shell("/usr/bin/python3 -m venv --without-pip venv")
        shutil.copy(s3.__file__, home)
        exports = "export " + " ".join(f"{name}={value}" for name, value in ENV.items())
        cluster.shell(f"{exports}; python s3.py 10.77.0.254 9000 reads </dev/null >s3.log 2>&1 &")
        wait_until(lambda: "9000" in cluster.shell("ss -ltn").stdout, "the S3 server")
        cluster.shell(f"{exports}; python", stdin=UPLOAD)
        yield cluster


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(text, id=f"{page}-{n}")
        for page in PAGES
        for n, text in enumerate(manual.examples(page))
        if not any(words in text for words in TESTED_APART)
    ],
)
def test_an_example_for_users(cluster, script):
    matches = [words for words in RESULTS if words in script]
    assert len(matches) == 1, f"RESULTS must have one entry for this example, but has {matches}"
    expected, home = RESULTS[matches[0]], cluster.home()
    cluster.shell("rm -rf results ondemand-work; chmod -fR u+w staged; rm -rf staged; mkdir staged")
    # The rig adds the first line. Every command must succeed.
    directives = re.findall(r"^#SBATCH .*\n", script, re.M)
    keep = 'cp -rL "$LOCAL_SCRATCH"/* ~/staged' if expected.staged else ""
    exports = "--export=ALL," + ",".join(f"{name}={value}" for name, value in ENV.items())
    job = cluster.submit("".join([*directives, "set -e\n", script, keep]), exports)
    assert job.wait() == "COMPLETED", job.output

    def for_job(files):
        return {
            name.replace("JOB", job.id): text.replace("JOB", job.id) for name, text in (files or {}).items()
        }

    saved = below("results", trees.read_dest(home / "results")) | below(
        "ondemand-work", trees.read_dest(home / "ondemand-work")
    )
    assert saved == for_job(expected.saved), job.output
    assert trees.read(home / "staged") == for_job(expected.staged)
    for pattern in expected.printed:
        assert re.search(pattern.replace("JOB", job.id), job.output, re.M), job.output


def test_a_script_that_requeues_itself(cluster):
    job = cluster.submit(manual.REQUEUES_ITSELF)
    job.wait_for("working")
    # As Slurm's own warning does, this goes to every step but the batch script.
    cluster.shell(f"scancel --signal=USR1 {job.id}")
    job.restart()
    assert (job.wait(), job.field("Restarts")) == ("COMPLETED", "1"), job.output
    saved = trees.read_dest(cluster.home() / "results" / job.id)
    assert saved == {"state": "first half, second half", "done": ""}, job.output


@pytest.mark.parametrize("form", ["srun --pty scratch", "salloc"])
def test_an_interactive_session(cluster, form):
    page = (CHECKOUT / "docs/recipes.md").read_text()
    session = re.search(rf"^login\$ {form}.*?^```", page, re.M | re.S)[0]
    command = " ".join(re.findall(r"^login\$ (.*)", session, re.M))
    typed = "".join(re.findall(r"^n1\$ (.*\n)", page, re.M))
    cluster.shell("rm -rf results")
    shown = cluster.shell(f"script --quiet --return --command '{command}' /dev/null", stdin=typed).stdout
    (dest,) = (cluster.home() / "results").iterdir()
    assert trees.read_dest(dest) == {"list": "a.jpg\n"}, shown
    assert "job control" not in shown


@pytest.mark.parametrize("words", [*RESULTS, *TESTED_APART])
def test_each_entry_is_for_one_example(words):
    assert sum(words in text for page in PAGES for text in manual.examples(page)) == 1


def test_rolling_out_node_by_node():
    hooks = {"Prolog": "prolog", "Epilog": "epilog", "TaskProlog": "task-prolog"}
    conf = "".join(f"{key}=/etc/slurm/scratch-{name}\n" for key, name in hooks.items())
    setup = "scratch install\n" + manual.example("docs/admins.md", "for hook in")
    with Cluster(1, hooks=False, conf=conf + "PrologFlags=Alloc,DeferBatch", setup=setup) as cluster:
        running = cluster.submit('echo "[$LOCAL_SCRATCH]"; until [[ -e go ]]; do sleep 0.1; done')
        running.wait_for("[/nonexistent]")
        cluster.on("n1", "set -e\n" + manual.example("docs/admins.md", "touch /etc/slurm"))
        assert cluster.run("touch go; echo $LOCAL_SCRATCH").startswith("/local/scratch/alice/")
        assert (running.wait(), cluster.drained()) == ("COMPLETED", "")


def test_the_demo_prints_what_the_readme_says():
    def without_times(text):
        return re.sub(r" in [\d.]+s: .*", "", text)

    demo = subprocess.check_output([sys.executable, "-m", "tests.rigs.demo"], cwd=CHECKOUT, text=True)
    shown = re.search(r"```console\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)[1]
    assert without_times(demo) == without_times(shown)
