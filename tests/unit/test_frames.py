"""What arrives from another node is checked before any of it is written."""

import io
import os
import random
import struct
import tempfile

import pytest

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import chunks, descriptors, frames, reader
from slurm_scratch.staging.files.frames import BLOCK, Piece
from slurm_scratch.staging.files.manifest import FILE, HARDLINK, SYMLINK, Entry, FirstName, LinkText, Manifest
from slurm_scratch.staging.files.writer import Destination


def entry(path, size=0, kind=FILE, detail=None, number=0):
    return Entry(number, kind, 0o644, size, size, 1, 1, -1, path, detail)


def wire(*pieces):
    head, data, _ = frames.encode(list(pieces))
    return head + data + frames.END


def received(data):
    return [piece for frame in frames.read_frames(io.BytesIO(data).read) for piece in frames.decode(frame)]


PIECES = [Piece(entry(b"a/\xff\n", 9), 4, 5, b"hello"), Piece(entry(b"hole", 99), 0, 99, b"")]


def test_pieces_arrive_as_they_were_sent():
    assert received(wire(*PIECES)) == PIECES


def test_every_flipped_bit_and_every_truncation_is_refused():
    good = wire(*PIECES)
    for at in range(len(good)):
        with pytest.raises(EOFError):
            received(good[:at])
        for bit in range(8):
            with pytest.raises((ScratchError, EOFError)):
                received(good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])


def test_an_oversized_frame_is_refused_before_it_is_read():
    with pytest.raises(ScratchError, match="refused a frame of 4,294,967,295 bytes"):
        received(struct.pack("<IIIQ", 0, 2**32 - 1, 0, 0))


def test_a_malformed_payload_with_a_good_checksum_is_refused_or_harmless():
    rng, refused = random.Random(1), 0
    for _ in range(3000):
        frame = frames.encode(PIECES)
        payload = bytearray(frame.head)
        for _ in range(rng.randint(1, 4)):
            payload[rng.randrange(len(payload))] = rng.choice([0, 255, *b"./", rng.randrange(256)])
        try:
            pieces = frames.decode(frame._replace(head=bytes(payload)))
        except ScratchError:
            refused += 1
            continue
        for piece in pieces:
            assert not {b"", b".."} & set(piece.entry.path.split(b"/")) or not piece.entry.path
            assert piece.offset + len(piece.data) <= piece.entry.size
    assert refused > 500


@pytest.mark.parametrize("path", [b"..", b"../x", b"/etc/x", b"a/../../x", b"a//b", b"a/.", b"a\0b"])
def test_a_path_that_leaves_the_destination_is_refused(path):
    for bad in entry(path), entry(b"link", kind=HARDLINK, detail=FirstName(path)):
        with pytest.raises(ScratchError, match="outside the destination"):
            received(wire(Piece(bad, 0, 0, b"")))
        with pytest.raises(ScratchError, match="outside the destination"):
            list(Manifest([bad]))


def test_nothing_is_written_or_linked_through_a_symlink_that_was_received(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "secret").touch()
    destination = Destination(descriptors.open_directory(tmp_path / "in"), b"", "in")
    destination.make_link(entry(b"up", kind=SYMLINK, detail=LinkText(b"..")))
    with pytest.raises(ScratchError):
        destination.write(Piece(entry(b"up/planted", 1), 0, 1, b"x"))
    with pytest.raises(ScratchError):
        destination.make_link(entry(b"stolen", kind=HARDLINK, detail=FirstName(b"up/secret")))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "secret"]
    assert (tmp_path / "secret").stat().st_nlink == 1


def test_a_manifest_that_spills_to_disk_reads_back_both_ways(monkeypatch, mocker):
    spill = mocker.spy(tempfile, "TemporaryFile")
    monkeypatch.setattr(chunks, "_IN_MEMORY", 1000)
    entries = [entry(b"%d" % number, number, number=number) for number in range(20_000)]
    listing = Manifest(entries)
    assert list(listing) == entries
    assert list(reversed(listing)) == entries[::-1]
    assert os.fstat(spill.spy_return.fileno()).st_size > 0


@pytest.mark.parametrize("seed", range(30))
def test_readers_shares_cover_every_byte_and_every_empty_file_once(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, BLOCK, rng.randrange(9 * BLOCK)]) for _ in range(rng.randint(1, 12))]
    files = [entry(b"f", size, number=number) for number, size in enumerate(sizes)]
    readers, reached = rng.randint(1, 16), {}
    for index in range(readers):
        for file, start, end in reader.share(files, index, readers, sum(sizes) + len(sizes)):
            assert start == reached.get(file, 0)
            assert end > start or file not in reached
            reached[file] = end
    assert reached == {file: file.size for file in files}
