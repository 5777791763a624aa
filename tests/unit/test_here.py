"""run --here."""

import os
import subprocess
import sys

import pytest

from tests.rigs import trees

FILES = {"job.com": "in", "sub/data": "d", "notes": "n"}


@pytest.fixture
def work(scratch):
    """The command starts in a directory below the home."""
    scratch.home = trees.write(scratch.home / "100% calc", FILES)
    return scratch


def here(work, *options, script, **expected):
    return work("run", "--here", *options, "--", "bash", "-c", script, **expected)


def test_what_command_made_or_changed_comes_back_and_nothing_else(work):
    before = trees.describe(work.home)["job.com"], (work.home / "job.com").stat().st_ino
    script = f"""echo $PWD; pwd -P; cat job.com >job.log; echo -n 2 >>sub/data; touch big.rwf
        echo -n edited >'{work.home}/notes'"""
    places = here(work, "--exclude", "*.rwf", script=script).stdout.splitlines()
    assert places[0] == places[1] and places[0].startswith(str(work.dir)) and places[0].endswith("/100% calc")
    assert trees.read(work.home) == FILES | {"job.log": "in", "sub/data": "d2", "notes": "edited"}
    assert (trees.describe(work.home)["job.com"], (work.home / "job.com").stat().st_ino) == before


def test_the_jobs_own_log_stays_as_it_is(work):
    with open(work.home / "out[1].log", "w") as log:
        line = "run", "--here", "sh", "-c", "echo first; ls; echo last"
        assert work.start(*line, stdout=log, stderr=log).wait() == 0
    said = (work.home / "out[1].log").read_text()
    assert "first\njob.com\nnotes\nsub\nlast\nscratch: saved" in said


def test_with_inputs_only_those_are_copied_each_in_its_place(work):
    outside = trees.write(work.home.parent, {"ref.fa": "r"}) / "ref.fa"
    done = here(
        work, "--in", "sub/data", "--in", f"REF={outside}", script='find . -type f; cat "$REF" >sub/result'
    )
    assert sorted(done.stdout.split()) == ["./ref.fa", "./sub/data"]
    assert trees.read(work.home) == FILES | {"sub/result": "r"}


def test_a_link_out_of_the_directory_works_in_the_copy_and_is_not_replaced(work):
    trees.write(work.home.parent, {"POTCAR": "p"})
    (work.home / "POTCAR").symlink_to("../POTCAR")
    assert here(work, script="cat POTCAR").stdout == "p"
    assert os.readlink(work.home / "POTCAR") == "../POTCAR"


def test_a_link_out_of_the_directory_keeps_its_text_when_it_is_moved_or_copied(work):
    trees.write(work.home.parent, {"POTCAR": "p"})
    (work.home / "P").symlink_to("../POTCAR")
    (work.home / "sub/P").symlink_to("../../POTCAR")
    assert here(work, script="mv P Q; cp -a sub copy; cat Q copy/P; mv sub/P R").stdout == "pp"
    links = {str(path.relative_to(work.home)): os.readlink(path) for path in work.home.rglob("[PQR]")}
    assert links == {"Q": "../POTCAR", "copy/P": "../../POTCAR", "R": "../../POTCAR"}


@pytest.mark.parametrize("inputs", [[], ["--in", "job.com"]])
@pytest.mark.parametrize("mirror", [[], ["--no-mirror"]])
def test_it_resumes_without_what_command_removed(work, inputs, mirror):
    options = "--resume", *inputs, *mirror
    here(work, *options, script="touch lock step-1")
    here(work, *options, script="rm lock step-1; touch step-2")
    listed = here(work, *options, script="ls").stdout.split()
    assert listed == (["job.com", "step-2", "sub"] if inputs else ["job.com", "notes", "step-2", "sub"])
    removed = ["removed-local.0/lock", "removed-local.0/step-1"] if mirror else []
    assert set(trees.results(work.home)) == {*FILES, "step-2", *removed}


def test_a_copy_that_is_emptied_was_only_tidied_up(work):
    here(work, "--mirror", script="rm -r *")
    assert trees.results(work.home) == FILES


def test_an_earlier_copy_makes_room_for_the_next(work):
    for _ in range(3):
        here(work, script="echo -n x >>count")
    assert len(list(work.dir.glob("here.*"))) == 1 and (work.home / "count").read_text() == "xxx"


def test_a_whole_home_is_refused(scratch):
    said = scratch("run", "--here", "touch", "started", status=2).stderr
    assert "your whole home" in said and "--in" in said and not os.listdir(scratch.home)


def test_what_command_writes_in_the_parent_directory_is_not_lost(work):
    said = here(work, script="echo -n r >../result").stderr
    (saved,) = work.home.glob("rescued-*/*/parent/result")
    assert saved.read_text() == "r" and str(saved) in said


def test_a_file_that_command_makes_private_comes_back_so(work):
    here(work, script="chmod 600 notes; echo secret >notes")
    assert (work.home / "notes").stat().st_mode & 0o777 == 0o600


def test_a_directory_that_will_not_fit_is_refused_with_a_hint_that_suits_here(work):
    full = "os.statvfs = lambda _: os.statvfs_result((4096, 4096, 100, 0, 0, 100, 50, 50, 0, 255))"
    code = f"import os; {full}; import slurm_scratch.__main__"
    command = [sys.executable, "-c", code, "run", "--here", "touch", str(work.home / "started")]
    done = subprocess.run(command, cwd=work.home, env=work.env, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "the disk has 0 B free" in done.stderr
    assert "work in a smaller directory" in done.stderr and "--shard" not in done.stderr
    assert trees.read(work.home) == FILES


def test_what_command_writes_in_the_parent_directory_is_saved_whatever_the_patterns(work):
    here(work, "--include", "*.log", script="echo -n r >../result")
    assert [path.read_text() for path in work.home.glob("rescued-*/*/parent/result")] == ["r"]


def test_what_cannot_be_taken_from_the_parent_directory_fails_the_run(work):
    said = here(work, script=f"touch ../result '{work.home}/rescued-local.0'", status=74).stderr
    assert "what COMMAND wrote in .. is not saved" in said and list(work.dir.glob("here*/result"))
