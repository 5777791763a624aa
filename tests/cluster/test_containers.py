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
  [[ -e $source ]] || continue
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
        echo $TMPDIR
    """
    staged, seen, hidden, tmp = cluster.run(script).splitlines()
    assert (staged, seen, hidden) == ("staged", f"{tmp} no", "/tmp")


def test_a_container_follows_the_directory_to_the_path_that_a_resume_gives_it(cluster):
    (cluster.home() / "enter").write_text(ENTER)
    script = """
        scratch run --resume --out o:~/contained -- srun unshare -Urm bash -e enter /tmp/three \\
            'mktemp >$LOCAL_SCRATCH/o/temporary && echo $LOCAL_SCRATCH >$LOCAL_SCRATCH/o/path'
    """
    cluster.run(script)
    assert (cluster.home() / "contained/path").read_text().startswith("/local/scratch/alice/at-")
    assert (cluster.home() / "contained/temporary").read_text().startswith("/local/.job/")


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
        apptainer exec /opt/box sh -c 'echo $TORCHINDUCTOR_CACHE_DIR'
        printf '%s\\n' 'Bootstrap: localimage' 'From: /opt/box' %post mktemp >def
        apptainer build --ignore-fakeroot-command --sandbox built def &>log || cat log
    """
    ours, *found, kernels = cluster.run(script).splitlines()
    assert kernels == "/tmp/torchinductor_alice"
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
    assert first == f"/local/.job/{job.id}/.tmp /local/scratch/alice/{job.id} yes"
    assert (own, others) == ("/home/alice/tmp /home/alice/mine yes", [first, first])


@pytest.mark.parametrize("task_prolog", [f"{HOOKS}/task-prolog", "scratch task-prolog"])
def test_the_batch_and_interactive_steps_of_slurm_26_05_are_not_taken_for_srun(cluster, task_prolog):
    for step, is_told in ("-5", True), ("-6", True), ("4294967290", True), ("5", False):
        printed = cluster.on("n1", f"SLURM_JOB_ID=999 SLURM_STEP_ID={step} {task_prolog}").stdout
        assert ("LOCAL_SCRATCH=/nonexistent" in printed) == is_told
        assert ("SITE=yes" in printed) == (task_prolog != "scratch task-prolog")


@pytest.mark.parametrize("export", ["ALL,X=1", "NONE"])
def test_a_job_has_its_own_directory_though_slurmd_has_read_the_profile(cluster, export):
    """Ours sets the variables first. Then come the site's profile, and the submitter's values."""
    cluster.on("n1", "echo 'export LOCAL_SCRATCH=/scratch/site' >/etc/profile.d/zz-site.sh")
    script = "#!/bin/bash\necho $LOCAL_SCRATCH; /usr/bin/srun --export=ALL printenv LOCAL_SCRATCH\n"
    script += "LOCAL_SCRATCH=/mine /usr/bin/srun --export=ALL printenv LOCAL_SCRATCH"
    # The step's id is what a job inherits if it is submitted from `srun --pty`.
    submit = f"SLURM_STEP_ID=0 LOCAL_SCRATCH=/scratch/local sbatch --parsable --export={export}"
    try:
        job = Job(cluster, cluster.shell(submit, stdin=script).stdout.strip(), "alice")
        assert job.wait() == "COMPLETED"
    finally:
        cluster.on("n1", "rm /etc/profile.d/zz-site.sh")
    assert job.output.split() == [f"/local/scratch/alice/{job.id}"] * 2 + ["/mine"]


@pytest.mark.parametrize("profile", ["/etc/profile.d/a.sh", "/etc/profile.d/z.sh", "/home/alice/.profile"])
def test_a_login_shell_in_a_job_keeps_the_jobs_directory_whatever_a_profile_sets(cluster, profile):
    cluster.on("n1", f"echo 'export LOCAL_SCRATCH=/var/tmp' >{profile}")
    script = """#!/bin/bash -l
        echo $LOCAL_SCRATCH; trap -p; srun bash -lc 'echo $LOCAL_SCRATCH'
        export LOCAL_SCRATCH=/mine; printenv LOCAL_SCRATCH; bash -lc 'echo $LOCAL_SCRATCH'
    """
    try:
        job = Job(cluster, cluster.shell("sbatch --parsable", stdin=script).stdout.strip(), "alice")
        assert job.wait() == "COMPLETED"
    finally:
        cluster.on("n1", f"rm {profile}")
    assert job.output.split() == [f"/local/scratch/alice/{job.id}"] * 2 + ["/mine"] * 2


def test_keeping_the_jobs_directory_changes_nothing_else_in_a_login_shell(cluster):
    site, own, show = "/etc/profile.d/z.sh", "/home/alice/.profile", "echo $LOCAL_SCRATCH"
    cases = [
        (own, "mkdir -p /tmp/made && cd $_", "bash -lc pwd", "/tmp/made"),
        (own, "readonly LOCAL_SCRATCH=/fixed", f"bash -eulc '{show}'", "/fixed"),
        (own, "", f"bash -c 'LOCAL_SCRATCH=/mine; . /etc/profile; {show}'", "/mine"),
        (own, "", f"bash -lc 'LOCAL_SCRATCH=/mine; . /etc/profile; {show}'", "/mine"),
        ("/etc/profile.d/a.sh", "trap : DEBUG", "bash -lc 'trap -p'", "trap -- ':' DEBUG"),
        (site, "export LOCAL_SCRATCH=/site", f"bash -lc '({show})'", "JOB"),
        (site, "export LOCAL_SCRATCH=/site", "bash -lc 'for d in $LOCAL_SCRATCH; do echo $d; done'", "JOB"),
    ]
    seen = []
    for profile, text, command, _ in cases:
        cluster.on("n1", f"cat >{profile}", stdin=text)
        try:
            line = f'{command} 2>&1 | sed "s|$SLURM_TMPDIR|JOB|"'
            seen.append(cluster.shell("srun bash", stdin=line).stdout.strip())
        finally:
            cluster.on("n1", f"rm {profile}")
    assert seen == [expected for *_, expected in cases]


def test_a_job_stages_into_a_directory_of_its_users_but_not_into_a_shared_one(cluster):
    script = """
        echo secret >data; mkdir /tmp/own
        LOCAL_SCRATCH=/tmp/own scratch stage-in data 2>/dev/null
        LOCAL_SCRATCH=/tmp scratch stage-in data || ls /tmp/data 2>/dev/null || echo refused
    """
    own, error, _, refused = cluster.run(script).splitlines()
    assert (own, refused) == ("/tmp/own/data", "refused")
    assert "LOCAL_SCRATCH is /tmp, which is not yours" in error


def test_a_submitted_tmpdir_is_kept_only_if_it_is_the_users_own_and_elsewhere(cluster):
    script = f"""
        own=(~/tmp ~/04182/alice/.tmp ~/1234567/.tmp) others=($SLURM_TMPDIR/../beside ~/old/.job/5/.tmp)
        mkdir -p ${{own[@]}} ${{others[@]}} /tmp/mine; ln -sfn /tmp/mine ~/link
        for given in ${{own[@]}} ${{others[@]}} ~/missing /var/tmp /tmp/mine ~/link; do
            TMPDIR=$given {HOOKS}/task-prolog | grep -c '^export TMPDIR=' || :
        done
    """
    assert "".join(cluster.run(script).split()) == "000111111"
    kept = cluster.run("echo $TMPDIR; srun printenv TMPDIR", "--export=ALL,TMPDIR=/home/alice/tmp")
    assert kept == "/home/alice/tmp\n" * 2


@pytest.mark.parametrize("root", ["/local", "/local/a/rather/long/root"])
def test_tmpdir_is_short_enough_for_rays_sockets_whoever_the_user(cluster, root):
    user, config = "first.last@corp.example", "/etc/slurm-scratch/config.yaml"
    cluster.on("n1", f"mkdir -p {root}; echo 'root: {root}' >>{config}")
    script = """
        python -c 'import os, socket
socket.socket(socket.AF_UNIX).bind(os.environ["TMPDIR"] + "/" + "s" * 75)'
        echo $TMPDIR; realpath $TMPDIR; stat -c '%a %U' $TMPDIR; rm -r $TMPDIR
    """
    try:
        tmp, real, mode = cluster.run(script, user=user).splitlines()
    finally:
        cluster.on("n1", f"sed -i /^root:/d {config}")
    job = tmp.split("/")[-2]
    assert (len(tmp) <= 31, real, mode) == (True, f"{root}/scratch/{user}/{job}/.tmp", f"700 {user}")
    assert cluster.on("n1", f"test -L {tmp.removesuffix('/.tmp')}", check=False).returncode == 1


def test_inductor_keeps_its_kernels_in_the_users_cache_unless_told_otherwise(cluster):
    show = "printenv TORCHINDUCTOR_CACHE_DIR"
    shown = cluster.run(f"{show}; TORCHINDUCTOR_CACHE_DIR=/mine srun {show}")
    assert shown == "/local/cache/alice/kernels-inductor\n/mine\n"
