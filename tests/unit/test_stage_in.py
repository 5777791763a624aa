"""stage-in on one machine, through the real command."""

import functools
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import slurm_scratch
from slurm_scratch.config import Config
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from tests.rigs import trees
from tests.rigs.agents import LocalProcesses

FILES = {"a.txt": "a", "b.wav": "bb", "train/c.wav": "ccc", "train/deep/d.txt": "dddd", "test/e.wav": "e"}


@pytest.fixture
def data(scratch):
    return trees.write(scratch.home / "data", FILES)


def report(scratch, *arguments):
    return json.loads(scratch("stage-in", "--json", *arguments).stdout)[0]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_tree_survives_the_way_in_and_out(scratch, seed):
    trees.make_random(scratch.home / "tree", seed)
    original = trees.describe(scratch.home / "tree")
    assert scratch("stage-in", "tree").stdout == f"{scratch.dir}/tree\n"
    assert trees.describe(scratch.dir / "tree") == original
    scratch("stage-out", "tree", "back")
    assert trees.describe(scratch.home / "back") == original


def test_each_source_gets_a_line_and_a_trailing_slash_means_nothing(scratch, data):
    done = scratch("stage-in", "~/data/train/", "data/a.txt", "--to", "in/puts")
    assert done.stdout.splitlines() == [f"{scratch.dir}/in/puts/train", f"{scratch.dir}/in/puts/a.txt"]
    assert trees.read(scratch.dir / "in/puts") == {k: FILES[k] for k in FILES if k[:2] in ("a.", "tr")}
    assert "staged train (2 files, 7 B) to 1 node" in done.stderr


def test_a_repeat_copies_only_what_changed(scratch, data):
    assert report(scratch, "data")["copied_files"] == 5
    assert report(scratch, "data")["copied_files"] == 0
    before = (data / "b.wav").stat()
    (data / "b.wav").write_text("BB")
    os.utime(data / "b.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    (scratch.dir / "data/a.txt").unlink()
    again = report(scratch, "data")
    assert (again["files"], again["copied_files"], again["copied_bytes"]) == (5, 2, 3)
    assert trees.read(scratch.dir / "data") == FILES | {"b.wav": "BB"}


def test_another_source_gets_a_name_only_when_the_first_ones_copy_is_gone(scratch):
    for name in "one", "two":
        os.utime(trees.write(scratch.home / name, {"data/x": name}) / "data/x", (1e9 + 0.5, 1e9 + 0.5))
    scratch("stage-in", "one/data")
    assert "would both be" in scratch("stage-in", "two/data", status=2).stderr
    assert (scratch.dir / "data/x").read_text() == "one"
    shutil.rmtree(scratch.dir / "data")
    scratch("stage-in", "two/data")
    assert (scratch.dir / "data/x").read_text() == "two"


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (["--include", "*.wav"], "b.wav test/e.wav train/c.wav"),
        (["--exclude", "train"], "a.txt b.wav test/e.wav"),
        (["--include", "train/**", "--exclude", "*.txt"], "train/c.wav"),
        (["--include", "/*.txt"], "a.txt"),
        (["--include", "[!a-c].*"], "test/e.wav train/deep/d.txt"),
    ],
)
def test_filters(scratch, data, options, wanted):
    scratch("stage-in", "data", *options)
    assert sorted(trees.read(scratch.dir / "data")) == wanted.split()


def test_a_dry_run_lists_the_files_and_writes_nothing(scratch, data):
    done = scratch("stage-in", "--dry-run", "data", "--include", "*.txt")
    assert "would copy data/train/deep/d.txt (4 B)" in done.stderr
    assert "would stage data (2 files, 5 B)" in done.stderr
    assert not os.listdir(scratch.dir)


def test_links_that_would_dangle_get_a_warning_and_can_be_followed(scratch):
    trees.write(scratch.home, {"blobs/1": "weights", "snapshot/config": "{}"})
    (scratch.home / "snapshot/model").symlink_to("../blobs/1")
    assert "--follow-symlinks" in scratch("stage-in", "snapshot").stderr
    assert (scratch.dir / "snapshot/model").is_symlink()
    assert "--follow-symlinks" not in scratch("stage-in", "snapshot", "--follow-symlinks").stderr
    assert not (scratch.dir / "snapshot/model").is_symlink()
    assert (scratch.dir / "snapshot/model").read_text() == "weights"


def test_following_links_stops_at_loops(scratch, data):
    for name, target in {"train/up": "..", "self": "self", "out": "..", "side": "test"}.items():
        (data / name).symlink_to(target)
    assert "loops or leads nowhere" in scratch("stage-in", "data", "--follow-symlinks").stderr
    copy = trees.describe(scratch.dir / "data")
    assert [name for name in copy if copy[name][0] == "link"] == ["out", "self", "train/up"]
    assert copy["side/e.wav"][0] == "file"


def test_a_fifo_is_left_out_with_a_warning(scratch, data):
    os.mkfifo(data / "pipe")
    assert "FIFO, socket or device: data/pipe" in scratch("stage-in", "data").stderr
    assert sorted(os.listdir(scratch.dir / "data")) == ["a.txt", "b.wav", "test", "train"]


def test_nothing_is_written_through_a_link_in_the_destination(scratch, data):
    (scratch.dir / "data").mkdir()
    (scratch.home / "elsewhere").mkdir()
    (scratch.dir / "data/train").symlink_to(scratch.home / "elsewhere")
    assert "data/train" in scratch("stage-in", "data", status=1).stderr
    assert not os.listdir(scratch.home / "elsewhere")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing"], 1, "cannot read missing: no such file"),
        (["\x1b[2J"], 1, "cannot read \\x1b[2J"),
        ([""], 2, "is not a path"),
        (["/"], 2, "has no name"),
        (["/dev/null"], 1, "neither a file nor a directory"),
        (["data", "--to", "../out"], 2, "is not inside"),
        (["data/train", "other/train"], 2, "would both be train"),
        (["data", "--include", "*.png"], 1, "nothing in"),
        (["data", "--include", "[z-a]"], 2, "is not a pattern"),
    ],
)
def test_bad_input_is_refused(scratch, data, arguments, status, message):
    trees.write(scratch.home, {"other/train/x": ""})
    done = scratch("stage-in", *arguments, status=status)
    assert (message in done.stderr, done.stdout) == (True, "")
    assert not [name for name in os.listdir(scratch.dir) if not name.startswith(".scratch-")]


def test_a_source_that_holds_scratch_does_not_copy_itself_for_ever(scratch):
    trees.write(scratch.dir, {"x": "1"})
    scratch("stage-in", str(scratch.dir))
    assert (scratch.dir / "scratch/x").read_text() == "1"


def test_the_python_functions(scratch, data, monkeypatch):
    for name in "LOCAL_SCRATCH", "SCRATCH_CONFIG":
        monkeypatch.setenv(name, scratch.env[name])
    assert slurm_scratch.job_dir() == scratch.dir
    assert slurm_scratch.stage_in(data, exclude="*.wav") == scratch.dir / "data"
    dest = slurm_scratch.stage_out("data", scratch.home / "results/%j", remove=True)
    assert dest == scratch.home / "results/local"
    assert trees.read(dest) == {"a.txt": "a", "train/deep/d.txt": "dddd"}
    with pytest.raises(slurm_scratch.ScratchError, match="does not exist"):
        slurm_scratch.stage_out("data", dest)


def test_a_python_without_copy_file_range_still_copies(scratch):
    """conda's Pythons lack it."""
    (scratch.home / "sitecustomize.py").write_text("import os; vars(os).pop('copy_file_range', None)")
    scratch.env["PYTHONPATH"] = str(scratch.home)
    (scratch.home / "large").write_bytes(content := os.urandom(3 << 20))
    scratch("stage-in", "large")
    assert (scratch.dir / "large").read_bytes() == content


@pytest.mark.parametrize(
    ("mode", "rules", "copied"),
    [(0o600, "u:root:r,g::-", 0o600), (0o640, "g:root:rw", 0o640), (0o644, "u:nobody:-", 0o600)],
)
def test_a_copy_lets_in_no_one_whom_an_acl_kept_out(scratch, data, mode, rules, copied):
    (data / "a.txt").chmod(mode)
    subprocess.run(["setfacl", "-m", rules, data / "a.txt"], check=True)
    scratch("stage-in", "data")
    assert (scratch.dir / "data/a.txt").stat().st_mode & 0o777 == copied


@pytest.mark.parametrize("options", [[], ["--cache"], ["--cache", "--writable"]])
def test_a_tree_that_is_deeper_than_the_limit_on_open_files(job, options):
    deep = "/d" * 1100
    subprocess.run(["mkdir", "-p", f"{job.home}{deep}"], check=True)
    try:
        for text in "first", "second":
            Path(f"{job.home}{deep}/x").write_text(text)
            limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (1024, 1024))
            with job.start("stage-in", "d", *options, preexec_fn=limit) as child:
                said = child.communicate()[1]
            assert (child.returncode, Path(f"{job.dir}{deep}/x").read_text()) == (0, text), said
    finally:  # pytest's own removal recurses.
        subprocess.run(["chmod", "-R", "u+w", job.home.parent], check=True)
        subprocess.run(["rm", "-r", job.home / "d", job.dir, job.cache], check=True)


@pytest.mark.parametrize("name", ["", "out"])
def test_an_open_source_is_laid_over_what_is_there_and_a_file_may_be_one_nodes(tmp_path, name, capsys):
    class Owned(OnDisk):
        def entries(self, wanted, hard_links):
            for entry in super().entries(wanted, hard_links):
                yield entry._replace(owner=1) if entry.path == b"a.txt" else entry

    source = Owned(str(trees.write(tmp_path / "dest", FILES)), False)
    source.name = name
    roots = {node: tmp_path / node for node in ("n1", "n2")}
    for root in roots.values():
        trees.write(root / "job" / name, {"b.wav": "old", "own": "own"})
    with Agents(None, 60, launcher=LocalProcesses(roots)) as agents:
        staging = StageIn(agents, f"{LocalProcesses.ROOT}/job", Config(), StageInOptions())
        assert staging.stage_source(source).files == 5
    assert "staged" not in capsys.readouterr().err

    for root in roots.values():
        shutil.rmtree(root / "job/.scratch-ledgers")
        shutil.rmtree(root / "job/.scratch-work")
    first, second = (trees.read(root / "job" / name) for root in roots.values())
    assert second == FILES | {"own": "own"} == first | {"a.txt": "a"}
    assert "a.txt" not in first


def test_a_birth_time_stays_when_the_file_changes(tmp_path):
    (path := tmp_path / "file").touch()
    made = path.stat().st_ctime_ns
    time.sleep(0.02)
    path.write_text("later")
    assert made - 10**8 < fresh.born(str(path)) <= made
    assert fresh.born(str(tmp_path / "missing")) is None


def test_an_agent_stages_a_small_file_without_the_imports_that_cost_most():
    code = "import slurm_scratch.staging.agent, slurm_scratch.staging.stage_in.node, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split()
    costly = {"inspect", "subprocess", "socket", "shutil", "slurm_scratch.config"}
    if sys.version_info < (3, 11):  # There uuid, which msgspec needs, imports it.
        costly.remove("subprocess")
    assert not costly.intersection(loaded)
