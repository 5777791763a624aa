"""Archives that are published in the parts of `split`, such as set.tar.gz.aa and set.tar.gz.ab."""

import bisect
import itertools
import os
import re
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.sources.archives import detect
from slurm_scratch.staging.sources.blob import Blob, FileBlob

_LONGEST_COUNTER = 6
# Up to this many missing parts in a row are noticed. A longer gap looks like the archive's end.
_LONGEST_GAP = 3


class Parts(NamedTuple):
    # What the whole archive would be called.
    name: str
    paths: list[str]


def find(path: str) -> Parts | None:
    """The archive of which `path` is any one part. None for a file that is whole."""
    if detect.has_suffix(path):
        return None
    for prefix, first in _possible_starts(path):
        names = (prefix + counter for counter in _counters(prefix, first))
        parts = list(itertools.takewhile(os.path.isfile, names))
        # shard0 and shard1 may be archives of their own.
        if not parts or not (detect.has_suffix(_stem(prefix)) or _is_continued(parts)):
            continue
        if later := next(filter(os.path.isfile, itertools.islice(names, _LONGEST_GAP)), None):
            missing = prefix + next(itertools.islice(_counters(prefix, first), len(parts), None))
            raise ScratchError(
                f"{missing} is missing: it is a part between {parts[-1]} and {later}", "fetch it"
            )
        if path in parts:
            return Parts(os.path.basename(_stem(prefix)) or os.path.basename(parts[0]), parts)
    return None


def firsts(given: Sequence[str]) -> list[str]:
    """`given`, with the first part of an archive in place of each of its parts."""
    first_of: dict[str, str] = {}
    for text in given:
        path = os.path.expanduser(text)
        if path not in first_of and os.path.isfile(path) and (parts := find(path)):
            first_of |= dict.fromkeys(parts.paths, parts.paths[0])
    return [first_of.get(os.path.expanduser(text), text) for text in given]


def _possible_starts(path: str) -> Iterator[tuple[str, str]]:
    """Each way to read the name as a prefix and a counter, with that counter's first value."""
    for length in range(min(_LONGEST_COUNTER, len(os.path.basename(path))), 0, -1):
        prefix, counter = path[:-length], path[-length:]
        for width in range(length, 0, -1):  # A counter may have grown.
            if re.fullmatch("[0-9]+", counter):
                yield from ((prefix, start.zfill(width)) for start in "01")
            elif re.fullmatch("[a-z]+", counter) and width > 1:
                yield prefix, "a" * width


def _counters(prefix: str, counter: str) -> Iterator[str]:
    digits = string.digits if counter.isdigit() else string.ascii_lowercase
    while True:
        yield counter
        kept = counter.rstrip(digits[-1])
        if not kept:
            counter = digits[1] + digits[0] * len(counter)
            continue
        counter = (kept[:-1] + digits[digits.index(kept[-1]) + 1]).ljust(len(counter), digits[0])
        # GNU split goes from yz to zaaa, and from 89 to 9000, unless it was given a width.
        widened = counter + digits[0] * 2
        if counter.rstrip(digits[0]).endswith(digits[-1]) and os.path.isfile(prefix + widened):
            counter = widened


def _stem(prefix: str) -> str:
    return re.sub(r"(?i)[._-]*(part|split)?[._-]*\Z", "", prefix)


def _is_continued(parts: list[str]) -> bool:
    """Whether the first file starts an archive, and one of the next two does not."""
    starts = [detect.starts_archive(FileBlob(part)) for part in parts[:3]]
    return starts[0] and not all(starts)


class Joined(Blob):
    """An archive's parts, end to end. `entry` changes when any part does."""

    read_size = BLOCK

    def __init__(self, parts: Parts) -> None:
        self.name, self._paths = parts.name, [os.path.realpath(path) for path in parts.paths]
        self._entries = entries = [FileBlob(path).entry for path in self._paths]
        self.files = [(path, entry.ctime_ns) for path, entry in zip(self._paths, entries, strict=True)]
        self._ends = list(itertools.accumulate(entry.size for entry in entries))
        self._open = first = FileBlob(self._paths[0])
        self.label, self.workers = first.label, first.workers
        self.entry = first.entry._replace(
            size=self._ends[-1],
            mtime_ns=max(entry.mtime_ns for entry in entries),
            ctime_ns=max(entry.ctime_ns for entry in entries),
        )

    def read(self, start: int, end: int) -> bytes:
        runs = []
        while start < min(end, self.entry.size):
            index = bisect.bisect_right(self._ends, start)
            base, stop = self._ends[index] - self._entries[index].size, min(end, self._ends[index])
            runs.append(self._part(index).read(start - base, stop - base))
            start = stop
        return b"".join(runs)

    def _part(self, index: int) -> FileBlob:
        """Only the part that was last read stays open, as there may be thousands."""
        part = self._open
        if part.label != self._paths[index]:
            self._open = part = FileBlob(self._paths[index], self._entries[index])
        return part

    def cut_short(self) -> ScratchError:
        message = f"{self.name} is truncated: its parts end with {self._paths[-1]}, before the archive does"
        return ScratchError(message, "fetch the parts after that one, or wait until they are fully written")
