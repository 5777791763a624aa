"""Drives the `vm` script: a guest with emulated disks, systemd, Slurm and the package installed."""

import compileall
import fcntl
import functools
import hashlib
import importlib.metadata
import itertools
import os
import select
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests.rigs.installed import CACHE, wheel

SCRIPT = Path(__file__).with_name("vm")
NEEDS = ("root", "qemu-system-x86_64", "qemu-img", "mmdebstrap", "cpio", "xz", "mke2fs")
USERS = {"alice": 61001, "bob": 61002}
VENV = "/opt/slurm-scratch"

_INSTALL = f"""
tar -xf /share/package.tar -C {VENV}/lib/python3.11/site-packages
printf '%s\\n' '#!{VENV}/bin/python' 'from slurm_scratch.cli.main import main' 'main()' >{VENV}/bin/scratch
chmod 755 {VENV}/bin/scratch
ln -s {VENV}/bin/scratch /usr/local/bin/
"""

_SLURM_CONF = """
ClusterName=guest
SlurmctldHost=node1(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=64
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
CommunicationParameters=NoInAddrAny
ReturnToService=2
MessageTimeout=60
BatchStartTimeout=120
NodeName=node1 NodeAddr=127.0.0.1 CPUs=8 RealMemory=1024 {node}
PartitionName=all Nodes=ALL Default=YES State=UP
Include /etc/slurm-scratch/slurm.conf
{conf}
"""


@functools.cache
def image():
    """The directory of the guest's image. It is built when the recipe or the dependencies change."""
    requirements = [line for line in importlib.metadata.requires("slurm-scratch") if "extra ==" not in line]
    recipe = SCRIPT.read_text().partition("\nmachine() {")[0] + " ".join(requirements)
    directory = CACHE / "vm" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "vm.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        directory.mkdir(exist_ok=True)
        # Held until this process ends, so that a run with another recipe leaves the image alone.
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
        if not (directory / "root.img").exists():
            for stale in set(directory.parent.iterdir()) - {directory}:
                subprocess.run(["flock", "-n", stale, "rm", "-rf", "--one-file-system", stale], check=False)
            env = {**os.environ, "VM_PYTHON": sys.executable}
            subprocess.run([SCRIPT, "build", directory, *requirements], env=env, check=True)
    return directory


@functools.cache
def _package():
    """The installed package as a tar. Compiling is slow under emulation, so it has the bytecode too."""
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(wheel()) as archive:
        archive.extractall(directory)
        compileall.compile_dir(directory, quiet=1)
        return subprocess.check_output(["tar", "-cf", "-", "--mode=u=rwX,go=rX", "."], cwd=directory)


class Disk(NamedTuple):
    """Blank until the guest writes to it. See the script for `kind` and `properties`."""

    serial: str
    mib: int = 512
    kind: str = "nvme"
    properties: str = ""
    nsid: int = 0


class Guest:
    """Use as a context manager. `scratch` is on PATH, but `scratch install` has not been run."""

    def __init__(self, *disks):
        self._disks = disks
        self._names = itertools.count()
        self._qemu = None

    def __enter__(self):
        self._dir = Path(tempfile.mkdtemp(prefix="slurm-scratch-guest-", dir="/var/tmp"))
        self.share = self._dir / "share"  # The guest's /share.
        try:
            self.share.mkdir()
            (self.share / "package.tar").write_bytes(_package())
            self._boot(self._disks)
            self.run(_INSTALL)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._power_off()
        shutil.rmtree(self._dir)

    def file(self, disk):
        """The image that backs a disk."""
        path = self._dir / f"{disk.serial}.{disk.nsid}.img"
        if not path.exists():
            with open(path, "wb") as file:
                file.truncate(disk.mib << 20)
        return path

    def _boot(self, disks):
        specs = [f"{d.kind}:{self.file(d)}:{d.nsid or d.serial}:{d.properties}" for d in disks]
        self._qemu = subprocess.Popen(
            # A test run that is killed must not leave its guest running.
            ["setpriv", "--pdeathsig=KILL", SCRIPT, "boot", image(), self.share, *specs],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self._answer("booting", 280) == "ready"

    def _power_off(self):
        if self._qemu:
            with self._qemu as qemu:
                qemu.kill()
            self._qemu = None

    def _answer(self, what, timeout):
        ready = select.select([self._qemu.stdout], [], [], timeout)[0]
        if not (line := ready and self._qemu.stdout.readline()):
            self._power_off()  # A late answer would be taken for the next command's.
            console = self._dir / "share.console"
            log = console.read_text(errors="replace")[-3000:] if console.exists() else ""
            raise AssertionError(f"no answer from the guest to: {what}\n{log}")
        return line.decode().strip()

    def reboot(self, *disks):
        """Sync, cut the power, and start with these disks. It returns before the boot's units finish."""
        self.run("sync")
        self._power_off()
        self._boot(disks)

    def run(self, script, *, check=True, timeout=280):
        """Run bash as root, under `set -euo pipefail`."""
        assert self._qemu, "the guest was stopped after an earlier failure"
        path = self.share / f"command{next(self._names)}"
        path.with_suffix(".sh").write_text(f"set -euo pipefail\n{script}\n")
        self._qemu.stdin.write(f"{path.name}\n".encode())
        status = int(self._answer(script, timeout))
        out, err = (os.fsdecode(path.with_suffix(suffix).read_bytes()) for suffix in (".out", ".err"))
        assert not (check and status), f"{script}\nexit status {status}\n{out}{err}"
        return subprocess.CompletedProcess(script, status, out, err)

    def write(self, path, text):
        """Make a file in the guest that everyone can read."""
        source = self.share / f"file{next(self._names)}"
        source.write_text(text)
        self.run(f"install -D -m 644 /share/{source.name} {path}")

    def configure(self, text):
        self.write("/etc/slurm-scratch/config.yaml", text)

    def install(self, options=""):
        """With no timer, whose sweeps would come at any point of a test."""
        self.run(f"scratch install {options}; systemctl stop slurm-scratch-sweep.timer")

    def wait_until(self, script, seconds=200):
        """Repeat shell in the guest until it succeeds."""
        self.run(f"until {script}; do ((SECONDS < {seconds})); sleep 1; done", timeout=seconds + 60)

    def set_up_slurm(self, conf="", node="", users=USERS):
        """After `scratch install`: add the users, and enable a one-node Slurm for the next boot.

        `conf` is extra slurm.conf lines, and `node` is extra words for the NodeName line."""
        self.write("/etc/slurm/slurm.conf", _SLURM_CONF.format(conf=conf, node=node))
        accounts = "\n".join(
            f"echo {name}:x:{uid}:{uid}::/home/{name}:/bin/bash >>/etc/passwd\n"
            f"echo {name}:x:{uid}: >>/etc/group; install -d -o {uid} -g {uid} /home/{name}"
            for name, uid in users.items()
        )
        # With no address but the loopback's, Slurm's lookups (AI_ADDRCONFIG) fail.
        self.write("/etc/hosts", "127.0.0.1 localhost node1\n")
        self.write(
            "/etc/systemd/system/munge.service.d/address.conf",
            "[Service]\nExecStartPre=+/bin/busybox ifconfig lo:1 192.0.2.1\n",
        )
        self.run(f"{accounts}\nsystemctl -q --no-reload enable munge slurmctld slurmd")

    def start_slurm(self, conf="", node="", users=USERS):
        """The same as `set_up_slurm`, but start it now and wait for the node."""
        self.set_up_slurm(conf, node, users)
        self.run("systemctl start munge slurmctld slurmd")
        self.wait_for_slurm()

    def wait_for_slurm(self):
        self.wait_until("[[ $(sinfo --noheader --format=%T) == idle ]]")

    def as_user(self, script, user="alice", **options):
        """Run bash as one of USERS, in their home, under `set -euo pipefail`. Takes check and timeout."""
        path = f"/var/tmp/script{next(self._names)}"
        self.write(path, f"set -euo pipefail\n{script}\n")
        become = f"setpriv --reuid={user} --regid={user} --init-groups --reset-env"
        return self.run(f"cd /home/{user}; {become} bash {path}", **options)
