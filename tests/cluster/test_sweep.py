"""The sweep deletes on proof, and on nothing less."""

import json
import os
import re
import time

import pytest

from tests.rigs.cluster import USERS, Cluster, wait_until
from tests.rigs.node import HOOKS, STATE, Node

pytestmark = pytest.mark.needs("mkfs.xfs")


@pytest.fixture(scope="module")
def running():
    with Cluster(2, local="tmpfs:100M", conf="MessageTimeout=2") as cluster:
        yield Node(cluster)


@pytest.fixture
def node(running):
    running.reset()
    return running


def edit_record(node, job, **changes):
    record = node.state / "jobs" / str(job)
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))


def actions(outcomes):
    return [(outcome["action"], outcome["path"]) for outcome in outcomes if outcome["action"] != "delete"]


def cached(node, key, mib, used="now", user="alice", pin="", **description):
    """Make a cache entry as `stage-in --cache` would."""
    text = json.dumps({"format": 1, "source": key, "files": 1, "bytes": mib << 20, **description})
    node.as_user(
        f"""cd /local/cache/{user}; mkdir -p {key}/{{data,pins}}; cd {key}
        head -c {mib}M /dev/zero >data/file; echo '{text}' >entry.json
        chmod -R a-w data; touch pins/{pin}; touch -d '{used}' pins""",
        user,
    )
    return f"/local/cache/{user}/{key}"


def test_a_job_that_slurm_does_not_know_goes_but_not_in_a_dry_run(node):
    directory = node.prolog(900)
    dry = node.run("scratch sweep --dry-run").stdout
    assert dry == f"would trash {directory}: Slurm has no job 900 on n1\n"
    assert node.exists(directory)
    assert actions(node.sweep()) == [("trash", directory)]
    assert node.names("/local/scratch/alice") == node.names(f"{STATE}/trash") == []


def test_allocations_with_no_process_on_the_node_are_kept(node):
    """Among them a heterogeneous job's second component, and one in a hidden partition."""
    cluster = node.cluster
    cluster.on("login", "scontrol create PartitionName=hidden Nodes=ALL Hidden=YES")
    cluster.shell("salloc --no-shell -phidden -wn1; salloc --no-shell -wn2 : -wn1")
    wait_until(lambda: node.log().count("prolog: job") == 2, "the prologs")
    assert node.sweep() == []
    assert len(node.names("/local/scratch/alice")) == 2
    cluster.shell("scancel --user=alice; scancel --user=alice -phidden")
    wait_until(lambda: not cluster.on("login", "squeue --all --noheader").stdout, "the jobs to end")


def test_a_running_job_with_no_record_is_kept(node):
    job = node.cluster.submit("touch $LOCAL_SCRATCH/file; echo started; sleep 300", "-wn1")
    job.wait_for("started")
    node.run(f": >{STATE}/jobs/{job.id}; touch -d '1 year ago' /local/scratch/alice/{job.id}")
    assert node.sweep() == node.sweep() == []
    assert node.exists(f"/local/scratch/alice/{job.id}/file")
    node.cluster.shell(f"scancel {job.id}")
    job.wait()
    node.settle()
    assert node.names("/local/scratch/alice") == []


def test_a_job_that_starts_while_slurm_is_asked_is_kept(node):
    again = node.prolog(900)
    node.prolog(901, "bob")
    node.run("install -o bob /dev/null /local/scratch/bob/stray; mv /local/.slurm-scratch/jobs/901 /tmp/")
    starts = f"{node.command('prolog', 900)}; {node.command('prolog', 902, 'bob')}"
    node.run("cat >/tmp/squeue; chmod +x /tmp/squeue", stdin=f'#!/bin/sh\n/usr/bin/squeue "$@"; {starts}\n')
    assert node.run("rm /run/slurm-scratch/site; PATH=/tmp:$PATH scratch sweep").stdout == ""
    assert node.exists(again)
    assert node.exists("/local/scratch/bob/902")


@pytest.mark.parametrize(("quotas", "calls"), [("false", 0), ("true", 1)])
def test_a_jobs_hooks_call_the_controller_only_for_its_size(node, quotas, calls):
    node.configure(f"quota:\n  enabled: {quotas}\n")
    node.cluster.on("login", "sdiag --reset")
    node.prolog(900)
    node.epilog(900)
    node.settle()
    counts = re.findall(r"REQUEST_\w*_INFO\w* .*count:(\d+)", node.cluster.on("login", "sdiag").stdout)
    # sdiag's own request is among them.
    assert sum(map(int, counts)) - 1 == calls


def test_a_node_name_that_slurm_does_not_know_is_no_proof(node):
    directory = node.prolog(900, SLURMD_NODENAME="elsewhere")
    assert "squeue" in node.sweep(check=False)[0]["error"]
    assert node.exists(directory)


def test_with_the_controller_down_hooks_work_and_only_an_earlier_boot_is_proof(node):
    node.cluster.on("login", "kill -STOP $(</run/slurmctld.pid)")
    try:
        ended, earlier, unproven = node.prolog(900), node.prolog(901), node.prolog(902)
        edit_record(node, 901, boot="another")
        node.run("rm /run/slurm-scratch/jobs/901")
        node.epilog(900)
        assert any("squeue" in outcome["error"] for outcome in node.sweep(check=False))
        assert [node.exists(path) for path in (ended, earlier, unproven)] == [False, False, True]
        assert node.names(f"{STATE}/trash") == []
    finally:
        node.cluster.on("login", "kill -CONT $(</run/slurmctld.pid)")


def test_a_running_job_is_kept_although_its_prolog_could_not_replace_an_earlier_boots_record(node):
    job = node.cluster.submit("touch $LOCAL_SCRATCH/file; echo started; sleep 300", "-wn1", "--hold")
    directory = node.prolog(job.id)
    node.run(f"rm /run/slurm-scratch/jobs/{job.id}; mount --bind {directory} {directory}")
    edit_record(node, job.id, boot="another")
    try:
        node.cluster.on("login", f"scontrol release {job.id}")
        job.wait_for("started")
        node.settle()
        node.run(f"umount {directory}")
        assert "cannot make" in job.output
        assert node.sweep() == []
        assert node.exists(f"{directory}/file")
    finally:
        node.cluster.shell(f"scancel {job.id}")
        job.wait()
    assert not node.exists(directory)


def test_a_newer_versions_record_and_directory_are_left_alone(node):
    directory = node.prolog(900)
    edit_record(node, 900, format=99, boot="another")
    node.epilog(900)
    assert node.sweep() == []
    assert node.exists(directory)
    assert node.names(f"{STATE}/jobs") == ["900"]
    assert "is from a newer version" in node.log()


def test_a_directory_from_before_the_hooks_keeps_what_jobs_add_until_the_admin_says(node):
    node.run("install -d -o alice /local/scratch/alice{,/thesis}")
    node.as_user(f"cd {node.prolog(900)}/..; mv thesis thesis.old; mkdir for-my-next-job")
    node.epilog(900)
    assert actions(node.sweep()) == [("keep", "/local/scratch/alice")]
    assert node.names("/local/scratch/alice") == ["for-my-next-job", "thesis.old"]
    node.run(f"rm {STATE}/inherited/scratch/alice")
    node.as_user(f"touch {node.prolog(901)}/../stray")
    node.epilog(901)
    node.sweep()
    assert node.names("/local/scratch/alice") == ["for-my-next-job", "thesis.old"]


@pytest.mark.parametrize("owner", ["root", "alice"])
def test_what_root_made_for_a_user_stays_and_what_their_jobs_add_goes(node, owner):
    node.prolog(899), node.epilog(899), node.settle()
    made = "/local/scratch/{alice,alice/data,alice/900,alice-data,alice-data/x}"
    node.run(f"install -d -o {owner} {made}; touch /local/scratch/alice/900/file")
    assert {action for action, _ in actions(node.sweep())} <= {"keep"}
    node.as_user(f"cd {node.prolog(900)}; touch ../stray{{1..450}}")
    node.run("mkdir /local/scratch/alice/meanwhile")
    node.epilog(900)
    assert actions(node.sweep()) == [("keep", "/local/scratch/alice"), ("keep", "/local/scratch/alice-data")]
    aside, *others = node.names("/local/scratch/alice")
    assert (node.names(f"/local/scratch/alice/{aside}"), others) == (["file"], ["data", "meanwhile"])
    assert node.names("/local/scratch/alice-data") == ["x"]


def test_a_directory_that_root_makes_anew_is_not_taken_for_the_one_that_a_prolog_made(node):
    node.prolog(900)
    node.run("rm -r /local/scratch/alice")
    node.sweep()
    node.sweep()
    node.run("install -d -o alice /local/scratch/alice{,/data}")
    assert actions(node.sweep()) == [("keep", "/local/scratch/alice")]


def test_an_older_cache_and_a_directory_with_the_wrong_owner_are_kept_too(node):
    node.run("install -d -o bob /local/scratch/alice; touch /local/scratch/alice/thesis")
    node.run("mkdir -p /local/cache/images/layers; touch -d '1 year ago' /local/cache/images/layers")
    node.prolog(900)
    node.epilog(900)
    node.sweep()
    node.run("ls /local/scratch/alice.*/thesis /local/cache/images/layers")


def test_what_root_adds_beside_the_users_directories_is_kept(node):
    node.prolog(900)
    node.epilog(900)
    node.settle()
    node.run("mkdir -p /local/{scratch,cache}/images/layers; touch -d '1 year ago' /local/*/images/layers")
    assert actions(node.sweep()) == [("keep", "/local/scratch/images")]
    assert node.names("/local/scratch/images") == node.names("/local/cache/images") == ["layers"]


def test_a_crashed_nodes_jobs_go_after_its_boot(node):
    cluster = node.cluster
    job = cluster.submit("touch $LOCAL_SCRATCH/file; echo started; sleep 300", "-wn2", "--no-requeue")
    job.wait_for("started")
    cluster.crash("n2")
    cluster.on("login", "kill -STOP $(</run/slurmctld.pid)")
    try:
        cluster.boot("n2")
        assert f"job {job.id} ran before this boot" in cluster.on("n2", "scratch sweep").stdout
    finally:
        cluster.on("login", "kill -CONT $(</run/slurmctld.pid)")
    assert list((cluster.local("n2") / "scratch/alice").iterdir()) == []


COMES_BACK = """
    cd /local/scratch/alice/$SLURM_JOB_ID
    if [[ ! $SLURM_RESTART_COUNT ]]; then
        if [[ $RENAME ]]; then mv $PWD ../at-$SLURM_JOB_ID; ln -s at-$SLURM_JOB_ID $PWD; fi
        mkdir out .scratch-notes; echo precious >out/result; cp ~/note .scratch-notes/a1.json
        echo first; sleep 300
    fi
    echo "finds [$(ls)] in $LOCAL_SCRATCH"; mktemp >/dev/null; touch new
    srun sh -c 'echo "step finds [$(ls $LOCAL_SCRATCH)]"'
    until [[ -e ~/go$SLURM_JOB_ID ]]; do sleep 0.1; done
    ls "$LOCAL_SCRATCH/new"
"""


def crash_and_requeue(cluster, dest, reboots=True, renames=False):
    note = {"format": 1, "outputs": [["out", f"/home/alice/{dest}"]], "token": "a1", "log": ""}
    cluster.shell("cat >note", stdin=json.dumps(note))
    job = cluster.submit(f"RENAME={'yes' * renames}{COMES_BACK}", "-wn2", "--requeue")
    job.wait_for("first")
    # slurmd saves its list of jobs only when one ends.
    cluster.run("true", "-wn2", user="bob")
    cluster.crash("n2")
    # As the controller does once SlurmdTimeout has passed.
    cluster.on("login", "scontrol update node=n2 state=down reason=crash")
    wait_until(lambda: job.field("JobState") == "PENDING", "the requeue", 30)
    # If the controller's order to end the job reached the new slurmd, there would be an epilog.
    wait_until(
        lambda: re.search(r"Agent count: +0", cluster.on("login", "sdiag").stdout), "it to give up", 30
    )
    registrations = "sdiag | grep MESSAGE_NODE_REGISTRATION_STATUS"
    cluster.on("login", "sdiag --reset")
    (cluster.boot if reboots else cluster.revive)("n2")
    # One that arrives after the job has started again would count as another crash.
    wait_until(lambda: cluster.on("login", registrations, check=False).stdout, "the node to register", 30)
    cluster.on("login", "scontrol update node=n2 state=resume", check=False)
    return job


@pytest.mark.parametrize(
    ("reboots", "sweeps"),
    [(True, "after"), (True, "before and after"), (True, "never"), (False, "after"), (False, "never")],
)
def test_a_job_that_is_requeued_onto_its_failed_node_starts_empty_and_keeps_its_directory(
    node, reboots, sweeps
):
    """slurmd 22.05 remembers the job, and runs no prolog. The node has run no epilog either."""
    cluster, dest = node.cluster, f"{sweeps.replace(' ', '-')}-{reboots}"
    job = crash_and_requeue(cluster, dest, reboots, renames=sweeps != "after")
    directory = f"/local/scratch/alice/{job.id}"
    if "before" in sweeps:
        cluster.on("n2", "install -o alice /dev/null /local/scratch/alice/x; scratch sweep; scratch sweep")
    cluster.on("login", f"scontrol update job={job.id} StartTime=now")
    job.wait_for("step finds")
    if " 22." in cluster.on("login", "sinfo --version").stdout:
        record = cluster.on("n2", f"cat {STATE}/jobs/{job.id}", check=False).stdout
        assert '"attempt": 1' not in record, "a prolog ran"
    if "after" in sweeps:
        cluster.on("n2", "scratch sweep; scratch sweep")
    cluster.shell(f"touch go{job.id}")
    assert job.wait() == "COMPLETED", job.output
    assert job.output.endswith(f"finds [] in {directory}\nstep finds [new]\n{directory}/new\n")
    rescued = cluster.home() / f"{dest}/rescued-{job.id}.0/n2/result"
    wait_until(lambda: rescued.exists() and rescued.read_text() == "precious\n", "the first attempt's rescue")
    left = f"find /local/scratch/*/ {STATE}/{{jobs,parked}} -mindepth 1 -name '*{job.id}*'"
    wait_until(lambda: not cluster.on("n2", left, check=False).stdout, "the job's files to go")


def test_a_restart_count_that_a_job_has_only_inherited_costs_it_nothing(node):
    """sbatch passes on the count of a requeued job that submits the next one."""
    script = """
        echo count $SLURM_RESTART_COUNT; touch $LOCAL_SCRATCH/mine
        srun ls $LOCAL_SCRATCH/mine; SLURM_RESTART_COUNT=7 srun ls $LOCAL_SCRATCH/mine
        ls -A $LOCAL_SCRATCH/..
    """
    job = node.cluster.submit(script, "-wn1", "--export=ALL,SLURM_RESTART_COUNT=3")
    assert job.wait() == "COMPLETED", job.output
    assert job.output == "count 3\n" + f"/local/scratch/alice/{job.id}/mine\n" * 2 + f"{job.id}\n"


@pytest.fixture
def come_back(node):
    """A job's second attempt, running on a node whose records are still those of the first."""
    job = node.cluster.submit("echo attempt ${SLURM_RESTART_COUNT:-0}; sleep 300", "-wn2", "--requeue")
    job.wait_for("attempt 0")
    directory = node.prolog(job.id)
    node.as_user(f"mkdir {directory}/old; touch {directory}/old/file {directory}/stale")
    node.cluster.on("login", f"scontrol requeue {job.id}")
    wait_until(lambda: job.field("JobState") == "PENDING", "the requeue", 30)
    node.cluster.on("login", f"scontrol update job={job.id} StartTime=now")
    job.wait_for("attempt 1")
    yield directory, f"SLURM_JOB_ID={job.id} SLURM_RESTART_COUNT=1 {HOOKS}/task-prolog"
    node.cluster.shell(f"scancel {job.id}")
    job.wait()


@pytest.mark.parametrize(
    ("before", "left"),
    [("true", []), ("rm stale", ["old"]), ("touch old/sent", ["old", "stale"])],
)
def test_a_directory_is_moved_aside_only_if_the_new_attempt_has_not_used_it(node, come_back, before, left):
    directory, task = come_back
    assert f"LOCAL_SCRATCH={directory}\n" in node.as_user(f"(cd {directory}; {before}); {task}").stdout
    assert node.run(f"ls {directory}").stdout.split() == left


def test_a_job_that_comes_back_to_a_full_disk_keeps_the_old_directory(node, come_back):
    directory, task = come_back
    inodes = int(node.run("df --output=iused /local | tail -1").stdout)
    node.run(f"mount -o remount,nr_inodes={inodes} /local")
    try:
        assert f"LOCAL_SCRATCH={directory}\n" in node.as_user(task).stdout
    finally:
        node.run("mount -o remount,nr_inodes=1m /local")
    assert node.names("/local/scratch/alice") == [directory.rpartition("/")[2]]
    assert node.exists(f"{directory}/old/file")


def test_a_job_that_came_back_has_its_tmpdir_all_the_while_that_root_catches_up(node):
    node.as_user(f"cd {node.prolog(900)}/..; mv 900 .900.ended; mkdir -p 900/.tmp")
    node.as_user('ln -s "$(</proc/sys/kernel/random/boot_id) 1" /local/scratch/alice/.900.started')
    adopt = """
import os, sys
from slurm_scratch.jobs import requeued, settings
seen = set()
sys.addaudithook(lambda *_: seen.add(os.path.lexists("/local/.job/900")))
print(requeued.adopt(settings.load(), "900"), seen)
"""
    assert node.run("python -", stdin=adopt).stdout == "True {True}\n"


def test_an_old_mark_does_not_make_a_new_attempt_of_a_running_job(node):
    directory = node.prolog(900, SLURM_JOB_RESTART_COUNT=1)
    before = (node.state / "jobs/900").read_text()
    for text in ("another 2", "$(</proc/sys/kernel/random/boot_id) 1"):
        node.as_user(f'ln -sfn "{text}" /local/scratch/alice/.900.started')
        node.run("python -I -m slurm_scratch.jobs.sweep hook")
        assert (node.state / "jobs/900").read_text() == before and node.exists(directory)


def test_with_no_task_prolog_either_such_a_job_still_keeps_its_directory(node):
    cluster = node.cluster
    job = crash_and_requeue(cluster, "unused")
    cluster.on("n2", f"mount --bind /bin/true {HOOKS}/task-prolog")
    try:
        cluster.on("login", f"scontrol update job={job.id} StartTime=now")
        job.wait_for("step finds")
        assert cluster.on("n2", "scratch sweep").stdout == ""
        # Only the controller can tell of a job that has no step on the node.
        hidden = "unshare --pid --fork --mount-proc scratch sweep"
        assert cluster.on("n2", hidden).stdout == ""
        assert (cluster.local("n2") / f"scratch/alice/{job.id}/new").exists()
    finally:
        cluster.on("n2", f"umount --lazy {HOOKS}/task-prolog")
        cluster.shell(f"scancel {job.id}")
        job.wait()


@pytest.mark.parametrize("sweeps", [False, True])
def test_stage_out_names_a_node_that_rebooted_under_the_job(node, sweeps):
    """Slurm lets a job go on if a node other than its first is back in time."""
    cluster, dest = node.cluster, f"rebooted-{sweeps}"
    script = f"""
        srun bash -c 'mkdir $LOCAL_SCRATCH/out; hostname >$LOCAL_SCRATCH/out/$(hostname)'
        echo ready; until [[ -e ~/go$SLURM_JOB_ID ]]; do sleep 0.1; done
        scratch stage-out out {dest}; echo status $?
    """
    job = cluster.submit(script, "--nodes=2")
    job.wait_for("ready")
    cluster.crash("n2")
    cluster.boot("n2")
    wait_until(lambda: "Active Steps" in cluster.on("n2", "scontrol show slurmd", check=False).stdout, "n2")
    if sweeps:
        cluster.on("n2", "scratch sweep")
    cluster.shell(f"touch go{job.id}")
    job.wait()
    assert "n2: it has rebooted since the job began" in job.output and job.output.endswith("status 1\n")
    assert "scratch: saved" not in job.output
    assert [path.name for path in (cluster.home() / dest).iterdir()] == ["n1"]


@pytest.mark.parametrize("restarts", [1, None], ids=["scontrol requeue", "a failed node"])
def test_a_task_makes_the_directory_of_a_job_that_comes_back_at_once_with_no_prolog(node, restarts):
    """Where the cause is a failed node, the epilog is not told that the job is requeued."""
    directory = node.prolog(900)
    node.epilog(900, SLURM_JOB_RESTART_COUNT=restarts)
    assert "/nonexistent" in node.as_user(f"SLURM_JOB_ID=900 {HOOKS}/task-prolog").stdout
    task = f"SLURM_JOB_ID=900 SLURM_RESTART_COUNT=1 {HOOKS}/task-prolog"
    assert "/nonexistent" in node.as_user(task, "bob").stdout
    together = node.as_user(f"for _ in 1 2 3; do ({task}; mktemp -p {directory}) & done; wait").stdout
    assert (together.count(f"LOCAL_SCRATCH={directory}\n"), len(node.names(directory))) == (3, 4)
    node.epilog(900, SLURM_JOB_RESTART_COUNT=1)
    assert node.run("find /local/scratch/alice -mindepth 1", check=False).stdout == ""
    node.run(f"touch -d '1 hour ago' {STATE}/users/*/900; scratch sweep")
    assert "/nonexistent" in node.as_user(task.replace("COUNT=1", "COUNT=2")).stdout


def test_so_it_does_after_a_sweep_has_cleared_the_users_stray_files(node):
    job = node.cluster.submit("true", "--hold")
    directory = node.prolog(job.id)
    node.as_user("touch /local/scratch/alice/stray")
    node.epilog(job.id)
    node.sweep()
    task = f"SLURM_JOB_ID={job.id} SLURM_RESTART_COUNT=1 {HOOKS}/task-prolog"
    try:
        assert f"LOCAL_SCRATCH={directory}\n" in node.as_user(task).stdout
        assert not node.exists("/local/scratch/alice/stray")
    finally:
        node.cluster.shell(f"scancel {job.id}")


@pytest.mark.parametrize(("restarts", "left"), [(1, ["result"]), (2, [])])
def test_a_directory_that_a_task_in_a_container_is_using_stays_for_that_attempt(node, restarts, left):
    """That task's prolog cannot start our Python, and has the directory's name from srun."""
    directory = node.prolog(900)
    edit_record(node, 900, boot="another")
    node.run("rm /run/slurm-scratch/jobs/900")
    node.run(f"sed 's|-x /[^ ]*python[^ ]*|-x /nowhere|' {HOOKS}/task-prolog >/tmp/contained")
    task = f"SLURM_JOB_ID=900 SLURM_STEP_ID=0 SLURM_TMPDIR={directory}"
    node.as_user(f"{task} SLURM_RESTART_COUNT=1 sh /tmp/contained; touch {directory}/result")
    node.as_user(f"{task} SLURM_RESTART_COUNT={restarts} {HOOKS}/task-prolog")
    node.run(f"printf '#!/bin/sh\\necho 900 {USERS['alice']}' >/tmp/squeue; chmod +x /tmp/squeue")
    node.run("rm /run/slurm-scratch/site; PATH=/tmp:$PATH scratch sweep")
    assert node.run(f"ls {directory}").stdout.split() == left


def test_so_it_does_for_a_job_that_had_only_an_epilog_here(node):
    node.prolog(899, "bob")
    node.epilog(900)
    task = f"SLURM_JOB_ID=900 SLURM_RESTART_COUNT=1 {HOOKS}/task-prolog"
    assert "LOCAL_SCRATCH=/local/scratch/alice/900\n" in node.as_user(task).stdout
    assert node.run("stat -c '%U %a' /local/scratch/alice{,/900}").stdout == "alice 700\n" * 2
    node.epilog(900, SLURM_JOB_RESTART_COUNT=1)
    assert node.names("/local/scratch/alice") == []


def test_the_late_epilog_of_an_earlier_attempt_leaves_the_next_attempts_directory(node):
    """It has the count of either attempt, or none."""
    cluster = node.cluster
    job = cluster.submit(
        """touch $LOCAL_SCRATCH/result began$SLURM_JOB_ID.$SLURM_RESTART_COUNT
        until [[ -e go$SLURM_JOB_ID ]]; do sleep 0.1; done; ls $LOCAL_SCRATCH/result""",
        "--requeue",
        "--nodelist=n1",
    )
    wait_until((cluster.home() / f"began{job.id}.").exists, "the first attempt")
    cluster.on("login", f"scontrol requeue {job.id}")
    job.restart()
    wait_until((cluster.home() / f"began{job.id}.1").exists, "the second attempt")
    for restarts in 0, 1, None:
        node.epilog(job.id, SLURM_JOB_RESTART_COUNT=restarts)
    cluster.shell(f"touch go{job.id}")
    job.wait()
    assert job.output.endswith(f"/local/scratch/alice/{job.id}/result\n"), job.output
    assert f"job {job.id} has started again" in node.log()
    wait_until(lambda: not node.exists(f"/local/scratch/alice/{job.id}"), "its own epilog")


def test_only_an_attempt_that_has_just_begun_needs_the_controllers_word_to_end(node):
    directory = node.prolog(900, SLURM_JOB_RESTART_COUNT=1, SLURMD_NODENAME="elsewhere")
    node.epilog(900, SLURM_JOB_RESTART_COUNT=1, SLURMD_NODENAME="elsewhere")
    assert node.exists(directory) and "its directory stays for now: squeue" in node.log()
    edit_record(node, 900, started=time.time() - 3600)
    node.epilog(900, SLURM_JOB_RESTART_COUNT=1, SLURMD_NODENAME="elsewhere")
    assert not node.exists(directory)


@pytest.fixture(scope="module")
def on_disk():
    with Cluster(1, local="xfs:320M") as cluster:
        yield Node(cluster)


@pytest.fixture
def cache(on_disk):
    (node := on_disk).reset()
    for user in ("alice", "bob"):
        node.prolog(900, user)
        node.epilog(900, user)
    node.settle()
    return node


def test_the_cache_loses_its_least_recently_used_whatever_size_they_claim(cache):
    cache.configure("cache:\n  max_size: 25M\n")
    cached(cache, "a", 10, "1 hour ago")
    oldest = cached(cache, "b", 10, "3 hours ago", "bob", bytes=0)
    older = cached(cache, "c", 10, "2 hours ago")
    cached(cache, "d", 10)
    expected = [("evict", oldest), ("evict", older)]
    assert actions(cache.sweep("--dry-run")) == actions(cache.sweep()) == expected
    assert cache.names("/local/cache/alice") == ["a", "d"]
    assert cache.sweep() == []


def test_the_cache_loses_what_is_old_or_abandoned_unless_it_is_in_use_or_newer(cache):
    job = cache.cluster.submit("echo started; sleep 300", "-wn1")
    job.wait_for("started")
    for key, options in {"old": {}, "pinned": {"pin": job.id}, "newer": {"format": 2}, "locked": {}}.items():
        cached(cache, key, 1, "15 days ago", **options)
    cached(cache, "recent", 1, "13 days ago")
    cached(cache, "future", 1, "1 year")
    cache.run(f"rm {cached(cache, 'abandoned', 1, '2 hours ago')}/entry.json")
    cache.run("flock /local/cache/alice/locked scratch sweep")
    assert cache.names("/local/cache/alice") == ["locked", "newer", "pinned", "recent"]
    cache.cluster.shell(f"scancel {job.id}")
    job.wait()


def test_a_users_own_files_in_the_cache_go_only_when_they_have_no_job_here(cache):
    job = cache.cluster.submit("echo started; sleep 300", "-wn1")
    job.wait_for("started")
    cached(cache, "newer", 1, "15 days ago", format=2)
    own = "mkdir -p folder/data; touch folder/data/x file recent; ln -s /etc link"
    cache.as_user(f"cd /local/cache/alice; {own}; touch -hd '15 days ago' folder file link")
    cache.run("cd /local/cache/alice; touch -d '15 days ago' roots")
    everything = cache.names("/local/cache/alice")
    cache.configure("cache:\n  max_size: 0\n")
    assert cache.sweep() == []
    # Slurm's word is needed too, as the job may have no record.
    cache.run(f"rm {STATE}/jobs/{job.id}")
    cache.as_user("scratch cache clear")
    assert (cache.sweep(), cache.names("/local/cache/alice")) == ([], everything)
    cache.configure("")
    cache.cluster.shell(f"scancel {job.id}")
    job.wait()
    cache.sweep()
    assert cache.names("/local/cache/alice") == ["recent", "roots"]
    cache.configure("cache:\n  max_size: 1M\n")
    cache.as_user("head -c 2M /dev/zero >/local/cache/alice/recent")
    assert actions(cache.sweep()) == [("evict", "/local/cache/alice/recent")]


@pytest.mark.parametrize("where", ["alice", "alice/old"])
def test_the_cache_is_not_read_or_trimmed_across_a_mount(cache, where):
    cached(cache, "old", 1, "15 days ago")
    cache.run(f"mount --bind /local/cache/{where} /local/cache/{where}")
    try:
        assert cache.sweep() == []
        assert json.loads(cache.run("scratch status --json").stdout)["nodes"][0]["cache_entries"] == 0
    finally:
        cache.run(f"umount /local/cache/{where}")
    assert actions(cache.sweep()) == [("evict", "/local/cache/alice/old")]


def test_more_cache_entries_than_their_list_of_sizes_can_hold_stop_no_sweep(cache):
    cache.configure("cache:\n  max_size: 50M\n")
    script = """
import os
for number in range(6000):
    os.mkdir(key := b"/local/cache/alice/%d" % number + b"\\xff" * 250)
    with open(key + b"/entry.json", "w") as file:
        file.write('{"format": 1}')
"""
    cache.run("head -c 40M /dev/zero >/local/home/filler")
    cache.as_user("python", stdin=script)
    assert cache.sweep() == cache.sweep() == []


def test_a_new_job_on_a_full_disk_takes_space_from_the_trash_and_then_the_cache(cache):
    cached(cache, "a", 20, "1 hour ago")
    cached(cache, "b", 20)
    free = int(cache.run("df --output=avail -BM /local | tr -dc 0-9").stdout)
    cache.configure(f"health:\n  min_free: {free + 10}M\n")
    cache.run(f"head -c 40M /dev/zero >{STATE}/trash/1.0.left")
    cache.prolog(901)
    cache.settle()
    assert cache.names("/local/cache/alice") == ["b"]


@pytest.mark.parametrize(
    ("min_free", "priority"), [("5%", "idle 19"), ("100%", f"none: prio 0 {os.nice(0)}")]
)
def test_deletion_is_idle_unless_space_is_needed(cache, min_free, priority):
    cache.configure(f"health:\n  min_free: {min_free}\n")
    script = """
import os
from slurm_scratch.jobs.sweep import emptying
from slurm_scratch.jobs import outcome, settings
emptying.empty(settings.load(), outcome.Report(), then=lambda _: os.system("echo $(ionice) $(nice)"))
"""
    assert cache.run("python", stdin=script).stdout.strip() == priority


def test_a_sweep_that_finds_the_trash_being_emptied_has_room_made_after_that(cache):
    cache.configure("health:\n  min_free: 100%\n")
    script = """
from slurm_scratch.jobs.sweep import emptying
from slurm_scratch.jobs import outcome, settings
turns = []
def make_room(_):
    turns.append("holder")
    if len(turns) == 1:
        emptying.empty(settings.load(), outcome.Report(), then=lambda _: turns.append("other"))
emptying.empty(settings.load(), outcome.Report(), then=make_room)
print(*turns)
"""
    assert cache.run("python", stdin=script).stdout == "holder holder\n"
