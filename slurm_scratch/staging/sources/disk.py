"""A file or a tree on disk, as a source."""

import os
from collections.abc import Iterable, Iterator

from slurm_scratch.staging.files import reader
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import SYMLINK, Entry
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally, Walk, join_hard_links
from slurm_scratch.staging.sources.base import Listed
from slurm_scratch.text import say


class OnDisk(Listed):
    def __init__(self, path: str, follow_symlinks: bool) -> None:
        self.label = os.path.realpath(path)
        self.name = os.path.basename(self.label if os.path.basename(path) == ".." else os.path.abspath(path))
        self.tree = reader.Tree(path, follow_symlinks)

    def _walk(self, wanted: Filter) -> Walk:
        return Walk(self.tree, prune=wanted.excludes)

    def _leads_out(self, link: Entry) -> bool:
        return leads_out(link) and not self.tree.follow

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        walk, leaving = self._walk(wanted), Tally()
        entries = wanted.apply(walk)
        for entry in join_hard_links(entries) if hard_links else entries:
            if entry.kind == SYMLINK and self._leads_out(entry):
                leaving.add(self.tree.describe(entry.path))
            yield entry
        if leaving:
            say(
                f"a link leads out of the source, so on the nodes it will dangle or miss scratch: {leaving}",
                "--follow-symlinks copies what links lead to",
            )
        if walk.loops:
            say(f"kept as a link, since it loops or leads nowhere: {walk.loops}")
        if walk.special:
            say(f"left out, as it is a FIFO, socket or device: {walk.special}")

    def read(self, files: Iterable[Entry], count: int, size: int) -> Iterator[Batch]:
        return self.tree.read(reader.whole(files), count, size)


def leads_out(link: Entry) -> bool:
    """Whether a symlink is absolute, or climbs above the top of its source."""
    reached = os.path.normpath(os.path.join(os.path.dirname(link.path), link.link_text))
    return reached.split(b"/")[0] in (b"", b"..")
