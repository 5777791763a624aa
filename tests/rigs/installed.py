"""The package as a site gets it: a wheel, installed where job users can read it."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# What `tests/rigs/setup` and the rigs keep between runs.
CACHE = Path(os.environ.get("SCRATCH_DEV_CACHE", "/var/cache/slurm-scratch-dev"))


def public_directory(prefix):
    """A new directory that every user can enter, outside /tmp and /home, which the nodes cover."""
    directory = Path(tempfile.mkdtemp(prefix=f"slurm-scratch-{prefix}-", dir="/var/tmp"))
    directory.chmod(0o755)
    return directory


@functools.cache
def wheel(source=CHECKOUT):
    directory = public_directory("wheel")
    atexit.register(shutil.rmtree, directory)
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={directory}"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    return next(directory.glob("*.whl"))


@functools.cache
def environment():
    """One that tests share, and so must not change."""
    return new_environment(wheel())


def new_environment(wheel):
    """A virtual environment with the wheel in it. It borrows the dependencies of the running one."""
    directory = public_directory("env")
    atexit.register(shutil.rmtree, directory)
    umask = os.umask(0o022)
    try:
        venv.create(directory, symlinks=True)
        pip_install(directory, wheel)
        packages = next(directory.glob("lib/python*/site-packages"))
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    finally:
        os.umask(umask)
    return directory


def pip_install(environment, wheel):
    """`pip install -U`"""
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--upgrade"]
    subprocess.run([*pip, "--no-index", "--no-deps", wheel], umask=0o022, check=True, capture_output=True)
