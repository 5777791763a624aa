"""Fills a new cache entry with the unchanged files of an older one, which stays as it is."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.copying import Copier
from slurm_scratch.staging.files.descriptors import Handle
from slurm_scratch.staging.files.manifest import FILE, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_in.versions import EntryVersions


class CachedTree(Tree):
    """A cache entry's copy. It is read by its source's manifest, whose ctimes do not apply to it."""

    def check(self, entry: Entry, file: Handle, complete: bool = True) -> None:
        super().check(entry._replace(ctime_ns=os.fstat(file.fd).st_ctime_ns), file, complete)


def take_over(older: str, is_own: bool, entries: Iterable[Entry], into: Destination, meter: Meter) -> None:
    """`older` is the copy in the older entry. Another user's files cannot be linked to, and are copied."""
    try:
        copy = CachedTree(older)
        versions = EntryVersions(descriptors.open_directory(os.path.dirname(os.path.dirname(older))))
    except (OSError, ScratchError):  # It has just been evicted.
        return
    unchanged = _unchanged(copy, versions, entries, meter)
    if not is_own:
        files = Manifest(unchanged, keep_numbers=True)
        Copier(copy, into, meter).copy(files, files.files, files.size)
        into.files = 0  # It counts what the transfer brings.
        return
    for entry in unchanged:
        with contextlib.suppress(OSError):  # The sweep may be evicting it. The file is then read as usual.
            directory, name = into.place(entry.path)
            source = copy.relative(entry.path)
            os.link(source, name, src_dir_fd=copy.top.fd, dst_dir_fd=directory.fd, follow_symlinks=False)


def _unchanged(
    copy: Tree, versions: EntryVersions, entries: Iterable[Entry], meter: Meter
) -> Iterator[Entry]:
    for entry in entries:
        meter.advance(0)
        if entry.kind == FILE and versions.matches(entry):
            # An environment's scripts are rewritten in the copy, and its bytecode may be.
            found = descriptors.lstat(copy.top, copy.relative(entry.path))
            if found and (found.st_size, found.st_mtime_ns) == (entry.size, entry.mtime_ns):
                yield entry
