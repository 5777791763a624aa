"""A node's rescue of a parked directory."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.rescue import NodeRescue
from slurm_scratch.staging.run import journal, leftovers, node
from slurm_scratch.staging.run.parked import trim
from tests.rigs import trees
from tests.rigs.local_job import LocalJob, in_child


def killed_job(top, *paths):
    """Each output holds a file with its PATH. Returns the job's directory."""

    def command(job):
        for path in "out", *paths:
            trees.write(job.roots["n1"] / "job" / path, {"result": path})
        os.killpg(0, signal.SIGKILL)

    job = LocalJob(top, nodes=1, outputs=[f"{path}:{top}/dest{n}" for n, path in enumerate(paths)])
    job.start(command).wait()
    return job.roots["n1"] / "job"


def is_rescued(parked, to):
    def work():
        assert not NodeRescue(str(parked), "7", "0", "n1", to=str(to)).run()

    return not os.waitpid(in_child(work), 0)[1]


def test_outputs_with_one_last_name_do_not_replace_each_other(tmp_path):
    parked = killed_job(tmp_path, "b/out", "b/logs")
    (to := tmp_path / "spare").mkdir()
    assert is_rescued(parked, to)
    found = {str(path.relative_to(to)): path.read_text() for path in to.rglob("result")}
    assert found == {
        "out/rescued-7.0/n1/result": "out",
        "b/out/rescued-7.0/n1/result": "b/out",
        "logs/rescued-7.0/n1/result": "b/logs",
    }


def test_a_directory_that_the_node_does_not_see_is_not_made_on_its_own_disk(tmp_path):
    assert not is_rescued(killed_job(tmp_path), tmp_path / "unmounted")
    assert not (tmp_path / "unmounted").exists()


def test_a_try_that_has_nothing_to_add_keeps_the_record_of_what_was_rescued(tmp_path, mocker):
    mocker.patch.object(journal, "home", lambda: str(tmp_path))
    mocker.patch.object(journal, "_writer", journal._Writer())
    parked = killed_job(tmp_path)
    assert (
        is_rescued(parked, "") and not is_rescued(parked, tmp_path / "unmounted") and is_rescued(parked, "")
    )
    entry = journal.find("7.0.*@n1")
    assert (entry.state, entry.rescued_to, entry.rescued_bytes) == ("rescued", str(tmp_path / "dest"), 3)


def test_a_nodes_own_directory_does_not_pass_for_the_one_that_was_asked_for(tmp_path, mocker):
    mocker.patch.object(journal, "home", lambda: str(tmp_path))
    mocker.patch.object(journal, "_writer", journal._Writer())
    parked, to = killed_job(tmp_path), tmp_path / "spare"
    assert not is_rescued(parked, to)
    (entry,) = (tmp_path / journal.DIRECTORY).glob("*@n1")
    to.mkdir()
    for seen, is_shared in (tmp_path, False), (to, True):
        journal._write(entry.name, {"to": str(to), "to_inode": str(seen.stat().st_ino)})
        assert is_rescued(parked, "") == is_shared == any(to.iterdir())


# Each gets a hold on out/result, and writes there when it is told to.
HOLDS = {
    "a descriptor": ("f = open('out/result', 'r+b', 0); os.chdir('/')", "f.write(b'new')"),
    "a mapping": (
        "m = mmap.mmap(os.open('out/result', os.O_RDWR), 3); os.closerange(3, 99); os.chdir('/')",
        "m[:] = b'new'",
    ),
    "a directory": (
        "d = os.open('out', 0); os.chdir('/')",
        "os.write(os.open('result', 1, dir_fd=d), b'new')",
    ),
    "its working directory": ("pass", "open('out/result', 'w').write('new')"),
}


@pytest.mark.parametrize("hold", HOLDS)
def test_a_rescue_is_not_finished_while_a_process_can_write_more(tmp_path, mocker, hold):
    mocker.patch.object(leftovers, "_ANY", 0)
    parked = killed_job(tmp_path)
    code = "import mmap, os; {}; print(flush=True); input(); {}".format(*HOLDS[hold])
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], cwd=parked, **pipes) as process:
        process.stdout.readline()
        assert not is_rescued(parked, "") and trees.results(tmp_path / "dest") == {"result": "out"}
        with pytest.raises(ScratchError, match=f"process {process.pid}"):
            trim(str(parked), str(parked))
        process.communicate(b"\n")
    assert is_rescued(parked, "")
    assert trees.results(tmp_path / "dest")["rescued-7.0/n1/result"] == "new"


def succeeded_leaving_a_process(top, mocker, **options):
    def wait(*_):
        time.sleep(0.02)  # A tick of the clock that gives files their times.
        return leftovers.Leftovers(1, is_in_scratch=True)

    mocker.patch.object(leftovers, "wait", wait)
    mocker.patch.object(node, "_CLOCK_STEP", 0.01)
    job = LocalJob(top, nodes=1, **options)
    assert job.start(lambda _: trees.write(job.paths["n1"], {"a": "a", "b": "b"})).wait()["status"] == 0
    return job


AFTERWARDS = {
    "nothing": lambda path, dest: None,
    "a result is removed from scratch": lambda path, dest: (path / "a").unlink(),
    "scratch is tidied": lambda path, dest: shutil.rmtree(path),
    "DEST is moved": lambda path, dest: dest.rename(dest.with_name("moved")),
    "a result is removed from DEST": lambda path, dest: (dest / "a").unlink(),
    "a result is edited in DEST": lambda path, dest: (dest / "a").write_text("edited"),
}


@pytest.mark.parametrize("event", AFTERWARDS)
def test_an_idle_process_does_not_let_the_rescue_change_what_was_saved(tmp_path, mocker, event):
    job = succeeded_leaving_a_process(tmp_path, mocker)
    assert not list(job.dest.glob(".scratch-saves/run-*"))
    AFTERWARDS[event](job.paths["n1"], job.dest)
    before = job.dest.exists() and trees.results(job.dest)
    assert job.rescue("n1") and (job.dest.exists() and trees.results(job.dest)) == before


@pytest.mark.parametrize("options", [{}, {"on_success": True, "resumes": False, "is_whole": False}])
def test_what_is_written_after_a_success_is_set_apart(tmp_path, mocker, options):
    job = succeeded_leaving_a_process(tmp_path, mocker, **options)
    trees.write(job.paths["n1"], {"a": "late"})
    assert job.rescue("n1")
    found = {name: text for name, text in trees.results(job.dest).items() if not name.endswith(".txt")}
    assert found == {"a": "a", "b": "b", "rescued-7.0/n1/a": "late"}
