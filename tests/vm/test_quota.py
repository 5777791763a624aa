"""Job sizes under a real Slurm, systemd and kernel quotas, on XFS and on ext4."""

import pytest

from slurm_scratch.jobs.sizes import FIRST_PROJECT
from tests.rigs.vm import Disk, Guest

CONFIG = """
quota:
  enabled: true
  unit: 1M
  default: 8M
  timeout: 60s
disks:
  filesystem: {}
  wait: 0
"""

NEIGHBOUR = """
touch ~/started; until [[ -e ~/full ]]; do sleep 0.5; done
head -c 30M /dev/zero >$LOCAL_SCRATCH/file && echo neighbour wrote 30M
sleep 600
"""
GREEDY = """
cd $LOCAL_SCRATCH
echo attempt ${SLURM_RESTART_COUNT:-0} has $(df -BM --output=size,itotal . | tail -1)
echo project $(lsattr -pd . | awk '{print $1}') uses $(df -BM --output=used . | tail -1)
[[ ! $SLURM_RESTART_COUNT ]] || exit 0
for ((n = 0; n < 3000; n++)); do : >$n || break; done 2>/dev/null; echo made $n files; rm [0-9]*
head -c 30M /dev/zero >file; echo kept $(($(stat -c %s file) >> 20))M
# A file outside the directory stays charged to this attempt. The limit is cleared under any name.
mv file ..; mv $PWD ../at-x; ln -s at-x $PWD; touch ~/full; sleep 600
"""
STAGER = """
fallocate -l 300M ~/large; fallocate -l 200M ~/medium
until (($(df -BM --output=avail /local | tr -dc 0-9) > 300)); do ((SECONDS < 100)) || exit; sleep 1; done
scratch stage-in ~/large
fallocate -l 300M $SLURM_TMPDIR/../beside
scratch stage-in ~/medium
"""


@pytest.fixture(scope="module")
def guest():
    with Guest(Disk("A")) as guest:
        guest.install()
        guest.start_slurm("GresTypes=scratch", "Gres=scratch:300")
        yield guest


def limits(guest):
    """The limits of the first few ids, in KiB, straight from the kernel."""
    code = f"""
from slurm_scratch.jobs import quota
for project in range({FIRST_PROJECT}, {FIRST_PROJECT} + 4):
    try: print(quota._DQBLK.unpack(quota._quotactl(quota._Q_GETQUOTA, "/local", project, bytes(72)))[0])
    except FileNotFoundError: print(0)
"""
    return [int(word) for word in guest.run(f"/opt/slurm-scratch/bin/python -c '{code}'").stdout.split()]


@pytest.fixture(scope="module", params=["xfs", "ext4"])
def filesystem(guest, request):
    guest.configure(CONFIG.format(request.param))
    guest.run("scratch provision")
    yield request.param
    guest.run("scancel --user=alice")
    settle(guest)
    guest.run("device=$(findmnt -no SOURCE /local); umount /local; wipefs -qa $device")


def settle(guest):
    guest.wait_for_slurm()
    guest.wait_until("! pgrep -f 'slurm_scratch[.]jobs'")


def test_one_job_hits_its_limit_and_its_neighbour_goes_on_writing(guest, filesystem):
    guest.write("/var/tmp/neighbour", f"#!/bin/bash{NEIGHBOUR}")
    guest.write("/var/tmp/greedy", f"#!/bin/bash{GREEDY}")
    submit = "sbatch --parsable --open-mode=append --requeue"
    job = guest.as_user(f"""rm -f started full *.out
        {submit} --gres=scratch:100 --output=neighbour.out /var/tmp/neighbour >/dev/null
        until [[ -e started ]]; do sleep 0.5; done
        {submit} --gres=scratch:20 --output=greedy.out /var/tmp/greedy""").stdout.strip()
    guest.wait_until("grep -q 'neighbour wrote 30M' /home/alice/neighbour.out")
    assert limits(guest) == [100 << 10, 20 << 10, 0, 0]
    if filesystem == "xfs":
        assert "20 MiB (" in guest.as_user(f"scratch status {job}").stdout

    guest.run(f"scontrol requeue {job}")
    guest.wait_until(f"[[ $(squeue -hj {job} -o %T) == PENDING ]]")
    # slurmd forgets ended jobs at most once in two seconds, and runs no Prolog for one that it remembers.
    guest.run(f"sleep 2; scontrol update job={job} StartTime=now")
    guest.wait_until("grep -A1 'attempt 1' /home/alice/greedy.out | grep -q project")
    first, project, files, error, kept, *_, second, next_project = guest.run(
        "cat /home/alice/greedy.out"
    ).stdout.splitlines()
    assert (first, second) == ("attempt 0 has 20M 1280", "attempt 1 has 20M 1280")
    assert files == "made 1278 files"
    assert ("No space left" if filesystem == "xfs" else "quota exceeded") in error
    assert kept in ("kept 19M", "kept 20M")
    assert project.split()[1] == str(FIRST_PROJECT + 1)
    assert next_project.split()[1] == str(FIRST_PROJECT + 2)
    assert next_project.split()[-1] in ("0M", "1M")

    guest.run("scancel --user=alice")
    guest.wait_for_slurm()
    guest.wait_until("[[ -z $(find /local/scratch/* /local/.slurm-scratch/trash -mindepth 1) ]]")
    assert limits(guest) == [0, 0, 0, 0]
    shown = guest.as_user(
        "srun bash -c 'cd $LOCAL_SCRATCH; df -BM --output=size .; lsattr -pd .'"
    ).stdout.split()
    assert shown[1:3] == ["8M", str(FIRST_PROJECT)]


def test_a_job_gets_the_space_that_the_trash_holds_and_a_refusal_names_what_is_short(guest, filesystem):
    settle(guest)
    guest.run("fallocate -l 300M /local/.slurm-scratch/trash/1.0.left")
    guest.write("/var/tmp/stager", STAGER)
    told = guest.as_user("srun --gres=scratch:250 bash /var/tmp/stager", check=False).stderr
    assert "large needs 300 MiB, but this job has 250 MiB left of its limit of 250 MiB" in told
    assert "medium needs 200 MiB, but the disk has" in told


PARKS = "cd $LOCAL_SCRATCH; mkdir .scratch-notes; touch .scratch-notes/unreadable; fallocate -l 240M results"


def test_parked_results_give_way_to_reserved_space_and_to_nothing_else(guest, filesystem):
    parked = "ls /local/.slurm-scratch/parked"
    guest.wait_for_slurm()
    guest.wait_until("scratch sweep; (($(df -BM --output=avail /local | tr -dc 0-9) > 300))")
    guest.as_user(f"srun --gres=scratch:250 bash -c '{PARKS}'")
    guest.as_user("rm -f full; sbatch --wrap 'cat /dev/zero >$LOCAL_SCRATCH/../hog; touch full; sleep 600'")
    guest.wait_until("test -e /home/alice/full && journalctl -qt slurm-scratch | grep 'not a note'")
    guest.run("scratch sweep")
    assert guest.run(f"rm /local/scratch/alice/hog; {parked}").stdout
    guest.as_user("sbatch --gres=scratch:300 --wrap 'sleep 600'")
    guest.wait_until(f"[[ -z $({parked}) ]]")
    guest.wait_until("journalctl -qt slurm-scratch | grep 'running jobs had reserved'")
    guest.run("scancel --user=alice")


def test_a_background_copy_stops_within_the_jobs_size_and_leaves_room_for_results(guest, filesystem):
    guest.as_user("rm -rf set r; mkdir set; for n in {1..12}; do head -c 8M /dev/urandom >set/$n; done")
    work = """
        until grep -q "the rest is read in place" ~/told; do sleep 1; done
        diff -r -x ".*" ~/set $SCRATCH_IN/; head -c 2M /dev/zero >$LOCAL_SCRATCH/o/result
        find $SCRATCH_IN/ -type l | wc -l >$LOCAL_SCRATCH/o/links
    """
    run = f"scratch run --background --in ~/set --out o:~/r -- bash -ec '{work}'"
    guest.as_user(f"srun --time=5 --gres=scratch:60 {run} 2>told || {{ cat told; false; }}")
    assert guest.as_user("stat -c %s r/result").stdout == f"{2 << 20}\n"
    assert 0 < int(guest.as_user("cat r/links").stdout) < 12


def test_systemd_runs_the_sweeps(guest, filesystem):
    guest.run("systemctl start slurm-scratch-sweep.service")
    guest.wait_until("journalctl -q | grep 'Started slurm-scratch-sweep-.*service'")  # By the jobs above.
    guest.wait_until("journalctl -qu slurm-scratch-sweep.service | grep 'Deactivated successfully'")
    assert guest.run("systemctl is-enabled slurm-scratch-sweep.timer").stdout == "enabled\n"
