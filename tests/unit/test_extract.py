"""--extract with tar archives, through the real command."""

import gzip
import io
import json
import lzma
import os
import random
import subprocess
import tarfile

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.sources.open import open_source
from tests.rigs import trees

pytestmark = pytest.mark.needs("tar", "bsdtar", "xz", "bzip2", "zstd", "pzstd")

FILES = {"a.txt": "a", "train/b.wav": "bb" * 5000, "train/deep/c.wav": "ccc", "empty": ""}
PACKERS = {"tar": "cat", "tar.gz": "gzip", "tar.xz": "xz -0", "tar.bz2": "bzip2", "tar.zst": "zstd"}


def sh(scratch, script):
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=scratch.home, env=scratch.env, check=True)


def pack(scratch, *members, name="set.tar"):
    """Each member is a name and its text, or a name, a type and what it links to."""
    with tarfile.open(scratch.home / name, "w") as archive:
        for path, *rest in members:
            member, data = tarfile.TarInfo(path), b""
            if len(rest) == 1:
                data = rest[0].encode()
            else:
                member.type, member.linkname = rest
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def refused(scratch, *arguments):
    """The message. Nothing may be left in scratch."""
    done = scratch("stage-in", "--extract", *arguments, status=1)
    assert (done.stdout, [*scratch.dir.glob("[!.]*"), *scratch.dir.glob(".*/*/tree")]) == ("", [])
    return done.stderr


def to_the_second(description):
    return {name: (*facts[:2], facts[2] // 10**9, *facts[3:]) for name, facts in description.items()}


@pytest.mark.parametrize(
    "command",
    [
        "tar --sparse --format=gnu",
        "tar --sparse --format=oldgnu --label=volume",
        "tar --sparse --format=gnu --listed-incremental=snapshot",
        "tar --sparse --format=posix --sparse-version=0.0",
        "tar --sparse --format=posix --sparse-version=0.1",
        "tar --sparse --format=posix --pax-option=comment=global",
        "bsdtar",
        "bsdtar --format=pax --zstd",
    ],
)
def test_an_awkward_tree_comes_out_as_it_went_in(scratch, command):
    trees.make_random(scratch.home / "tree", seed=command)
    with open(scratch.home / "tree/many holes", "wb") as file:
        for megabyte in range(70):
            file.seek(megabyte << 20)
            file.write(b"data")
    sh(scratch, f"{command} -cf - -C tree . >set.tar 2>/dev/null")
    assert scratch("stage-in", "--extract", "set.tar").stdout == f"{scratch.dir}/set\n"
    original, copy = trees.describe(scratch.home / "tree"), trees.describe(scratch.dir / "set")
    assert to_the_second(copy) == to_the_second(original)
    assert copy == original or "posix" not in command


@pytest.mark.parametrize("form", ["v7", "ustar"])
def test_the_older_formats(scratch, form):
    files = FILES | ({f"{'d' * 90}/{'f' * 90}": "split"} if form == "ustar" else {})
    trees.write(scratch.home / "data", files)
    sh(scratch, f"tar --format={form} -cf set.tar data")
    scratch("stage-in", "--extract", "set.tar")
    assert trees.read(scratch.dir / "set/data") == files


def test_a_size_and_a_time_that_octal_cannot_hold(scratch):
    sh(scratch, "truncate -s 9G vast; echo end >>vast; touch -d @-86400 vast; tar -S -H gnu -cf set.tar vast")
    scratch("stage-in", "--extract", "set.tar")
    with open(scratch.dir / "set/vast", "rb") as file:
        file.seek(9 << 30)
        assert (file.read(), os.stat(file.name).st_mtime) == (b"end\n", -86400)


@pytest.mark.parametrize(
    ("name", "packer"),
    [
        *((f"v1.0.{suffix}", packer) for suffix, packer in PACKERS.items()),
        *((f"v1.0.{suffix}", f"split -b 700k --filter='{packer}'") for suffix, packer in PACKERS.items()),
        ("v1.0.TGZ", "{ gzip; head -c 5000 /dev/zero; }"),
        ("v1.0.tzst", "pzstd -q"),
        ("v1.0.tar.zstd", "zstd --long=31"),
        ("v1.0.tar.gz", "cat"),
        ("v1.0.tar.lzma", "xz -0 --format=lzma"),
        ("v1.0.download", "gzip"),
    ],
)
def test_the_contents_tell_the_compression_and_the_suffix_is_dropped(scratch, name, packer):
    files = FILES | {"noise": random.Random(1).randbytes(1_200_000), "zeros": bytes(5_000_000)}
    trees.write(scratch.home / "data", files)
    sh(scratch, f"tar -c -C data . | {packer} >{name}")
    assert scratch("stage-in", "--extract", name).stdout == f"{scratch.dir}/v1.0\n"
    sh(scratch, "diff -r data $LOCAL_SCRATCH/v1.0")
    assert sum(path.stat().st_size for path in scratch.dir.glob(".*/**/*") if path.is_file()) < 1000


def read_through(path):
    source = open_source(str(path), extract=True, follow_symlinks=False)
    return [(p.entry.path, bytes(p.data)) for batch in source.batches(Filter()) for p in batch if p.length]


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_cut_at_any_byte_is_refused(scratch, suffix):
    pack(scratch, ("a", "a" * 512), ("n" * 200, "b"), ("c", "c" * 700))
    sh(scratch, f"{PACKERS[suffix]} <set.tar >whole")
    whole = (scratch.home / "whole").read_bytes()
    assert len(read_through(scratch.home / "whole")) == 3
    for length in range(10 * 512 if suffix == "tar" else len(whole)):  # As far as the first end marker.
        (scratch.home / "cut").write_bytes(whole[:length])
        with pytest.raises(ScratchError, match=r"truncated|cut short|not a tar"):
            read_through(scratch.home / "cut")


@pytest.mark.parametrize("suffix", [suffix for suffix in PACKERS if suffix != "tar"])
def test_no_flipped_bit_in_a_compressed_archive_changes_what_is_unpacked(scratch, suffix):
    pack(scratch, ("a", random.Random(1).randbytes(200).hex()))
    sh(scratch, f"{PACKERS[suffix]} <set.tar >whole")
    whole, expected = (scratch.home / "whole").read_bytes(), read_through(scratch.home / "whole")
    refusals = 0
    for at in range(len(whole)):
        (scratch.home / "bad").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert read_through(scratch.home / "bad") == expected
        except ScratchError:
            refusals += 1
    assert refusals > 0.9 * len(whole)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        ("truncate -s 1024 set.tar", "set.tar has no end marker, so it may have been cut short"),
        ("truncate -s 1200 set.tar", "set.tar is truncated"),
        ("head -c 1536 set.tar | gzip >cut; mv cut set.tar", "set.tar is truncated"),
        ("truncate -s 0 set.tar", "set.tar is truncated"),
        ("printf x | dd of=set.tar bs=1 seek=1030 conv=notrunc status=none", "header is corrupt"),
        ("dd if=/dev/zero of=set.tar seek=2 count=1 conv=notrunc status=none", "header is blank"),
        ("echo '<html>Not found</html>' >set.tar", "is not a tar or zip archive"),
        ("seq 1000 | gzip >set.tar", "is not a tar or zip archive"),
    ],
)
def test_a_bad_archive_is_named_and_leaves_nothing(scratch, spoil, why):
    pack(scratch, ("a", "a"), ("b", "b"))
    sh(scratch, spoil)
    assert why in refused(scratch, "set.tar")


def header(name, kind=tarfile.REGTYPE, form=tarfile.USTAR_FORMAT, **facts):
    member = tarfile.TarInfo(name)
    for fact, value in (facts | {"type": kind}).items():
        setattr(member, fact, value)
    return member.tobuf(form)


def padded(data):
    return data + bytes(-len(data) % 512)


END = bytes(1024)
A, B = header("a", size=1) + padded(b"a"), header("b", size=1) + padded(b"b")
# In blocks of 10,240 bytes, of which the last is filled with what the one before held.
STALE = A + B + header("c", size=9000) + padded(b"c" * 9000) + END
STALE += STALE[len(STALE) - 10240 : 10240]


def as_dot_z(data):
    """A .Z file in which each byte stands for itself. Its codes widen as the reader's table fills."""
    bits = length = 0
    for number, byte in enumerate(data):
        bits, length = bits | byte << length, length + (256 + number).bit_length()
    return b"\x1f\x9d\x90" + bits.to_bytes(-(-length // 8), "little")


ORDINARY = {
    "text after the end": (A + END + b"Hello\n", "ignored 6 bytes after the end"),
    "blocks after the end": (A + END + bytes(30_000) + b"junk" * 9000, "after the end"),
    "a stale last block": (STALE, "after the end"),
    "text after the end, compressed": (gzip.compress(A + END + b"Hello"), "after the end"),
    "half an end marker": (A + bytes(512), ""),
    "text after half an end marker": (A + bytes(512) + b"Hello", "ignored 5 bytes"),
    "a time with an exponent": (
        header("a", form=tarfile.PAX_FORMAT, pax_headers={"mtime": "1e+20"}) + END,
        "",
    ),
    "a symlink that a directory replaces": (
        header("d", tarfile.SYMTYPE, linkname="x") + header("d", tarfile.DIRTYPE) + header("d/a") + END,
        "",
    ),
    "no end marker, gzip": (gzip.compress(A + B), "has no end marker, but its compressed data is whole"),
    "no end marker, xz": (lzma.compress(A + B), "has no end marker, but"),
    "compress": (as_dot_z(A + B + END), ""),
    "an old directory with a size": (header("d/", b"\0", size=512) + header("d/e", size=0) + A + END, ""),
    "a directory with a size": (header("d/", tarfile.DIRTYPE, size=4096) + A + END, ""),
    "a hard link with a size": (A + header("l", tarfile.LNKTYPE, linkname="a", size=1) + B + END, ""),
    "an entry for /": (header("/", tarfile.DIRTYPE, mode=0o755) + A + END, "removed the leading / from /"),
    "leading slashes": (
        header("//x/a", size=1) + padded(b"a") + header("/l", tarfile.LNKTYPE, linkname="//x/a") + END,
        "removed the leading / from //x/a (and 1 more)",
    ),
    "an unknown type": (header("q", b"Q", size=1) + padded(b"q") + END, "as its type is unknown: q"),
    "a linked file that is replaced": (
        A + header("l", tarfile.LNKTYPE, linkname="a") + header("a", size=3, mtime=9) + padded(b"new") + END,
        "",
    ),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_what_gnu_tar_and_bsdtar_agree_on_comes_out_alike(scratch, case):
    def contents(root):
        files = {name: (data, (root / name).stat().st_mtime) for name, data in trees.read(root).items()}
        return files, sorted(path.relative_to(root) for path in root.rglob("*"))

    archive, notice = ORDINARY[case]
    (scratch.home / "set.tar").write_bytes(archive)
    sh(scratch, "for tool in tar bsdtar; do mkdir $tool; $tool -xf set.tar -C $tool; done")
    assert notice in scratch("stage-in", "--extract", "set.tar").stderr
    assert (
        contents(scratch.dir / "set") == contents(scratch.home / "tar") == contents(scratch.home / "bsdtar")
    )
    assert os.listdir(scratch.dir / "set")


@pytest.mark.parametrize("suffix", [suffix for suffix in PACKERS if suffix != "tar"])
def test_bytes_after_the_compressed_data_are_ignored_only_past_an_end_marker(scratch, suffix):
    for name, data in ("whole", A + END), ("cut", A):
        (scratch.home / "set.tar").write_bytes(data)
        sh(scratch, f"{{ {PACKERS[suffix]} <set.tar; echo signature; }} >{name}")
    assert read_through(scratch.home / "whole") == [(b"a", b"a")]
    with pytest.raises(ScratchError, match="is damaged"):
        read_through(scratch.home / "cut")


@pytest.mark.parametrize(
    ("archive", "why"),
    [
        (A + END + b"data" * 128 + B + END, "header is blank"),
        (A + END + B[:600], "is truncated"),
        (as_dot_z(A + B), "may have been cut short"),
        (b"\x1f\x9d\x90" + b"\xff" * 99, "is damaged"),
        (b"x" + A[1:] + END, "header is corrupt"),
        (END + b"superblock", "is not a tar"),
    ],
    ids=range(6),
)
def test_members_that_may_be_lost_are_not_taken_for_trailing_bytes(tmp_path, archive, why):
    (tmp_path / "set").write_bytes(archive)
    with pytest.raises(ScratchError, match=why):
        read_through(tmp_path / "set")


def test_the_hint_gets_past_a_missing_end_marker(scratch):
    (scratch.home / "my set.tar").write_bytes(A + B)
    sh(scratch, refused(scratch, "my set.tar").rpartition(": ")[2])
    scratch("stage-in", "--extract", "my set.tar")
    assert trees.read(scratch.dir / "my set") == {"a": "a", "b": "b"}


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("bsdtar --format=7zip -cf - a", "a 7z archive"),
        ("bsdtar --format=cpio -cf - a", "a cpio archive"),
        ("bsdtar --format=newc -czf - a", "a cpio archive"),
        ("bsdtar --format=iso9660 -cf - a", "an ISO image"),
        ("bsdtar --format=ar -cf - a", "an ar archive"),
        ("bsdtar --lz4 -cf - a", "compressed with lz4"),
        ("bsdtar --lzip -cf - a", "compressed with lzip"),
        ("bsdtar --format=zip -cf - a | gzip", "a zip inside another format"),
    ],
)
def test_another_format_is_named(scratch, command, kind):
    sh(scratch, f"echo >a; {command} >set")
    with pytest.raises(ScratchError, match=f"it is {kind}"):
        read_through(scratch.home / "set")


def test_an_older_copy_is_touched_only_by_a_whole_archive(scratch):
    pack(scratch, ("a", "old"), ("dir/b", "old"), ("link", tarfile.SYMTYPE, "a"))
    scratch("stage-in", "--extract", "set.tar")
    (scratch.dir / "set/dir/mine").write_text("mine")
    before = trees.describe(scratch.dir / "set")
    pack(scratch, ("a", "x"), ("a", "new"), ("dir/new/c", "new"), ("link", "file"), ("pad", "0" * 3_000_000))
    packed = gzip.compress((scratch.home / "set.tar").read_bytes())
    (scratch.home / "set.tar").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    assert "is damaged" in scratch("stage-in", "--extract", "set.tar", status=1).stderr
    assert trees.describe(scratch.dir / "set") == before
    (scratch.home / "set.tar").write_bytes(packed)
    scratch("stage-in", "--extract", "set.tar", "--exclude", "pad")
    merged = {"a": "new", "dir/b": "old", "dir/mine": "mine", "dir/new/c": "new", "link": "file"}
    assert trees.read(scratch.dir / "set") == merged


def test_an_archive_that_changes_in_mid_read_is_refused(scratch):
    pack(scratch, ("a", "a" * 60_000_000))
    batches = open_source(str(scratch.home / "set.tar"), extract=True, follow_symlinks=False).batches(
        Filter()
    )
    next(batches)
    sh(scratch, "printf x | dd of=set.tar bs=1 seek=600 conv=notrunc status=none")
    with pytest.raises(ScratchError, match="changed while"):
        list(batches)


@pytest.mark.parametrize(
    ("members", "why"),
    [
        ([("../../../../home/victim", "x")], "would land outside the destination"),
        ([("a/../../victim", "x")], "would land outside the destination"),
        ([("/../victim", "x")], "would land outside the destination"),
        ([("out", tarfile.SYMTYPE, "{home}"), ("out/victim", "x")], "could land outside the destination"),
        ([("out/victim", "x"), ("out", tarfile.SYMTYPE, "{home}")], "could land outside the destination"),
        ([(".", tarfile.SYMTYPE, "{home}"), ("victim", "x")], "could land outside the destination"),
        ([("hard", tarfile.LNKTYPE, "{home}/victim")], "set/hard: no such file"),
        ([("hard", tarfile.LNKTYPE, "../../../../home/victim")], "is a hard link to a file outside"),
        ([("out", tarfile.SYMTYPE, "{home}"), ("hard", tarfile.LNKTYPE, "out/victim")], "set/hard"),
        ([("hard", tarfile.LNKTYPE, "absent")], "set/hard: no such file"),
        ([("a/b", "1"), ("a", "2")], "a is both a file and a directory"),
        ([("dev/null", tarfile.CHRTYPE, "")], "dev/null is a device node"),
        ([("dev/sda", tarfile.BLKTYPE, "")], "dev/sda is a device node"),
        ([("n" * 300, "x")], "file name too long"),
    ],
)
def test_a_member_that_cannot_be_unpacked_safely_is_refused(scratch, members, why):
    victim = trees.write(scratch.home, {"victim": "precious"}) / "victim"
    filled = [
        [f.format(home=scratch.home) if isinstance(f, str) else f for f in member] for member in members
    ]
    pack(scratch, ("good", "good"), *filled)
    assert why in refused(scratch, "set.tar")
    assert (victim.read_text(), victim.stat().st_nlink) == ("precious", 1)


def test_what_would_be_refused_can_be_left_out(scratch):
    pack(
        scratch, ("dev/null", tarfile.CHRTYPE, ""), ("../up", "x"), ("pipe", tarfile.FIFOTYPE, ""), ("a", "a")
    )
    done = scratch("stage-in", "--extract", "set.tar", "--exclude", "dev", "--exclude", "up")
    assert os.listdir(scratch.dir / "set") == ["a"]
    assert "left out, as it is a FIFO or socket: pipe" in done.stderr


def test_a_later_member_replaces_an_earlier_one_and_writes_through_no_link(scratch):
    victim = trees.write(scratch.home, {"victim": "precious"}) / "victim"
    pair = [("a", "1"), ("b", tarfile.LNKTYPE, "a"), ("a", "2"), ("b", tarfile.LNKTYPE, "a")]
    again = [("a", tarfile.LNKTYPE, "a"), ("was", "file"), ("was", tarfile.SYMTYPE, "b")]
    pack(scratch, *pair, *again, ("link", tarfile.SYMTYPE, str(victim)), ("link", "file"))
    scratch("stage-in", "--extract", "set.tar")
    assert trees.read(scratch.dir / "set") == {"a": "2", "b": "2", "was": "2", "link": "file"}
    assert victim.read_text() == "precious"


def test_archives_joined_with_cat_are_all_unpacked(scratch):
    pack(scratch, ("a", "a"), name="1.tar")
    pack(scratch, ("b", "b"), name="2.tar")
    sh(scratch, "cat 1.tar 2.tar >set.tar")
    scratch("stage-in", "--extract", "set.tar")
    assert trees.read(scratch.dir / "set") == {"a": "a", "b": "b"}


def test_an_empty_archive_is_an_empty_directory(scratch):
    pack(scratch)
    scratch("stage-in", "--extract", "set.tar")
    assert os.listdir(scratch.dir / "set") == []


def test_set_id_bits_are_dropped(scratch):
    sh(scratch, "echo >tool; chmod 6755 tool; tar -cf set.tar tool")
    scratch("stage-in", "--extract", "set.tar")
    assert (scratch.dir / "set/tool").stat().st_mode & 0o7777 == 0o755


def test_the_style_of_macos_tar(scratch):
    with tarfile.open(scratch.home / "set.tar", "w") as archive:
        for name in "./._cafe\u0301", "./cafe\u0301":
            member = tarfile.TarInfo(name)
            member.size, member.pax_headers = 1, {"SCHILY.xattr.com.apple.provenance": "\x01\0\n=\udcff"}
            archive.addfile(member, io.BytesIO(b"x"))
    scratch("stage-in", "--extract", "set.tar", "--exclude", "._*")
    assert trees.read(scratch.dir / "set") == {"cafe\u0301": "x"}


def test_filters_and_a_dry_run(scratch):
    pack(scratch, *FILES.items(), ("twin.wav", tarfile.LNKTYPE, "a.txt"))
    assert "a.txt, which is left out" in refused(scratch, "set.tar", "--include", "*.wav")
    assert "nothing in" in refused(scratch, "set.tar", "--include", "*.flac")
    chosen = ["stage-in", "--extract", "set.tar", "--include", "train", "--exclude", "deep"]
    assert json.loads(scratch(*chosen, "--dry-run", "--json").stdout)[0]["bytes"] == 10_000
    assert not (scratch.dir / "set").exists()
    scratch(*chosen)
    assert trees.read(scratch.dir / "set") == {"train/b.wav": FILES["train/b.wav"]}


def test_a_directory_beside_an_archive_is_staged_as_it_is(scratch):
    pack(scratch, ("a", "a"))
    trees.write(scratch.home / "code", {"inner.tar": "text"})
    scratch("run", "--extract", "--in", "set.tar", "--in", "code", "--", "true")
    assert (trees.read(scratch.dir / "set"), trees.read(scratch.dir / "code")) == (
        {"a": "a"},
        {"inner.tar": "text"},
    )


def test_an_archive_in_scratch_is_never_replaced_by_its_directory(scratch):
    pack(scratch, ("a", "a"), name=scratch.dir / "set")
    scratch("stage-in", "--extract", scratch.dir / "set", status=1)
    assert tarfile.is_tarfile(scratch.dir / "set")


@pytest.mark.parametrize(
    ("script", "given"),
    [
        ("tar cz d | split -b 100000 - set.tar.gz.", "set.tar.gz.*"),
        ("tar cz d | split -b 100000 - set.tar.gz.", "set.tar.gz.ab"),
        ("tar c d | split -b 512 - set.tar.part-", "set.tar.part-*"),
        ("tar c d | split -d -b 3000 - set.tar", "set.tar*"),
        ("tar c d | zstd | split -b 100000 - set_part", "set_part*"),
        ("bsdtar --format=zip -cf - d | split --numeric-suffixes=1 -a3 -b 100000 - set.zip.", "set.zip.001"),
        (
            "tar cz d | split -d -b 35000 - p; "
            "for n in {0..11}; do mv p$(printf %02d $n) set.tgz.$((n + 1)); done",
            "set.tgz.*",
        ),
    ],
)
def test_an_archive_in_the_parts_of_split(scratch, script, given):
    trees.write(scratch.home / "d", {name: random.Random(name).randbytes(100_000) for name in "abcd"})
    sh(scratch, script)
    scratch("run", "--extract", "--in", given, "--", "sh", "-c", 'diff -r d "$SCRATCH_IN/d"')
    assert [path.name for path in scratch.dir.glob("[!.]*")] == ["set"]


@pytest.mark.parametrize(
    ("lost", "why"),
    [("aa", "one part of an archive"), ("ac", "set.tgz.ac is missing"), ("ae", "its parts end with")],
)
def test_a_missing_part_is_named(scratch, lost, why):
    trees.write(scratch.home, {"a": random.Random(1).randbytes(450_000)})
    sh(scratch, f"tar cz a | split -b 100000 - set.tgz.; rm set.tgz.{lost}")
    assert why in refused(scratch, *sorted(path.name for path in scratch.home.glob("set.*")))


def test_numbered_archives_that_are_whole_stay_apart(scratch):
    for number in "01":
        pack(scratch, ("a", number), name=f"shard{number}")
    scratch("stage-in", "--extract", "shard0", "shard1")
    assert [(scratch.dir / f"shard{number}/a").read_text() for number in "01"] == ["0", "1"]


def test_what_is_of_no_use_to_the_job_is_explained(scratch):
    sh(scratch, "seq 999 | gzip >a.csv.gz; echo >a; tar cz a | gzip >twice.tgz; tar cf shut.tar --mode=0 a")
    assert "it is a single compressed file" in refused(scratch, "a.csv.gz")
    assert "it is compressed twice" in refused(scratch, "twice.tgz")
    assert "lets no one read it until a chmod: a" in scratch("stage-in", "--extract", "shut.tar").stderr
