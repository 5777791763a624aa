"""A training job in miniature, whose ranks keep one state in several files on several nodes.

    train.py work NAME RUN DEST SECONDS   what srun starts on each node
    train.py verify NAME RUN DEST         after `scratch run` has exited with 0

In each step every rank writes its files, all meet, rank 0 writes `latest`, all meet, and all remove
old steps. Every file holds its step and the run that wrote it, so `flaw` can tell a state that never existed.
Each run does the same in place too, in a copy of what it resumed from.
It runs in the cluster, where there is only the standard library.
"""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import time

_KEPT = 2
_SHARD = 100_000
_PATIENCE = 60


def read(directory, name):
    try:
        with open(f"{directory}/{name}") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def step_of(stamp):
    return int(stamp.partition("@")[0] or 0)


def steps_in(directory):
    return [int(name[5:]) for name in os.listdir(directory) if name.startswith("step-")]


def flaw(directory, ranks):
    """Why the ranks never held these files at one moment, or nothing."""
    latest = read(directory, "latest")
    step = step_of(latest)
    for rank in range(ranks):
        for name in (f"optimizer-{rank}", f"best-{rank}"):
            found = read(directory, name).strip()
            if found != latest and step_of(found) != step + 1:
                return f"mixed: latest is {latest!r} and {name} is {found!r}"
        if step and read(directory, f"step-{step}/shard-{rank}") != latest.ljust(_SHARD):
            return f"mixed: latest is {latest!r}, without its shard-{rank}"
        if step and latest not in read(directory, f"log-{rank}").split():
            return f"mixed: latest is {latest!r}, which log-{rank} lacks"
    old = [number for number in steps_in(directory) if number < step - _KEPT]
    if any(os.listdir(f"{directory}/step-{number}") for number in old):
        return f"removed: latest is {latest!r}, beside steps {sorted(old)}"
    return ""


def write(name, text, mtime=None):
    with open(temporary := f"{os.environ['TMPDIR']}/checkpoint", "w") as file:
        file.write(text)
    if mtime:
        os.utime(temporary, (mtime, mtime))
    os.rename(temporary, name)


class Rank:
    def __init__(self, name, run, dest):
        self._name, self._run, self._dest = name, run, dest
        self._rank, self._ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_JOB_NUM_NODES"])
        self._home, self._meetings = os.path.expanduser("~"), 0
        self._in_place = f"{self._home}/in-place/{name}/{run}"

    def _report(self, what, *details):
        with open(f"{self._home}/ledger/{self._name}", "a") as ledger:
            ledger.write(" ".join([what, self._run, os.environ["SLURMD_NODENAME"], *details]) + "\n")

    def _meet(self):
        self._meetings += 1
        deadline = time.monotonic() + _PATIENCE
        with open(path := f"{self._home}/meetings/{self._run}.{self._meetings}", "a") as file:
            file.write(".")
        while os.path.getsize(path) < self._ranks:
            if time.monotonic() > deadline:
                sys.exit("a rank has gone")
            time.sleep(0.03)

    def _edit_dest(self):
        """As the user might, from the login host. --resume has brought this file to PATH too."""
        with contextlib.suppress(OSError):
            with open(f"{self._dest}/settings", "a") as file:
                file.write(f"{self._run}\n")
            self._report("edited", "settings")

    def work(self, seconds):
        # The node crashed under this job, so what was resumed has gone, as it should.
        if os.path.exists(f"{os.environ['LOCAL_SCRATCH']}/.scratch-rebooted"):
            self._report("rebooted")
            sys.exit(1)
        os.chdir(f"{os.environ['LOCAL_SCRATCH']}/ckpt")
        latest = read(".", "latest")
        self._report("resumed", latest or "0@", flaw(".", self._ranks))
        self._report("began")
        if not self._rank:
            shutil.copytree(".", self._in_place)
        self._meet()
        shared, own = random.Random(self._name), random.Random(f"{self._name} {self._rank}")
        step, left = step_of(latest), float(seconds)
        if not self._rank:
            self._edit_dest()
        while left > 0:
            step, pause = step + 1, shared.choice([0.1, 0.4, 0.4, 1.5])
            left -= pause + 0.3
            time.sleep(own.uniform(0, 0.4))
            self._checkpoint(step, f"{step}@{self._run}")
            time.sleep(pause if left > 0 else 0)

    def _write(self, name, text, mtime=None):
        write(name, text, mtime)
        with open(f"{self._in_place}/{name}", "w") as file:
            file.write(text)

    def _checkpoint(self, step, stamp):
        for top in ".", self._in_place:
            os.makedirs(f"{top}/step-{step}", exist_ok=True)
        self._write(f"step-{step}/shard-{self._rank}", stamp.ljust(_SHARD))
        self._write(f"optimizer-{self._rank}", stamp)
        # As `cp -p` or an archive can leave it: new contents, with the size and the time of the old.
        self._write(f"best-{self._rank}", stamp.ljust(100), 1_700_000_000 if "0" in self._name else None)
        for top in ".", self._in_place:
            with open(f"{top}/log-{self._rank}", "a") as log:
                log.write(f"{stamp}\n")
        self._meet()
        if not self._rank:
            self._write("latest", stamp)
            self._report("reached", stamp)
        self._meet()
        for old in steps_in("."):
            if old <= step - _KEPT:
                shutil.rmtree(f"step-{old}")
                if not self._rank:
                    shutil.rmtree(f"{self._in_place}/step-{old}")

    def verify(self):
        if os.path.isfile(dest := self._dest):
            os.mkdir(dest := f"{os.environ['TMPDIR']}/unpacked")
            subprocess.run(["tar", "-xf", self._dest, "-C", dest], check=True)
        ours, theirs = read(f"{os.environ['LOCAL_SCRATCH']}/ckpt", "latest"), read(dest, "latest")
        why = flaw(dest, self._ranks)
        self._report("verified", ours, why if theirs == ours else f"DEST's latest is {theirs!r}")


if __name__ == "__main__":
    getattr(Rank(*sys.argv[2:5]), sys.argv[1])(*sys.argv[5:])
