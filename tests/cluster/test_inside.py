"""`ls`, `tail`, `save` and `rescue` from the login host, and `sync` in a job."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs import trees
from tests.rigs.cluster import Cluster, wait_until
from tests.rigs.node import STATE

WAIT = "echo ready; until [ -e ~/end ]; do sleep 0.1; done"
WRITE = """
cd ${1:-.}; mkdir -p out; seq 12 | sed "s/^/$SLURMD_NODENAME /" >out/log; echo own >out/$SLURMD_NODENAME
"""


@pytest.fixture(scope="module")
def running():
    with Cluster(3, setup="mkdir -m777 /gate") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.shell("rm -rf ./* .local; cat >write", stdin=WRITE)
    yield running
    running.shell("scancel -u alice")
    wait_until(lambda: not running.shell("squeue -h").stdout, "the jobs to end")


def start(cluster, script, *options):
    job = cluster.submit(script, "--no-requeue", *options)
    job.wait_for("ready")
    return job


def refusal(cluster, command, status=1, **options):
    done = cluster.shell(f"scratch {command}", check=False, **options)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done.stderr


def rows(text):
    """The nodes and the name of each."""
    return [(line.split()[0], line.split()[-1]) for line in text.splitlines()[1:]]


def test_ls_and_tail_show_any_job_with_the_node_of_each_file(cluster):
    odd = r"cd $LOCAL_SCRATCH; touch $'a\e[2J\xff'; mkfifo pipe; seq 300000 >long"
    job = start(cluster, f"srun bash write $LOCAL_SCRATCH; {odd}; {WAIT}", "-wn[1-2]")

    def said(command):
        return cluster.shell(f"scratch {command}").stdout

    assert {("n[1-2]", "out/"), ("n1", r"a\x1b[2J\xff")} < set(rows(said(f"ls {job.id}")))
    assert {("n1", "n1"), ("n2", "n2")} < set(rows(said(f"ls {job.id} out")))
    assert rows(said(f"ls {job.id} 'out/n*' -w n2")) == [("n2", "out/n2")]
    entries = json.loads(said(f"ls --json {job.id} out/n2"))["entries"]
    assert [(entry["node"], entry["name"], entry["bytes"]) for entry in entries] == [("n2", "n2", 4)]
    assert said(f"tail -n1 {job.id} out/log") == "==> n1: out/log <==\nn1 12\n\n==> n2: out/log <==\nn2 12\n"
    assert said(f"tail -w n2 {job.id} out/log").splitlines() == [f"n2 {n}" for n in range(3, 13)]
    assert said(f"tail -n 200000 {job.id} long").split() == [str(n) for n in range(100001, 300001)]
    done = cluster.shell(f"scratch tail {job.id} out/n2")
    assert (done.stdout, done.stderr) == ("own\n", "scratch: out/n2 is on n2\n")

    assert "there is no typo on n[1-2]" in refusal(cluster, f"tail {job.id} typo")
    assert "is not a regular file" in refusal(cluster, f"tail {job.id} pipe")
    assert "is not a path" in refusal(cluster, f"tail {job.id} ''", 2)
    assert "is not inside" in refusal(cluster, f"ls {job.id} ../..", 2)
    assert "its nodes are n[1-2]" in refusal(cluster, f"ls -w n3 {job.id}", 2)
    assert "you have no running job" in refusal(cluster, f"ls {job.id}", user="bob")
    assert "has no `scratch run`" in refusal(cluster, f"save {job.id}")
    cluster.shell("touch end")
    assert job.wait() == "COMPLETED"
    assert "is completed, and not running" in refusal(cluster, f"ls {job.id}")


def test_tail_follows_a_log_through_its_rotation_and_does_not_hold_up_the_jobs_end(cluster):
    script = """
        cd $LOCAL_SCRATCH; echo one >log; echo ready
        seen() { until grep -qs $1 ~/seen; do sleep 0.1; done; }
        seen one; echo two >>log; mv log old; echo three >log; seen three; echo 4 >log; seen 4
    """
    job = start(cluster, script)
    done = cluster.shell(f"SCRATCH_DEBUG=1 scratch tail -f {job.id} log >seen")
    assert (cluster.home() / "seen").read_text() == "one\ntwo\nthree\n4\n"
    assert f"job {job.id} has ended" in done.stderr
    assert "task 0: Terminated" in done.stderr, "it lived until SIGKILL"
    assert job.wait() == "COMPLETED"


def test_an_arrays_task_and_a_heterogeneous_job_are_found(cluster):
    job = start(cluster, f"echo $SLURM_ARRAY_TASK_ID >$LOCAL_SCRATCH/id; {WAIT}", "--array=1-2")
    wait_until(lambda: job.output.count("ready") == 2, "both tasks")
    assert [cluster.shell(f"scratch tail {job.id}_{task} id").stdout for task in (1, 2)] == ["1\n", "2\n"]
    assert f"such as {job.id}_" in refusal(cluster, f"ls {job.id}", 2)
    cluster.shell(f"scancel {job.id}")
    job.wait()
    job = start(cluster, f"srun --het-group=0,1 bash write $LOCAL_SCRATCH; {WAIT}", "-wn1", ":", "-wn3")
    assert rows(cluster.shell(f"scratch ls {job.id} 'out/n*'").stdout) == [("n1", "out/n1"), ("n3", "out/n3")]
    assert rows(cluster.shell(f"scratch ls {job.id}+1 'out/n*'").stdout) == [("n3", "out/n3")]


@pytest.mark.parametrize(("nodes", "flags"), [(1, ""), (2, ""), (2, "--every 1h")])
def test_save_returns_when_dest_has_the_results(cluster, nodes, flags):
    command = f"srun bash write $LOCAL_SCRATCH; {WAIT}"
    job = start(cluster, f"scratch run {flags} --out out:~/r -- bash -c '{command}'", f"-wn[1-{nodes}]")
    answer = json.loads(cluster.shell(f"scratch save --json {job.id}").stdout)
    assert [output["dest"] for output in answer["outputs"]] == ["/home/alice/r"]
    assert trees.results(cluster.home() / "r").keys() >= {"log", *cluster.nodes[:nodes]}
    with ThreadPoolExecutor() as pool:
        for done in pool.map(cluster.shell, [f"scratch save {job.id}"] * 2):
            assert "nothing had changed" in done.stderr
    cluster.shell("touch end")
    assert job.wait() == "COMPLETED", job.output


def test_save_is_refused_under_on_success(cluster):
    job = start(
        cluster, f"scratch run --on-success --out out:~/r -- bash -c 'bash write $LOCAL_SCRATCH; {WAIT}'"
    )
    assert "--on-success saves nothing" in refusal(cluster, f"save {job.id}")
    assert not (cluster.home() / "r/log").exists()


def test_paths_are_relative_to_the_copy_under_here(cluster):
    command = f"srun bash ~/write; scratch sync out/n2; {WAIT}"
    job = start(cluster, f"mkdir w; cd w; scratch run --here --per-node -- bash -c '{command}'", "-wn[1-2]")
    assert rows(cluster.shell(f"scratch ls {job.id}").stdout) == [("n[1-2]", "out/")]
    assert cluster.shell(f"scratch tail -w n1 {job.id} out/n2").stdout == "own\n"


def test_a_merge_sees_every_ranks_file_and_each_is_saved_once(cluster):
    script = """
        cd $LOCAL_SCRATCH
        srun sh -c 'head -c 4M /dev/urandom >out/part.$SLURM_PROCID'
        srun sh -c 'scratch sync out && cat out/part.* | md5sum'
        srun -N1 -n1 -w n2 sh -c 'rm out/part.0; echo changed >out/part.1'
        cat out/part.* | wc -c
    """
    cluster.shell("cat >merge", stdin=script)
    output = cluster.run("scratch run --out out:~/r -- bash -e merge", "-N3", "-n6", "--overcommit")
    sums = re.findall(r"^(\w{32})  -", output, re.M)
    assert (len(sums), len(set(sums)), str(24 << 20) in output) == (6, 1, True), output
    assert output.count("copied 6 files (24 MiB)") == 1
    sizes = {path.name: path.stat().st_size for path in (cluster.home() / "r").glob("part*")}
    assert sizes == {"part.1": 8} | {f"part.{rank}": 4 << 20 for rank in range(2, 6)}
    assert "16 MiB" in output.splitlines()[-1], output


def test_python_syncs_and_raises_a_conflict(cluster):
    program = """
import os, slurm_scratch
print(sorted(os.listdir(slurm_scratch.sync("out/n2").parent)))
try:
    slurm_scratch.sync("out")
except slurm_scratch.ScratchError as error:
    print(error)
"""
    cluster.shell("cat >program.py", stdin=program)
    output = cluster.run(f"srun bash write $LOCAL_SCRATCH; {cluster.bin}/python program.py", "-wn[1-2]")
    assert "['log', 'n1', 'n2']" in output
    assert "different changes to out/log (n[1-2])" in output


def parked(cluster):
    """A job whose DEST, in ~/gate, has become unwritable."""
    command = "srun bash write $LOCAL_SCRATCH; chmod 0 ~/gate"
    job = cluster.submit(f"mkdir gate; scratch run --out out:~/gate/r -- bash -c '{command}'", "-wn[1-2]")
    assert job.wait() == "FAILED"
    wait_until(lambda: states(job) == ["parked"] * 2, "both tries")
    return job


def states(job):
    (found,) = json.loads(job.cluster.shell(f"scratch status --json {job.id}").stdout)["jobs"]
    return [node["state"] for node in found["outputs"][0]["nodes"]]


def test_parked_results_are_tried_again_on_request(cluster):
    job = parked(cluster)
    assert "n2 is trying again" in cluster.shell(f"chmod 755 gate; scratch rescue {job.id}").stderr
    wait_until(lambda: states(job) == ["rescued"] * 2, "the rescue")
    assert trees.results(cluster.home() / "gate/r").keys() == {"log", "log.n2", "n1", "n2"}
    assert "no parked results" in refusal(cluster, f"rescue {job.id}")


def test_parked_results_go_to_another_dest_even_from_a_node_that_takes_no_job(cluster):
    job = parked(cluster)
    assert "cannot make" in refusal(cluster, f"rescue {job.id} --to gate/other")
    cluster.on("login", "scontrol update node=n2 state=drain reason=test")
    try:
        said = refusal(cluster, f"rescue {job.id} --to other")
        assert "n1 is trying again" in said and "n2 cannot be asked now" in said
        # In place of the wait for its next regular try.
        cluster.on("n2", f"cd {STATE}/parked/{job.id}.*; touch data/.retry; scratch sweep")
        wait_until(lambda: states(job) == ["rescued"] * 2, "the rescue")
    finally:
        cluster.on("login", "scontrol update node=n2 state=resume; chmod 755 /home/alice/gate")
    rescued = cluster.home() / f"other/out/rescued-{job.id}.0"
    assert trees.results(rescued).keys() >= {"n1/log", "n1/n1", "n2/log", "n2/n2"}


def test_a_rescue_that_lacks_the_users_credentials_is_made_with_them(cluster):
    """A group that only `with-ticket` gives stands for a Kerberos ticket."""
    job = parked(cluster)
    job.wait_for("could not rescue")
    assert re.search(r"permission denied.*\n  hint: .*Kerberos.*scratch rescue --this-node", job.output)
    cluster.on("login", "install -g bob -m 2755 /usr/bin/env /usr/local/bin/with-ticket")
    cluster.on("login", "chown root:bob /home/alice/gate; chmod 070 /home/alice/gate")
    try:
        line = f"scratch rescue --this-node {job.id}"
        assert "holds no parked results" in cluster.shell(f"srun -w n3 {line}", check=False).stderr
        assert "permission denied" in cluster.shell(f"srun -w n1 {line}", check=False).stderr
        cluster.shell(f"srun -w n[1-2] with-ticket {line}")
        for node in "n1", "n2":
            wait_until(lambda: not list(cluster.local(node).glob(f".*/parked/{job.id}.*")), "the sweep")  # noqa: B023
    finally:
        cluster.on("login", "chown alice /home/alice/gate; chmod 755 /home/alice/gate")
    assert states(job) == ["rescued"] * 2
    assert trees.results(cluster.home() / "gate/r").keys() == {"log", "log.n2", "n1", "n2"}


def test_a_dead_node_is_named_and_the_others_answer(cluster):
    job = start(cluster, f"srun bash write $LOCAL_SCRATCH; {WAIT}", "-N3", "--no-kill")
    cluster.crash("n2")
    try:
        done = cluster.shell(f"scratch ls {job.id} 'out/n*'", check=False)
        assert (done.returncode, rows(done.stdout)) == (1, [("n1", "out/n1"), ("n3", "out/n3")]), done.stderr
        assert re.fullmatch(r"scratch: n2: Slurm cannot start a task there: .*\n", done.stderr)
        assert cluster.shell(f"scratch tail -w n3 {job.id} out/n3").stdout == "own\n"
        (report,) = json.loads(cluster.shell(f"scratch status --json {job.id}", check=False).stdout)["jobs"]
        assert [use["node"] for use in report["nodes"] if use["problem"]] == ["n2"]
    finally:
        cluster.revive("n2")
