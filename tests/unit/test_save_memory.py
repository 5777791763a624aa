"""What a save holds in memory does not grow with the files. `make bench ONLY=memory` tries a million."""

import contextlib
import os
import random
import tracemalloc

import pytest

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import chunks, descriptors, sorting
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.save import spool, watch
from slurm_scratch.staging.save.formats import Entry
from slurm_scratch.staging.save.listing import Listing, directory_entry
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.units import MiB
from tests.rigs import trees


@contextlib.contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def listing_of(directory):
    return Listing(OutputSpec(str(directory), "", "/nowhere"), Meter())


def test_rows_take_only_their_compressed_size():
    with at_most(1 * MiB):
        rows = spool.Spool(bytes, (b"%0200d" % number for number in range(50_000)))
    assert len(rows) == 50_000


def test_sorted_runs_share_one_allowance(monkeypatch):
    monkeypatch.setattr(sorting, "_ROWS_IN_RUN", 1000)
    monkeypatch.setattr(chunks, "_IN_MEMORY", 300_000)
    source = random.Random(1)
    rows = [source.randbytes(200) for _ in range(30_500)]
    with at_most(1 * MiB):
        found = spool.in_order(bytes, rows, lambda row: row[0])
    assert list(found) == sorted(rows, key=lambda row: row[0])


def test_the_names_of_a_huge_directory_come_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "_ROWS_IN_RUN", 100)
    names = [b"%d\n\xff" % number for number in range(1000)]
    for name in names:
        (tmp_path / os.fsdecode(name)).touch()
    assert [entry.path for entry in listing_of(tmp_path)] == sorted(names)


def test_watched_directories_do_not_hold_their_entries(tmp_path):
    def listed():
        for directory in paths:
            yield directory_entry(directory)
            yield from (Entry(b"%b/%04d" % (directory, n), FILE, 0o600, 0, 0, 0, 0) for n in range(1000))

    paths = [b"%03d" % number for number in range(150)]
    with at_most(16 * MiB):
        watched = watch.WatchedDirectories(listing_of(tmp_path), set(paths), listed())
        view = watched.look()
    assert len(view) == watch.MOST_SEEN + 1 and not any(view.values())


@pytest.mark.parametrize("count", [9, 10, 11, 35])
def test_a_huge_directory_is_removed_a_part_at_a_time(tmp_path, monkeypatch, count):
    monkeypatch.setattr(descriptors, "_NAMES_AT_ONCE", 10)
    trees.write(tmp_path, {f"doomed/{one}/{other}": "" for one in range(count) for other in range(count)})
    trees.write(tmp_path, {"beside": "stays"})
    descriptors.remove(descriptors.open_directory(str(tmp_path)), "doomed")
    assert os.listdir(tmp_path) == ["beside"]
