"""What happens to the nodes while the jobs run: the timer's sweeps, faults, and the watch for harm."""

import contextlib
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.rigs.cluster import USERS
from tests.rigs.node import Node
from tests.soak.plan import GROUP
from tests.soak.storage import Storage

# What the timer's unit runs.
SWEEP = "python -I -m slurm_scratch.jobs.sweep"
_FIND_SWEEPS = "pgrep -af '^[^ ]*python[^ ]* -I -m slurm_scratch[.](jobs[.]sweep|[a-z.]+[.]rescue)'"
_CONTROLLER = "10.77.0.254/32"
# What Slurm says of a node that the soak has crashed or cut off.
_OUR_DOING = re.compile("Not responding|Node unexpectedly re")
_RESTART_SLURMD = """
pid=$(cat /run/slurmd.pid) && kill "$pid" || exit
while grep -qsE '^State:\\s+[^Z]' "/proc/$pid/status"; do sleep 0.05; done
slurmd </dev/null &>/dev/null
"""
# Root finds the topmost directories of each user, wherever they are, and then the other two try them.
# Of shared cache entries it is each entry that must be shut, and only to those outside the group.
_TRY_OTHERS_DIRECTORIES = """
find /local -ignore_readdir_race -type d ! -uid 0 ! -regex '/local/cache/[.]groups/[^/]*' \\
  -printf '%U %p\\n' -prune >/run/owned
for uid in {uids}; do
  setpriv --reuid=$uid --regid=$uid --init-groups bash -c '
    while read -r owner path; do
      ((owner != UID)) || continue
      [[ $path != /local/cache/.groups/* || " $(id -Gn) " != *" {group} "* ]] || continue
      if [[ -r $path || -x $path ]]; then echo "open $path"; else echo shut; fi
    done' </run/owned
done
"""


class Nodes:
    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self._stop = threading.Event()
        self.events = Counter()
        self._storage = Storage(cluster, self._stop.wait, self.events)
        # Held while a node is down, and by whatever a crash would spoil.
        self._up = {node: threading.Lock() for node in cluster.nodes}
        self._one_outage = threading.Lock()
        self.drains = []
        self.exposed = set()
        self.crashed_jobs = set()

    def troubled(self):
        # With the mean seconds between two of each.
        chores = {self._sweep: 5, self._kill_sweep: 0.7, self._restart_slurmd: 20, self.watch: 4}
        chores |= {self._crash: 30, self._cut_off: 40, self._storage.fill: 25, self._storage.stall: 25}
        return self._doing(chores)

    def watched(self, slowness=1):
        """No faults, but a node may still be drained for an earlier one."""
        return self._doing({self._sweep: 5 * slowness, self.watch: 2 * slowness})

    @contextlib.contextmanager
    def _doing(self, chores):
        self._stop.clear()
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
        with self._up[node]:
            self._cluster.on(node, f"setsid -f {SWEEP} </dev/null &>/dev/null")
        self.events["timer sweeps"] += 1

    def _kill_sweep(self, _, rng):
        """On any node: the login host sees the processes of the cluster, and no others."""
        if found := self._cluster.on("login", _FIND_SWEEPS, check=False).stdout.splitlines():
            pid, _, command = rng.choice(found).partition(" ")
            if not self._cluster.on("login", f"kill -KILL {pid}", check=False).returncode:
                self.events["sweeps killed" if "jobs.sweep" in command else "rescues killed"] += 1

    def _restart_slurmd(self, node, _):
        with self._one_outage, self._up[node]:
            self._cluster.on(node, _RESTART_SLURMD)
        self.events["slurmd restarts"] += 1

    def _crash(self, node, rng):
        with self._one_outage, self._up[node]:
            if self._stop.is_set():
                return
            self.keep_syslog(node)
            self._cluster.crash(node)
            jobs = self._cluster.on("login", f"squeue --noheader --nodelist={node} --format=%i", check=False)
            self.crashed_jobs.update(jobs.stdout.split())
            self._stop.wait(rng.uniform(0, 6))
            self._cluster.boot(node)
            Node(self._cluster, node)
        self.events["nodes crashed and booted"] += 1

    def _cut_off(self, node, rng):
        """Its jobs run on, and still reach DEST and the other nodes. Slurm may give up on it meanwhile."""
        with self._one_outage:
            if self._stop.is_set():
                return
            self._cluster.on(node, f"ip route add unreachable {_CONTROLLER}")
            self._stop.wait(rng.uniform(5, 35))
            self.events["nodes cut off until Slurm gave up"] += f"{node} Not resp" in self._cluster.drained()
            self._cluster.on(node, f"ip route del unreachable {_CONTROLLER}")
        self.events["nodes cut off"] += 1

    def keep_syslog(self, node):
        with open(self._cluster.dir / node / "syslog", "a", errors="surrogateescape") as kept:
            kept.write(self._cluster.on(node, "cat /run/syslog").stdout)

    def _slurms_own(self, drain):
        """The cause, if no hook had a part in it. Both follow a requeue from a node that has failed."""
        if "Duplicate jobid" in drain:
            return "old step still there"
        log = self._cluster.dir / drain.split()[0] / "slurmd.log"
        said = log.read_text(errors="replace") if log.exists() else ""
        is_skipped = "REQUEST_LAUNCH_PROLOG notification failed" in said and "prolog failed" not in said
        return "prolog skipped" if is_skipped and "Prolog error" in drain else ""

    def watch(self, node, _=None):
        for line in self._cluster.drained().splitlines():
            if not _OUR_DOING.search(line):
                if cause := self._slurms_own(line):
                    self.events[f"nodes drained by Slurm ({cause})"] += 1
                else:
                    self.drains.append(line)
                self._cluster.on("login", f"scontrol update node={line.split()[0]} state=resume", check=False)
        script = _TRY_OTHERS_DIRECTORIES.format(uids=" ".join(map(str, USERS.values())), group=GROUP)
        with self._up[node]:
            tries = self._cluster.on(node, script).stdout.splitlines()
        self.exposed.update(f"{node}: {line}" for line in tries if line != "shut")
        self.events["tries at another user's directory"] += len(tries)
