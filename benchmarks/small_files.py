"""Saves of many small files from XFS to a DEST on tmpfs, beside rsync, tar and find. Start-up is included."""

import contextlib
import itertools
import os
import resource
import statistics
import subprocess
import tempfile
import time

import psutil

from benchmarks import floors, turns
from benchmarks.copying import RCLONE
from benchmarks.result import Result
from benchmarks.touch import touch_memory
from tests.rigs import dataset, slowfs
from tests.rigs.installed import environment

TURNS = 5
# The files in `images` at a scale of 1.
_IMAGES = 20_000
# A pass of --every is at work while it takes more than so many seconds of processor time between two looks.
_AT_WORK, _BETWEEN_LOOKS = 0.025, 0.5


class Place:
    """`images` in `scratch`, and an empty `shared` for the DESTs."""

    def __init__(self, directory, count):
        self.directory, self.scratch, self.shared = directory, directory / "scratch", directory / "shared"
        self.files = f"{count:,} small files"
        self.env = {
            "PATH": f"{environment()}/bin:{os.defpath}",
            "HOME": str(directory),
            "LOCAL_SCRATCH": str(self.scratch),
            "SHARED": str(self.shared),
            "FLOOR": f"{environment()}/bin/python {floors.__file__}",
        }

    def run(self, script):
        """Returns the seconds that it took."""
        start = time.perf_counter()
        done = subprocess.run(
            ["sh", "-ec", script], cwd=self.scratch, env=self.env, capture_output=True, check=False
        )
        assert not done.returncode, (done.stdout + done.stderr)[-2000:]
        return time.perf_counter() - start

    def medians(self, *scripts, is_new):
        """They take turns. With `is_new`, each turn writes to a new $DEST, and the last turn's stays."""
        times = []
        for _ in range(TURNS):
            if is_new:
                self.run("rm -rf $SHARED/*")
                self.env["DEST"] = tempfile.mkdtemp(dir=self.shared)
                touch_memory()
            times.append([self.run(script) for script in scripts])
        return map(statistics.median, zip(*times, strict=True))


@contextlib.contextmanager
def _place(count):
    with turns.workplace() as directory:
        place = Place(directory, count)
        place.scratch.mkdir()
        place.shared.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", place.shared], check=True)
        try:
            with turns.new_filesystem(directory / "source", place.scratch):
                dataset.make("images", place.scratch, count / _IMAGES)
                place.run("sync -f .")
                yield place
        finally:
            subprocess.run(["umount", "--lazy", place.shared], check=True)


def _to_directory(place, new_target, unchanged_target):
    scripts = "scratch stage-out images $DEST/ours", "rsync -a images/ $DEST/peer"
    ours, peer, floor = place.medians(*scripts, "$FLOOR copy images $DEST/floor", is_new=True)
    place.run("diff -r images $DEST/ours")
    yield Result(f"stage-out of {place.files} to a new DEST", ours, "rsync -a", peer, new_target)
    yield Result("the least Python program that does so", floor, "rsync -a", peer)
    ours, peer = place.medians(*scripts, is_new=False)
    yield Result(f"stage-out of {place.files}, none changed", ours, "rsync -a", peer, unchanged_target)


def _to_archive(place, target):
    scripts = "scratch stage-out images $DEST/ours.tar.zst", "tar -I zstd -cf $DEST/peer.tar.zst -C images ."
    ours, peer, floor = place.medians(*scripts, "$FLOOR pack images $DEST/floor.tar.zst", is_new=True)
    place.run("mkdir $DEST/found; tar -xf $DEST/ours.tar.zst -C $DEST/found; diff -r images $DEST/found")
    yield Result(f"stage-out of {place.files} to .tar.zst", ours, "tar -I zstd", peer, target)
    yield Result("the least Python program that does so", floor, "tar -I zstd", peer)


def _resume(place):
    """Each removes its copy afterwards, as the end of a job would."""
    place.run("scratch run --out images:$SHARED/saved -- true")
    place.run("scratch run --resume --out resumed:$SHARED/saved -- diff -r images resumed")
    scripts = {
        "ours": "scratch run --resume --out images:$SHARED/saved -- true",
        "peer": "rsync -a $SHARED/saved/ images",
    }
    commands = {name: ["sh", "-ec", f"{script}; rm -r images"] for name, script in scripts.items()}
    env = {name: place.env[name] for name in ("PATH", "SHARED")}
    took = turns.medians(place.directory, TURNS, commands, env)
    yield Result(f"run --resume of {place.files}", took["ours"], "rsync -a and rm -r", took["peer"], 1.25)


def _ends_of_passes(run):
    """The processor time that `run` and its children have had, each time that they have come to rest."""
    before, was_at_work, deadline = 0, False, time.monotonic() + 600
    while True:
        time.sleep(_BETWEEN_LOOKS)
        assert run.poll() is None and time.monotonic() < deadline, "no pass was seen"
        now = sum(sum(each.cpu_times()[:2]) for each in (run, *run.children(recursive=True)))
        is_at_work = now - before > _AT_WORK
        if was_at_work and not is_at_work:
            yield now
        before, was_at_work = now, is_at_work


def _find(place):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    place.run("find images -printf '%s %T@ %C@ %p\\n' >/dev/null")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def usual(count=20_000):
    with _place(count) as place:
        yield from _to_directory(place, 1.25, 3)
        yield from _to_archive(place, 1.5)
        yield from _resume(place)


def idle(count=80_000):
    with _place(count) as place:
        line = f"scratch run --out images:{place.shared}/saved --every 3s -- sh -c".split()
        command = f"until [ -e {place.shared}/saved/0000 ]; do sleep 1; done; echo saved; exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with psutil.Popen([*line, command], cwd=place.scratch, env=place.env, **pipes) as run:
            assert run.stdout.readline() == b"saved\n"
            # The first two may still be saving, or reading what was too new to trust.
            ends = itertools.islice(_ends_of_passes(run), 2, 3 + TURNS)
            times = [(end - start, _find(place)) for start, end in itertools.pairwise(ends)]
        assert not run.returncode
        place.run("diff -r --exclude='.scratch-*' images $SHARED/saved")
        ours, peer = map(statistics.median, zip(*times, strict=True))
        yield Result(f"processor time of an idle pass over {place.files}", ours, "find with times", peer, 2)


def many(count=200_000):
    with _place(count) as place:
        yield from _to_directory(place, None, 2)
        yield from _to_archive(place, 1)


@contextlib.contextmanager
def _slow(place):
    """$SHARED/slow is $SHARED/server, at 1 ms an operation."""
    place.run("mkdir $SHARED/server $SHARED/slow")
    subprocess.run([slowfs.program(), place.shared / "server", place.shared / "slow", "1000"], check=True)
    try:
        yield
    finally:
        place.run("umount $SHARED/slow")


def replacing(count=5000):
    scripts = (
        "scratch stage-out images $SHARED/slow/$DEST",
        f"{RCLONE} images $SHARED/slow/$DEST",
        "$FLOOR rename $SHARED/slow/$DEST.new $SHARED/slow/$DEST",
    )
    with _place(count) as place, _slow(place):
        times = [[] for _ in scripts]
        for turn in range(TURNS):
            for number, script in enumerate(scripts):
                place.env["DEST"] = f"{turn}.{number}"
                # Without -a, their times differ, as those of older versions would.
                place.run("cp -r images $SHARED/server/$DEST; cp -r images $SHARED/server/$DEST.new")
                times[number].append(place.run(script))
        ours, rclone, renames = map(statistics.median, times)
        yield Result(f"replacing {place.files} through slowfs", ours, "rclone", rclone, 0.5)
        yield Result("the same", ours, "the renames alone", renames, 1)


def within_kill_wait(count=100_000):
    with _place(count) as place, _slow(place):
        times = [place.run(f"scratch stage-out images $SHARED/slow/{turn}.tar.zst") for turn in range(TURNS)]
        yield Result(f"{place.files} to .tar.zst through slowfs", statistics.median(times), "KillWait", 30, 1)


def measure():
    yield from usual()
    yield from idle()
    yield from many()
    yield from replacing()
    yield from within_kill_wait()
