"""Several inputs: names and patterns, lists of files, files that belong together, and a writable cache."""

import codecs
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import slurm_scratch
from tests.rigs import first_release, trees

GENOME = {"hg38.fa": "ACGT", "hg38.fa.fai": "index", "hg38.fa.amb": "amb", "other": "no"}
FILES = {"a b": "a", "é.wav": "e", "train/c": "c", "train/deep/d": "d", "test/e": "e", "test/f/g": "g"}


@pytest.fixture
def ref(scratch):
    return trees.write(scratch.home / "ref", GENOME)


@pytest.fixture
def data(scratch):
    return trees.write(scratch.home / "data", FILES)


def report(scratch, *arguments):
    return json.loads(scratch("stage-in", "--json", *arguments).stdout)


def printed(scratch, options, script):
    return scratch("run", *options, "--", "sh", "-c", script).stdout.split()


def test_a_named_pattern_brings_every_match_and_names_the_shortest(scratch, ref, data):
    options = ["--in", "REF=~/ref/hg38.fa*", "--in", "D=data", "--in", "INDEX=ref/hg38.fa.fai"]
    paths = printed(scratch, options, "echo $REF $D $INDEX $SCRATCH_IN")
    assert paths == [str(scratch.dir / name) for name in ("hg38.fa", "data", "hg38.fa.fai", "hg38.fa")]
    assert sorted(path.name for path in scratch.dir.glob("[!.]*")) == ["data", *sorted(GENOME)[:3]]


@pytest.mark.parametrize("name", ["year=2024", "a[1]", "star*"])
def test_a_file_of_that_very_name_wins(scratch, name):
    trees.write(scratch.home, {name: "", "2024": "", "a1": "", "stars": ""})
    assert printed(scratch, ["--in", name], 'basename "$SCRATCH_IN"; echo $year; ls $LOCAL_SCRATCH') == [
        name,
        name,
    ]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--in", "REF=ref/mm10*"], 1, "nothing matches ref/mm10*"),
        (["--in", "REF="], 2, "is not a path"),
        (["--in", "PATH=ref"], 2, "cannot set $PATH"),
        (["--in", "A=ref", "--in", "A=ref/other"], 2, "two inputs are named A"),
        (["--in", "ref", "--writable"], 2, "--writable needs --cache"),
        (["--in", "ref/hg38.fa", "ref/other"], 2, "ref/other would be run as COMMAND"),
        (["--in", "ref/hg38.fa", "ref/other", "--out", "o:r"], 2, "--in 'ref/*'"),
    ],
)
def test_run_refuses_before_it_starts_anything(scratch, ref, options, status, message):
    assert message in scratch("run", *options, "--", "touch", "ran", status=status).stderr
    assert os.listdir(scratch.home) == ["ref"]


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("a echo x -- y", "x -- y"),
        ("a ./run.sh -- y", "-- y"),
        ("a ./run.sh -- ls", "-- ls"),
        ("./a ./run.sh -- y", "-- y"),
        ("./a -- ./run.sh -- ls", "-- ls"),
    ],
)
def test_a_command_may_have_a_separator_of_its_own(scratch, words, output):
    trees.write(scratch.home, {"a": "", "run.sh": '#!/bin/sh\necho "$@"'})
    (scratch.home / "run.sh").chmod(0o755)
    assert scratch("run", "--in", *words.split()).stdout.strip() == output


@pytest.mark.parametrize(
    "text",
    [
        "a b\né.wav\ntrain/deep/d\ntest/f\n",
        "\ufeffa b\r\n\r\n./é.wav\r\n  \r\ntrain//deep/d \r\ntest/f/",
        "{0}/a b\r{1}/é.wav\rtrain/../train/deep/d\rtest/f/g\rtest/f\ra b",
        "./a b\0é.wav\0train/deep/d\0test/f\0\n",
    ],
)
def test_a_list_as_users_save_it(scratch, data, text):
    (scratch.home / "alias").symlink_to("data")
    (scratch.home / "list").write_bytes(text.format(data, scratch.home / "alias").encode())
    assert scratch("stage-in", "--files-from", "list", "data").stdout == f"{scratch.dir}/data\n"
    assert sorted(trees.read(scratch.dir / "data")) == ["a b", "test/f/g", "train/deep/d", "é.wav"]


def test_a_list_on_stdin_may_lead_through_a_link_and_hold_any_name(scratch, data):
    trees.write(scratch.home / "far", {"x\n ": "x", "y": "y"})
    (data / "link").symlink_to("../far")
    scratch("stage-in", "--files-from", "-", "data", "--exclude", "e", stdin="link/x\n \0test\0")
    assert trees.read(scratch.dir / "data") == {"link/x\n ": "x", "test/f/g": "g"}


@pytest.mark.parametrize(
    ("text", "source", "status", "message"),
    [
        (b"a b\nnone/x/y\ntrain/z", "data", 1, "does not have: none/x/y (and 1 more)"),
        (b"a b/x", "data", 1, "does not have: a b/x"),
        (b".\ntrain/z", "data", 1, "does not have: train/z"),
        (b"a b\n../list", "data", 2, "lists ../list, which is not inside"),
        (b"/etc/passwd", "data", 2, "is not inside"),
        (b"\r\n", "data", 1, "lists no file"),
        (codecs.BOM_UTF16_LE + "a b".encode("utf-16-le"), "data", 2, "saved as UTF-16"),
        (b"x" * 5000, "data", 2, "is not a list of paths"),
        (b"c", "data/train/c", 2, "needs a directory"),
        (b"c", "data/train data/test", 2, "takes one SOURCE"),
    ],
    ids=range(10),
)
def test_a_wrong_list_copies_nothing(scratch, data, text, source, status, message):
    (scratch.home / "list").write_bytes(text)
    assert message in scratch("stage-in", "--files-from", "list", *source.split(), status=status).stderr
    assert not list(scratch.dir.glob("[!.]*"))


@pytest.mark.parametrize("first", [[], ["--cache"], ["a/g", "--cache"], ["a/g", "--shard"]])
@pytest.mark.parametrize("second", [[], ["b/g", "--cache"]])
def test_a_second_source_for_one_name_is_refused(job, first, second):
    trees.write(job.home, {"a/f": "A", "b/f": "B", "a/g": "", "b/g": ""})
    for path in job.home.glob("*/f"):
        os.utime(path, (1e9, 1e9))
    job("stage-in", "a/f", *first)
    refusal = f"{job.home}/a/f and {job.home}/b/f would both be {job.dir}/f"
    assert refusal in job("stage-in", "b/f", *second, status=2).stderr
    job("stage-in", "b/f", *second, "--to", "b")
    assert [(job.dir / name).read_text() for name in ("f", "b/f")] == ["A", "B"]


def test_many_sources_need_few_descriptors(scratch):
    files = {f"d/{number}": str(number) for number in range(1500)} | {f"e{n}/x{n}": "" for n in range(70)}
    trees.write(scratch.home, files)
    given = list(files)

    def staged():
        limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
        with scratch.start("stage-in", "--json", *given, **limit) as child:
            stdout, stderr = child.communicate()
        assert child.returncode == 0, stderr
        return json.loads(stdout)

    assert [row["path"] for row in staged()] == [f"{scratch.dir}/{Path(name).name}" for name in given]
    assert all((scratch.dir / str(number)).read_text() == str(number) for number in range(1500))
    (scratch.home / "d/7").write_text("seven")
    (changed,) = [row for row in staged() if row["copied_files"]]
    assert (changed["source"], changed["bytes"], changed["copied_bytes"]) == (f"{scratch.home}/d/7", 5, 5)


def test_files_from_one_directory_stay_side_by_side_in_the_cache(job, ref):
    trees.write(job.home, {"blob": "linked"})
    (ref / "hg38.dict").symlink_to("../blob")
    given = ["--cache", "ref/hg38.fa", "ref/hg38.fa.fai", "ref/hg38.dict"]
    job("stage-in", *given)
    beside = trees.read((job.dir / "hg38.fa").resolve().parent)
    assert beside == {"hg38.fa": "ACGT", "hg38.fa.fai": "index", "hg38.dict": "linked"}
    (ref / "unrelated").touch()
    job.next()
    assert [row["cached_nodes"] for row in report(job, *reversed(given))] == [1, 1, 1]
    assert len(os.listdir(job.cache)) == len(os.listdir(job.dir / ".scratch-hits")) == 1


def test_a_file_that_is_cached_in_other_company_is_not_read_again(job, ref):
    def copied(*names):
        job.next()
        rows = report(job, "--cache", *(f"ref/{name}" for name in names))
        assert trees.read((job.dir / names[0]).resolve().parent) == {n: (ref / n).read_text() for n in names}
        return [row["copied_files"] for row in rows]

    assert copied("hg38.fa", "hg38.fa.fai") == [1, 1]
    assert copied("hg38.fa", "other") == [0, 1]
    before = (ref / "hg38.fa").stat()
    (ref / "hg38.fa").write_text("TGCA")
    os.utime(ref / "hg38.fa", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert copied("hg38.fa", "other", "hg38.fa.fai") == [1, 0, 0]


@pytest.mark.skipif(not first_release.is_available(), reason=first_release.MISSING)
def test_what_the_first_release_cached_is_found(job, ref, data):
    given = ["--cache", "data", "ref/hg38.fa", "ref/hg38.fa.fai"]
    old = [
        sys.executable,
        "-m",
        "slurm_scratch",
        "stage-in",
        *(str(job.home / g) for g in given[1:]),
        "--cache",
    ]
    subprocess.run(old, cwd=first_release.source(), env=job.env, check=True)
    assert (job.dir / "hg38.fa").resolve().parent != (job.dir / "hg38.fa.fai").resolve().parent
    job.next()
    assert [row["cached_nodes"] for row in report(job, *given)] == [1, 1, 1]
    assert (job.dir / "hg38.fa").resolve().with_suffix(".fa.fai").read_text() == "index"


@pytest.mark.parametrize("given", ["data", "data/test/e", "--extract data.tar", "ref/hg38.fa ref/other"])
def test_nothing_done_in_a_writable_view_reaches_the_cache(job, ref, data, given):
    subprocess.run(["tar", "-cf", "data.tar", "-C", "data", "."], cwd=job.home, check=True)
    copies = []
    for cached_nodes in 0, 1:
        job.next()
        rows = report(job, "--cache", "--writable", *given.split())
        assert rows[0]["cached_nodes"] == cached_nodes
        paths = [path for row in rows for path in (Path(row["path"]), *Path(row["path"]).rglob("*"))]
        assert all(path.lstat().st_mode & 0o200 and not path.is_symlink() for path in paths)
        copies.append([path.read_text() for path in sorted(paths) if path.is_file()])
        for path in paths:
            (path / "lock" if path.is_dir() else path).write_text("mine")
    assert copies[0] == copies[1] != []


def test_writable_means_the_same_with_no_slurm(scratch, data):
    (data / "train/c").chmod(0o444)
    (data / "train").chmod(0o555)
    scratch("stage-in", "--cache", "--writable", "data")
    assert [(scratch.dir / "data" / name).stat().st_mode & 0o777 for name in ("train", "train/c")] == [
        0o755,
        0o644,
    ]


def test_from_python(job, ref, data, monkeypatch):
    for name, value in job.env.items():
        monkeypatch.setenv(name, value)
    genome, index = slurm_scratch.stage_in([ref / "hg38.fa", ref / "hg38.fa.fai"], cache=True)
    assert genome.resolve().parent == index.resolve().parent != job.dir
    (job.home / "list").write_text("train/c\n")
    view = slurm_scratch.stage_in(data, files_from=job.home / "list", cache=True, writable=True)
    assert (view.is_symlink(), trees.read(view)) == (False, {"train/c": "c"})


def test_many_trees_from_one_directory_land_as_each_would_alone(job):
    names = [f"t{seed}" for seed in range(18)]
    for seed, name in enumerate(names):
        trees.make_random(job.home / "all" / name, seed, entries=8)
    (job.home / "all/t1").rename(job.home / "far")
    (job.home / "all/t1").symlink_to("../far")
    (job.home / "far/out").symlink_to("../t2")
    job("stage-in", "--cache", "all/t0")
    done = job("stage-in", "--json", *(f"all/{name}/" for name in names))
    assert ("t1/out" in done.stderr, done.stderr.count("staged")) == (True, 1)
    assert not (job.dir / "t0").is_symlink()
    for name in names:
        assert trees.describe(job.dir / name) == trees.describe((job.home / "all" / name).resolve())
    alone = report(job, "all/t3")[0]
    assert (alone["copied_files"], alone["bytes"]) == (0, json.loads(done.stdout)[3]["copied_bytes"])
