"""The real `scratch` command, run by an ordinary user, with no daemons to wait for.

    with Site() as site:
        site.run("scratch run --out o:d -- ...")                          # as on a laptop
        job = site.start("scratch run --out o:d -- srun ...", job=7, nodes=2)
        job.kill()
        job.rescue()

Each script has namespaces of its own, in which the paths are always the same: /mnt/home is shared, and
/mnt/local is another directory on each node. In a job, srun and squeue are stand-ins and there are no hooks.
Nothing here imports the package, so SCRATCH_TEST_BIN can name the bin directory of another release.
"""

import atexit
import contextlib
import functools
import inspect
import json
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from tests.rigs import installed, slowfs

NEEDS = ("root", "unshare", "setpriv", "ip", *slowfs.NEEDS)
USER, UID = "nobody", 65534
HOME = "/mnt/home"
NODES = tuple(f"n{number}" for number in range(1, 9))
_SLURM = ("srun", "squeue", "sinfo", "scontrol", "sbcast", "sacct", "scancel", "sbatch")
_AT_ONCE = 5
# Workers are forks, which find their tests here.
_TESTS = []

_BOOT = """set -e
mount --bind {site.dir} /mnt
mount --bind {site.home} /mnt/home
mount --bind /mnt/nodes/{node}/local /mnt/local
mount --bind /mnt/nodes/{node}/boot_id /proc/sys/kernel/random/boot_id
mount --bind /mnt/hosts /etc/hosts
mount -t tmpfs -o mode=1777 tmpfs /mnt/ram
hostname {node}
ip link set lo up
{as_root}
cd /mnt/home
setpriv --reuid={uid} --regid={uid} --clear-groups {powers} env -i "$@" >>/mnt/{log} 2>&1
exit
"""
# What every script can call.
_FUNCTIONS = """
await() { for _ in {1..1200}; do "$@" && return; sleep 0.05; done; echo "gave up waiting for: $*"; return 1; }
export -f await
"""


@functools.cache
def _programs():
    directory = installed.public_directory("stand-ins")
    atexit.register(shutil.rmtree, directory)
    shutil.copy(Path(__file__).with_name("slurm_stand_in.py"), directory)
    (directory / "slurm_stand_in.py").chmod(0o755)
    for name in _SLURM:
        (directory / name).symlink_to("slurm_stand_in.py")
    build = ["cc", "-shared", "-fPIC", Path(__file__).with_name("faults.c"), "-o", directory / "faults.so"]
    subprocess.run(build, check=True, umask=0o022)
    return directory


def _release():
    return os.environ.get("SCRATCH_TEST_BIN") or installed.environment() / "bin"


class Site:
    """Use as a context manager. `home` is /mnt/home, as seen from outside."""

    def __init__(self, bin=None):
        self.bin, self.programs = bin or _release(), _programs()
        self.dir = installed.public_directory("site")
        # In memory, so that flushing it does not wait for all else that this machine has written.
        self.home = Path(tempfile.mkdtemp(prefix="slurm-scratch-home-", dir="/dev/shm"))
        self._started = []
        for name in "home", "local", "ram", "tmp", "slurm/jobs":
            (self.dir / name).mkdir(parents=True)
        for node in NODES:
            for kind in "scratch", "cache", "parked":
                (self.local(node) / kind / USER).mkdir(parents=True)
            (self.dir / "nodes" / node / "boot_id").write_text(
                f"00000000-0000-0000-0000-00000000000{node[1]}\n"
            )
        (self.dir / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")
        (self.dir / "config.yaml").write_text("root: /mnt/local\n")
        self.give(self.dir, self.home)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for script in self._started:
            script.kill()
        subprocess.run(["rm", "-rf", "--one-file-system", self.dir, self.home], check=True)

    def give(self, *paths):
        """Hand trees that were made from outside to the user."""
        subprocess.run(["chown", "-hR", f"{UID}:{UID}", *paths], check=True)

    def local(self, node):
        return self.dir / "nodes" / node / "local"

    def set_down(self, node):
        (self.dir / "nodes" / node / "down").touch()

    def reboot(self, node):
        shutil.copyfile("/proc/sys/kernel/random/uuid", self.dir / "nodes" / node / "boot_id")

    def start(self, script, **options):
        self._started.append(Script(self, script, **options))
        return self._started[-1]

    def run(self, script, status=0, **options):
        """Returns what the script printed. A status of None allows any."""
        started = self.start(script, **options)
        assert started.wait() == status or status is None, f"exit status {started.status}:\n{started.output}"
        assert "Traceback" not in started.output, started.output
        return started.output

    def park(self, job, node, attempt=0):
        """As the epilog does."""
        parked = self.local(node) / "parked" / USER / f"{job}.{attempt}"
        (self.local(node) / "scratch" / USER / str(job)).rename(parked)

    def rescue_command(self, job, node, attempt=0):
        """What the sweep runs, if the job has left a note on that node."""
        parked = f"/mnt/local/parked/{USER}/{job}.{attempt}"
        command = f"python -I -m slurm_scratch.staging.rescue --job {job} --attempt {attempt} --node {node}"
        return (
            f"test ! -e {parked}/.scratch-notes || {command} --keep-until {int(time.time()) + 86400} {parked}"
        )

    def rescue(self, job, node, attempt=0, **options):
        return self.run(self.rescue_command(job, node, attempt), nodes=[node], **options)


class Script:
    """Bash under `set -e`, in the user's home. `nodes` is a count or their names, and `as_root` is shell
    that runs first. `faults` are the variables that faults.c reads. All its processes end when it does."""

    def __init__(self, site, script, *, job=None, attempt=0, nodes=1, as_root="", faults=None, env=None):
        self.site, self.job, self.attempt, self.status = site, job, attempt, None
        self.nodes = list(NODES[:nodes] if isinstance(nodes, int) else nodes)
        env = {"HOME": HOME, "LANG": "C.UTF-8", "SCRATCH_CONFIG": "/mnt/config.yaml"} | (env or {})
        env |= {"PATH": f"{site.bin}:{site.programs}:/usr/bin:/bin", "TMPDIR": "/mnt/tmp"}
        if faults:
            env |= {"LD_PRELOAD": f"{site.programs}/faults.so", **faults}
            for name in "changes", "stopped":
                (site.dir / "slurm" / name).unlink(missing_ok=True)
        if job:
            env |= {"SLURM_JOB_ID": str(job), "SLURM_JOB_NODELIST": ",".join(self.nodes)}
            env |= {"SLURMD_NODENAME": self.nodes[0], "LOCAL_SCRATCH": f"/mnt/local/scratch/{USER}/{job}"}
            env |= {"SLURM_RESTART_COUNT": str(attempt)} if attempt else {}
            self._facts = {"attempt": attempt, "nodes": self.nodes, "env": env, "started": int(time.time())}
            self.set_state("RUNNING")
            for node in self.nodes:
                self.scratch(node).mkdir(0o700)
                os.chown(self.scratch(node), UID, UID)
        # With this, srun can give each task its node's mounts. It overrides no file's permissions.
        powers = "--inh-caps=+sys_admin --ambient-caps=+sys_admin" * (len(self.nodes) > 1)
        unshare = ["unshare", "--mount", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command = [*(f"{name}={value}" for name, value in env.items()), "bash", "-ec", _FUNCTIONS + script]
        self._log = site.dir / f"{os.urandom(4).hex()}.out"
        log = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.fchown(log, UID, UID)
        boot = _BOOT.format(
            site=site, node=self.nodes[0], as_root=as_root, uid=UID, powers=powers, log=self._log.name
        )
        self._process = subprocess.Popen(
            [*unshare, "bash", "-c", boot, "-", *command],
            stdin=subprocess.DEVNULL,
            stderr=log,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            umask=0o022,
            start_new_session=True,
        )
        os.close(log)

    def scratch(self, node):
        return self.site.local(node) / "scratch" / USER / str(self.job)

    def set_state(self, state):
        """What squeue says of the job."""
        path = self.site.dir / "slurm/jobs" / str(self.job)
        path.with_suffix(".new").write_text(json.dumps(self._facts | {"state": state}))
        path.with_suffix(".new").chmod(0o644)
        path.with_suffix(".new").rename(path)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_until(self, condition, timeout=150):
        """False if the script ends first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self._process.poll() is not None:
                return bool(condition())
            assert time.monotonic() < deadline, f"gave up waiting; the script printed:\n{self.output}"
            time.sleep(0.01)
        return True

    def wait_for(self, text):
        assert self.wait_until(lambda: text in self.output), self.output

    def is_stopped(self):
        """Whether faults.c has stopped it."""
        return (self.site.dir / "slurm/stopped").exists()

    def wait(self):
        """Returns the exit status. A job's directories are then parked."""
        if self.status is None:
            self.wait_until(lambda: False)
            self.status = self._process.returncode
            if self.job:
                (self.site.dir / "slurm/jobs" / str(self.job)).unlink()
                for node in self.nodes:
                    self.site.park(self.job, node, self.attempt)
        return self.status

    def kill(self):
        """The kernel kills all of a namespace's processes with its first, which is unshare's only child."""
        pid = self._process.pid
        while self._process.poll() is None:
            for child in psutil.Process(pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
                self._process.wait()
            time.sleep(0.005)
        self.wait()

    def rescue(self, **options):
        """On each of its nodes in turn."""
        return "".join(self.site.rescue(self.job, node, self.attempt, **options) for node in self.nodes)


def side_by_side(test):
    """For a test that mostly waits. The first to run starts the others of its file, each with a `site` of its
    own if it takes one. It can take no other fixture."""

    @functools.wraps(test)
    def wrapper(request, **_):
        _start_tests(request.session, request.path)[request.node].result()

    names = ["request", *(name for name in inspect.signature(test).parameters if name != "site")]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    wrapper.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    wrapper.in_worker = test
    return wrapper


@functools.cache
def _start_tests(session, path):
    _programs(), _release(), slowfs.program()  # Built here, they are built once.
    first = len(_TESTS)
    _TESTS.extend(item for item in session.items if item.path == path and hasattr(item.function, "in_worker"))
    pool = ProcessPoolExecutor(_AT_ONCE, multiprocessing.get_context("fork"))
    results = {_TESTS[number]: pool.submit(_run_test, number) for number in range(first, len(_TESTS))}
    pool.shutdown(wait=False)
    return results


def _run_test(number):
    item = _TESTS[number]
    test, arguments = item.function.in_worker, item.callspec.params if hasattr(item, "callspec") else {}
    if "site" not in inspect.signature(test).parameters:
        return test(**arguments)
    with Site() as site:
        return test(site, **arguments)
