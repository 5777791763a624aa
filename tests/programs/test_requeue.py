"""run --requeue. A grace of nearly all of the limit brings the warning early."""

import json
import re
import shutil

import pytest

from tests.rigs import trees
from tests.rigs.cluster import NEEDS, Cluster, wait_until

pytestmark = pytest.mark.needs(*NEEDS)

# Counts its attempts when it is warned, and is finished once it has had `LAST`.
WORK = """cd $LOCAL_SCRATCH/o; own=$SLURMD_NODENAME-${SLURM_PROCID:-0}
count=$(cat count-$own 2>/dev/null || echo 0)
echo "$own starts at $count in $(pwd -P)"
[ $count != ${LAST:-1} ] || exit ${STATUS:-0}
trap 'echo "$own is warned"; eval "$ON_TERM"; printf $((count + 1)) >count-$own; exit ${WARNED:-0}' TERM
while :; do sleep 0.1; done
"""
RUN = "scratch run --requeue --grace 56s --out o:r"
RUNS_ONCE = f"exec {RUN} -- bash work.sh"


@pytest.fixture(scope="module")
def running():
    # Under the rig's proctrack/linuxproc, a requeue's TERM would also reach each process below the script.
    with Cluster(2, setup="sed -i 's|proctrack/linuxproc|proctrack/pgid|' /etc/slurm/slurm.conf") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    trees.write(running.home(), {"work.sh": WORK})
    yield running
    running.shell("scancel --me")
    wait_until(lambda: not running.shell("squeue --noheader").stdout, "the jobs to end")
    assert not running.drained()
    for path in running.home().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def submit(cluster, script, *options):
    return cluster.submit(script, "--time=1", "--open-mode=truncate", *options)


def ending(job):
    return job.wait(40), job.field("ExitCode"), job.field("Restarts")


@pytest.mark.parametrize("line", [f"exec {RUN} -- srun bash work.sh", f"srun -K {RUN} -- bash work.sh"])
def test_a_job_carries_on_with_its_path_and_its_log(cluster, line):
    job = submit(cluster, f"echo script starts; export WARNED=1; {line}", "--nodes=2")
    job.wait_for("is requeued for attempt 1", 30)
    job.restart()
    assert ending(job) == ("COMPLETED", "0:0", "1"), job.output
    assert trees.results(cluster.home() / "r") == {"count-n1-0": "1", "count-n2-1": "1"}
    starts = re.findall(r"n1-0 starts at (\d) in (.*)", job.output)
    assert starts == [("0", starts[0][1]), ("1", starts[0][1])], job.output
    assert job.output.count("script starts") == job.output.count("is warned") == 2
    assert not list(cluster.home().glob(".scratch-*"))


def test_only_this_task_of_an_array_is_requeued_and_its_script_goes_no_further(cluster):
    """The last task has the id of the array."""
    script = f"LAST=$SLURM_ARRAY_TASK_ID {RUN}/%a -- bash work.sh; touch ended-$SLURM_ARRAY_TASK_ID"
    job = submit(cluster, f"[ $SLURM_ARRAY_TASK_ID = 1 ] || exec sleep 50; {script}", "--array=0-1")
    listing = "squeue --noheader --array --format='%K %T'"
    wait_until(lambda: "requeued" in job.output and "1 PENDING" in cluster.shell(listing).stdout, "it", 30)
    assert "0 RUNNING" in cluster.shell(listing).stdout and not list(cluster.home().glob("ended-*"))


def test_the_last_of_a_jobs_runs_to_save_requeues_it(cluster):
    """The first changes nothing, and the last is on another node."""
    for path in "bc":
        trees.write(cluster.home(), {f"{path}.sh": WORK.replace("SCRATCH/o", f"SCRATCH/{path}")})
    slow = "trap '' TERM; until [ -e ~/rb/count-n1-0 ]; do sleep 0.1; done; sleep 3"
    run = RUN.removesuffix(" o:r")
    script = f"""ON_TERM=exit {run} o:ra -- bash work.sh &
        {run} b:rb -- bash b.sh &
        ON_TERM="{slow}" srun --overlap -N1 -n1 -w n2 {run} c:rc -- bash c.sh &
        wait"""
    job = submit(cluster, script, "--nodes=2")
    job.wait_for("is requeued", 40)
    assert job.output.partition("is requeued")[0].count("scratch: saved") == 3, job.output
    assert trees.results(cluster.home() / "rc") == {"count-n2-0": "1"} and "not requeued" not in job.output


def test_a_script_has_all_of_its_grace_and_a_program_that_ignores_term_is_killed_in_time(cluster):
    """The jobs run side by side. With no environment, a process does not bear its run's token."""
    traps = {"slow": "trap 'sleep 25; touch $1/o/state; exit' TERM", "deaf": "trap '' TERM; touch $1/o/state"}
    trees.write(
        cluster.home(), {name: f"{trap}; while :; do sleep 0.2; done" for name, trap in traps.items()}
    )
    run, deaf = "scratch run --requeue --grace 50s --out o:r%j --", "env -i /bin/sh deaf $LOCAL_SCRATCH"
    lines = [
        f"{run} sh -c 'bash slow $LOCAL_SCRATCH; true'",
        f"{run} {deaf}",
        f"{run} srun {deaf}",
        f"{run} sh -c '{deaf} & wait'",
        f"srun --overcommit -n2 {run} {deaf}",
    ]
    for line, job in [(line, submit(cluster, f"exec {line}")) for line in lines]:
        job.wait_for("is requeued", 70)
        assert trees.results(cluster.home() / f"r{job.id}") == {"state": ""}, job.output
        assert ("is killed" in job.output) == (deaf in line) and "TIME LIMIT" not in job.output, job.output


def test_what_ends_a_run_for_good(cluster):
    """The jobs run side by side."""
    cases = {
        "own": ("LAST=0 STATUS=3", "3:0", ""),
        "unchanged": ("ON_TERM=exit", "75:0", "this attempt has changed no result"),
        "unsaved": ("ON_TERM='touch x; chmod 0 x'", "74:0", "the save has failed"),
        "forbidden": ("", "75:0", "not requeued: requeues are turned off"),
    }
    trees.write(cluster.home() / "runchanged", {"sub/earlier": ""})
    cluster.give(cluster.home() / "runchanged")
    jobs = {
        name: submit(cluster, f"{env} exec {RUN}{name} -- bash work.sh", *["--no-requeue"] * (not env))
        for name, (env, _, _) in cases.items()
    }
    for name, (_, code, said) in cases.items():
        assert ending(jobs[name]) == ("FAILED", code, "0") and said in jobs[name].output, jobs[name].output
    assert "cannot be requeued" in jobs["forbidden"].output.splitlines()[0]
    assert trees.results(cluster.home() / "rforbidden")
    assert not list(cluster.home().glob(".scratch-*"))


def test_a_job_that_is_cancelled_in_its_grace_is_not_requeued(cluster):
    job = submit(cluster, f"""ON_TERM='trap "" TERM; scancel $SLURM_JOB_ID' {RUNS_ONCE}""")
    assert ending(job)[::2] == ("CANCELLED", "0") and "it has been cancelled" in job.output, job.output
    assert list(trees.results(cluster.home() / "r").values()) == ["1"]


def test_a_command_that_requeues_the_job_itself_does_not_have_it_done_twice(cluster):
    job = submit(cluster, f"""ON_TERM='trap "" TERM; scontrol requeue $SLURM_JOB_ID' {RUNS_ONCE}""")
    job.wait_for("is warned", 30)
    job.restart()
    assert ending(job) == ("COMPLETED", "0:0", "1") and "is warned" in job.output, job.output


def test_a_save_that_ends_after_the_limit_still_leads_to_a_requeue(cluster):
    """Slurm continues a stopped job when it sends its TERM."""
    job = submit(cluster, f"ON_TERM='kill -STOP $PPID' {RUNS_ONCE}")
    job.wait_for("DUE TO TIME LIMIT", 120)
    job.restart()
    assert ending(job) == ("COMPLETED", "0:0", "1"), job.output


def test_a_limit_that_is_changed_is_noticed(cluster):
    job = submit(cluster, "exec scratch run --requeue --grace 53s --out o:r -- bash work.sh")
    job.wait_for("starts at 0")
    cluster.on("login", f"scontrol update job={job.id} TimeLimit=2")
    wait_until(lambda: job.field("RunTime") > "00:00:10", "the first limit's warning to be past")
    assert "TERM" not in job.output
    cluster.on("login", f"scontrol update job={job.id} TimeLimit=1")
    job.wait_for("is requeued", 20)


def test_the_default_grace_grows_with_an_earlier_attempts_saves(cluster):
    entry = json.dumps({"format": 1, "seconds": 600})
    journal = "~/.local/state/slurm-scratch/jobs"
    script = f"mkdir -p {journal}; echo '{entry}' >{journal}/$SLURM_JOB_ID.0.0.aa"
    job = submit(cluster, f"{script}; exec scratch run --requeue --out o:r -- bash work.sh")
    job.wait_for("is requeued", 45)
    assert 25 <= int(re.search(r"(\d+)s are left", job.output)[1]) <= 30
    own = [json.loads(path.read_text()) for path in cluster.home().glob(f"{journal[2:]}/{job.id}.*")]
    assert [0 < each["seconds"] < 30 for each in own].count(True) == 1


def test_a_grace_that_leaves_no_time_is_refused(cluster):
    job = submit(cluster, "exec scratch run --requeue --grace 1m --out o:r -- touch started")
    assert ending(job) == ("FAILED", "2:0", "0") and not (cluster.home() / "started").exists()
