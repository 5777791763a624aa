"""What stage-in reads. A source is either listed before it is read, or a stream that lists itself."""

import abc
import os
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import ScratchError, UsageError, explain
from slurm_scratch.staging.files import reader as tree
from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import SYMLINK, Entry
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally, Walk, join_hard_links
from slurm_scratch.text import say


class Source:
    """Batches hold about `frames.BLOCK` bytes at most. Faults are raised as ScratchError."""

    # Where it is, for messages and to tell one source from another.
    label: str
    # What it is called on the nodes.
    name: str


class Listed(Source, abc.ABC):
    @abc.abstractmethod
    def entries(self, wanted: Filter, hard_links: bool) -> Iterable[Entry]:
        """The wanted entries in a fixed order: the top first, and a directory before its contents."""

    @abc.abstractmethod
    def read(self, files: Iterable[Entry], count: int, size: int) -> Iterator[Batch]:
        """Every byte of `count` files, which have `size` bytes in all, exactly once."""


class Stream(Source, abc.ABC):
    """Always a directory. Its files land in order, so a later one replaces an earlier of its name."""

    # Changes whenever the contents may have.
    version: str
    # No more than it will take once it is staged.
    least_size: int

    @abc.abstractmethod
    def batches(self, wanted: Filter) -> Iterator[Batch]:
        """Each wanted entry's pieces in turn, under a number of its own. What is not a file has one empty
        piece, and a directory comes before the directories in it."""


class OnDisk(Listed):
    def __init__(self, path: str, follow_symlinks: bool) -> None:
        self.label = os.path.realpath(path)
        self.name = os.path.basename(self.label if os.path.basename(path) == ".." else os.path.abspath(path))
        self.tree = tree.Tree(path, follow_symlinks)

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        walk, leaving = Walk(self.tree, prune=wanted.excludes), Tally()
        entries = wanted.apply(walk)
        for entry in join_hard_links(entries) if hard_links else entries:
            if entry.kind == SYMLINK and leaves(entry) and not self.tree.follow:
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
        return self.tree.read(tree.whole(files), count, size)


def leaves(link: Entry) -> bool:
    reached = os.path.normpath(os.path.join(os.path.dirname(link.path), link.target))
    return reached.split(b"/")[0] in (b"", b"..")


def open_source(given: str, *, extract: bool, follow_symlinks: bool) -> Source:
    if not given or "\0" in given:
        raise UsageError(f"'{given}' is not a path", "check that the variable that holds it is set")
    if given.startswith("s3://"):
        try:
            from slurm_scratch.staging.sources.s3 import source as s3
        except ModuleNotFoundError as error:
            hint = "install it with: pip install 'slurm-scratch[s3]'"
            raise ScratchError(f"s3:// sources need {error.name}, which is missing", hint) from None
        return s3.open_url(given, extract)
    path = os.path.expanduser(given).rstrip("/") or "/"
    try:
        os.stat(path)
    except OSError as error:
        raise ScratchError(f"cannot read {path}: {explain(error)}") from None
    if not os.path.isfile(path) and not os.path.isdir(path):
        raise ScratchError(f"{path} is neither a file nor a directory", "write it to a file first")
    if extract and os.path.isfile(path):
        from slurm_scratch.staging.sources import blob
        from slurm_scratch.staging.sources.archives import detect as archives

        return archives.open_archive(blob.File(path))
    return OnDisk(path, follow_symlinks)
