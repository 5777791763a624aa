"""Trimming a parked directory to its results."""

import json
import os
import random
import subprocess

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.run import parked


def run_job(tmp_path, script, *results):
    job = tmp_path / "scratch/7"
    (job / ".scratch-notes").mkdir(parents=True)
    note = {"format": 1, "outputs": [[path, "/dest"] for path in results], "token": "a1", "log": ""}
    (job / ".scratch-notes/a1.json").write_text(json.dumps(note))
    subprocess.run(["bash", "-ec", script], cwd=job, check=True)
    return job


def trim(job):
    """The directory is put back afterwards, so that its symlinks can be followed."""
    moved = job.rename(job.parent.with_name("parked"))
    try:
        parked.trim(str(moved), str(job))
    finally:
        moved.rename(job)
    found = subprocess.check_output(["find", "!", "-type", "d", "-printf", "%P\n"], cwd=job, text=True)
    return set(found.split()) - {".scratch-notes/a1.json"}


@pytest.mark.parametrize(
    ("script", "result", "kept"),
    [
        (
            "mkdir out .tmp .scratch-work; touch {out,.tmp,.scratch-work}/a .scratch-x in",
            "out",
            "out/a .scratch-x",
        ),
        ("mkdir -p a/b; touch a/b/c a/d out2", "a/b/", "a/b/c"),
        ("touch a b", ".", "a b"),
        ("mkdir -p s/out; touch s/{out/a,in,.scratch-ledgers}", "s/out", "s/out/a s/.scratch-ledgers"),
        ("touch a b", "missing", ""),
        ("mkdir real; touch real/a b; ln -s $PWD/real out", "out", "out real/a"),
        ("mkdir out in; touch in/{a,b}; ln -s in/a hop; ln -s ../hop out/l", "out", "out/l hop in/a"),
        ("mkdir out; touch a; ln -s .. out/up", "out", "out/up a"),
        ("mkdir out; touch a b; ln -s $PWD ../../alias; ln -s ../../../alias/a out/l", "out", "out/l a"),
        ("mkdir out; touch a; ln -s loop out/loop; ln -s /etc out/etc", "out", "out/loop out/etc"),
        ("mkdir -p out in/d; touch in/d/a; chmod -R a-w in; ln in/d/a out/a", "out", "out/a"),
        ("mkdir ../beside; touch a b; ln -s ../7/a ../beside/l", "{tmp}/scratch/beside", "a"),
        ("touch a", "{tmp}/scratch", "a"),
    ],
)
def test_only_results_and_what_they_lead_to_stay(tmp_path, script, result, kept):
    assert trim(run_job(tmp_path, script, result.format(tmp=tmp_path))) == set(kept.split())


def test_the_note_outranks_roots_guess_at_where_the_directory_was(tmp_path):
    job = run_job(tmp_path, "mkdir out ckpt; touch ckpt/m in; ln -s $PWD/ckpt/m out/best", "out")
    note = job / ".scratch-notes/a1.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {"job_dir": str(job)}))
    moved = job.rename(tmp_path / "parked")
    parked.trim(str(moved), f"{tmp_path}/54321/7")
    assert (moved / "ckpt/m").exists() and not (moved / "in").exists()


def test_a_link_out_of_the_directory_costs_nothing_there(tmp_path):
    trim(run_job(tmp_path, "mkdir ../../data; touch ../../data/a; ln -s $PWD/../../data in", "out"))
    assert (tmp_path / "data/a").exists()


def test_one_note_that_cannot_be_read_keeps_everything(tmp_path):
    job = run_job(tmp_path, "touch input; echo >.scratch-notes/b2.json", "out")
    with pytest.raises(ScratchError):
        trim(job)
    assert (job / "input").exists()


@pytest.mark.parametrize("seed", range(20))
def test_results_read_the_same_after_trimming(tmp_path, seed):
    chance, job = random.Random(seed), run_job(tmp_path, "mkdir out", "out")
    directories, anything = [job, job / "out"], [job / "out"]
    for number in range(60):
        path = chance.choice(directories) / str(number)
        match chance.randrange(3):
            case 0:
                path.mkdir()
                directories.append(path)
            case 1:
                path.write_text(str(number))
            case _:
                target = chance.choice(anything)
                path.symlink_to(chance.choice([target, os.path.relpath(target, path.parent)]))
        anything.append(path)

    def reachable():
        found = subprocess.run(
            ["find", "-L", "out", "-printf", "%p %y %i\n"], cwd=job, capture_output=True, check=False
        )
        return sorted(found.stdout.splitlines())

    before = reachable()
    trim(job)
    assert reachable() == before
