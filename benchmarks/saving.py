"""What `scratch run` costs a file server that is 1 ms away: its final save, and its passes of --every."""

import re
import shutil
import statistics

from benchmarks import release, touch
from benchmarks.jobs import timed
from benchmarks.result import Result
from tests.rigs import dataset, slowfs
from tests.rigs.cluster import Cluster

MiB = 1 << 20
_COUNTS = r"(first|unchanged|grown) (\d+) (\d+)"

# COMMAND, which prints the bytes that DEST's server has read and written in each period.
_PASSES = """
import glob, os, sys, time
def counts():
    return [int(os.getxattr("/counted", f"user.bytes_{name}")) for name in ("read", "written")]
def period(name, mebibytes):
    before = counts()
    for _ in range(mebibytes):
        log.write(os.urandom(1 << 20))
    while not os.path.exists(saved) or os.path.getsize(saved) < log.tell() or glob.glob(uploads):
        time.sleep(0.1)
    time.sleep(5)
    print(name, *(now - then for now, then in zip(counts(), before)))
saved, uploads = "/home/alice/out/log", "/home/alice/out/.scratch-saves/run-*/*/tree"
with open(os.environ["LOCAL_SCRATCH"] + "/out/log", "wb", buffering=0) as log:
    period("first", int(sys.argv[1]))
    period("unchanged", 0)
    period("grown", 1)
"""


def _final_save(cluster, name, has_older):
    """The seconds from COMMAND's end to run's."""
    # Older versions have the same sizes, as a program's earlier checkpoints do.
    older = "cp -a ~/older ~/out" if has_older else ":"
    # The copy in `before` would use up memory that was touched any earlier.
    work = f"mv {name} out; python ~/touch.py; date +%s.%N >~/times"
    command = f"scratch run --out out:/slow/out -- bash -ec '{work}'"
    timed(
        cluster,
        f"{command}; date +%s.%N >>~/times",
        before=f"{older}; cp -r ~/{name} .",
        check=f"diff -r ~/{name} ~/out/{name}; rm -r ~/out",
        slow=True,
        touch=False,
    )
    start, end = map(float, (cluster.home() / "times").read_text().split())
    return end - start


def _furnish(cluster, scale):
    """Returns the number of small files, and the size of the large one."""
    home = cluster.home()
    files = list(dataset.make("images", home, scale / 4).rglob("*.jpg"))
    for path in files:
        (older := home / "older" / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
        older.write_bytes(path.read_bytes()[::-1])
    size = dataset.size_of(dataset.make("model", home, scale * 4))
    shutil.copy(touch.__file__, home)
    cluster.give(home)
    return len(files), size


def final(scale=1, rounds=6):
    """Each release has a cluster of its own, with its own hooks, and each goes first as often."""
    with Cluster(1, local="xfs") as today, Cluster(1, local="xfs", bin=release.environment() / "bin") as last:
        count, size = _furnish(today, scale)
        _furnish(last, scale)
        for work, name, has_older in (
            (f"{count:,} small files to a new DEST", "images", False),
            (f"{count:,} small files over older versions", "images", True),
            (f"one file of {size // MiB:,} MiB", "model", False),
        ):
            times = {today: [], last: []}
            for turn in range(rounds):
                for each in (last, today) if turn % 2 else (today, last):
                    times[each].append(_final_save(each, name, has_older))
            ours, peer = map(statistics.median, times.values())
            yield Result(f"final save of {work}", ours, f"release {release.VERSION}", peer, 1)


def passes(mebibytes=1024):
    with Cluster(1, local="xfs", setup=slowfs.mount("counted", uncached=True)) as cluster:
        size = dataset.size_of(dataset.make("images", cluster.home(), 0.05)) + mebibytes * MiB
        (cluster.home() / "passes.py").write_text(_PASSES)
        script = f"""mkdir $LOCAL_SCRATCH/out; cp -r images $LOCAL_SCRATCH/out
            scratch run --out out:/counted/out --every 1s -- python passes.py {mebibytes}
            diff -r --exclude='.scratch-*' $LOCAL_SCRATCH/out out"""
        output = cluster.run(script, timeout=600)
    counts = {name: (int(read), int(written)) for name, read, written in re.findall(_COUNTS, output)}
    assert counts["first"][1] >= size, output
    unchanged, (read, written) = sum(counts["unchanged"]), counts["grown"]
    yield Result("read and written by passes with nothing changed", unchanged, "the data", size, 0, "bytes")
    work = f"by a pass over a log of {mebibytes:,} MiB that grew"
    yield Result(f"written {work}", written / MiB, "its growth", 1, 1.1, "MiB")
    yield Result(f"read {work}", read / MiB, "its growth", 1, None, "MiB")


def measure():
    yield from final()
    yield from passes()
