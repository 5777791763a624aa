"""Runs one job script again and again, and ends each job at a random moment and in a random way."""

import random
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from slurm_scratch import layout
from tests.rigs.cluster import Job, wait_until
from tests.rigs.installed import CACHE

HERE = Path(__file__).parent
BIN = CACHE / "torch/bin"
PYTHON = "python -IS $HOME/preload.py"
SEEDS, KILLS = range(5), 10
WAYS = ("everything", "agent", "caller", "scancel")
# What the next job finds: a rescue that may still be running, one that has ended, or one that cannot be
# committed, as a node seems to have crashed.
RESCUES = ("not awaited", "awaited", "awaited", "crashed")


@dataclass
class Killed:
    job: Job
    way: str
    # Whether --every had saved some progress of this job's before the kill.
    had_saved: bool
    rescue: str

    def __str__(self):
        return (
            f"job {self.job.id}: {self.way}, {'after' if self.had_saved else 'before'} a save, {self.rescue}"
        )


class Killer:
    """Each program has a user of its own, with `modules` preloaded on `nodes`."""

    def __init__(self, cluster, user, nodes, modules):
        self.cluster, self.user, self.nodes, self.home = cluster, user, nodes, cluster.home(user)
        for name in "preload.py", "train.py", "workflow.sh":
            shutil.copy(HERE / name, self.home)
        serve = f"setpriv --reuid {user} --regid {user} --init-groups env HOME=/home/{user} OMP_NUM_THREADS=1"
        serve += f" GLOO_SOCKET_IFNAME=eth0 {BIN}/python /home/{user}/preload.py --serve {' '.join(modules)}"
        self._servers = [cluster.on(node, serve).stdout.strip() for node in nodes]

    def submit(self, script):
        options = f"--nodes={len(self.nodes)}", f"--nodelist={','.join(self.nodes)}"
        return self.cluster.submit(script, *options, user=self.user)

    def finish(self, script):
        """A job that is left to end by itself. Returns its output."""
        job = self.submit(script)
        (self.home / f"end-{job.id}").touch()
        assert job.wait() == "COMPLETED", job.output
        return job.output

    def kills(self, seed, script, dest, progress):
        """Yields each job once it has ended. `progress` gives a value that changes with a save to `dest`."""
        rng = random.Random(seed)
        ways = [WAYS[(seed * KILLS + number) % len(WAYS)] for number in range(KILLS)]
        rng.shuffle(ways)
        for number, way in enumerate(ways):
            # The first job saves, so that each later one has something to resume from.
            awaits_save = not number or rng.random() < 0.75
            job = self.submit(script.replace("scratch run", rng.choice(["", "exec "]) + "scratch run"))
            if awaits_save:
                self._await_save(job, progress)
            else:
                wait_until(lambda job=job: self._pids("staging[.]agent") or job.output, "the job to start")
            time.sleep(rng.uniform(0, 1.5))
            caller = wait_until(lambda job=job: self._caller(job), "scratch run")
            if (rescue := rng.choice(RESCUES)) == "crashed":
                self._feign_crash(job, rng.choice(self.nodes))
            self._kill(job, way, caller, rng)
            job.wait()
            if rescue != "not awaited":
                self._await_rescue(job)
            if rescue == "awaited":
                assert not (dest / f"rescued-{job.id}.0").exists(), f"it was not committed:\n{job.output}"
            print(killed := Killed(job, way, awaits_save, rescue), flush=True)
            assert "BAD RESUME" not in job.output, job.output
            yield killed

    def _await_save(self, job, progress):
        # Once COMMAND has started, a change at DEST is no longer the promotion of a rescue.
        wait_until(lambda: any(word in job.output for word in ("loaded", "resumed round", "BAD")), "COMMAND")
        before = progress()
        try:
            wait_until(lambda: progress() != before or "BAD RESUME" in job.output, "a save", 60)
        except AssertionError as error:
            raise AssertionError(f"{error}; the job printed:\n{job.output}") from None

    def _pids(self, pattern, nodes=None):
        found = [pid for node in nodes or self.nodes for pid in self.cluster.pids(node, pattern, self.user)]
        return [pid for pid in found if pid not in self._servers]

    def _caller(self, job):
        pids = self._pids("bin/scratch run", self.nodes[:1])
        assert pids or not job.output, f"the job ended before it was killed:\n{job.output}"
        return pids

    def _kill(self, job, way, caller, rng):
        if way == "scancel":
            self.cluster.shell(f"scancel {job.id}", self.user)
        elif way == "caller":
            self.cluster.kill("KILL", caller)
        elif way == "everything":
            self.cluster.kill("STOP", self._pids("."))  # So that none starts another after the next listing.
            self.cluster.kill_at_once(self._pids("."))
        else:
            node = rng.choice(self.nodes)
            agent = wait_until(lambda: self._pids("^[^ ]*python[^ ]* -I .*staging.agent", [node]), "an agent")
            self.cluster.kill("KILL", agent)
            time.sleep(rng.uniform(0, 1.5))  # COMMAND and the other node go on.
            (self.home / f"end-{job.id}").touch()

    def _feign_crash(self, job, node):
        """Its note is made to be of another boot. A real crash would end the preloaded programs too."""
        notes = f"/local/scratch/{self.user}/{job.id}/{layout.NOTES}/*.json"
        rewrite = f'sed -i "s/$(</proc/sys/kernel/random/boot_id)/another/" {notes}'
        wait_until(lambda: not self.cluster.on(node, rewrite, check=False).returncode, "the note")

    def _await_rescue(self, job):
        places = f"scratch/{self.user}/{job.id}", f".slurm-scratch/parked/{job.id}.*"
        disks = [self.cluster.local(node) for node in self.nodes]
        wait_until(lambda: not any(any(disk.glob(place)) for disk in disks for place in places), "rescues")
