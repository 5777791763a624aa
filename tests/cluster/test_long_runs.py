"""One path from job to job, --on-success, and `run` inside srun, on two nodes."""

import shutil

import pytest

from slurm_scratch.staging.run.fixed_path import name_for
from tests.rigs import trees
from tests.rigs.cluster import Cluster, wait_until

USER_DIR = "/local/scratch/alice"
FIXED = f"{USER_DIR}/{name_for('/home/alice/r')}"
# Takes the first steps of the rename, and is killed.
RENAMES = """
import os, sys
from slurm_scratch.staging.agents.protocol import NodeContext
from slurm_scratch.staging.run import fixed_path
own, (path, steps) = os.environ["LOCAL_SCRATCH"], sys.argv[1:]
renamer = fixed_path.Renamer(NodeContext("n1"))
renamer.enter(own)
every = [lambda: renamer.reserve(path), renamer.rename, lambda: fixed_path._exchange(own, path)]
for step in every[: int(steps)]:
    assert not step()
os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def running():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    assert not running.drained()
    settle(running)
    for path in running.home().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def settle(cluster):
    """Wait until no node holds anything of a job's."""
    listing = f"ls -d {USER_DIR}/* /local/.slurm-scratch/parked/* | grep . && scratch sweep"
    for node in cluster.nodes:
        wait_until(lambda: not cluster.on(node, listing, check=False).stdout, f"{node} to be clean")  # noqa: B023


def results(cluster, dest="r"):
    return trees.results(cluster.home() / dest)


def kill_everything(cluster, job):
    cluster.kill_at_once([pid for node in cluster.nodes for pid in cluster.pids(node)])
    job.wait()
    settle(cluster)


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_command_has_the_fixed_path_on_every_node_until_run_ends(cluster, export):
    trees.write(cluster.home(), {"data/x": ""})
    show = "'touch $TMPDIR/t && cd -P $LOCAL_SCRATCH && "
    show += "echo seen $PWD $LOCAL_SCRATCH $SLURM_TMPDIR $SCRATCH_IN $0 $1'"
    script = f"""export PATH={cluster.bin}:$PATH OWN=$LOCAL_SCRATCH/o
        line="scratch run --in data --out $LOCAL_SCRATCH/o:r --resume --"
        $line srun /bin/sh -c {show} --to=$LOCAL_SCRATCH/o ${{LOCAL_SCRATCH}}0
        $line sh -c 'echo own $OWN'
        srun /bin/sh -c 'echo after $(realpath $LOCAL_SCRATCH) $(ls {USER_DIR})'"""
    job = cluster.submit(script, "--nodes=2", f"--export={export}")
    assert job.wait() == "COMPLETED", job.output
    lines, own = job.output.splitlines(), f"{USER_DIR}/{job.id}"
    assert lines.count(f"seen {FIXED} {FIXED} {FIXED} {FIXED}/data --to={FIXED}/o {own}0") == 2, job.output
    assert f"own {FIXED}/o" in lines and lines.count(f"after {own} {job.id}") == 2


def test_here_has_the_same_directory_in_jobs_on_other_nodes(cluster):
    for node in cluster.nodes:
        cluster.run("mkdir -p r; cd r; scratch run --here -- sh -c 'pwd -P >>seen'", f"--nodelist={node}")
    first, second = results(cluster)["seen"].split()
    assert first == second and first.startswith(FIXED)


def test_a_name_that_one_node_has_is_left_alone_and_the_job_keeps_its_own_everywhere(cluster):
    script = f"""srun -N1 -n1 -w n2 sh -c 'mkdir {FIXED}; touch {FIXED}/kept'
        scratch run --out o:r --resume -- srun sh -c 'cd -P $LOCAL_SCRATCH; echo seen $PWD $(ls .. | wc -l)'
        srun -N1 -n1 -w n2 sh -c 'rm {FIXED}/kept && rmdir {FIXED}'
        echo "own $LOCAL_SCRATCH" """
    output = cluster.run(script, "--nodes=2")
    own = output.split()[-1]
    assert f"n2: {FIXED} exists" in output and f"seen {own} 1" in output and f"seen {own} 2" in output


def test_the_name_lasts_for_as_long_as_another_run_may_use_it(cluster):
    script = """scratch run --out a:r --resume -- sh -c 'touch first
            until [ -e second ]; do sleep 0.1; done' &
        until [ -e first ]; do sleep 0.1; done
        (scratch run --out b:s --resume -- sh -c 'out=$(realpath $LOCAL_SCRATCH/b); touch second
            until [ -e ended ]; do sleep 0.1; done; mkdir -p $out; touch $out/result' &) | cat &
        wait %1; touch ended; wait
        test ! -L $LOCAL_SCRATCH"""
    assert "another `scratch run` of this job" in cluster.run(script)
    assert results(cluster, "s") == {"result": ""}


def test_results_are_rescued_with_their_links_when_the_job_dies_under_the_fixed_name(cluster):
    script = """cd $LOCAL_SCRATCH; n=$SLURMD_NODENAME; printf $n >o/$n; printf outside >target
        ln -s $PWD/o/$n o/$n-latest; ln -s $PWD/target o/$n-target; echo $n ready; sleep 100"""
    job = cluster.submit(f"scratch run --out o:r --resume -- srun sh -c '{script}'", "--nodes=2")
    for node in cluster.nodes:
        job.wait_for(f"{node} ready")
    kill_everything(cluster, job)
    for node in cluster.nodes:
        assert (cluster.home() / f"r/{node}-latest").read_text() == node
        assert (cluster.home() / f"r/{node}-target").read_text() == "outside"


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_kill_at_any_point_of_the_rename_loses_nothing_and_leaves_nothing(cluster, steps):
    trees.write(cluster.home(), {"renames.py": RENAMES})
    script = f"touch $LOCAL_SCRATCH/o/result; python renames.py {FIXED} {steps}; echo ended $?; sleep 100"
    job = cluster.submit(f"scratch run --out o:s -- sh -c '{script}'", "--nodelist=n1")
    job.wait_for("ended 137")
    kill_everything(cluster, job)
    assert results(cluster, "s") == {"result": ""}


def test_the_next_run_of_a_job_takes_over_from_one_that_was_killed(cluster):
    trees.write(cluster.home(), {"renames.py": RENAMES})
    script = f"""python renames.py {USER_DIR}/at-other 2 || :
        scratch run --out o:r --resume -- sh -c 'echo seen $LOCAL_SCRATCH'"""
    assert f"seen {FIXED}\n" in cluster.run(script)


def test_a_path_that_stayed_empty_names_each_nodes_places(cluster):
    output = cluster.run("scratch run --out o:r -- srun sh -c 'touch $LOCAL_SCRATCH/$SLURM_PROCID.pt'", "-N2")
    assert "about to be deleted: n1: 0.pt; n2: 1.pt" in output


@pytest.mark.parametrize("ending", ["exit 3", "sleep 100"])
def test_on_success_keeps_apart_what_a_failed_or_killed_job_wrote(cluster, ending):
    before = trees.read(trees.write(cluster.home() / "r", {"n1.bam": "good"}))
    cluster.give(cluster.home() / "r")
    script = f"n=$SLURMD_NODENAME; printf stump >$LOCAL_SCRATCH/o/$n.bam; echo $n ready; {ending}"
    job = cluster.submit(f"scratch run --out o:r --on-success -- srun sh -c '{script}'", "--nodes=2")
    for node in cluster.nodes:
        job.wait_for(f"{node} ready")
    kill_everything(cluster, job) if ending == "sleep 100" else job.wait()
    assert results(cluster) == before | {f"failed-{job.id}.0/{node}.bam": "stump" for node in cluster.nodes}


def test_on_success_lets_a_rescue_finish_the_save_of_a_command_that_succeeded(cluster):
    script = "touch $LOCAL_SCRATCH/o/$SLURMD_NODENAME.bam; chmod 0 r/.scratch-saves"
    job = cluster.submit(
        f"scratch run --out o:r --on-success -- srun sh -c '{script}'; chmod 700 r/.scr*", "-N2"
    )
    job.wait()
    settle(cluster)
    assert "each node will rescue what it holds" in job.output
    assert results(cluster) == {"n1.bam": "", "n2.bam": ""}


# Waits for the job's other ranks, as one that came after all had ended would start a `run` of its own.
MEET = """mktemp ~/up-$SLURM_JOB_ID.XXX >/dev/null
until [ $(ls ~/up-$SLURM_JOB_ID.* | wc -l) = $SLURM_NTASKS ]; do sleep 0.1; done
"""
# Each rank counts for a second longer than the one before.
COUNTS = """cd $LOCAL_SCRATCH/o; rank=${PMI_RANK:-$SLURM_PROCID}; count=$(cat $rank 2>/dev/null || echo 0)
for _ in $(seq $((4 * rank + 4))); do sleep 0.25; count=$((count + 1)); printf $count >$rank; done"""


@pytest.mark.parametrize("shape", ["-N1 -n3", "-N2 -n3"])
def test_the_ranks_of_a_step_act_as_one_run(cluster, shape):
    trees.write(cluster.home(), {"counts.sh": MEET + COUNTS, "data/x": ""})
    run = "scratch run --in data --out o:r --every 1s --resume -- bash counts.sh $LOCAL_SCRATCH/o/"
    for times in 1, 2:
        output = cluster.run(f"srun {run}", *shape.split())
        assert results(cluster) == {str(rank): str(times * (4 * rank + 4)) for rank in range(3)}, output
        assert output.count("staged data") == output.count("scratch: saved") == 1, output
        assert "left processes" not in output and "not the path" not in output


@pytest.mark.needs("mpiexec")
def test_so_do_those_of_mpiexec(cluster):
    trees.write(cluster.home(), {"counts.sh": MEET + COUNTS})
    output = cluster.run("mpiexec -launcher fork -n 2 scratch run --out o:r -- bash counts.sh", "-n2", "-N1")
    assert results(cluster) == {"0": "4", "1": "8"} and output.count("scratch: saved") == 1, output


def test_ranks_join_only_on_the_same_outputs_and_wait_for_no_other(cluster):
    ranks = """run() {
            scratch run --out $1:$1 $2 -- sh -c "$3; echo \\$SCRATCH_IN >$LOCAL_SCRATCH/$1/$SLURM_PROCID"
        }
        case $SLURM_PROCID in
        0) until [ -e r/3 ]; do sleep 0.1; done; run r "" : ;;
        1) run s "" : ;;
        2) run r "--in a" "touch at-work; until [ -e joined ]; do sleep 0.1; done" && test -e r/3 ;;
        3) until [ -e at-work ]; do sleep 0.1; done; run r "--in b" "touch joined; sleep 1" ;;
        esac"""
    trees.write(cluster.home(), {"ranks.sh": ranks, "a": "", "b": ""})
    output = cluster.run("srun bash ranks.sh", "-N2", "-n4", "--ntasks-per-node=2")
    inputs = {rank: text.strip()[-1:] for rank, text in results(cluster).items()}
    assert (inputs, set(results(cluster, "s"))) == ({"0": "", "2": "a", "3": "b"}, {"1"}), output
    assert output.count("scratch: saved") == 3 and "left processes" not in output


def test_here_inside_srun_is_one_copy_on_each_node(cluster):
    script = f"mkdir r; cd r; srun scratch run --here -- sh -c '{MEET} pwd -P >$SLURM_PROCID'"
    cluster.run(script, "-N2", "-n3")
    assert set(results(cluster)) == set("012") and len(set(results(cluster).values())) == 1


def test_a_job_that_a_rank_has_submitted_is_not_taken_for_a_rank(cluster):
    inherited = "--export=ALL,SLURM_STEP_ID=0,SLURM_STEP_NUM_TASKS=2"
    job = cluster.submit("mkdir r; cd r; scratch run --here -- sh -c true", "-N2", inherited)
    assert job.wait() == "FAILED" and "--per-node" in job.output


def test_ranks_with_the_same_outputs_must_agree_on_how_to_save_them(cluster):
    trees.write(cluster.home(), {"wait.sh": "until [ -e refused ]; do sleep 0.1; done"})
    line = "scratch run --out o:r --every 1${SLURM_PROCID}m -- sh wait.sh; echo status $?; touch refused"
    output = cluster.run(f"srun sh -c '{line}'", "-N1", "-n2")
    assert "with other options" in output and "status 2" in output


@pytest.mark.parametrize("failing", [0, 1])
def test_one_rank_that_fails_is_a_failure_of_the_run(cluster, failing):
    script = f"touch $LOCAL_SCRATCH/o/$SLURM_PROCID; {MEET} [ $SLURM_PROCID != {failing} ] || exit 3"
    job = cluster.submit(f"srun scratch run --out o:r --on-success -- sh -c '{script}'", "-N2", "-n2")
    job.wait()
    assert job.field("ExitCode") == "3:0"
    assert set(results(cluster)) == {f"failed-{job.id}.0/{rank}" for rank in "01"}


def test_a_bad_input_fails_every_rank(cluster):
    line = "scratch run --in missing --out o:r -- touch started; echo status $?"
    assert cluster.run(f"srun sh -c '{line}'", "-N2", "-n3").count("status 1") == 3
    assert not (cluster.home() / "started").exists()


def test_when_the_leading_rank_is_killed_no_rank_claims_success_and_nothing_is_lost(cluster):
    script = """touch $LOCAL_SCRATCH/o/$SLURM_PROCID ready-$SLURM_PROCID
        [ $SLURM_PROCID = 1 ] || { until [ -e ready-1 ]; do sleep 0.1; done; kill -KILL $PPID; }"""
    trees.write(cluster.home(), {"rank.sh": script})
    output = cluster.run("srun sh -c 'scratch run --out o:r -- sh rank.sh; echo status $?'", "-N2")
    settle(cluster)
    assert "status 74" in output and "status 137" in output and set(results(cluster)) == {"0", "1"}


def test_a_killed_runs_results_are_rescued_before_the_next_run_uses_its_path(cluster):
    trees.write(cluster.home() / "b", {"earlier": ""})
    cluster.give(cluster.home() / "b")
    first = """'srun sh -c "touch $LOCAL_SCRATCH/o/a\\$SLURM_PROCID"; kill -KILL $PPID'"""
    second = "'cd $LOCAL_SCRATCH/o; rm -f a?; cp earlier b$SLURM_PROCID'"
    script = (
        f"scratch run --out o:a -- sh -c {first} || scratch run --out o:b --resume -- srun sh -c {second}"
    )
    output = cluster.run(script, "-N2")
    settle(cluster)
    assert set(results(cluster, "a")) == {"a0", "a1"}, output
    assert {name for name in results(cluster, "b") if "/" not in name} == {"earlier", "b0", "b1"}, output


def test_a_job_carries_on_past_its_time_limit(cluster):
    """tests/programs has the other cases of --requeue, which all wait for a limit."""
    work = """cd $LOCAL_SCRATCH/o; echo "works in $(pwd -P)"; [ ! -e $SLURM_PROCID ] || exit 0
        trap 'touch $SLURM_PROCID; exit' TERM; echo $SLURM_PROCID ready; while :; do sleep 0.1; done"""
    trees.write(cluster.home(), {"work.sh": work})
    line = "exec scratch run --requeue --grace 55s --out o:r -- srun bash work.sh"
    job = cluster.submit(line, "--nodes=2", "--time=60", "--open-mode=truncate")
    for rank in 0, 1:
        job.wait_for(f"{rank} ready")
    # The limit is near only while the handlers are set.
    cluster.on("login", f"scontrol update job={job.id} TimeLimit=1")
    wait_until(lambda: job.field("JobState") == "PENDING", "the requeue")
    cluster.on("login", f"scontrol update job={job.id} TimeLimit=60")
    job.restart()
    assert (job.wait(), job.field("Restarts")) == ("COMPLETED", "1"), job.output
    assert job.output.count(f"works in {FIXED}/o\n") == 4 and set(results(cluster)) == {"0", "1"}
