"""run --background on one machine, through the real command. tests/cluster has several nodes."""

import os
import random
import subprocess
import sys
import time

import pytest

from tests.rigs import trees

FILES = {"a": "a", "empty": "", "train/b": "bb", "train/deep/c": "ccc"}
WAIT = 'until [ -z "$(find "$SCRATCH_IN" -type l -lname "$HOME/*")" ]; do sleep 0.02; done'
# The copy waits at each file for as long as `gate` exists, and fails if `broken` does.
GATE = """
import errno, os, sys, time
sys.modules["botocore"] = None
from slurm_scratch.staging.files import reader
real = reader.Tree.open
def gated(self, entry):
    while os.path.exists("gate") or (entry.path == b"train/deep/c" and os.path.exists("last gate")):
        time.sleep(0.01)
    if os.path.exists("broken"):
        raise self.failure(entry, OSError(errno.EIO, os.strerror(errno.EIO)))
    time.sleep(0.002)
    return real(self, entry)
reader.Tree.open = gated
if os.path.exists("unfinishable"):
    from slurm_scratch.staging.stage_in.node import Receiver
    Receiver._finish = lambda self: os.stat("missing")
"""
READER = """
import os, random, sys
kinds, top = set(), os.environ["SCRATCH_IN"]
while True:
    links = 0
    for number in range(60):
        links += os.path.realpath(path := f"{top}/{number}").startswith(os.environ["HOME"])
        assert open(path, "rb").read() == random.Random(number).randbytes(number * 40_000), path
        if number == 5 and os.path.exists("gate"):
            os.unlink("gate")
    kinds.add(bool(links))
    if not links:
        sys.exit(len(kinds) != 2)
"""


@pytest.fixture
def data(job):
    trees.write(job.home, {"site/sitecustomize.py": GATE, "gate": ""})
    job.env["PYTHONPATH"] = str(job.home / "site")
    return trees.write(job.home / "data", FILES)


def behind(job, script, *options, status=0):
    return job(
        "run", "--background", *(options or ["--in", "data"]), "--", "sh", "-ec", script, status=status
    )


def until_said(job, text, source, script):
    """A run that succeeds, whose `cat` ends once it has said `text`."""
    with job.start("run", "--background", "--in", source, "--", "sh", "-ec", script) as child:
        said = ""
        while text not in said:
            line = child.stderr.readline()
            assert line, said
            said += line
        child.stdin.close()
        stdout, said = child.stdout.read(), said + child.stderr.read()
    assert child.returncode == 0, said
    return subprocess.CompletedProcess(script, 0, stdout, said)


@pytest.mark.parametrize("options", [[], ["--cache"]])
def test_a_reader_gets_every_byte_before_during_and_after_the_swap(job, data, options):
    trees.write(job.home / "set", {str(n): random.Random(n).randbytes(n * 40_000) for n in range(60)})
    done = job("run", "--background", *options, "--in", "set", "--", sys.executable, "-I", "-c", READER)
    assert "`find -type f` and `tar` may see links" in done.stderr
    assert "all of set (67.5 MiB) is local on 1 node" in done.stderr


@pytest.mark.parametrize("seed", range(3))
def test_the_copy_ends_as_if_it_had_been_staged_first(job, seed):
    trees.make_random(job.home / "tree", seed)
    with job.start("run", "--background", "--in", "tree", "--", "cat") as child:
        assert any("all of tree" in line for line in child.stderr)
        child.communicate()
    assert trees.describe(job.dir / "tree") == trees.describe(job.home / "tree")


@pytest.mark.parametrize("options", [[], ["--cache"]])
def test_single_files_and_files_that_belong_together(job, data, options):
    given = [*options, "--in", "data/train/b", "--in", "data/[ae]*"]
    script = f"cd $LOCAL_SCRATCH; cat a b; rm ~/gate; SCRATCH_IN=.; {WAIT}; cat a b"
    assert behind(job, script, *given).stdout == "abbabb"


def test_a_command_that_ends_first_is_not_held_up(job, data):
    done = behind(job, 'readlink "$SCRATCH_IN/train/b"; exit 3', status=3)
    assert done.stdout == f"{data}/train/b\n"
    assert "0 B of data (6 B) is local on 1 node, and the rest is read in place" in done.stderr


def test_a_later_job_finds_the_entry_and_makes_no_links(job, data):
    behind(job, f"rm gate; until [ -e {job.cache}/*/entry.json ]; do sleep 0.02; done", "--cache-in", "data")
    job.next()
    done = behind(job, 'find "$SCRATCH_IN/" -type f | wc -l', "--cache-in", "data")
    assert (done.stdout, "background" in done.stderr) == ("4\n", False)


def test_a_copy_that_fails_only_warns(job, data):
    script = 'touch broken; rm gate; cat; cat "$SCRATCH_IN/a"'
    assert until_said(job, "the copy failed: n1: cannot read", "data", script).stdout == "a"


@pytest.mark.parametrize(
    "script",
    [
        "echo >data/a; rm gate",
        "echo >data/a",
        "rm data/train/b",
        "mv data old",
        "mv data old; cp -r old data",
    ],
)
def test_a_source_that_changes_fails_the_run(job, data, script):
    assert "may have read two versions" in behind(job, script, status=1).stderr


@pytest.mark.parametrize(("text", "status"), [("a", 0), ("A", 1)])
def test_a_hard_linked_file_that_keeps_its_size_and_time_is_compared_with_its_copy(job, data, text, status):
    trees.write(job.home, {"last gate": ""})
    os.link(data / "a", job.home / "other")
    script = 'touch -r other time; rm gate; while [ -L "$SCRATCH_IN/a" ]; do sleep 0.02; done; sleep 0.02; '
    done = behind(job, f"{script} printf {text} >other; touch -r time other", status=status)
    assert ("data/a changed" in done.stderr) == bool(status)


def test_a_run_whose_links_another_has_just_made_still_notices_a_change(job, data):
    behind(job, "true")
    for receipt in job.dir.glob(".*/*/receipt"):  # As if it had been written while the next run was listing.
        os.utime(receipt, (time.time() + 60,) * 2)
    assert "may have read two versions" in behind(job, "echo >data/a", status=1).stderr


def test_a_copy_that_fails_at_its_last_step_is_not_called_local(job, data):
    (job.home / "unfinishable").touch()
    assert "all of a" not in until_said(job, "the copy failed", "data/a", "rm gate; cat").stderr


def test_a_large_file_that_is_never_opened_again_is_named(job, data):
    trees.write(data, {"held": bytes(20 << 20), "closed": bytes(20 << 20)})
    script = f'exec 3<"$SCRATCH_IN/held" 4<"$SCRATCH_IN/closed"; exec 4<&-; rm gate; {WAIT}; sleep 3'
    assert f"its copy was of no use: {data}/held\n" in behind(job, script).stderr


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ("--here --in data", "with --here"),
        ("--cache --writable --in data", "with --writable"),
        ("--extract --in data", "with --extract"),
        ("--in s3://bucket/data", "with an s3:// source"),
        ("--in data/train --out o:data", "is part of an --out"),
        ("--in data --out o:data/results", "is part of an --out"),
        ("--in data --out data:results", "is part of an --out"),
        ("--out o:results", "needs an --in"),
    ],
)
def test_what_links_cannot_stand_in_for_is_refused(job, data, options, why):
    job.env = {name: value for name, value in job.env.items() if not name.startswith("SLURM")}
    assert why in behind(job, "touch ran", *options.split(), status=2).stderr
    assert not os.path.exists(job.home / "ran")
    assert trees.results(data) == FILES


def test_only_the_inputs_that_ask_for_it_are_cached(job):
    trees.write(job.home, {"ref/genome": "ACGT", "reads": "AC"})
    script = 'realpath "$SCRATCH_IN" "$REF"'
    reads, ref = job("run", "--cache-in", "REF=ref", "--in", "reads", "--", "sh", "-c", script).stdout.split()
    assert (reads, ref.startswith(str(job.cache))) == (f"{job.dir}/reads", True)
