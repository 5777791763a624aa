"""Unmodified programs from job to job, across real time limits, and inside srun."""

import re
import shutil
from pathlib import Path

import pytest

from tests.programs.kills import BIN
from tests.rigs import manual, trees
from tests.rigs.cluster import NEEDS, Cluster, Job, wait_until

pytestmark = [pytest.mark.needs(*NEEDS), pytest.mark.timeout(900)]

# Under the rig's proctrack/linuxproc, a requeue's TERM would also reach each process below the script.
SETUP = "sed -i 's|proctrack/linuxproc|proctrack/pgid|' /etc/slurm/slurm.conf"
RECIPES = "docs/recipes.md"
FIT = manual.listing(RECIPES, "import os, lightning")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, setup=SETUP) as cluster:
        shutil.copy(Path(__file__).with_name("model.py"), cluster.home())
        shutil.copy(Path(__file__).with_name("counts.py"), cluster.home() / "train.py")
        trees.write(cluster.home(), {"fit.py": FIT, "submit.py": manual.listing(RECIPES, "submitit")})
        yield cluster


@pytest.fixture(scope="module")
def in_place(cluster):
    found = best(cluster.run(f"LOCAL_SCRATCH=~/in-place {BIN}/python fit.py", timeout=300))
    assert found.startswith("best-epoch=1.ckpt")
    return found


def best(output):
    return re.findall("^best: (.*)", output, re.MULTILINE)[-1]


def restart(job, count):
    wait_until(lambda: job.field("Restarts") == str(count), f"requeue {count}", 120)
    job.restart()


def checkpoints(directory):
    return {path.name for path in directory.glob("*.ckpt")}


def test_lightning_has_the_same_best_model_over_three_jobs_as_in_place(cluster, in_place):
    for epochs, node in (2, "n1"), (4, "n2"), (6, "n1"):
        trees.write(cluster.home(), {"part.py": FIT.replace("max_epochs=6", f"max_epochs={epochs}")})
        line = f"exec scratch run --out ckpt:~/three --resume -- {BIN}/python part.py"
        output = cluster.run(line, f"--nodelist={node}", timeout=300)
    assert best(output) == in_place
    assert checkpoints(cluster.home() / "three") == checkpoints(cluster.home() / "in-place/ckpt")


@pytest.mark.parametrize("option", ["--resume", "--requeue"])
def test_lightning_requeues_itself(cluster, in_place, option):
    has_none = "os.path.exists(path) and 'hpc_ckpt' not in str(os.listdir(directory))"
    trees.write(cluster.home(), {"own.py": FIT.replace("os.path.exists(path)", has_none)})
    line = f"PAUSE=1 exec scratch run --out ckpt:~/own{option} {option} -- srun {BIN}/python own.py"
    job = cluster.submit(line, "--time=10")
    job.wait_for("pausing", 200)
    cluster.shell(f"scancel --batch --signal=USR1 {job.id}")
    restart(job, 1)
    assert (job.wait(300), job.field("Restarts")) == ("COMPLETED", "1"), job.output
    assert re.search("Restoring states from .*hpc_ckpt", job.output) and best(job.output) == in_place


def test_the_recipe_for_lightning_is_requeued_although_that_exits_with_0_on_term(cluster, in_place):
    exports = f"--export=ALL,PAUSE=1,PATH={BIN}:{cluster.bin}:/usr/bin:/bin"
    job = cluster.submit(manual.example(RECIPES, "python fit.py"), "--time=1", exports)
    restart(job, 1)
    assert job.wait(300) == "COMPLETED" and best(job.output) == in_place, job.output
    assert "Restoring states from" in job.output


def counts(cluster, steps):
    """The recipe for submitit."""
    submitted = cluster.shell(f"rm -rf runs/b; STEPS={steps} {BIN}/python submit.py")
    wanted = {f"rank-{rank}": "".join(f"{n}\n" for n in range(steps * (rank + 1))) for rank in range(3)}
    return Job(cluster, submitted.stdout.strip(), "alice"), wanted


def logs(cluster, job):
    return "".join(path.read_text() for path in cluster.home().glob(f"logs/{job.id}_*_log.*"))


def test_submitit_with_three_ranks(cluster):
    job, wanted = counts(cluster, 4)
    assert (job.wait(), trees.results(cluster.home() / "runs/b")) == ("COMPLETED", wanted), logs(cluster, job)
    assert logs(cluster, job).count("scratch: saved") == 1


def test_submitit_requeues_itself(cluster):
    job, wanted = counts(cluster, 40)
    outputs = [cluster.home() / f"logs/{job.id}_{rank}_log.out" for rank in range(3)]
    wait_until(lambda: all(path.exists() and "counted" in path.read_text() for path in outputs), "all ranks")
    cluster.shell(f"scancel --signal=USR2 {job.id}")
    restart(job, 1)
    assert (job.wait(), trees.results(cluster.home() / "runs/b")) == ("COMPLETED", wanted), logs(cluster, job)
    assert "resumed with 3 files" in logs(cluster, job)


def test_a_program_that_always_crashes_runs_once(cluster):
    line = (
        "exec scratch run --requeue --out o:~/crash -- sh -c 'echo ran >>$LOCAL_SCRATCH/o/log; kill -SEGV $$'"
    )
    job = cluster.submit(line, "--time=1")
    assert (job.wait(), job.field("Restarts")) == ("FAILED", "0")
    assert trees.results(cluster.home() / "crash") == {"log": "ran\n"}


@pytest.mark.needs("gmx")
def test_gromacs_finishes_across_three_time_limits(cluster):
    topology = '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spc.itp"\n'
    topology += "[system]\nwater\n[molecules]\n"
    settings = "nsteps = -1\ncoulombtype = reaction-field\nrcoulomb = 0.7\nrvdw = 0.7\n"
    cluster.give(trees.write(cluster.home() / "setup", {"topol.top": topology, "grompp.mdp": settings}))
    prepare = "gmx solvate -cs -box 1.9 -o conf.gro -p topol.top; gmx grompp -maxwarn 2 -o ../water/md.tpr"
    cluster.shell(f"set -e; mkdir water; cd setup; {prepare}")
    log = cluster.home() / "water/md.log"

    script = "cd water; exec scratch run --requeue --here -- gmx mdrun -nt 1 -deffnm md -cpi"
    job = cluster.submit(script, "--time=1", "--open-mode=truncate")
    restart(job, 1)
    restart(job, 2)
    # How many steps fit in a limit depends on the machine, so the run is given its end only now.
    wait_until(lambda: job.field("Restarts") == "3", "the third requeue", 120)
    stops = list(map(int, re.findall(r"Writing checkpoint, step (\d+)", log.read_text())))
    last = stops[-1] + 1000
    cluster.shell(
        f"cd water; gmx convert-tpr -s md.tpr -nsteps {last} -o ../setup/end.tpr; mv ../setup/end.tpr md.tpr"
    )
    job.restart()

    assert (job.wait(), job.field("Restarts")) == ("COMPLETED", "3"), job.output
    assert re.findall(r"continuing from step (\d+)", job.output) == list(map(str, stops)) and len(stops) == 3
    assert f"Writing checkpoint, step {last}" in log.read_text() and log.with_name("md.gro").exists()
    assert log.read_text().count("Restarting from checkpoint, appending") == 3
