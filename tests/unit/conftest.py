import itertools
import os
import pwd
import subprocess
import sys

import pytest


class Laptop:
    """Runs the real command with no Slurm. `dir` is LOCAL_SCRATCH, and `home` is the working directory."""

    def __init__(self, root):
        self.dir, self.home = root / "scratch", root / "home"
        self.dir.mkdir()
        self.home.mkdir()
        (root / "config.yaml").touch()
        self.env = {"PATH": os.defpath, "HOME": str(self.home), "LOCAL_SCRATCH": str(self.dir)}
        self.env |= {"SCRATCH_CONFIG": str(root / "config.yaml"), "TMPDIR": str(root), "LC_ALL": "C.UTF-8"}

    def start(self, *arguments, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-m", "slurm_scratch", *arguments]
        return subprocess.Popen(
            command, cwd=self.home, env=self.env, errors="surrogateescape", **pipes | options
        )

    def __call__(self, *arguments, status=0, stdin=""):
        with self.start(*arguments) as child:
            try:
                stdout, stderr = child.communicate(stdin)
            finally:
                child.kill()
        assert (child.returncode, "Traceback" in stderr) == (status, False), stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)


@pytest.fixture
def scratch(tmp_path):
    return Laptop(tmp_path)


@pytest.fixture
def job(scratch, tmp_path):
    """`scratch` as a job on one node, which has a `cache`. `next()` starts another job."""
    user, ids = pwd.getpwuid(os.getuid()).pw_name, map(str, itertools.count(1))
    (tmp_path / "config.yaml").write_text(f"root: {tmp_path}/local\n")
    scratch.cache = tmp_path / "local/cache" / user
    scratch.cache.mkdir(parents=True)

    def start():
        scratch.dir = tmp_path / "local/scratch" / user / next(ids)
        scratch.dir.mkdir(parents=True)
        scratch.env |= {"SLURM_JOB_ID": scratch.dir.name, "LOCAL_SCRATCH": str(scratch.dir)}
        scratch.env |= {"SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}

    scratch.next = start
    start()
    return scratch
