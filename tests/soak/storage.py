"""A second shared filesystem, which fills and stalls: a tmpfs that the nodes reach through FUSE."""

from collections import Counter
from pathlib import Path

from tests.rigs import slowfs
from tests.rigs.cluster import USERS

MOUNT = "/project"
_BACKING = "/project-disk"
_SERVER = f"$(pgrep --full '^[^ ]*/slowfs {_BACKING} ')"


def setup(jobs):
    """Shell for a `Cluster`'s setup."""
    lines = [
        f"mkdir {MOUNT} {_BACKING}",
        f"mount -t tmpfs -o mode=755,size={64 + jobs // 2}M tmpfs {_BACKING}",
    ]
    lines += [f"install -d -o {uid} -g {uid} {_BACKING}/{user}" for user, uid in USERS.items()]
    return "\n".join([*lines, f"{slowfs.program()} {_BACKING} {MOUNT} 0"])


def from_outside(cluster, dest):
    init = (cluster.dir / "init.pid").read_text().strip()
    return Path(f"/proc/{init}/root{dest.replace(MOUNT, _BACKING, 1)}")


class Storage:
    """`pause` takes seconds, and returns early when the soak ends."""

    def __init__(self, cluster, pause):
        self._cluster, self._pause = cluster, pause
        self.events = Counter()

    def fill(self, _, rng):
        free = f"$(df --output=avail -B1 {_BACKING} | tail -1)"
        # A job may take some of the space between the two commands.
        fill = f"fallocate -l {free} {_BACKING}/filler || cat /dev/zero >{_BACKING}/filler || :"
        self._for_a_while("DEST filled", fill, f"rm {_BACKING}/filler", rng.uniform(2, 8))

    def stall(self, _, rng):
        self._for_a_while(
            "DEST stalled", f"kill -STOP {_SERVER}", f"kill -CONT {_SERVER}", rng.uniform(2, 12)
        )

    def _for_a_while(self, event, do, undo, seconds):
        self._cluster.on("login", do)
        self.events[event] += 1
        self._pause(seconds)
        self._cluster.on("login", undo)
