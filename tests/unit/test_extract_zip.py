"""--extract with zip archives, through the real command."""

import json
import os
import random
import stat
import struct
import subprocess
import zipfile
import zlib

import pytest
import zstandard

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.open import open_source
from tests.rigs import trees

pytestmark = pytest.mark.needs("zip", "bsdtar", "7z")

NOISE = random.Random(1).randbytes(2_500_000)
FILES = {"a.txt": "a", "é 数据/b.wav": "bb" * 5000, "empty": "", "noise": NOISE, "zeros": bytes(5_000_000)}
WINDOWS, UNIX = 0, 3


def sh(scratch, script):
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=scratch.home, env=scratch.env, check=True)


def pack(scratch, *members, system=UNIX):
    """Each member is a name, its contents, and perhaps a mode."""
    with zipfile.ZipFile(scratch.home / "set.zip", "w") as archive:
        for name, contents, *mode in members:
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = system, (*mode, 0o644)[0] << 16
            archive.writestr(member, contents)
    return scratch.home / "set.zip"


def patch(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def refused(scratch):
    done = scratch("stage-in", "--extract", "set.zip", status=1)
    assert (done.stdout, list(scratch.dir.glob("[!.]*"))) == ("", [])
    return done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "zip -qr ../set.zip .",
        "zip -qr -0 -D ../set.zip .",
        "zip -qr -Z bzip2 ../set.zip .",
        "zip -qr -fz ../set.zip .",
        "zip -qr - . | cat >../set.zip",
        "echo comment | zip -qrz ../set.zip .",
        "bsdtar --format=zip -cf - . >../set.zip",
        "7z a -mm=Deflate64 ../set.zip . >/dev/null",
        "7z a -mm=XZ ../set.zip . >/dev/null",
        "7z a -mm=LZMA ../set.zip . >/dev/null",
        "7z a -mm=LZMA -meos=off ../set.zip . >/dev/null",
    ],
)
def test_what_each_tool_writes(scratch, command):
    trees.write(scratch.home / "data", FILES)
    sh(scratch, f"cd data; {command}")
    assert scratch("stage-in", "--extract", "set.zip").stdout == f"{scratch.dir}/set\n"
    sh(scratch, "diff -r data $LOCAL_SCRATCH/set")


def test_a_member_compressed_with_zstd(scratch):
    with zipfile.ZipFile(scratch.home / "set.zip", "w") as archive:
        archive.writestr("noise", zstandard.compress(NOISE))
        member = archive.filelist[0]
        member.compress_type, member.file_size, member.CRC = 93, len(NOISE), zlib.crc32(NOISE)
    scratch("stage-in", "--extract", "set.zip")
    assert (scratch.dir / "set/noise").read_bytes() == NOISE


def test_modes_times_symlinks_and_empty_directories_are_kept(scratch):
    trees.write(scratch.home / "data", {"bin/tool": "x", os.fsdecode(b"\xff\\"): "x"})
    sh(scratch, "cd data; mkdir -m 700 empty; chmod 750 bin/tool; ln -s bin/tool link")
    sh(scratch, "cd data; find . -exec touch -h -d @1500000001 {} +; zip -qry ../set.zip .")
    scratch("stage-in", "--extract", "set.zip")
    assert trees.describe(scratch.dir / "set") == trees.describe(scratch.home / "data")


def test_the_style_of_windows(scratch):
    path = pack(scratch, ("dir\\", ""), ("dir\\sub\\a", "a"), ("caf#", "b"), ("数据", "c"), system=WINDOWS)
    patch(path, b"caf#", "café".encode("cp437"))
    scratch("stage-in", "--extract", "set.zip")
    assert trees.read(scratch.dir / "set") == {"dir/sub/a": "a", os.fsdecode(b"caf\x82"): "b", "数据": "c"}
    assert (scratch.dir / "set/数据").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(("encoding", "word"), [("gbk", "診"), ("cp932", "表"), ("big5", "功")])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_names_in_a_code_page_keep_their_bytes_and_their_shape(scratch, encoding, word, separator):
    """The word's second byte is a backslash."""
    names = ["WW.jpg", "OO/WW", "OO/WWWW.jpg", "WW/OO.jpg"]
    path = pack(scratch, *((name.replace("/", separator), "x") for name in names), system=WINDOWS)
    for mark, text in ("WW", word), ("OO", "一"):
        patch(path, mark.encode(), text.encode(encoding))
        names = [name.replace(mark, text) for name in names]
    assert "its name is not UTF-8" in scratch("stage-in", "--extract", "set.zip").stderr
    assert trees.read(scratch.dir / "set") == {os.fsdecode(name.encode(encoding)): "x" for name in names}


def test_a_name_in_the_unicode_field_comes_first(scratch):
    member, name = zipfile.ZipInfo("plain"), "данные".encode()
    member.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, zlib.crc32(b"plain")) + name
    with zipfile.ZipFile(scratch.home / "set.zip", "w") as archive:
        archive.writestr(member, "a")
    scratch("stage-in", "--extract", "set.zip")
    assert trees.read(scratch.dir / "set") == {"данные": "a"}


def test_the_style_of_macos(scratch):
    path = pack(scratch, ("set/cafe##", "a"), ("__MACOSX/set/._cafe##", "fork"))
    patch(path, b"##", "\u0301".encode())  # UTF-8, without the flag that says so.
    scratch("stage-in", "--extract", "set.zip", "--exclude", "__MACOSX")
    assert trees.read(scratch.dir / "set") == {"set/cafe\u0301": "a"}


@pytest.mark.parametrize(
    ("script", "notice"),
    [
        ("echo signature >>set.zip", "ignored 10 bytes after the end"),
        ("printf 'PK\\5\\6%30s' >>set.zip", "ignored 34 bytes after the end"),
        ("truncate -s 1M set.zip", "staged"),
        ("echo '#!/bin/sh' | cat - set.zip >new; mv new set.zip", "ignored 10 bytes before the start"),
        ("seq 999 | cat - set.zip >new; mv new set.zip; zip -qA set.zip", "staged"),
    ],
)
@pytest.mark.parametrize("options", ["", "-fz"])
def test_bytes_around_an_archive_are_ignored(scratch, script, notice, options):
    trees.write(scratch.home, {"a": "text"})
    sh(scratch, f"zip -q {options * ('-qA' not in script)} set.zip a; {script}")
    assert notice in scratch("stage-in", "--extract", "set.zip").stderr
    assert trees.read(scratch.dir / "set") == {"a": "text"}


def test_leading_slashes_are_removed(scratch):
    pack(scratch, ("/", ""), (f"{scratch.home}/victim", "x"))
    assert "removed the leading / from /" in scratch("stage-in", "--extract", "set.zip").stderr
    assert trees.read(scratch.dir / "set") == {f"{scratch.home}/victim"[1:]: "x"}
    assert not (scratch.home / "victim").exists()


def test_the_time_in_the_field_that_macos_writes(scratch):
    member = zipfile.ZipInfo("a")
    member.extra = struct.pack("<HHII", 0x5855, 8, 1, 1_500_000_001)
    with zipfile.ZipFile(scratch.home / "set.zip", "w") as archive:
        archive.writestr(member, "a")
    scratch("stage-in", "--extract", "set.zip")
    assert (scratch.dir / "set/a").stat().st_mtime == 1_500_000_001


def test_offsets_that_wrap_round_past_4_gib(scratch, monkeypatch):
    with open(scratch.home / "set.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1 << 32)
        for gigabytes in 0, 3, 5:
            archive.start_dir = gigabytes << 30
            archive.writestr(str(gigabytes), "text")
            archive.filelist[-1].header_offset &= 0xFFFFFFFF
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1 << 40)
        whole = struct.pack
        monkeypatch.setattr(
            struct,
            "pack",
            lambda form, *v: whole(form, *(n & 0xFFFFFFFF if isinstance(n, int) else n for n in v)),
        )
    monkeypatch.undo()
    scratch("stage-in", "--extract", "set.zip")
    assert trees.read(scratch.dir / "set") == dict.fromkeys("035", "text")


def test_more_members_than_the_old_format_can_count(scratch):
    pack(scratch, *((f"{number % 9}/{number}", str(number)) for number in range(66_000)))
    scratch("stage-in", "--extract", "set.zip", "--include", "6599?")
    assert trees.read(scratch.dir / "set") == {f"{n % 9}/{n}": str(n) for n in range(65_990, 66_000)}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_later_member_replaces_an_earlier_one(scratch):
    pack(scratch, ("a", NOISE), ("b", "b"), ("./a", "x"), ("a", "new"))
    scratch("stage-in", "--extract", "set.zip")
    assert trees.read(scratch.dir / "set") == {"a": "new", "b": "b"}


def test_a_repeat_unpacks_what_is_missing_and_notices_a_new_archive(scratch):
    pack(scratch, ("a", "old"), ("b", "b"))
    scratch("stage-in", "--extract", "set.zip")
    (scratch.dir / "set/b").unlink()
    assert json.loads(scratch("stage-in", "--extract", "set.zip", "--json").stdout)[0]["copied_files"] == 1
    pack(scratch, ("a", "new"), ("b", "b"))
    scratch("stage-in", "--extract", "set.zip")
    assert trees.read(scratch.dir / "set") == {"a": "new", "b": "b"}


@pytest.mark.parametrize(
    ("members", "system", "why"),
    [
        ([("../../../../home/victim", "x")], UNIX, "would land outside the destination"),
        ([("..\\victim", "x")], WINDOWS, "would land outside the destination"),
        ([("/../victim", "x")], UNIX, "would land outside the destination"),
        ([("out", "{home}", stat.S_IFLNK), ("out/victim", "x")], UNIX, "could land outside the destination"),
        ([("null", "", stat.S_IFCHR | 0o666)], UNIX, "null is a device node"),
        ([("a", "x"), ("a/b", "x")], UNIX, "a is both a file and a directory"),
        ([("link", "", stat.S_IFLNK)], UNIX, "link is a link to no possible name"),
    ],
)
def test_a_member_that_cannot_be_unpacked_safely_is_refused(scratch, members, system, why):
    victim = trees.write(scratch.home, {"victim": "precious"}) / "victim"
    filled = [
        [f.format(home=scratch.home) if isinstance(f, str) else f for f in member] for member in members
    ]
    pack(scratch, *filled, system=system)
    assert why in refused(scratch)
    assert victim.read_text() == "precious"


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("zip -q -P secret set.zip noise", "noise is encrypted"),
        ("7z a -mm=PPMd set.zip zeros >/dev/null", "zeros uses compression method 98 (PPMd)"),
        ("zip -q -s 1m set.zip noise", "one part of a split archive"),
        ("zip -q set.zip noise; truncate -s 2M set.zip", "set.zip is truncated"),
        ("zip -q in.zip a.txt; zip -q0 set.zip in.zip; truncate -s -98 set.zip", "set.zip is truncated"),
    ],
)
def test_an_archive_that_cannot_be_read_is_refused(scratch, command, why):
    trees.write(scratch.home, FILES)
    sh(scratch, command)
    assert why in refused(scratch)


def test_a_corrupt_member_does_not_replace_an_older_copy(scratch):
    path = pack(scratch, ("noise", NOISE))
    scratch("stage-in", "--extract", "set.zip")
    patch(path, NOISE[:20], bytes(20))
    assert "noise does not match its checksum" in scratch("stage-in", "--extract", "set.zip", status=1).stderr
    assert (scratch.dir / "set/noise").read_bytes() == NOISE


def read_through(path):
    source = open_source(str(path), extract=True, follow_symlinks=False)
    files = [entry for entry in source.entries(Filter(), True) if entry.kind == FILE]
    return [bytes(piece.data) for batch in source.read(files, len(files), 0) for piece in batch]


def test_no_cut_or_flipped_bit_changes_what_is_unpacked(scratch):
    trees.write(scratch.home, {"a": "text " * 50, "b": "b"})
    sh(scratch, "zip -q set.zip a b")
    whole, refusals = (scratch.home / "set.zip").read_bytes(), 0
    for at in range(len(whole)):
        (scratch.home / "bad").write_bytes(whole[:at])
        with pytest.raises(ScratchError):
            read_through(scratch.home / "bad")
        (scratch.home / "bad").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            assert read_through(scratch.home / "bad") == [b"text " * 50, b"b"]
        except ScratchError:
            refusals += 1
    assert refusals > 50
