"""`scratch status JOBID`, asked on the login host, at each stage of a job's results."""

import json
import re

import pytest

from tests.rigs import slowfs
from tests.rigs.cluster import Cluster, wait_until
from tests.rigs.node import STATE

pytestmark = pytest.mark.needs(*slowfs.NEEDS)

JOURNAL = ".local/state/slurm-scratch/jobs"
WORK = """
head -c 1M /dev/zero >$LOCAL_SCRATCH/out/$SLURMD_NODENAME
echo $SLURMD_NODENAME ready
until [ -e /home/alice/end ]; do sleep 0.1; done
"""
# The controller as it is minutes after a job's end.
FORGETFUL = "#!/bin/sh\necho 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1\n"


@pytest.fixture(scope="module")
def running():
    setup = slowfs.mount("slow", 0, uncached=True) + "mkdir /full; mount -t tmpfs -o nr_inodes=1 tmpfs /full"
    with Cluster(2, setup=setup) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.shell("rm -rf ./* .local; cat >work", stdin=WORK)
    running.shell("mkdir later; cat >later/squeue; chmod +x later/squeue", stdin=FORGETFUL)
    return running


def start(cluster, dest="~/r", flags="", nodes=2, command="srun sh work"):
    job = cluster.submit(f"scratch run --out out:{dest} {flags} -- {command}", f"-N{nodes}", "--no-requeue")
    for node in cluster.nodes[:nodes]:
        job.wait_for(f"{node} ready")
    return job


def finish(job):
    job.cluster.shell("touch end")
    return job.wait()


def text(cluster, job, later=False, **options):
    done = cluster.shell(f"{'PATH=~/later:$PATH' * later} scratch status '{job}'", **options)
    return done.stdout + done.stderr


def jobs(cluster, job, later=False):
    done = cluster.shell(f"{'PATH=~/later:$PATH' * later} scratch status --json '{job}'")
    return json.loads(done.stdout)["jobs"]


def output_when(job, condition):
    def look():
        return next(filter(condition, jobs(job.cluster, job.id)[0]["outputs"]), None)

    try:
        return wait_until(look, "the status", 60)
    except AssertionError:
        raise AssertionError(text(job.cluster, job.id) + job.output) from None


def all_are(state):
    return lambda output: {node["state"] for node in output["nodes"]} == {state}


def test_a_running_job_shows_its_use_and_last_save_and_then_where_it_saved(cluster):
    job = start(cluster, flags="--every 1s")
    output = output_when(job, lambda output: (output["last_save"] or {}).get("bytes") == 2 << 20)
    assert output["state"] == "running"
    said = text(cluster, job.id)
    # The node's own records of the save count too.
    assert re.findall(r"(n\d) +1(?:\.1)? MiB +none", said) == ["n1", "n2"], said
    assert "last save: 2 files (2 MiB)" in said
    assert "nothing is known" in text(cluster, job.id, user="bob", check=False)
    assert finish(job) == "COMPLETED"
    assert "out -> /home/alice/r: saved\n    saved 2 files (2 MiB) at" in text(cluster, job.id, later=True)
    assert (cluster.home() / JOURNAL).stat().st_mode & 0o077 == 0


def test_a_job_without_run_shows_its_use_and_leaves_nothing(cluster):
    job = cluster.submit("mkdir $LOCAL_SCRATCH/out; sh work")
    job.wait_for("ready")
    assert [node["bytes"] >> 20 for node in jobs(cluster, job.id)[0]["nodes"]] == [1]
    finish(job)
    assert "COMPLETED\n  no record of results" in text(cluster, job.id)
    assert not (cluster.home() / ".local").exists()


def test_agents_that_lost_their_caller_record_their_save(cluster):
    # COMMAND outlasts the caller, which so has no chance to save.
    job = start(
        cluster, command="""sh -c 'trap "" TERM; srun sh work; until [ -e end ]; do sleep 0.1; done'"""
    )
    caller = cluster.pids("n1", "bin/scratch run")
    cluster.shell(f"scancel {job.id}")
    cluster.kill("KILL", caller + cluster.pids("n1", "^srun"))
    cluster.shell("touch end")
    job.wait()
    output = output_when(job, lambda output: output["state"] == "rescued")
    rescued = [(node["directory"], node["bytes"]) for node in output["nodes"]]
    assert rescued == [("/home/alice/r", 1 << 20)] * 2
    assert (cluster.shell("ls r").stdout, bool(output["started"])) == ("n1\nn2\n", True)


def test_results_are_parked_and_then_rescued_on_one_node_and_dropped_on_the_other(cluster):
    job = start(cluster)
    cluster.shell("chmod -R a-w r")
    assert finish(job) == "FAILED"
    for node in output_when(job, all_are("parked"))["nodes"]:
        assert "permission denied" in node["reason"]
        assert round((node["kept_until"] - node["updated"]) / 86400) == 3
    assert re.search(r"n.*: parked until 20.*permission denied", text(cluster, job.id))

    def after_sweep(node, state):
        cluster.on(node, "scratch sweep")
        found = {part["node"]: part for part in jobs(cluster, job.id)[0]["outputs"][0]["nodes"]}[node]
        return found["state"] == state and found

    expire = f"touch -c -d '4 days ago' {STATE}/parked/*/record"
    cluster.on("n2", expire)
    assert "rescue.keep is 3d" in wait_until(lambda: after_sweep("n2", "dropped"), "the drop")["reason"]
    cluster.shell("chmod -R u+w r")
    rescued = wait_until(lambda: after_sweep("n1", "rescued"), "the rescue")
    assert cluster.shell(f"wc -c <{rescued['directory']}/n1").stdout.strip() == str(rescued["bytes"])
    assert "/home/alice/r: dropped" in text(cluster, job.id)


def test_array_and_heterogeneous_ids_work_while_slurm_knows_them_and_afterwards(cluster):
    line = "scratch run --out out:~/r/%j -- sh work"
    array = cluster.submit(line, "--array=1-3%2")
    wait_until(lambda: array.output.count("ready") == 2, "two tasks")
    mixed = cluster.submit(line, "-w", "n1", ":", "-w", "n2")
    mixed.wait_for("ready")
    seen = [(job["job"], job["state"], len(job["nodes"])) for job in jobs(cluster, array.id)]
    tasks = [f"{array.id}_{task}" for task in (1, 2, 3)]
    assert seen == list(zip(tasks, ["RUNNING", "RUNNING", "PENDING"], [1, 1, 0], strict=True))
    second = int(mixed.id) + 1
    for name, nodes in {mixed.id: ["n1", "n2"], f"{mixed.id}+1": ["n2"], second: ["n2"]}.items():
        (job,) = jobs(cluster, name)
        assert [(node["node"], node["problem"]) for node in job["nodes"]] == [(node, None) for node in nodes]
        assert job["outputs"][0]["state"] == "running"
    finish(array), mixed.wait()
    meanings = {array.id: tasks, tasks[1]: tasks[1:2], f"{array.id}_[2-3%2]": tasks[1:]}
    meanings |= {f"{mixed.id}+1": [mixed.id], second: [mixed.id]}
    for name, later in [(tasks[1], False), *((name, True) for name in meanings)]:
        seen = [(job["job"], job["outputs"][0]["state"]) for job in jobs(cluster, name, later)]
        assert seen == [(job, "saved") for job in meanings[name]]


def test_use_is_shown_once_a_component_is_cancelled_and_from_a_deleted_directory(cluster):
    job = cluster.submit("mkdir $LOCAL_SCRATCH/out; sh work", "-w", "n1", ":", "-w", "n2")
    job.wait_for("ready")
    cluster.shell(f"scancel {job.id}+1")
    said = cluster.shell(f"mkdir gone; cd gone; rmdir ../gone; scratch status {job.id}").stdout
    finish(job)
    assert re.findall(r"(n\d) +(\S+)", said) == [("n1", "1")], said


@pytest.mark.parametrize("home", ["/full", "/missing", "/slow"])
def test_a_home_that_is_full_missing_or_hanging_costs_only_the_record(cluster, home):
    server = cluster.on("n1", "pgrep -x slowfs").stdout.split()
    cluster.on("login", f"sed -i '/^alice/s,:/home/alice:,:{home}:,' /etc/passwd")
    cluster.kill("STOP", server)
    try:
        assert finish(job := start(cluster, "/home/alice/r", nodes=1)) == "COMPLETED", job.output
    finally:
        cluster.kill("CONT", server)
        cluster.on("login", f"sed -i '/^alice/s,:{home}:,:/home/alice:,' /etc/passwd")
    assert (cluster.home() / "r/n1").stat().st_size == 1 << 20
    assert [line.split()[1] for line in job.output.splitlines()] == ["ready", "saved"]
    assert "no record of results" in text(cluster, job.id)


def test_a_job_that_died_with_its_node_is_unknown_until_the_node_rescues_it(cluster):
    job = start(cluster, "/slow/r", nodes=1)
    output_when(job, lambda output: output["state"] == "running")
    cluster.crash("n1")
    cluster.on("login", "scontrol update node=n1 state=down reason=crash")
    job.wait()
    assert "no save is recorded\n    n1: no word of a final save or a rescue" in text(cluster, job.id)
    server = cluster.on("login", "pgrep -x slowfs").stdout.split()
    cluster.kill("STOP", server)
    try:
        cluster.boot("n1")
        cluster.on("n1", "scratch sweep")
        output_when(job, all_are("rescuing"))
        assert "n1: being rescued, nothing copied" in text(cluster, job.id)
    finally:
        cluster.kill("CONT", server)
    assert output_when(job, all_are("rescued"))["nodes"][0]["bytes"] == 1 << 20


def test_results_are_not_sent_to_a_directory_that_the_node_has_one_of_its_own_for(cluster):
    cluster.on("n1", "scontrol update node=n1 state=resume", check=False)
    job = start(cluster, nodes=1)
    cluster.shell("chmod -R a-w r")
    finish(job)
    output_when(job, all_are("parked"))
    for host in "login", "n1":
        cluster.on(host, "mkdir -p /opt/own; mount -t tmpfs own /opt/own")
    for to, why in {"/tmp": "each host has its own /tmp", "/opt/own": "does not see /opt/own"}.items():
        refused = cluster.shell(f"scratch rescue {job.id} --to {to}", check=False)
        assert (bool(refused.returncode), why in refused.stderr) == (True, True), refused.stderr
    cluster.shell(f"scratch rescue {job.id} --to spare")
    rescued = output_when(job, all_are("rescued"))["nodes"][0]["directory"]
    assert cluster.shell(f"ls -A spare {rescued}").stdout.split() == [f"{rescued}:", "n1", "spare:", "out"]
