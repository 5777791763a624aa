"""Builds slowfs.c, and mounts it in a test cluster."""

import atexit
import functools
import shutil
import subprocess
from pathlib import Path

from tests.rigs.installed import public_directory

NEEDS = ("cc", "pkg-config", "getfattr")


@functools.cache
def program():
    directory = public_directory("slowfs")
    atexit.register(shutil.rmtree, directory)
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", source, "-o", directory / "slowfs", *flags], check=True)
    return directory / "slowfs"


def mount(name, microseconds=1000, uncached=False):
    """Shell for a `Cluster`'s setup. It shows /home/alice at /`name` on every node."""
    return f"mkdir /{name}; {program()} /home/alice /{name} {microseconds} {'uncached' * uncached}\n"


def at_dest(*traits):
    """Shell for the `as_root` of a `Site`'s script. It shows ~/server at ~/d."""
    made = "mkdir -p /mnt/home/{server,d}; chown 65534 /mnt/home/server"
    return f"{made}; {program()} /mnt/home/server /mnt/home/d 0 {' '.join(traits)}\n"


def bytes_read(cluster, name):
    return int(cluster.on("n1", f"getfattr --only-values -n user.bytes_read /{name}").stdout)
