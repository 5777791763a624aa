"""`python library_source.py LIBRARY ARCHIVE`: stage-in --extract, with a library in place of our parsing.

Each gets its best case: plain files only, and libarchive through the fewest calls, with no binding between.
"""

import ctypes
import os
import sys

from slurm_scratch.cli.main import main
from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.frames import BLOCK, Piece
from slurm_scratch.staging.files.manifest import EVERY_NODE, FILE, Entry
from slurm_scratch.staging.sources.archives import detect
from slurm_scratch.staging.sources.base import Stream
from slurm_scratch.staging.sources.members import Members


def libarchive(path):
    library, pointer, number = ctypes.PyDLL("libarchive.so.13"), ctypes.c_void_p, ctypes.c_int64

    def bind(name, result, *more):
        function = library[f"archive_{name}"]
        function.restype, function.argtypes = result, [pointer, *more]
        return function

    archive, entry, buffer = bind("read_new", pointer)(None), pointer(), ctypes.create_string_buffer(BLOCK)
    bind("read_support_filter_all", ctypes.c_int)(archive)
    bind("read_support_format_all", ctypes.c_int)(archive)
    bind("read_open_filename", ctypes.c_int, ctypes.c_char_p, number)(archive, os.fsencode(path), BLOCK)
    advance, read = (
        bind("read_next_header", ctypes.c_int, pointer),
        bind("read_data", number, pointer, number),
    )
    name, mode = bind("entry_pathname", ctypes.c_char_p), bind("entry_mode", ctypes.c_uint)
    size, mtime = bind("entry_size", number), bind("entry_mtime", number)
    fraction, first_name = bind("entry_mtime_nsec", number), bind("entry_hardlink", ctypes.c_char_p)
    runs = bind("entry_sparse_count", ctypes.c_int)

    def data(most):
        return ctypes.string_at(buffer, read(archive, buffer, most))

    while not advance(archive, ctypes.byref(entry)):
        if not first_name(entry) and not runs(entry):
            yield name(entry), mode(entry), size(entry), mtime(entry) * 10**9 + fraction(entry), data


def standard(path):
    if path.endswith(".zip"):
        import time
        import zipfile

        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                mtime, mode = int(time.mktime((*member.date_time, 0, 0, -1))), member.external_attr >> 16
                yield (
                    member.filename.encode(),
                    mode,
                    member.file_size,
                    mtime * 10**9,
                    archive.open(member).read,
                )
        return
    import tarfile

    with tarfile.open(path) as archive:  # Faster than its mode for streams.
        for member in filter(tarfile.TarInfo.isfile, archive):
            yield (
                member.name.encode(),
                member.mode,
                member.size,
                member.mtime * 10**9,
                archive.extractfile(member).read,
            )


class Library(Stream):
    name, version, least_size = "set", "", 0

    def __init__(self, members, path):
        self.label, self._members = path, members

    def batches(self, wanted):
        batches = self._batches(Members(self.label, wanted, 0))
        return batches if self.label.endswith(".tar") else parallel.ahead(batches)

    def _batches(self, checks):
        batch, held = [], 0
        for number, (name, mode, size, mtime, read) in enumerate(self._members(self.label)):
            if name.endswith(b"/"):
                continue
            path = checks.path(name)
            entry = Entry(
                number, FILE, mode & 0o777, size, size, checks.time(path, mtime), 0, EVERY_NODE, path
            )
            checks.admit(entry)
            for at in range(0, size, BLOCK):
                data = read(min(BLOCK, size - at))
                batch.append(Piece(entry, at, len(data), data))
                if (held := held + len(data)) >= BLOCK:
                    yield batch
                    batch, held = [], 0
        yield batch


if __name__ == "__main__":
    if sys.argv[1] != "ours":
        members = {"libarchive": libarchive, "standard": standard}[sys.argv[1]]
        detect.open_archive = lambda blob, *_: Library(members, blob.label)
    sys.argv[1:2] = ["stage-in", "--extract"]
    main()
