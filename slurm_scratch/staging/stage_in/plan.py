"""Turns the sources that a user named into transfers. Those from one directory may make a single one."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slurm_scratch.errors import UsageError
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.sources.base import Source
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.subset import Siblings

# Up to this many sources stay open until their turn, and get a transfer and a closing line each.
_FEW = 16
_MOST_THREADS = 16


class _Opened(NamedTuple):
    text: str
    label: str
    name: str
    # Where a source on disk was named, which for a link is not where its label is.
    directory: str | None
    is_tree: bool
    source: Source | None


class TransferPlan:
    """Making a plan opens every source, so that a wrong one is named before anything is copied."""

    def __init__(
        self, given: Sequence[str], open_source: Callable[[str], Source], scratch: str, meter: Meter
    ) -> None:
        self._open_source, self._scratch, self._meter = open_source, os.path.realpath(scratch), meter
        distinct = list(dict.fromkeys(given))
        self._are_few = len(distinct) <= _FEW
        for directory in {os.path.dirname(text.rstrip("/")) for text in distinct if "://" not in text}:
            fresh.refresh_way_to(os.path.expanduser(directory))
        self._by_name: dict[str, _Opened] = {}
        names = {}
        for opened in parallel.ordered(self._open, distinct, min(_MOST_THREADS, len(distinct) // _FEW)):
            name = opened.name
            if name in ("", ".", "..") or name.startswith(".scratch-"):
                raise UsageError(f"{opened.text} has no name that can be used in scratch")
            if (other := self._by_name.setdefault(name, opened)).label != opened.label:
                hint = "stage them one at a time, each with its own --to"
                raise UsageError(f"{other.label} and {opened.label} would both be {name}", hint)
            names[opened.text] = name
        # What each of `given` is called on the nodes.
        self.names = [names[text] for text in given]

    def _open(self, text: str) -> _Opened:
        self._meter.advance(0, text)
        source, directory = self._open_source(text), None
        if isinstance(source, OnDisk) and os.path.basename(source.tree.path) == source.name:
            directory = os.path.realpath(os.path.dirname(source.tree.path))
            # What is in scratch may be its own target, which a transfer of its own can tell.
            if any(paths.is_within(path, self._scratch) for path in (directory, source.label)):
                directory = None
        is_tree = bool(directory) and os.path.isdir(source.label)
        return _Opened(text, source.label, source.name, directory, is_tree, source if self._are_few else None)

    def transfers(
        self, together: bool, trees_too: bool, follow_symlinks: bool
    ) -> Iterator[Callable[[], Source]]:
        """Yields, for each transfer, a function that opens its source.

        Where the sources are many, the files from one directory make one transfer, and with `trees_too` its
        trees join them. With `together`, even a few files make one."""
        are_many = not self._are_few
        groups: dict[object, list[_Opened]] = collections.defaultdict(list)
        for opened in self._by_name.values():
            may_join = (are_many and trees_too) if opened.is_tree else (are_many or together)
            groups[opened.directory if may_join and opened.directory else id(opened)].append(opened)
        for group in groups.values():
            yield functools.partial(self._source, group, follow_symlinks)

    def _source(self, group: list[_Opened], follow_symlinks: bool) -> Source:
        first = group[0]
        if len(group) == 1:
            return first.source or self._open_source(first.text)
        assert first.directory
        return Siblings(first.directory, {opened.name: opened.label for opened in group}, follow_symlinks)
