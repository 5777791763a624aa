"""Drives the `cluster` script: a real Slurm with the package installed."""

import itertools
import os
import re
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.rigs import slowfs
from tests.rigs.installed import environment, public_directory

SCRIPT = Path(__file__).with_name("cluster")
NEEDS = ("root", "slurmctld", "slurmd", "munged", "ip")
USERS = {"alice": 61001, "bob": 61002, "first.last@corp.example": 1843201107}
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
# srun can return before the controller has freed its step's CPUs. The next srun then says that it waited.
WAITED = re.compile(
    r"^srun: (Job \d+ step creation temporarily disabled|Step created for ).*\n", re.MULTILINE
)


def wait_until(condition, what, timeout=90):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


class Cluster:
    """Use as a context manager. `config` is config.yaml, `conf` is extra slurm.conf lines, and `setup` is
    shell that runs as root after `scratch install`. `bin` is where `scratch` is, if not in a new install
    of the wheel. With `caching`, each node sees /home through a mount of its own, which caches as an NFS
    client does. See the script for `local`, `rate`, `fast`, `flow` and `node`."""

    def __init__(
        self,
        nodes=2,
        *,
        hooks=True,
        config="",
        conf="",
        setup="",
        local="dir",
        rate="",
        fast="",
        flow="",
        node="",
        bin=None,
        caching=False,
    ):
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.bin = bin or Path(os.environ.get("SCRATCH_TEST_BIN") or environment() / "bin")
        self.dir = public_directory("cluster")
        self._scripts = itertools.count()
        include = "Include /etc/slurm-scratch/slurm.conf\n" if hooks else ""
        (self.dir / "extra.conf").write_text(f"{include}{conf}\n")
        (self.dir / "config.yaml").write_text(config)
        steps = ["#!/bin/bash", "set -e", "scratch install" if hooks else "mkdir -p /etc/slurm-scratch"]
        steps += [f"cat {self.dir}/config.yaml >/etc/slurm-scratch/config.yaml"] if config else []
        (self.dir / "setup").write_text("\n".join([*steps, setup, ""]))
        (self.dir / "setup").chmod(0o755)
        self._env = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "CLUSTER_DIR": str(self.dir),
            "CLUSTER_CONF": str(self.dir / "extra.conf"),
            "CLUSTER_SETUP": str(self.dir / "setup"),
            "CLUSTER_PATH": str(self.bin),
            "CLUSTER_LOCAL": local,
            "CLUSTER_RATE": rate,
            "CLUSTER_FAST": fast,
            "CLUSTER_FLOW": flow,
            "CLUSTER_NODE": node,
        }
        if caching:
            # A crash kills the node's daemon, and leaves its mount behind.
            client = "grep -q ' /home fuse' /proc/mounts && umount --lazy /home\n"
            client += f"{slowfs.program()} /home /home 0 nfs"
            (self.dir / "mount-home").write_text(f"#!/bin/bash\n{client}\n")
            (self.dir / "mount-home").chmod(0o755)
            self._env["CLUSTER_CLIENT"] = str(self.dir / "mount-home")

    def __enter__(self):
        try:
            self._call("up", str(len(self.nodes)))
        except BaseException:
            self._call("down")
            raise
        return self

    def __exit__(self, *_):
        self._call("down", timeout=600)

    def _call(self, *arguments, check=True, timeout=200, stdin=""):
        done = subprocess.run(
            [SCRIPT, *arguments],
            env=self._env,
            input=stdin,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout,
            check=False,
        )
        assert not (check and done.returncode), f"{arguments}: {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def on(self, node, script, **options):
        """Run shell as root on a node, or on 'login'. Takes check, timeout and stdin."""
        return self._call("on", node, "bash", "-c", script, **options)

    def shell(self, script, user="alice", **options):
        """Run shell as a user on the login host, in their home. Takes check, timeout and stdin."""
        return self._call("as", user, "bash", "-c", script, **options)

    def home(self, user="alice"):
        """A user's shared home, as seen from outside the cluster."""
        return self.dir / "home" / user

    def give(self, path, user="alice"):
        """Hand a tree that was made from outside to a user."""
        subprocess.run(["chown", "-hR", f"{USERS[user]}:{USERS[user]}", path], check=True)

    def local(self, node):
        """A node's /local, as seen from outside the cluster."""
        inner_pid = (self.dir / node / "pid").read_text().strip()
        return self.from_outside(f"/proc/{inner_pid}/root/local")

    def from_outside(self, path):
        """A path of the login host's."""
        return Path(f"/proc/{(self.dir / 'init.pid').read_text().strip()}/root{path}")

    def submit(self, script, *options, user="alice"):
        """sbatch a bash script."""
        path = self.home(user) / f"job{next(self._scripts)}.sh"
        path.write_text(f"#!/bin/bash\n{script}\n", errors="surrogateescape")
        path.chmod(0o755)
        sbatch = ["sbatch", "--parsable", "--open-mode=append", *options, path.name]
        return Job(self, self._call("as", user, *sbatch).stdout.strip(), user)

    def run(self, script, *options, user="alice", timeout=120):
        """Run a script under `set -euo pipefail` as a job that must succeed, and return its output."""
        job = self.submit(f"set -euo pipefail\n{script}", *options, user=user)
        assert job.wait(timeout) == "COMPLETED", job.output
        return job.output

    def drained(self):
        """Nodes that are drained or down, with the reasons; empty if there is none."""
        return self.on("login", "sinfo --noheader --list-reasons --format='%N %E'").stdout.strip()

    def sent(self, interface):
        """The bytes that all nodes have sent on an interface."""
        script = f"awk -F'[: ]+' '$2 == \"{interface}\" {{ print $11 }}' /proc/net/dev"
        return sum(int(self.on(node, script).stdout) for node in self.nodes)

    def crash(self, node):
        self._call("crash", node)

    def boot(self, node):
        self._call("boot", node)

    def revive(self, node):
        self._call("revive", node)

    def pids(self, node, pattern=".", user="alice"):
        """A user's processes on a node whose command lines match. Nothing outside the cluster is visible."""
        script = f"pgrep --ns $$ --nslist uts --euid {user} --full {shlex.quote(pattern)} | grep -vx $$"
        return self.on(node, script, check=False).stdout.split()

    def kill(self, signal, pids):
        assert pids
        self.on("login", f"kill -{signal} {' '.join(pids)}", check=False)

    def kill_at_once(self, pids):
        """SIGKILL these processes so that none of them sees another die.

        The youngest go first: once the batch shell has died, Slurm sends SIGCONT and SIGTERM to the rest."""
        self.kill("STOP", pids)
        listing = self.on("login", f"ps -o pid= --sort=-start_time,-pid -p {','.join(pids)}")
        self.kill("KILL", listing.stdout.split())

    def processes(self, user="alice"):
        """The command lines of a user's live processes, on all nodes."""
        listing = self.on("login", f"ps -ww -u {USERS[user]} -o stat=,args=", check=False).stdout
        return [line.split(None, 1)[1] for line in listing.splitlines() if not line.startswith("Z")]


@dataclass
class Job:
    cluster: Cluster
    id: str
    user: str

    def field(self, name):
        """A field of `scontrol show job`, such as JobState, ExitCode or Restarts."""
        words = self.cluster.on("login", f"scontrol show job {self.id}").stdout.split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    @property
    def output(self):
        """For an array, that of all its tasks. srun's lines about waiting for a step are left out."""
        home = self.cluster.home(self.user)
        paths = [*home.glob(f"slurm-{self.id}.out"), *sorted(home.glob(f"slurm-{self.id}_*.out"))]
        return WAITED.sub("", "".join(os.fsdecode(path.read_bytes()) for path in paths))

    def wait_for(self, text, timeout=90):
        """Wait until the job has printed `text`."""
        try:
            wait_until(lambda: text in self.output, repr(text), timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}; the job printed:\n{self.output}") from None

    def restart(self):
        """Once a requeued job is pending, start it without Slurm's pause of two minutes."""
        wait_until(lambda: self.field("JobState") == "PENDING", "the requeue")
        # slurmd forgets ended jobs at most once in two seconds, and runs no Prolog for one that it remembers.
        time.sleep(2)
        self.cluster.on("login", f"scontrol update job={self.id} StartTime=now")

    def wait(self, timeout=120):
        """Wait until the job and its epilogs have ended, and return its state."""
        squeue = f"squeue --noheader --states=all --jobs={self.id} --format=%T"

        def ended():
            states = self.cluster.on("login", squeue).stdout.split()
            return ENDED.issuperset(states) and max(states, key=lambda state: state != "COMPLETED")

        try:
            return wait_until(ended, f"job {self.id} to end", timeout)
        except AssertionError as error:
            report = f"{error} {self.cluster.drained()}; it printed:\n{self.output}"
            # Left to run, it would fail the later tests of this cluster too.
            self.cluster.on("login", f"scancel {self.id}", check=False)
            raise AssertionError(report) from None
