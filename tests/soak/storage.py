"""A second shared filesystem, which fills and stalls: a tmpfs behind FUSE, with 2 ms for each call."""

from tests.rigs import slowfs
from tests.rigs.cluster import USERS

MOUNT = "/project"
BACKING = "/project-disk"
SERVER = f"$(pgrep --full '^[^ ]*/slowfs {BACKING} ')"


def setup(jobs):
    """Shell for a `Cluster`'s setup."""
    lines = [
        f"mkdir {MOUNT} {BACKING}",
        f"mount -t tmpfs -o mode=755,size={64 + jobs // 2}M tmpfs {BACKING}",
    ]
    lines += [f"install -d -o {uid} -g {uid} {BACKING}/{user}" for user, uid in USERS.items()]
    return "\n".join([*lines, f"{slowfs.program()} {BACKING} {MOUNT} 2000"])


def from_outside(cluster, dest):
    return cluster.from_outside(dest.replace(MOUNT, BACKING, 1))


class Storage:
    """`pause` takes seconds, and returns early when the soak ends."""

    def __init__(self, cluster, pause, events):
        self._cluster, self._pause, self._events = cluster, pause, events

    def fill(self, _, rng):
        free = f"$(df --output=avail -B1 {BACKING} | tail -1)"
        # A job may take some of the space between the two commands.
        fill = f"fallocate -l {free} {BACKING}/filler || cat /dev/zero >{BACKING}/filler || :"
        self._for_a_while("DEST filled", fill, f"rm {BACKING}/filler", rng.uniform(2, 8))

    def stall(self, _, rng):
        self._for_a_while("DEST stalled", f"kill -STOP {SERVER}", f"kill -CONT {SERVER}", rng.uniform(2, 12))

    def _for_a_while(self, event, do, undo, seconds):
        self._cluster.on("login", do)
        self._events[event] += 1
        self._pause(seconds)
        self._cluster.on("login", undo)
