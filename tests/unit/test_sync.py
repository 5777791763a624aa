"""`sync` among local agents, and what the saves that follow it leave in DEST."""

import os
import random
import shutil
import threading
import time

import pytest

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.staging.sync.caller import Sync
from slurm_scratch.staging.sync.node import is_synced_since
from slurm_scratch.staging.sync.plan import Conflict
from tests.rigs.agents import LocalProcesses
from tests.rigs.local_job import SCRATCH, LocalJob


def sync(job, path="out"):
    with Agents(None, 60, launcher=LocalProcesses(job.roots)) as agents:
        work = Sync(agents, SCRATCH, path, Config())
        work.take_turn()
        work.run()
    return work.synced


def write(job, node, name, text):
    (path := job.paths[node] / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def tree(top):
    """Each name with its text, its link, or None for a directory."""

    def content(path):
        return f"-> {os.readlink(path)}" if path.is_symlink() else None if path.is_dir() else path.read_text()

    found = {str(path.relative_to(top)): path for path in top.rglob("*")}
    return {name: content(path) for name, path in found.items() if not name.startswith(".scratch-")}


def on_all(job):
    first, *others = map(tree, job.paths.values())
    assert others == [first] * len(others)
    return first


@pytest.fixture
def job(tmp_path):
    return LocalJob(tmp_path, nodes=3)


def test_each_node_gets_what_the_others_made_as_they_made_it(job):
    write(job, "n1", "a", "1")
    write(job, "n2", "deep/er/b\udcff\n", "")
    (job.paths["n2"] / "latest").symlink_to("a")
    (job.paths["n2"] / "empty").mkdir(0o750)
    (job.paths["n1"] / "a").chmod(0o500)
    with open(job.paths["n1"] / "sparse", "w") as file:
        file.write("x" * (3 << 20))
        file.truncate(40 << 20)
    assert sync(job).copied_files == 4
    assert on_all(job).keys() == {"a", "deep", "deep/er", "deep/er/b\udcff\n", "latest", "empty", "sparse"}
    for name in "a", "sparse":
        made, copy = (job.paths["n1"] / name).stat(), (job.paths["n3"] / name).stat()
        assert (copy.st_mode, copy.st_mtime_ns) == (made.st_mode, made.st_mtime_ns)
    assert (job.paths["n3"] / "sparse").stat().st_blocks * 512 < 8 << 20
    assert (job.paths["n3"] / "empty").stat().st_mode & 0o777 == 0o750
    assert sync(job).copied_files == 0


def test_a_change_or_removal_on_one_node_wins(job):
    for name in "changed", "removed", "to-directory", "to-file/a", "gone/a", "kept/a", "same-time":
        write(job, "n1", name, "old")
    sync(job)
    write(job, "n2", "changed", "new")
    (job.paths["n3"] / "removed").unlink()
    (job.paths["n3"] / "to-directory").unlink()
    write(job, "n3", "to-directory/a", "new")
    for name in "to-file", "gone", "kept":
        shutil.rmtree(job.paths["n2"] / name)
    write(job, "n2", "to-file", "new")
    write(job, "n1", "kept/b", "new")
    before = (job.paths["n3"] / "same-time").stat().st_mtime_ns
    write(job, "n3", "same-time", "new")
    os.utime(job.paths["n3"] / "same-time", ns=(before, before))
    os.link(job.paths["n1"] / "changed", job.roots["n1"] / "another-name")
    sync(job)
    files = dict.fromkeys(["changed", "to-directory/a", "to-file", "kept/b", "same-time"], "new")
    assert on_all(job) == files | {"to-directory": None, "kept": None}


@pytest.mark.parametrize("other", ["changes", "removes", "makes a file of its directory"])
def test_different_changes_to_one_name_change_nothing(job, other):
    write(job, "n1", "d/x", "old")
    sync(job)
    write(job, "n1", "d/x" if other != "makes a file of its directory" else "d/new", "one")
    write(job, "n3", "harmless", "new")
    if other == "changes":
        write(job, "n2", "d/x", "two")
    elif other == "removes":
        (job.paths["n2"] / "d/x").unlink()
    else:
        shutil.rmtree(job.paths["n2"] / "d")
        write(job, "n2", "d", "two")
    before = list(map(tree, job.paths.values()))
    with pytest.raises(Conflict, match=r"different changes to out/d(/x)? \(n\[1-2\]\)"):
        sync(job)
    assert list(map(tree, job.paths.values())) == before


def test_a_read_only_directory_takes_changes_and_stays_read_only(job):
    write(job, "n1", "d/a", "old")
    (job.paths["n1"] / "d").chmod(0o555)
    sync(job)
    (job.paths["n1"] / "d").chmod(0o755)
    (job.paths["n1"] / "d/a").rename(job.paths["n1"] / "d/b")
    (job.paths["n1"] / "d").chmod(0o555)
    sync(job)
    assert on_all(job) == {"d": None, "d/b": "old"}
    assert {(path / "d").stat().st_mode & 0o777 for path in job.paths.values()} == {0o555}


def test_the_same_change_on_two_nodes_is_no_conflict(job):
    for node in "n1", "n2":
        write(job, node, "config", "same")
    sync(job)
    assert on_all(job) == {"config": "same"}


def test_syncs_of_a_file_and_of_its_directory_share_their_base(job):
    write(job, "n1", "d/a", "1")
    write(job, "n1", "d/b", "1")
    sync(job, "out/d/a")
    assert tree(job.paths["n2"]) == {"d": None, "d/a": "1"}
    write(job, "n2", "d/a", "2")
    sync(job, "")
    write(job, "n3", "d/b", "3")
    sync(job, "out/d")
    assert on_all(job) == {"d": None, "d/a": "2", "d/b": "3"}
    with pytest.raises(ScratchError, match="does not exist on any node"):
        sync(job, "out/typo")


def test_what_was_staged_in_is_the_base(job, tmp_path):
    (tmp_path / "out").mkdir()
    for name in "ab":
        (tmp_path / "out" / name).write_text("old")
    with Agents(None, 60, launcher=LocalProcesses(job.roots)) as agents:
        StageIn(agents, SCRATCH, Config(), StageInOptions()).stage([str(tmp_path / "out")])
    write(job, "n2", "a", "new")
    (job.paths["n3"] / "b").unlink()
    sync(job)
    assert on_all(job) == {"a": "new"}
    write(job, "n1", "b", "again")
    sync(job)
    assert on_all(job) == {"a": "new", "b": "again"}


@pytest.mark.parametrize("is_cleared", [True, False])
def test_what_one_node_has_staged_in_since_the_last_sync_is_its_change(job, tmp_path, is_cleared):
    (tmp_path / "out").mkdir()
    for text in "old", "newer":
        for name in "abc":
            (tmp_path / "out" / name).write_text(text)
        for path in job.paths.values() if is_cleared else ():
            shutil.rmtree(path, ignore_errors=True)
        with Agents(None, 60, launcher=LocalProcesses(job.roots)) as agents:
            StageIn(agents, SCRATCH, Config(), StageInOptions(shard=True)).stage([str(tmp_path / "out")])
        sync(job)
        assert on_all(job) == dict.fromkeys("abc", text)


def test_a_log_that_keeps_growing_is_synced_as_far_as_it_had_come(job):
    write(job, "n1", "log", "")
    ended = threading.Event()

    def keep_writing():
        with open(job.paths["n1"] / "log", "a", buffering=1) as log:
            while not ended.wait(0.001):
                print(time.time(), file=log)

    launcher = LocalProcesses(job.roots)
    (writer := threading.Thread(target=keep_writing)).start()
    with Agents(None, 60, launcher=launcher) as agents:
        try:
            (work := Sync(agents, SCRATCH, "out", Config())).take_turn()
            work.run()
        finally:
            ended.set()
            writer.join()
    assert tree(job.paths["n1"])["log"].startswith(tree(job.paths["n2"])["log"])
    sync(job)
    assert on_all(job)["log"]


def test_one_node_has_nothing_to_sync_but_refuses_a_bad_path(scratch):
    (scratch.dir / "out").mkdir()
    assert '"nodes": 1' in scratch("sync", "--json", "out").stdout
    assert "does not exist" in scratch("sync", "typo", status=1).stderr
    assert "is not inside" in scratch("sync", "..", status=2).stderr
    assert "is not a path" in scratch("sync", "", status=2).stderr


def finished(job, command):
    events = job.start(command).wait()
    assert (events.get("status"), events.get("failure")) == (0, ""), job.said
    return events


@pytest.mark.parametrize("dest", ["dest", "dest/%N"])
def test_after_a_resume_the_resumed_state_is_the_base(tmp_path, dest):
    def first(job):
        for name in "changed", "removed":
            write(job, "n1", name, "old")
        sync(job)
        for node in job.paths:
            write(job, node, "config", "same")

    def second(job):
        write(job, "n2", "changed", "new")
        (job.paths["n1"] / "removed").unlink()
        job.save()
        job.log(copied=sync(job).copied_files)

    finished(LocalJob(tmp_path, dest=dest), first)
    assert finished(job := LocalJob(tmp_path, job=8, dest=dest), second)["copied"] == 1
    assert on_all(job) == tree(tmp_path / dest.replace("%N", "n1")) == {"changed": "new", "config": "same"}


@pytest.mark.parametrize("dest", ["dest", "dest/%N"])
def test_files_of_one_name_that_nodes_resumed_as_their_own_are_a_conflict(tmp_path, dest):
    def first(job):
        for node, path in job.paths.items():
            write(job, node, "same-size-and-time", node)
            os.utime(path / "same-size-and-time", (1, 1))
            for name in "changed", "removed":
                write(job, node, name, node * int(node[1]))

    def second(job):
        write(job, "n1", "changed", "new")
        (job.paths["n1"] / "removed").unlink()
        for name in "same-size-and-time", "changed", "removed":
            with pytest.raises(Conflict, match=name):
                sync(job, f"out/{name}")

    finished(LocalJob(tmp_path, dest=dest), first)
    finished(LocalJob(tmp_path, job=8, dest=dest), second)


@pytest.mark.parametrize("ending", ["save", "rescue"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SCRATCH_TEST_SEEDS", "4"))))
def test_a_job_that_syncs_leaves_what_it_would_in_one_shared_directory(tmp_path, seed, ending):
    """Between two syncs, each name is changed by one node at most."""
    names = ["a", "b", "c", "d/a", "d/b"]

    def command(job):
        dice, owners, expected = random.Random(seed), {}, {}
        for node in job.paths:
            write(job, node, f"own-{node}", expected.setdefault(f"own-{node}", node))
        for step in range(24):
            name, luck = dice.choice(names), dice.random()
            if luck < 0.2:
                sync(job)
                owners.clear()
                assert {name: text for name, text in on_all(job).items() if text} == expected
            elif luck < 0.4:
                job.save()
            elif (node := owners.setdefault(name, dice.choice(list(job.paths)))) and luck < 0.6:
                (job.paths[node] / name).unlink(missing_ok=True)
                expected.pop(name, None)
            else:
                write(job, node, name, expected.setdefault(name, "") + str(step))
                expected[name] += str(step)
        job.log(expected=expected)
        if ending == "rescue":
            os.killpg(0, 9)

    job = LocalJob(tmp_path, nodes=3, is_whole=bool(seed % 2), resumes=bool(seed % 2))
    if ending == "rescue":
        events = job.start(command).wait()
        assert all(map(job.rescue, job.roots))
    else:
        events = finished(job, command)
    assert {name: text for name, text in tree(job.dest).items() if text} == events.get("expected"), job.said


def test_a_directory_that_one_node_removes_after_a_sync_leaves_dest(tmp_path):
    def command(job):
        for name in "gone/deep/a", "kept/a", "other":
            write(job, "n1", name, "old")
        sync(job)
        job.save()
        for name in "gone", "kept":
            shutil.rmtree(job.paths["n2"] / name)
        write(job, "n1", "kept/b", "new")

    finished(job := LocalJob(tmp_path), command)
    assert tree(job.dest) == {"kept": None, "kept/b": "new", "other": "old"}


def test_a_sync_does_not_stand_in_for_a_call_that_came_after_another_node_had_listed(job):
    write(job, "n1", "a", "1")
    with Agents(None, 60, launcher=LocalProcesses(job.roots)) as agents:
        work, before = Sync(agents, SCRATCH, "out", Config()), time.time_ns()
        work.take_turn()
        # From now on n1 may list at any moment, however much later n2 does.
        after = time.time_ns()
        work.run()
    scratch = str(job.paths["n2"].parent)
    assert is_synced_since(scratch, "out", before)
    assert not is_synced_since(scratch, "out", after)
