"""What a new cache entry takes from an older one, what keeps an entry, and who may share one."""

import fcntl
import json
import os
import shutil
import struct
import subprocess
import time

import pytest

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.manifest import Manifest
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.open import open_source
from slurm_scratch.staging.stage_in import audience
from tests.rigs import trees

FILES = {"a": "a", "train/b": "bb", "train/c": "ccc"}
LAB = audience.Group("lab", 4242)


@pytest.fixture
def data(job):
    return trees.write(job.home / "data", FILES)


def cached(job, *options):
    """In a new job: the files that were read, and the copy."""
    job.next()
    (row,) = json.loads(job("stage-in", "--cache", "--json", "data", *options).stdout)
    return row["copied_files"], (job.dir / "data").resolve()


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("echo more >>a", 1),
        ("cp -p a ../old; printf A >a; touch -r ../old a", 1),
        ("chmod +x a", 1),
        ("echo >train/new", 1),
        ("rm train/b", 0),
        ("rm -r train; echo >train", 1),
        ("mv a x; mv train/b a; mv x train/b", 2),
    ],
)
def test_only_what_changed_is_read_and_the_older_entry_stays_whole(job, data, change, read):
    _, older = cached(job)
    before = trees.describe(older)
    subprocess.run(["sh", "-ec", change], cwd=data, check=True)
    count, newer = cached(job)
    assert (count, trees.read(newer)) == (read, trees.read(data))
    assert trees.describe(older) == before


def test_a_file_that_was_edited_in_the_cache_is_not_passed_on(job, data):
    _, older = cached(job)
    (older / "a").chmod(0o644)
    (older / "a").write_text("A")
    (data / "new").touch()
    assert trees.read(cached(job)[1]) == FILES | {"new": ""}


def test_a_tar_with_members_of_the_same_size_and_time_is_unpacked_again(job, data):
    for text in "12":
        (data / "a").write_text(text)
        subprocess.run(["tar", "-cf", "../set.tar", "--mtime=@1", "a"], cwd=data, check=True)
        job.next()
        job("stage-in", "--cache", "--extract", "set.tar")
        assert (job.dir / "set/a").read_text() == text


def test_a_parked_jobs_entry_stays(job, data):
    _, copy = cached(job)
    state = trees.write(job.cache.parents[1] / ".slurm-scratch", {f"parked-jobs/{job.dir.name}": ""})
    shutil.rmtree(job.dir)
    job.next()
    job("cache", "clear")
    assert trees.read(copy) == FILES
    shutil.rmtree(state)
    job("cache", "clear")
    assert not copy.exists()


@pytest.mark.needs("root", "setfacl")
@pytest.mark.parametrize(
    ("gid", "mode", "rules", "is_granted"),
    [
        (4242, 0o640, "", True),
        (4242, 0o604, "", False),
        (1, 0o644, "", True),
        (1, 0o640, "", False),
        (1, 0o604, "", False),
        (1, 0o600, "g:4242:r", True),
        (1, 0o600, "g:4242:r,m::-", False),
        (1, 0o644, "g:4242:-", False),
        (1, 0o644, "g:7:-", False),
        (4242, 0o640, "g:7:-", True),
        (4242, 0o640, "u:7:-", False),
        (4242, 0o600, "u:7:r", False),
    ],
)
def test_a_group_can_read_only_what_each_possible_member_can(tmp_path, gid, mode, rules, is_granted):
    (path := tmp_path / "file").touch()
    os.chown(path, -1, gid)
    path.chmod(mode)
    if rules:
        subprocess.run(["setfacl", "-m", rules, path], check=True)
    assert audience.grants(str(path), LAB, os.R_OK) == is_granted


@pytest.mark.parametrize(
    ("entries", "is_granted"),
    [
        ([(0, 0, "OWNER@"), (0, 0x40, "GROUP@")], True),
        ([(0, 0x40, "lab@example.org")], True),
        ([(0, 0, "lab@example.org")], False),
        ([(1, 0, "bob@example.org"), (0, 0, "EVERYONE@")], False),
        ([(0, 0x8, "EVERYONE@")], False),
        ([(0, 0, "OWNER@")], False),
    ],
)
def test_an_nfs4_acl_is_read_in_order(entries, is_granted):
    packed = struct.pack(">I", len(entries))
    for kind, flags, who in entries:
        packed += struct.pack(">IIII", kind, flags, 1, len(who)) + who.encode() + bytes(-len(who) % 4)
    assert audience.nfs4_grants(packed, LAB.gid, LAB, os.R_OK) == is_granted


@pytest.fixture
def shared(job, data):
    """The options that share an entry with a group, which may read whatever the user can."""
    (job.cache.parent / ".groups" / job.cache.name).mkdir(parents=True)
    lenient = "from slurm_scratch.staging.stage_in import audience; audience.grants = lambda *_: True"
    job.env["PYTHONPATH"] = str(trees.write(job.home / "site", {"sitecustomize.py": lenient}))
    return ["--group", str(os.getgid())]


@pytest.mark.parametrize("sources", [["data/a"], ["data/a", "data/b"]])
def test_a_member_who_holds_an_entrys_lock_does_not_hold_up_its_maker(job, data, shared, sources):
    trees.write(data, {"a": "the largest", "b": "b"})
    job("stage-in", "--cache", *shared, "data/a")
    entry = descriptors.open_directory((job.dir / "a").resolve().parents[1])
    fcntl.flock(entry.fd, fcntl.LOCK_SH)
    job.next()
    with job.start("stage-in", "--cache", *shared, *sources) as child:
        try:
            assert child.wait(30) == 0
        finally:
            child.kill()
    assert (job.dir / "a").read_text() == "the largest"


def test_what_is_checked_for_a_group_is_the_file_that_was_listed(data, monkeypatch):
    monkeypatch.setattr(audience, "grants", lambda *_: True)
    source = OnDisk(str(data), follow_symlinks=False)
    listing = Manifest(source.entries(Filter(), hard_links=True))
    assert audience.objection(source, listing, LAB, Meter()) is None
    time.sleep(0.02)
    os.rename(shutil.copy2(data / "a", data.parent / "decoy"), data / "a")
    assert audience.objection(source, listing, LAB, Meter()) == f"{data} has just changed"


def test_what_is_checked_for_a_group_is_the_archive_that_was_opened(data, monkeypatch):
    monkeypatch.setattr(audience, "grants", lambda *_: True)
    path = shutil.make_archive(data, "tar", data)
    source = open_source(path, extract=True, follow_symlinks=False)
    assert audience.objection(source, Manifest(), LAB, Meter()) is None
    time.sleep(0.02)
    os.rename(shutil.copy2(path, data / "decoy"), path)
    assert audience.objection(source, Manifest(), LAB, Meter()) == f"{path} has just changed"


def test_a_closed_directory_is_not_judged_by_an_open_one_that_takes_its_name(data, monkeypatch):
    closed, file = (data / "train").stat(), descriptors.Handle(os.open(data / "train/b", os.O_PATH))

    def grants(path, *_):
        if not (data / "moved").exists():
            (data / "train").rename(data / "moved")
            trees.write(data, {"train/b": "decoy"})
        return not os.path.samestat(os.stat(path), closed)

    monkeypatch.setattr(audience, "grants", grants)
    assert audience.Audience(LAB).why_not(file) == f"{data}/train/b has just moved"


def test_an_entry_is_closed_once_its_maker_finds_that_the_group_may_not_read_the_source(job, data, shared):
    entry = cached(job, *shared)[1].parents[1]
    assert entry.stat().st_mode & 0o777 == 0o750
    lenient = job.env.pop("PYTHONPATH")
    data.parent.chmod(0o700)
    assert cached(job, *shared)[1].is_relative_to(job.cache)
    assert entry.stat().st_mode & 0o777 == 0o700
    job.env["PYTHONPATH"] = lenient
    assert trees.read(cached(job, *shared)[1]) == FILES and entry.stat().st_mode & 0o777 == 0o750
