"""What one run has left, at DEST or in PATH, does not spoil the next."""

import os
import time

import pytest

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.save import commit, rescue
from slurm_scratch.staging.save.apply import Apply
from slurm_scratch.staging.save.rescue import Parts
from tests.rigs import trees
from tests.rigs.local_job import LocalJob, in_child
from tests.rigs.site import NEEDS, side_by_side
from tests.unit.test_save_cases import assert_like_in_place, at_dest, resumed, run

pytestmark = pytest.mark.needs(*NEEDS)

ONE_JOB = "export LOCAL_SCRATCH=$TMPDIR/s; mkdir $LOCAL_SCRATCH\n"


def dies_after(write):
    def command(job):
        write(job.paths)
        os.killpg(0, 9)

    return command


@pytest.mark.parametrize(("has_hard_links", "directories"), [(True, 1), (True, 9), (False, 9)])
def test_a_rescue_and_a_resume_can_apply_one_commit_at_once(
    tmp_path, monkeypatch, has_hard_links, directories
):
    if not has_hard_links:
        for module in "apply", "moves":
            monkeypatch.setattr(f"slurm_scratch.staging.save.{module}.hard_link", lambda *_: False)
    old, new = (
        {f"{number % directories}/{number}": text for number in range(1500)} for text in ("old", "newer")
    )
    trees.write(tmp_path / "dest", old)
    (first := LocalJob(tmp_path, nodes=1)).start(
        dies_after(lambda paths: trees.write(paths["n1"], new))
    ).wait()
    rescuer = in_child(lambda: first.rescue("n1"))
    while (
        not any(first.dest.glob(".scratch-saves/*/rescues/commit"))
        and (first.dest / "0/0").stat().st_size == 3
    ):
        time.sleep(0.001)
    events = LocalJob(tmp_path, nodes=1, job=8, patience=30).start(lambda _: None).wait()
    os.waitpid(rescuer, 0)
    assert events["resumed"]["n1"] == new and trees.results(first.dest) == new


def test_a_node_that_comes_after_a_partial_commit_has_begun_is_still_rescued(tmp_path):
    def write(paths):
        for node, path in paths.items():
            trees.write(path, {node: node})

    for step in range(0, 60, 4):
        (top := tmp_path / str(step)).mkdir()
        (first := LocalJob(top)).start(dies_after(write)).wait()
        first.rescue("n1")
        events = LocalJob(top, job=8, fault=("caller", step, "kill all")).start(lambda _: None).wait()
        assert first.rescue("n2") and "n2" in trees.results(first.dest).values(), step
        if "fault" not in events:
            break


def test_a_rescue_that_is_repeated_still_replaces_a_file_with_a_directory(tmp_path):
    def write(paths):
        (paths["n1"] / "x").unlink()
        trees.write(paths["n1"], {"x/f": "2"})

    trees.write(tmp_path / "dest", {"x": "1"})
    (job := LocalJob(tmp_path)).start(dies_after(write)).wait()
    assert all(map(job.rescue, ["n1", "n1", "n2"])) and trees.results(job.dest) == {"x/f": "2"}


def test_a_part_that_was_handed_in_before_its_node_crashed_still_counts(tmp_path):
    (job := LocalJob(tmp_path)).start(dies_after(lambda paths: trees.write(paths["n1"], {"f": "1"}))).wait()
    assert job.rescue("n1")
    (job.paths["n1"] / "f").write_text("")
    assert job.rescue("n1", has_crashed=True) and job.rescue("n2")
    assert trees.results(job.dest) == {"f": "1"}


def test_a_checkpoint_that_one_node_removes_is_not_put_back_by_another(tmp_path):
    def command(job):
        (job.paths["n1"] / "step-10").rename(job.paths["n1"] / "step-20")
        job.save()

    trees.write(tmp_path / "dest", {"step-10": "1"})
    (job := LocalJob(tmp_path)).start(command).wait()
    assert trees.results(job.dest) == {"step-20": "1"}


@pytest.mark.parametrize("name", ["old", "old.tmp", "step.tmp/old"])
@pytest.mark.parametrize("is_removed", [True, False], ids=["removed", "replaced"])
def test_a_last_good_copy_goes_after_a_sound_save_whatever_its_name(tmp_path, name, is_removed):
    def fails(job):
        if is_removed:
            (job.paths["n1"] / name).unlink()
        else:
            trees.write(job.paths["n1"], {name: "half"})
        return "failed"

    def succeeds(job):
        trees.write(job.paths["n1"], {"new" if is_removed else name: "whole"})

    trees.write(tmp_path / "dest", {name: "1", "other": "1"})
    (first := LocalJob(tmp_path, nodes=1)).start(fails).wait()
    assert any(first.dest.glob(f".scratch-saves/replaced-*/{name}"))
    assert LocalJob(tmp_path, nodes=1, job=8).start(succeeds).wait()["status"] == 0
    assert not any(first.dest.glob(".scratch-saves/replaced-*"))


def test_files_of_zeros_that_differ_in_size_are_both_kept(tmp_path):
    def command(job):
        trees.write(job.paths["n1"], {"f": ""})
        trees.write(job.paths["n2"], {"f": bytes(5000)})

    (job := LocalJob(tmp_path)).start(command).wait()
    assert {name: len(text) for name, text in trees.results(job.dest).items()} == {"f": 0, "f.n2": 5000}


def test_the_closing_line_counts_a_file_once_however_many_nodes_hold_it(tmp_path):
    def command(job):
        for node, path in job.paths.items():
            trees.write(path, {"same": "1", node: "1"})

    trees.write(tmp_path / "dest", {"a": "1", "b": "1"})
    (job := LocalJob(tmp_path)).start(command).wait()
    assert "5 files, 5 B" in job.said.splitlines()[-1]


@side_by_side
def test_a_second_run_leaves_an_edit_that_was_made_at_dest_in_between(site):
    site.run(ONE_JOB + run("echo raw >table") + "echo mended >d/table; sleep 0.1\n" + run("echo >other"))
    assert at_dest(site) == {"table": "mended\n", "other": "\n"}


@side_by_side
def test_links_that_command_moves_into_dest_stay_there(site):
    work = (
        "echo 1 >best; ln best last; ln -s best latest; await test -e ~/d/latest; sleep 1; mv * ~/d; touch z"
    )
    site.run("export TMPDIR=/mnt/ram\n" + run(work, "--every 0.2s"))
    assert at_dest(site) == {"best": "1\n", "last": "1\n", "latest": "1\n", "z": ""}


@side_by_side
def test_an_input_from_elsewhere_is_no_result(site):
    site.run("mkdir w; echo 1 >ref; cd w; scratch run --here --in ../ref -- cp ref copy")
    assert trees.results(site.home / "w") == {"copy": "1\n"}


@side_by_side
def test_a_rescue_that_is_not_whole_does_not_join_a_later_runs_results(site):
    look, seen = resumed(site)
    site.run(run("touch step-90 lock; chmod 0 lock", may_fail=True) + run("touch step-10") + look)
    assert os.listdir(seen) == ["step-10"]


@side_by_side
def test_a_rescue_that_is_blocked_can_be_moved_out_of_the_way(site):
    look, seen = resumed(site)
    site.run("mkdir d; ln -s .. d/logs\n" + run("mkdir logs; touch logs/x", "--every 1h", may_fail=True))
    assert "move rescued-local.0 out of" in site.run(resumed(site, may_fail=True)[0])
    site.run("mv d/rescued-* .\n" + look)
    assert os.listdir(seen) == ["logs"]


@side_by_side
def test_outputs_that_were_left_at_different_cuts_can_be_resumed_after_a_later_run(site):
    line = "scratch run --out a:da --out b:db {} -- bash -ec 'cd $LOCAL_SCRATCH; {}'".format
    spoil_b = "touch a/x b/y; await test -e ~/db/y; sleep .5; echo >a/x; : >b/z; chmod 0 b/z"
    site.run(f"""
        {line("--every 0.2s", spoil_b)} || :
        {line("--every 1h", "echo 3 >a/x; echo 3 >b/y")}
        {line("--resume", "cat a/x b/y >~/seen")}""")
    assert (site.home / "seen").read_text() == "3\n3\n"


@side_by_side
def test_removing_a_directory_whose_files_were_not_given_is_no_success(site):
    for name, work in {"a": "rm -r parts", "b": "mv parts old"}.items():
        line = f"scratch run --here --in in -- sh -c '{work}; mkdir parts; touch parts/0' || echo status $?"
        said = site.run(f"mkdir -p {name}/parts; cd {name}; touch in parts/9; sleep 0.1; {line}")
        assert "status 74" in said and "add it to --in" in said
        assert trees.results(site.home / name) == {"in": "", "parts/0": "", "parts/9": ""}


@side_by_side
def test_each_removal_of_one_name_is_kept_without_mirror(site):
    line = "scratch run --here --no-mirror -- rm f"
    site.run(f"mkdir d; cd d; touch k; echo first >f; {line}; echo second >f; {line}")
    assert sorted(at_dest(site).values()) == ["", "first\n", "second\n"]


@side_by_side
def test_names_that_only_look_like_ours_are_results(site):
    assert_like_in_place(
        site, "mkdir removed-0.5 failed-2024.01; echo 1 >removed-0.5/a", "ls -R * >../l; mv ../l ."
    )
    look, seen = resumed(site)
    site.run(run("touch state.tmp", "--resume") + look)
    assert os.listdir(seen) == ["state.tmp"]


@side_by_side
def test_a_dest_with_room_for_two_checkpoints_is_enough_after_a_failure(site):
    rotate = "head -c 1500k /dev/urandom >c{}; rm -f c{}".format
    script = run(rotate(1, 0), "--resume") + run(f"{rotate(2, 1)}; exit 1", "--resume", may_fail=True)
    (site.home / "d").mkdir()
    mount = "mount -t tmpfs -o size=4m,uid=65534 tmpfs /mnt/home/d"
    site.run(script + run(rotate(3, 2), "--resume") + "ls d >seen", as_root=mount)
    assert (site.home / "seen").read_text() == "c3\n"


def test_two_who_finish_a_commit_into_many_directories_both_apply_its_removals(tmp_path, monkeypatch):
    def command(job):
        trees.write(job.paths["n1"], new)
        (job.paths["n1"] / "gone").unlink()
        monkeypatch.setattr(commit, "apply", lambda *_: os.killpg(0, 9))

    def finish():
        outcome = commit.apply(str(generation), Meter())
        assert not (outcome.blocked or outcome.conflicts or outcome.is_partial)

    old, new = ({f"{number % 8}/{number}": text for number in range(1000)} for text in ("old", "newer"))
    trees.write(tmp_path / "dest", old | {"gone": ""})
    (job := LocalJob(tmp_path, nodes=1)).start(command).wait()
    (generation,) = (path.parent for path in job.dest.glob(".scratch-saves/run-*/*/commit"))
    assert [os.waitpid(pid, 0)[1] for pid in [in_child(finish), in_child(finish)]] == [0, 0]
    assert trees.results(job.dest) == new


def test_a_file_that_two_nodes_remove_at_once_is_kept_under_its_own_name(tmp_path, monkeypatch):
    """On a file server their steps are taken side by side. Here one is taken in the middle of the other."""
    place_to_keep = Apply._place_to_keep

    def overtaken(apply, step, *arguments, **options):
        monkeypatch.setattr(Apply, "_place_to_keep", place_to_keep)
        apply._remove(step)
        return place_to_keep(apply, step, *arguments, **options)

    def command(job):
        for path in job.paths.values():
            (path / "gone").unlink()
        monkeypatch.setattr(Apply, "_place_to_keep", overtaken)

    trees.write(tmp_path / "dest", {"gone": "1", "stays": "2"})
    assert (job := LocalJob(tmp_path, mirror=False)).start(command).wait()["status"] == 0
    assert trees.results(job.dest) == {"removed-7.0/gone": "1", "stays": "2"}


def test_a_rescue_clears_the_part_that_a_killed_try_had_half_written(tmp_path):
    (job := LocalJob(tmp_path)).start(dies_after(lambda paths: trees.write(paths["n1"], {"f": "1"}))).wait()
    (directory,) = job.dest.glob(".scratch-saves/run-*")
    trees.write(directory, {"part-n1.0123abcd.tmp": "", "part-n1.b.0123abcd.tmp": "another node's"})
    assert job.rescue("n1")
    assert [path.name for path in job.dest.rglob("*.tmp")] == ["part-n1.b.0123abcd.tmp"]


@pytest.mark.parametrize("name", ["dest", "x.tar"])
def test_a_resume_goes_on_if_a_rescue_commits_while_it_is_planning_the_same(tmp_path, monkeypatch, name):
    def write(paths):
        for node, path in paths.items():
            trees.write(path, {node: "1"})

    def overtaken(parts, *arguments):
        monkeypatch.setattr(Parts, "_plan", plan)
        with monkeypatch.context() as patch:
            patch.setattr(rescue, "discard", lambda _: None)
            Parts(parts._directory, Meter()).commit()
        return plan(parts, *arguments)

    (first := LocalJob(tmp_path, dest=f"d/{name}")).start(dies_after(write)).wait()
    with monkeypatch.context() as patch:
        patch.setattr(rescue, "finish", lambda *_: None)
        assert first.rescue("n1") and first.rescue("n2")
    plan = Parts._plan
    monkeypatch.setattr(Parts, "_plan", overtaken)
    events = (second := LocalJob(tmp_path, job=8, dest=f"d/{name}")).start(lambda _: None).wait()
    assert events.get("resumed") == {node: {"n1": "1", "n2": "1"} for node in second.paths}, second.said
    assert "rescued-" not in second.said
