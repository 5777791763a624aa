"""One path from job to job, --on-success, --requeue and a PATH that stays empty, with no Slurm."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slurm_scratch.slurm import requeue
from slurm_scratch.staging.run import fixed_path, logs, time_limit
from tests.rigs import trees

# The index names its checkpoint by resolved path, as Lightning's and TensorFlow's do.
TRAIN = """out=$(realpath "$LOCAL_SCRATCH/ckpt") step=0
[ -e "$out/index" ] && [ -e "$(cat "$out/index")" ] && step=$(cat "$(cat "$out/index")")
step=$((step + 100)); echo $step >"$out/model-$step"; echo "$out/model-$step" >"$out/index"
"""
WHERE = "sh", "-c", 'echo "$LOCAL_SCRATCH"'


@pytest.fixture
def laptop(scratch):
    del scratch.env["LOCAL_SCRATCH"]
    return scratch


def test_a_checkpoint_that_holds_an_absolute_path_is_found_however_dest_is_typed(laptop):
    (laptop.home / "link").symlink_to(".")
    for dest in "d", "~/d/", f"{laptop.home}/link/d":
        laptop("run", "--out", f"ckpt:{dest}", "--resume", "--", "bash", "-c", TRAIN)
    assert (laptop.home / "d/model-300").exists()
    assert not list(laptop.home.parent.glob("scratch-*"))


@pytest.mark.parametrize(
    ("dest", "name"),
    [("/home/alice/runs/a", "at-runs-a-d5042fb4"), ("/データ", "at-c80a2901")],
)
def test_the_name_is_the_same_in_every_release(dest, name):
    assert fixed_path.name_for(dest) == name


@pytest.mark.parametrize("is_given", [False, True])
def test_here_has_the_same_directory_each_time(scratch, is_given):
    if not is_given:
        del scratch.env["LOCAL_SCRATCH"]
    scratch.home = trees.write(scratch.home / "calc", {"in": ""})
    scratch("run", "--here", "--", "sh", "-c", "pwd -P >>seen")
    scratch("run", "--here", "--in", "missing", "--", "true", status=1)
    scratch("run", "--here", "--", "sh", "-c", "pwd -P >>seen")
    first, second = (scratch.home / "seen").read_text().split()
    assert first == second


def test_a_smaller_copy_in_the_same_place_removes_nothing(scratch):
    scratch.home = trees.write(scratch.home / "calc", {"a": "", "b": ""})
    scratch("run", "--here", "--", "touch", "c")
    assert scratch("run", "--here", "--in", "a", "--", "sh", "-c", "ls; touch d").stdout == "a\n"
    assert set(trees.results(scratch.home)) == set("abcd")


def test_two_runs_at_once_in_one_directory_each_have_a_copy(scratch):
    scratch.home = trees.write(scratch.home / "calc", {"in": ""})
    with scratch.start("run", "--here", "--", "sh", "-c", "touch one; pwd; cat") as first:
        place = first.stdout.readline()
        second = scratch("run", "--here", "--resume", "--", "sh", "-c", "touch two; pwd")
        first.communicate()
    assert second.stdout != place and "is in use" in second.stderr
    assert set(trees.results(scratch.home)) == {"in", "one", "two"}


def test_a_name_that_is_taken_is_neither_used_nor_cleared(laptop):
    line = "run", "--out", "ckpt:d", "--resume", "--", *WHERE
    usual = trees.write(Path(laptop(*line).stdout.strip()), {"ckpt/unsaved": "x"})
    done = laptop(*line)
    assert done.stdout.strip() != str(usual) and f"{usual} exists" in done.stderr
    assert trees.read(usual) == {"ckpt/unsaved": "x"} and not trees.results(laptop.home / "d")


def test_a_local_scratch_that_the_user_set_keeps_its_name(scratch):
    assert scratch("run", "--out", "ckpt:d", "--resume", "--", *WHERE).stdout == f"{scratch.dir}\n"


def test_on_success_keeps_a_failed_commands_results_apart(laptop):
    def run(script, status):
        line = "run", "--out", "o:d", "--on-success", "--", "sh", "-c", f"cd $LOCAL_SCRATCH/o; {script}"
        return laptop(*line, status=status).stderr

    run("printf good >s1", 0)
    assert "d/failed-local.0" in run("printf stump >s1; printf stump >s2; exit 3", 3)
    failed = {"failed-local.0/s1": "stump", "failed-local.0/s2": "stump"}
    assert trees.results(laptop.home / "d") == {"s1": "good", **failed}


def test_on_success_under_here_leaves_the_directory_as_it_was(laptop):
    laptop.home = trees.write(laptop.home / "calc", {"changed": "old", "removed": "old"})
    laptop("run", "--here", "--on-success", "sh", "-c", "printf new >>changed; rm removed; false", status=1)
    failed = {"failed-local.0/changed": "oldnew"}
    assert trees.results(laptop.home) == {"changed": "old", "removed": "old", **failed}


@pytest.mark.parametrize(
    "options",
    [
        ["--on-success", "--every", "1m"],
        ["--on-success", "--requeue"],
        ["--grace", "1m"],
        ["--grace", "0", "--requeue"],
        ["--grace", "5", "--requeue"],
    ],
)
def test_options_that_do_not_go_together(laptop, options):
    assert options[0] in laptop("run", "--out", "o:d", *options, "touch", "started", status=2).stderr
    assert not os.listdir(laptop.home)


def test_a_path_that_stayed_empty_names_the_places_that_were_written(laptop):
    trees.write(laptop.home, {"data/x": "", "edited/x": ""})
    script = "cd $LOCAL_SCRATCH; mkdir -p run/chkpt/1 empty; touch run/chkpt/1/m model.pt edited/y logs/l"
    options = "--in", "data", "--in", "edited", "--out", "run/ckpt:d", "--out", "logs:l"
    said = laptop("run", *options, "--", "sh", "-c", script).stderr
    assert "is about to be deleted: edited, model.pt, run/chkpt\n" in said


def test_temporary_files_beside_results_are_not_named(laptop):
    said = laptop("run", "--out", "o:d", "--", "sh", "-c", "cd $LOCAL_SCRATCH; touch o/r temporary").stderr
    assert "temporary" not in said.replace(str(laptop.home.parent), "")


def test_with_no_slurm_requeue_only_resumes(laptop):
    for _ in range(2):
        laptop("run", "--out", "ckpt:d", "--requeue", "--grace", "1m", "--", "bash", "-c", TRAIN)
    assert (laptop.home / "d/model-200").exists()


@pytest.mark.parametrize(
    ("limit", "save", "grace"),
    [(86400, 0, 300), (86400, 60, 300), (600, 1, 60), (86400, 600, 1350), (600, 600, 300)],
)
def test_the_default_grace(limit, save, grace):
    assert time_limit.default_grace(limit, save) == grace


@pytest.mark.parametrize(("restarts", "is_last"), [(98, False), (99, True)])
def test_the_hundredth_attempt_is_the_last(restarts, is_last):
    job = requeue.Standing("7", "RUNNING", restarts, 60, 5, True, True, False)
    assert ("100 attempts" in str(time_limit.obstacle(job))) == is_last


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_log_has_each_attempts_output_once_whatever_its_open_mode(tmp_path, mocker, mode):
    log, wanted = tmp_path / "job.out", ""
    mocker.patch.object(requeue, "log_files", return_value=[str(log)])
    mocker.patch.object(logs, "own_files", return_value=[])
    for attempt in range(3):
        with open(log, mode) as file:
            file.write(before := "modules loaded\n" * 1000)
        kept = logs.KeptLogs("7", str(tmp_path / "scratch"))
        with open(log, "a") as file:
            file.write(after := f"attempt {attempt}\n")
        wanted += before + after
        kept.keep()
        assert log.read_text() == wanted
    kept.discard()
    assert os.listdir(tmp_path) == ["job.out"]


# As `scratch run --requeue ... >log` does in one attempt.
ATTEMPT = """import os, sys
from slurm_scratch.staging.run import logs
logs.requeue.log_files = lambda job: []
kept = logs.KeptLogs("7", "/nowhere")
os.write(1, sys.argv[1].encode())
kept.keep()
"""


def test_a_log_that_the_shell_opened_goes_on_after_the_earlier_output(tmp_path):
    for text in "the first attempt\n", "second\n":
        with open(tmp_path / "log", "w") as log:
            subprocess.run([sys.executable, "-c", ATTEMPT, text], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "the first attempt\nsecond\n"


def test_runs_that_start_together_put_the_earlier_output_back_once(tmp_path, mocker):
    log, earlier = tmp_path / "job.out", b"earlier\n" * 1_000_000
    mocker.patch.object(requeue, "log_files", return_value=[str(log)])
    mocker.patch.object(logs, "own_files", return_value=[])
    log.write_bytes(earlier)
    logs.KeptLogs("7", "/nowhere").keep()
    log.write_bytes(b"new\n")
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(logs.KeptLogs, "7777", ["/nowhere"] * 4))
    for kept in runs:
        kept.discard()
    assert log.read_bytes().count(b"new\n") == 1
    assert log.stat().st_size == len(earlier + b"new\n")
