"""`pip install -U` from the real first release, on a cluster that is at work."""

import json
import re

import pytest

from slurm_scratch import __version__
from tests.fixtures import record
from tests.rigs import first_release, installed, trees
from tests.rigs.cluster import NEEDS, Cluster

pytestmark = [
    pytest.mark.skipif(not first_release.is_available(), reason=first_release.MISSING),
    pytest.mark.needs(*NEEDS),
]

RESULTS = {"from-n1": "n1\n", "from-n2": "n2\n"}
# The running job goes on, with today's commands, in the directory that the older prolog made.
AFTERWARDS = """
scratch --version
srun cat "$(scratch stage-in ~/dataset)/labels"
scratch stage-out out ~/runs/afterwards
"""
CACHED = "/local/cache/alice/*/data/dataset/labels"


def rescued(job):
    return {f"rescued-{job.id}.0/{node}/from-{node}": f"{node}\n" for node in ("n1", "n2")}


def sweep(cluster):
    for node in cluster.nodes:
        cluster.on(node, "scratch sweep")
    record.settle(cluster)


def parked(cluster):
    found = (json.loads(cluster.on(node, "scratch status --json").stdout) for node in cluster.nodes)
    return [item["job"] for status in found for item in status["nodes"][0]["parked"]]


def test_an_upgrade_keeps_the_running_job_parked_results_the_cache_and_dest():
    site = first_release.new_environment()
    with Cluster(bin=site / "bin", config=record.config()) as cluster:
        jobs, runs = record.use(cluster, AFTERWARDS), cluster.home() / "runs"
        inodes = [cluster.on(node, f"stat -c %i {CACHED}").stdout for node in cluster.nodes]

        first_release.upgrade(site)
        cluster.on("login", "scratch install")
        assert (cluster.dir / "overlay/etc/upper/slurm-scratch/config.yaml").read_text() == record.config()
        sweep(cluster)
        assert parked(cluster) == [jobs.parked.id] * 2

        cluster.shell("touch go")
        assert jobs.running.wait() == "COMPLETED", jobs.running.output
        assert f"slurm-scratch {__version__}\n" in jobs.running.output
        assert jobs.running.output.count(record.DATASET["labels"]) == 2
        assert trees.read_dest(runs / "running") == trees.read_dest(runs / "afterwards") == RESULTS

        cluster.shell("chmod 755 runs/parked")
        sweep(cluster)
        assert (record.results(runs / "parked"), parked(cluster)) == (rescued(jobs.parked), [])

        script = """
            srun --label stat -c %i "$(scratch stage-in --cache ~/dataset)/labels" | sort | cut -c4- >inodes
            scratch run --resume --out ckpt:~/runs/resumable --out out:~/runs/parked -- \\
                srun sh -c 'cp -r "$LOCAL_SCRATCH" "found-$(hostname)"'
        """
        cluster.run(script, "--nodes=2")
        assert (cluster.home() / "inodes").read_text() == "".join(inodes), "the cache was filled again"
        for node in cluster.nodes:
            assert trees.read(cluster.home() / f"found-{node}/ckpt") == record.RESUMED
            assert trees.read(cluster.home() / f"found-{node}/out") == RESULTS
            assert not list(cluster.local(node).glob("scratch/alice/*"))
        assert cluster.drained() == ""


def test_going_back_deletes_no_results_that_today_parked():
    site = installed.new_environment(installed.wheel())
    with Cluster(1, bin=site / "bin") as cluster:
        command = "sh -c 'echo 42 >\"$LOCAL_SCRATCH/out/answer\"; chmod 555 dest'"
        job = cluster.submit(f"scratch run --out out:~/dest -- {command}")
        job.wait_for("could not rescue")
        record.settle(cluster)
        for wheel in installed.wheel(first_release.source()), installed.wheel():
            installed.pip_install(site, wheel)
            sweep(cluster)
        assert parked(cluster) == [job.id]
        cluster.shell("chmod 755 dest")
        sweep(cluster)
        cluster.run("scratch run --resume --out out:~/dest -- cp -r $LOCAL_SCRATCH/out found")
        assert trees.read(cluster.home() / "found") == {"answer": "42\n"}


@pytest.mark.needs("fio")
def test_a_node_with_an_older_release_is_named_and_nothing_hangs():
    older = "n2"
    commands = [
        "stage-in sample",
        "stage-out . ~/saved",
        "run --out out:~/saved -- touch started",
        "status",
        "bench --all-nodes --workers=1 --files=1 --file-size=1M --runtime=0.1s --ramp=0 --buffered .",
    ]
    with Cluster() as cluster:
        cluster.on(older, f"mount --bind {first_release.environment()}/lib {cluster.bin.parent}/lib")
        own_hooks = "cp -a /etc/slurm-scratch /run/etc; mount --bind /run/etc /etc/slurm-scratch"
        cluster.on(older, f"{own_hooks}; scratch install")
        cluster.shell("echo 42 >sample")
        script = "".join(f"scratch {line} >>out 2>{n}.err && exit 1\n" for n, line in enumerate(commands))
        cluster.run(script + "true", "--nodes=2")
        for number, command in enumerate(commands):
            said = (cluster.home() / f"{number}.err").read_text()
            error = f"^scratch: n2: it has slurm-scratch .*, but this command is {__version__}\\b"
            assert re.search(error, said, re.M) and "Traceback" not in said, f"{command}: {said}"
        assert (cluster.home() / "out").read_text() == ""
        assert not (cluster.home() / "started").exists()
        record.settle(cluster)
        assert (cluster.processes(), cluster.drained()) == ([], "")
