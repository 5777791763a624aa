"""What shared filesystems and Slurm are known to do, imitated. tests/vm/test_nfs.py has the real NFS."""

import os

import pytest

from tests.rigs import slowfs, trees
from tests.rigs.site import NEEDS, side_by_side

pytestmark = pytest.mark.needs(*NEEDS)

MANY = {f"sub/{number}": f"{number}\n" for number in range(100)}


def run(command, options=""):
    return f"scratch run --out o:d {options} -- bash -ec 'cd $LOCAL_SCRATCH/o; {command}'\n"


@side_by_side
@pytest.mark.parametrize(
    "line", ["scratch stage-in d0; scratch stage-out d0 d", run("cp -r ~/d0/sub .")], ids=["stage-out", "run"]
)
def test_a_strangers_error_in_syncfs_fails_no_save(site, line):
    site.give(trees.write(site.home / "d0", MANY))
    site.run(line, job=7, faults={"SYNCFS_FAILS": "1"})
    assert trees.results(site.home / "d") == MANY


@side_by_side
def test_a_rename_that_is_busy_for_a_moment_is_tried_again(site):
    beegfs = slowfs.at_dest("uncached", "beegfs")
    site.run(run("mkdir sub; echo 1 | tee gone sub/f >latest", "--resume"), as_root=beegfs)
    site.run(run("rm gone; echo 2 >sub/f; exit 1", "--resume"), status=1, as_root=beegfs)
    assert trees.results(site.home / "server") == {"sub/f": "2\n", "latest": "1\n"}
    assert trees.texts(site.home / "server").count("1\n") == 3, "the last good copies"


@side_by_side
def test_a_reader_that_keeps_a_result_open_does_not_cost_the_new_one(site):
    script = "echo 1 >d/f; exec 3<d/f; sleep 0.1\n" + run("echo 2 >f; exit 1").strip() + " 3<&- || :"
    site.run(script, as_root=slowfs.at_dest("uncached", "beegfs"))
    assert trees.results(site.home / "server")["f"] == "2\n"
    assert "1\n" in trees.texts(site.home / "server"), "the last good copy"


@side_by_side
def test_where_link_makes_a_symlink_results_and_last_good_copies_are_real_files(site):
    faults = {"LINK_MAKES_SYMLINK": "1"}
    site.run(run("echo good >a; ln a b; echo good too >c"), faults=faults)
    site.run(run("echo stump >a; echo stump >c; exit 1"), status=1, faults=faults)
    assert trees.results(site.home / "d") == {"a": "stump\n", "b": "good\n", "c": "stump\n"}
    assert not [path for path in site.home.rglob("d/**/*") if path.is_symlink()]
    assert "good too\n" in trees.texts(site.home / "d")


@side_by_side
@pytest.mark.parametrize("files", [2, 70])
def test_results_take_the_striping_of_their_directory(site, files):
    site.run("mkdir -p server/{wide,plain}")
    for directory, striping in ("", b"1"), ("plain", b"1"), ("wide", b"16"):
        os.setxattr(site.home / "server" / directory, "trusted.lov", striping)
    work = f"mkdir -p plain wide/new; echo | tee top plain/f wide/f wide/new/{{1..{files}}} >/dev/null"
    site.run(run(work), as_root=slowfs.at_dest("uncached", "lustre"))
    names = ["top", "plain/f", "wide/f", "wide/new", "wide/new/1"]
    found = [os.getxattr(site.home / "server" / name, "trusted.lov") for name in names]
    assert found == [b"1", b"1", b"16", b"16", b"16"]


@side_by_side
@pytest.mark.parametrize("state", ["SIGNALING", "RESIZING"])
def test_a_job_with_a_flag_in_its_state_has_not_ended(site, state):
    work = "echo 1 >a; await test -e ~/d/a; echo ready; await test -e ~/go; echo 2 >a"
    first = site.start(run(work, "--every 1s --resume"), job=7)
    first.wait_for("ready")
    first.set_state(state)
    site.run(run("echo 1 >b", "--resume") + "touch go", job=8, nodes=["n2"])
    assert first.wait() == 0, first.output
    assert trees.results(site.home / "d") == {"a": "2\n", "b": "1\n"}
