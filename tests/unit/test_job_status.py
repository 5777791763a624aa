"""The journal of results, and what `status JOBID` makes of it."""

import os
import re
import threading
import time

import pytest

from slurm_scratch.admin import retry
from slurm_scratch.admin.status import job_report, job_status, recent
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import ids, queue
from slurm_scratch.staging.run import journal

RUN = {
    "state": "running",
    "path": "/s/out",
    "dest": "/d",
    "nodes": "n[1-2]",
    "cluster": "here",
    "started": 5.0,
}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "home", lambda: str(tmp_path))
    monkeypatch.setattr(journal, "_writer", journal._Writer())
    monkeypatch.setattr(journal, "PATIENCE", 60)
    monkeypatch.setattr(ids, "own_jobs", lambda _: [])
    monkeypatch.setattr(job_status.queue, "active_jobs", lambda *_: {"9": queue.Started(0, 0, False)})
    monkeypatch.setattr(ids, "cluster_name", lambda: "here")
    monkeypatch.setattr(job_status.deadline, "_queue", lambda _: None)
    return tmp_path / journal.DIRECTORY


def write(name, **fields):
    journal.update(name, **fields)
    journal.flush()


def states(job="7"):
    outputs = job_status.of_id(job)["jobs"][0]["outputs"]
    return [(output["state"], *(node["state"] for node in output["nodes"])) for output in outputs]


def text(job="7"):
    return job_report.as_text(job_status.of_id(job)["jobs"], time.time())


@pytest.mark.parametrize(
    "bad", ["", "0", "x", "-1", "1_", "1_[2", "1_[1-5:0]", "1+2_3", "../1", "9" * 99, "٣"]
)
def test_what_is_not_an_id_is_refused(bad):
    with pytest.raises(UsageError, match="not a job id"):
        ids.parse(bad)


def test_ids_are_read_as_slurm_prints_them():
    wanted = ids.parse("12_[0,3-9:3%2]")
    assert [task for task in range(12) if wanted.has_task(str(task))] == [0, 3, 6, 9]
    assert (ids.parse("12+0.batch"), ids.parse("12.3\r\n")) == ((12, (), 0), (12, (), None))


def test_one_rescued_node_does_not_speak_for_a_silent_one():
    write("7.0.0.a", **RUN)
    write("7.0.0.a@n1", state="rescued")
    assert states() == [("unknown", "rescued", "unknown")]


def test_no_node_is_said_to_have_files_in_a_rescue_directory_that_the_last_has_emptied():
    write("7.0.0.a", **RUN)
    write("7.0.0.a@n1", state="rescued", directory="/d/rescued-7.0/n1")
    assert "to /d/rescued-7.0/n1 at" in text()
    write("7.0.0.a@n2", state="rescued", directory="/d")
    assert "rescued-7.0" not in text()


def test_a_rescue_directory_that_a_later_job_has_taken_up_is_said_to_be_gone(tmp_path):
    (rescued := tmp_path / "rescued-7.0/n1").mkdir(parents=True)
    write("7.0.0.a@n1", state="rescued", directory=str(rescued))
    assert "no longer there" not in text()
    rescued.rmdir()
    assert "no longer there: a later --resume has put it in DEST" in text()


def test_a_drop_spares_what_was_saved_or_rescued():
    write("7.0.0.a", **RUN | {"state": "saved"})
    for name, state in ("7.0.0.b", "rescued"), ("7.0.0.c", "parked"):
        write(name, **RUN | {"state": "failed", "unsaved": "n1", "path": name})
        write(f"{name}@n1", state=state)
    write("7.0.0.all@n1", state="dropped")
    assert states() == [("saved",), ("rescued", "rescued"), ("dropped", "dropped")]


def test_a_drop_is_shown_when_all_else_was_lost():
    write("7.0.0.all@n1", state="dropped", reason="no room")
    assert "results: dropped\n    n1: dropped: no room" in text()


def test_only_the_current_attempt_of_a_requeued_job_is_running(monkeypatch):
    monkeypatch.setattr(ids, "own_jobs", lambda _: [ids.QueuedJob(7, "7", "SUSPENDED", 1, "n[1-2]")])
    write("7.0.0.a", **RUN)
    write("7.1.0.b", **RUN)
    assert states() == [("unknown", "unknown", "unknown"), ("running",)]


def test_tasks_that_never_started_share_an_entry(monkeypatch):
    tasks = [
        ids.QueuedJob(7, f"7_{task}", "CANCELLED" if task < 9 else "PENDING", 0, "") for task in range(900)
    ]
    monkeypatch.setattr(ids, "own_jobs", lambda _: tasks)
    assert text().splitlines()[::3] == ["job 7_[0-8]: CANCELLED", "job 7_[9-899]: PENDING"]
    write("7.0.7.a", **RUN, task="8")
    assert [job["job"] for job in job_status.of_id("7")["jobs"] if job["outputs"]] == ["7_8"]


def test_a_running_job_that_a_task_submitted_is_not_taken_for_that_task():
    write("8.0.7.a", **RUN, task="1")
    write("9.0.7.a", **RUN, task="1")
    assert [(job["job"], job["number"]) for job in job_status.of_id("7")["jobs"]] == [("7_1", 8)]


def test_no_rescue_is_promised_where_there_is_none():
    write("7.0.0.a", **RUN, unrescuable="n[1-2]")
    assert "once it is back" not in text()
    write("7.0.0.a", state="failed", unsaved="n2")
    assert states() == [("dropped", "dropped")]


def test_a_rescue_shows_how_far_it_is_until_it_falls_silent(monkeypatch):
    now = time.time()
    write("7.0.0.a@n1", state="rescuing", bytes=1024, total=4096, moved=now, until=now + 60)
    assert "being rescued, 1 KiB of 4 KiB" in text()
    monkeypatch.setattr(time, "time", lambda: now + 600)
    assert "which has passed" in text()
    assert states() == [("parked", "parked")]


def test_another_clusters_job_of_the_same_id_is_left_out():
    write("7.0.0.a", **RUN | {"cluster": "there"})
    write("7.0.0.all@n1", state="dropped")
    with pytest.raises(ScratchError, match="ran on the cluster there"):
        states()
    write("7.0.0.b", **RUN | {"state": "saved"})
    assert states() == [("saved",)]


def test_the_record_is_shown_while_the_controller_is_down(monkeypatch):
    def down(_):
        raise ScratchError("squeue gave no answer")

    monkeypatch.setattr(ids, "own_jobs", down)
    write("7.0.0.a", **RUN | {"state": "saved"})
    assert text().startswith("job 7: UNKNOWN\n  /s/out -> /d: saved")


@pytest.mark.parametrize(
    "content",
    ["", "[]", "[" * 5000, '{"format": 2}']
    + [
        f'{{"format": 1, {field}}}'
        for field in ('"saved": 1e30', '"dest": 1', '"nodes": "n["', '"bytes": NaN')
    ],
    ids=lambda content: content[:30],
)
def test_a_damaged_or_newer_entry_is_named_and_the_rest_is_shown(directory, content):
    write("7.0.0.a", **RUN | {"state": "saved"})
    (directory / "7.0.0.b").write_text(content)
    assert "7.0.0.b" in job_status.of_id("7")["warnings"][0]
    assert states() == [("saved",)]


def test_names_stay_text():
    write("7.0.0.a", **RUN | {"dest": "/d\x1b[2J\udcff", "reason": "a\nb"})
    assert "/d\\x1b[2J\\xff" in text()
    assert "a\\nb" in text()


def test_pruning_takes_old_jobs_and_then_the_oldest_that_needed_no_rescue(directory, monkeypatch):
    monkeypatch.setattr(journal, "MOST_FILES", 4)
    directory.mkdir(parents=True)
    ages = {"1.0.0.a@n1": 31, "2.0.0.a": 40, "2.0.0.a@n1": 9, "3.0.0.a": 8, "4.0.0.a": 7, "mine": 99}
    for name, days in (ages | {".scratch-tmp.1": 31}).items():
        (directory / name).touch()
        os.utime(directory / name, (time.time() - days * 86400,) * 2)
    write("5.0.0.a", **RUN)
    assert sorted(os.listdir(directory)) == [".pruned", "2.0.0.a", "2.0.0.a@n1", "4.0.0.a", "5.0.0.a", "mine"]


def test_a_missing_home_is_not_made_and_a_later_write_makes_up_for_it(tmp_path):
    tmp_path.rmdir()
    write("7.0.0.a", **RUN)
    assert not tmp_path.exists()
    tmp_path.mkdir()
    write("7.0.0.a", state="saved")
    assert "/s/out -> /d: saved" in text()


def test_nothing_waits_for_a_home_that_hangs(tmp_path, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(journal, "home", lambda: answers.wait() and str(tmp_path))
    monkeypatch.setattr(journal, "PATIENCE", 0.01)
    write("7.0.0.a", **RUN)
    write("7.0.0.a", state="saved")
    answers.set()
    monkeypatch.setattr(journal, "PATIENCE", 60)
    journal.flush()
    assert states() == [("saved",)]


@pytest.mark.parametrize("step", ["bat+", "ext+", "ba+", "inte+", "+", "0+1", "TBD"])
def test_a_step_that_sacct_has_cut_short_still_names_its_job(step):
    assert ids.parse(f"1234567_8.{step}") == ids.parse("1234567_8")


@pytest.mark.parametrize("cut", ["1234567_[1-+", "123456789_1+", "1234567_[1-100", "12_[1,3,..."])
def test_an_id_that_was_cut_short_is_not_guessed_at(cut):
    with pytest.raises(UsageError, match="cut short"):
        ids.parse(cut)


def test_an_entry_that_cannot_be_read_is_not_called_damaged(directory):
    write("7.0.0.a", **RUN | {"state": "saved"})
    (directory / "7.0.0.b").mkdir()
    assert job_status.of_id("7")["warnings"] == [f"cannot read ~/{journal.DIRECTORY}/7.0.0.b: is a directory"]


def test_nor_does_a_rescue_say_that_nothing_is_parked(directory):
    write("7.0.0.a", **RUN | {"state": "saved"})
    (directory / "7.0.0.a@n1").mkdir()
    with pytest.raises(ScratchError, match=r"cannot read .*7\.0\.0\.a@n1: is a directory"):
        retry.ask("7", None, None)


def test_what_an_entry_lacks_is_not_made_up():
    write("7.0.0.a@n1", state="parked")
    write("7.0.0.a@n2", state="dropped")
    write("7.0.0.a@n3", state="rescuing")
    assert not re.search("None|until|last moved", text()), text()


def write_array(states):
    for task, state in enumerate(states):
        journal.update(
            f"{100 + task}.0.100.a", **RUN | {"state": state, "task": str(task), "dest": f"/d/{task}"}
        )
    journal.flush()


def test_an_array_is_summed_up_with_its_failures_first(monkeypatch):
    write_array(["saved"] * 40 + ["failed"] * 7 + ["saved"] * 3)
    write("103.0.100.a@n2", state="parked", reason="disk quota exceeded")
    monkeypatch.setattr(ids, "own_jobs", lambda _: [ids.QueuedJob(149, "100_49", "TIMEOUT", 0, "n1")])
    shown = job_report.array_text(job_status.of_id("100")["jobs"], time.time())
    assert [re.split(r"\s{2,}", line.strip()) for line in shown.splitlines()[:6]] == [
        ["array 100: 50 tasks"],
        ["TASKS", "STATE", "IDS"],
        ["1", "parked", "100_3"],
        ["7", "failed", "100_[40-46]"],
        ["1", "saved, TIMEOUT", "100_49"],
        ["41", "saved", "100_[0-2,4-39,47-48]"],
    ]
    assert re.findall(r"^job (\S+)", shown, re.M) == ["100_3", "100_40", "100_41", "100_42", "100_43"]
    assert "n2: parked: disk quota exceeded" in shown


def test_mine_gives_a_line_for_each_job_or_array_by_its_last_attempt():
    write("7.0.0.a", **RUN | {"state": "failed"})
    write("7.1.0.b", **RUN | {"state": "saved", "dest": "/d\x1b[2J"})
    write("8.0.0.a", **RUN | {"cluster": "elsewhere"})
    write("9.0.0.a", **RUN)
    write_array(["saved", "failed", "saved"])
    jobs, warnings = recent.jobs()
    rows = [re.split(r"\s{2,}", line) for line in recent.as_text(jobs).splitlines()[1:]]
    assert [(job, *rest) for job, _, *rest in rows] == [
        ("7", "saved", "/d\\x1b[2J"),
        ("9", "running", "/d"),
        ("100", "1 failed, 2 saved", "/d/0 and 2 others"),
    ]
    assert warnings == []


def test_cancelled_tasks_are_not_taken_for_their_whole_array(monkeypatch):
    """Slurm forgets their indexes, and prints only the array's number."""
    rows = [ids.QueuedJob(7, "7", "CANCELLED", 0, ""), ids.QueuedJob(8, "7_0", "COMPLETED", 0, "n1")]
    monkeypatch.setattr(ids, "own_jobs", lambda _: rows)
    assert "job 7 (tasks that never started): CANCELLED" in text()


def test_an_attempt_that_is_being_requeued_may_still_be_saving(monkeypatch):
    """Slurm counts the restart before the attempt has ended."""
    monkeypatch.setattr(ids, "own_jobs", lambda _: [ids.QueuedJob(7, "7", "COMPLETING", 1, "n[1-2]")])
    write("7.0.0.a", **RUN)
    assert states() == [("running",)]
    write("7.1.0.b", **RUN)
    assert states() == [("unknown", "unknown", "unknown"), ("running",)]


@pytest.mark.parametrize("state", ["SUSPENDED", "FAILED", "PENDING"])
def test_an_earlier_attempts_save_does_not_pass_for_the_latest(monkeypatch, state):
    monkeypatch.setattr(ids, "own_jobs", lambda _: [ids.QueuedJob(7, "7", state, 1, "n[1-2]")])
    write("7.0.0.a", **RUN | {"state": "saved"})
    assert job_status.of_id("7")["jobs"][0]["attempt"] == 1
    assert "attempt 0: /s/out -> /d: saved" in text()
    assert text().endswith("attempt 1: no record of results") == (state != "PENDING")
    write("7.1.0.b", **RUN)
    assert "no record" not in text()


def test_a_node_that_left_a_running_job_does_not_speak_for_the_others(monkeypatch):
    monkeypatch.setattr(ids, "own_jobs", lambda _: [ids.QueuedJob(7, "7", "SUSPENDED", 0, "n1")])
    write("7.0.0.a", **RUN)
    for state, whole in ("parked", "parked"), ("rescued", "running"):
        write("7.0.0.a@n2", state=state)
        assert states() == [(whole, state)]
    write("7.0.0.a@n1", state="rescued")
    assert states() == [("rescued", "rescued", "rescued")]
