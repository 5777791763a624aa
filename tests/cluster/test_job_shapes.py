"""Every kind of job gets its directory from a real Slurm, and loses it at the end."""

import pytest

from tests.rigs import mpi
from tests.rigs.cluster import Cluster, wait_until

SHOW = 'echo "$SLURMD_NODENAME $(stat -c "%n %U:%G %a" "$LOCAL_SCRATCH") $SLURM_TMPDIR $TMPDIR"'

MPI_PROGRAM = r"""
int main(int argc, char **argv) {
    int rank, written, total;
    char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sprintf(name, "rank%d", rank);
    written = !chdir(getenv("LOCAL_SCRATCH")) && fopen(name, "w");
    MPI_Allreduce(&written, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank) printf("%d ranks wrote\n", total);
    return finalize_together();
}
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    assert not cluster.drained()
    for node in cluster.nodes:
        left = "find /local/scratch/*/ /local/.slurm-scratch/{jobs,trash} /run/slurm-scratch/jobs -mindepth 1"
        wait_until(lambda: not cluster.on(node, left, check=False).stdout, f"{node} to be clean")  # noqa: B023


def shown(node, job, user="alice"):
    directory = f"/local/scratch/{user}/{job}"
    return f"{node} {directory} {user}:{user} 700 {directory} /local/.job/{job}/.tmp"


def finished(job):
    assert job.wait() == "COMPLETED", job.output
    return sorted(job.output.splitlines())


@pytest.mark.parametrize("user", ["alice", "first.last@corp.example"])
def test_each_node_has_a_private_directory(cluster, user):
    job = cluster.submit(f"{SHOW}; srun bash -c 'mktemp >/dev/null; {SHOW}'", "-N2", user=user)
    assert finished(job) == [shown(node, job.id, user) for node in ("n1", "n1", "n2")]


def test_export_none(cluster):
    job = cluster.submit(SHOW, "-wn1", "--export=NONE")
    assert finished(job) == [shown("n1", job.id)]


def test_each_task_of_an_array_has_its_own(cluster):
    script = f'touch "$LOCAL_SCRATCH/mine"; echo $SLURM_JOB_ID; {SHOW}'
    assert cluster.submit(script, "-wn1", "--array=1-6", "--output=array.%a").wait() == "COMPLETED"
    outputs = dict(path.read_text().splitlines() for path in cluster.home().glob("array.*"))
    assert len(outputs) == 6
    assert outputs == {job: shown("n1", job) for job in outputs}


@pytest.mark.needs("mpicc.mpich")
def test_mpi_ranks_write_to_their_own_node(cluster):
    mpi.build(cluster.home() / "ranks", MPI_PROGRAM)
    cluster.give(cluster.home() / "ranks")
    script = """UCX_TLS=tcp mpiexec.mpich -launcher slurm ./ranks
        srun -n2 --ntasks-per-node=1 bash -c 'cd $LOCAL_SCRATCH; echo $SLURMD_NODENAME *'"""
    lines = cluster.run(script, "-N2", "--ntasks-per-node=2").splitlines()
    assert {"4 ranks wrote", "n1 rank0 rank1", "n2 rank2 rank3"} <= set(lines)


def test_heterogeneous_components_use_the_leaders_id(cluster):
    job = cluster.submit(f"srun bash -c '{SHOW}' : bash -c '{SHOW}'", "-wn1", ":", "-wn2")
    assert [line for line in finished(job) if "scratch" in line] == [
        shown("n1", job.id),
        shown("n2", job.id),
    ]


def test_salloc(cluster):
    output = cluster.shell(f"salloc -Q -N2 bash -c 'echo $SLURM_JOB_ID; srun bash' <<<'{SHOW}'").stdout
    job, *lines = output.splitlines()
    assert sorted(lines) == [shown("n1", job), shown("n2", job)]


def test_a_requeued_job_starts_empty(cluster):
    script = """echo "attempt ${SLURM_RESTART_COUNT:-0} finds [$(ls "$LOCAL_SCRATCH")]"
        touch "$LOCAL_SCRATCH/old" && echo written; [[ $SLURM_RESTART_COUNT ]] || sleep 300"""
    job = cluster.submit(script, "-wn1", "--requeue")
    job.wait_for("written")
    cluster.on("login", f"scontrol requeue {job.id}")
    job.restart()
    assert "attempt 1 finds []" in finished(job)
    assert job.output.count("written") == 2


def test_a_cancelled_job(cluster):
    job = cluster.submit("srun bash -c 'touch $LOCAL_SCRATCH/file && echo written; sleep 300'", "-N2")
    job.wait_for("written\nwritten")
    cluster.shell(f"scancel {job.id}")
    assert job.wait() == "CANCELLED"


def test_a_job_that_times_out(cluster):
    job = cluster.submit("touch $LOCAL_SCRATCH/file && echo written; sleep 300", "-wn1", "--time=1")
    job.wait_for("written")
    cluster.on("login", f"scontrol update job={job.id} EndTime=now+2")
    assert job.wait() == "TIMEOUT"


def test_a_job_submitted_from_a_job_gets_its_own(cluster):
    child = cluster.run(f"sbatch --parsable -wn2 --output=child --wrap '{SHOW}'", "-wn1").strip()
    wait_until(lambda: not cluster.shell("squeue --noheader").stdout, "the child to end")
    assert (cluster.home() / "child").read_text() == shown("n2", child) + "\n"
    assert not (cluster.local("n2") / "scratch/alice" / str(int(child) - 1)).exists()


def test_a_job_outlives_its_users_other_jobs_and_sweeps_and_is_closed_to_others(cluster):
    script = """cd $LOCAL_SCRATCH; echo precious | tee file ../beside >/dev/null; echo written
        until [[ -e ~/go ]]; do sleep 0.1; done; cat file ../beside"""
    job = cluster.submit(script, "-wn1")
    job.wait_for("written")
    cluster.run("touch $LOCAL_SCRATCH/file", "-wn1")
    cluster.on("n1", "scratch sweep")
    assert "Permission denied" in cluster.run(f"! cat /local/scratch/alice/{job.id}/file", "-wn1", user="bob")
    (cluster.home() / "go").touch()
    assert finished(job) == ["precious", "precious", "written"]


def test_a_login_shell_finds_its_users_job(cluster):
    def login(user, variables=""):
        become = f"setpriv --reuid={user} --regid={user} --clear-groups env -i {variables}"
        return cluster.on("n1", f"{become} /bin/sh -lc 'echo $LOCAL_SCRATCH $TMPDIR'").stdout.split()

    first = cluster.submit("echo started; sleep 300", "-wn1")
    first.wait_for("started")
    directory = f"/local/scratch/alice/{first.id}"
    assert (login("alice"), login("bob")) == ([directory], [])
    second = cluster.submit("echo started; sleep 300", "-wn1")
    second.wait_for("started")
    assert login("alice") == []
    assert login("alice", f"SLURM_JOB_ID={first.id}") == [directory, f"/local/.job/{first.id}/.tmp"]
    cluster.shell(f"scancel {first.id} {second.id}")


def test_requeued_jobs_get_their_prolog_on_a_busy_node():
    """Other jobs keep slurmd from forgetting the first attempt in time, unless the epilog pauses."""
    script = 'test -d "$LOCAL_SCRATCH" || exit; [[ $SLURM_RESTART_COUNT ]] || { echo running; sleep 300; }'
    with Cluster(1, conf="AuthInfo=cred_expire=5") as cluster:
        jobs = [cluster.submit(script, "--requeue") for _ in range(6)]
        cluster.submit("while srun true; do :; done")
        for job in jobs:
            job.wait_for("running")
        for job in jobs:
            cluster.on("login", f"scontrol requeue {job.id}")
            wait_until(lambda job=job: job.field("JobState") != "COMPLETING", "the epilog")
        assert [job.wait() for job in jobs] == ["COMPLETED"] * len(jobs)
