"""Feeds the planned jobs to the cluster, and gives each its fate."""

import math
import random
import shlex
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.rigs import trees
from tests.rigs.cluster import ENDED, USERS
from tests.soak import storage
from tests.soak.plan import GROUP, MEMBERS, Planned

_VICTIMS = {"kill agent": "slurm_scratch[.]staging[.]agent", "kill caller": "bin/scratch (run|stage-)"}
_VICTIMS["kill both"] = _VICTIMS["kill saving"] = "|".join(_VICTIMS.values())
# srun can wait for ever for a task whose node has rebooted.
_MINUTES = 8
# With --requeue, a job's first attempt is warned so many seconds after its start.
_WARNED_AFTER = 12
_GID = 61100
# DEST is held still from the first sight of an upload until the kill. `read` pauses without a fork.
_KILL_SAVING = """
exec 3<> <(:)
saves='{dest}/.scratch-saves*/run-*/*'
until compgen -G "$saves/tree/*" || compgen -G "$saves/pack-*" || compgen -G '{dest}/.scratch-tmp*'; do
  ((SECONDS < 15)) || exit 1
  read -rt 0.005 -u 3
done
kill -STOP $server; kill -KILL $({victims}); status=$?; kill -CONT $server; exit $status
"""


@dataclass
class Submitted:
    plan: Planned
    id: str
    state: str = "PENDING"
    strike_at: float | None = None
    struck: bool = False
    # Slurm is pausing after a requeue, or waiting for a node to end the job.
    paused: bool = False

    @property
    def should_complete(self):
        return self.plan.mess != "rival" and (not self.struck or self.plan.fate == "requeue")


def _data(rng):
    return {"large": rng.randbytes(1 << 20)} | {f"small/{n}": rng.randbytes(3000) for n in range(20)}


def furnish_homes(cluster, seed):
    rng, shared = random.Random(seed), f"/home/{GROUP}"
    trees.write(cluster.home(GROUP) / "data", _data(rng))
    cluster.on("login", f"echo {GROUP}:x:{_GID}:{','.join(MEMBERS)} >>/etc/group")
    cluster.on("login", f"chgrp -R {_GID} {shared} && chmod -R g+rX,o= {shared}")
    for user in USERS:
        home = cluster.home(user)
        trees.write(home / "data", _data(rng))
        for name in ("ledger", "results", "logs", "meetings", "in-place"):
            (home / name).mkdir()
        for name in ("job.sh", "train.py"):
            shutil.copy(Path(__file__).with_name(name), home)
        cluster.give(home, user)


class Workload:
    def __init__(self, cluster, seed, in_queue):
        self._cluster, self._rng, self._in_queue = cluster, random.Random(seed), in_queue
        self.jobs, self._sequels = [], []
        self.events = Counter()
        self._watchers = ThreadPoolExecutor(in_queue)

    def submit(self, plan):
        sbatch = ["sbatch", "--parsable", "--requeue", "--open-mode=append", f"--output=logs/{plan.name}"]
        sbatch += [f"--nodelist={plan.only_on}"] * bool(plan.only_on)
        sbatch += [f"--time={_MINUTES}"] * (plan.kind != "resident")
        sbatch += [f"--gres=scratch:{plan.size}"] * bool(plan.size)
        sbatch += [f"--export=ALL,SOAK_GRACE={_MINUTES * 60 - _WARNED_AFTER}s"] * (
            "--requeue" in plan.options
        )
        command = shlex.join([*sbatch, f"--nodes={plan.nodes}", "job.sh", *plan.arguments()])
        self.jobs.append(Submitted(plan, self._cluster.shell(command, plan.user).stdout.strip()))

    def unfinished(self):
        return [job for job in self.jobs if job.state not in ENDED]

    def run(self, plans, count, submit_until, deadline):
        """Returns when the last job has been submitted."""
        count += len(self.jobs)
        while len(self.jobs) < count and time.monotonic() < submit_until:
            if sum(not job.paused for job in self._short_jobs()) >= self._in_queue:
                self._tend(deadline)
                continue
            self.submit(self._sequels.pop() if self._sequels else next(plans))
            if len(self.jobs) % 100 == 0:
                print(f"{len(self.jobs)} jobs submitted", flush=True)

    def _short_jobs(self):
        return [job for job in self.unfinished() if job.plan.kind != "resident"]

    def finish(self, deadline):
        while self._short_jobs():
            self._tend(deadline)
        for user in USERS:
            (self._cluster.home(user) / "stop").touch()
        while self.unfinished():
            self._tend(deadline)

    def use_again(self, plans):
        """One more job for each user, which saves a file to each of these jobs' DESTs."""
        save = """scratch run --out "next:$dest" -- bash -c ': >"$LOCAL_SCRATCH/next/next"'"""
        jobs = [
            self._cluster.submit(f"for dest in {shlex.join(dests)}; do {save}; done", user=user)
            for user in USERS
            if (dests := [plan.dest for plan in plans if plan.user == user])
        ]
        for job in jobs:
            job.wait(600)

    def _tend(self, deadline):
        time.sleep(0.2)
        jobs = {job.id: job for job in self.unfinished()}
        if time.monotonic() > deadline:
            raise TimeoutError(f"out of time, with these in the queue:\n{self._root('squeue').stdout}")
        listing = self._root(f"squeue --noheader --states=all --jobs={','.join(jobs)} --format='%i %T %r'")
        for line in listing.stdout.splitlines():
            job_id, state, reason = line.split(None, 2)
            job = jobs[job_id]
            job.state, job.paused = state, reason == "BeginTime" or state == "COMPLETING"
            if state in ENDED and state != "COMPLETED":
                self._sequels += filter(None, [job.plan.sequel()])
            elif state == "RUNNING" and job.plan.fate != "none" and not job.struck:
                self._strike_when_due(job)
            elif state == "REQUEUE_HOLD" or (state == "PENDING" and "held" in reason.lower()):
                self.events["releases of a job that Slurm held"] += 1
                self._root(f"scontrol release {job.id}")

    def _strike_when_due(self, job):
        plan = job.plan
        if job.strike_at is None and plan.fate == "kill saving":
            job.strike_at = math.inf
            self._watchers.submit(self._kill_saving, job)
        elif job.strike_at is None:
            ledger = self._cluster.home(plan.user) / "ledger" / plan.name
            began = f"began {job.id}." if plan.kind == "train" else "began"
            if not plan.at_work or (ledger.exists() and began in ledger.read_text()):
                job.strike_at = time.monotonic() + plan.delay
        elif time.monotonic() >= job.strike_at:
            if plan.fate == "cancel":
                job.struck = not self._root(f"scancel {job.id}").returncode
            elif plan.fate == "requeue":
                job.struck = not self._root(f"scontrol requeue {job.id}").returncode
            else:
                job.struck = self._kill(job)
            self.events[plan.fate] += job.struck

    def _kill_saving(self, job):
        dest = job.plan.directory.replace(storage.MOUNT, storage.BACKING, 1)
        script = _KILL_SAVING.format(dest=dest, victims=self._find_victims(job))
        job.struck = not self._root(f"server={storage.SERVER}{script}").returncode
        self.events[job.plan.fate] += job.struck

    def _find_victims(self, job):
        return f"""
            for pid in $(pgrep --euid {USERS[job.plan.user]} --full '{_VICTIMS[job.plan.fate]}'); do
              ! grep -qszx SLURM_JOB_ID={job.id} /proc/$pid/environ || echo $pid
            done
        """

    def _kill(self, job):
        pids = self._root(self._find_victims(job)).stdout.split()
        if pids and job.plan.fate != "kill both":
            pids = [self._rng.choice(pids)]
        return bool(pids) and not self._root(f"kill -KILL {' '.join(pids)}").returncode

    def _root(self, script):
        return self._cluster.on("login", script, check=False)
