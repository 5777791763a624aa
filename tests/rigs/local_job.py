"""Attempts of a job on local agents, with no Slurm and no root, any of whose processes can be killed or
frozen at a chosen step. A step is a call that changes DEST."""

import builtins
import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
import traceback

from slurm_scratch.slurm import queue
from slurm_scratch.staging.agents import mailbox
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.launchers import LocalProcesses
from slurm_scratch.staging.files import open_files
from slurm_scratch.staging.run import rescue
from slurm_scratch.staging.run.node import Registration
from slurm_scratch.staging.run.output import Output
from slurm_scratch.staging.stage_out import save
from slurm_scratch.staging.stage_out.attempt import Policy
from slurm_scratch.staging.stage_out.spec import OutputSpec
from tests.rigs import trees

SCRATCH = f"{LocalProcesses.ROOT}/job"
CALLER = "caller"
_CALLS = ("mkdir", "rename", "link", "symlink", "unlink", "rmdir", "pwrite", "utime", "open")


def in_child(work):
    """Returns the pid of a process, in a group of its own, that does `work`."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class LocalJob:
    """`fault` is (who, step, what): the caller or a node; how many steps it takes first; and "kill", "kill
    all" or "freeze". `running` has the restart count of each other job that is running."""

    def __init__(self, top, *, job=7, attempt=0, nodes=2, fault=None, running=(), dest="dest", **policy):
        self.top, self.dest, self.job, self.attempt = top, top / dest, job, attempt
        self.dir = top / f"{job}.{attempt}"
        self.roots = {f"n{number}": self.dir / f"n{number}" for number in range(1, nodes + 1)}
        self.paths = {node: root / "job/out" for node, root in self.roots.items()}
        for root in self.roots.values():
            (root / "job").mkdir(parents=True)
        self._fault, self._running = fault, dict(running)
        self._policy = Policy(**{"is_run": True, "is_whole": True, "resumes": True} | policy)

    def start(self, command):
        """`command` is called with this object in the caller's process, and may call `save`."""
        self._ended, ours = os.pipe()
        self.pid = in_child(lambda: self._run(command))
        os.close(ours)
        return self

    def wait(self):
        """Until the caller and all agents have ended. Returns what happened, as given to `log`."""
        os.read(self._ended, 1)
        os.close(self._ended)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        return self.events()

    def wait_until_frozen(self):
        """False if it has ended instead."""
        return os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])

    def thaw(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGCONT)

    def log(self, **event):
        with open(self.dir / "events", "a") as file:
            print(json.dumps(event), file=file)

    def events(self):
        path = self.dir / "events"
        lines = path.read_text().splitlines() if path.exists() else []
        return {name: value for line in lines for name, value in json.loads(line).items()}

    @property
    def said(self):
        return (self.dir / "said").read_text()

    def held(self):
        return {node: trees.results(path) for node, path in self.paths.items()}

    def save(self):
        """One pass of --every."""
        return self.output.save.interim(0.001, threading.Event())

    def rescue(self, node, has_crashed=False):
        """As the sweep would. False if it failed."""

        def work():
            self._prepare(f"rescue of {node}")
            if has_crashed:
                rescue.boot_id = lambda: "another"
            work = rescue.NodeRescue(str(self.roots[node] / "job"), str(self.job), str(self.attempt), node)
            assert not (failures := work.run()), failures

        has_note = (self.roots[node] / "job/.scratch-notes").exists()
        return not has_note or not os.waitpid(in_child(work), 0)[1]

    def _run(self, command):
        sys.stderr = open(self.dir / "said", "a", buffering=1)  # noqa: SIM115
        save._QUIET, mailbox.PATIENCE, mailbox._POLL, os.fsync = 0, 0.3, 0.002, lambda _: None
        open_files.own_processes = lambda: ()  # Reading /proc is slow.
        running = {job: queue.Started(restarts, 0, False) for job, restarts in self._running.items()}
        queue.active_jobs = lambda *_, **__: running
        launcher = LocalProcesses(self.roots, self._prepare)
        self._prepare(CALLER)
        env = {"SLURM_JOB_ID": str(self.job), "SLURM_RESTART_COUNT": str(self.attempt)}
        with Agents(None, 60, launcher=launcher) as agents:
            self.output = Output(agents, OutputSpec(SCRATCH, "out", str(self.dest)), self._policy)
            self.output.claim(env)
            self.output.prepare()
            self.output.register(Registration("run", SCRATCH, str(self.dir / "said")), 60)
            self.log(resumed=self.held())
            ending = command(self) or "succeeded"
            self.log(
                failure=str(self.output.finish(ending, keeps_notes=False, can_rescue=True).failure or "")
            )

    def _prepare(self, who):
        if not self._fault or self._fault[0] != who:
            return
        steps, top = itertools.count(), os.fsencode(self.dest).partition(b"\0")[0]

        def is_step(name, arguments, options):
            if name == "open" and not (
                (arguments[1:] and str(arguments[1]) in "xbwb") or _creates(arguments)
            ):
                return False
            where = options.get("dir_fd") or arguments[name == "symlink"]
            path = os.readlink(f"/proc/self/fd/{where}") if isinstance(where, int) else where
            return os.fsencode(path).startswith(top) and b"/mail/" not in os.fsencode(path)

        def counted(name, real):
            def call(*arguments, **options):
                if is_step(name, arguments, options) and next(steps) == self._fault[1]:
                    self.log(fault=f"{name} {arguments[0]}")
                    if self._fault[2] == "kill":
                        os.kill(os.getpid(), signal.SIGKILL)
                    os.killpg(0, signal.SIGSTOP if self._fault[2] == "freeze" else signal.SIGKILL)
                    time.sleep(0.01)
                return real(*arguments, **options)

            return call

        for name in _CALLS:
            setattr(os, name, counted(name, getattr(os, name)))
        builtins.open = counted("open", builtins.open)


def _creates(arguments):
    return bool(arguments[1:] and isinstance(arguments[1], int) and arguments[1] & os.O_CREAT)
