"""Decompresses a run of blocks into blocks of a bounded size, however well the data was compressed.

Input that ends too soon raises EOFError, and any other bad input ValueError.
"""

import collections
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.sources.blob import Bytes, Cursor, split

Decoder = Callable[[Iterable[Bytes]], Iterator[Bytes]]

# After the first byte of a zstd frame that holds no data. pzstd starts with one.
_SKIPPABLE = b"\x2a\x4d\x18"


def _streams(
    blocks: Iterable[Bytes], begin: Callable[[], Any], fault: type[Exception] = zlib.error
) -> Iterator[bytes]:
    """Parallel compressors write one stream after another, and tar may pad the last with zeros."""
    stream = None
    try:
        for block in blocks:
            data = block
            while stream or (data := bytes(data).lstrip(b"\0") if data[:1] == b"\0" else data):
                stream = stream or begin()
                yield (output := stream.decompress(data, BLOCK))
                if stream.eof:
                    data, stream = stream.unused_data, None
                    continue
                # zlib hands back the input that it had no room for. The others keep it.
                data = getattr(stream, "unconsumed_tail", b"")
                if not data and len(output) < BLOCK:
                    break
    except fault:
        raise ValueError("its compressed data is corrupt") from None
    if stream:
        raise EOFError


def gzip(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    return _streams(blocks, lambda: zlib.decompressobj(16 + zlib.MAX_WBITS))


def bzip2(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    import bz2

    return _streams(blocks, bz2.BZ2Decompressor, OSError)


def xz(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    import lzma

    return _streams(blocks, lzma.LZMADecompressor, lzma.LZMAError)


def deflate(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    """One bare stream, as in a zip file, whose own checksum shows whether it was whole."""
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for block in blocks:
            yield stream.decompress(block, BLOCK)
            while stream.unconsumed_tail and not stream.eof:
                yield stream.decompress(stream.unconsumed_tail, BLOCK)
        yield stream.flush()
    except zlib.error:
        raise ValueError("its compressed data is corrupt") from None


def deflate64(blocks: Iterable[Bytes]) -> Iterator[Bytes]:
    import inflate64

    stream, step = inflate64.Inflater(), 4096  # It cannot bound its output, so it gets little input.
    for block in blocks:
        for at in range(0, len(block), step):
            yield from split(stream.inflate(bytes(block[at : at + step])))


def zstd(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    """The library's readers either take a cut frame for a whole one, or cannot bound their output. So we
    follow the frames, and hand over a few of their blocks at a time."""
    import zstandard

    decoder = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As `zstd --long=31` writes.
    cursor = Cursor(iter(blocks))
    try:
        while cursor.has_more():
            if (header := cursor.take(1)) == b"\0":
                continue
            header += cursor.take(4)
            if header[1:4] == _SKIPPABLE:
                collections.deque(cursor.views(int.from_bytes(header[4:] + cursor.take(3), "little")), 0)
                continue
            header += cursor.take(zstandard.frame_header_size(header) - len(header))
            stream, parts, is_last = decoder.decompressobj(BLOCK), list[Bytes]([header]), 0
            while not is_last:
                parts.append(cursor.take(3))
                fields = int.from_bytes(parts[-1], "little")
                is_last, is_one_byte_repeated = fields & 1, fields & 6 == 2
                checksum_size = header[4] & 4 if is_last else 0
                parts += cursor.views((1 if is_one_byte_repeated else fields >> 3) + checksum_size)
                if is_last or len(parts) >= 2 * BLOCK // zstandard.BLOCKSIZE_MAX:
                    yield stream.decompress(b"".join(parts))
                    parts.clear()
    except zstandard.ZstdError:
        raise ValueError("its compressed data is corrupt") from None


def recognise(start: bytes) -> Decoder | None:
    """The decoder for data that starts with these bytes."""
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == _SKIPPABLE:
        return zstd
    known = {b"\x1f\x8b": gzip, b"BZh": bzip2, b"\xfd7zXZ\0": xz}
    return next((decoder for magic, decoder in known.items() if start.startswith(magic)), None)
