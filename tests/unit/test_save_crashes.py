"""Whoever dies, at whichever step of a save, a job resumes from a state that PATH really had."""

import contextlib
import errno
import functools
import itertools
import os
import random
import shutil
import time
from pathlib import Path

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.run.output import Output
from slurm_scratch.staging.save import apply, claim, commit, copies, spool, stage
from slurm_scratch.staging.save.contents import Contents
from slurm_scratch.staging.save.cut import TICK, Cut
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.together import MAGIC
from slurm_scratch.staging.save.upload import Upload
from tests.rigs import trees
from tests.rigs.cluster import wait_until
from tests.rigs.local_job import CALLER, LocalJob

pytestmark = pytest.mark.timeout(1800)

SEED = int(os.environ.get("SEED", "1"))
# `make test-crashes` takes every step.
STRIDE = int(os.environ.get("STRIDE", "5"))
LOG = 70_000


def state(step):
    """Shards, a pointer to them, a file that is rewritten and a log that grows, by node."""
    return {
        "n1": {f"step-{step}/a": f"a{step}", "latest": f"step-{step}", "log": "." * LOG + "x" * step},
        "n2": {f"step-{step}/b": f"b{step}", "optimizer": f"o{step}"},
    }


def whole(step):
    return state(step)["n1"] | state(step)["n2"] if step else {}


def advance(job, step):
    for node, files in state(step).items():
        for old in job.paths[node].glob("step-*"):
            shutil.rmtree(old)
        trees.write(job.paths[node], files)
    job.log(reached=step)


def trains(*steps):
    """Saves after each step but the last, which is left to the final save."""

    def command(job):
        for step in steps:
            advance(job, step)
            try:
                if step != steps[-1] and job.save():
                    job.log(saved=step)
            except ScratchError:
                pass

    return command


def resumed_step(job, command=lambda _: None):
    events = job.start(command).wait()
    assert events.get("failure") == "", job.said
    first, *others = events["resumed"].values()
    step = int(first.get("latest", "step-0")[5:])
    assert first == whole(step) and all(other == first for other in others), job.said
    return step


def leftovers(dest):
    names = [path.name for path in dest.rglob("*")]
    return [
        name for name in names if name.startswith(("run-", "ended-", ".scratch-tmp")) or name.endswith(".tmp")
    ]


def each_step(tmp_path):
    for step in itertools.count(SEED % STRIDE, STRIDE):
        (top := tmp_path / str(step)).mkdir()
        yield step, top
        shutil.rmtree(top)


def as_first_release_left_it(dest):
    trees.write(
        dest, whole(1) | {"optimizer": "o0", "rescued-3.0/n2/optimizer": "o1", "rescued-3.0/n2.txt": ""}
    )
    os.utime(dest / "optimizer", (1, 1))


@pytest.mark.parametrize("who", [CALLER, "n1", "n2"])
def test_a_participant_is_killed_at_every_step(tmp_path, who):
    for step, top in each_step(tmp_path):
        rng = random.Random(f"{SEED} {who} {step}")
        as_first_release_left_it(top / "dest")
        options = {"mirror": who != "n1"}
        first = LocalJob(top, fault=(who, step, rng.choice(["kill", "kill all", "kill all"])), **options)
        events = first.start(trains(2, 3)).wait()
        if "fault" not in events:
            assert events.get("failure") == "", first.said
            break
        if (pointer := top / "dest/latest").exists():
            assert sorted(os.listdir(top / "dest" / pointer.read_text())) == ["a", "b"], events
        rescued = [node for node in first.roots if rng.random() < 0.7]
        assert all(first.rescue(node) for node in rescued)
        later = {"attempt": 1} if rng.random() < 0.5 else {"job": 8}
        found = resumed_step(LocalJob(top, **later, **options), trains(9))
        is_all_safe = len(rescued) == 2 or events.get("failure") == ""
        least = events.get("reached", 1) if is_all_safe else events.get("saved", 1)
        assert least <= found <= events.get("reached", 1), (step, events.get("fault"), rescued)
        # A rescue that comes late changes nothing.
        assert all(first.rescue(node) for node in first.roots if node not in rescued)
        assert resumed_step(LocalJob(top, job=9, **options)) == 9
        assert not leftovers(top / "dest")
    assert step > 8


def status_if_n2_is_killed_at(job, call, step, command=None):
    @functools.wraps(real := getattr(Saver, call))
    def dies(saver, **arguments):
        if saver.node.name == "n2" and job.events().get("reached") == step:
            os.kill(os.getpid(), 9)
        return real(saver, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Saver, call, dies)
        return job.start(command or trains(1, 2, 3)).wait()["status"]


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("call", ["seize", "review", "bids", "upload", "expect_commit", "accept", "unpin"])
def test_a_node_is_killed_between_the_calls_of_a_pass(tmp_path, call, step):
    first = LocalJob(tmp_path)
    assert status_if_n2_is_killed_at(first, call, step) == 74
    assert "n2: the agent ended" in first.said
    assert first.rescue("n1") and first.rescue("n2")
    assert resumed_step(LocalJob(tmp_path, job=8)) == 3


def test_a_node_that_missed_the_final_commit_rescues_nothing_that_it_saved(tmp_path):
    def command(job):
        top = trees.write(job.paths["n2"], {"rewritten": "1", "grown": "1", "private": "1", "gone": "1"})
        (top / "link").symlink_to("gone")
        assert job.save()
        trees.write(top, {"rewritten": "2", "grown": "12", "new/file": "2"})
        (top / "private").chmod(0o600)
        (top / "gone").unlink()
        (top / "link").unlink()
        (top / "link").symlink_to("grown")
        job.log(reached=2)

    job = LocalJob(tmp_path)
    assert status_if_n2_is_killed_at(job, "expect_commit", 2, command) == 0
    assert job.rescue("n1") and job.rescue("n2")
    assert trees.describe(job.dest) == trees.describe(job.paths["n2"])


@pytest.mark.parametrize("written_later", [None, "db", "db-wal"])
def test_a_database_that_missed_the_final_commit_is_rescued_whole_or_not_at_all(tmp_path, written_later):
    def files(step):
        return {"db": MAGIC + step, "db-wal": step}

    def command(job):
        trees.write(job.paths["n2"], files(b"1"))
        assert job.save()
        trees.write(job.paths["n2"], files(b"2"))
        job.log(reached=2)

    job = LocalJob(tmp_path)
    assert status_if_n2_is_killed_at(job, "expect_commit", 2, command) == 0
    if written_later:
        trees.write(job.paths["n2"], {written_later: files(b"3")[written_later]})
    assert job.rescue("n1") and job.rescue("n2")
    rescued = {path.name: path.read_bytes() for path in job.dest.glob("rescued-*/n2/*")}
    assert rescued == (files(b"2") | {written_later: files(b"3")[written_later]} if written_later else {})
    assert {name: (job.dest / name).read_bytes() for name in files(b"")} == files(b"2")


def test_a_node_that_missed_the_final_commit_rescues_no_later_step_over_it(tmp_path):
    first = LocalJob(tmp_path)
    assert status_if_n2_is_killed_at(first, "expect_commit", 3) == 0
    advance(first, 4)  # As a process would that has outlived COMMAND.
    assert first.rescue("n1") and first.rescue("n2")
    assert (first.dest / "rescued-7.0/n2/step-4/b").read_text() == "b4"
    assert resumed_step(LocalJob(tmp_path, job=8)) == 3


@pytest.mark.parametrize("full_from", [1, 2])
def test_a_rescue_is_whole_though_a_node_had_no_room_for_its_index(tmp_path, monkeypatch, full_from):
    def write(path, *arguments, real=spool.write, **options):
        if "/n2/job/" in os.path.realpath(path) and first.events().get("reached", 0) >= full_from:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(path, *arguments, **options)

    first = LocalJob(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(spool, "write", write)
        first.start(dies_after(1, 2, 3)).wait()
        assert first.rescue("n1") and first.rescue("n2")
    assert resumed_step(LocalJob(tmp_path, job=8)) == 3


def test_a_save_that_had_to_make_room_still_has_what_a_log_grew_by(tmp_path, monkeypatch):
    def write(file, offset, data, real=stage.StagedFile.write):
        if data == b"a3" and list(job.dest.glob(f".scratch-saves/*{copies._SPARE}")):
            job.log(was_full=True)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(file, offset, data)

    def applies_and_dies(*arguments, real=commit.apply):
        outcome = real(*arguments)
        if job.events()["reached"] == 3:
            os.killpg(0, 9)
        return outcome

    LocalJob(tmp_path, job=6).start(trains(1)).wait()
    with monkeypatch.context() as patch:
        patch.setattr(stage.StagedFile, "write", write)
        patch.setattr(commit, "apply", applies_and_dies)
        job = LocalJob(tmp_path)
        assert job.start(trains(2, 3, 4)).wait()["was_full"]
    assert resumed_step(LocalJob(tmp_path, job=8)) == 3


@pytest.mark.parametrize("who", ["rescue of n2", CALLER])
def test_a_rescue_or_the_resume_that_applies_it_is_killed_at_every_step(tmp_path, who):
    def dies(job):
        trains(1, 2)(job)
        os.killpg(0, 9)

    for step, top in each_step(tmp_path):
        first = LocalJob(top, fault=None if who == CALLER else (who, step, "kill"))
        first.start(dies).wait()
        assert first.rescue("n1")
        if who == CALLER:
            assert first.rescue("n2")
            events = LocalJob(top, job=8, fault=(who, step, "kill all")).start(lambda _: None).wait()
        else:
            first.rescue("n2")
            events = first.events()
            first._fault = None
            assert first.rescue("n2")
        assert resumed_step(LocalJob(top, job=9)) == 2, events.get("fault")
        assert not leftovers(top / "dest")
        if "fault" not in events or ("resumed" in events and who == CALLER):
            break
    assert step > 8


def test_an_attempt_that_was_frozen_at_any_step_never_overwrites_a_later_one(tmp_path):
    for step, top in each_step(tmp_path):
        LocalJob(top, job=6, mirror=True).start(trains(1)).wait()
        old = LocalJob(top, fault=(CALLER, step, "freeze"), mirror=True).start(trains(2, 3))
        if not old.wait_until_frozen():
            assert old.wait().get("failure") == "", old.said
            break
        try:
            found = resumed_step(LocalJob(top, attempt=1, mirror=True), trains(9))
            before = old.events()
        finally:
            old.thaw()
        events = old.wait()
        assert before.get("saved", 1) <= found <= before.get("reached", 1)
        assert all(old.rescue(node) for node in old.roots)
        results = trees.results(top / "dest")
        assert {name: text for name, text in results.items() if "rescued-" not in name} == whole(9), events[
            "fault"
        ]
        if found < events.get("reached", 0):
            assert events["failure"] and results["rescued-7.0/n2/optimizer"] == "o3", events["fault"]
        assert resumed_step(LocalJob(top, attempt=2, mirror=True)) == 9
    assert step > 30


@pytest.mark.parametrize("fault", ["kill all", "freeze"])
def test_files_on_their_way_into_many_directories_are_neither_left_nor_late(tmp_path, monkeypatch, fault):
    def version(text):
        return {f"{directory}/f": text for directory in "abc"}

    def writes(text):
        return lambda job: trees.write(job.paths["n1"], version(text))

    monkeypatch.setattr(apply, "IN_ORDER", 1)
    monkeypatch.setattr(apply, "_SPREAD", 2)
    for step, top in each_step(tmp_path):
        trees.write(top / "dest", version("1"))
        old = LocalJob(top, nodes=1, fault=(CALLER, step, fault)).start(writes("22"))
        old.wait_until_frozen()
        try:
            events = LocalJob(top, nodes=1, attempt=1).start(writes("333")).wait()
        finally:
            old.thaw()
        has_met_fault = "fault" in old.wait()
        assert events["resumed"]["n1"] in (version("1"), version("22"))
        results = trees.results(top / "dest")
        assert {name: text for name, text in results.items() if "rescued-" not in name} == version("333")
        if not has_met_fault:
            break
    assert step > 30


def dies_after(*steps):
    def command(job):
        trains(*steps)(job)
        os.killpg(0, 9)

    return command


@pytest.mark.parametrize(("has_crashed", "said"), [(None, "nothing has come from n2"), (True, "n2 crashed")])
def test_rescues_do_not_count_without_a_sound_one_from_every_node(tmp_path, has_crashed, said):
    first = LocalJob(tmp_path)
    first.start(dies_after(1, 2)).wait()
    assert first.rescue("n1") and (has_crashed is None or first.rescue("n2", has_crashed))
    assert resumed_step(second := LocalJob(tmp_path, attempt=1)) == 1
    assert said in second.said


@pytest.mark.parametrize("dest", ["dest", "d/x.tar"])
@pytest.mark.parametrize("resumes", [True, False], ids=["resuming", "plain"])
@pytest.mark.parametrize("later", [{"attempt": 1}, {"job": 8}], ids=["requeued", "another job"])
def test_with_no_whole_save_and_a_node_down_a_resume_starts_anew(tmp_path, dest, resumes, later):
    first = LocalJob(tmp_path, dest=dest, resumes=resumes, is_whole=resumes)
    first.start(dies_after(1)).wait()
    assert first.rescue("n1")
    (rescued,) = tmp_path.glob("d*/**/rescued-7.0")
    before = trees.state(rescued)
    assert resumed_step(second := LocalJob(tmp_path, dest=dest, **later), lambda _: "failed") == 0
    assert "starts without what is in rescued-7.0: nothing has come from n2" in second.said
    assert resumed_step(LocalJob(tmp_path, job=9, dest=dest), trains(2)) == 0
    assert resumed_step(LocalJob(tmp_path, job=10, dest=dest)) == 2
    assert before and trees.state(rescued) == before


def test_nor_does_a_later_run_in_the_same_job_take_some_of_the_rescues(tmp_path):
    (first := LocalJob(tmp_path)).start(dies_after(1)).wait()
    assert first.rescue("n1")
    shutil.rmtree(first.dir)
    assert resumed_step(LocalJob(tmp_path)) == 0


def test_nor_a_resume_after_the_missing_rescue_was_given_up(tmp_path, monkeypatch):
    (first := LocalJob(tmp_path)).start(dies_after(1)).wait()
    assert first.rescue("n1")
    monkeypatch.setattr(claim, "_NEVER_CAME", -1)
    LocalJob(tmp_path, job=8, resumes=False, is_whole=False).start(lambda _: None).wait()
    assert resumed_step(LocalJob(tmp_path, job=9)) == 0


@pytest.mark.parametrize("dest", ["dest", "d/x.tar"])
def test_with_no_whole_save_the_rescues_count_once_the_crashed_node_is_back(tmp_path, dest):
    (first := LocalJob(tmp_path, dest=dest)).start(dies_after(1)).wait()
    assert first.rescue("n1") and first.rescue("n2", has_crashed=True)
    assert resumed_step(second := LocalJob(tmp_path, attempt=1, dest=dest)) == 1
    assert "n2 crashed" in second.said


def test_but_not_if_some_of_them_have_been_deleted(tmp_path):
    (first := LocalJob(tmp_path)).start(dies_after(1)).wait()
    assert first.rescue("n1") and first.rescue("n2", has_crashed=True)
    (first.dest / "rescued-7.0/n2/step-1/b").unlink()
    assert resumed_step(second := LocalJob(tmp_path, attempt=1)) == 0
    assert "some of it has been deleted" in second.said


def test_an_upload_that_was_never_committed_goes_once_a_later_run_has_saved(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(commit, "seal", lambda _: os.killpg(0, 9))
        (first := LocalJob(tmp_path)).start(trains(1)).wait()
    assert first.rescue("n1") and list(first.dest.glob(".scratch-saves/ended-*/*/tree"))
    later = LocalJob(tmp_path, job=8, resumes=False, is_whole=False)
    assert later.start(lambda job: trees.write(job.paths["n1"], {"next": "1"})).wait()["status"] == 0
    assert not list(first.dest.glob(".scratch-saves/ended-*/*/tree"))
    assert first.rescue("n2") and trees.results(first.dest) == whole(1) | {"next": "1"}


def test_a_rescue_leaves_no_temporary_of_a_file_that_its_next_try_links(tmp_path, monkeypatch):
    def command(job):
        trees.write(job.paths["n1"], {"a": "1"})
        os.link(job.paths["n1"] / "a", job.paths["n1"] / "b")
        os.killpg(0, 9)

    def fails_to_link(*_):
        patch.setattr(stage.StagedFile, "write", lambda *_: os.killpg(0, 9))

    (job := LocalJob(tmp_path)).start(command).wait()
    with monkeypatch.context() as patch:
        patch.setattr(stage, "hard_link", fails_to_link)
        assert not job.rescue("n1") and list(job.dest.rglob(".scratch-tmp*"))
    assert job.rescue("n1")
    assert sorted(os.listdir(job.dest / "rescued-7.0/n1")) == ["a", "b"]


def test_a_save_that_a_rebooted_node_has_taken_over_says_so(tmp_path, monkeypatch):
    def rescues_first(generation, seal=commit.seal):
        assert job.rescue("n2", has_crashed=True)
        seal(generation)

    monkeypatch.setattr(commit, "seal", rescues_first)
    job = LocalJob(tmp_path)
    events = job.start(trains(1)).wait()
    assert "a node has begun to rescue this job" in events["failure"], job.said


def test_a_late_rescue_still_counts_after_an_attempt_that_saved_nothing(tmp_path):
    first = LocalJob(tmp_path)
    first.start(dies_after(1, 2)).wait()
    assert first.rescue("n1")
    assert resumed_step(LocalJob(tmp_path, attempt=1), lambda _: "failed") == 1
    assert first.rescue("n2")
    assert resumed_step(LocalJob(tmp_path, attempt=2)) == 2


def test_jobs_that_share_a_dest_leave_alone_the_files_that_they_did_not_hold(tmp_path):
    def waits(job):
        trees.write(job.paths["n1"], {"from-7": "1"})
        job.save()
        os.killpg(0, 19)
        trees.write(job.paths["n1"], {"from-7": "22"})

    def tidies(job):
        trees.write(job.paths["n1"], {"from-8": "1", "tmp": "1"})
        job.save()
        (job.paths["n1"] / "tmp").unlink()

    first = LocalJob(tmp_path, mirror=True).start(waits)
    assert first.wait_until_frozen()
    try:
        assert (
            LocalJob(tmp_path, job=8, resumes=False, running={"7": 0}).start(tidies).wait()["failure"] == ""
        )
        assert trees.results(tmp_path / "dest") == {"from-7": "1", "from-8": "1"}
    finally:
        first.thaw()
    assert first.wait()["failure"] == ""
    assert trees.results(tmp_path / "dest") == {"from-7": "22", "from-8": "1"}


def test_with_no_cut_to_be_had_nothing_is_committed_and_the_file_is_named(tmp_path, mocker):
    """The writer is not COMMAND's, so a pause does not stop it."""
    copy_to = Contents.copy_to

    def disturbed(contents, *arguments):
        if contents.entry.path == b"restless":
            Path("job/out/restless").write_text(os.urandom(4).hex())
        return copy_to(contents, *arguments)

    def command(job):
        trees.write(job.paths["n1"], {"restless": "12345678", "result": "1"})
        with pytest.raises(ScratchError, match=r"nothing was saved.*restless changed"):
            job.save()
        job.log(at_dest=trees.results(job.dest))
        os.killpg(0, 9)

    mocker.patch.object(Contents, "copy_to", disturbed)
    mocker.patch.object(Contents, "clone", return_value=False)
    assert LocalJob(tmp_path, nodes=1).start(command).wait()["at_dest"] == {}


def pass_that_no_node_hears_of(job, cause):
    """It is applied, but then the caller is killed, or gives up on DEST."""

    def fails(_):
        if cause == "killed":
            os.kill(os.getpid(), 9)
        raise ScratchError("stalled")

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(ScratchError):
        patch.setattr(commit, "remove_generation", fails)
        job.save()


@pytest.mark.parametrize("mirror", [True, False])
@pytest.mark.parametrize("cause", ["killed", "stalled"])
def test_a_file_that_keeps_its_size_and_time_outlives_a_pass_that_was_cut_short(tmp_path, cause, mirror):
    def write(job, text):
        trees.write(job.paths["n2"], {"best": text})
        os.utime(job.paths["n2"] / "best", (1, 1))

    def command(job):
        write(job, "2")
        pass_that_no_node_hears_of(job, cause)
        for step in "12":
            trees.write(job.paths["n1"], {"latest": step})
            job.save()

    trees.write(tmp_path / "dest", {"other": ""})
    LocalJob(tmp_path, job=6, mirror=mirror).start(lambda job: write(job, "1")).wait()
    LocalJob(tmp_path, mirror=mirror).start(command).wait()
    removes = LocalJob(tmp_path, job=8, mirror=mirror).start(lambda job: (job.paths["n2"] / "best").unlink())
    assert removes.wait()["resumed"]["n1"].get("best") == "2"
    assert "best" not in LocalJob(tmp_path, job=9).start(lambda _: None).wait()["resumed"]["n1"]
    assert not (tmp_path / "dest/best").exists() and (tmp_path / "dest/removed-8.0/best").exists() != mirror


def test_what_a_pass_that_was_cut_short_has_added_can_still_be_removed(tmp_path):
    def command(job):
        trees.write(job.paths["n1"], {"state": "22", "new": "1"})
        pass_that_no_node_hears_of(job, "stalled")
        (job.paths["n1"] / "new").unlink()
        job.save()
        os.killpg(0, 9)

    trees.write(tmp_path / "dest", {"state": "1"})
    LocalJob(tmp_path, nodes=1).start(command).wait()
    resumed = LocalJob(tmp_path, nodes=1, attempt=1).start(lambda _: None).wait()["resumed"]
    assert resumed == {"n1": {"state": "22"}}


@pytest.mark.parametrize("is_resumed", [True, False])
@pytest.mark.parametrize("is_rescued", [True, False])
def test_what_is_switched_back_after_a_pass_that_was_cut_short_is_saved_again(
    tmp_path, is_rescued, is_resumed
):
    def write(job, slot):
        path = job.paths["n1"]
        trees.write(path, {"d/grows": slot * ord(slot), "d/alike": slot, slot: slot})
        os.utime(path / "d/alike", (1, 1))
        (path / "latest").unlink(missing_ok=True)
        (path / "latest").symlink_to(slot)

    def command(job):
        path = job.paths["n1"]
        if not is_resumed:
            write(job, "a")
            time.sleep(2 * TICK / 1e9)
            job.save()
        (path / "d").rename(path.parent / "d")
        write(job, "b")
        pass_that_no_node_hears_of(job, "stalled")
        shutil.rmtree(path / "d")
        (path.parent / "d").rename(path / "d")
        (path / "latest").unlink()
        (path / "latest").symlink_to("a")
        if not is_rescued:
            job.save()
        os.killpg(0, 9)

    if is_resumed:
        LocalJob(tmp_path, job=6, nodes=1).start(lambda job: write(job, "a")).wait()
    (first := LocalJob(tmp_path, nodes=1, mirror=True)).start(command).wait()
    assert not is_rescued or first.rescue("n1")
    assert LocalJob(tmp_path, job=8, nodes=1).start(lambda _: None).wait()["failure"] == ""
    assert os.readlink(tmp_path / "dest/latest") == "a"
    assert trees.results(tmp_path / "dest/d") == {"grows": "a" * 97, "alike": "a"}


@pytest.mark.parametrize("harm", ["rm", "mv", "rewrite"])
def test_what_happens_to_a_file_after_the_cut_does_not_spoil_the_pass(tmp_path, mocker, harm):
    run = Upload.run

    def late(upload, *arguments):
        path = Path(upload._cut.spec.full_path, "state")
        {"rm": path.unlink, "rewrite": lambda: path.write_text("2")}.get(harm, lambda: path.rename("x"))()
        return run(upload, *arguments)

    def command(job):
        trees.write(job.paths["n1"], {"state": "1"})
        job.save()
        os.killpg(0, 9)

    mocker.patch.object(Upload, "run", late)
    LocalJob(tmp_path, nodes=1).start(command).wait()
    assert trees.results(tmp_path / "dest") == {"state": "1"}


def test_nodes_that_are_at_different_steps_between_the_listings_make_no_cut(tmp_path, mocker):
    """n1 is listed before both nodes move on, and n2 after."""
    look, moved = Cut.look, tmp_path / "moved"

    def staggered(cut, *arguments, **options):
        if os.environ["SLURMD_NODENAME"] == "n1" and not moved.exists():
            found = look(cut, *arguments, **options)
            advance(first, 2)
            moved.touch()
            return found
        wait_until(moved.exists, "n1's listing")
        return look(cut, *arguments, **options)

    def command(job):
        advance(job, 1)
        job.save()
        os.killpg(0, 9)

    mocker.patch.object(Cut, "look", staggered)
    (first := LocalJob(tmp_path)).start(command).wait()
    assert trees.results(tmp_path / "dest") == whole(2)


def test_a_rescue_reaches_a_dest_with_directories_below_the_nodes_name(tmp_path):
    first = LocalJob(tmp_path, dest="dest/\0/deep/er")
    first.start(dies_after(1)).wait()
    assert first.rescue("n1") and first.rescue("n2")
    assert LocalJob(tmp_path, attempt=1, dest="dest/\0/deep/er").start(lambda _: None).wait()[
        "resumed"
    ] == state(1)
    assert trees.results(tmp_path / "dest/n2/deep/er") == state(1)["n2"]


@pytest.mark.parametrize("later", [{"attempt": 1}, {"job": 8}])
def test_a_late_rescue_replaces_nothing_of_a_later_run_that_saved_without_resuming(tmp_path, later):
    first = LocalJob(tmp_path, resumes=False)
    first.start(dies_after(1)).wait()
    LocalJob(tmp_path, resumes=False, **later).start(lambda job: trains(2)(job) or "failed").wait()
    assert first.rescue("n1") and first.rescue("n2")
    # In place, another job would have left its step beside the later one.
    left = {"step-1/a": "a1", "step-1/b": "b1"} if "job" in later else {}
    for job in 9, 10:
        assert (
            LocalJob(tmp_path, job=job).start(lambda _: "failed").wait()["resumed"]["n1"] == whole(2) | left
        )
    assert (tmp_path / "dest/rescued-7.0/n1/latest").read_text() == "step-1"


def test_a_save_over_older_files_is_finished_by_the_agents_or_the_next_job(tmp_path):
    """The caller dies in a pass, and COMMAND writes nothing more."""
    for step, top in each_step(tmp_path):
        trees.write(top / "dest", {"a": "old", "b": "old"})
        time.sleep(0.01)

        def command(job):
            trees.write(job.paths["n1"], {"a": "newer", "b": "newer"})
            job.save()
            job.log(saved=True)

        fault = CALLER, step, ("kill", "kill all")[step // STRIDE % 2]
        events = LocalJob(top, nodes=1, resumes=step // STRIDE % 4 < 2, fault=fault).start(command).wait()
        resumed = LocalJob(top, nodes=1, job=8).start(lambda _: None).wait()["resumed"]["n1"]
        assert resumed in ({"a": "old", "b": "old"}, {"a": "newer", "b": "newer"}), events
        if "saved" in events:
            break
    assert resumed["a"] == "newer"


def test_a_rescue_that_ends_while_the_next_attempt_starts_is_not_taken_alone(tmp_path, mocker):
    first, prepare = LocalJob(tmp_path), Output.open
    first.start(dies_after(1, 2)).wait()
    mocker.patch.object(Output, "open", lambda output: first.rescue("n1") and prepare(output))
    assert resumed_step(LocalJob(tmp_path, attempt=1)) == 1
    assert (tmp_path / "dest/rescued-7.0/n1.txt").exists()


def test_a_large_hole_is_not_read_or_written_by_a_rescue(tmp_path):
    def command(job):
        with open(job.paths["n1"] / "f", "wb") as file:
            file.seek(1 << 40)
            file.write(b"end")
        os.killpg(0, 9)

    (job := LocalJob(tmp_path, nodes=1)).start(command).wait()
    assert job.rescue("n1")
    with open(job.dest / "f", "rb") as file:
        file.seek((1 << 40) - 1)
        assert file.read() == b"\0end" and os.fstat(file.fileno()).st_blocks < 10_000


def test_a_pass_does_not_read_again_the_files_that_nodes_hold_under_one_name(tmp_path, mocker):
    read, log = Contents.read, tmp_path / "read"

    def logged(contents, start=0):
        with open(log, "ab") as file:
            file.write(contents.entry.path + b"\n")
        return read(contents, start)

    def command(job):
        for node, path in job.paths.items():
            trees.write(path, {"same": "s", "differs": node})
        time.sleep(2 * TICK / 1e9)  # A younger file's times would not show another write.
        job.save()
        log.unlink()
        trees.write(job.paths["n2"], {"new": "1"})
        job.save()

    mocker.patch.object(Contents, "read", logged)
    assert LocalJob(tmp_path).start(command).wait()["failure"] == ""
    assert set(log.read_text().split()) == {"new"}
    assert trees.results(tmp_path / "dest") == {"same": "s", "differs": "n1", "differs.n2": "n2", "new": "1"}
