"""One node of a test cluster, as its admin sees it: the hooks run by hand, the disk and the system log."""

import json
import shlex

from tests.rigs.cluster import USERS, wait_until

HOOKS = "/etc/slurm-scratch/hooks"
STATE = "/local/.slurm-scratch"

# The node gets a /dev of its own, so that /dev/log is not the machine's.
_SYSLOG = """
set -e
mkdir /run/dev; mount -t tmpfs -o mode=755 tmpfs /run/dev; cd /run/dev
cp -a /dev/{null,zero,full,random,urandom,fd,stdin,stdout,stderr} .
mkdir shm; mount --bind /dev/shm shm; mount --rbind . /dev; touch /run/syslog
python -c '
import os, socket
server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
server.bind("/dev/log")
if not os.fork():
    with open("/run/syslog", "ab", buffering=0) as log:
        while True:
            log.write(server.recv(65536) + b"\\n")
' </dev/null >/dev/null 2>&1
"""


class Node:
    def __init__(self, cluster, name="n1"):
        self.cluster, self.name = cluster, name
        self.local = cluster.local(name)
        self.state = self.local / ".slurm-scratch"
        self.run(_SYSLOG)

    def run(self, script, **options):
        return self.cluster.on(self.name, script, **options)

    def as_user(self, script, user="alice", **options):
        become = f"setpriv --reuid={USERS[user]} --regid={USERS[user]} --init-groups"
        return self.run(f"{become} bash -ec {shlex.quote(script)}", **options)

    def command(self, hook, job, user="alice", **changes):
        """The shell that runs a hook as slurmd would. A variable that is changed to None is left out."""
        env = {"SLURM_JOB_ID": job, "SLURM_JOB_USER": user, "SLURMD_NODENAME": self.name}
        env |= {"SLURM_JOB_UID": USERS[user], "SLURM_JOB_GID": USERS[user], **changes}
        words = [f"{name}={value}" for name, value in env.items() if value is not None]
        return shlex.join(["env", "-i", *words, f"{HOOKS}/{hook}"])

    def prolog(self, job, user="alice", **changes):
        """Returns the job's directory, as the node names it."""
        self._hook("prolog", job, user, **changes)
        return f"/local/scratch/{user}/{job}"

    def epilog(self, job, user="alice", **changes):
        self._hook("epilog", job, user, **changes)

    def _hook(self, hook, job, user, **changes):
        """So as to drain no node, a hook's status is 0 even if its Python fails."""
        said = self.run(self.command(hook, job, user, **changes)).stderr
        assert "Traceback" not in said, said

    def exists(self, path):
        return self.run(f"stat {shlex.quote(path)}", check=False).returncode == 0

    def names(self, path):
        return self.run(f"ls -A {shlex.quote(path)}").stdout.split()

    def configure(self, text):
        self.run("cat >/etc/slurm-scratch/config.yaml", stdin=text)

    def sweep(self, *options, check=True):
        """What `scratch sweep` did, once all that it started has ended."""
        self.settle()
        outcomes = json.loads(self.run(f"scratch sweep --json {' '.join(options)}", check=check).stdout)
        self.settle()
        return outcomes

    def settle(self):
        working = "pgrep --ns $$ --nslist uts -af 'slurm_scratch[.]jobs[.]' | grep -v 'jobs[.]peaks'"
        wait_until(lambda: self.run(working, check=False).returncode == 1, "sweeps and rescues to end")

    def log(self):
        return self.run("cat /run/syslog").stdout

    def reset(self):
        """As on a new node, with the default config and an empty log."""
        self.settle()
        self.configure("")
        memory = "/run/slurm-scratch/{jobs,parked,peaks,holds,swept,rescuing-since}"
        self.run(f"rm -rf --one-file-system /local/{{*,.slurm-scratch,.job}} {memory}; : >/run/syslog")
