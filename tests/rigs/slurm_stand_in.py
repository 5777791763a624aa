#!/usr/bin/python3 -IS
"""srun, squeue and sinfo for site.py. Each job is a file in /mnt/slurm/jobs, and each node a directory."""

import contextlib
import ctypes
import json
import os
import re
import sys
import threading

JOBS = "/mnt/slurm/jobs"
NEW_MOUNTS, NEW_HOST_NAME, BIND = 0x20000, 0x4000000, 0x1000


def read_job(name):
    with open(f"{JOBS}/{name}") as file:
        return json.load(file)


def options_and_rest(words):
    options = {}
    while words and words[0].startswith("-"):
        name, _, value = words.pop(0).partition("=")
        options[name] = value
    return options, words


def become(node):
    libc = ctypes.CDLL(None, use_errno=True)
    assert not libc.unshare(NEW_MOUNTS | NEW_HOST_NAME)
    assert not libc.sethostname(node.encode(), len(node))
    for name, place in ("local", b"/mnt/local"), ("boot_id", b"/proc/sys/kernel/random/boot_id"):
        assert not libc.mount(f"/mnt/nodes/{node}/{name}".encode(), place, None, BIND, None)


def start_task(command, job, node, directory):
    """Returns its pid, and the pipe to its stdin."""
    theirs, ours = os.pipe()
    if pid := os.fork():
        os.close(theirs)
        return pid, ours
    os.dup2(theirs, 0)
    os.setsid()
    if node != os.uname().nodename:
        become(node)
    os.chdir(directory)
    rank = str(job["nodes"].index(node))
    own = {"SLURMD_NODENAME": node, "SLURM_NODEID": rank, "SLURM_PROCID": rank, "SLURM_STEP_ID": "0"}
    return os.execvpe(command[0], command, job["env"] | dict(os.environ) | own)


def broadcast(pipes):
    while data := os.read(0, 1 << 16):
        for pipe in pipes:
            with contextlib.suppress(BrokenPipeError):
                os.write(pipe, data)
    for pipe in pipes:
        os.close(pipe)


def srun(options, command):
    job = read_job(options.get("--jobid") or os.environ["SLURM_JOB_ID"])
    nodes = options["--nodelist"].split(",") if "--nodelist" in options else job["nodes"]
    tasks = {node: start_task(command, job, node, options.get("--chdir") or os.getcwd()) for node in nodes}
    threading.Thread(target=broadcast, args=([pipe for _, pipe in tasks.values()],), daemon=True).start()
    waiting, worst = {pid: node for node, (pid, _) in tasks.items()}, 0
    while waiting:
        pid, status = os.wait()
        node, code = waiting.pop(pid), os.waitstatus_to_exitcode(status)
        if code:
            how = "Killed" if code < 0 else f"Exited with exit code {code}"
            os.write(2, f"srun: error: {node}: task {nodes.index(node)}: {how}\n".encode())
        worst = max(worst, 128 - code if code < 0 else code)
    os._exit(worst)


def show(options, fields):
    if "--Format" in options:
        print(*(fields[column.partition(":")[0]] for column in options["--Format"].split(",")))
    else:
        first, *columns = options["--format"].split("%")
        print(first + "".join(f"{fields[column[0]]}{column[1:]}" for column in columns))


def squeue(options, _):
    """As in Slurm, --states compares flags too, so a job that is SIGNALING is not RUNNING."""
    names = {"R": "RUNNING", "SI": "SIGNALING", "RS": "RESIZING"}
    states = {names.get(state, state) for state in options.get("--states", "ALL").upper().split(",")}
    for name in sorted(filter(str.isdecimal, os.listdir(JOBS))):
        job = read_job(name)
        if states & {"ALL", job["state"]} and name in options.get("--jobs", name).split(","):
            fields = dict.fromkeys(["JobID", "A", "i"], name) | dict.fromkeys(["State", "T"], job["state"])
            fields |= {"RestartCnt": job["attempt"], "N": ",".join(job["nodes"]), "U": os.getuid()}
            fields["StartTime"] = job["started"]
            show(options, fields)


def sinfo(options, _):
    ranges = re.findall(r"(\d+)-?(\d*)", options["--nodes"])
    for node in (f"n{n}" for first, last in ranges for n in range(int(first), int(last or first) + 1)):
        state = "down" if os.path.exists(f"/mnt/nodes/{node}/down") else "idle"
        show(options, {"N": node, "T": state})


if __name__ == "__main__":
    program = os.path.basename(sys.argv[0])
    if program not in ("srun", "squeue", "sinfo"):
        sys.exit(f"{program}: error: there is no stand-in for this")
    globals()[program](*options_and_rest(sys.argv[1:]))
