"""`scratch run` with no Slurm."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from slurm_scratch.staging.save import migrate
from slurm_scratch.staging.save.attempt import Attempt
from slurm_scratch.staging.save.formats import Terms
from tests.rigs import trees
from tests.rigs.cluster import wait_until

COUNTS_SIGNALS = """
import os, signal, sys, time
def note(number, _):
    with open(os.environ["LOCAL_SCRATCH"] + "/out/signals", "a") as file:
        print(signal.Signals(number).name, file=file)
    os.write(1, signal.Signals(number).name.encode() + b"\\n")
for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, note)
print("ready", flush=True)
sys.stdin.read()
time.sleep(1)  # For a second copy to arrive.
"""


@pytest.fixture
def laptop(scratch):
    del scratch.env["LOCAL_SCRATCH"]
    return scratch


def leftovers(laptop):
    return list(laptop.home.parent.glob("scratch-*"))


def test_one_line_stages_in_runs_saves_and_cleans_up(laptop):
    trees.write(laptop.home, {"data/x": "in"})
    script = 'stat -c %a "$LOCAL_SCRATCH"; pwd; cat "$SCRATCH_IN/x" - >"$LOCAL_SCRATCH/a/b/y"'
    done = laptop("run", "--in", "data", "--out", "a/b:~/r:s/%j", "--", "sh", "-c", script, stdin=" typed")
    assert done.stdout == f"700\n{laptop.home}\n"
    assert trees.read(laptop.home / "r:s") == {"local/y": "in typed"}
    assert not leftovers(laptop)


@pytest.mark.parametrize(("ending", "status"), [("exit 3", 3), ("kill -KILL $$", 137)])
def test_a_failed_command_keeps_its_status_and_its_results(laptop, ending, status):
    laptop("run", "--out", "out:r", "sh", "-c", f"echo 1 >$LOCAL_SCRATCH/out/y; {ending}", status=status)
    assert trees.read(laptop.home / "r") == {"y": "1\n"}


def test_a_command_that_cannot_start_has_the_status_that_a_shell_gives(laptop):
    assert "cannot start nonesuch" in laptop("run", "--", "nonesuch", status=127).stderr


def test_results_that_cannot_be_saved_stay_and_the_status_is_74(laptop):
    script = "echo 1 >$LOCAL_SCRATCH/out/y; rm -r r; touch r"
    done = laptop("run", "--out", "out:r", "sh", "-c", script, status=74)
    (kept,) = leftovers(laptop)
    assert f"still in {kept}" in done.stderr
    assert trees.read(kept) == {"out/y": "1\n"}


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--out", "out:/dev/null/r"], 1, "cannot write in /dev/null/r"),
        (["--out", "out"], 2, "--out takes PATH:DEST"),
        (["--out", "../out:r"], 2, "is not inside"),
        (["--out", "a:r", "--out", "b:r/"], 2, "two outputs"),
        (["--out", "a:r", "--out", "b:x/../r/b"], 2, "two outputs"),
        (["--out", "a:r/%N", "--out", "b:r"], 2, "two outputs"),
        (["--out", "a:r", "--every", "10"], 2, "is not a time"),
        (["--resume"], 2, "needs an --out"),
        (["--mirror"], 2, "needs an --out"),
        (["--out", "o:gs://b/r"], 2, "cannot be saved to a URL"),
        (["--out", "o:me@host:r"], 2, "cannot be saved to a URL or another host"),
        (["--out", "s3://b/r"], 2, "is a URL"),
        (["--out", "*.vcf:d"], 2, "--include '*.vcf'"),
        (["--out", "o:$WORK/r"], 2, "did not expand"),
        (["--out", "o:r", "--exclude", "[z-a]"], 2, "is not a pattern"),
        (["--in", "missing"], 1, "cannot read missing"),
    ],
)
def test_the_command_does_not_start_after_bad_input(laptop, options, status, message):
    assert message in laptop("run", *options, "--", "touch", "started", status=status).stderr
    assert not (laptop.home / "started").exists()
    assert not leftovers(laptop)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_command_gets_each_signal_once(laptop, send):
    command = ["run", "--out", "out:r", sys.executable, "-c", COUNTS_SIGNALS]
    with laptop.start(*command, start_new_session=True) as run:
        assert run.stdout.readline() == "ready\n"
        for number in signal.SIGUSR1, signal.SIGINT, signal.SIGTERM:
            send(run.pid, number)
        assert sorted(run.stdout.readline() for _ in range(3)) == ["SIGINT\n", "SIGTERM\n", "SIGUSR1\n"]
        run.communicate()
    assert run.returncode == 0
    assert sorted((laptop.home / "r/signals").read_text().split()) == ["SIGINT", "SIGTERM", "SIGUSR1"]


def test_a_killed_run_leaves_no_traceback_from_its_helper(laptop):
    with laptop.start("run", "sh", "-c", "echo $$; exec cat") as run:
        command = int(run.stdout.readline())
        (witness,) = [child for child in psutil.Process(run.pid).children() if child.pid != command]
        witness.suspend()
        wait_until(lambda: witness.status() == psutil.STATUS_STOPPED, "the helper to stop")
        run.kill()
        run.wait()
        witness.send_signal(signal.SIGUSR1)
        witness.resume()
        assert run.communicate() == ("", "")


def test_the_command_keeps_the_terminal(laptop):
    ours, theirs = pty.openpty()
    with laptop.start("run", "sh", "-c", "test -t 0 && test -t 1", stdin=theirs, stdout=theirs) as run:
        assert run.wait() == 0
    os.close(ours)
    os.close(theirs)


def test_every_saves_an_open_log_and_survives_a_failed_pass(laptop):
    script = """cd $LOCAL_SCRATCH/out; exec 3>open; echo half >&3; echo 1 >closed; read _
        mkdir ~/r/blocked; echo 2 >blocked; read _; rmdir ~/r/blocked; echo whole >&3"""
    with laptop.start("run", "--out", "out:r", "--every", "0.1s", "sh", "-c", script) as run:
        wait_until((laptop.home / "r/closed").exists, "a pass")
        print(file=run.stdin, flush=True)
        assert "will try again to save" in run.stderr.readline()
        assert trees.results(laptop.home / "r") == {"closed": "1\n", "open": "half\n"}
        run.communicate("\n")
    assert run.returncode == 0
    assert trees.read(laptop.home / "r") == {"closed": "1\n", "blocked": "2\n", "open": "half\nwhole\n"}


def test_resume_carries_on_from_what_was_saved(laptop):
    script = "echo step >>$LOCAL_SCRATCH/ckpt/steps"
    for _ in range(3):
        laptop("run", "--resume", "--out", "ckpt:r", "sh", "-c", script)
    assert trees.read(laptop.home / "r") == {"steps": "step\n" * 3}


def test_resume_prefers_a_newer_finished_rescue(laptop):
    rescued = {"rescued-7.0/n1/a": "new", "rescued-7.0/n1/b": "old", "rescued-7.0/n1.txt": ""}
    dest = trees.write(laptop.home / "r", {"a": "old", "b": "new", "rescued-7.0/n2/a": "partial", **rescued})
    for name in "a", "rescued-7.0/n1/b":
        os.utime(dest / name, (1, 1))
    done = laptop("run", "--resume", "--out", "ckpt:r", "sh", "-c", "cd $LOCAL_SCRATCH/ckpt; ls; cat a b")
    assert done.stdout == "a\nb\nnewnew"
    assert [(dest / name).read_text() for name in "ab"] == ["new", "new"]
    assert trees.read(dest / "rescued-7.0/n1.replaced") == {"a": "old"}


def test_a_run_that_resumes_beside_another_does_not_replace_what_that_one_writes(scratch):
    files = {f"{number:04}": "" for number in range(3000)}
    trees.write(scratch.home / "r", files | {"log": "old\n"})
    command = ["run", "--resume", "--out", "ckpt:r", "sh", "-c", 'echo $0 >>"$LOCAL_SCRATCH/ckpt/log"']
    with scratch.start(*command, "first") as first:
        while not (scratch.dir / "ckpt/0000").exists():
            assert first.poll() is None
        first.send_signal(signal.SIGSTOP)
        with scratch.start(*command, "second") as second:
            with contextlib.suppress(subprocess.TimeoutExpired):
                second.wait(3)
            first.send_signal(signal.SIGCONT)
            second.communicate()
        first.communicate()
    assert sorted((scratch.dir / "ckpt/log").read_text().split()) == ["first", "old", "second"]


def test_a_rescued_file_takes_its_name_on_a_dest_with_no_hard_links(tmp_path, mocker):
    dest = trees.write(tmp_path / "r", {"a": "old", "rescued-7.0/n1/a": "new", "rescued-7.0/n1.txt": ""})
    os.utime(dest / "a", (1, 1))
    mocker.patch("os.link", side_effect=PermissionError)
    terms = Terms(name="8.0.0.0", dest=str(dest), nodes=("n1",), labels=("n1",))
    migrate.loose_rescues(Attempt(terms, f"{dest}/.scratch-saves"))
    assert [(dest / name).read_text() for name in ("a", "rescued-7.0/n1.replaced/a")] == ["new", "old"]
