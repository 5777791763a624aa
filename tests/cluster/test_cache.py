"""stage-in --cache between real jobs."""

import json
import os
import shutil

import pytest

from tests.rigs import dataset, slowfs, trees
from tests.rigs.cluster import Cluster, wait_until

pytestmark = pytest.mark.needs(*slowfs.NEEDS)

STAGE = "scratch stage-in --cache /shared/audio"
CHECKED = f"{STAGE}; srun bash -c 'diff -r audio $LOCAL_SCRATCH/audio/'"
HOLD = "echo staged; until [[ -e go ]]; do sleep 0.1; done"
SIZE = 12_000_000


@pytest.fixture(scope="module")
def running():
    setup = slowfs.mount("shared", 100, uncached=True) + slowfs.mount("slow", 300_000)
    with Cluster(2, setup=setup, local="tmpfs:200M", config="cache:\n  max_size: 50M\n") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.give(dataset.make("audio", running.home(), 4 / 96))
    yield running
    for node in running.nodes:
        running.on(node, "rm -rf /local/cache/*")
    for path in running.home().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def read_by(cluster, script, *options):
    """The bytes that a job reads from shared storage."""
    before = slowfs.bytes_read(cluster, "shared")
    cluster.run(script, *options)
    return slowfs.bytes_read(cluster, "shared") - before


def cached(cluster, node="n1"):
    return json.loads(cluster.shell(f"srun -w {node} scratch cache list --json").stdout)


def test_a_later_job_reads_no_data_and_gets_a_read_only_copy(cluster):
    assert read_by(cluster, CHECKED, "--nodes=2") == SIZE
    probe = (
        "cd $LOCAL_SCRATCH; [[ $(readlink audio) == /local/cache/alice/* && -z $(find audio/ -writable) ]]"
    )
    assert read_by(cluster, f"{CHECKED}; {probe}", "--nodes=2") == 0
    (entry,) = cached(cluster)
    assert (entry["source"], entry["files"], entry["jobs"]) == ("/shared/audio", 4, [])
    assert "Permission denied" in cluster.shell("srun ls /local/cache/alice", "bob", check=False).stderr


@pytest.mark.parametrize("change", ["echo 1 >>speaker0/00000.wav", "touch new", "rm speaker1/*"])
def test_any_change_is_noticed(cluster, change):
    cluster.run(f"{STAGE}; (cd audio; {change}); {CHECKED}", "--nodelist=n1")
    assert len(cached(cluster)) == 2


def test_only_the_nodes_that_lack_it_receive_it(cluster):
    cluster.run(STAGE, "--nodelist=n2")
    assert "to 2 nodes (1 from the cache)" in cluster.run(CHECKED, "--nodes=2")


def test_jobs_that_start_together_make_one_copy(cluster):
    assert read_by(cluster, CHECKED, "--array=1-6", "--nodelist=n1") == SIZE


def test_another_job_takes_over_from_a_copier_that_dies(cluster):
    stage = "scratch stage-in --cache /slow/audio"
    first = cluster.submit(f"exec {stage}", "--nodelist=n1")
    wait_until(lambda: cluster.on("n1", "ls /local/cache/alice/*/tmp/.s*", check=False).stdout, "the copy")
    cluster.shell(f"scancel --batch --signal=STOP {first.id}")
    second = cluster.submit(f"{stage} && diff -r audio $LOCAL_SCRATCH/audio/", "--nodelist=n1")
    second.wait_for("waiting for another copy")
    assert cached(cluster) == []
    cluster.shell(f"scancel --batch --signal=KILL {first.id}")
    assert second.wait() == "COMPLETED", second.output


def test_an_entry_in_use_survives_clear_and_the_sweep(cluster):
    job = cluster.submit(f"{STAGE}; {HOLD}; diff -r audio $LOCAL_SCRATCH/audio/", "--nodelist=n1")
    job.wait_for("staged\n")
    assert "kept /shared/audio: a job is using it" in cluster.run("scratch cache clear", "--nodelist=n1")
    cluster.run("scratch stage-in --cache /shared/audio/speaker0", "--nodelist=n1")
    assert len(cached(cluster)) == 2
    # The sweep reads only the site's config.
    config = "/etc/slurm-scratch/config.yaml"
    cluster.on("n1", f"sed -i s/50M/1K/ {config}")
    try:
        cluster.on("n1", "scratch sweep")
    finally:
        cluster.on("n1", f"sed -i s/1K/50M/ {config}")
    assert [(entry["source"], entry["jobs"]) for entry in cached(cluster)] == [("/shared/audio", [job.id])]
    (cluster.home() / "go").touch()
    assert job.wait() == "COMPLETED"
    assert "removed 1 data set" in cluster.run("scratch cache clear", "--nodelist=n1")
    assert not os.listdir(cluster.local("n1") / "cache/alice")


def test_what_cannot_fit_in_the_cache_is_staged_as_usual(cluster):
    trees.write(cluster.home() / "audio", {"large": bytes(60 << 20)})
    output = cluster.run(f"{CHECKED}; [[ ! -L $LOCAL_SCRATCH/audio ]]", "--nodes=2")
    assert "audio is not cached on n[1-2]: it takes 71.5 MiB, more than the cache has room for" in output


def test_a_plain_stage_in_replaces_the_link_and_leaves_the_entry_alone(cluster):
    script = f"{STAGE}; scratch stage-in /shared/audio; touch $LOCAL_SCRATCH/audio/mine"
    cluster.run(script, "--nodelist=n1")
    assert read_by(cluster, CHECKED, "--nodelist=n1") == 0


def test_what_a_power_cut_may_have_damaged_is_not_used(cluster):
    cluster.run(STAGE, "--nodelist=n2")
    cluster.crash("n2")
    cluster.boot("n2")
    assert cached(cluster, "n2") == []
    assert read_by(cluster, CHECKED, "--nodelist=n2") == SIZE


def test_named_inputs_a_list_and_an_environment_reach_every_task(cluster):
    files = {"ref/x.bam": "data", "ref/x.bam.bai": "index", "list": "x.bam\r\n"}
    cluster.give(trees.write(cluster.home(), files))
    script = """
        /usr/bin/python3 -m venv --without-pip venv
        printf '#!%s\\nimport sys; print("in", sys.prefix)' ~/venv/bin/python >venv/bin/tool
        chmod +x venv/bin/tool
        scratch run --cache --env venv --in 'BAM=ref/x.bam*' -- srun bash -ec 'cat $(realpath $BAM).bai; tool'
        scratch stage-in --cache --writable --files-from list ref
        scratch stage-in --shard --to shares ref/*
        srun bash -ec 'cd $LOCAL_SCRATCH; echo more >>ref/x.bam; echo has ref/* and $(ls shares | wc -l)'
    """
    output = cluster.run(script, "--nodes=2")
    counts = [output.count(text) for text in ("index", "in /local/cache/alice/", "has ref/x.bam and 1")]
    assert counts == [2, 2, 2], output


def test_run_in_a_salloc_shell_warns_unless_the_command_is_srun(cluster):
    done = cluster.shell("salloc -Q bash -ec 'scratch run -- echo ran; scratch run -- srun true'")
    assert (done.stdout, done.stderr.count("scratch: ")) == ("ran\n", 1)
    assert "it needs srun: scratch run ... -- srun echo" in done.stderr
