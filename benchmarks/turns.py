"""Times commands that write a tree on one node. They take turns, so that a busy moment costs each alike."""

import contextlib
import os
import shutil
import statistics
import subprocess
import time

from benchmarks.touch import touch_memory
from tests.rigs.installed import environment, public_directory


@contextlib.contextmanager
def workplace():
    directory = public_directory("bench")
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


def stage_in(*arguments):
    return [environment() / "bin/scratch", "stage-in", *arguments]


def medians(directory, rounds, commands, env=None, check=lambda name, output: None):
    """Each runs in an empty XFS filesystem, which is also its LOCAL_SCRATCH. `check` sees what it wrote."""
    image, output, times = directory / "image", directory / "output", {name: [] for name in commands}
    output.mkdir(exist_ok=True)
    env = {"PATH": os.defpath, "HOME": str(directory), "LOCAL_SCRATCH": str(output)} | (env or {})
    for turn in range(rounds):
        for name, command in commands.items():
            with new_filesystem(image, output):
                touch_memory()
                start = time.perf_counter()
                done = subprocess.run(command, cwd=output, env=env, capture_output=True, check=False)
                times[name].append(time.perf_counter() - start)
                assert not done.returncode, done.stderr
                if not turn:
                    check(name, output)
    return {name: statistics.median(each) for name, each in times.items()}


@contextlib.contextmanager
def new_filesystem(image, mount_point):
    """A filesystem that has just had many files deleted is slow to make new ones."""
    with open(image, "wb") as file:
        file.truncate(8 << 30)
    subprocess.run(["mkfs.xfs", "-q", image], check=True)
    subprocess.run(["mount", "-o", "loop,noatime", image, mount_point], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", mount_point], check=True)
        image.unlink()
