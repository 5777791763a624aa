"""The hooks on sites that are set up differently, and taking them out again."""

from tests.rigs.cluster import Cluster
from tests.rigs.node import HOOKS

OWN_HOOKS = f"""
scratch install
cd /etc/slurm
printf '%s\\n' '#!/bin/sh' '{HOOKS}/prolog || exit' 'echo prolog >>/home/ran' >prolog
printf '%s\\n' '#!/bin/sh' 'echo epilog >>/home/ran' '{HOOKS}/epilog || exit' >epilog
printf '%s\\n' '#!/bin/sh' 'echo export SITE=yes' >task-prolog
chmod +x prolog epilog task-prolog
"""


def test_beside_a_sites_own_hooks_and_uninstalled_under_a_running_job():
    conf = f"Prolog=/etc/slurm/prolog\nEpilog=/etc/slurm/epilog\nTaskProlog={HOOKS}/task-prolog"
    config = "jobs:\n  task_prolog: /etc/slurm/task-prolog\n"
    with Cluster(1, hooks=False, conf=conf, config=config, setup=OWN_HOOKS) as cluster:
        show = 'echo "$SITE [${LOCAL_SCRATCH-}]"'
        assert cluster.run(show) == "yes [/local/scratch/alice/1]\n"
        assert (cluster.dir / "home/ran").read_text() == "prolog\nepilog\n"

        script = (
            "cd $LOCAL_SCRATCH; echo precious >file; echo started; until [[ -e ~/go ]]; do sleep 0.1; done"
        )
        job = cluster.submit(f"{script}; srun cat file")
        job.wait_for("started")
        assert "hooks that do nothing" in cluster.on("n1", "scratch uninstall").stdout
        (cluster.home() / "go").touch()
        assert (job.wait(), job.output) == ("COMPLETED", "started\nprecious\n")
        assert cluster.run(show) == "yes []\n"
        assert not cluster.drained()


def test_beside_job_container_tmpfs():
    conf = "JobContainerType=job_container/tmpfs\nPrologFlags=Alloc,DeferBatch,Contain"
    setup = "printf 'AutoBasePath=true\\nBasePath=/local/containers\\n' >/etc/slurm/job_container.conf"
    with Cluster(1, conf=conf, setup=setup) as cluster:
        cluster.on("n1", "touch /tmp/outside")
        script = "[[ ! -e /tmp/outside ]]; srun touch $LOCAL_SCRATCH/file; ls -d $LOCAL_SCRATCH/*"
        assert cluster.run(script) == "/local/scratch/alice/1/file\n"
        assert list((cluster.local("n1") / "scratch/alice").iterdir()) == []
        assert not cluster.drained()


def test_a_node_with_no_array_and_then_a_broken_package():
    with Cluster(1, local="none", config="root: /opt/not/yet\n") as cluster:
        assert cluster.run("stat -c '%n %a' $LOCAL_SCRATCH") == "/opt/not/yet/scratch/alice/1 700\n"
        cluster.on("n1", f"mount -t tmpfs tmpfs {cluster.bin}")
        assert cluster.run("echo $LOCAL_SCRATCH").endswith("this job has no directory\n/nonexistent\n")
        assert not cluster.drained()


def test_sizes_are_read_from_slurm_and_a_disk_with_no_quotas_still_runs_jobs():
    config = "quota:\n  enabled: true\n  default: 2G\n  max: 2T\n  fallback: 7G\n  timeout: 3s\n"
    with Cluster(1, config=config, conf="GresTypes=scratch", node="Gres=scratch:8K") as cluster:
        for options, limit in [
            (["--job-name=TresPerNode=gres:scratch:9"], "2 GiB"),
            (["--gres=scratch:100"], "100 GiB"),
            (["--gres=scratch:1K"], "1 TiB"),
            (["--gres=scratch:4K"], "2 TiB"),
        ]:
            (warning,) = cluster.run("srun touch $LOCAL_SCRATCH/file", *options).splitlines()
            assert warning.endswith(f"limit of {limit} is not enforced: /local is not mounted with prjquota")
        assert warning.startswith("scratch: n1: this job asked for 4 TiB of scratch, but the most is 2 TiB")
        cluster.on("login", "kill -STOP $(</run/slurmctld.pid)")
        cluster.on(
            "n1", f"SLURM_JOB_ID=9 SLURM_JOB_USER=bob SLURM_JOB_UID=61002 SLURM_JOB_GID=61002 {HOOKS}/prolog"
        )
        told = cluster.on("n1", f"SLURM_JOB_ID=9 {HOOKS}/task-prolog").stdout
        assert "(squeue gave no answer in 3s), so it has a limit of 7 GiB" in told
