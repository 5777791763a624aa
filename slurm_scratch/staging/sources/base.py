"""What stage-in reads. A source is either listed before it is read, or a stream that lists itself."""

import abc
from collections.abc import Iterable, Iterator, Sequence

from slurm_scratch.staging.files.frames import Batch
from slurm_scratch.staging.files.manifest import Entry
from slurm_scratch.staging.files.selection import Filter


class Source:
    """Batches hold about `frames.BLOCK` bytes at most. Faults are raised as ScratchError."""

    # Where the source is, for messages and to tell one source from another.
    label: str
    # What it is called on the nodes.
    name: str
    # For an archive on disk, the real path and the ctime of each file that holds it.
    archive_files: Sequence[tuple[str, int]] = ()

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.name or self.label


class Listed(Source, abc.ABC):
    @abc.abstractmethod
    def entries(self, wanted: Filter, hard_links: bool) -> Iterable[Entry]:
        """The wanted entries in a fixed order: the top first, and a directory before its contents."""

    @abc.abstractmethod
    def read(self, files: Iterable[Entry], count: int, size: int) -> Iterator[Batch]:
        """Every byte of `count` files, which have `size` bytes in all, exactly once."""


class Stream(Source, abc.ABC):
    """A stream is staged as a directory. Its files land in order, so of two with one name the later wins."""

    # Changes whenever the contents may have.
    version: str
    # The staged files take at least this many bytes.
    least_size: int

    @abc.abstractmethod
    def batches(self, wanted: Filter) -> Iterator[Batch]:
        """The pieces of each wanted entry in turn. Each entry has its own number, and any but a file has one
        empty piece. Files and hard links come first, then directories, parents first, and then symlinks."""
