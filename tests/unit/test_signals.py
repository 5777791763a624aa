"""What `run` does with a signal that reached only itself. tests/vm has Slurm's side."""

import os
import signal
import sys

import pytest

from slurm_scratch.staging.run import forwarding, reach, signals
from tests.rigs import trees

# Holds no file open while its handler is busy, so only the signal says that it is worth waiting for.
TRAIN = """
import os, signal, time
def handle(*_):
    time.sleep(0.5)
    with open(os.environ["LOCAL_SCRATCH"] + "/out/log", "a") as log:
        print("handled", file=log)
    os._exit(0)
signal.signal(signal.SIGTERM, handle)
print("ready", flush=True)
time.sleep(60)
"""
STEPS = """\
StepId=7.batch UserId=1 State=RUNNING Name=batch SrunHost:Pid=(null):0
StepId=7.0 UserId=1 State=RUNNING Name=scratch SrunHost:Pid=n1:40
StepId=7.1+0 UserId=1 State=RUNNING Name=a b SrunHost:Pid=n1.example.org:400
StepId=7.1+1 UserId=1 State=RUNNING Name=a b SrunHost:Pid=n1.example.org:400
StepId=7.2 UserId=1 State=RUNNING Name=a SrunHost:Pid=n11:400
StepId=5_2.3 UserId=1 State=RUNNING Name=a SrunHost:Pid=n1:41 TresPerNode=gres:gpu:1
"""


@pytest.mark.parametrize(
    "wrapper",
    [
        "$0 train.py; true",
        "trap true EXIT; sh -c '$0 train.py; true' $0; true",
        "trap 'kill $!' TERM; $0 train.py & wait; wait",
    ],
    ids=["dies", "nested", "passes it on"],
)
def test_the_program_in_a_wrapper_gets_the_signal_once_and_is_waited_for(scratch, wrapper):
    trees.write(scratch.home, {"train.py": TRAIN})
    with scratch.start("run", "--out", "out:r", "--", "bash", "-c", wrapper, sys.executable) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(signal.SIGTERM)
        run.communicate()
    assert trees.read(scratch.home / "r") == {"log": "handled\n"}


@pytest.mark.parametrize(("pid", "steps"), [(40, ["7.0"]), (400, ["7.1"]), (41, ["5_2.3"]), (4, [])])
def test_only_that_sruns_steps_are_chosen(pid, steps):
    assert forwarding.steps_of(STEPS, "n1.example.org", pid) == steps


@pytest.mark.parametrize(
    ("top", "command", "warned"),
    [(os.getppid, "python", True), (os.getpid, "python", False), (os.getppid, "/usr/bin/srun", False)],
)
def test_a_command_that_slurm_cannot_reach_is_named_at_the_start(mocker, capsys, top, command, warned):
    mocker.patch.dict(os.environ, SLURM_TASK_PID=str(top()), SLURMD_NODENAME="n1")
    mocker.patch("os.isatty", return_value=False)
    mocker.patch("slurm_scratch.process.run").return_value.stdout = "ProctrackType   = proctrack/pgid\n"
    reach.warn_if_out_of_reach([command])
    assert ("python will be killed" in capsys.readouterr().err) == warned


@pytest.mark.timeout(20)
def test_a_wait_for_signals_ends_though_its_time_has_passed_before_it_begins():
    """As it has for a process that a busy node holds up. The TERM that it had taken was never passed on."""
    caught = signals.Caught()
    caught.give(signal.SIGTERM)
    assert [arrival.number for arrival in caught.take(1e-6)] == [signal.SIGTERM]
    assert caught.take(1e-6) == []
