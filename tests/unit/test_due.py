"""An input that is in a DEST waits for that DEST's rescue."""

import os
import signal

import pytest

from slurm_scratch.config import Config
from slurm_scratch.slurm import queue
from slurm_scratch.staging.run import due, inputs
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


def test_a_rescue_that_never_comes_delays_only_one_reader(tmp_path, mocker, active, capsys):
    job, waited = killed(tmp_path), mocker.patch.object(waiting, "for_rescue")
    for _ in range(2):
        due.await_rescues([str(job.dest)], Config())
        assert "without the last results" in capsys.readouterr().err
    assert waited.call_count == 1
    (next(job.dest.glob(".scratch-saves/run-*")) / "busy-n1@0").touch()
    due.await_rescues([str(job.dest)], Config())
    assert waited.call_count == 2
    assert job.rescue("n1") and (job.dest / "sub/result").exists()


def test_rescues_that_never_come_share_one_wait(tmp_path, mocker, active, capsys):
    mocker.patch.object(waiting, "TO_BEGIN", 0.5)
    waited = mocker.spy(waiting, "for_rescue")
    due.await_rescues([str(killed(tmp_path / name).dest) for name in "abc"], Config())
    assert waited.call_count <= 1 and capsys.readouterr().err.count("without the last results") == 3


def test_a_named_input_from_elsewhere_does_not_wait_for_the_working_directory(tmp_path, monkeypatch, active):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(killed(tmp_path).dest)
    monkeypatch.setattr(waiting, "TO_BEGIN", 0)
    due.await_rescues(inputs.places(inputs.Inputs([f"DATA={tmp_path}/data"])), Config())
    active.assert_not_called()
