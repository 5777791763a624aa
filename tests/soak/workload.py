"""Feeds the planned jobs to the cluster, and gives each its fate."""

import random
import shlex
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.rigs import trees
from tests.rigs.cluster import ENDED, USERS
from tests.soak.plan import Planned

_IN_QUEUE = 12
_VICTIMS = {"kill agent": "slurm_scratch[.]staging[.]agent", "kill caller": "bin/scratch (run|stage-)"}
_VICTIMS["kill both"] = "|".join(_VICTIMS.values())


@dataclass
class Submitted:
    plan: Planned
    id: str
    state: str = "PENDING"
    strike_at: float | None = None
    struck: bool = False
    # A requeued job waits out Slurm's pause of two minutes.
    paused: bool = False

    @property
    def should_complete(self):
        return not self.struck or self.plan.fate == "requeue"


def furnish_homes(cluster, seed):
    rng = random.Random(seed)
    for user in USERS:
        home = cluster.home(user)
        data = {"large": rng.randbytes(1 << 20)} | {f"small/{n}": rng.randbytes(3000) for n in range(20)}
        trees.write(home / "data", data)
        for name in ("ledger", "results", "logs"):
            (home / name).mkdir()
        shutil.copy(Path(__file__).with_name("job.sh"), home)
        cluster.give(home, user)


class Workload:
    def __init__(self, cluster, seed):
        self._cluster, self._rng = cluster, random.Random(seed)
        self.jobs = []
        self.events = Counter()

    def submit(self, plan):
        sbatch = ["sbatch", "--parsable", "--requeue", "--open-mode=append", f"--output=logs/{plan.name}"]
        command = shlex.join([*sbatch, f"--nodes={plan.nodes}", "job.sh", *plan.arguments()])
        self.jobs.append(Submitted(plan, self._cluster.shell(command, plan.user).stdout.strip()))

    def unfinished(self):
        return [job for job in self.jobs if job.state not in ENDED]

    def run(self, plans, deadline):
        """Returns when these jobs have ended. Any that were submitted before may still be running."""
        waiting, earlier = list(plans)[::-1], len(self.jobs)
        while waiting or any(job.state not in ENDED for job in self.jobs[earlier:]):
            while waiting and sum(not job.paused for job in self.unfinished()) < _IN_QUEUE:
                self.submit(waiting.pop())
                if len(self.jobs) % 100 == 0:
                    print(f"{len(self.jobs)} jobs submitted", flush=True)
            self._tend(deadline)

    def finish(self, deadline):
        for user in USERS:
            (self._cluster.home(user) / "stop").touch()
        while self.unfinished():
            self._tend(deadline)

    def _tend(self, deadline):
        time.sleep(0.2)
        jobs = {job.id: job for job in self.unfinished()}
        if time.monotonic() > deadline:
            raise TimeoutError(f"out of time, with these in the queue:\n{self._root('squeue').stdout}")
        listing = self._root(f"squeue --noheader --states=all --jobs={','.join(jobs)} --format='%i %T %r'")
        for line in listing.stdout.splitlines():
            job_id, state, reason = line.split(None, 2)
            job = jobs[job_id]
            job.state, job.paused = state, reason == "BeginTime"
            if state == "RUNNING" and job.plan.fate != "none" and not job.struck:
                self._strike_when_due(job)
            elif state == "PENDING" and "held" in reason.lower():
                self.events[f"held by Slurm ({reason})"] += 1
                self._root(f"scontrol release {job.id}")

    def _strike_when_due(self, job):
        plan = job.plan
        if job.strike_at is None:
            ledger = self._cluster.home(plan.user) / "ledger" / plan.name
            if not plan.at_work or (ledger.exists() and "began" in ledger.read_text()):
                job.strike_at = time.monotonic() + plan.delay
        elif time.monotonic() >= job.strike_at:
            if plan.fate == "cancel":
                job.struck = not self._root(f"scancel {job.id}").returncode
            elif plan.fate == "requeue":
                job.struck = not self._root(f"scontrol requeue {job.id}").returncode
            else:
                job.struck = self._kill(job)
            self.events[plan.fate] += job.struck

    def _kill(self, job):
        script = f"""
            for pid in $(pgrep --euid {USERS[job.plan.user]} --full '{_VICTIMS[job.plan.fate]}'); do
              ! grep -qszx SLURM_JOB_ID={job.id} /proc/$pid/environ || echo $pid
            done
        """
        pids = self._root(script).stdout.split()
        if pids and job.plan.fate != "kill both":
            pids = [self._rng.choice(pids)]
        return bool(pids) and not self._root(f"kill -KILL {' '.join(pids)}").returncode

    def _root(self, script):
        return self._cluster.on("login", script, check=False)
