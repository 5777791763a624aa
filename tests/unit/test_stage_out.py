"""stage-out on one machine, through the real command."""

import json
import mmap
import os

import pytest

from slurm_scratch.errors import UsageError
from slurm_scratch.staging import paths
from tests.rigs import trees

FILES = {"log": "one", "ckpt/1.pt": "first", "ckpt/2.pt": "second"}


@pytest.fixture
def out(scratch):
    return trees.write(scratch.dir / "out", FILES)


def test_what_is_in_a_directory_joins_what_is_at_dest(scratch, out):
    trees.write(scratch.home / "results", {"log": "older", "theirs": "kept"})
    assert "/out (3 files, 14 B) from 1 node" in scratch("stage-out", "out/", "~/results").stderr
    assert trees.read(scratch.home / "results") == FILES | {"theirs": "kept"}
    assert trees.read(out) == FILES


def test_a_file_lands_in_dest_under_its_name(scratch, out):
    scratch("stage-out", str(out / "ckpt/2.pt"), "results", "--remove")
    assert trees.read(scratch.home / "results") == {"2.pt": "second"}
    assert sorted(trees.read(out)) == ["ckpt/1.pt", "log"]


def test_all_of_scratch_leaves_out_tmp_and_our_own_files(scratch):
    scratch("stage-in", str(trees.write(scratch.home / "in", {"x": "1"})))
    trees.write(scratch.dir, {".tmp/junk": "", ".hidden": "2"})
    scratch("stage-out", ".", "results", "--remove")
    assert sorted(os.listdir(scratch.home / "results")) == [".hidden", "in"]
    assert (scratch.dir / ".tmp/junk").exists()


def test_a_repeat_copies_only_what_changed(scratch, out):
    def copied():
        return json.loads(scratch("stage-out", "--json", "out", "results").stdout)["copied_files"]

    assert [copied(), copied()] == [3, 0]
    before = (out / "log").stat()
    (out / "log").write_text("two")
    os.utime(out / "log", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert copied() == 1
    assert (scratch.home / "results/log").read_text() == "two"


def test_remove_takes_links_and_spares_what_is_filtered_out_or_still_open(scratch, out):
    os.link(out / "ckpt/2.pt", out / "ckpt/best.pt")
    (out / "latest").symlink_to("ckpt/2.pt")
    with open(out / "log", "a"):
        done = scratch("stage-out", "out", "results", "--remove", "--exclude", "1.pt", status=1)
    assert "out/log, which is in use" in done.stderr
    assert sorted(trees.describe(out)) == ["ckpt", "ckpt/1.pt", "log"]
    assert (scratch.home / "results/latest").read_text() == "second"


def test_remove_spares_a_file_whose_copy_only_looks_the_same(scratch, out):
    scratch("stage-out", "out", "results")
    copy = scratch.home / "results/log"
    before = copy.stat()
    copy.write_text("bad")
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    scratch("stage-out", "out", "results", "--remove", status=1)
    assert trees.read(out) == {"log": "one"}


def test_one_file_that_cannot_be_written_does_not_stop_the_rest(scratch, out):
    trees.write(scratch.home / "results", {"log/inside": "kept"})
    assert "results/log" in scratch("stage-out", "out", "results", "--remove", status=1).stderr
    assert sorted(trees.read(scratch.home / "results")) == ["ckpt/1.pt", "ckpt/2.pt", "log/inside"]
    assert trees.read(out) == FILES


def test_remove_spares_a_file_that_is_open_under_another_path_as_in_a_container(scratch, out):
    os.link(out / "log", scratch.dir / "log")
    trees.write(scratch.dir, {"1.pt": "another file"})
    with open(scratch.dir / "log", "a"), open(scratch.dir / "1.pt", "a"):
        scratch("stage-out", "out", "results", "--remove", status=1)
    assert trees.read(out) == {"log": "one"}


def test_a_repeat_notices_writes_through_a_mapping(scratch, out):
    with open(out / "log", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        for text in b"two", b"six":
            mapping[:] = text
            scratch("stage-out", "out", "results")
            assert (scratch.home / "results/log").read_bytes() == text


def test_a_dry_run_lists_the_files_and_makes_nothing(scratch, out):
    said = scratch("stage-out", "--dry-run", "--remove", "out", "results").stderr
    assert f"would copy {out}/ckpt/2.pt (6 B)\n" in said
    assert (said.count("would copy"), "(3 files, 14 B)" in said) == (3, True)
    assert (os.listdir(scratch.home), trees.read(out)) == ([], FILES)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing", "results"], 1, "missing does not exist"),
        (["../home", "results"], 2, "is not inside"),
        (["away", "results"], 1, "leads out of scratch"),
        (["out", "../scratch/copy"], 2, "is inside scratch"),
        (["out", "results/%q"], 2, "'%q' in results/%q is not a pattern"),
        (["out", ""], 2, "is not a path"),
        (["out", "/dev/null"], 1, "it is not a directory"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(scratch, out, arguments, status, message):
    (scratch.dir / "away").symlink_to(scratch.home)
    assert message in scratch("stage-out", "--remove", *arguments, status=status).stderr
    assert (os.listdir(scratch.home), trees.read(out)) == ([], FILES)


def test_dest_patterns_mean_what_they_do_to_sbatch():
    env = {
        "SLURM_JOB_ID": "12",
        "SLURM_ARRAY_JOB_ID": "10",
        "SLURM_ARRAY_TASK_ID": "2",
        "SLURM_JOB_NAME": "n",
    }
    assert paths.on_node(paths.destination("/r/%j-%A_%3a/%x%%j/%N/", env), "n1") == "/r/12-10_002/n%j/n1"
    with pytest.raises(UsageError):
        paths.destination("/r/100%", env)


def test_a_dest_in_the_home_keeps_the_node_where_normpath_stops_at_a_nul(monkeypatch):
    """It does in Python 3.11.0 to 3.11.4 (CVE-2023-41105)."""
    normpath = os.path.normpath
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "normpath", lambda path: normpath(path.partition("\0")[0]))
        patch.setenv("HOME", "/home/100%j")
        dest = paths.destination("~/r/./%N/out%%/")
    assert paths.on_node(dest, "n1") == "/home/100%j/r/n1/out%"


@pytest.mark.parametrize("name", ["../../etc", "..", ".", "", "/abs", "a\nb", "%N", "~", "é" * 300])
def test_a_job_name_stays_one_component(name):
    directory, component = os.path.split(paths.destination("/r/%x", {"SLURM_JOB_NAME": name}))
    assert directory == "/r"
    assert component not in ("", ".", "..")
    assert len(os.fsencode(component)) <= 255
    assert not set(component) & {"\n", paths.NODE}
