"""Changes to a directory, one system call each, so that every state in between is known.

As a program, `steps.py DIRECTORY` is a node's task. It copies the directory that it starts in to
DIRECTORY/seen-RANK, then does its own lines of DIRECTORY/plan in their turn, adding a byte to DIRECTORY/done.
"""

import json
import mmap
import os
import subprocess
import sys
import time


def do(top, what, name, *more):
    path = os.path.join(top, name)
    if what == "create":
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    elif what in ("append", "rewrite", "rewrite unseen", "map"):
        _write(path, what, more[0].encode() * more[1])
    elif what in ("rename", "link"):
        getattr(os, what)(path, os.path.join(top, more[0]))
    elif what == "symlink":
        os.symlink(more[0], path)
    elif what == "mkdir":
        os.makedirs(path, exist_ok=True)
    elif what == "sleep":
        time.sleep(0 if top != "." else more[0])
    else:
        getattr(os, what)(path, *more)


def _write(path, what, data):
    before = os.stat(path)
    with open(path, "r+b", buffering=0) as file:
        if what == "map":
            with mmap.mmap(file.fileno(), 0) as array:
                array[0] = (array[0] + 1) % 128
        else:
            os.pwrite(file.fileno(), data, before.st_size if what == "append" else 0)
    if what == "rewrite unseen":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def main(directory):
    rank = int(os.environ["SLURM_PROCID"])
    subprocess.run(["cp", "-a", ".", f"{directory}/copy-{rank}"], check=True)
    os.rename(f"{directory}/copy-{rank}", f"{directory}/seen-{rank}")
    with open(f"{directory}/plan") as plan, open(f"{directory}/done", "ab", buffering=0) as done:
        for turn in range(sys.maxsize):
            line = plan.readline()
            while not line.endswith("\n") or os.fstat(done.fileno()).st_size < turn:
                time.sleep(0.005)
                line += "" if line.endswith("\n") else plan.readline()
            owner, *step = json.loads(line)
            if step[0] == "exit":
                sys.exit(step[1])
            if owner == rank:
                do(".", *step)
                done.write(b".")


if __name__ == "__main__":
    main(sys.argv[1])
