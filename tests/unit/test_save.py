"""What `run` leaves in DEST, and what it resumes from, for programs as they really behave."""

import contextlib
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time

import psutil
import pytest

from slurm_scratch.staging.files import chunks
from slurm_scratch.staging.save import watch
from tests.rigs import trees
from tests.rigs.cluster import wait_until

OUT = ("--out", "out:r")
EVERY = ("--every", "0.1s")

ROWS = """
import os, sqlite3, sys, time
db = sqlite3.connect(os.environ["LOCAL_SCRATCH"] + "/out/db", isolation_level=None)
db.execute("pragma journal_mode=" + sys.argv[1])
db.execute("pragma wal_autocheckpoint=20")
db.execute("create table if not exists t (n integer primary key, padding)")
start = db.execute("select count(*) from t").fetchone()[0]
print(start, flush=True)
for n in range(start, start + int(sys.argv[2])):
    db.execute("insert into t values (?, randomblob(3000))", [n])
    time.sleep(float(sys.argv[3]))
if sys.argv[4:]:
    os.kill(os.getpid(), 9)
db.close()
"""


@pytest.fixture
def laptop(scratch):
    del scratch.env["LOCAL_SCRATCH"]
    scratch.dest = scratch.home / "r"
    return scratch


def shell(script):
    return "--", "bash", "-c", f"cd $LOCAL_SCRATCH/out; {script}"


@contextlib.contextmanager
def running(laptop, *arguments, status=0):
    """COMMAND goes on past each `read` when the result is called."""
    with laptop.start("run", *arguments, start_new_session=True) as run:
        try:
            yield lambda: print(file=run.stdin, flush=True), run
            run.said = run.communicate()[1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == status, run.said


def has(path, text):
    return lambda: path.exists() and path.read_text() == text


def resumed(laptop, *options):
    return laptop(
        "run", *OUT, "--resume", *options, *shell("find . -type f | sort; exit 1"), status=1
    ).stdout.split()


def kept(dest):
    return sorted(path.read_text() for path in dest.glob(".scratch-saves*/replaced-*/**/*") if path.is_file())


def rows_in(dest):
    with contextlib.closing(sqlite3.connect(dest / "db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        return db.execute("select count(*) from t").fetchone()[0]


@pytest.mark.parametrize("again", [["--resume"], []])
def test_sqlite_that_was_killed_and_then_closed_cleanly_leaves_no_journal(laptop, again):
    laptop("run", *OUT, "--", sys.executable, "-c", ROWS, "wal", "10", "0", "die", status=137)
    assert (laptop.dest / "db-wal").exists()
    laptop("run", *OUT, *again, "--", sys.executable, "-c", ROWS, "wal", "50", "0")
    assert list(trees.describe(laptop.dest)) == ["db"]
    assert rows_in(laptop.dest) == (60 if again else 50)


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_busy_sqlite_database_resumes_whole_from_any_pass(laptop, journal):
    rng, counts = random.Random(1), []
    for _ in range(3):
        line = *OUT, *EVERY, "--resume", "--", sys.executable, "-c", ROWS, journal, "99999", "0.03"
        with running(laptop, *line, status=-9) as (_, run):
            counts.append(int(run.stdout.readline()))
            size = sum(path.stat().st_size for path in laptop.dest.glob("db"))
            wait_until(
                lambda size=size: any(path.stat().st_size > size + 9000 for path in laptop.dest.glob("db")),
                "a pass",
            )
            time.sleep(rng.random() / 2)
            os.killpg(run.pid, signal.SIGKILL)
    last = int(laptop("run", *OUT, "--resume", "--", sys.executable, "-c", ROWS, journal, "0", "0").stdout)
    assert counts[0] < counts[1] < counts[2] < last == rows_in(laptop.dest)


@pytest.mark.parametrize("mirror", [[], ["--mirror"], ["--no-mirror"]])
def test_what_command_removed_leaves_dest_and_is_kept_only_with_no_mirror(laptop, mirror):
    trees.write(laptop.dest, {"resumed": "t", "also/resumed": "t"})
    script = "mkdir old; echo 1 >old/a; touch lock; read _; rm -r old lock resumed; echo 2 >new"
    with running(laptop, *OUT, *EVERY, "--resume", *mirror, *shell(script)) as (go_on, _):
        wait_until((laptop.dest / "lock").exists, "a pass")
        go_on()
    removed = ["resumed", "old/a", "lock"] if mirror == ["--no-mirror"] else []
    at_dest = {"also/resumed", "new", *(f"removed-local.0/{name}" for name in removed)}
    assert set(trees.results(laptop.dest)) == at_dest and not (laptop.dest / "old").exists()
    assert resumed(laptop, *mirror) == ["./also/resumed", "./new"]


def test_a_resume_takes_what_is_really_at_dest(laptop):
    laptop("run", *OUT, "--resume", *shell("echo 1 >a; echo 1 >b; echo 1 >bad"))
    laptop("run", *OUT, "--resume", *shell("rm a b"))
    (laptop.dest / "bad").unlink()
    trees.write(laptop.dest, {"a": "2\n", "mine": ""})
    assert resumed(laptop) == ["./a", "./mine"]


def test_a_name_may_change_between_file_and_directory(laptop):
    laptop("run", *OUT, "--resume", *shell("mkdir -p d/e; echo 1 >d/e/x; echo 1 >f"))
    laptop("run", *OUT, "--resume", *shell("rm -r d f; echo 2 >d; mkdir f; echo 2 >f/x"))
    assert trees.results(laptop.dest) == {"d": "2\n", "f/x": "2\n"}


@pytest.mark.parametrize("write", ["echo $n >&3", "echo $n >>log"], ids=["open", "reopened"])
def test_a_log_that_grows_is_saved_in_step_with_the_checkpoint(laptop, write):
    script = f"""{"exec 3>log;" * ("&3" in write)} for ((n = 100000; ; n++)); do
        {write}; ((n % 40)) || {{ stat -c %s log >new; mv new offset; }}; sleep 0.005; done"""
    with running(laptop, *OUT, *EVERY, *shell(script), status=-9) as (_, run):
        seen = set()
        while len(seen) < 3:
            wait_until((laptop.dest / "offset").exists, "a pass")
            seen.add((laptop.dest / "offset").read_text())
            time.sleep(0.05)
        os.killpg(run.pid, signal.SIGKILL)
    said = laptop("run", *OUT, "--resume", *shell("cat offset log"))
    offset, *lines = said.stdout.split()
    assert len(lines) * 7 >= int(offset) and lines == [str(100000 + n) for n in range(len(lines))]
    assert "keep" not in run.said


def test_only_the_new_tail_of_a_large_file_is_written(scratch):
    def copied():
        return json.loads(scratch("stage-out", "--json", "out", "r").stdout)["copied_bytes"]

    data = random.Random(1).randbytes(3_000_000)
    log = trees.write(scratch.dir / "out", {"log": data}) / "log"
    assert copied() == len(data)
    log.write_bytes(data + b"more")
    assert copied() == 4 and (scratch.home / "r/log").read_bytes() == data + b"more"
    log.write_bytes(b"!" + data[1:] + b"more still")
    assert copied() == len(data) + 10 and (scratch.home / "r/log").read_bytes() == log.read_bytes()
    assert copied() == 0


def test_a_checkpoint_in_mid_write_is_not_saved_and_the_last_good_one_is_kept(laptop):
    script = "echo good >ckpt; read _; exec 3>ckpt; echo st >&3; echo begun; read _; kill -9 $$"
    with running(laptop, *OUT, *EVERY, *shell(script), status=137) as (go_on, run):
        wait_until(has(laptop.dest / "ckpt", "good\n"), "a pass")
        go_on()
        run.stdout.readline()
        time.sleep(1.5)
        assert (laptop.dest / "ckpt").read_text() == "good\n"
        go_on()
    assert kept(laptop.dest) == ["good\n"] and "are kept in" in run.said
    laptop("run", *OUT, "--resume", *shell("echo s >ckpt; exit 1"), status=1)
    assert kept(laptop.dest) == ["good\n", "st\n"]
    laptop("run", *OUT, "--resume", *shell("echo better >ckpt"))
    assert trees.read(laptop.dest) == {"ckpt": "better\n"} and os.listdir(laptop.dest) == ["ckpt"]


@pytest.mark.parametrize("is_seen_open", [True, False])
def test_a_checkpoint_whose_writer_died_is_not_saved_in_the_moment_before_command_ends(laptop, is_seen_open):
    write, wait = "exec 3>ckpt; echo st >&3", "echo begun; read _"
    task, lingers = (f"{write}; {wait}", 0.5) if is_seen_open else (f"{wait}; {write}", 1.5)
    script = f"echo good >ckpt; read _; ({task}; kill -9 $BASHPID); sleep {lingers}; exit 1"
    with running(laptop, *OUT, *EVERY, *shell(script), status=1) as (go_on, run):
        wait_until(has(laptop.dest / "ckpt", "good\n"), "a pass")
        go_on()
        run.stdout.readline()
        time.sleep(1.5)
        go_on()
    assert kept(laptop.dest) == ["good\n"]


@pytest.mark.parametrize("how", ["run", "stage-out"])
def test_what_was_staged_in_does_not_revert_an_edit(scratch, how):
    source = trees.write(scratch.home / "c", {"theirs": "old", "both": "old", "ours": "old", "gone": "old"})
    work = """echo -n edit | tee ~/c/theirs >~/c/both; rm ~/c/gone
        cd $LOCAL_SCRATCH/c; echo -n job | tee both new >ours"""
    if how == "run":
        said = scratch("run", "--in", "c", "--out", "c:c", "sh", "-c", work, status=74).stderr
    else:
        scratch("stage-in", "c")
        subprocess.run(["sh", "-c", work], env=scratch.env, check=True)
        said = scratch("stage-out", "c", "c", status=74).stderr
    found = trees.read(source)
    (aside,) = [name for name in found if name.startswith("rescued-")]
    assert found == {"theirs": "edit", "both": "edit", "ours": "job", "new": "job", aside: "job"}
    assert f"someone else has changed {source}/both" in said


def test_a_result_does_not_replace_what_someone_wrote_at_dest_meanwhile(laptop):
    trees.write(laptop.dest, {"before": "old"})
    laptop(
        "run",
        *OUT,
        *shell("echo -n job | tee before same >new; echo -n user >~/r/new; echo -n job >~/r/same"),
        status=74,
    )
    found = trees.read(laptop.dest)
    assert [found.pop(name) for name in ("before", "same", "new")] == ["job", "job", "user"]
    assert list(found.values()) == ["job"]


def test_links_still_lead_to_their_data_when_the_job_has_gone(laptop):
    trees.write(laptop.home, {"shared": "s"})
    script = """mkdir -p sub ../work/d; echo -n f >f; echo -n w >../work/w; echo -n x >../work/d/x
        ln -s $PWD/f sub/absolute; ln -s ../out/f round; ln -s ../work/w out; ln -s $LOCAL_SCRATCH/work/d dir
        ln -s out chain; ln -s ~/shared shared; ln -s $PWD/f ../work/d/back; ln -s .. loop
        ln -s ../none dead"""
    said = laptop("run", *OUT, *shell(script)).stderr
    expected = {
        "sub/absolute": "f",
        "round": "f",
        "out": "w",
        "dir/x": "x",
        "chain": "w",
        "shared": "s",
        "dir/back": "f",
    }
    assert {name: (laptop.dest / name).read_text() for name in expected} == expected
    assert os.readlink(laptop.dest / "sub/absolute") == "../f" and (laptop.dest / "shared").is_symlink()
    assert "leads nowhere" in said and "(and 1 more)" in said


@pytest.mark.parametrize(
    "script",
    [
        "echo 1 > >(sleep 1; cat >late)",
        "(sleep 1; echo 1 >late) &",
        "env -i sh -c 'sleep 1; echo 1' >late & sleep 0.2",
    ],
)
def test_a_writer_that_outlives_command_is_waited_for(laptop, script):
    laptop("run", *OUT, *shell(f"exec &>/dev/null; {script}"))
    assert trees.read(laptop.dest) == {"late": "1\n"}


@pytest.mark.parametrize("harm", ["mv ~/r ~/moved", "mv ~/r ~/moved; mkdir ~/r", "rm -r ~/r/*"])
def test_all_results_are_at_dest_although_it_was_moved_or_emptied(laptop, harm):
    script = f"echo 1 >early; until [[ -e ~/r/early ]]; do sleep 0.05; done; sleep 0.3; {harm}; echo 2 >late"
    laptop("run", *OUT, *EVERY, *shell(script))
    assert trees.read(laptop.dest) == {"early": "1\n", "late": "2\n"}


def test_a_result_below_a_symlink_in_dest_is_foretold_and_set_aside(laptop):
    trees.write(laptop.home, {"r/x": "", "elsewhere/y": ""})
    (laptop.dest / "logs").symlink_to(laptop.home / "elsewhere")
    said = laptop(
        "run", *OUT, *shell("echo started >&2; mkdir logs; echo 1 | tee logs/a >b"), status=74
    ).stderr
    assert said.index("logs is a symlink to a directory") < said.index("started")
    (aside,) = laptop.dest.glob("rescued-local.0/*/logs/a")
    assert aside.read_text() == (laptop.dest / "b").read_text() == "1\n"
    assert os.listdir(laptop.home / "elsewhere") == ["y"]


def test_saving_nothing_says_where_command_should_write(laptop):
    said = laptop("run", *OUT, "touch", "elsewhere").stderr
    assert "(0 files" in said and 'in the directory "$LOCAL_SCRATCH/out"' in said


def test_resume_says_what_it_found_or_why_there_is_nothing(laptop):
    line = "run", "--out", "out:r/%j", "--resume", *shell("echo 1 >x")
    first, second = laptop(*line).stderr, laptop(*line).stderr
    assert "nothing to resume" in first and "without %j" in first
    assert "resumed with 1 file (2 B) from" in second


def test_include_and_exclude_choose_what_run_saves(laptop):
    script = "mkdir d e; touch a.vcf d/b.vcf d/skip.vcf e/c.txt"
    laptop("run", *OUT, "--include", "*.vcf", "--exclude", "skip.*", *shell(script))
    assert list(trees.describe(laptop.dest)) == ["a.vcf", "d", "d/b.vcf"]


def test_a_large_hole_is_not_read_or_written(laptop):
    laptop("run", *OUT, "--resume", *shell("truncate -s 100G f; echo end >>f"))
    laptop("run", *OUT, "--resume", *shell("echo more >>f"))
    with open(laptop.dest / "f", "rb") as file:
        file.seek(100 << 30)
        assert file.read() == b"end\nmore\n" and os.fstat(file.fileno()).st_blocks < 10_000


@pytest.mark.parametrize("write", ["echo $i >>log", "echo $i >new; mv new log"])
def test_a_pass_over_a_path_that_is_a_file_leaves_its_neighbours_alone(scratch, write):
    trees.write(scratch.dir, {"log": "0\n", "token": "secret", "data/input": "x"})
    script = (
        f"cd $LOCAL_SCRATCH; until grep -qsx '[1-9][0-9]*' ~/r/log; do ((i++)); {write}; sleep 0.02; done"
    )
    scratch("run", "--out", "log:r", *EVERY, "--", "bash", "-c", script)
    assert trees.read(scratch.home / "r") == {"log": (scratch.dir / "log").read_text()}


def test_a_pass_is_not_held_up_by_many_files_that_include_leaves_out(laptop):
    script = f"""seq {watch.MOST_SEEN + 1} | xargs touch
        for i in $(seq 3000); do echo $i >new; mv new a.txt; [ -e ~/r/a.txt ] && exit; sleep 0.02; done
        exit 1"""
    laptop("run", *OUT, *EVERY, "--include", "*.txt", *shell(script))
    assert os.listdir(laptop.dest) == ["a.txt"]


def test_many_outputs_are_all_saved(laptop):
    outputs = [word for number in range(100) for word in ("--out", f"o{number}:r/{number}")]
    laptop("run", *outputs, "sh", "-c", "cd $LOCAL_SCRATCH; for d in o*; do echo -n $d >$d/f; done")
    assert trees.read(laptop.dest) == {f"{number}/f": f"o{number}" for number in range(100)}


def test_lists_stay_in_memory_when_there_is_no_temporary_space(mocker):
    mocker.patch("tempfile.TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    store, pieces = chunks.Chunks(), [bytes([number]) * 1_000_000 for number in range(9)]
    for piece in pieces:
        store.append(piece)
    assert list(store.each()) == pieces


def test_a_killed_copy_leaves_nothing_once_dest_is_next_used(scratch):
    files = {f"d/{number}": "x" for number in range(3000)}
    trees.write(scratch.dir / "out", files)
    with scratch.start("stage-out", "out", "r") as copy:
        while not any(scratch.home.glob("r/.scratch-saves/run-*/*/tree/d")) and copy.poll() is None:
            time.sleep(0.002)
        copy.kill()
    scratch("stage-out", "out", "r")
    assert os.listdir(scratch.home / "r") == ["d"] and trees.read(scratch.home / "r") == files


def test_stage_out_puts_back_all_that_was_staged_in_if_its_source_has_gone(scratch):
    source = trees.write(scratch.home / "c", {"a": "1", "d/b": "2"})
    scratch("stage-in", "c")
    source.rename(scratch.home / "moved")
    scratch("stage-out", "c", "c")
    assert trees.read(source) == {"a": "1", "d/b": "2"}


def test_nothing_leaves_dest_when_what_replaces_it_cannot_be_saved(laptop):
    laptop("run", *OUT, "--", sys.executable, "-c", ROWS, "wal", "10", "0", "die", status=137)
    laptop("run", *OUT, "--resume", "--mirror", *shell("echo 1 >first"))
    grow = f"{sys.executable} -c '{ROWS}' wal 400 0; rm first; head -c 2M /dev/urandom >second"
    limit = f"prlimit --pid $PPID --fsize=1000000; {grow}"
    laptop("run", *OUT, "--resume", "--mirror", *shell(limit), status=74)
    assert (laptop.dest / "first").exists() and rows_in(laptop.dest) == 10


def test_a_database_that_cannot_be_staged_out_keeps_its_older_journal(scratch):
    scratch("run", "--out", "out:r", "--", sys.executable, "-c", ROWS, "wal", "10", "0", "die", status=137)
    scratch("run", "--", sys.executable, "-c", ROWS, "wal", "400", "0")
    limited = ["prlimit", "--fsize=1000000", sys.executable, "-m", "slurm_scratch", "stage-out", "out", "r"]
    assert subprocess.run(limited, cwd=scratch.home, env=scratch.env, check=False).returncode == 1
    assert rows_in(scratch.home / "r") == 10


def test_command_may_itself_stage_out_to_the_same_dest(laptop):
    again = f"{sys.executable} -m slurm_scratch stage-out out ~/r"
    laptop("run", *OUT, *shell(f"echo 1 >f; {again}; echo 22 >f"))
    assert trees.read(laptop.dest) == {"f": "22\n"}


def test_mirror_does_not_take_what_was_removed_between_runs(scratch):
    for name in "ab":
        scratch("run", *OUT, "--mirror", *shell(f"touch {name}"))
        (scratch.dir / "out" / name).unlink()
    assert set(trees.results(scratch.home / "r")) == {"a", "b"}


def test_each_runs_version_of_a_file_in_conflict_is_kept(laptop):
    for number in "12":
        laptop("run", *OUT, *shell(f"echo job{number} >f; echo user{number} >~/r/f"), status=74)
    assert sorted(trees.read(laptop.dest).values()) == ["job1\n", "job2\n", "user2\n"]


def test_a_file_that_was_replaced_by_hand_and_then_removed_is_not_resumed(laptop):
    laptop("run", *OUT, "--resume", *shell("echo 1 >f; touch g; exit 1"), status=1)
    (laptop.dest / "f").write_text("mine")
    laptop("run", *OUT, "--resume", "--mirror", *shell("rm f"))
    assert resumed(laptop) == ["./g"] == [f"./{name}" for name in trees.results(laptop.dest)]


def test_directories_that_change_places_are_noticed(laptop):
    laptop("run", *OUT, *shell("mkdir a b; echo a >a/f; echo b >b/f; touch -r a/f b/f"))
    laptop("run", *OUT, "--resume", *shell("rm -r a; mv b a"))
    assert (laptop.dest / "a/f").read_text() == "b\n"


def test_a_link_to_a_file_that_is_not_included_is_saved_as_that_file(laptop):
    laptop("run", *OUT, "--include", "*.txt", *shell("echo 1 >data.bin; ln -s data.bin r.txt"))
    assert trees.read(laptop.dest) == {"r.txt": "1\n"}


def test_a_long_stage_out_publishes_in_rounds(scratch):
    files = {f"{number % 7}/{number}": str(number) for number in range(200)}
    trees.write(scratch.dir / "out", files)
    code = (
        "from slurm_scratch.staging.save import caller; caller._ROUND = 0.005; import slurm_scratch.__main__"
    )
    command = [sys.executable, "-c", code, "stage-out", "out", "r"]
    done = subprocess.run(
        command, cwd=scratch.home, env=scratch.env | {"SCRATCH_DEBUG": "1"}, capture_output=True, check=True
    )
    assert done.stderr.count(b"committing took") > 1
    assert trees.describe(scratch.home / "r") == trees.describe(scratch.dir / "out")


def test_a_pass_reads_a_growing_file_once_beside_one_that_keeps_changing(laptop):
    size = 80 << 20
    script = f"""exec 3>>log; head -c {size} /dev/urandom >&3
        for ((n = 0; ; n++)); do echo $n >&3; echo $n >status; sleep 0.01; done"""
    read_by_then, last = [], 0
    with running(laptop, *OUT, "--every", "1s", *shell(script), status=-9) as (_, run):
        for _ in range(2):
            wait_until(lambda last=last: size_at(laptop.dest / "log") > last, "a pass")
            read_by_then.append(psutil.Process(run.pid).io_counters().read_chars)
            last = size_at(laptop.dest / "log")
        os.killpg(run.pid, signal.SIGKILL)
    first, second = read_by_then
    assert first < 2.5 * size, "once to pin it, and once to upload it"
    assert second - first < 1.5 * size


def test_each_kind_of_change_is_saved_after_idle_passes(laptop):
    dest = laptop.dest
    changes = {
        "mkdir -p d/e; echo 1 >d/e/f; echo 1 >../far": has(dest / "d/e/f", "1\n"),
        "touch -r d/e/f ../time; echo 2 >d/e/f; touch -r ../time d/e/f": has(dest / "d/e/f", "2\n"),
        "chmod 600 d/e/f": lambda: not (dest / "d/e/f").stat().st_mode & 0o077,
        "mv d/e d/g": lambda: not (dest / "d/e").exists(),
        "rm d/g/f": lambda: not (dest / "d/g/f").exists(),
        "ln -s ../../far d/link": has(dest / "d/link", "1\n"),
        "echo 2 >../far": has(dest / "d/link", "2\n"),
        "rm d/link": lambda: not (dest / "d/link").exists(),
        "cd ..; mv out first; ln -s first out; echo 1 >out/f": has(dest / "f", "1\n"),
        "mkdir second; echo 2 >second/f; ln -sfn second out": has(dest / "f", "2\n"),
    }
    with running(laptop, *OUT, *EVERY, *shell("; read _; ".join([*changes, ":"]))) as (go_on, _):
        for change, is_saved in changes.items():
            wait_until(is_saved, change)
            time.sleep(0.5)
            go_on()


def size_at(path):
    return path.stat().st_size if path.exists() else 0
