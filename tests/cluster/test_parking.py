"""Results that a job left unsaved: they are parked, rescued as their user, tried again, and given up.

The rescue is the real one. It fails where DEST's parent is missing, and hangs where DEST is on /slow, a
file server that the tests stop.
"""

import itertools
import json
import re

import pytest

from tests.rigs import slowfs
from tests.rigs.cluster import USERS, Cluster, wait_until
from tests.rigs.installed import CHECKOUT
from tests.rigs.node import STATE, Node

pytestmark = pytest.mark.needs(*slowfs.NEEDS)

TIMER = "python -I -m slurm_scratch.jobs.sweep"
PROJECT = "echo project:x:62000:alice >>/etc/group; install -d -m 770 -g 62000 /home/project\n"


@pytest.fixture(scope="module")
def running():
    with Cluster(1, local="tmpfs:100M", setup=PROJECT + slowfs.mount("slow", 0, uncached=True)) as cluster:
        yield Node(cluster)


@pytest.fixture
def node(running):
    running.reset()
    running.run("rm -rf /home/*/*")
    return running


@pytest.fixture
def server(node):
    """/slow does not answer until this is called."""
    pid = node.run("pgrep -x slowfs").stdout.split()
    node.cluster.kill("STOP", pid)
    yield lambda: node.cluster.kill("CONT", pid)
    node.cluster.kill("CONT", pid)


def note(dest, path="out", log="", version=1):
    return json.dumps({"format": version, "outputs": [[path, dest]], "token": "a1", "log": log})


def work(node, job, dest="later/saved", user="alice", mib=0, more=":", attempt=0, **options):
    """Start a job that has results for `dest`, which is in the user's home unless it is absolute."""
    directory = node.prolog(job, user, SLURM_JOB_RESTART_COUNT=attempt)
    log = f"/home/{user}/slurm-{job}.out"
    make = f"cd {directory}; mkdir out .scratch-notes; cat >.scratch-notes/a1.json; touch {log}"
    make += f"; echo precious >out/result; head -c {mib}M /dev/zero >out/bulk; {more}"
    node.as_user(
        make, user, stdin=note(dest if dest[0] == "/" else f"/home/{user}/{dest}", log=log, **options)
    )


def end(node, job, *arguments, user="alice", settle=True, **options):
    work(node, job, *arguments, user=user, **options)
    node.epilog(job, user)
    if settle:
        node.settle()


def parked(node):
    return [name.partition(".")[0] for name in node.names(f"{STATE}/parked")]


def rescued(node, job, dest="later/saved", attempt=0):
    """The owner and the text of the job's result, or nothing."""
    look = f"cd /home/alice; cd {dest}/rescued-{job}.{attempt}/n1 && stat -c %U result && cat result"
    return node.run(look, check=False).stdout.split()


SAVED = ["alice", "precious"]


def copies(node, user="alice"):
    return node.cluster.pids("n1", "staging[.]rescue", user)


def tries(node, job):
    return len(re.findall(rf"try \d+ for job {job} ", node.log()))


def told(node, job, user="alice"):
    return (node.cluster.home(user) / f"slurm-{job}.out").read_text()


def expire(node):
    node.run(f"touch -d '4 days ago' {STATE}/parked/*/record")


def test_the_copy_runs_as_the_user_with_limits_and_success_frees_the_space(node, server):
    node.configure("rescue:\n  memory: 900M\n")
    end(node, 7, "/slow/saved", attempt=2, settle=False)
    (pid,), uid = wait_until(lambda: copies(node), "the copy"), USERS["alice"]
    seen = " ".join(node.run(f"cd /proc/{pid}; cat status limits; tr '\\0' ' ' <cmdline").stdout.split())
    for ids in ("Uid:" + f" {uid}" * 4, "Gid:" + f" {uid}" * 4, f"Groups: {uid} 62000 "):
        assert ids in seen
    assert (f"Max data size {900 << 20} {900 << 20}" in seen, " -I -m " in seen) == (True, True)
    assert "/locks/" not in node.run(f"ls -l /proc/{pid}/fd", check=False).stdout
    server()
    node.settle()
    assert rescued(node, 7, "saved", attempt=2)[1:] == ["precious"]
    assert parked(node) == node.names(f"{STATE}/trash") == []
    assert "saved the results of job 7 of alice" in node.log()


def test_a_failed_rescue_is_kept_for_its_user_alone_and_retried_after_a_pause(node):
    end(node, 7)
    assert re.search("try 1 for job 7 of alice failed: .*/home/alice/later", node.log())
    place = node.run(f"echo {STATE}/parked/*").stdout.strip()
    node.as_user(f"cat {place}/data/7/out/result")
    for path in ("data/7/out/result", "reason", "logs"):
        assert "Permission denied" in node.as_user(f"cat {place}/{path}", "bob", check=False).stderr

    node.as_user("mkdir /home/alice/later")
    node.run(TIMER)
    node.settle()
    assert (tries(node, 7), parked(node)) == (1, ["7"])
    node.configure("rescue:\n  retry: 0\n")
    node.run(TIMER)
    node.settle()
    assert (rescued(node, 7), parked(node)) == (SAVED, [])


@pytest.mark.parametrize(
    ("limit", "dest", "reason"),
    [
        ("timeout: 1s", "/slow/saved", "it did not end in 1s\n"),
        ("memory: 1M", "saved", ""),
        ("", "\x1b[2J/saved", r".*\\x1b\[2J"),
    ],
)
def test_a_copy_that_hangs_lacks_memory_or_has_an_odd_reason_only_fails(node, server, limit, dest, reason):
    node.configure(f"rescue:\n  {limit}\n")
    end(node, 7, dest)
    assert re.search(f"failed: {reason}", node.log())
    assert (parked(node), node.cluster.processes(), "\x1b" in node.log()) == (["7"], [], False)


def test_a_stuck_rescue_holds_up_nothing_and_dies_with_its_parent(node, server):
    end(node, 7, "/slow/saved", settle=False)
    (pid,) = wait_until(lambda: copies(node), "the copy")
    end(node, 8, "saved", settle=False)
    wait_until(lambda: parked(node) == ["7"], "the other rescue")
    assert rescued(node, 8, "saved") == SAVED
    assert "rescue" not in node.run("scratch sweep").stdout
    node.run(f"kill -KILL $(ps -o ppid= {pid})")
    wait_until(lambda: not node.cluster.processes(), "the copy to die")
    assert parked(node) == ["7"]


def test_rescues_take_turns_and_one_user_cannot_take_them_all(node, server):
    node.configure("rescue:\n  parallel: 2\n")
    for job in (7, 8):
        end(node, job, f"/slow/{job}", settle=False)
    wait_until(lambda: copies(node), "alice's copy")
    end(node, 9, "saved", user="bob", settle=False)
    wait_until(lambda: parked(node) == ["7", "8"], "bob's rescue")
    assert "its rescue is queued" in node.run("scratch sweep").stdout
    assert len(copies(node)) == 1
    (seen,) = json.loads(node.as_user("scratch status --json").stdout)["nodes"]
    assert sorted(item["state"] for item in seen["parked"]) == ["copying", "queued"]
    server()
    wait_until(lambda: not parked(node), "the first rescue to start the next")
    assert rescued(node, 7, "7")[1:] == rescued(node, 8, "8")[1:] == ["precious"]


def test_a_rescue_that_is_killed_tells_its_user_and_goes_on(node, server):
    end(node, 7, "/slow/saved", settle=False)
    node.cluster.kill("KILL", wait_until(lambda: copies(node), "the copy"))
    wait_until(lambda: tries(node, 7), "the try to fail")
    server()
    node.settle()
    assert "was cut short: it was killed by signal 9" in told(node, 7)
    assert (rescued(node, 7, "saved")[1:], parked(node)) == (["precious"], [])


def test_the_manuals_line_for_a_sites_clean_up_kills_all_but_a_rescue(node, server):
    end(node, 7, "/slow/saved", settle=False)
    node.as_user("setsid -f sleep 300 </dev/null &>/dev/null")
    (pid,) = wait_until(lambda: copies(node), "the copy")
    wait_until(lambda: node.exists(f"/run/slurm-scratch/rescuers/{pid}"), "the copy to be listed")
    line = re.search(r"^pgrep -u .*", (CHECKOUT / "docs/hooks.md").read_text(), re.MULTILINE)[0]
    node.run(f"set -e; SLURM_JOB_USER=alice; {line}; {line}")
    wait_until(lambda: len(node.cluster.processes()) == 1, "the other process to die")
    assert copies(node) == [pid]


def test_under_nss_slurm_the_rescue_has_the_groups_that_the_job_had(node):
    """The node knows the group only from the controller, in a step."""
    hide = "grep -v ^project /etc/group >/tmp/group; echo 'group: slurm files' >/tmp/nsswitch.conf"
    node.run(f"{hide}; for f in group nsswitch.conf; do mount --bind /tmp/$f /etc/$f; done")
    try:
        node.cluster.shell("cat >note", stdin=note("/home/project/saved"))
        script = "cd $LOCAL_SCRATCH; mkdir out .scratch-notes; echo precious >out/result"
        noted = f"until grep -q 62000 {STATE}/jobs/$SLURM_JOB_ID; do ((++n < 200)); sleep 0.1; done"
        job = node.cluster.run(
            f"{script}; cp ~/note .scratch-notes/a1.json; n=0; {noted}; echo $SLURM_JOB_ID"
        )
        node.settle()
    finally:
        node.run("umount --lazy /etc/group /etc/nsswitch.conf")
    assert rescued(node, job.split()[0], "/home/project/saved") == SAVED


def test_expired_results_get_a_last_try_and_their_user_is_told(node):
    end(node, 7)
    expire(node)
    node.sweep()
    assert (tries(node, 7), parked(node), node.names(f"{STATE}/trash")) == (2, [], [])
    assert "rescue.keep is 3d, and the results of job 7 of alice were not saved" in node.log()
    assert re.search("n1 deleted the unsaved results of job 7 .* rescue.keep is 3d", told(node, 7))


def test_a_notice_waits_until_the_jobs_output_or_the_home_can_be_written(node):
    end(node, 7)
    expire(node)
    node.run("rm /home/alice/slurm-7.out; chmod 500 /home/alice")
    try:
        node.sweep()
    finally:
        node.run("chmod 700 /home/alice")
    assert (parked(node), node.exists("/home/alice/slurm-scratch-7.n1.txt")) == ([], False)
    node.sweep()
    assert "deleted the unsaved results" in node.run("cat /home/alice/slurm-scratch-7.n1.txt").stdout
    assert node.names(f"{STATE}/notices") == []


@pytest.mark.parametrize("mounted", [True, False])
def test_the_last_try_waits_for_filesystems_after_a_boot(node, mounted):
    end(node, 7)
    node.run(f"""sed -i 's/"boot": "/&earlier/' {STATE}/parked/*/record""")
    expire(node)
    node.sweep()
    assert (tries(node, 7), parked(node)) == (2, ["7"])
    node.as_user("mkdir /home/alice/later" if mounted else ":")
    node.run(f"touch -d '2 hours ago' /run/slurm-scratch/rescuing-since; {TIMER}")
    node.settle()
    assert (parked(node), rescued(node, 7)) == ([], SAVED if mounted else [])


@pytest.mark.parametrize("when", ["running", "parked"])
def test_results_are_rescued_once_from_a_disk_that_has_gone_read_only(node, when):
    (work if when == "running" else end)(node, 900)
    node.as_user("mkdir /home/alice/later")
    node.run("mount -o remount,ro /local")
    try:
        node.epilog(900)
        node.sweep(check=False)
        node.sweep(check=False)
    finally:
        node.run("mount -o remount,rw /local")
    assert (rescued(node, 900), node.log().count("saved the results of job 900")) == (SAVED, 1)
    node.sweep()
    assert parked(node) == node.names(f"{STATE}/jobs") == node.names("/run/slurm-scratch/parked") == []


def test_with_space_to_spare_nobodys_results_go_and_only_results_stay(node):
    end(node, 6, user="bob", mib=30, more="head -c 20M /dev/zero >input")
    end(
        node,
        7,
        mib=30,
        more="mkdir in; head -c 20M /dev/zero >in/data; echo linked >in/x; ln -s $PWD/in/x out",
    )
    node.sweep()
    assert parked(node) == ["6", "7"]
    assert node.run(f"cd {STATE}/parked; ls */data/6 */data/7/in | grep -v /").stdout.split() == ["out", "x"]
    sizes = [
        item["bytes"] >> 20
        for item in json.loads(node.run("scratch status --json").stdout)["nodes"][0]["parked"]
    ]
    assert sizes == [30, 30]


def test_a_job_that_fills_the_disk_and_has_reserved_nothing_costs_nobody_their_results(node):
    end(node, 7, mib=20)
    job = node.cluster.submit("cat /dev/zero >$TMPDIR/hog; echo full; sleep 300", user="bob")
    job.wait_for("full")
    node.sweep()
    assert (parked(node), node.cluster.drained()) == (["7"], "")
    node.cluster.shell(f"scancel {job.id}", "bob")
    job.wait()


def test_a_node_that_results_fill_is_drained_until_they_are_saved(node):
    node.configure("health:\n  min_free: 40M\n")
    end(node, 7, mib=70)
    assert parked(node) == ["7"]
    assert "unsaved results fill /local: they hold 70 MiB" in node.cluster.drained()
    node.as_user("mkdir /home/alice/later")
    node.sweep()
    assert (rescued(node, 7), node.cluster.drained()) == (SAVED, "")


def test_such_a_node_is_resumed_although_the_first_check_after_that_does_not_finish(node):
    node.configure("health:\n  min_free: 40M\n")
    end(node, 7, mib=70)
    node.run("mkdir /run/slurm-scratch/fleet-failure")
    node.configure("fleet:\n  directory: /missing\n")
    node.as_user("mkdir /home/alice/later")
    node.sweep()
    node.configure("")
    node.run("rmdir /run/slurm-scratch/fleet-failure")
    assert (parked(node), "unsaved results fill" in node.cluster.drained()) == ([], True)
    node.sweep()
    assert (node.cluster.drained(), node.exists(f"{STATE}/crowded")) == ("", False)


def test_a_mount_beside_a_jobs_directory_that_does_not_answer_holds_up_no_epilog_or_sweep(node, request):
    mount = "/local/scratch/alice/dataset"
    node.as_user(f"touch {node.prolog(7)}/../stray; mkdir {mount}")
    node.run(f"mount --bind /slow {mount}")
    resume = request.getfixturevalue("server")
    try:
        node.run(f"timeout -sKILL 20 {node.command('epilog', 7)}")
        node.sweep()
    finally:
        resume()
        node.run(f"umount {mount}")
    assert node.names("/local/scratch/alice") == ["dataset"]


def test_nothing_but_unsaved_results_outlives_a_job_in_ram(node):
    end(node, 7, mib=5, more="head -c 20M /dev/zero >input")
    node.as_user("head -c 20M /dev/zero >/home/bob/data", "bob")
    node.cluster.run("copy=$(scratch stage-in --cache data); sleep 1; cmp data $copy", user="bob")
    node.settle()
    assert int(node.run("df --output=used -BM /local | tr -dc 0-9").stdout) == 6


def test_other_users_cannot_see_who_ran_what(node):
    end(node, 7), node.prolog(8), node.epilog(8), node.prolog(9)
    places = f"/local/.job {STATE}/{{jobs,users,users/61001,parked,leases,notices,usage}} /run/slurm-scratch"
    look = f"set +e; ls -lnR {places}; grep -r '' {places} {STATE}/users/61001/8"
    assert not re.search("alice|61001", node.as_user(look + "; :", "bob").stdout.replace("users/61001", ""))
    for user, expected in ("alice", (["9"], ["7"])), ("bob", ([], [])):
        (seen,) = json.loads(node.as_user("scratch status --json", user).stdout)["nodes"]
        assert tuple([item["job"] for item in seen[kind]] for kind in ("jobs", "parked")) == expected
    node.as_user(f"test ! -O {STATE}/jobs/9; test ! -w {STATE}/jobs/9")


def test_a_user_can_have_their_results_tried_again_now(node):
    end(node, 7)
    ask = "from slurm_scratch.jobs import parked; parked.ask_for_retry(*parked.read_all('/local'))"
    node.as_user(f'python -c "{ask}"')
    for job in 8, 9:
        node.prolog(job), node.epilog(job), node.settle()
        assert tries(node, 7) == 2


def test_a_user_can_have_their_results_sent_elsewhere(node):
    end(node, 7)
    ask = "from slurm_scratch.jobs import parked; "
    ask += "parked.ask_for_retry(*parked.read_all('/local'), '/home/alice/else where')"
    node.as_user(f'mkdir "/home/alice/else where"; python -c "{ask}"')
    node.run(TIMER)
    node.settle()
    found = [path.read_text() for path in (node.cluster.home() / "else where").rglob("result")]
    assert (found, parked(node)) == (["precious\n"], [])


def test_results_that_link_through_any_of_the_directorys_names_are_rescued(node):
    script = """
        mkdir dest; scratch run --resume --out out:~/dest/r -- sh -ec '
            real=$SLURM_TMPDIR own=/local/scratch/alice/$SLURM_JOB_ID; [ $real != $own ]
            echo own >$own/own; echo real >$real/real; echo tmp >$TMPDIR/tmp
            ln -s $own/own $real/real $TMPDIR/tmp $real/out; chmod -R a-w ~/dest'
    """
    job = node.cluster.submit(script)
    job.wait_for("could not rescue", 30)
    node.settle()
    node.as_user("chmod -R u+w /home/alice/dest")
    node.sweep()
    saved = node.run("cd /home/alice/dest/r; cat own real tmp", check=False)
    assert (saved.stdout, parked(node)) == ("own\nreal\ntmp\n", []), job.output + saved.stderr
    assert node.names("/local/scratch/alice") == []


def test_an_epilog_that_has_results_to_park_outwaits_a_slow_hook(node):
    work(node, 7)
    slow_hook = "exec 7</run/slurm-scratch/locks/jobs; flock 7; sleep 7 & exec 7<&-"
    node.run(f"{slow_hook}; {node.command('epilog', 7)}")
    assert parked(node) == ["7"]


def test_a_jobs_pins_count_at_every_moment_of_its_parking(node):
    work(node, 7)
    retire = f"""
import os, sys
from slurm_scratch.jobs import records, retire, settings
running, seen = ["/run/slurm-scratch/jobs/7", "/local/scratch/alice/7"], set()
exists = os.path.exists
sys.addaudithook(lambda *_: seen.add(all(map(exists, running)) or exists("{STATE}/parked-jobs/7")))
retire.retire(settings.load(), records.running("/local", "7"))
print(seen)
"""
    assert (node.run("python -", stdin=retire).stdout, parked(node)) == ("{True}\n", ["7"])


def test_a_reboot_can_wait_for_the_rescue(node):
    node.configure("rescue:\n  retry: 1s\n")
    end(node, 7)
    assert (
        "is not a time" in node.run("scratch sweep --wait --timeout 30", check=False).stderr.splitlines()[0]
    )
    late = node.run("scratch sweep --wait --timeout 2s", check=False)
    assert (late.returncode, "job 7 of alice are still unsaved" in late.stdout) == (1, True)
    node.run("(sleep 2; install -d -o alice /home/alice/later) & scratch sweep --wait --timeout 1m")
    assert rescued(node, 7) == SAVED


@pytest.mark.parametrize("how", ["epilog", "no epilog"])
def test_results_are_rescued_though_root_has_changed_under_their_job(node, how):
    work(node, 900)
    node.configure("root: /local/other\n")
    node.run("mkdir /local/other")
    assert "/local/scratch/alice/900" in node.run("scratch status --json").stdout
    node.prolog(901, "bob")
    if how == "epilog":
        node.epilog(900)
        node.settle()
        assert (parked(node), tries(node, 900)) == (["900"], 1)
    node.as_user("mkdir /home/alice/later")
    node.sweep()
    assert (rescued(node, 900), parked(node)) == (SAVED, [])


def test_a_size_limit_that_the_site_sets_costs_the_user_who_holds_the_most(node):
    node.configure("rescue:\n  max_size: 25M\n")
    end(node, 6, user="bob", mib=8, more="head -c 30M /dev/zero >input")
    end(node, 7, mib=10)
    end(node, 8, mib=10)
    assert parked(node) == ["6", "8"]
    assert "rescue.max_size is 25 MiB, and the results of job 7 of alice" in node.log()
    assert "rescue.max_size is 25 MiB" in told(node, 7)
    users = json.loads(node.run("scratch report --json").stdout)["users"]
    counts = {user["user"]: (user["parked"], user["dropped"], user["dropped_bytes"] >> 20) for user in users}
    assert counts == {"alice": (2, 1, 10), "bob": (1, 0, 0)}
    # Bob's peak is his inputs, or his results too if a sample caught both.
    assert 30 <= next(user["bytes"] >> 20 for user in users if user["user"] == "bob") <= 38


def test_strays_stay_while_their_user_has_a_parked_job(node):
    end(node, 7, more="touch ../beside")
    node.sweep()
    assert node.names("/local/scratch/alice") == ["beside"]
    node.as_user("mkdir /home/alice/later")
    node.sweep()
    node.sweep()
    assert (rescued(node, 7), node.names("/local/scratch/alice")) == (SAVED, [])


RENAMES = {"own": ":", "renamed": "cd ..; mv 900 at-x; ln -s at-x 900", "no link yet": "mv ../900 ../at-x"}


@pytest.mark.parametrize(
    ("how", "name"),
    [
        *itertools.product(["next attempt", "no epilog", "record lost"], ["own", "renamed"]),
        *itertools.product(["epilog"], ["renamed", "no link yet"]),
    ],
)
def test_results_are_rescued_however_their_job_ends_and_whatever_their_directory_is_called(node, how, name):
    work(node, 900, "saved", more=RENAMES[name])
    if how == "epilog":
        node.epilog(900)
        node.settle()
        assert node.names("/local/scratch/alice") == []
    elif how == "next attempt":
        node.prolog(900, SLURM_JOB_RESTART_COUNT=1)
        node.settle()
    else:
        node.run(f": >{STATE}/jobs/900" if how == "record lost" else ":")
        assert node.sweep()[0]["action"] == "park"
    assert (rescued(node, 900, "saved"), parked(node)) == (SAVED, [])


def test_a_newer_versions_parked_job_is_left_alone(node):
    end(node, 7)
    node.run(f"cd {STATE}/parked/*; echo '{{\"format\": 99}}' >record; touch -d '1 year ago' record .")
    assert (node.sweep(), parked(node)) == ([], ["7"])


def test_what_the_first_release_parked_is_trimmed_before_its_size_counts(node):
    end(node, 7, mib=1)
    node.run(
        f"""cd {STATE}/parked/*; rm logs; sed -i 's/"format": 3/"format": 1/; s/, "groups": .*/}}/' record
        echo '{{"tries": 3, "tried": 1.5, "size": 32000000}}' >tries
        head -c 30M /dev/zero >data/7/input; chown alice data/7/input"""
    )
    node.configure("rescue:\n  max_size: 25M\n")
    node.sweep()
    assert ("try 4 for job 7" in node.log(), parked(node)) == (True, ["7"])
    node.as_user("mkdir /home/alice/later")
    node.sweep()
    assert rescued(node, 7) == SAVED


def test_with_rescue_off_nothing_is_parked(node):
    node.configure("rescue:\n  enabled: false\n")
    end(node, 7, "saved")
    assert rescued(node, 7, "saved") == parked(node) == []
    assert "with unsaved results, as rescue is off" in node.log()


@pytest.mark.parametrize(
    "bad",
    [
        "mkfifo .scratch-notes",
        "ln -s /etc/shadow .scratch-notes",
        "mkdir .scratch-notes; mkfifo .scratch-notes/1.json",
        "mkdir .scratch-notes; truncate -s 1T .scratch-notes/1.json",
        "mkdir .scratch-notes; head -c 9999 /dev/urandom >.scratch-notes/1.json",
    ],
)
def test_a_bad_note_harms_no_hook_and_costs_no_file(node, bad):
    node.as_user(f"cd {node.prolog(7)}; touch file; {bad}")
    node.epilog(7)
    node.settle()
    assert (tries(node, 7), node.run(f"ls {STATE}/parked/*/data/7").stdout) == (1, "file\n")


@pytest.mark.parametrize(("path", "dest"), [("/local/home/bob", "taken"), ("out", "/local/home/bob/planted")])
def test_the_copy_reaches_nothing_that_its_user_could_not(node, path, dest):
    node.run("install -d -m 700 -o bob /local/home/bob; echo private >/local/home/bob/file")
    end(node, 7, dest, path=path)
    assert "permission denied" in node.log()
    assert node.run("grep -rl private /home/alice", check=False).stdout == ""
    assert (node.names("/local/home/bob"), parked(node)) == (["file"], ["7"])


def test_results_with_a_newer_versions_note_stay_parked(node):
    end(node, 7, "newer", version=99)
    assert "failed: a later version of slurm-scratch" in node.log()
    assert node.run(f"cat {STATE}/parked/*/data/7/out/result").stdout == "precious\n"


@pytest.mark.parametrize("when", ["running", "parked", "half-parked"])
def test_results_are_rescued_after_a_power_cut_that_empties_the_record(node, when):
    (work if when == "running" else end)(node, 900)
    if when == "half-parked":
        node.run(f"cd {STATE}/parked/*; chown 0:0 data; mv record ../../jobs/900")
    node.run(f"find {STATE} -name record -o -path '*/jobs/900' | xargs truncate --size=0")
    node.run("rm -r /run/slurm-scratch")
    # The user's next job must not keep the results waiting.
    job = node.cluster.submit("echo started; sleep 300")
    try:
        job.wait_for("started")
        node.as_user("mkdir /home/alice/later")
        node.sweep()
        assert (rescued(node, 900), parked(node), node.names(f"{STATE}/jobs")) == (SAVED, [], [job.id])
    finally:
        node.cluster.shell(f"scancel {job.id}")
        job.wait()


def test_an_emptied_record_is_kept_until_slurm_says_that_its_job_has_ended(node):
    node.run("install -d -o alice /local/scratch/alice; touch /local/scratch/alice/older-than-the-hooks")
    work(node, 900)
    node.run(f": >{STATE}/jobs/900; rm -r /run/slurm-scratch")
    node.run("printf '#!/bin/sh\\nexit 1' >/tmp/squeue; chmod +x /tmp/squeue")
    assert "squeue failed" in node.run("PATH=/tmp:$PATH scratch sweep", check=False).stdout
    assert parked(node) == []
    node.sweep()
    assert parked(node) == ["900"]
