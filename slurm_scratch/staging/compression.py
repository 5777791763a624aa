"""Decompresses a run of blocks into blocks of a bounded size, however well the data was compressed.

Input that ends too soon raises EOFError, and any other bad input ValueError.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from slurm_scratch.staging.blob import Bytes, Cursor, split
from slurm_scratch.staging.frames import BLOCK

Decoder = Callable[[Iterable[Bytes]], Iterator[Bytes]]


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
    import zstandard

    # The library takes a frame that is cut short for a whole one. Only after whole frames does one more
    # come out as it went in.
    mark = b"end of input" * 20
    source = Cursor(itertools.chain(blocks, [zstandard.compress(mark)]))
    decoder: Any = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As `zstd --long=31` writes.
    reader, held = decoder.stream_reader(source, BLOCK, read_across_frames=True), b""
    try:
        while block := reader.read(BLOCK):
            if len(block) >= len(mark):
                yield held
                held = b""
            held += block
    except zstandard.ZstdError:
        raise ValueError("its compressed data is corrupt or truncated") from None
    if not held.endswith(mark):
        raise EOFError
    yield held[: -len(mark)]


def recognise(start: bytes) -> Decoder | None:
    """The decoder for data that starts with these bytes."""
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # The second is pzstd's.
        return zstd
    known = {b"\x1f\x8b": gzip, b"BZh": bzip2, b"\xfd7zXZ\0": xz}
    return next((decoder for magic, decoder in known.items() if start.startswith(magic)), None)
