import os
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
