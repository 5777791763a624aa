"""Decompresses a run of blocks into blocks of a bounded size, however well the data was compressed.

Input that ends too soon raises EOFError, and any other bad input ValueError.
"""

import contextlib
import functools
import itertools
import subprocess
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from slurm_scratch.errors import ScratchError
from slurm_scratch.process import SYSTEM_PATH
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.sources.blob import Bytes, Cursor, split

Decoder = Callable[[Iterable[Bytes]], Iterator[Bytes]]

CORRUPT = "its compressed data is corrupt"

# What follows the first byte of a zstd frame that holds no data. pzstd starts with such a frame.
_SKIPPABLE = b"\x2a\x4d\x18"
_GZIP, _BZIP2, _XZ, _LZMA, _ZSTD = b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x5d\0\0", b"\x28\xb5\x2f\xfd"
_DOT_Z = b"\x1f\x9d"


class Trailing(ValueError):
    """All the compressed data was whole, and something else follows it."""


def _streams(
    blocks: Iterable[Bytes], magic: bytes, begin: Callable[[], Any], fault: type[Exception]
) -> Iterator[bytes]:
    """Parallel compressors write one stream after another, and tar may pad the last with zeros."""
    stream = None
    try:
        for block in blocks:
            data = block
            while stream or (data := bytes(data).lstrip(b"\0") if data[:1] == b"\0" else data):
                if not stream and not magic.startswith(data[: len(magic)]):
                    raise Trailing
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
        raise ValueError(CORRUPT) from None
    if stream:
        raise EOFError


def gzip(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    return _streams(blocks, _GZIP, lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error)


def bzip2(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    import bz2

    return _streams(blocks, _BZIP2, bz2.BZ2Decompressor, OSError)


def xz(blocks: Iterable[Bytes], magic: bytes = _XZ) -> Iterator[bytes]:
    import lzma

    return _streams(blocks, magic, lzma.LZMADecompressor, lzma.LZMAError)


def zip_lzma(blocks: Iterable[Bytes], size: int) -> Iterator[bytes]:
    """A zip has a header of its own before the stream's properties, and need not mark the stream's end."""
    import lzma

    cursor, unknown_size = Cursor(iter(blocks)), b"\xff" * 8
    properties = cursor.take(int.from_bytes(cursor.take(4)[2:], "little"))
    stream = itertools.chain([properties + unknown_size], iter(lambda: cursor.read(BLOCK), b""))
    output = _streams(stream, b"", lambda: lzma.LZMADecompressor(lzma.FORMAT_ALONE), lzma.LZMAError)
    while size and (block := next(output, None)) is not None:
        yield block[:size]
        size -= min(size, len(block))


def uncompress(blocks: Iterable[Bytes]) -> Iterator[bytes]:
    """Decompress a .Z file with the gzip program, as tar does. The format has no checksum or end marker."""
    try:
        child = subprocess.Popen(
            ["gzip", "--decompress"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": SYSTEM_PATH},
        )
    except OSError:
        raise ScratchError("a .Z file needs the gzip program, which cannot be started") from None
    assert child.stdin and child.stdout
    faults: list[Exception] = []

    def feed(pipe: IO[bytes]) -> None:
        with contextlib.suppress(BrokenPipeError), pipe:
            try:
                pipe.writelines(blocks)
            except ScratchError as error:
                faults.append(error)

    parallel.spawn(feed, child.stdin)
    try:
        while block := child.stdout.read(BLOCK):
            yield block
    finally:
        child.stdout.close()
    if child.wait() or faults:
        raise faults[0] if faults else ValueError(CORRUPT)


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
        raise ValueError(CORRUPT) from None


def deflate64(blocks: Iterable[Bytes]) -> Iterator[Bytes]:
    import inflate64

    stream, step = inflate64.Inflater(), 1024  # It cannot bound its output, so it gets little input.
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
            start = cursor.peek(len(_ZSTD))
            if start.startswith(b"\0"):  # Padding.
                ahead = cursor.peek(4096)
                cursor.skip(len(ahead) - len(ahead.lstrip(b"\0")))
                continue
            if len(start) == len(_ZSTD) and recognise(start) is not zstd:
                raise Trailing
            header = cursor.take(5)
            if header[1:4] == _SKIPPABLE:
                cursor.skip(int.from_bytes(header[4:] + cursor.take(3), "little"))
                continue
            header += cursor.take(zstandard.frame_header_size(header) - len(header))
            stream, parts, is_last = decoder.decompressobj(BLOCK), list[Bytes]([header]), 0
            while not is_last:
                parts.append(cursor.take(3))  # A block's header; see RFC 8878, section 3.1.1.2.
                fields = int.from_bytes(parts[-1], "little")
                is_last, is_one_byte_repeated = fields & 1, fields & 6 == 2
                checksum_size = header[4] & 4 if is_last else 0
                parts += cursor.views((1 if is_one_byte_repeated else fields >> 3) + checksum_size)
                if is_last or len(parts) >= 2 * BLOCK // zstandard.BLOCKSIZE_MAX:
                    yield stream.decompress(b"".join(parts))
                    parts.clear()
    except zstandard.ZstdError as error:
        if "memory" in str(error):
            raise MemoryError from None
        raise ValueError(CORRUPT) from None


def recognise(start: bytes) -> Decoder | None:
    """The decoder for data that starts with these bytes."""
    known: dict[bytes, Decoder] = {_GZIP: gzip, _BZIP2: bzip2, _XZ: xz, _ZSTD: zstd}
    known |= {_LZMA: functools.partial(xz, magic=_LZMA), _DOT_Z: uncompress, start[:1] + _SKIPPABLE: zstd}
    return next((decoder for magic, decoder in known.items() if start.startswith(magic)), None)
