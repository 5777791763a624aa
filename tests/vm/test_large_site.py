"""Signals, the end of a job and its memory, under proctrack/cgroup and task/cgroup."""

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


@pytest.fixture(scope="module")
def guest():
    with Guest(Disk("A")) as guest:
        guest.configure("disks: {wait: 0}")
        guest.write("/etc/slurm/cgroup.conf", "ConstrainRAMSpace=yes\n")
        guest.write("/usr/local/bin/train", TRAIN)
        guest.run("chmod +x /usr/local/bin/train; scratch install; systemctl stop slurm-scratch-sweep.timer")
        guest.run("scratch provision")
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
