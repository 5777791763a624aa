"""The node's half of a rescue: park, start the copy as the user, retry, and give up."""

import json

import pytest

from tests.rigs.cluster import USERS, Cluster, wait_until
from tests.rigs.node import STATE, Node

# Takes the copy's place, to show how it is started and to fail on demand.
PROBE = """
import json, os, resource, sys
facts = {
    "arguments": sys.argv[1:],
    "ids": [os.getresuid(), os.getresgid(), sorted(os.getgroups())],
    "files": sorted(os.listdir("/proc/self/fd")),
    "parent": os.getppid(),
    "isolated": sys.flags.isolated,
    "memory": resource.getrlimit(resource.RLIMIT_DATA),
}
with open(os.path.expanduser("~/tries"), "a") as tries:
    print(json.dumps(facts), file=tries)
with open(sys.argv[-1] + "/.scratch-notes/script") as script:
    exec(script.read())
"""
FAIL = "sys.exit('the disk is full')"


@pytest.fixture(scope="module")
def running():
    with Cluster(1, local="tmpfs:100M", setup="echo project:x:62000:alice >>/etc/group") as cluster:
        yield Node(cluster)


@pytest.fixture
def real(running):
    running.reset()
    return running


@pytest.fixture
def node(real):
    staging = next(real.cluster.bin.parent.glob("lib/*/site-packages/slurm_scratch/staging"))
    script = f"rm -f /home/*/tries; mount -t tmpfs tmpfs {staging}; cat >{staging}/rescue.py"
    real.run(script, stdin=PROBE)
    yield real
    real.settle()
    real.run(f"umount {staging}")


def end_with_note(node, job, script, user="alice", mib=0, settle=True):
    directory = node.prolog(job, user, SLURM_JOB_RESTART_COUNT=2)
    make = (
        f"cd {directory}; head -c {mib}M /dev/zero >result; mkdir .scratch-notes; cat >.scratch-notes/script"
    )
    node.as_user(make, user, stdin=script)
    node.epilog(job, user)
    if settle:
        node.settle()


def tries(node):
    path = node.cluster.home() / "tries"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def parked(node):
    return [name.partition(".")[0] for name in node.names(f"{STATE}/parked")]


def test_the_copy_runs_as_the_user_with_limits_and_success_frees_the_space(node):
    node.configure("rescue:\n  memory: 200M\n")
    end_with_note(node, 7, "")
    (seen,), uid = tries(node), USERS["alice"]
    assert seen["ids"] == [[uid] * 3, [uid] * 3, [uid, 62000]]
    assert (seen["isolated"], seen["memory"], seen["files"]) == (1, [200 << 20] * 2, ["0", "1", "2", "3"])
    assert seen["arguments"][:7] == ["--job", "7", "--attempt", "2", "--node", "n1", "--keep-until"]
    assert parked(node) == node.names(f"{STATE}/trash") == []
    assert "saved the results of job 7 of alice" in node.log()


def test_a_failed_rescue_is_kept_for_its_user_alone_and_retried_after_a_pause(node):
    end_with_note(node, 7, f"os.path.exists('/tmp/freed') or {FAIL}")
    assert "try 1 for job 7 of alice failed: the disk is full" in node.log()
    directory = tries(node)[0]["arguments"][-1]
    node.as_user(f"cat {directory}/result")
    for path in (f"{directory}/result", f"{directory.rpartition('/data/')[0]}/reason"):
        assert "Permission denied" in node.as_user(f"cat {path}", "bob", check=False).stderr

    timer = "python -I -m slurm_scratch.jobs.sweep"
    node.run(f"touch /tmp/freed; {timer}")
    node.settle()
    assert (len(tries(node)), parked(node)) == (1, ["7"])
    node.configure("rescue:\n  retry: 0\n")
    node.run(timer)
    node.settle()
    assert (len(tries(node)), parked(node)) == (2, [])


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("os.kill(os.getpid(), 19)", "it did not end in 1s"),
        ("bytearray(2 << 30)", "MemoryError"),
        ("os.write(2, b'x' * 9**7 + b'\\n\\x1b[2J\\xff'); os._exit(1)", "\\x1b[2J\ufffd"),
    ],
)
def test_a_copy_that_hangs_grows_or_shouts_only_fails(node, script, reason):
    node.configure("rescue:\n  timeout: 1s\n" if "1s" in reason else "")
    end_with_note(node, 7, script)
    assert f"failed: {reason}\n" in node.log()
    assert (parked(node), node.cluster.processes()) == (["7"], [])


def test_a_stuck_rescue_holds_up_nothing_and_dies_with_its_parent(node):
    end_with_note(node, 7, "import time; time.sleep(300)", settle=False)
    wait_until(lambda: tries(node), "the rescue to start")
    end_with_note(node, 8, "", settle=False)
    wait_until(lambda: parked(node) == ["7"], "the other rescue")
    assert "rescue" not in node.run("scratch sweep").stdout
    node.run(f"kill -KILL {tries(node)[0]['parent']}")
    wait_until(lambda: not node.cluster.processes(), "the copy to die")
    assert (len(tries(node)), parked(node)) == (2, ["7"])


def test_expired_results_get_a_last_try_and_are_logged_as_they_go(node):
    end_with_note(node, 7, FAIL)
    node.run(f"touch -d '4 days ago' {STATE}/parked/*/record")
    node.sweep()
    assert (len(tries(node)), parked(node), node.names(f"{STATE}/trash")) == (2, [], [])
    assert "rescue.keep is 3d, and the results of job 7 of alice were not saved" in node.log()


def test_the_size_limit_costs_the_user_who_holds_the_most(node):
    node.configure("rescue:\n  max_size: 25M\n")
    end_with_note(node, 6, FAIL, "bob", mib=8)
    end_with_note(node, 7, FAIL, mib=10)
    end_with_note(node, 8, FAIL, mib=10)
    assert parked(node) == ["6", "8"]
    assert "rescue.max_size is 25 MiB, and the results of job 7 of alice" in node.log()


def test_strays_stay_while_their_user_has_a_parked_job(node):
    node.as_user(f"touch {node.prolog(7, SLURM_JOB_RESTART_COUNT=2)}/../beside")
    end_with_note(node, 7, FAIL)
    node.sweep()
    assert node.names("/local/scratch/alice") == ["beside"]
    node.run(f": >{tries(node)[0]['arguments'][-1]}/.scratch-notes/script")
    node.sweep()
    node.sweep()
    assert node.names("/local/scratch") == []


@pytest.mark.parametrize("how", ["next attempt", "no epilog", "record lost"])
def test_results_are_parked_without_an_epilog_too(node, how):
    node.as_user(f"cd {node.prolog(900)}; mkdir .scratch-notes; echo 1/0 >.scratch-notes/script")
    if how == "next attempt":
        node.prolog(900, SLURM_JOB_RESTART_COUNT=1)
        node.settle()
    else:
        node.run(f": >{STATE}/jobs/900" if how == "record lost" else ":")
        assert node.sweep()[0]["action"] == "park"
    assert (parked(node), tries(node)[0]["arguments"][:4]) == (["900"], ["--job", "900", "--attempt", "0"])


def test_a_newer_versions_parked_job_is_left_alone(node):
    end_with_note(node, 7, FAIL)
    node.run(f"cd {STATE}/parked/*; echo '{{\"format\": 99}}' >record; touch -d '1 year ago' record .")
    assert (node.sweep(), parked(node)) == ([], ["7"])


def test_with_rescue_off_nothing_is_parked(node):
    node.configure("rescue:\n  enabled: false\n")
    end_with_note(node, 7, "")
    assert tries(node) == parked(node) == []
    assert "with unsaved results, as rescue is off" in node.log()


@pytest.mark.parametrize(
    "note",
    [
        "mkfifo .scratch-notes",
        "ln -s /etc/shadow .scratch-notes",
        "mkdir .scratch-notes; mkfifo .scratch-notes/1.json",
        "mkdir .scratch-notes; truncate -s 1T .scratch-notes/1.json",
        "mkdir .scratch-notes; head -c 9999 /dev/urandom >.scratch-notes/1.json",
    ],
)
def test_a_bad_note_harms_no_hook(real, note):
    real.cluster.run(f"cd $LOCAL_SCRATCH; {note}")
    real.settle()
    assert "holds unsaved results, and is parked" in real.log()
    assert "rescue: " in real.log()
    assert not real.cluster.drained()


def end_with_real_note(node, outputs, version=1):
    note = json.dumps({"format": version, "outputs": outputs, "token": "a1", "log": ""})
    make = "mkdir out .scratch-notes; echo precious >out/result; cat >.scratch-notes/a1.json"
    node.as_user(f"cd {node.prolog(7)}; {make}", stdin=note)
    node.epilog(7)
    node.settle()


def test_the_real_copy_saves_results_as_their_user(real):
    end_with_real_note(real, [["out", "/home/alice/saved"]])
    shown = real.run("cd /home/alice/saved/rescued-7.0/n1; stat -c %U result; cat result").stdout
    assert (shown, parked(real)) == ("alice\nprecious\n", [])


@pytest.mark.parametrize(
    "output", [["/local/home/bob", "/home/alice/taken"], ["out", "/local/home/bob/planted"]]
)
def test_the_real_copy_reaches_nothing_that_its_user_could_not(real, output):
    real.run("install -d -m 700 -o bob /local/home/bob; echo private >/local/home/bob/file")
    end_with_real_note(real, [output])
    assert "permission denied" in real.log()
    assert real.run("grep -rl private /home/alice", check=False).stdout == ""
    assert (real.names("/local/home/bob"), parked(real)) == (["file"], ["7"])


def test_results_with_a_newer_versions_note_stay_parked(real):
    end_with_real_note(real, [["out", "/home/alice/newer"]], version=99)
    assert "failed: a later version of slurm-scratch" in real.log()
    assert real.run(f"cat {STATE}/parked/*/data/7/out/result").stdout == "precious\n"


@pytest.mark.parametrize("when", ["running", "parked", "half-parked"])
def test_results_are_rescued_after_a_power_cut_that_empties_the_record(real, when):
    note = json.dumps({"format": 1, "outputs": [["out", f"/home/alice/{when}/\0"]], "token": "a1", "log": ""})
    make = "mkdir out .scratch-notes; echo precious >out/result; cat >.scratch-notes/a1.json"
    real.as_user(f"cd {real.prolog(900)}; {make}", stdin=note)
    if when != "running":
        real.epilog(900)
    real.settle()
    if when == "half-parked":
        real.run(f"cd {STATE}/parked/*; chown 0:0 data; mv record ../../jobs/900")
    real.run(f"find {STATE} -name record -o -path '*/jobs/900' | xargs truncate --size=0")
    real.run("rm -r /run/slurm-scratch")
    # The user's next job must not keep the results waiting.
    job = real.cluster.submit("echo started; sleep 300")
    try:
        job.wait_for("started")
        real.as_user(f"mkdir /home/alice/{when}")
        real.sweep()
        look = f"cd /home/alice/{when}/n1/rescued-900.0/n1; stat -c %U:%G result; cat result"
        assert real.run(look, check=False).stdout == "alice:alice\nprecious\n"
        assert (parked(real), real.names(f"{STATE}/jobs")) == ([], [job.id])
    finally:
        real.cluster.shell(f"scancel {job.id}")
        job.wait()


def test_an_emptied_record_is_kept_until_slurm_says_that_its_job_has_ended(node):
    node.run("install -d -o alice /local/scratch/alice; touch /local/scratch/alice/older-than-the-hooks")
    node.as_user(f"cd {node.prolog(900)}; mkdir .scratch-notes; echo 1/0 >.scratch-notes/script")
    node.run(f": >{STATE}/jobs/900; rm -r /run/slurm-scratch")
    node.run("printf '#!/bin/sh\\nexit 1' >/tmp/squeue; chmod +x /tmp/squeue")
    assert "squeue failed" in node.run("PATH=/tmp:$PATH scratch sweep", check=False).stdout
    assert parked(node) == []
    node.sweep()
    assert parked(node) == ["900"]
