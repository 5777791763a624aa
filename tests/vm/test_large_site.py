"""A node as large sites run it: with cgroups, job_container/tmpfs, and reports over NFS with root_squash.

The tests run in order.
"""

import pytest

from tests.rigs.vm import Disk, Guest

CGROUPS = """ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/cgroup
KillWait=120
"""
# Its handler takes a while and prints, and a second signal would show as a second line.
TRAIN = """#!/bin/bash
cd $LOCAL_SCRATCH/ckpt
trap 'sleep 3; echo TERM >>log; echo handled; ended=1' TERM
echo started >log; touch ~/$SLURM_JOB_ID.ready
until [[ $ended ]]; do sleep 1; done
"""
RUN = "scratch run --out ckpt:~/%j --"
STARTED, HANDLED = ["started"], ["started", "TERM"]
WARNING = "train will be killed with no chance to handle TERM"
# The job's script, what ends it, and what train's log should hold at DEST.
JOBS = {
    "exec, a script": (f"exec {RUN} bash -c 'train; true'", "scancel", HANDLED),
    "exec, srun": (f"exec {RUN} srun train", "scontrol requeuehold", HANDLED),
    "exec, srun, --signal=B:TERM": (f"exec {RUN} srun train", "scancel --batch --signal=TERM", HANDLED),
    "exec, srun in a script": (f"exec {RUN} bash -c 'srun train; true'", "scancel", HANDLED),
    "trap": (f"trap 'kill $!' TERM; {RUN} train & wait $! || wait $!", "scancel", HANDLED),
    "srun": (f"{RUN} srun train", "scancel", HANDLED),
    "neither": (f"{RUN} train", "scancel", STARTED),
}

EXPORT = "exportfs -o rw,root_squash,no_subtree_check,fsid=0,insecure 127.0.0.1:/srv/export"
SERVE = f"""
mkdir -p /srv/export /shared; install -d -m 700 -o nobody /srv/export/fleet
modprobe nfsd; mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
{EXPORT}
setsid rpc.mountd --no-nfs-version 3 </dev/null &>/dev/null
rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 10 2
mount -t nfs4 -o hard,timeo=20 127.0.0.1:/ /shared
"""
WRITERS = "pgrep --count --full 'admin[.]fleet[.]publish'"


@pytest.fixture(scope="module")
def guest():
    with Guest(Disk("A")) as guest:
        guest.configure("disks: {wait: 0}")
        guest.write("/etc/slurm/cgroup.conf", "ConstrainRAMSpace=yes\n")
        guest.write("/usr/local/bin/train", TRAIN)
        guest.write("/etc/slurm/job_container.conf", "AutoBasePath=true\nBasePath=/local/containers\n")
        guest.install()
        guest.run(f"chmod +x /usr/local/bin/train; scratch provision\n{SERVE}")
        guest.start_slurm(CGROUPS)
        yield guest


@pytest.fixture(scope="module")
def ended(guest):
    """The jobs run side by side, since each spends most of its time waiting."""
    submit = "sbatch --parsable --mem=128M --output=%j.out"
    lines = (f"{submit} <<'END'\n#!/bin/bash\n{script}\nEND" for script, _, _ in JOBS.values())
    ids = dict(zip(JOBS, guest.as_user("\n".join(lines)).stdout.split(), strict=True))
    guest.wait_until(" && ".join(f"[[ -e /home/alice/{job}.ready ]]" for job in ids.values()), 600)
    guest.run("\n".join(f"{JOBS[name][1]} {job}" for name, job in ids.items()))
    guest.wait_until("[[ -z $(squeue --noheader --states=R,CG) ]]", 600)
    # What `run` had no time to save is rescued after the job has left the queue.
    guest.wait_until("[[ -z $(ls /local/.slurm-scratch/parked) ]]")
    return ids


@pytest.mark.parametrize("name", JOBS)
def test_the_handler_runs_once_or_the_job_was_told_that_it_would_not(guest, ended, name):
    job, expected = ended[name], JOBS[name][2]
    output = guest.run(f"cat /home/alice/{job}.out").stdout
    assert guest.run(f"cat /home/alice/{job}/log", check=False).stdout.split() == expected, output
    assert (WARNING in output) == (expected == STARTED), output
    assert "cannot pass" not in output
    # Where `run` dies with the job's shell, the node commits the results by itself.
    is_orphaned = name in ("srun", "neither") and f"B) to /home/alice/{job}\n" in output
    assert " saved " in output or is_orphaned, output


def test_a_large_stage_in_does_not_show_as_the_jobs_memory(guest):
    guest.run("head -c 300M /dev/zero >/home/alice/large; sync; echo 1 >/proc/sys/vm/drop_caches")
    peak = "c=$(cut -d: -f3 /proc/self/cgroup); cat /sys/fs/cgroup${c%/step_*}/memory.peak"
    copied = f"scratch stage-in large >&2 && {peak} && cmp large $LOCAL_SCRATCH/large"
    assert int(guest.as_user(f"srun --mem=512M bash -c '{copied}'").stdout) < 300 << 20


def test_a_squashed_root_writes_and_reads_reports_that_no_user_can(guest):
    guest.configure("fleet: {directory: /shared/fleet}")
    guest.run("systemctl start slurm-scratch-sweep.service")
    guest.wait_until("[[ -e /srv/export/fleet/node1.usage ]]")
    assert guest.run("stat -c '%U %a' /srv/export/fleet/node1.state").stdout == "nobody 600\n"
    assert "1 node reporting" in guest.run("scratch status --fleet").stdout
    assert "denied" in guest.as_user("cat /shared/fleet/node1.state", check=False).stderr


def test_a_server_that_does_not_answer_holds_up_no_sweep_and_piles_up_no_writers(guest):
    guest.wait_until(f"[[ $({WRITERS}) == 0 ]]")
    guest.run("rpc.nfsd 0; rm /srv/export/fleet/node1.state")
    try:
        guest.run("for _ in 1 2 3; do timeout 60 scratch sweep; done")
        guest.wait_until(f"[[ $({WRITERS}) == 2 ]]")
    finally:
        guest.run(f"{EXPORT}; rpc.nfsd --no-nfs-version 3 2")
    guest.wait_until(f"[[ -e /srv/export/fleet/node1.state && $({WRITERS}) == 0 ]]")


def test_a_job_with_a_private_tmp_has_its_scratch_and_its_results_are_saved(guest):
    guest.configure("")
    lines = "JobContainerType=job_container/tmpfs\nPrologFlags=Alloc,DeferBatch,Contain"
    guest.run(f"echo '{lines}' >>/etc/slurm/slurm.conf; systemctl restart slurmctld slurmd")
    guest.wait_for_slurm()
    guest.write(
        "/home/alice/job",
        """#!/bin/bash -e
        touch /tmp/private "$TMPDIR/file"
        findmnt -no TARGET --target /tmp/private
        findmnt -no TARGET --target "$TMPDIR/file"
        scratch run --out out:~/saved -- srun sh -c 'echo 42 >"$LOCAL_SCRATCH/out/answer"' 2>/dev/null
        """,
    )
    ran = guest.as_user("sbatch --quiet --wait --output=out job; cat out saved/answer", check=False)
    assert ran.stdout.split() == ["/tmp", "/local", "42"], guest.run("cat /var/log/slurm/* /home/alice/out")
    guest.wait_until("[[ -z $(find /tmp /local -name private -o -name file) ]]")
    guest.wait_for_slurm()
