"""However a two-node job ends, what it declared with `scratch run --out` comes back."""

import os
import re
import shutil
import time

import pytest

from tests.rigs import slowfs, trees
from tests.rigs.cluster import Cluster, wait_until

pytestmark = pytest.mark.needs(*slowfs.NEEDS)

CONF = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=9
"""
SETUP = "sed -i 's/^KillWait=.*/KillWait=8/' /etc/slurm/slurm.conf\n"
SETUP += "mkdir /small; mount -t tmpfs -o size=1M tmpfs /small\n"

# Writes at its start, and again in its handler, as a program that takes checkpoints would.
TRAIN = """
import os, signal, sys, time
node, attempt = os.environ["SLURMD_NODENAME"], os.environ.get("SLURM_RESTART_COUNT", "0")
os.chdir(os.environ["LOCAL_SCRATCH"] + "/ckpt")
def write(name, text):
    with open(name, "a") as file:
        file.write(text)
def handle(number, _):
    write(f"{node}-{signal.Signals(number).name}", "handled")
    if number == signal.SIGTERM:
        os._exit(0)
for number in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, handle)
write(f"{node}-state", attempt)
write("log", node * (attempt == "0"))
for number in range(int(os.environ.get("FILES", 0))):
    write(f"{node}-{number}", node * 10_000)
print(f"{node} ready {attempt}", flush=True)
while not os.path.exists(os.path.expanduser(f"~/end{attempt}")):
    time.sleep(0.1)
sys.exit(int(os.environ.get("STATUS", 0)))
"""
STARTED = {"n1-state": "0", "n2-state": "0", "log": "n1", "log.n2": "n2"}
TERMINATED = STARTED | {"n1-SIGTERM": "handled", "n2-SIGTERM": "handled"}


@pytest.fixture(scope="module")
def running():
    with Cluster(2, conf=CONF, setup=SETUP + slowfs.mount("slow", 50_000)) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    trees.write(running.home(), {"train.py": TRAIN})
    yield running
    assert not running.drained()
    wait_until(lambda: not running.processes(), "all of the job's processes to end")
    for path in running.home().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def start(cluster, *options, before="", flags="", dest="~/r"):
    line = f"{before} scratch run --out ckpt:{dest} {flags} -- srun python train.py"
    job = cluster.submit(line, "--nodes=2", *options)
    for node in cluster.nodes:
        job.wait_for(f"{node} ready 0")
    return job


def settle(cluster):
    """Wait until no node holds anything of a job's."""
    places = "/local/scratch/*/* /local/.slurm-scratch/parked/*"
    for node in cluster.nodes:
        wait_until(lambda: not cluster.on(node, f"ls -d {places}", check=False).stdout, "rescues")  # noqa: B023


def sweep(cluster, node):
    """A sweep starts no try while the last one is still ending."""
    cluster.on(node, "while pgrep -f 'jobs[.]rescue'; do sleep 0.1; done; scratch sweep")


def outcome(cluster):
    """What the job itself saved, and what each node rescued."""
    settle(cluster)
    saved, rescued = {}, {}
    for name, text in trees.results(cluster.home() / "r").items():
        if not (found := re.fullmatch(r"rescued-[\d.]+/(n\d)(?:/(.*)|\.txt)", name)):
            saved[name] = text
        elif found[2]:
            rescued.setdefault(found[1], {})[found[2]] = text
    return saved, rescued


def results(cluster):
    """Where the job itself must have saved everything."""
    saved, rescued = outcome(cluster)
    assert not rescued
    return saved


def of_node(files, node):
    """A node's own among `files`, under the names that it knows them by."""
    return {name: text for name, text in files.items() if name.startswith(node)} | {"log": node}


@pytest.mark.parametrize("status", [0, 3])
def test_an_ordinary_end(cluster, status):
    job = start(cluster, before=f"STATUS={status}")
    (cluster.home() / "end0").touch()
    job.wait()
    assert job.field("ExitCode") == f"{status}:0"
    settle(cluster)
    assert trees.read(cluster.home() / "r") == STARTED


@pytest.mark.parametrize("before", ["", "exec"])
def test_scancel(cluster, before):
    job = start(cluster, before=before)
    cluster.shell(f"scancel {job.id}")
    assert job.wait() == "CANCELLED"
    assert results(cluster) == TERMINATED
    assert sorted(os.listdir(cluster.home() / "r")) == sorted(TERMINATED), "the job itself should save them"


def test_agents_save_on_their_own_when_the_caller_is_killed_with_the_batch_shell(cluster):
    job = start(cluster)
    caller = cluster.pids("n1", "bin/scratch run")
    cluster.kill("STOP", caller)
    cluster.shell(f"scancel {job.id}")
    cluster.kill("KILL", caller + cluster.pids("n1", "^srun"))
    job.wait()
    assert results(cluster) == TERMINATED
    assert sorted(trees.describe(cluster.home() / "r")) == sorted(TERMINATED), job.output


def test_agents_wait_for_a_caller_that_is_only_stopped(cluster):
    job = start(cluster)
    caller = cluster.pids("n1", "bin/scratch run")
    cluster.kill("STOP", caller)
    (cluster.home() / "end0").touch()
    time.sleep(6)  # Long enough for the agents to ask after their srun twice.
    cluster.kill("CONT", caller)
    assert job.wait() == "COMPLETED", job.output
    assert "error" not in job.output
    assert trees.read(cluster.home() / "r") == STARTED


def test_the_time_limit_and_its_warning(cluster):
    """The limit is brought forward only once the handlers are set. Slurm looks at it every 30 s."""
    job = start(cluster, "--time=60", "--signal=USR1@300")
    cluster.on("login", f"scontrol update job={job.id} TimeLimit=5")
    wait_until(
        lambda: "n2-SIGUSR1" in cluster.on("n2", "ls /local/scratch/alice/*/ckpt").stdout, "the warning"
    )
    cluster.on("login", f"scontrol update job={job.id} EndTime=now")
    assert job.wait() == "TIMEOUT"
    assert results(cluster) == TERMINATED | {"n1-SIGUSR1": "handled", "n2-SIGUSR1": "handled"}


def test_a_warning_for_the_batch_shell_reaches_the_tasks_once(cluster):
    job = start(cluster, before="exec", flags="--every 1s")
    cluster.shell(f"scancel --batch --signal=USR1 {job.id}")
    wait_until((cluster.home() / "r/n2-SIGUSR1").exists, "a pass to save what the handler wrote")
    (cluster.home() / "end0").touch()
    assert job.wait() == "COMPLETED"
    assert results(cluster) == STARTED | {"n1-SIGUSR1": "handled", "n2-SIGUSR1": "handled"}


def test_a_term_reaches_the_tasks_once_a_busy_controller_answers(cluster):
    busy = '[ ! -e ~/busy ] || { echo "Socket timed out" >&2; exit 1; }; exec /usr/bin/squeue "$@"'
    trees.write(cluster.home(), {"bin/squeue": f"#!/bin/bash\nHOME=/home/alice; {busy}"})
    (cluster.home() / "bin/squeue").chmod(0o755)
    job = start(cluster, before="PATH=~/bin:$PATH exec")
    (cluster.home() / "busy").touch()
    cluster.kill("TERM", cluster.pids("n1", "bin/scratch run"))
    job.wait_for("Socket timed out")
    (cluster.home() / "busy").unlink()
    assert job.wait() == "COMPLETED"
    assert results(cluster) == TERMINATED


def test_a_preempted_job_carries_on_from_its_checkpoint(cluster):
    job = start(cluster, "--exclusive", "--requeue", flags="--resume")
    (cluster.home() / "end1").touch()
    cluster.run("true", "--partition=urgent", "--nodes=2", "--exclusive", user="bob")
    job.restart()
    assert job.wait() == "COMPLETED"
    assert results(cluster) == TERMINATED | {"n1-state": "01", "n2-state": "01"}


def test_resuming_loses_no_nodes_file_of_a_shared_name(cluster):
    line = (
        "scratch run --resume --out ckpt:r srun bash -c 'echo $SLURMD_NODENAME-$0 >>$LOCAL_SCRATCH/ckpt/log'"
    )
    for attempt in range(3):
        cluster.run(f"{line} {attempt}", "--nodes=2")
    lines = "".join(trees.results(cluster.home() / "r").values()).split()
    assert sorted(lines) == [f"{node}-{attempt}" for node in cluster.nodes for attempt in range(3)]


def test_a_second_run_in_a_job_does_not_prefer_another_nodes_unchanged_copy(cluster):
    trees.write(cluster.home(), {"r/state": "old\n"})
    cluster.give(cluster.home() / "r")
    script = """scratch run --resume --out ckpt:r true
        scratch run --resume --out ckpt:r srun -N1 -n1 -w n2 bash -c 'echo new >$LOCAL_SCRATCH/ckpt/state'"""
    cluster.run(script, "--nodes=2")
    assert trees.read(cluster.home() / "r") == {"state": "new\n"}


def test_the_death_of_an_agent_does_not_give_its_names_to_another_node(cluster):
    job = start(cluster, flags="--every 1s")
    wait_until(lambda: all((cluster.home() / "r" / name).exists() for name in STARTED), "a pass")
    cluster.kill("KILL", cluster.pids("n1", "^[^ ]*python[^ ]* -I .*staging.agent"))
    job.wait_for("--every makes no more saves: n1")
    (cluster.home() / "end0").touch()
    job.wait()
    assert job.field("ExitCode") == "74:0" and "will try again" not in job.output
    assert results(cluster) == STARTED


def test_an_agent_that_was_stuck_for_a_while_saves_again(cluster):
    trees.write(cluster.home(), {"impatient.yaml": "staging:\n  stall_timeout: 6s\n"})
    job = start(cluster, before="SCRATCH_CONFIG=~/impatient.yaml", flags="--every 1s")
    agent = cluster.pids("n2", "staging.agent")
    cluster.kill("STOP", agent)
    job.wait_for("will try again to save: n2")
    cluster.kill("CONT", agent)
    cluster.shell(f"scancel --signal=USR1 {job.id}")
    wait_until((cluster.home() / "r/n2-SIGUSR1").exists, "a later pass")
    (cluster.home() / "end0").touch()
    assert job.wait() == "COMPLETED"


def test_a_rescue_joins_what_the_other_nodes_agent_saved_alone(cluster):
    job = start(cluster)
    cluster.kill("KILL", cluster.pids("n2", "staging.agent") + cluster.pids("n1", "bin/scratch run"))
    job.wait()
    assert results(cluster).items() >= STARTED.items()
    assert not list((cluster.home() / "r").glob("[.r]*"))


def test_a_rescue_follows_a_path_that_became_a_link_within_scratch(cluster):
    script = """cd $LOCAL_SCRATCH; mkdir real; echo 1 >real/x; rmdir ckpt; ln -s $LOCAL_SCRATCH/real ckpt
        echo ready; sleep 99"""
    job = cluster.submit(f"scratch run --out ckpt:r bash -c '{script}'", "--nodelist=n1")
    job.wait_for("ready")
    cluster.kill_at_once(cluster.pids("n1"))
    job.wait()
    assert results(cluster) == {"x": "1\n"}


def test_sigkill_of_everything(cluster):
    job = start(cluster)
    cluster.kill_at_once(cluster.pids("n1") + cluster.pids("n2"))
    assert job.wait() == "FAILED"
    assert results(cluster) == STARTED
    for node in cluster.nodes:
        assert f"{node} rescued the rest (2 files, 3 B) to /home/alice/r" in job.output


def test_a_copy_that_takes_longer_than_killwait_is_waited_for_by_the_jobs_that_read_it(cluster):
    job = start(cluster, before="FILES=8", dest="/slow/r")
    readers = [
        "ls $(scratch stage-in /slow/r)",
        "scratch run --in '/slow/r/n*' -- sh -c 'ls $LOCAL_SCRATCH'",
    ]
    readers = [cluster.submit(line, f"--dependency=afterany:{job.id}") for line in readers]
    cluster.shell(f"scancel {job.id}")
    many = {f"{node}-{number}": node * 10_000 for node in cluster.nodes for number in range(8)}
    for reader in readers:
        assert reader.wait() == "COMPLETED" and set(reader.output.split()) >= set(many), reader.output
        assert f"to rescue the results of job {job.id}" in reader.output
    assert results(cluster) == TERMINATED | many


def test_what_a_process_writes_after_it_has_outlived_the_job_is_rescued(cluster):
    late = "until [ -e ~/end0 ]; do sleep 0.1; done; echo -n 2 >late"
    script = f"cd $LOCAL_SCRATCH/ckpt; echo -n 1 >early; (setsid bash -c '{late}' &>/dev/null &)"
    trees.write(cluster.home(), {"work.sh": script})
    job = cluster.submit("scratch run --out ckpt:r -- bash work.sh", "--nodelist=n1")
    try:
        job.wait_for("has outlived the job")
        assert trees.results(cluster.home() / "r") == {"early": "1"}
    finally:
        (cluster.home() / "end0").touch()
    wait_until(lambda: not cluster.processes(), "the process to end")
    sweep(cluster, "n1")
    assert outcome(cluster) == ({"early": "1"}, {"n1": {"late": "2"}})


def test_a_dest_that_is_full_and_later_freed(cluster):
    job = start(cluster, dest="/small/r")
    cluster.shell("cat /dev/zero >/small/filler; touch end0", check=False)
    job.wait()
    assert job.field("ExitCode") == "74:0"
    for node in cluster.nodes:
        job.wait_for(f"{node} could not rescue the results of job {job.id}")
    cluster.shell("rm /small/filler")
    for node in cluster.nodes:
        sweep(cluster, node)
    settle(cluster)
    cluster.shell("mv /small/r r")
    assert results(cluster) == STARTED


def test_a_node_that_comes_back_never_replaces_a_later_attempts_file(cluster):
    job = start(cluster, "--no-requeue")
    cluster.crash("n2")
    cluster.on("login", "scontrol update nodename=n2 state=down reason=power")
    places = ("n1-state", f"rescued-{job.id}.0/n1.txt")
    wait_until(
        lambda: any((cluster.home() / "r" / place).exists() for place in places), "n1's save or rescue"
    )
    cluster.shell("echo -n later >r/n2-state")
    cluster.boot("n2")
    cluster.on("n2", "scratch sweep")
    cluster.on("login", "scontrol update nodename=n2 state=resume", check=False)
    job.wait()
    saved, rescued = outcome(cluster)
    assert saved["n2-state"] == "later" and rescued["n2"] == of_node(STARTED, "n2")


def test_a_killed_job_resumes_from_its_rescues_and_leaves_a_plain_tree(cluster):
    job = start(cluster, flags="--resume --exclude log")
    cluster.kill_at_once(cluster.pids("n1") + cluster.pids("n2"))
    job.wait()
    said = cluster.run(
        "scratch run --out ckpt:r --resume -- srun bash -c 'cat $LOCAL_SCRATCH/ckpt/*'", "--nodes=2"
    )
    assert "resumed with 2 files" in said and "0000" in said
    assert sorted(os.listdir(cluster.home() / "r")) == ["n1-state", "n2-state"]


@pytest.mark.parametrize("when", ["during run", "before stage-out"])
def test_the_survivors_of_a_job_with_no_kill_save_what_they_have(cluster, when):
    write = "srun bash -c 'mkdir -p $LOCAL_SCRATCH/ckpt; cd $LOCAL_SCRATCH/ckpt; hostname >$(hostname)'"
    wait = "echo ready; until [[ -e ~/end0 ]]; do sleep 0.1; done"
    (cluster.home() / "work.sh").write_text(f"{write}; {wait}")
    script = (
        "scratch run --out ckpt:r bash work.sh"
        if when == "during run"
        else "bash work.sh; scratch stage-out ckpt r"
    )
    job = cluster.submit(f"{script}; echo status $?", "--nodes=2", "--no-kill")
    job.wait_for("ready")
    cluster.crash("n2")
    cluster.on("login", "scontrol update nodename=n2 state=down reason=power")
    (cluster.home() / "end0").touch()
    job.wait_for("status")
    saved = trees.results(cluster.home() / "r")
    cluster.boot("n2")
    cluster.on("login", "scontrol update nodename=n2 state=resume", check=False)
    job.wait()
    cluster.on("n2", "scratch sweep")
    settle(cluster)
    assert saved == {"n1": "n1\n"} and "scratch: n2: " in job.output and "status 0" not in job.output


def test_a_slow_handler_is_waited_for_where_the_caller_dies_with_the_batch_shell():
    handler = "trap 'sleep 4; hostname >$LOCAL_SCRATCH/ckpt/$(hostname); exit' TERM\n"
    handler += "echo ready $(hostname); sleep 99 & wait"
    pgid = "sed -i 's|proctrack/linuxproc|proctrack/pgid|; s/^KillWait=.*/KillWait=20/' /etc/slurm/slurm.conf"
    with Cluster(2, setup=pgid) as cluster:
        trees.write(cluster.home(), {"task.sh": handler})
        job = cluster.submit("scratch run --out ckpt:r -- srun bash task.sh; echo after", "--nodes=2")
        for node in cluster.nodes:
            job.wait_for(f"ready {node}")
        cluster.shell(f"scancel {job.id}")
        job.wait()
        assert results(cluster) == {"n1": "n1\n", "n2": "n2\n"}


def test_here_and_a_named_input_reach_the_tasks_of_a_job_that_exports_nothing(cluster):
    cluster.give(trees.write(cluster.home() / "r", {"sub/in": "1"}))
    line = (
        "--here --in X=sub/in -- srun /bin/bash -c 'read <$X; echo -n $REPLY $SCRATCH_IN >$SLURMD_NODENAME'"
    )
    cluster.run(f"cd r; {cluster.bin}/scratch run {line}", "--nodes=2", "--export=NONE")
    saved = results(cluster)
    assert sorted(saved) == ["n1", "n2", "sub/in"] and re.fullmatch("1 /local/.*/r/sub/in", saved["n2"])


def test_a_rescue_reads_and_writes_only_what_its_user_could(cluster):
    cluster.on("n1", "install -m 600 /etc/hostname /etc/secret")
    outputs = [
        ["/etc/secret", "/home/alice/r"],
        ["x", "/etc/planted"],
        ["x", "/home/bob"],
        ["x", "/home/alice/r"],
    ]
    note = str({"format": 1, "outputs": outputs, "token": "t", "log": "/etc/secret"}).replace("'", '"')
    script = f"cd $LOCAL_SCRATCH; echo 1 >x; mkdir .scratch-notes; echo '{note}' >.scratch-notes/t.json"
    cluster.run(script, "--nodelist=n1")
    wait_until(lambda: "permission denied" in cluster.on("n1", "scratch status").stdout, "the rescue to fail")
    assert [name.rpartition("/")[2] for name in sorted(trees.read(cluster.home() / "r"))] == ["n1.txt", "x"]
    cluster.on(
        "n1", "cmp /etc/hostname /etc/secret && [[ ! -e /etc/planted && -z $(ls /home/bob/rescued*) ]]"
    )
    cluster.on("n1", "rm -r /local/.slurm-scratch/parked/*")
