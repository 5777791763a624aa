"""Jobs that use containers, or set their own variables, on a cluster that has our hooks."""

import pytest

from tests.rigs.cluster import Cluster, Job
from tests.rigs.installed import CACHE
from tests.rigs.node import HOOKS

pytestmark = pytest.mark.needs("busybox")

APPTAINER = CACHE / "apptainer/bin/apptainer"
IMAGE = """
mkdir -p /opt/box; cd /opt/box
mkdir -p bin dev etc home proc root sys var/tmp; mkdir -m 1777 tmp; touch etc/{hosts,localtime,resolv.conf}
cp $(command -v busybox) bin; for name in sh cat mktemp; do ln -s busybox bin/$name; done
echo root:x:0:0::/root:/bin/sh >etc/passwd; echo root:x:0: >etc/group
chown -hR alice: .
printf '%s\\n' '#!/bin/bash' 'echo export SITE=yes' >/etc/slurm/task-prolog; chmod +x /etc/slurm/task-prolog
"""
# As under pyxis: enroot's mounts, then the TaskProlog in the image, then the task with what that printed.
ENTER = f"""
cp -a /opt/box "$1"; root=$1; shift
grep -hv '^#' /etc/enroot/mounts.d/*.fstab | grep -v "${{HIDE:-^$}}" | while read -r source target _; do
  mkdir -p "$root$target"; mount --rbind "$source" "$root$target"
done
lines=$(PATH=/nowhere /usr/sbin/chroot "$root" {HOOKS}/task-prolog)
eval "$lines"
PATH=/bin /usr/sbin/chroot "$root" sh -c "$1"
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(1, config="jobs:\n  task_prolog: /etc/slurm/task-prolog\n", setup=IMAGE) as running:
        yield running


def test_the_task_prolog_works_in_a_root_that_has_only_busybox_and_our_mounts(cluster):
    (cluster.home() / "enter").write_text(ENTER)
    script = """
        echo staged >$LOCAL_SCRATCH/file
        enter() { srun env -u LOCAL_SCRATCH -u SLURM_TMPDIR -u SITE unshare -Urm bash -e enter "$@"; }
        enter /tmp/one 'cat $LOCAL_SCRATCH/file; made=$(mktemp); echo ${made%/*} ${SITE-no}'
        HIDE=^/local enter /tmp/two 'made=$(mktemp); echo ${made%/*}'
        echo $SLURM_TMPDIR
    """
    staged, seen, hidden, directory = cluster.run(script).splitlines()
    assert (staged, seen, hidden) == ("staged", f"{directory}/.tmp no", "/tmp")


@pytest.mark.skipif(not APPTAINER.exists(), reason="needs Apptainer, which `sudo make test` installs")
def test_apptainer_has_a_usable_tmpdir_and_still_builds(cluster):
    script = f"""
        PATH=$PATH:{APPTAINER.parent}; mkdir own; echo $TMPDIR
        where() {{ dirname "$("$@" /opt/box mktemp)"; }}
        where apptainer exec
        where srun apptainer exec --writable
        APPTAINER_BIND=/opt:/mnt,/local where apptainer exec
        TMPDIR=~/own where apptainer exec
        APPTAINERENV_TMPDIR=~/own where apptainer exec
        printf '%s\\n' 'Bootstrap: localimage' 'From: /opt/box' %post mktemp >def
        apptainer build --ignore-fakeroot-command --sandbox built def &>log || cat log
    """
    ours, *found = cluster.run(script).splitlines()
    assert found == ["/tmp", "/tmp", ours, "/home/alice/own", "/home/alice/own"]


def test_a_site_that_binds_scratch_for_apptainer_keeps_tmpdir_there(cluster):
    cluster.on("n1", "mkdir -p /etc/apptainer; echo 'bind path = /local' >/etc/apptainer/apptainer.conf")
    try:
        assert cluster.run("echo ${APPTAINER_ENV_FILE-none}") == "none\n"
    finally:
        cluster.on("n1", "rm /etc/apptainer/apptainer.conf")


def test_a_step_keeps_the_scripts_values_but_a_job_does_not_keep_its_submitters(cluster):
    script = """
        show() { srun "$@" /bin/sh -c 'echo $TMPDIR $LOCAL_SCRATCH $SITE'; }
        echo $TMPDIR $LOCAL_SCRATCH yes
        TMPDIR=~/tmp LOCAL_SCRATCH=~/mine show
        (unset TMPDIR; show)
        TMPDIR=~/tmp show --export=NONE
    """
    inherited = "TMPDIR=/tmp SLURM_TMPDIR=/local/scratch/alice/999 LOCAL_SCRATCH=/tmp"
    job = Job(
        cluster,
        cluster.shell(f"{inherited} sbatch --parsable", stdin=f"#!/bin/bash{script}").stdout.strip(),
        "alice",
    )
    assert job.wait() == "COMPLETED"
    first, own, *others = job.output.splitlines()
    assert first.startswith("/local/scratch/alice/") and "999" not in first
    assert (own, others) == ("/home/alice/tmp /home/alice/mine yes", [first, first])


@pytest.mark.parametrize("task_prolog", [f"{HOOKS}/task-prolog", "scratch task-prolog"])
def test_the_batch_and_interactive_steps_of_slurm_26_05_are_not_taken_for_srun(cluster, task_prolog):
    for step, is_told in ("-5", True), ("-6", True), ("4294967290", True), ("5", False):
        printed = cluster.on("n1", f"SLURM_JOB_ID=999 SLURM_STEP_ID={step} {task_prolog}").stdout
        assert ("LOCAL_SCRATCH=/nonexistent" in printed) == is_told
        assert ("SITE=yes" in printed) == (task_prolog != "scratch task-prolog")
