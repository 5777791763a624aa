"""A job step with one Python agent on each node, and JSON messages to and from them over srun's stdio."""

import contextlib
import json
import os
import queue
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

from slurm_scratch import debug
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm import hostlist, task
from slurm_scratch.slurm.job import Job, client_env, step_network

Message = dict[str, Any]
Receive = Callable[[str, Message], None]

# Agents import what the caller would, whatever a TaskProlog does to their environment. The node's own
# path comes last, for when it has another release of the package than the caller's node. Under another
# minor version of Python, the caller's standard library and compiled modules are of no use.
_START = """
import sys
python, wanted = "%d.%d" % sys.version_info[:2], sys.argv[1]
if python == wanted:
    sys.path[:0] = sys.argv[2:]
try:
    from {} import main
except ImportError as error:
    if python == wanted:
        raise
    sys.exit("it has Python %s, but this command has %s, and there: %s" % (python, wanted, error))
main()
"""
# These lines explain no failure. srun prints the second when an agent checks that srun is still there.
_CHATTER = re.compile("cpu.bind|eio_message_socket_accept")


def step_env(job: Job) -> dict[str, str]:
    """The environment in which srun starts a step of `job`, whatever the job's shape."""
    env = {**client_env(), "SLURM_JOB_ID": job.id}
    if restarts := os.environ.get("SLURM_RESTART_COUNT"):  # For the task prolog, if no prolog has run.
        env["SLURM_RESTART_COUNT"] = restarts
    return {**env, "SLURM_HET_SIZE": str(len(job.groups))} if len(job.groups) > 1 else env


def agent_command(module: str) -> list[str]:
    package_home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    paths = [*filter(os.path.isabs, sys.path[1:]), package_home]
    return [sys.executable, "-I", "-c", _START.format(module), python, *paths]


class Step:
    """Runs `module`.main() on every node, and sends it `first` with the nodes that are to answer.
    `receive` is called, from other threads, with each message and its node. An agent's end is reported as
    the message {"lost": why}."""

    def __init__(self, job: Job, module: str, first: Message, receive: Receive) -> None:
        self._first, self._receive = first, receive
        self._sruns: list[tuple[subprocess.Popen[bytes], queue.Queue[bytes], threading.Thread]] = []
        agent = agent_command(module)
        seen: set[str] = set()
        for number, group in enumerate(job.groups):
            if nodes := [node for node in group if node not in seen]:
                component = [f"--het-group={number}"] if len(job.groups) > 1 else []
                chosen = [f"--nodelist={hostlist.fold(group)}"] if job.is_part else []
                self._start([*_srun(job, len(group)), *component, *chosen, *agent], step_env(job), nodes)
                seen.update(nodes)

    def _start(self, command: list[str], env: dict[str, str], nodes: list[str]) -> None:
        pipe = subprocess.PIPE
        debug.trace(shlex.join(command))
        try:
            # In a session of its own, srun does not take a Ctrl-C that is meant for the caller.
            srun = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
        except OSError as error:
            raise ScratchError(
                f"cannot start srun: {explain(error)}", "put Slurm's commands on PATH"
            ) from None
        assert srun.stdin
        lines = feed(srun.stdin)
        lines.put(as_line({"nodes": nodes, **self._first}))
        watcher = threading.Thread(target=self._watch, args=(srun, nodes), daemon=True)
        watcher.start()
        self._sruns.append((srun, lines, watcher))

    def send(self, message: Message) -> None:
        """Send to every agent. This never blocks, even if one of them has stopped reading."""
        line = as_line(message)
        for _, lines, _ in self._sruns:
            lines.put(line)

    def close(self, grace: float) -> None:
        """Agents end when their stdin does. srun kills those that are still there after `grace`."""
        for _, lines, _ in self._sruns:
            lines.put(b"")
        for srun, _, watcher in self._sruns:
            for stop in (srun.terminate, srun.kill):
                watcher.join(grace)  # Popen.wait with a timeout would poll, and be up to 50 ms late.
                stop()

    def _watch(self, srun: "subprocess.Popen[bytes]", nodes: list[str]) -> None:
        assert srun.stdout and srun.stderr
        reader = threading.Thread(target=read_messages, args=(srun.stdout, self._receive), daemon=True)
        reader.start()
        last_words = ""
        with srun.stderr:
            for line in (raw.decode(errors="replace").strip() for raw in srun.stderr):
                debug.trace(line)
                if ended := re.match(r"srun: error: (\S+): tasks? [\d,-]+: (.*)", line):
                    why = f"{ended[2].lower()}: {last_words}" if "exit code" in line else ended[2].lower()
                    self._report_lost(ended[1], f"the agent ended ({why})")
                elif failed := re.match(r"srun: error: Node failure on (\S+)", line):
                    self._report_lost(failed[1], "the job has lost this node")
                elif failed := re.match(r"srun: error: Task launch for \S+ failed on node (\S+): (.*)", line):
                    why = f"Slurm cannot start a task there: {failed[2].lower()}"
                    self._receive(failed[1], {"lost": why, "is_unreachable": True})
                elif line and not _CHATTER.search(line):
                    last_words = line
        reader.join()
        for node in nodes:
            self._receive(node, {"lost": last_words or "the agent ended"})
        srun.wait()

    def _report_lost(self, hosts: str, why: str) -> None:
        with contextlib.suppress(ScratchError):
            for node in hostlist.expand(hosts):
                self._receive(node, {"lost": why})


def _srun(job: Job, count: int) -> list[str]:
    """With any of these options left out, srun starts too many tasks, or blocks, in some shape of job."""
    return [
        *("srun", f"--jobid={job.id}", "--job-name=scratch", "--overlap", f"--nodes={count}"),
        *(f"--ntasks={count}", "--ntasks-per-node=1", "--mem=0", "--gres=none", "--cpu-bind=none"),
        *("--mpi=none", "--export=ALL", "--kill-on-bad-exit=0", "--no-kill", "--wait=0", "--chdir=/"),
        *([f"--network={network}"] if (network := step_network()) else []),
    ]


def read_messages(stdout: IO[bytes], receive: Receive) -> None:
    parts: dict[str, bytearray] = {}
    with stdout:
        for line in stdout:
            if part := task.parse_line(line):
                node, text, is_last = part
                parts.setdefault(node, bytearray()).extend(text.encode())
                if is_last:
                    receive(node, json.loads(parts.pop(node).decode()))


def as_line(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def feed(stdin: IO[bytes]) -> "queue.Queue[bytes]":
    """Lines that are put in the queue go to `stdin`. An empty one closes it."""
    lines: queue.Queue[bytes] = queue.Queue()

    def write() -> None:
        with contextlib.suppress(OSError), stdin:
            while line := _next_or_pulse(lines):
                stdin.write(line)
                stdin.flush()

    threading.Thread(target=write, daemon=True).start()
    return lines


def _next_or_pulse(lines: "queue.Queue[bytes]") -> bytes:
    try:
        return lines.get(timeout=task.PULSE)
    except queue.Empty:
        return b"\n"
