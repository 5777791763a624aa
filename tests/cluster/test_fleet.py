"""The fleet as root sees it on the login host, from the reports that real nodes' sweeps write."""

import json
import re

import pytest

from tests.rigs.cluster import Cluster, wait_until

CONFIG = """
fleet: {directory: /home/fleet}
hosts:
  n2:
    rescue: {keep: 9d}
"""
PARK = "sh -c 'head -c 1M /dev/zero >$LOCAL_SCRATCH/out/answer; chmod 555 dest'"
# The controller as it is minutes after a job's end.
FORGETFUL = "mkdir -p /run/later; ln -sf /bin/true /run/later/squeue; PATH=/run/later:$PATH"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, config=CONFIG, setup="mkdir -m 700 /home/fleet") as cluster:
        yield cluster


def root(cluster, command):
    done = cluster.on("login", command, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def once_reported(cluster, command, pattern, nodes=("n1", "n2")):
    for node in nodes:
        cluster.on(node, "scratch sweep", check=False)
    try:
        return wait_until(lambda: re.search(pattern, root(cluster, command), re.M), pattern, 40)
    except AssertionError:
        raise AssertionError(f"no {pattern} in:\n{root(cluster, command)}") from None


def test_nodes_that_have_not_reported_are_named_until_they_do(cluster):
    assert "n[1-2]: warning: has never reported" in root(cluster, "scratch check --fleet")
    once_reported(cluster, "scratch check --fleet", "0 of 2 nodes with a fault")
    assert "needs root" in cluster.shell("scratch check --fleet", check=False).stderr
    assert root(cluster, "stat -c %a /home/fleet/* | sort -u") == "600\n"


def test_use_and_cache_entries_are_seen_and_root_clears_them(cluster):
    cluster.shell("head -c 4M /dev/urandom >data")
    for _ in range(2):
        cluster.run("scratch stage-in --cache data", "--nodes=2")
    once_reported(cluster, "scratch cache list --fleet", r"^alice +/home/alice/data +1 +4 MiB .* n\[1-2\]$")
    once_reported(cluster, "scratch report --fleet", r"^alice +4 ")
    (use,) = json.loads(cluster.on("login", "scratch report --fleet --user alice --json").stdout)["users"]
    assert (use["cache_hits"], use["cache_bytes"]) == (2, 8 << 20)
    assert "slurm_scratch_last_day_cache_hits 1\n" in cluster.on("n2", "scratch status --prometheus").stdout
    assert re.search(r"^alice +/home/alice/data ", cluster.on("n2", "scratch cache list").stdout, re.M)
    assert cluster.run("scratch cache list --json", user="bob") == "[]\n"

    assert "needs root" in cluster.shell("scratch cache clear --all", "bob", check=False).stderr
    assert "bob has nothing" in cluster.on("n1", "scratch cache clear --user bob").stderr
    for node, option in ("n1", "--user alice"), ("n2", "--all"):
        assert "alice: removed 1 data set, 4 MiB" in cluster.on(node, f"scratch cache clear {option}").stderr
    once_reported(cluster, "scratch cache list --fleet", "nothing is cached on any node")


def test_a_job_that_removes_what_it_wrote_counts_at_its_peak(cluster):
    script = (
        "cd $LOCAL_SCRATCH; head -c 100M /dev/zero >x; echo on; until [ -e ~/go ]; do sleep 0.1; done; rm x"
    )
    job = cluster.submit(script, "--nodelist=n1", user="bob")
    job.wait_for("on")
    cluster.on("n1", "scratch sweep")
    cluster.shell("touch go", "bob")
    job.wait()
    once_reported(cluster, "scratch report --fleet", r"^bob +\d +100 MiB +100 MiB ")


def test_root_asks_about_any_job_while_it_runs_and_once_slurm_has_forgotten_it(cluster):
    job = cluster.submit("scratch run --out out:~/r -- sh -c 'echo on; until [ -e end ]; do sleep 0.1; done'")
    job.wait_for("on")
    assert re.search(
        r"RUNNING\n  NODE .*\n  n\d +\d.*\n.*/r: running", root(cluster, f"scratch status {job.id}")
    )
    cluster.shell("touch end")
    job.wait()
    once_reported(cluster, f"{FORGETFUL} scratch status {job.id}", "/home/alice/r: (saved|empty)")
    assert "cannot tell whose job 999 is" in root(cluster, "scratch status 999")
    for shown in (
        cluster.shell("scratch status --mine").stdout,
        root(cluster, "scratch status --mine --user alice"),
    ):
        assert re.search(rf"^{job.id} .* (saved|empty) +/home/alice/r$", shown, re.M), shown


def test_a_directory_that_users_can_write_is_refused_and_the_node_says_so(cluster):
    cluster.on("login", "chmod 1777 /home/fleet")
    try:
        assert "a user can write to /home/fleet" in root(cluster, "scratch status --fleet")
        cluster.on("n1", "scratch sweep")
        wait_until(
            lambda: "cannot report" in cluster.on("n1", "scratch check", check=False).stdout, "a fault"
        )
    finally:
        cluster.on("login", "chmod 700 /home/fleet")


def test_unsaved_results_are_found_once_their_node_is_down_and_once_its_disk_is_blank(cluster):
    job = cluster.submit(f"scratch run --out out:~/dest -- {PARK}", "--nodelist=n2")
    job.wait_for("could not rescue")
    row = rf"^n2 +{job.id} +alice +1 MiB +[89]d.* "
    once_reported(cluster, "scratch status --fleet", row + "waiting .*denied")
    cluster.crash("n2")
    cluster.shell("rm -r .local")
    for command in "scratch status --fleet --user alice", f"{FORGETFUL} scratch status {job.id}":
        assert re.search(row, root(cluster, command), re.M)
    cluster.boot("n2")
    cluster.on("n2", "rm -rf /local/* /local/.slurm-scratch")
    once_reported(cluster, "scratch status --fleet", row + "lost ", ["n2"])
    assert re.search(r"^alice +[1-9]", root(cluster, "scratch report --fleet"), re.M)
