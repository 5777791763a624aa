"""The hooks on sites that are set up differently, and taking them out again."""

import re
import time

import pytest

from tests.rigs.cluster import Cluster, wait_until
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
        assert cluster.run(show) == "yes [/nonexistent]\n"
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
    with Cluster(1, local="none", config="root: /opt/not/yet\n", setup="mkdir -p /opt/not/empty") as cluster:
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


SKIPPING_HOOKS = f"""
scratch install --no-task-prolog
for hook in prolog epilog; do
  printf '%s\\n' '#!/bin/sh' "[ ! -e /home/skip-$hook ] || exit 0" {HOOKS}/$hook >/etc/slurm/$hook
  chmod +x /etc/slurm/$hook
done
"""


def test_with_no_task_prolog_and_a_sites_scripts_that_sometimes_skip_ours():
    conf = "Prolog=/etc/slurm/prolog\nEpilog=/etc/slurm/epilog\nPrologFlags=Alloc,DeferBatch"
    with Cluster(2, hooks=False, conf=conf, setup=SKIPPING_HOOKS) as cluster:

        def check():
            return cluster.on("n1", "scratch check --timeout 30", check=False).stdout

        script = """
            echo [${LOCAL_SCRATCH-}]; scratch path; echo data >in
            scratch run --in in --out out:saved 2>log -- \\
                srun sh -c 'cp $SCRATCH_IN $LOCAL_SCRATCH/out/$SLURM_NODEID'
            cat saved/[01]
        """
        assert cluster.run(script, "--nodes=2") == "[]\n/local/scratch/alice/1\ndata\ndata\n"
        assert check() == ""

        cluster.on("n1", "touch /home/skip-epilog")
        cluster.run("true", "--nodelist=n1")
        assert "/etc/slurm/epilog did not run our epilog for job 2" in check()
        cluster.on("n1", "scratch sweep")
        assert "/etc/slurm/epilog did not run our epilog for job 2" in check()
        cluster.on("n1", "mv /home/skip-{epilog,prolog}; touch /etc/slurm/epilog")
        assert check() == ""
        # A process's start is known only to the second.
        cluster.on("n1", "touch --date='1 minute ago' /etc/slurm/prolog /run/slurm-scratch/jobs")
        cluster.submit("echo started; sleep 600", "--nodelist=n1").wait_for("started")
        assert "/etc/slurm/prolog did not run our prolog for job 3" in check()

        tmp_fs = cluster.on("n1", "scratch slurm-conf").stdout.split()[0].removeprefix("TmpFS=")
        cluster.shell(f"srun --nodelist=n1 sh -ec 'cd {tmp_fs}; touch .Xauthority-1; mkdir hoard'")
        assert "hoard" in cluster.on("n1", f"scratch sweep; ls {tmp_fs}").stdout, "job 3 may be using it"
        cluster.shell("scancel 3")
        sweep = f"scratch sweep >/dev/null; ls -A {tmp_fs}"
        wait_until(lambda: cluster.on("n1", sweep).stdout == ".Xauthority-1\n", "a sweep")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, config="root: /local/disk\n") as running:
        yield running


def test_a_typo_in_the_config_does_not_cost_a_running_job_its_results(cluster):
    script = "srun sh -c 'echo a >$LOCAL_SCRATCH/file'; echo started; until [[ -e go ]]; do sleep 0.1; done"
    job = cluster.submit(f"{script}; env -u LOCAL_SCRATCH scratch stage-out file ~/kept/", "--nodes=2")
    job.wait_for("started")
    cluster.on("n1", "echo 'rescu: {}' >>/etc/slurm-scratch/config.yaml")
    try:
        (cluster.home() / "go").touch()
        assert job.wait() == "COMPLETED", job.output
        assert "unknown key" in cluster.on("n1", "SLURM_JOB_ID=1 scratch check", check=False).stdout
    finally:
        cluster.on("n1", "sed -i /^rescu:/d /etc/slurm-scratch/config.yaml")
    assert "unknown key 'rescu'; using the last valid config" in job.output
    assert (cluster.home() / "kept/file").read_text() == "a\n"


def test_steps_reach_a_cluster_that_is_not_the_login_hosts_own(cluster):
    script = """
        sed 's/^ClusterName=.*/ClusterName=other\\nSlurmctldPort=7999/' /etc/slurm/slurm.conf >other.conf
        echo far >input; export SLURM_CONF=~/other.conf SLURM_WORKING_CLUSTER
        scratch stage-in input 2>log || cat log
    """
    # slurmctld gave batch scripts that variable, as `salloc -M` sets it, until 23.11.
    output = cluster.run(f"[[ ${{SLURM_WORKING_CLUSTER-}} ]] || {{ echo unset; exit; }}{script}", "--nodes=2")
    if output == "unset\n":
        pytest.skip("this Slurm sets SLURM_WORKING_CLUSTER only with slurmdbd")
    assert re.fullmatch(r"/local/disk/scratch/alice/[0-9]+/input\n", output)


def test_tasks_keep_the_variables_of_run_under_any_export(cluster):
    (cluster.home() / "run.py").write_text(
        "import os, sys\nfrom slurm_scratch.slurm import command\n"
        "given = {'LOCAL_SCRATCH': os.environ['LOCAL_SCRATCH'], 'DATA': 'a, b', 'PATH': '/env:/usr/bin'}\n"
        "os.execvpe(sys.argv[1], sys.argv[1:], command.environment(given))"
    )
    show = "/bin/sh -c 'echo $DATA $PATH ${OTHER-}'"
    script = f"""
        export OTHER=other; run() {{ {cluster.bin}/python run.py "$@"; }}
        run srun {show}
        run srun --export=NONE {show}
        run env DATA=changed srun {show}
    """
    assert cluster.run(script, "--export=NONE") == "a, b /env:/usr/bin\n" * 2 + "changed /env:/usr/bin\n"


def test_a_job_that_renames_its_directory_keeps_it_on_every_node_and_loses_it_at_the_end(cluster):
    script = """
        own=$SLURM_TMPDIR real=${SLURM_TMPDIR%/*}/at-runs-5f2c; echo data >in
        srun sh -c "mv $own $real; ln -s ${real##*/} $own"
        scratch stage-in in 2>/dev/null; srun cat $real/in
        show='echo $SLURM_TMPDIR $(scratch path) $(realpath $TMPDIR)'
        SLURM_TMPDIR=$real LOCAL_SCRATCH=$real srun sh -c "$show"
        echo started; until [[ -e ~/end ]]; do sleep 0.1; done; srun cat $real/in
    """
    job = cluster.submit(f"set -e{script}", "--nodes=2")
    job.wait_for("started", 30)
    cluster.on("n2", "scratch sweep")
    cluster.shell("touch end")
    assert job.wait() == "COMPLETED", job.output
    real = "/local/disk/scratch/alice/at-runs-5f2c"
    expected = ["data"] * 2 + [f"{real} {real} {real}/.tmp"] * 2 + ["started"] + ["data"] * 2
    assert job.output.splitlines()[1:] == expected
    for node in cluster.nodes:
        assert list((cluster.local(node) / "disk/scratch/alice").iterdir()) == []


def test_nodes_that_share_a_root_run_jobs_but_refuse_to_stage():
    with Cluster(2, local="none") as cluster:
        for _ in range(3):
            assert cluster.run("srun touch $TMPDIR/file", "--nodes=2") == ""
        commands = "scratch stage-in in", "scratch run --out out:r/%N true"
        output = cluster.run("echo a >in" + "".join(f"; {line} || echo refused" for line in commands), "-N2")
        assert (output.count("n1 shares /local with n2"), output.count("refused\n")) == (2, 2), output
        assert cluster.run("scratch path").startswith("/local/scratch/alice/")
        assert (cluster.drained(), (cluster.home() / "r").exists()) == ("", False)


SUSPENDS = """
SuspendProgram=/etc/slurm/suspend
ResumeProgram=/bin/true
SuspendTime=600
SuspendExcNodes=n2
PrologEpilogTimeout=32
"""
SUSPEND = "printf '#!/bin/sh\\necho $1 >>/home/suspended' >/etc/slurm/suspend; chmod +x /etc/slurm/suspend"
UNSAVED = "scratch run --out out:~/{0}/r -- sh -c 'echo 42 >$LOCAL_SCRATCH/out/answer; chmod -R a-w ~/{0}'"


def test_the_epilog_holds_only_a_node_that_slurm_may_power_off_and_not_until_it_drains():
    with Cluster(2, conf=SUSPENDS, setup=SUSPEND, config="rescue:\n  retry: 2s\n") as cluster:
        cluster.shell("mkdir stays-on mended lost")
        places = {"stays-on": "n2", "mended": "n1", "lost": "n1"}
        stays_on, mended, lost = (cluster.submit(UNSAVED.format(d), f"-w{n}") for d, n in places.items())
        for job in mended, lost:
            job.wait_for("Slurm may power n1 off, so it is kept on until", 40)
        assert (stays_on.wait(), lost.field("JobState")) == ("FAILED", "COMPLETING")
        cluster.on("login", "scontrol update node=n1 state=power_down")
        cluster.shell("chmod -R u+w mended")
        mended.wait()
        assert [path.read_text() for path in (cluster.home() / "mended").rglob("answer")] == ["42\n"]
        assert (lost.field("JobState"), (cluster.dir / "home/suspended").exists()) == ("COMPLETING", False)
        lost.wait()
        wait_until((cluster.dir / "home/suspended").exists, "Slurm to power n1 off", 40)
        assert "pilog" not in cluster.drained() and "may power" not in stays_on.output


@pytest.fixture(scope="module")
def saving_power():
    conf = "SuspendProgram=/etc/slurm/suspend\nResumeProgram=/bin/true\nSuspendTime=8\n"
    conf += "SlurmctldParameters=power_save_interval=1,power_save_min_interval=0"
    with Cluster(1, conf=conf, setup=SUSPEND, config="rescue:\n  retry: 2s\n") as running:
        running.shell("salloc --no-shell", "bob")  # The node is not idle until a test ends this.
        yield running


def test_an_epilog_that_cannot_have_the_lock_holds_the_node_all_the_same(saving_power):
    cluster = saving_power
    cluster.shell("mkdir locked")
    job = cluster.submit(UNSAVED.format("locked") + "; echo ended; until [ -e end ]; do sleep 0.1; done")
    job.wait_for("ended")
    lock = "exec 7</run/slurm-scratch/locks/jobs; flock 7"
    cluster.on("n1", f"{lock}; (until [ -e /home/unlock ]; do sleep 0.1; done) &>/dev/null &")
    cluster.shell("touch end; chmod -R u+w locked")
    wait_until(lambda: cluster.pids("n1", "rescue[.]hold", "root"), "the epilog to give up its wait", 50)
    cluster.on("n1", "touch /home/unlock")
    job.wait()
    assert [path.read_text() for path in (cluster.home() / "locked").rglob("answer")] == ["42\n"]


def test_a_node_is_kept_on_for_results_that_a_sweep_parks_after_a_crash(saving_power):
    cluster, suspended = saving_power, saving_power.dir / "home/suspended"
    cluster.shell("mkdir crashed")
    job = cluster.submit(UNSAVED.format("crashed")[:-1] + "; echo written; sleep 300'", "--no-requeue")
    job.wait_for("written")
    cluster.crash("n1")
    # Slurm runs an epilog only if the node is back before it has given up on the job.
    cluster.on("n1", f"mount --bind /bin/true {HOOKS}/epilog")
    cluster.boot("n1")
    cluster.on("n1", "scratch sweep")
    job.wait_for("Slurm may power n1 off, so it is kept on until", 40)
    cluster.on("login", "scancel --partition=all")
    wait_until(lambda: not cluster.on("login", "squeue --noheader").stdout, "the node to be idle", 40)
    if " 22." not in cluster.on("login", "sinfo --version").stdout:
        cluster.on("login", "scontrol update node=n1 state=down reason=crashed")
    time.sleep(11)  # Longer than SuspendTime.
    assert not suspended.exists()
    cluster.shell("chmod -R u+w crashed")
    wait_until(suspended.exists, "Slurm to power n1 off", 60)
    assert [path.read_text() for path in (cluster.home() / "crashed").rglob("answer")] == ["42\n"]
    assert not re.search("SuspendExcNodes.*n1", cluster.on("login", "scontrol show config").stdout)
