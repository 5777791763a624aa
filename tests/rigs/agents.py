"""Agents for tests of what several nodes do, with no Slurm and no root."""

import contextlib
import os
import signal
import time

from slurm_scratch.slurm import step
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents import server
from slurm_scratch.staging.agents.launchers import Launcher


class LocalProcesses(Launcher):
    """A forked process for each node.

    Each works in a directory of its own, so a path below `ROOT` is another place on every node. Make it
    before any thread is started. `prepare` runs first in each process, and is given its node."""

    ROOT = "/proc/self/cwd"

    def __init__(self, roots, prepare=lambda _: None):
        self.nodes, self.pids = list(roots), {}
        self._pipes, self._lines = {}, []
        for node, root in roots.items():
            (stdin, to_agent), (from_agent, stdout) = os.pipe(), os.pipe()
            if not (pid := os.fork()):
                try:
                    os.dup2(stdin, 0)
                    os.dup2(stdout, 1)
                    for fd in stdin, stdout, *(fd for ends in self._pipes.values() for fd in ends):
                        os.close(fd)
                    os.close(to_agent)
                    os.close(from_agent)
                    os.chdir(root)
                    os.environ["SLURMD_NODENAME"] = node
                    prepare(node)
                    server.main()
                finally:
                    os._exit(1)
            os.close(stdin)
            os.close(stdout)
            self.pids[node], self._pipes[node] = pid, (to_agent, from_agent)

    def start(self, first, receive):
        def watch(node, stdout):
            step.read_messages(open(stdout, "rb"), receive)  # noqa: SIM115
            receive(node, {"lost": "the agent ended"})

        for node, (stdin, stdout) in self._pipes.items():
            self._lines.append(step.feed(open(stdin, "wb")))  # noqa: SIM115
            parallel.spawn(watch, node, stdout)
        self.send({"nodes": self.nodes, **first})

    def send(self, message):
        for lines in self._lines:
            lines.put(step.as_line(message))

    def close(self, grace):
        for lines in self._lines:
            lines.put(b"")
        deadline = time.monotonic() + grace
        for pid in self.pids.values():
            with contextlib.suppress(ChildProcessError):
                while not os.waitpid(pid, os.WNOHANG)[0]:
                    if time.monotonic() > deadline:
                        os.kill(pid, signal.SIGKILL)
                    time.sleep(0.002)
