"""What happens to the nodes while the jobs run: the timer's sweeps, faults, and the watch for harm."""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.rigs.cluster import USERS

# What the timer's unit runs.
SWEEP = "python -I -m slurm_scratch.jobs.sweep"
_FIND_SWEEPS = "pgrep -af '^[^ ]*python[^ ]* -I -m slurm_scratch[.](jobs[.]sweep|[a-z]+[.]rescue)'"
_RESTART_SLURMD = """
pid=$(cat /run/slurmd.pid) && kill "$pid" || exit
while grep -qsE '^State:\\s+[^Z]' "/proc/$pid/status"; do sleep 0.05; done
slurmd </dev/null &>/dev/null
"""
# Root finds the topmost directories of each user, wherever they are, and then the other two try them.
_TRY_OTHERS_DIRECTORIES = """
find /local -ignore_readdir_race -type d ! -uid 0 -printf '%U %p\\n' -prune >/run/owned
for uid in {uids}; do
  setpriv --reuid=$uid --regid=$uid --init-groups bash -c '
    while read -r owner path; do
      ((owner != UID)) || continue
      if [[ -r $path || -x $path ]]; then echo "open $path"; else echo shut; fi
    done' </run/owned
done
"""


class Nodes:
    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self._stop = threading.Event()
        self.events = Counter()
        self.drains = []
        self.exposed = set()

    @contextlib.contextmanager
    def troubled(self):
        # With the mean seconds between two of each.
        chores = {self._sweep: 5, self._kill_sweep: 0.7, self._restart_slurmd: 20, self.watch: 4}
        with ThreadPoolExecutor(len(chores)) as pool:
            loops = [pool.submit(self._repeat, *chore) for chore in chores.items()]
            try:
                yield
            finally:
                self._stop.set()
        for loop in loops:
            loop.result()

    def _repeat(self, chore, mean):
        rng = random.Random(f"{self._seed} {chore.__name__}")
        while not self._stop.wait(rng.uniform(0, 2 * mean)):
            chore(rng.choice(self._cluster.nodes), rng)

    def _sweep(self, node, _):
        self._cluster.on(node, f"setsid -f {SWEEP} </dev/null &>/dev/null")
        self.events["timer sweeps"] += 1

    def _kill_sweep(self, _, rng):
        """On any node: the login host sees the processes of the cluster, and no others."""
        if found := self._cluster.on("login", _FIND_SWEEPS, check=False).stdout.splitlines():
            pid, _, command = rng.choice(found).partition(" ")
            if not self._cluster.on("login", f"kill -KILL {pid}", check=False).returncode:
                self.events["sweeps killed" if "jobs.sweep" in command else "rescues killed"] += 1

    def _restart_slurmd(self, node, _):
        self._cluster.on(node, _RESTART_SLURMD)
        self.events["slurmd restarts"] += 1

    def watch(self, node, _=None):
        if drained := self._cluster.drained():
            self.drains += drained.splitlines()
            for line in drained.splitlines():
                self._cluster.on("login", f"scontrol update node={line.split()[0]} state=resume", check=False)
        script = _TRY_OTHERS_DIRECTORIES.format(uids=" ".join(map(str, USERS.values())))
        tries = self._cluster.on(node, script).stdout.splitlines()
        self.exposed.update(f"{node}: {line}" for line in tries if line != "shut")
        self.events["tries at another user's directory"] += len(tries)
