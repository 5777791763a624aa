"""One node's copy, from and to filesystems that report errors late, or keep holes and times loosely."""

import errno
import os
import resource
import time

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.copying import Copier, digest, is_current
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.files.reader import SECOND, Changed, Tree
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.sources.blob import FileBlob
from slurm_scratch.units import GiB, MiB


@pytest.fixture
def source(tmp_path):
    (tmp_path / "to").mkdir()
    (tmp_path / "from").mkdir()
    return tmp_path / "from/f"


def listed(source):
    tree = Tree(str(source.parent))
    return tree, next(entry for entry in Walk(tree) if entry.kind == FILE)


def destination(source, **options):
    return Destination(descriptors.open_directory(source.parent.parent / "to"), b"", "to", **options)


def copy(source, **options):
    (tree, entry), target = listed(source), destination(source, **options)
    try:
        Copier(tree, target, Meter()).copy([entry], 1, entry.size)
    finally:
        target.close()
    return source.parent.parent / "to/f"


def digest_of(path):
    return digest(descriptors.Handle(os.open(path, os.O_RDONLY)), path.stat().st_size, Meter())


def sparse(path, size, parts):
    with open(path, "wb") as file:
        file.truncate(size)
        for offset, data in parts.items():
            os.pwrite(file.fileno(), data, offset)


@pytest.mark.parametrize("size", [0, 10, 3 * MiB])
@pytest.mark.parametrize("options", [{}, {"hidden": True}])
def test_an_error_at_close_fails_the_file_before_it_has_its_name(source, monkeypatch, size, options):
    source.write_bytes(os.urandom(size))
    to, real_close = source.parent.parent / "to", os.close
    older = {} if "hidden" in options else {"f": "older"}
    for name, text in older.items():
        (to / name).write_text(text)

    def close(fd):
        path = os.readlink(f"/proc/self/fd/{fd}")
        real_close(fd)
        if path.startswith(f"{to}/"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "close", close)
    with pytest.raises(ScratchError, match="cannot write to/f: input/output error"):
        copy(source, **options)
    assert {path.name: path.read_text() for path in to.iterdir()} == older


@pytest.mark.parametrize("honest_until", [0, MiB])
@pytest.mark.parametrize("offset", [MiB, 20 * MiB + 1, 40 * MiB - 4])
def test_no_more_data_is_not_believed_of_a_file_that_has_more(source, monkeypatch, honest_until, offset):
    sparse(source, 40 * MiB, {offset: b"late"} | ({0: b"early"} if honest_until else {}))
    real_seek = os.lseek

    def seek(fd, start, whence):
        if start >= honest_until or real_seek(fd, start, whence) >= honest_until:
            raise OSError(errno.ENXIO, os.strerror(errno.ENXIO))
        return real_seek(fd, start, whence)

    monkeypatch.setattr(os, "lseek", seek)
    copied = copy(source)
    assert copied.read_bytes() == source.read_bytes()
    assert copied.stat().st_blocks * 512 < 4 * MiB


@pytest.mark.parametrize("offsets", [[], [0], [50 * GiB + 5], [100 * GiB - 4], range(7, 90 * GiB, GiB)])
def test_a_large_hole_is_neither_read_nor_held_in_memory(scratch, source, offsets):
    sparse(source, 100 * GiB, dict.fromkeys(offsets, b"data"))

    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        resource.setrlimit(resource.RLIMIT_DATA, (GiB, GiB))

    with scratch.start("stage-in", source, preexec_fn=limit) as child:
        assert child.wait() == 0, child.stderr.read()
    os.rename(scratch.dir / "f", copied := source.parent.parent / "to/f")
    assert copied.stat().st_size == 100 * GiB and copied.stat().st_blocks * 512 < MiB
    with open(copied, "r+b") as file:
        assert all(os.pread(file.fileno(), 4, offset) == b"data" for offset in offsets)
        assert digest_of(source) == digest_of(copied)
        os.pwrite(file.fileno(), b"x", 77 * GiB + MiB)
    assert digest_of(source) != digest_of(copied)


def test_a_copy_made_within_the_second_of_a_coarse_source_is_not_taken_for_current(source):
    source.write_text("one")
    os.utime(source, (1e9, 1e9))
    copied, (_, entry) = copy(source).stat(), listed(source)
    second = copied.st_ctime_ns - copied.st_ctime_ns % SECOND
    assert is_current(entry._replace(ctime_ns=second), copied) is False
    assert is_current(entry._replace(ctime_ns=second - SECOND), copied) is True


def test_a_coarse_source_is_not_read_until_a_rewrite_would_show(source):
    source.write_text("one")
    tree, entry = listed(source)
    second = time.time_ns() // SECOND * SECOND
    tree.open(entry._replace(ctime_ns=second))
    assert time.time_ns() > second + SECOND


@pytest.mark.parametrize(
    "event", ["linked", "unlinked", "linked and written", "written with its time set back"]
)
def test_another_name_for_a_file_is_no_change(source, event):
    source.write_text("old")
    other = source.parent.parent / "other"
    if event == "unlinked":
        os.link(source, other)
    tree = Tree(str(source.parent))
    (entry,) = (entry for entry in join_hard_links(Walk(tree)) if entry.kind == FILE)
    time.sleep(0.02)
    if "linked" in event:
        other.unlink() if other.exists() else os.link(source, other)
    if "written" in event:
        source.write_text("new")
    if "back" in event:
        os.utime(source, ns=(0, entry.mtime_ns))
    copier = Copier(tree, destination(source), Meter())
    if "written" in event:
        with pytest.raises(Changed) as caught:
            copier.copy([entry], 1, 3)
        assert caught.value.path == str(source)
    else:
        copier.copy([entry], 1, 3)
        assert (source.parent.parent / "to/f").read_text() == "old"


def test_an_archive_may_gain_a_name_but_not_be_rewritten_with_its_time_set_back(source):
    source.write_text("old")
    blob, before = FileBlob(str(source)), source.stat()
    time.sleep(0.02)
    os.link(source, source.parent / "other")
    assert blob.read(0, 1) == b"o"
    time.sleep(0.02)
    source.write_text("new")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Changed):
        blob.read(1, 3)
