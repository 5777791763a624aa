"""What a long copy says meanwhile."""

import itertools
import time

import pytest

from slurm_scratch.staging import progress
from slurm_scratch.units import GiB, MiB


@pytest.mark.parametrize(
    ("files", "size", "said"),
    [
        (1_000_000, GiB, "25% of 1,000,000 files, "),
        (1000, 4 * GiB, "0% of 4 GiB, "),
        (3, 4 * MiB, "25% of 4 MiB, "),
        (None, None, "250,000 files, "),
    ],
)
def test_many_small_files_are_counted(monkeypatch, capsys, files, size, said):
    def counter(now):
        return itertools.chain([7], itertools.repeat(7 + now)).__next__

    monkeypatch.setattr(progress, "_LOG_EVERY", 0.01)
    with progress.shown("data", size, counter(MiB), progress.Files(files, counter(250_000))):
        time.sleep(0.2)
    assert capsys.readouterr().err.startswith(f"scratch: data: {said}")
