"""Small archives that ask for much, unpacked under a cap on memory and processor time."""

import io
import itertools
import os
import resource
import struct
import tarfile
import zipfile

import pytest
import zstandard

import slurm_scratch
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources import members, table
from slurm_scratch.staging.sources.open import open_source

END = bytes(1024)


def header(name, kind=tarfile.REGTYPE, **facts):
    member = tarfile.TarInfo(name)
    for fact, value in (facts | {"type": kind}).items():
        setattr(member, fact, value)
    return member.tobuf(tarfile.PAX_FORMAT)


def with_data(kind, data):
    return header("x", kind, size=len(data)) + data + bytes(-len(data) % 512)


def sparse(**fields):
    return {f"GNU.sparse.{key}": str(value) for key, value in fields.items()}


def endless_gnu_map():
    first = bytearray(header("a", b"S"))
    first[482], first[148:156] = 1, b" " * 8
    first[148:156] = b"%06o\0 " % sum(first)
    return [first, *[bytes(504) + b"\1" + bytes(7)] * 50_000]


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (256 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Each thread's stack counts as data.


def capped(scratch, parts, *options, status=1, compress=True):
    """What the command said."""
    path = scratch.home / "set"
    with zstandard.open(path, "wb") if compress else open(path, "wb") as file:
        for part in parts:
            file.write(part)
    with scratch.start("stage-in", "--extract", "set", *options, preexec_fn=cap) as child:
        stderr = child.communicate()[1]
    assert (child.returncode, "Traceback" in stderr) == (status, False), stderr
    assert not status or not (scratch.dir / "set").exists()
    return stderr


PAST = {
    "a name longer than 4,096 bytes": lambda: [header("a/" * 30_000 + "b")],
    "a name deeper than 256 levels": lambda: [header("a/" * 256 + "b")],
    "a link longer than 4,096 bytes": lambda: [header("a", tarfile.SYMTYPE, linkname="b" * 10_000_000)],
    "more unlisted directories": lambda: (header(f"{n}/{'a/' * 250}b") for n in range(10_000)),
    "more headers for one member than 16 MiB": lambda: [header("x", b"x", size=8**11 - 1)],
    "more headers for one member": lambda: [with_data(b"L", bytes(1 << 20))] * 1000,
    "more runs in a sparse file's map than 1,000,000": endless_gnu_map,
    "more runs in a sparse file's map": lambda: [
        header("a", pax_headers=sparse(size=1, map="0," * 8_000_000))
    ],
    "more runs": lambda: [
        header("a", size=1 << 30, pax_headers=sparse(major=1, realsize=1)),
        b"999999999\n",
        *[b"0\n" * 500_000] * 200,
    ],
    "is larger than 1 PiB": lambda: [header("a", pax_headers=sparse(size=1 << 70))],
    "header is malformed": lambda: [header("a", pax_headers=sparse(size=1, map=f"{1 << 70},0"))],
}


@pytest.mark.parametrize("why", PAST)
def test_a_tar_past_a_limit_is_refused(scratch, why):
    assert why in capped(
        scratch, itertools.chain(PAST[why](), [END]), "--dry-run" if "unl" in why else "--json"
    )


def test_a_zip_past_a_limit_is_refused(scratch, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 0)  # So it has a Zip64 end record.
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a/" * 30_000 + "b", "")
    assert "a name longer than" in capped(scratch, [packed.getvalue()], compress=False)
    crowded = packed.getvalue().replace(struct.pack("<QQ", 1, 1), struct.pack("<QQ", 10**8, 10**8))
    assert "more members than 50,000,000" in capped(scratch, [crowded], compress=False)


def test_members_that_are_left_out_count_too(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "MOST_MEMBERS", 2)
    (tmp_path / "set").write_bytes(header("a") * 3 + END)
    with pytest.raises(ScratchError, match="more members than 2"):
        list(
            open_source(str(tmp_path / "set"), extract=True, follow_symlinks=False).batches(Filter([], ["a"]))
        )


def test_a_name_at_the_limits_is_unpacked(scratch):
    name = ("d" * 15 + "/") * 255 + "f" * 16
    capped(scratch, [header(name), END], status=0)
    assert [files for _, _, files, _ in os.fwalk(scratch.dir / "set") if files] == [["f" * 16]]


def test_more_names_than_fit_in_memory(scratch):
    link = header("@@@@@@" + ("/" + "d" * 250) * 15, tarfile.SYMTYPE, linkname="t" * 4000)
    parts = (
        link.replace(b"path=@@@@@@", b"path=a/%04x" % (n % 16)).replace(b"d" * 9 + b"\n", b"%09d\n" % n)
        for n in range(33_000)
    )
    capped(scratch, itertools.chain(parts, [END]), "--dry-run", status=0)


def test_names_are_found_again_after_they_have_spilled_to_disk(scratch, mocker):
    mocker.patch.object(table, "_IN_MEMORY", 1000)
    mocker.patch.dict("os.environ", scratch.env)
    links = [header(f"d{n}/link", tarfile.SYMTYPE, linkname="file") + header(f"d{n}/file") for n in range(9)]
    later = header("d0/link") + header("d1/twin", tarfile.LNKTYPE, linkname="d1/link")
    (scratch.home / "set").write_bytes(
        b"".join(links) + later + header("d2", tarfile.DIRTYPE, mode=0o700) + END
    )
    copy = slurm_scratch.stage_in(scratch.home / "set", extract=True)
    assert [(copy / name).is_symlink() for name in ("d0/link", "d1/twin", "d8/link")] == [False, True, True]
    assert (copy / "d2").stat().st_mode & 0o777 == 0o700


def test_global_headers_and_padding_cost_no_more_than_their_size(scratch):
    keys = b"".join(b"14 k%07d=v\n" % number for number in range(200_000))
    parts = [with_data(b"g", keys), header("a") * 5000, *[bytes(1 << 20)] * 500]
    assert "5,000 files" in capped(scratch, parts, "--dry-run", status=0)


def test_a_window_that_does_not_fit_in_memory_is_named(scratch):
    window = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=window).compressobj()
    packed = stream.compress(header("a") + END) + stream.flush()
    assert "not enough memory" in capped(scratch, [packed], compress=False)


@pytest.mark.parametrize("time", ["9" * 20, "-" + "9" * 20, "9" * 9000, "253402300799.5"], ids=len)
def test_a_time_out_of_range_is_brought_into_it(scratch, time):
    kinds = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
    parts = [header(name, kind, linkname="file", pax_headers={"mtime": time}) for name, kind in kinds.items()]
    assert "out of range: file (and 2 more)" in capped(scratch, [*parts, END], status=0)
    seconds = (scratch.dir / "set/file").stat().st_mtime
    assert seconds <= -(2**31) if time[0] == "-" else seconds >= 2**31 - 1
