"""The first release's packages are installed, upgraded to today's and removed, on a cluster at work."""

import threading
from pathlib import Path

import pytest

from slurm_scratch import __version__
from tests.rigs import first_release, trees
from tests.rigs.cluster import NEEDS, Cluster, wait_until
from tests.rigs.packages import HOME, built

pytestmark = [
    pytest.mark.skipif(not first_release.is_available(), reason=first_release.MISSING),
    pytest.mark.needs(*NEEDS, "dpkg", "rpm"),
]
OLD, NEW = first_release.VERSION, __version__

# The cluster already has its own /etc, /opt, /usr/local and /var/lib. These keep the rest off the machine.
PRIVATE_SYSTEM = """
for top in /usr/bin /usr/share /var/log; do
  mkdir -p "$CLUSTER_DIR/overlay$top"/{upper,work}
  mount -t overlay overlay "$top" \\
    -o "lowerdir=$top,upperdir=$CLUSTER_DIR/overlay$top/upper,workdir=$CLUSTER_DIR/overlay$top/work"
done
"""
RPM = "rpm --dbpath /var/lib/test-rpm --nodeps"
COMMANDS = {
    "deb": ("dpkg --install", "dpkg --remove slurm-scratch"),
    "rpm": (f"{RPM} --upgrade", f"{RPM} --erase slurm-scratch"),
}
WAIT = "echo waiting; until [ -e ~/go ]; do sleep 0.1; done"


class Site:
    def __init__(self, cluster, kind):
        self.cluster, self._kind = cluster, kind

    def install(self, version):
        done = self.cluster.on("login", f"{COMMANDS[self._kind][0]} {getattr(built(version), self._kind)}")
        # rpm succeeds even if the package's script fails.
        found = self.cluster.on("login", "scratch --version", check=False).stdout
        assert found == f"slurm-scratch {version}\n", done.stdout + done.stderr

    def remove(self):
        return self.cluster.on("login", COMMANDS[self._kind][1]).stdout

    def amid_jobs(self, action, script):
        """Short jobs start and end all through the action. Returns what they printed."""
        jobs, done = [], threading.Event()

        def keep_submitting():
            while not done.wait(0.1):
                if len(self.cluster.on("login", "squeue --noheader --user=bob").stdout.splitlines()) < 4:
                    jobs.append(self.cluster.submit(script, user="bob"))

        submitter = threading.Thread(target=keep_submitting)
        submitter.start()
        try:
            wait_until(lambda: jobs and jobs[0].output, "the first job")
            action()
            count = len(jobs)
            wait_until(lambda: len(jobs) > count, "one more job")
        finally:
            done.set()
            submitter.join()
        assert [job.wait() for job in jobs] == ["COMPLETED"] * len(jobs), [job.output for job in jobs]
        assert self.cluster.drained() == ""
        return {job.output for job in jobs}


@pytest.fixture(params=COMMANDS)
def site(request):
    if request.param == "rpm" and not any(Path("/usr/bin").glob("python3.1[12]")):
        pytest.skip("the .rpm is for Python 3.11 and 3.12")
    with Cluster(hooks=False, setup=PRIVATE_SYSTEM, bin=Path("/usr/local/bin")) as cluster:
        yield Site(cluster, request.param)
    assert not list(Path("/usr/bin").glob("slurm-scratch")), "the package reached the machine itself"


def test_installing_upgrading_and_removing_drain_no_node_and_lose_no_data(site):
    cluster = site.cluster
    cluster.on("n1", "mkdir -p /local/scratch; install -d -o alice /local/scratch/alice")
    older = cluster.submit(f"cd /local/scratch/alice; echo older >file; {WAIT}; cat file", "--nodelist=n1")
    older.wait_for("waiting")

    site.install(OLD)
    include = "echo Include /etc/slurm-scratch/slurm.conf >>/etc/slurm/slurm.conf"
    cluster.on("login", f"{include}; scontrol reconfigure")
    wait_until(
        lambda: cluster.run('srun echo "[${LOCAL_SCRATCH-}]"', "-N2").count("[/local") == 2, "the hooks"
    )
    work = f"""srun sh -c 'hostname >"$LOCAL_SCRATCH/out/$(hostname)"'; {WAIT}"""
    (cluster.home() / "work").write_text(work)
    saving = cluster.submit("scratch run --out out:~/results -- bash work", "--nodes=2")
    plain = cluster.submit(f'cd "$LOCAL_SCRATCH"; echo plain >file; {WAIT}; cat "$LOCAL_SCRATCH/file"')
    for job in (saving, plain):
        job.wait_for("waiting")

    printed = site.amid_jobs(lambda: site.install(NEW), 'touch "$LOCAL_SCRATCH/x" && scratch --version')
    assert printed == {f"slurm-scratch {OLD}\n", f"slurm-scratch {NEW}\n"}

    site.amid_jobs(site.remove, "echo ran")
    assert cluster.shell("command -v scratch slurm-scratch", check=False).stdout == ""
    cluster.shell("touch go")
    assert [job.wait() for job in (older, plain, saving)] == ["COMPLETED"] * 3, saving.output
    assert (older.output, plain.output) == ("waiting\nolder\n", "waiting\nplain\n")
    assert trees.read(cluster.home() / "results") == {"n1": "n1\n", "n2": "n2\n"}
    assert cluster.drained() == ""


@pytest.mark.parametrize("site", ["deb"], indirect=True)
def test_a_job_on_nodes_of_which_only_some_are_upgraded_works_or_names_the_node(site):
    cluster = site.cluster
    site.install(OLD)
    cluster.on("n2", f"cp -a {HOME} /tmp/not-upgraded; mount --bind /tmp/not-upgraded {HOME}")
    site.install(NEW)
    cluster.shell("echo 42 >sample")
    job = cluster.submit(WAIT, "--nodes=2")
    job.wait_for("waiting")

    def on(node, command):
        in_job = (
            f"cd /home/alice; export SLURM_JOB_ID={job.id} SLURM_JOB_NODELIST='n[1-2]' LOCAL_SCRATCH=/tmp"
        )
        done = cluster.on(node, f"{in_job}; runuser -u alice -- scratch {command}", check=False)
        return done.returncode, done.stderr

    status, said = on("n1", "stage-in sample")
    assert (
        status == 1 and f"n2: it has slurm-scratch of another release, but this command is {NEW}" in said
    ), said
    # An upgraded node keeps the older release for such agents.
    assert on("n2", "stage-in sample")[0] == 0
    assert [cluster.on(node, "cat /tmp/sample").stdout for node in cluster.nodes] == ["42\n"] * 2
