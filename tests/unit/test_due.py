"""An input that is in a DEST waits for that DEST's rescue."""

import os
import signal

import pytest

from slurm_scratch.config import Config
from slurm_scratch.slurm import queue
from slurm_scratch.staging.run import due
from slurm_scratch.staging.save import waiting
from tests.rigs.local_job import LocalJob


@pytest.fixture
def active(mocker):
    mocker.patch.object(queue, "down_nodes", return_value=set())
    return mocker.patch.object(queue, "active_jobs", return_value={})


def killed(top, dest="dest"):
    def command(job):
        (job.paths["n1"] / "sub").mkdir()
        (job.paths["n1"] / "sub/result").write_text("r")
        os.killpg(0, signal.SIGKILL)

    (job := LocalJob(top, nodes=1, dest=dest)).start(command).wait()
    return job


@pytest.mark.parametrize(
    ("dest", "source"),
    [
        ("dest", "dest"),
        ("dest", "dest/sub/result"),
        ("dest", "link/result"),
        ("dest/%N", "dest"),
        ("dest/%N", "dest/n1/sub"),
        ("dest.tar", "dest.tar"),
    ],
)
def test_it_waits_until_the_results_have_their_names(tmp_path, mocker, active, dest, source):
    job = killed(tmp_path, dest)
    (tmp_path / "link").symlink_to("dest/sub")
    say = mocker.patch.object(due, "say", side_effect=lambda *_: job.rescue("n1"))
    due.await_rescues([str(tmp_path / source)], Config())
    say.assert_called_once_with("waiting for n1 to rescue the results of job 7")
    assert (tmp_path / source).exists() and not list(tmp_path.rglob("rescued-*"))


def test_it_warns_of_a_rescue_that_does_not_come(tmp_path, mocker, active, capsys):
    mocker.patch.object(waiting, "TO_BEGIN", 0)
    due.await_rescues([str(killed(tmp_path).dest)], Config())
    assert "is read without the last results of job 7" in capsys.readouterr().err


def test_it_waits_for_no_running_job_and_asks_slurm_nothing_about_other_inputs(tmp_path, active, capsys):
    job = killed(tmp_path)
    due.await_rescues([str(tmp_path / "dest2"), "s3://bucket/dest", "", "a\0b"], Config())
    active.assert_not_called()
    active.return_value = {"7": queue.Started(restarts=0, since=0, is_ending=False)}
    due.await_rescues([str(job.dest)], Config())
    assert not capsys.readouterr().err
