"""check, status, slurm-conf and bench, under a real slurmctld and slurmd."""

import json
import re
import shlex
import subprocess

import pytest

from tests.rigs import manual
from tests.rigs.cluster import Cluster, wait_until

CONFIG = "/etc/slurm-scratch/config.yaml"
TINY = "--workers=2 --files=2 --file-size=64K --block-size=16K --ramp=0 --buffered"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, local="tmpfs:64M", config="health: {textfile: /run/metrics/scratch.prom}\n") as cluster:
        cluster.run("true", "--nodes=2")
        yield cluster


def check(cluster, options="", *, during="true", undo="true"):
    """The status and the lines of `scratch check` on n1, while something is broken."""
    try:
        cluster.on("n1", during)
        done = cluster.on("n1", f"scratch check --timeout=30 {options}", check=False)
    finally:
        cluster.on("n1", undo)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout.splitlines()


def test_a_healthy_node_has_no_fault_and_says_what_backs_it(cluster):
    assert check(cluster) == (0, [])
    backing = {"kind": "ram", "filesystem": "tmpfs", "source": "tmpfs"}
    assert json.loads("".join(check(cluster, "--json")[1])) == {
        "node": "n1",
        "backing": backing,
        "faults": [],
    }
    assert "/local is in RAM" in cluster.on("n1", "scratch check --timeout=30").stderr
    assert 'slurm_scratch_backing{kind="ram"} 1' in cluster.on("n1", "cat /run/metrics/scratch.prom").stdout


@pytest.mark.parametrize(
    ("during", "undo", "expected"),
    [
        ("mount -o remount,ro /local", "mount -o remount,rw /local", "critical: /local is read-only"),
        (
            "cat /dev/zero >/local/home/x || :",
            "rm /local/home/x",
            "critical: /local has only 0 B free of 64 MiB",
        ),
        (
            "mount -o remount,nr_inodes=200 /local; touch /local/home/x{1..200} || :",
            "rm /local/home/x*; mount -o remount,nr_inodes=100000 /local",
            "critical: /local has only 0 inodes free of 200",
        ),
        ("chmod 700 /local", "chmod 755 /local", "critical: /local has mode 700"),
        ("chmod 777 /local/scratch", "chmod 755 /local/scratch", "warning: /local/scratch has mode 777"),
        (f"echo 'rot: /x' >>{CONFIG}", f"sed -i /^rot/d {CONFIG}", f"warning: {CONFIG}:2:"),
        (
            "chmod -x /etc/slurm-scratch/hooks/epilog",
            "chmod +x /etc/slurm-scratch/hooks/epilog",
            "warning: /etc/slurm-scratch/hooks has no executable epilog",
        ),
    ],
)
def test_each_fault_is_one_line_with_its_fix(cluster, during, undo, expected):
    status, lines = check(cluster, during=during, undo=undo)
    assert (status, len(lines)) == (1, 1), lines
    assert lines[0].startswith(expected)
    assert "; fix: " in lines[0]


@pytest.mark.parametrize("how", ["cat /dev/zero >big", "exec 3>big; rm big; cat /dev/zero >&3"])
def test_a_job_that_fills_the_disk_is_named_and_drains_no_node(cluster, how):
    job = cluster.submit(f"cd $LOCAL_SCRATCH; touch small; {how}; echo full; sleep 300", "--nodelist=n1")
    job.wait_for("full")
    try:
        (line,) = check(cluster, "--drain")[1]
        assert line.startswith(
            f"warning: /local has only 0 B free of 64 MiB; the largest job is {job.id} of alice"
        )
        assert cluster.drained() == ""
    finally:
        cluster.shell(f"scancel {job.id}")
        job.wait()
    cluster.on("n1", "scratch sweep")


def test_a_disk_that_no_jobs_end_will_free_is_critical_although_a_job_runs(cluster):
    job = cluster.submit("echo started; sleep 300", "--nodelist=n1")
    job.wait_for("started")
    try:
        fill = "rm /local/.slurm-scratch/reserve/*; cat /dev/zero >/local/home/x || :"
        (line,) = check(cluster, during=fill, undo="rm /local/home/x")[1]
    finally:
        cluster.shell(f"scancel {job.id}")
        job.wait()
    assert line.startswith("critical: /local has only 0 B free of 64 MiB; fix")


def test_root_sees_who_used_how_much(cluster):
    for mib in (1, 20):
        cluster.run(f"head -c {mib}M /dev/zero >$LOCAL_SCRATCH/x", "--nodelist=n2", user="bob")
    cluster.on("n2", "scratch sweep")
    users = json.loads(cluster.on("n2", "scratch report --json").stdout)["users"]
    (bob,) = (user for user in users if user["user"] == "bob")
    assert (bob["jobs"], bob["bytes"] >> 20, bob["largest_bytes"] >> 20) == (2, 21, 20)
    assert re.search(r"^bob +2 +21 MiB +20 MiB +0 B ", cluster.on("n2", "scratch report").stdout, re.M)


def test_the_command_of_the_nhc_line_fails_only_for_a_critical_fault(cluster):
    line = cluster.on("n1", "grep -v '^#' /etc/slurm-scratch/nhc.conf").stdout
    command = line.removeprefix("* || check_cmd_status -t 5 -r 0 ")
    for mode, status in (("777", "0"), ("700", "1")):
        script = f"chmod {mode} /local; env -i {command.strip()} --timeout=30 >&2; echo $?; chmod 755 /local"
        assert cluster.on("n1", script).stdout.strip() == status


def test_drain_follows_critical_faults_and_leaves_other_reasons_alone(cluster):
    closed = {"during": "chmod 700 /local", "undo": "chmod 755 /local"}
    check(cluster, "--drain", during="chmod 777 /local", undo="chmod 755 /local")
    assert cluster.drained() == ""
    check(cluster, "--drain", **closed)
    assert cluster.drained().startswith("n1 scratch check: /local has mode 700")
    check(cluster, "--drain", during="mount -o remount,ro /local", undo="mount -o remount,rw /local")
    assert cluster.drained() == "n1 scratch check: /local is read-only"
    assert check(cluster, "--drain") == (0, [])
    assert cluster.drained() == ""

    check(cluster, "--drain", **closed)
    cluster.on("login", "scontrol update NodeName=n1 State=DRAIN Reason='bad GPU [ticket 5]'")
    check(cluster, "--drain", **closed)
    check(cluster, "--drain")
    assert cluster.drained() == "n1 bad GPU [ticket 5]"
    cluster.on("login", "scontrol update NodeName=n1 State=RESUME")


def test_a_user_can_check_but_not_drain(cluster):
    output = cluster.run(
        "scratch check --timeout=30; scratch check --drain || echo status $?", "--nodelist=n1"
    )
    assert "only root can try a write" in output
    assert "check --drain needs root" in output
    assert "status 1" in output


@pytest.mark.needs("promtool")
def test_status_shows_users_their_own_jobs_and_root_all(cluster):
    script = """srun --ntasks-per-node=1 sh -c 'head -c ${SLURMD_NODENAME#n}M /dev/zero >$LOCAL_SCRATCH/x'
        scratch status --json >status.json; scratch status; echo ready; sleep 600"""
    alice = cluster.submit(script, "--nodes=2", "--job-name=a\x1b[2J\n1 b")
    alice.wait_for("ready")
    bob = cluster.submit("scratch status --this-node; echo ready; sleep 600", "--nodelist=n1", user="bob")
    bob.wait_for("ready")
    nodes = json.loads((cluster.home() / "status.json").read_text())["nodes"]
    assert [(n["node"], n["trash"], job["job"], job["bytes"]) for n in nodes for job in n["jobs"]] == [
        ("n1", None, alice.id, 1 << 20),
        ("n2", None, alice.id, 2 << 20),
    ]
    assert alice.output.count(r"a\x1b[2J\n1 b") == 2
    assert (" bob " in bob.output, "alice" in bob.output) == (True, False)
    (node,) = json.loads(cluster.on("n1", "scratch status --json").stdout)["nodes"]
    assert [job["user"] for job in node["jobs"]] == ["alice", "bob"]
    for source in (
        "scratch check --timeout=30; cat /run/metrics/scratch.prom",
        "scratch status --prometheus",
    ):
        text = cluster.on("n1", source).stdout
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
        assert "\nslurm_scratch_ready 1\n" in text
    assert "\nslurm_scratch_jobs 2\n" in text
    cluster.on("login", f"scancel {alice.id} {bob.id}")
    assert {alice.wait(), bob.wait()} == {"CANCELLED"}


@pytest.mark.needs("fio")
def test_bench_runs_on_all_nodes_and_names_the_one_that_fails(cluster):
    script = f"""srun --nodes=1 --ntasks=1 --nodelist=n1 mkdir /tmp/only-n1
        scratch bench --all-nodes {TINY} --runtime=0.2s --json $LOCAL_SCRATCH /tmp/only-n1 >bench.json ||
            echo status $?
        srun --ntasks-per-node=1 find $LOCAL_SCRATCH /tmp -name '.scratch-bench*' -printf 'left %p'"""
    output = cluster.run(script, "--nodes=2")
    results = json.loads((cluster.home() / "bench.json").read_text())["results"]
    assert [(found["node"], found["name"], bool(found["verdict"])) for found in results] == [
        ("n1", "local scratch", True),
        ("n2", "local scratch", True),
        ("n1", "/tmp/only-n1", True),
        ("n2", "/tmp/only-n1", False),
    ]
    assert "n2: /tmp/only-n1: no such file or directory\nstatus 1" in output
    assert "left" not in output


@pytest.mark.needs("fio")
@pytest.mark.parametrize("words", ["--quick", "--all-nodes", "--baseline"])
def test_the_manuals_bench_examples_at_a_smaller_size(cluster, words):
    script = manual.example("docs/bench.md", words).replace("=32", "=1").replace("=16", "=2 --wait -o out")
    script = script.replace("scratch bench", f"scratch bench {TINY} --runtime=0.1s --tolerance=99")
    done = cluster.on("n1", f"set -e; mkdir -p /project/data; cd /home; : >out\n{script}cat out")
    assert re.search("excellent|acceptable|stalls|collapse", done.stdout)


@pytest.mark.needs("fio")
def test_bench_marks_a_slow_node(cluster):
    throttled = (
        'case $SLURMD_NODENAME$(hostname) in n2*) set -- "$@" --rate_iops=20 ;; esac; exec /usr/bin/fio "$@"'
    )
    (cluster.home() / "fio").write_text(f"#!/bin/sh\n{throttled}\n")
    (cluster.home() / "fio").chmod(0o755)
    output = cluster.run(
        f"PATH=~:$PATH scratch bench --all-nodes {TINY} --runtime=0.3s $LOCAL_SCRATCH", "--nodes=2"
    )
    assert "outlier: n2: local scratch: write " in output


@pytest.mark.needs("fio")
@pytest.mark.parametrize("stop", ["scancel", "scancel --batch --signal=INT"])
def test_a_stopped_bench_leaves_nothing_on_shared_storage(cluster, stop):
    job = cluster.submit(f"exec scratch bench --all-nodes {TINY} --runtime=10m ~", "--nodes=2")
    wait_until(lambda: len(list(cluster.home().glob(".scratch-bench-*/0.0"))) == 2, "both nodes to start")
    cluster.on("login", f"{stop} {job.id}")
    job.wait()
    assert not list(cluster.home().glob(".scratch-bench-*"))


def test_slurm_accepts_what_slurm_conf_prints():
    with Cluster(2, local="tmpfs:100G", conf="MaxNodeCount=10") as cluster:
        printed = cluster.on("n1", "scratch slurm-conf").stdout
        assert "NodeName=n1 TmpDisk=101376 Gres=scratch:95" in printed
        cluster.on("login", "scontrol shutdown")
        wait_until(lambda: not cluster.on("login", "pgrep -r RSD slurm", check=False).stdout, "Slurm to stop")
        # Without config_overrides, a node that has less than its line says is drained.
        edit = "sed -i -e /^NodeName/d -e /config_overrides/d /etc/slurm/slurm.conf"
        cluster.on("login", f"{edit}; cat >>/etc/slurm/slurm.conf; slurmctld -c", stdin=printed)
        cluster.on("n1", "slurmd")
        cluster.on("n2", manual.example("docs/health.md", "slurmd -Z"))
        idle = "sinfo --noheader --states=idle --Node --format='%N %d %G'"
        expected = "n1 101376 scratch:95\nn2 101376 scratch:95\n"
        wait_until(lambda: cluster.on("login", idle, check=False).stdout == expected, "both nodes")
        assert cluster.run("hostname", "--gres=scratch:95", "--tmp=99G", "--mem=1", "--nodelist=n1") == "n1\n"
        assert cluster.shell("sbatch --gres=scratch:96 --mem=1 --wrap=true", check=False).returncode
        assert check(cluster) == (0, [])
        _, lines = check(cluster, during="mount -o remount,size=50G /local")
        assert [line.partition("; fix: ")[2].split()[1] for line in lines] == [
            "TmpDisk=50688;",
            "Gres=scratch:47;",
        ]


def test_slurmd_runs_the_wrapper_which_drains_resumes_and_chains_the_sites_program():
    program = shlex.quote("#!/bin/sh\n/etc/slurm-scratch/hooks/health-check\necho $SLURMD_NODENAME >/tmp/ran")
    with Cluster(
        1,
        config="health: {program: /opt/site-check}\n",
        conf="HealthCheckProgram=/etc/slurm-scratch/hooks/health-check\nHealthCheckInterval=1",
        setup=f"echo {program} >/opt/site-check; chmod +x /opt/site-check",
        local="tmpfs:64M",
    ) as cluster:
        cluster.on("n1", "mount -o remount,ro /local")
        assert wait_until(cluster.drained, "a drain") == "n1 scratch check: /local is read-only"
        cluster.on("n1", "mount -o remount,rw /local")
        wait_until(lambda: not cluster.drained(), "the node to resume")
        wait_until(
            lambda: cluster.on("n1", "cat /tmp/ran", check=False).stdout == "n1\n", "the site's program"
        )


def test_nodes_that_share_a_root_are_critical_and_a_changed_root_hides_no_job():
    with Cluster(2) as cluster:
        job = cluster.submit("echo on; sleep 100", "--nodelist=n1")
        job.wait_for("on")
        cluster.on("login", f"mkdir -p /home/shared/.slurm-scratch; echo 'root: /mnt/shared' >{CONFIG}")
        for node in cluster.nodes:
            cluster.on(node, "mount -t tmpfs none /mnt; mkdir /mnt/shared; mount -B /home/shared /mnt/shared")
            told = cluster.on(node, "scratch check --critical --timeout=30", check=False).stdout
        assert told.startswith("critical: n2 shares /mnt/shared with n1")
        (found,) = json.loads(cluster.on("n1", "scratch status --json").stdout)["nodes"][0]["jobs"]
        assert found["directory"] == f"/local/scratch/alice/{job.id}"
