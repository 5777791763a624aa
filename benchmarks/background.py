"""A PyTorch DataLoader through slowfs: in place, after staging, and with --background."""

import re
import statistics

from benchmarks.result import Result
from benchmarks.touch import touch_memory
from tests.rigs import dataset, slowfs, trees
from tests.rigs.cluster import Cluster
from tests.rigs.installed import CACHE

# The times are from the job's own start, so they include importing torch.
LOADER = """
import os, pathlib, sys, time, torch

class Files(torch.utils.data.Dataset):
    def __init__(self, top):
        self.paths = sorted(os.path.join(top, folder, name) for folder in os.listdir(top)
                            for name in os.listdir(os.path.join(top, folder)))
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        data = bytearray(pathlib.Path(self.paths[index]).read_bytes())
        return torch.frombuffer(data, dtype=torch.uint8).sum()

loader = torch.utils.data.DataLoader(Files(os.environ["SCRATCH_IN"]), 8, shuffle=True, num_workers=2)
first, sums = None, []
for epoch in range(3):
    sums.append(0)
    for batch in loader:
        first = first or time.time()
        sums[-1] += int(batch.sum())
start = float(sys.argv[1])
print("took", first - start, time.time() - start, "sums", *sums)
"""
TRAIN = f"{CACHE}/torch/bin/python loader.py $EPOCHREALTIME"
WAYS = {
    "in place": f"SCRATCH_IN=/slow/$SET {TRAIN}",
    "staging first": f"scratch run --in /slow/$SET -- {TRAIN}",
    "background": f"scratch run --background --in /slow/$SET -- {TRAIN}",
}


def audio():
    return _compare("audio", 8)


def images():
    return _compare("images", 1)


def measure():
    yield from audio()
    yield from images()


def _compare(name, scale, rounds=5):
    with Cluster(1, local="xfs") as cluster:
        dataset.make(name, cluster.home(), scale)
        trees.write(cluster.home(), {"loader.py": LOADER})
        firsts, totals, sums = {way: [] for way in WAYS}, {way: [] for way in WAYS}, set()
        for way, command in [*WAYS.items()] * rounds:
            cluster.on("n1", f"umount /slow; rmdir /slow; {slowfs.mount('slow')}")
            touch_memory()
            found = re.search(
                r"took (\S+) (\S+) sums (.*)", cluster.run(f"SET={name}; {command}", timeout=900)
            )
            firsts[way].append(float(found[1]))
            totals[way].append(float(found[2]))
            sums.update(found[3].split())
        assert len(sums) == 1
    first, total = ({way: statistics.median(each[way]) for way in WAYS} for each in (firsts, totals))
    for peer, target in ("staging first", 0.2), ("in place", None):
        yield Result(f"{name}, first batch with --background", first["background"], peer, first[peer], target)
        yield Result(f"{name}, three epochs with --background", total["background"], peer, total[peer], 1)
    floor = f"{name}, the floor: first batch in place"
    yield Result(floor, first["in place"], "staging first", first["staging first"])
