"""Attempts of a job on local agents, with no Slurm and no root, any of whose processes can be killed or
frozen at a chosen step. A step is a call that changes DEST."""

import builtins
import contextlib
import itertools
import json
import os
import signal
import sys
import time
import traceback

from slurm_scratch import location
from slurm_scratch.config import Config
from slurm_scratch.slurm import queue
from slurm_scratch.staging import rescue
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import open_files
from slurm_scratch.staging.run import caller, logs, outputs, signals
from slurm_scratch.staging.run.final import FinalSave
from slurm_scratch.staging.run.inputs import Inputs
from slurm_scratch.staging.run.request import Request
from slurm_scratch.staging.save import passes, waiting
from tests.rigs import trees
from tests.rigs.agents import LocalProcesses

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
    all" or "freeze". `running` has the restart count of each other job that is running. `outputs`
    are more of them, as for --out."""

    def __init__(self, top, *, job=7, attempt=0, nodes=2, fault=None, running=(), dest="dest", **options):
        self.top, self.dest, self.job, self.attempt = top, top / dest, job, attempt
        self.dir = top / f"{job}.{attempt}"
        self.roots = {f"n{number}": self.dir / f"n{number}" for number in range(1, nodes + 1)}
        self.paths = {node: root / "job/out" for node, root in self.roots.items()}
        for root in self.roots.values():
            (root / "job").mkdir(parents=True)
        self._fault, self._running = fault, dict(running)
        self._options = {"is_whole": True, "resumes": True, "mirror": True, "outputs": ()} | options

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
        return self._passes.save()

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
        passes._QUIET, waiting.TO_BEGIN, os.fsync = 0, self._options.get("patience", 0), lambda _: None
        passes._TIME_TO_END = 0
        open_files.own_processes = lambda: ()  # Reading /proc is slow.
        running = {job: queue.Started(restarts, 0, False) for job, restarts in self._running.items()}
        queue.active_jobs, queue.down_nodes = lambda *_, **__: running, lambda *_, **__: set()
        launcher = LocalProcesses(self.roots, self._prepare)
        self._prepare(CALLER)
        os.environ |= {"SLURM_JOB_ID": str(self.job), "SLURM_RESTART_COUNT": str(self.attempt)}
        location.own_dir, logs.own_files = lambda _: SCRATCH, lambda: [str(self.dir / "said")]
        options, finish, failures = self._options, FinalSave.make, []

        def make_passes(agents, saves, every):
            self._passes = passes.Passes(agents, saves, 0.001)
            return self._passes

        def play(*_):
            self.log(resumed=self.held())
            return int(command(self) == "failed")

        def finish_and_note(*arguments):
            failures.append(str((result := finish(*arguments)).failure or ""))
            return result

        outputs.Passes, signals.run, FinalSave.make = make_passes, play, finish_and_note
        request = Request(
            ["true"],
            Inputs(),
            [f"out:{str(self.dest).replace(chr(0), '%N')}", *options["outputs"]],
            every=3600 if options["is_whole"] else None,
            resume=options["resumes"],
            mirror=options["mirror"],
            on_success=options.get("on_success", False),
        )
        status = caller.Run(request, Config(), Agents(None, 60, launcher=launcher), SCRATCH).run()
        self.log(failure="; ".join(filter(None, failures)), status=status)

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
            return os.fsencode(path).startswith(top) and b"/busy-" not in os.fsencode(path)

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
