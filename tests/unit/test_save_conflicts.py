"""What rescued-* keeps when someone else has written at DEST: each run's version, and whole databases."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.rigs import trees
from tests.rigs.local_job import LocalJob

# Dies with its journal in place. In the mode `wal`, the database's own file does not change.
INSERT = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.execute("insert into t values (?)", [sys.argv[2]])
db.executescript("pragma cache_size=1; begin; update t set who = 'unfinished'")
db.executemany("insert into t values (zeroblob(3000))", [()] * 20)
os._exit(0)
"""


class DatabaseJob(LocalJob):
    def held(self):
        """Its files are not text."""


def insert_and_die(path, who):
    subprocess.run([sys.executable, "-IS", "-c", INSERT, path, who], check=True)


def execute(path, script):
    path.parent.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def writers(directory, tmp_path):
    """Reads a copy, since opening a database changes it."""
    copy = shutil.copytree(directory, tmp_path / os.urandom(4).hex())
    with contextlib.closing(sqlite3.connect(copy / "db")) as db:
        return [who for (who,) in db.execute("select who from t")]


def die():
    os.killpg(0, 9)


@pytest.mark.parametrize("mode", ["wal", "delete"])
@pytest.mark.parametrize("ending", ["final save", "passes", "rescue", "rescue of a plain run"])
def test_a_journal_is_not_put_beside_a_database_that_someone_else_has_changed(tmp_path, mode, ending):
    dest = tmp_path / "dest"
    execute(dest / "db", f"pragma journal_mode={mode}; create table t (who); insert into t values ('old')")

    def command(job):
        if ending == "rescue of a plain run":
            shutil.copy2(dest / "db", job.paths["n1"])
        insert_and_die(job.paths["n1"] / "db", "job")
        if ending.startswith("rescue"):
            die()
        execute(dest / "db", "insert into t values ('user')")
        if ending == "passes":
            job.save()
            insert_and_die(job.paths["n1"] / "db", "job")
            job.save()
        return "failed"

    resumes = ending != "rescue of a plain run"
    first = DatabaseJob(tmp_path, nodes=1, resumes=resumes, is_whole=resumes)
    events = first.start(command).wait()
    assert ending.startswith("rescue") or "someone else has changed" in events["failure"], first.said
    if ending.startswith("rescue"):
        execute(dest / "db", "insert into t values ('user')")
        assert first.rescue("n1")
        second = DatabaseJob(tmp_path, nodes=1, job=8)
        assert second.start(lambda _: None).wait()["failure"] == ""
        assert os.listdir(second.paths["n1"]) == ["db"]
    assert not list(dest.glob("db-*")) and writers(dest, tmp_path) == ["old", "user"]
    assert writers(dest / "rescued-7.0/n1", tmp_path) == ["old", *["job"] * (1 + (ending == "passes"))]


@pytest.mark.parametrize("job_ends", ["cleanly", "with its journal"])
def test_a_write_that_is_still_in_someone_elses_wal_counts_as_one_to_their_database(tmp_path, job_ends):
    dest = tmp_path / "dest"
    execute(dest / "db", "pragma journal_mode=wal; create table t (who); insert into t values ('old')")

    def command(job):
        if job_ends == "cleanly":
            execute(job.paths["n1"] / "db", "insert into t values ('job')")
        else:
            insert_and_die(job.paths["n1"] / "db", "job")
        insert_and_die(dest / "db", "user")

    job = DatabaseJob(tmp_path, nodes=1)
    assert job.start(command).wait()["status"] == 74, job.said
    assert writers(dest, tmp_path) == ["old", "user"]
    assert writers(dest / "rescued-7.0/n1", tmp_path) == ["old", "job"]


def test_a_database_that_is_set_aside_again_loses_its_older_journal(tmp_path):
    dest = tmp_path / "dest"
    execute(dest / "db", "pragma journal_mode=wal; create table t (who)")

    def command(job):
        insert_and_die(job.paths["n1"] / "db", "job")
        execute(dest / "db", "insert into t values ('user')")
        job.save()
        execute(job.paths["n1"] / "db", "insert into t values ('later')")

    assert DatabaseJob(tmp_path, nodes=1).start(command).wait()["status"] == 74
    assert os.listdir(dest / "rescued-7.0/n1") == ["db"]
    assert writers(dest / "rescued-7.0/n1", tmp_path) == ["job", "later"]


@pytest.mark.parametrize("ending", ["fails", "is killed", "leaves a link"])
def test_the_last_good_copy_of_a_file_in_conflict_is_kept(tmp_path, ending):
    def command(job):
        trees.write(job.paths["n1"], {"f": "good"})
        trees.write(job.dest, {"f": "the user's"})
        job.save()
        trees.write(job.paths["n1"], {"f": "ha", "g": "ha"})
        if ending == "leaves a link":
            (job.paths["n1"] / "f").unlink()
            (job.paths["n1"] / "f").symlink_to("g")
        return "failed" if ending == "fails" else die()

    (job := LocalJob(tmp_path, nodes=1)).start(command).wait()
    notes = job.roots["n1"] / "job/.scratch-notes"
    assert notes.exists() == (ending != "fails") and job.rescue("n1") and job.rescue("n1")
    assert (job.dest / "f").read_text() == "the user's"
    aside = job.dest / "rescued-7.0/n1/f"
    assert (job.dest / os.readlink(aside) if aside.is_symlink() else aside).read_text() == "ha"
    kept = [*job.dest.glob("rescued-7.0/n1.replaced/*/*"), *job.dest.glob(".scratch-saves/replaced-*/*")]
    assert [path.read_text() for path in kept] == ["good"]


def test_a_rescue_keeps_what_an_earlier_run_of_the_job_set_aside(tmp_path):
    def conflicts(job):
        trees.write(job.paths["n1"], {"f": "first run"})
        trees.write(job.dest, {"f": "the user's"})

    def dies(job):
        trees.write(job.paths["n1"], {"f": "second run"})
        die()

    first = LocalJob(tmp_path, nodes=1, resumes=False)
    assert first.start(conflicts).wait()["status"] == 74
    shutil.rmtree(first.dir)
    (second := LocalJob(tmp_path, nodes=1, resumes=False)).start(dies).wait()
    assert second.rescue("n1")
    assert {"the user's", "first run", "second run"} <= set(trees.texts(second.dest))


@pytest.mark.parametrize("passes", [0, 1])
@pytest.mark.parametrize("harm", ["rm -r dest", "rm -r dest/*"])
def test_one_node_puts_each_resumed_file_back_in_an_emptied_dest_and_none_reverts_a_change(
    tmp_path, harm, passes
):
    trees.write(tmp_path / "dest", {"a": "old", "b": "old", "d/c": "old"})

    def command(job):
        subprocess.run(harm, shell=True, cwd=tmp_path, check=True)
        trees.write(job.paths["n1"], {"a": "from n1"})
        trees.write(job.paths["n2"], {"b": "from n2"})
        for _ in range(passes):
            job.save()

    job = LocalJob(tmp_path, nodes=3)
    assert job.start(command).wait().get("failure") == "", job.said
    assert trees.results(job.dest) == {"a": "from n1", "b": "from n2", "d/c": "old"}


@pytest.mark.parametrize("cause", ["rescue", "rm"])
def test_dest_is_not_said_to_be_emptied_because_a_node_left_the_job_and_was_rescued(tmp_path, cause):
    def command(job):
        trees.write(job.paths["n1"], {"first": "1"})
        trees.write(job.paths["n2"], {"second": "2"})
        job.save()
        if cause == "rescue":
            assert job.rescue("n2")
        else:
            shutil.rmtree(job.dest)
        trees.write(job.paths["n1"], {"third": "3"})

    job = LocalJob(tmp_path, is_whole=False, resumes=False).start(command)
    assert not job.wait()["failure"]
    assert trees.results(job.dest) == {"first": "1", "second": "2", "third": "3"}
    assert ("moved or emptied" in job.said) == (cause == "rm")
