"""Sorts millions of rows, or the names of a huge directory, in little memory."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from slurm_scratch.staging import parallel
from slurm_scratch.staging.files.chunks import Chunks

T = TypeVar("T")

_ROWS_IN_RUN, _ROWS_IN_CHUNK = 30_000, 256


def in_order(
    rows: Iterable[T],
    by: Callable[[T], Any],
    pack: Callable[[list[T]], bytes],
    unpack: Callable[[bytes], Iterable[T]],
) -> Iterator[T]:
    """Reads all of `rows` before it returns. Equal rows keep their order."""
    rows, store, runs = iter(rows), Chunks(), list[Iterator[T]]()
    while len(run := sorted(itertools.islice(rows, _ROWS_IN_RUN), key=by)) == _ROWS_IN_RUN:
        stored = store.extend(map(pack, parallel.batched(run, _ROWS_IN_CHUNK)))
        runs.append(itertools.chain.from_iterable(map(unpack, stored)))
        run.clear()
    return heapq.merge(*runs, run, key=by) if runs else iter(run)


def names_in_order(names: Iterable[bytes]) -> Iterator[bytes]:
    return in_order(names, bytes, b"/".join, lambda chunk: chunk.split(b"/"))
