"""What release 0.2.1 left at DEST and on the nodes opens whole. record_saves.py shows how each was made."""

import itertools
import shutil

import pytest

from tests.fixtures import saves
from tests.rigs import trees
from tests.rigs.site import NEEDS, side_by_side

pytestmark = pytest.mark.needs(*NEEDS)

OLD_JOB, JOBS = 11, itertools.count(12)
PLAIN = {"earlier": "before\n", "result": "new\n", "latest": "new\n", "sub/key": "secret\n"}
STEP_1 = {"step-1/n1": "1\n", "step-1/n2": "1\n"}
STEP_2 = {"args": "lr\n", "latest": "2\n", "step-2/n1": "2\n", "step-2/n2": "2\n"}
COMMITTED = {"log": "line\n" * 20000 + "end\n", "latest": "2\n"} | {f"step-2/{n}": "2\n" for n in range(65)}
COMMITS = ["commit_not_begun", "commit_before_its_pointer", "commit_amid_its_removals"]


def rescue(site, *nodes):
    for node in nodes:
        site.rescue(OLD_JOB, node)


def resume(site, then="true", nodes=1, **options):
    """What every node was given."""
    job = next(JOBS)
    look = f"cd $LOCAL_SCRATCH/o; cp -a . ~/seen-{job}-$(hostname); {then}"
    said = site.run(
        f"scratch run --out o:d --resume -- srun bash -ec '{look}'", job=job, nodes=nodes, **options
    )
    first, *others = (trees.read(path) for path in site.home.glob(f"seen-{job}-*"))
    assert others == [first] * (nodes - 1), said
    return first


def at_dest(site):
    return trees.results(site.home / "d")


def assert_step_1_stays_and_never_comes_back(site):
    assert resume(site, "echo 3 >args; exit 1", nodes=2, status=1) == STEP_2
    assert resume(site, "echo 4 >args", nodes=2) == STEP_2 | {"args": "3\n"}
    site.run("scratch run --out o:d -- sh -c 'echo 5 >$LOCAL_SCRATCH/o/args'", job=next(JOBS))
    for _ in range(2):
        assert resume(site) == STEP_2 | {"args": "5\n"}
    assert at_dest(site) == STEP_1 | STEP_2 | {"args": "5\n"}


@side_by_side
def test_parked_results_take_their_own_names(site):
    saves.load(site, "parked_out")
    rescue(site, "n1")
    assert at_dest(site) == PLAIN
    found = trees.state(site.home / "d")
    assert found["sub/key"].startswith("-rw------- ")
    assert found["latest"].endswith(" to result")
    assert "old\n" in trees.texts(site.home / "d"), "the job was killed, so the last good copy stays"
    assert resume(site) == PLAIN


@side_by_side
def test_a_rescue_that_is_run_again_changes_nothing(site):
    saves.load(site, "parked_out")
    rescue(site, "n1", "n1")
    assert at_dest(site) == PLAIN


@side_by_side
def test_parked_results_of_here_leave_an_edit_to_a_file_that_the_job_did_not_change(site):
    saves.load(site, "parked_here")
    site.run("echo edited >d/unchanged")
    rescue(site, "n1")
    assert at_dest(site) == {
        "unchanged": "edited\n",
        "changed": "after\n",
        "made": "new\n",
        "removed": "before\n",
    }


@side_by_side
def test_parked_results_of_here_do_not_replace_an_edit_to_a_file_that_the_job_changed(site):
    saves.load(site, "parked_here")
    site.run("echo edited >d/changed")
    site.rescue(OLD_JOB, "n1", status=None)
    assert at_dest(site)["changed"] == "edited\n"
    assert at_dest(site)["rescued-11.0/n1/changed"] == "after\n"


@side_by_side
@pytest.mark.parametrize("order", [("n1", "n2"), ("n2", "n1")], ids="-".join)
def test_parked_results_of_two_nodes_commit_when_both_have_come(site, order):
    saves.load(site, "parked_on_two_nodes")
    rescue(site, order[0])
    assert at_dest(site)["latest"] == "1\n"
    rescue(site, order[1])
    assert at_dest(site) == STEP_1 | STEP_2
    assert_step_1_stays_and_never_comes_back(site)


@side_by_side
def test_parked_results_of_a_job_with_mirror_remove_what_it_removed(site):
    saves.load(site, "parked_with_mirror")
    rescue(site, "n1", "n2")
    assert at_dest(site) == STEP_2
    assert resume(site, nodes=2) == STEP_2


@side_by_side
def test_parked_results_of_a_node_that_crashed_do_not_replace_the_last_whole_save(site):
    saves.load(site, "parked_on_two_nodes")
    site.reboot("n2")
    rescue(site, "n1", "n2")
    assert resume(site, nodes=2) == STEP_1 | {"args": "lr\n", "latest": "1\n"}
    assert at_dest(site)["rescued-11.0/n2/step-2/n2"] == "2\n"


@side_by_side
@pytest.mark.parametrize("name", COMMITS)
def test_a_rescue_finishes_a_commit_that_was_cut_short(site, name):
    saves.load(site, name)
    rescue(site, "n1")
    assert at_dest(site) == COMMITTED
    assert resume(site) == COMMITTED


@side_by_side
@pytest.mark.parametrize("name", COMMITS)
def test_a_resume_finishes_a_commit_of_a_node_that_is_down(site, name):
    saves.load(site, name)
    shutil.rmtree(site.local("n1") / "parked")
    site.set_down("n1")
    look = "scratch run --out o:d --resume -- sh -c 'cp -a $LOCAL_SCRATCH/o seen'"
    site.run(look, job=next(JOBS), nodes=["n2"])
    assert trees.read(site.home / "seen") == COMMITTED
    assert at_dest(site) == COMMITTED


@side_by_side
def test_a_rescue_that_awaits_a_resume_is_taken(site):
    saves.load(site, "rescued_with_lists")
    assert_step_1_stays_and_never_comes_back(site)


@side_by_side
def test_a_rescue_that_was_half_done_at_the_upgrade_is_taken(site):
    saves.load(site, "rescued_on_one_node_of_two")
    rescue(site, "n2")
    assert_step_1_stays_and_never_comes_back(site)


@side_by_side
def test_a_rescue_of_a_plain_run_is_taken_once(site):
    saves.load(site, "rescued_with_no_list")
    assert resume(site, "exit 1", status=1) == PLAIN
    assert "old\n" in trees.texts(site.home / "d")
    assert resume(site, "rm -r sub; echo newer >result") == PLAIN
    assert resume(site) == {"earlier": "before\n", "result": "newer\n", "latest": "newer\n"}


@side_by_side
def test_a_last_good_copy_stays_until_its_own_name_is_saved(site):
    saves.load(site, "last_good_copies")
    assert resume(site, "echo other >s3") == {"s1": "stump\n", "s2": "stump\n"}
    assert {"good 1\n", "good 2\n"} <= set(trees.texts(site.home / "d"))
    site.run("scratch run --out o:d -- sh -c 'echo better >$LOCAL_SCRATCH/o/s1'", job=next(JOBS))
    assert {"good 1\n", "good 2\n"} & set(trees.texts(site.home / "d")) == {"good 2\n"}


@side_by_side
def test_files_that_a_record_calls_removed_stay_and_never_come_back(site):
    saves.load(site, "record_of_removed_files")
    assert_step_1_stays_and_never_comes_back(site)


@side_by_side
def test_a_name_that_a_record_calls_removed_can_be_saved_and_resumed_again(site):
    saves.load(site, "record_of_removed_files")
    assert resume(site, "mkdir step-1; echo again >step-1/n1") == STEP_2
    assert resume(site) == STEP_2 | {"step-1/n1": "again\n"}
