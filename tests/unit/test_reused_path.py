"""A rescue takes only what is its own run's, and never takes results that it cannot find for saved."""

import json
import os
import signal

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.run import leftovers, parked
from tests.rigs import trees
from tests.rigs.local_job import SCRATCH, LocalJob


def killed_after_a_save(job):
    (job.paths["n1"] / "a.bam").write_text("a")
    job.save()
    (job.paths["n1"] / "a.log").write_text("a")
    os.killpg(0, signal.SIGKILL)


def next_sample(job):
    for path in job.paths["n1"].iterdir():
        path.unlink()
    (job.paths["n1"] / "b.bam").write_text("b")


@pytest.mark.parametrize("obstacle", [None, "a process"])
def test_a_killed_runs_dest_does_not_get_the_files_of_the_next_run_in_its_path(tmp_path, mocker, obstacle):
    job = LocalJob(tmp_path, nodes=1, dest="one/dest")
    job.start(killed_after_a_save).wait()
    first, job.dest = job.dest, tmp_path / "second"
    if obstacle:
        mocker.patch.object(leftovers, "marked", return_value={1})
    assert job.start(next_sample).wait()["status"] == 0
    assert job.rescue("n1")
    own = {name for name in trees.results(first) if not name.startswith("rescued-")}
    assert own == ({"a.bam"} if obstacle else {"a.bam", "a.log"})
    assert trees.results(job.dest) == {"b.bam": "b"}
    assert ("cannot rescue" in job.said) == bool(obstacle)


def test_a_process_that_a_success_left_does_not_bring_it_the_next_runs_files(tmp_path, mocker):
    job = LocalJob(tmp_path, nodes=1)
    mocker.patch.object(leftovers, "wait", return_value=leftovers.Leftovers(1, is_in_scratch=True))
    assert job.start(lambda _: (job.paths["n1"] / "a.bam").write_text("a")).wait()["status"] == 0
    first, job.dest = job.dest, tmp_path / "second"
    mocker.patch.object(leftovers, "marked", return_value={1})
    assert job.start(next_sample).wait()["status"] == 0
    assert job.rescue("n1") and "cannot rescue" not in job.said
    assert (trees.results(first), trees.results(job.dest)) == ({"a.bam": "a"}, {"b.bam": "b"})


def test_no_run_for_another_dest_starts_in_a_path_whose_results_cannot_be_rescued(tmp_path):
    job = LocalJob(tmp_path, nodes=1, dest="one/dest")
    job.start(killed_after_a_save).wait()
    first, job.dest = job.dest, tmp_path / "second"
    first.parent.rename(tmp_path / "away")
    first.parent.touch()
    assert "status" not in job.start(next_sample).wait()
    assert "COMMAND could overwrite" in job.said
    first.parent.unlink()
    (tmp_path / "away").rename(first.parent)
    assert job.rescue("n1")
    assert trees.results(first) == {"a.bam": "a", "a.log": "a"}
    assert not job.dest.exists()


def test_results_under_a_name_that_the_note_does_not_know_are_neither_trimmed_nor_called_rescued(tmp_path):
    job = LocalJob(tmp_path, nodes=1)
    job.start(killed_after_a_save).wait()
    directory, unknown = job.roots["n1"] / "job", str(tmp_path / "at-unknown")
    (note,) = directory.glob(".scratch-notes/*")
    fields = json.loads(note.read_text())
    fields["outputs"][0][0], fields["save"]["spec"]["scratch"] = f"{unknown}/out", unknown
    note.write_text(json.dumps(fields))
    with pytest.raises(ScratchError, match="cannot find"):
        parked.trim(str(directory), SCRATCH)
    assert not job.rescue("n1") and (directory / "out/a.log").exists()
