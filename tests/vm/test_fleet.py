"""A node as large sites run it: it reports over NFS with root_squash, and jobs get job_container/tmpfs."""

import pytest

from tests.rigs.vm import Disk, Guest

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
        guest.configure("disks: {wait: 0}\nfleet: {directory: /shared/fleet}")
        guest.write("/etc/slurm/job_container.conf", "AutoBasePath=true\nBasePath=/local/containers\n")
        guest.run("scratch install; systemctl stop slurm-scratch-sweep.timer; scratch provision")
        guest.start_slurm()
        guest.run(SERVE)
        yield guest


def test_a_squashed_root_writes_and_reads_reports_that_no_user_can(guest):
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
    guest.run(f"""echo '{lines}\nProctrackType=proctrack/cgroup' >>/etc/slurm/slurm.conf
        touch /etc/slurm/cgroup.conf; systemctl restart slurmctld slurmd""")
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
