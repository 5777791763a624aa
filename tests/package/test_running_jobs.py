"""The packages are installed, upgraded and removed on a cluster that is at work."""

import threading
from pathlib import Path

import pytest

from slurm_scratch import __version__
from tests.rigs import trees
from tests.rigs.cluster import NEEDS, Cluster, wait_until
from tests.rigs.packages import HOME, built

pytestmark = pytest.mark.needs(*NEEDS, "dpkg", "rpm")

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

    def install(self, version=__version__):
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

    site.install()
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

    printed = site.amid_jobs(lambda: site.install("99.0"), 'touch "$LOCAL_SCRATCH/x" && scratch --version')
    assert printed == {f"slurm-scratch {__version__}\n", "slurm-scratch 99.0\n"}

    site.amid_jobs(site.remove, "echo ran")
    assert cluster.shell("command -v scratch slurm-scratch", check=False).stdout == ""
    cluster.shell("touch go")
    assert [job.wait() for job in (older, plain, saving)] == ["COMPLETED"] * 3, saving.output
    assert (older.output, plain.output) == ("waiting\nolder\n", "waiting\nplain\n")
    assert trees.read(cluster.home() / "results") == {"n1": "n1\n", "n2": "n2\n"}
    assert cluster.drained() == ""


@pytest.mark.parametrize("site", ["deb"], indirect=True)
def test_a_job_can_span_nodes_of_which_only_some_are_upgraded(site):
    cluster = site.cluster
    site.install()
    cluster.on("n2", f"cp -a {HOME} /tmp/not-upgraded; mount --bind /tmp/not-upgraded {HOME}")
    site.install("99.0")
    cluster.shell("echo 42 >sample")
    script = """
        export LOCAL_SCRATCH=/tmp
        srun scratch --version | sort
        srun cat "$(scratch stage-in sample 2>>errors)" || cat errors
    """
    assert cluster.run(script, "--nodes=2") == f"slurm-scratch {__version__}\nslurm-scratch 99.0\n42\n42\n"
