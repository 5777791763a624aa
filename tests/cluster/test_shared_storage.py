"""Saves and resumes where each node has a caching mount of its own, as with NFS."""

import os

import pytest

from tests.rigs import slowfs, trees
from tests.rigs.cluster import Cluster, wait_until

pytestmark = pytest.mark.needs(*slowfs.NEEDS)

GO = "echo ready; until ls ~ | grep -qx go-$SLURM_JOB_ID; do sleep 0.1; done"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3, caching=True, config="rescue:\n  retry: 0\n") as cluster:
        yield cluster


def run(dest, command, options=""):
    return f"scratch run --out o:~/{dest} {options} -- srun bash -ec 'cd $LOCAL_SCRATCH/o; {command}'"


def write(cluster, files):
    trees.write(cluster.home(), files)
    cluster.give(cluster.home())


def go(job):
    (job.cluster.home() / f"go-{job.id}").touch()


def bytes_read(cluster):
    counter = "getfattr --only-values -n user.bytes_read /home"
    return sum(int(cluster.on(node, counter).stdout) for node in cluster.nodes)


def test_a_node_sees_a_change_only_when_it_opens_the_file_or_its_directory(cluster):
    look = "cd /home/alice/stale; stat -c %s f; test -e g || echo none"
    write(cluster, {"stale/f": "1"})
    assert cluster.on("n1", look).stdout.split() == ["1", "none"]
    write(cluster, {"stale/f": "22", "stale/g": ""})
    assert cluster.on("n2", look).stdout.split() == ["2"]
    assert cluster.on("n1", look).stdout.split() == ["1", "none"]
    assert cluster.on("n1", f": </home/alice/stale/f; {look}").stdout.split() == ["2", "none"]
    assert cluster.on("n1", f"ls /home/alice/stale >/dev/null; {look}").stdout.split() == ["2"]


def test_jobs_that_take_turns_on_the_nodes_each_resume_the_last_ones_state(cluster):
    work = """n=$(($(cat step || echo 0) + 1)); echo had $(cat step-*/*); rm -rf step-*
        mkdir step-$n; echo $n >step-$n/$SLURM_PROCID; echo $n >step"""
    for number, nodes in enumerate(["n1,n2", "n2,n3", "n1,n3", "n1,n2"]):
        said = cluster.run(run("turns", work, "--resume"), f"--nodelist={nodes}", "--nodes=2")
        assert not number or f"had {number} {number}\n" in said
    assert trees.results(cluster.home() / "turns") == {"step": "4\n", "step-4/0": "4\n", "step-4/1": "4\n"}


def test_every_saves_all_nodes_and_leaves_what_the_login_host_wrote(cluster):
    work = f"""echo 1 >rank-$SLURM_PROCID; until ls ~/every | grep -q rank-2; do sleep 0.1; done
        sleep 1; stat ~/every/*; {GO}"""
    job = cluster.submit(run("every", f"{work}; echo 2 >rank-$SLURM_PROCID", "--every 1s"), "--nodes=3")
    job.wait_for("ready")
    write(cluster, {"every/rank-1": "mine\n"})
    go(job)
    job.wait()
    found = trees.results(cluster.home() / "every")
    assert [found[f"rank-{rank}"] for rank in range(3)] == ["2\n", "mine\n", "2\n"], job.output
    assert found[f"rescued-{job.id}.0/n2/rank-1"] == "2\n"
    assert job.field("ExitCode") == "74:0"


def test_the_nodes_rescues_find_one_another_and_a_chained_job_waits_for_them(cluster):
    first = cluster.submit(
        run("chain", f"echo 1000 >rank-$SLURM_PROCID; {GO}", "--resume"), "--nodes=2", "--nodelist=n[1-2]"
    )
    second = cluster.submit(
        run("chain", "echo had $(cat rank-*)", "--resume"),
        "--nodelist=n3",
        f"--dependency=afterany:{first.id}",
    )
    wait_until(lambda: first.output.count("ready") == 2, "both tasks")
    cluster.kill_at_once(cluster.pids("n1") + cluster.pids("n2"))
    assert second.wait() == "COMPLETED", second.output
    assert "had 1000 1000\n" in second.output
    assert trees.results(cluster.home() / "chain") == {"rank-0": "1000\n", "rank-1": "1000\n"}


def test_three_nodes_read_a_checkpoint_once(cluster):
    size = 20_000_000
    write(cluster, {"once/model": os.urandom(size)})
    before = bytes_read(cluster)
    said = cluster.run(run("once", "wc -c <model", "--resume"), "--nodes=3")
    assert said.count(f"{size}\n") == 3
    assert size <= bytes_read(cluster) - before < 1.5 * size


def test_what_here_wrote_in_the_parent_survives_the_death_of_its_caller(cluster):
    work = "echo stray >../summary; echo result >f; kill -KILL $PPID"
    cluster.submit(f"mkdir here; cd here; exec scratch run --here -- bash -ec '{work}'").wait()
    wait_until(
        lambda: {"stray\n", "result\n"} <= set(trees.results(cluster.home() / "here").values()), "both", 30
    )


def test_a_parked_result_that_links_into_the_cache_outlasts_a_clear(cluster):
    write(cluster, {"base/weights": "weights\n", "linked/.keep": ""})
    work = f"ln -s $SCRATCH_IN/weights .; {GO}"
    job = cluster.submit(run("linked", work, "--in ~/base --cache"), "--nodelist=n1")
    job.wait_for("ready")
    # While DEST is read-only, the rescue fails and the results stay parked.
    dest = cluster.home() / "linked"
    cluster.on("n1", "mount --bind -o ro /home/alice/linked /home/alice/linked")
    cluster.kill_at_once(cluster.pids("n1"))
    job.wait()
    job.wait_for("could not rescue")
    cluster.run("scratch cache clear", "--nodelist=n1")
    cluster.on("n1", "umount /home/alice/linked")

    def is_rescued():
        cluster.on("n1", "scratch sweep")
        return not list(cluster.local("n1").glob(f"**/data/{job.id}"))

    wait_until(is_rescued, "the rescue")
    assert [path.read_text() for path in dest.rglob("weights") if not path.is_symlink()] == ["weights\n"]


def test_a_resume_finds_files_that_the_nodes_remember_as_missing(cluster):
    names = [f"sub/{number}" for number in range(6)]
    write(cluster, {"deep/sub/first": "1\n"})
    for node in cluster.nodes:
        cluster.on(node, f"cd /home/alice/deep; ! stat {' '.join(names)}")
    write(cluster, {f"deep/{name}": "1\n" for name in names})
    said = cluster.run(run("deep", "echo has $(ls sub | wc -l)", "--resume"), "--nodes=3", timeout=60)
    assert said.count("has 7\n") == 3


def test_a_resume_ends_when_one_node_cannot_read_its_part(cluster):
    write(cluster, {f"hidden/sub/{number}": "1\n" for number in range(6)})
    cluster.on("n2", "mount -t tmpfs tmpfs /home/alice/hidden/sub")
    job = cluster.submit(
        run("hidden", "echo has $(ls sub | wc -l)", "--resume"), "--nodes=2", "--nodelist=n[1-2]"
    )
    try:
        has_succeeded = job.wait(60) == "COMPLETED"
    finally:
        cluster.shell(f"scancel {job.id}", check=False)
    assert job.output.count("has 6\n") == 2 if has_succeeded else "hidden/sub" in job.output, job.output
    assert len(trees.results(cluster.home() / "hidden")) == 6
