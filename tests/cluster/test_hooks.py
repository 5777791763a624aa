"""The hooks against what users leave on the disk, and against being run in the wrong order."""

import json
import re
import shlex

import pytest

from tests.rigs.cluster import Cluster, wait_until
from tests.rigs.node import HOOKS, STATE, Node

VICTIM = "mkdir -p /local/home/victim; echo precious >/local/home/victim/file"
UNTOUCHED = "root 755 precious\n"
LOOK = "cd /local/home/victim; echo $(stat -c '%U %a' .) $(cat file)"


@pytest.fixture(scope="module")
def running():
    with Cluster(1, local="xfs:320M") as cluster:
        yield Node(cluster)


@pytest.fixture
def node(running):
    running.reset()
    return running


pytestmark = pytest.mark.needs("mkfs.xfs")


def is_fresh(node, directory):
    return node.run(f"stat -c '%F %U:%G %a' {directory}; ls -A {directory}").stdout == (
        "directory alice:alice 700\n.tmp\n"
    )


def test_each_hook_logs_one_line(node):
    directory = node.prolog(7)
    node.epilog(7)
    node.settle()
    assert [line.partition("]: ")[2] for line in node.log().splitlines()] == [
        f"prolog: job 7 has {directory}",
        f"epilog: job 7 has ended; {directory} is in the trash",
    ]


@pytest.mark.parametrize(
    "plant",
    [
        "ln -s /local/home/victim 8",
        "mkfifo 8",
        "echo text >8",
        "mkdir -p 8/old; chmod 0 8/old 8 .",
        "chmod 2777 .",
        "/usr/sbin/xfs_io -c 'chproj 5' -c 'chattr +P' .",
    ],
)
def test_the_prolog_clears_what_is_planted_at_its_name(node, plant):
    node.prolog(7)
    node.run(VICTIM)
    node.as_user(f"cd /local/scratch/alice; {plant}")
    assert is_fresh(node, node.prolog(8))
    node.settle()
    assert node.run("stat -c %a /local/scratch/alice").stdout == "700\n"
    assert node.run(LOOK).stdout == UNTOUCHED


@pytest.mark.parametrize(
    "leave",
    [
        "ln -s /local/home/victim 7/link",
        "rm -r 7; ln -s /local/home/victim 7",
        "rm -r 7; mkfifo 7",
        "mv 7 renamed",
        "mv 7 at-x",
        "mv 7 at-x; ln -s at-x 7",
        "mv 7 at-x; ln -s /local/home/victim 7",
        "mv 7 at-x; mkdir 7",
        "ln -s at-x at-x",
        "mkdir -p 7/a/b; touch 7/a/b/$'\\n\\xff' 7/-rf; chmod 0 7/a/b 7/a 7 .",
        "cd 7; python -c \"import os\nfor _ in range(5000): os.mkdir('deep'); os.chdir('deep')\"",
    ],
)
def test_the_epilog_removes_whatever_is_left_and_follows_no_link(node, leave):
    node.prolog(7)
    node.run(VICTIM)
    node.as_user(f"cd /local/scratch/alice; {leave}")
    node.epilog(7)
    node.settle()
    assert (
        node.run(f"find /local/scratch/*/ {STATE}/{{jobs,leases,trash}} -mindepth 1", check=False).stdout
        == ""
    )
    assert node.run(LOOK).stdout == UNTOUCHED


@pytest.mark.parametrize("where", ["7/mounted", "7"])
def test_the_epilog_leaves_a_bind_mount_alone(node, where):
    node.prolog(7)
    node.run(f"{VICTIM}; cd /local/scratch/alice; mkdir -p {where}; mount --bind /local/home/victim {where}")
    try:
        node.epilog(7)
        assert any(outcome["error"] for outcome in node.sweep(check=False))
        assert node.run(LOOK).stdout == UNTOUCHED
    finally:
        node.run("umount $(findmnt -nlo TARGET | grep ^/local/.)")
    node.sweep()
    assert node.names(f"{STATE}/trash") == node.names(f"{STATE}/jobs") == []


def test_a_process_that_goes_on_writing_does_not_keep_its_tree(node):
    directory = node.prolog(7)
    writer = 'python -c "import itertools, os\nfor n in itertools.count(): os.mkdir(str(n))"'
    node.as_user(f"cd {directory}; {writer} >/dev/null 2>&1 & until [[ -e 100 ]]; do sleep 0.01; done")
    node.epilog(7)
    node.sweep()
    assert node.names(f"{STATE}/trash") == []


def test_a_full_disk_stops_no_hook(node):
    directory = node.prolog(7)
    fill = "cat /dev/zero >big; while echo >$((n++)); do :; done; while mkdir d$((n++)); do :; done"
    assert "No space left" in node.as_user(f"set +e; cd {directory}; {fill}").stderr
    for job in range(8, 12):
        node.prolog(job, "bob")
    assert is_fresh(node, node.prolog(12))
    node.epilog(7)
    node.settle()
    node.as_user("head -c 100M /dev/zero >/local/scratch/alice/12/file")
    node.sweep()  # XFS frees space in the background, so the epilog's own sweep may have found no room yet.
    assert len(node.names(f"{STATE}/reserve")) == 32


def test_hooks_can_run_twice_or_alone(node):
    node.epilog(7)
    directory = node.prolog(7)
    node.as_user(f"touch {directory}/file")
    node.prolog(7)
    node.epilog(8)
    assert node.exists(f"{directory}/file")
    # This is how Slurm describes a job that the controller has forgotten.
    for _ in range(2):
        node.epilog(7, SLURM_JOB_USER="root", SLURM_JOB_UID=0, SLURM_JOB_GID=0)
        assert not node.exists(directory)


def test_a_sites_own_script_can_call_the_commands(node):
    def call(hook):
        node.run(node.command(hook, 7).replace(f"{HOOKS}/", f"{node.cluster.bin}/scratch "))

    call("prolog")
    assert is_fresh(node, "/local/scratch/alice/7")
    call("epilog")
    assert node.names("/local/scratch/alice") == []


def test_a_later_attempt_starts_empty_although_no_epilog_ran(node):
    node.as_user(f"touch {node.prolog(7)}/file")
    assert is_fresh(node, node.prolog(7, SLURM_JOB_RESTART_COUNT=1))


def test_hooks_can_run_at_once(node):
    def together(*commands):
        node.run("xargs --max-procs=0 --delimiter='\\n' --max-args=1 sh -c", stdin="\n".join(commands))

    together(*(node.command("prolog", job) for job in [*range(10, 16), 10, 10]))
    together(
        *(node.command("epilog", job) for job in [*range(10, 16), 10]),
        *(node.command("prolog", job) for job in range(20, 26)),
    )
    node.settle()
    assert node.names("/local/scratch/alice") == [str(job) for job in range(20, 26)]
    assert "cannot" not in node.log()


def make_patient(node, hook):
    """/tmp/HOOK is a copy that is never short of time, however busy this machine is."""
    patient = (
        "from slurm_scratch.jobs.hooks import cleanup, waiting; cleanup._PATIENCE = waiting.PATIENCE = 60"
    )
    edits = f"-e 's/-w 0.5/-w 60/' -e 's/; main()/; {patient}&/'"
    node.run(f"sed {edits} {HOOKS}/{hook} >/tmp/{hook}; chmod +x /tmp/{hook}")


def queued_up(node, hook, commands):
    """Their statuses. All are waiting before the first begins."""
    waiting = f"/run/slurm-scratch/locks/{hook}"
    make_patient(node, hook)
    lines = [f"rm -f {waiting}/*; exec 7<{waiting}; flock 7"]
    lines += [f"{command.replace(HOOKS, '/tmp')} & pids+=($!)" for command in commands]
    lines += [f"until (($(ls {waiting} | wc -l) == {len(commands)})); do sleep 0.01; done; flock -u 7"]
    return node.run("\n".join([*lines, "for pid in ${pids[@]}; do wait $pid; echo $?; done"])).stdout.split()


def test_hooks_that_run_at_once_share_a_python_and_each_keeps_its_own_outcome(node):
    node.prolog(7)
    node.epilog(7)
    users = {job: ["alice", "bob"][job % 2] for job in range(10, 16)}
    for hook in "prolog", "epilog":
        commands = [node.command(hook, job, user) for job, user in users.items()]
        assert queued_up(node, hook, [*commands, node.command(hook, "0")]) == ["0"] * 6 + ["1"]
        for job, user in users.items():
            owner = node.run(f"stat -c %U /local/scratch/{user}/{job}", check=False).stdout.strip()
            assert owner == (user if hook == "prolog" else "")
        pythons = re.findall(rf"\[(\d+)\]: {hook}: job 1\d has", node.log())
        assert len(set(pythons)) < len(pythons) == 6


def test_the_request_of_an_epilog_that_was_killed_is_not_served(node):
    """Its job may have come back, and its process id may have gone to anyone."""
    node.epilog(6)
    directory = node.prolog(7)
    request = "/run/slurm-scratch/locks/epilog/7.$!"
    other = node.command("epilog", 8)
    node.run(f"SLURM_JOB_ID=7 sleep 60 8>/dev/null & : >{request}; {other}; kill $!; [[ ! -e {request} ]]")
    assert is_fresh(node, directory)


def test_an_epilog_that_is_served_does_not_wait_for_a_deletion_that_hangs(node):
    node.prolog(7)
    node.epilog(7)
    node.prolog(8)
    serves = """
import os, time
from slurm_scratch.jobs.hooks import hook, waiting
from slurm_scratch.jobs import trash
def hang(*_):
    while not os.path.exists("/tmp/answered"):
        time.sleep(0.1)
trash.delete = hang
waiting.serve("epilog", hook.run, time.monotonic() + 60)
"""
    request = "/run/slurm-scratch/locks/epilog/8.$$"
    script = f"exec 8>{request}; python -c '{serves}' 8>&-; test -s /dev/fd/8 && flock --nonblock 8"
    try:
        node.run(f"SLURM_JOB_ID=8 bash -c {shlex.quote(script)}")
    finally:
        node.run("touch /tmp/answered")
    assert not node.exists("/local/scratch/alice/8")


def test_a_hook_that_is_refused_leaves_no_request(node):
    node.prolog(7)
    assert node.run(node.command("prolog", 8, SLURM_JOB_UID="x"), check=False).returncode == 1
    assert node.names("/run/slurm-scratch/locks/prolog") == []


def test_a_hook_does_not_wait_for_one_that_hangs(node):
    node.prolog(7)
    node.run(f"flock /run/slurm-scratch/locks/prolog {node.command('prolog', 8)}", timeout=30)
    assert is_fresh(node, "/local/scratch/alice/8")


def test_components_on_one_node_share_a_directory_until_the_last_ends(node):
    node.prolog(8, SLURM_HET_JOB_ID=7)
    directory = node.prolog(7, SLURM_HET_JOB_ID=7)
    node.epilog(7)
    assert is_fresh(node, directory)
    node.epilog(8)
    assert node.names("/local/scratch/alice") == node.names("/run/slurm-scratch/jobs") == []


@pytest.mark.parametrize(
    ("hook", "name", "value"),
    [
        ("epilog", "SLURM_JOB_ID", None),
        ("epilog", "SLURM_JOB_ID", "../alice"),
        ("prolog", "SLURM_JOB_ID", "7 8"),
        ("prolog", "SLURM_JOB_USER", ".."),
        ("prolog", "SLURM_JOB_USER", "alice\nexport A=b"),
        ("prolog", "SLURM_JOB_UID", "-1"),
        ("prolog", "SLURM_JOB_GID", None),
    ],
)
def test_bad_variables_are_refused_and_delete_nothing(node, hook, name, value):
    directory = node.prolog(7)
    refused = node.run(node.command(hook, 7, **{name: value}), check=False)
    assert refused.returncode == 1
    assert refused.stderr.startswith(f"scratch: {name} is ")
    assert is_fresh(node, directory)


def test_a_typo_in_the_config_leaves_the_last_valid_one_in_force(node):
    node.configure("jobs:\n  local_scratch: user\n  tmpdir: false\n")
    node.prolog(7)
    node.configure("jobs:\n  local_scrach: job\n")
    directory = node.prolog(8)
    expected = f"export SLURM_TMPDIR={directory}\nexport LOCAL_SCRATCH=/local/scratch/alice\n"
    assert node.as_user(f"SLURM_JOB_ID=8 PATH= {HOOKS}/task-prolog").stdout == expected
    assert node.as_user("SLURM_JOB_ID=8 scratch task-prolog").stdout == expected
    assert "config.yaml:2: unknown key" in node.log()


@pytest.mark.parametrize("task_prolog", [f"{HOOKS}/task-prolog", "scratch task-prolog"])
def test_a_script_whose_prolog_never_ran_is_told_and_an_older_jobs_step_is_left_alone(node, task_prolog):
    *variables, warning = node.as_user(f"SLURM_JOB_ID=7 {task_prolog}").stdout.splitlines()
    assert variables == ["export SLURM_TMPDIR=/nonexistent", "export LOCAL_SCRATCH=/nonexistent"]
    assert warning == "print scratch: the prolog did not run on this node, so this job has no directory"
    assert node.as_user(f"SLURM_JOB_ID=7 SLURM_STEP_ID=0 {task_prolog}").stdout == ""


def test_the_prolog_refuses_to_fill_the_root_disk(node):
    node.configure("root: /opt/array\ndisks:\n  expect: 2\n")
    refused = node.run(node.command("prolog", 7), check=False)
    assert refused.returncode == 1
    assert "/opt/array is not mounted" in refused.stderr
    assert not node.exists("/opt/array")


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_hooks_import_nothing_slow(node, hook):
    node.prolog(7)
    node.run(f"sed 's/ -I / -I -X importtime /' {HOOKS}/{hook} >/tmp/{hook}; chmod +x /tmp/{hook}")
    listing = node.run(node.command(hook, 7).replace(HOOKS, "/tmp")).stderr.partition("| site\n")[2]
    imported = {line.split("|")[-1].strip() for line in listing.splitlines()}
    assert f"slurm_scratch.jobs.hooks.{hook}" in imported
    standard = {name for name in imported if not name.startswith("slurm_scratch")}
    standard -= {"linecache"}  # From 3.13, Python itself imports this for -c.
    assert standard <= {"__future__", "_json", "errno", "fcntl", "pwd", "select", "syslog"}


@pytest.mark.parametrize(
    ("leave", "sweeps"),
    [
        ("touch {1..20}", 0),
        ("touch {1..300}", 1),
        ("truncate -s 1G sparse", 1),
        ("touch ../stray", 1),
        ("mkdir .scratch-notes", 1),
    ],
)
def test_an_epilog_starts_a_sweep_only_if_there_is_work_for_one(node, leave, sweeps):
    node.as_user(f"cd {node.prolog(7)}; {leave}")
    stamp = "/run/slurm-scratch/swept"
    node.run(f"touch -d '1 second ago' {stamp}; cp -p {stamp} /tmp/before")
    make_patient(node, "epilog")
    node.run(node.command("epilog", 7).replace(HOOKS, "/tmp"))
    node.settle()
    assert len(node.run(f"find {stamp} -newer /tmp/before").stdout.split()) == sweeps
    assert node.run(f"find /local/scratch/*/ {STATE}/{{parked,trash}} -mindepth 1", check=False).stdout == ""


def test_a_full_run_directory_leaves_no_script_without_its_variables(node):
    node.prolog(6)
    node.run(
        "mount -t tmpfs -o size=4k,mode=755 tmpfs /run/slurm-scratch/jobs; echo >/run/slurm-scratch/jobs/6"
    )
    try:
        node.run(node.command("prolog", 7))
        assert "LOCAL_SCRATCH=/nonexistent" in node.as_user(f"SLURM_JOB_ID=7 {HOOKS}/task-prolog").stdout
    finally:
        node.run("umount /run/slurm-scratch/jobs")


def test_an_epilog_takes_its_own_directory_and_not_the_one_that_its_link_names(node):
    node.prolog(7), node.prolog(8)
    node.as_user("cd /local/scratch/alice; mv 7 at-a; mv 8 at-b; ln -s at-b 7; ln -s at-a 8; touch at-b/file")
    node.prolog(8)
    node.epilog(7)
    node.settle()
    assert node.run("cd /local/scratch/alice; echo * at-b/*").stdout == "8 at-b at-b/file\n"


def test_a_reused_inode_is_not_taken_for_a_deleted_directory(node):
    node.as_user(f"rm -r {node.prolog(7)}; mkdir /local/scratch/alice/at-new")
    node.prolog(8)
    inode = node.run("stat -c %i /local/scratch/alice/at-new").stdout.strip()
    node.run(f"""sed -i 's/"inode": [0-9]*/"inode": {inode}/' {STATE}/jobs/7""")
    node.epilog(7)
    node.settle()
    assert node.names("/local/scratch/alice") == ["8", "at-new"]


def test_only_a_job_whose_inode_is_recorded_may_rename_and_it_is_found_afterwards(node):
    directory = node.prolog(7)
    code = "import sys; from slurm_scratch import location as l; "
    code += "print(l.may_rename(sys.argv[1]), l.real_dir('7'), l.path())"

    def ask(given):
        return node.as_user(f'SLURM_JOB_ID=7 LOCAL_SCRATCH={given} python -c "{code}" {given}').stdout.split()

    assert ask(directory) == ["True", directory, directory]
    assert ask("/local/scratch/alice")[0] == "False"
    renamed = "/local/scratch/alice/at-x"
    node.as_user(f"mv {directory} {renamed}; ln -s at-x {directory}")
    assert (ask(directory), ask(renamed)) == (["False", renamed, directory], ["False", renamed, renamed])
    assert ask("/local/scratch/alice/at-another-jobs")[2] == directory
    node.as_user(f"rm {directory}; mv {renamed} {directory}")
    node.run("sed -i '/^# inode/d' /run/slurm-scratch/jobs/7")
    assert ask(directory)[0] == "False"


def test_a_scratch_directory_that_is_open_to_all_stays_open_and_users_directories_are_their_own(node):
    node.run("install -d -m 777 /local/scratch")
    node.as_user("cd /local/scratch; mkdir 41 alice; touch 41/file alice/bobs", "bob")
    assert is_fresh(node, node.prolog(7))
    node.as_user("cd /local/scratch; mkdir 42; rm -r 41; ls alice.*/bobs", "bob")
    node.epilog(7)
    node.sweep()
    assert node.run("stat -c %a /local/scratch{,/alice,/42}").stdout.split()[:2] == ["1777", "700"]


def test_tmpdir_does_not_go_through_a_directory_that_another_user_has_made(node):
    node.run("install -d -o bob -m 777 /local/.job{,/7,/7/.tmp}")
    directory = node.prolog(7)
    assert f"export TMPDIR={directory}/.tmp\n" in node.as_user(f"SLURM_JOB_ID=7 {HOOKS}/task-prolog").stdout


@pytest.mark.parametrize("sign", ["fstab", "an earlier job", "no parent", "an empty parent"])
def test_a_root_whose_mount_is_missing_refuses_jobs(node, sign):
    node.configure("root: /local/disk/root\n")
    node.run("cp /etc/fstab /tmp/fstab || touch /tmp/fstab")
    if sign != "no parent":
        node.run("mkdir /local/disk" + "; mkdir /local/disk/root" * (sign != "an empty parent"))
    if sign == "fstab":
        node.run("printf '# a\\r\\n\\r\\nLABEL=x  /local/disk/ xfs nofail 0 0\\r\\n' >>/etc/fstab")
    if sign == "an earlier job":
        node.run("mount -t tmpfs -o mode=755 tmpfs /local/disk")
        node.prolog(6), node.epilog(6), node.settle()
        node.run("umount --lazy /local/disk")
    try:
        refused = node.run(node.command("prolog", 7), check=False)
        assert (refused.returncode, "/local/disk is not mounted" in refused.stderr) == (1, True)
        node.run("mkdir -p /local/disk; mount -t tmpfs -o mode=755 tmpfs /local/disk")
        node.prolog(7), node.epilog(7), node.settle()
    finally:
        node.run("cp /tmp/fstab /etc/fstab; umount --lazy /local/disk; rm -r /var/lib/slurm-scratch/mounts")


def test_a_job_that_writes_and_removes_a_file_has_that_as_its_peak(node):
    def logged():
        events = map(json.loads, node.run(f"cat {STATE}/usage/*").stdout.splitlines())
        return {event["event"]: event for event in events}

    def wait_for_no_watcher():
        wait_until(lambda: not node.cluster.pids("n1", "jobs[.]peaks", "root"), "the watcher to end", 20)

    # A node has one watcher, and an earlier test's may be watching another root.
    wait_for_no_watcher()
    directory = node.prolog(7)
    count = "from slurm_scratch.usage import count; count(staged=5, relayed=3); count(staged=4, saved=2)"
    node.as_user(f"cd {directory}; SLURM_JOB_ID=7 python -c '{count}'; head -c 100M /dev/zero >file")
    seen = "grep -qE '^[0-9]{9}' /run/slurm-scratch/peaks/7.*"
    wait_until(lambda: not node.run(seen, check=False).returncode, "a sample", 20)
    node.as_user(f"rm {directory}/file")
    node.epilog(7)
    node.settle()
    assert 100_000_000 <= logged()["peak"]["bytes"] < 200 << 20
    assert [logged()["deleted"][f"{name}_bytes"] for name in ("staged", "relay", "saved")] == [9, 3, 2]
    wait_for_no_watcher()
