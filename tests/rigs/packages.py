"""The files that `make package` builds, and a clean system to install them in."""

import atexit
import contextlib
import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from slurm_scratch import __version__
from tests.rigs import first_release
from tests.rigs.installed import CACHE, CHECKOUT

HOME = "/opt/slurm-scratch"
_SUITE = os.environ.get("SCRATCH_TEST_DEBIAN", "bookworm")
_SOURCES = (
    "slurm_scratch",
    "etc",
    "systemd",
    "docs/man",
    "packaging",
    "pyproject.toml",
    "README.md",
    "LICENSE",
)


class Built(NamedTuple):
    wheel: Path
    deb: Path
    rpm: Path
    # The first release has none.
    s3_deb: Path | None
    s3_rpm: Path | None


def copy_sources(directory, version=__version__):
    directory.mkdir()
    subprocess.run(["cp", "-r", "--parents", *_SOURCES, directory], cwd=CHECKOUT, check=True)
    init = directory / "slurm_scratch/__init__.py"
    init.write_text(re.sub(r"__version__ = .*", f'__version__ = "{version}"', init.read_text()))
    return directory


@functools.cache
def _shared_directory():
    """One for all the workers of a test run. The last to end removes it."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID") or os.urandom(8).hex()
    directory = Path(f"/var/tmp/slurm-scratch-packages-{run}")
    directory.mkdir(exist_ok=True)
    directory.chmod(0o755)
    in_use = os.open(directory, os.O_RDONLY)
    fcntl.flock(in_use, fcntl.LOCK_SH)

    def remove():
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)

    atexit.register(remove)
    return directory


@functools.cache
def built(version=__version__):
    """The first release is built from its own sources. Any other version is a label on today's."""
    directory = _shared_directory() / version
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "done").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            directory.chmod(0o755)
            is_first = version == first_release.VERSION
            source = first_release.source() if is_first else copy_sources(directory / "source", version)
            build = [sys.executable, source / "packaging/build.py", "--output", directory]
            subprocess.run([*build, "--cache", CACHE / "wheels"], check=True)
            (directory / "done").touch()
    patterns = ("*.whl", "slurm-scratch_*.deb", "slurm-scratch-[0-9]*.rpm", "*-s3_*.deb", "*-s3-*.rpm")
    return Built(*(next(directory.glob(pattern), None) for pattern in patterns))


class Image:
    """A minimal Debian in a chroot, as an image is built: no network, no /proc, and no disks in /dev."""

    def __init__(self, directory):
        self.clean = CACHE / "debian" / _SUITE
        assert self.clean.is_dir(), "`sudo make test` makes this root"
        self._directory, self.changes = directory, directory / "changes"
        for name in ("changes", "work", "root"):
            (directory / name).mkdir()
        self.changes.chmod(0o755)

    def add(self, file):
        """Returns its path in the image."""
        (self.changes / "srv").mkdir(exist_ok=True)
        shutil.copy(file, self.changes / "srv")
        return f"/srv/{file.name}"

    def systemctl(self, command):
        """The image has no systemd, so this is the machine's. It sees only what was installed."""
        subprocess.run(["systemctl", "--quiet", f"--root={self.changes}", command], check=True)

    def run(self, script, status=0, read_only=""):
        mount = f"mount -t overlay overlay -o lowerdir={self.clean},upperdir=changes,workdir=work root"
        if read_only:
            mount += f" && mount --bind -o ro root{read_only} root{read_only}"
        enter = f'{mount} && exec chroot root bash -euo pipefail -c "$0"'
        done = subprocess.run(
            ["unshare", "--mount", "--net", "sh", "-c", enter, script],
            cwd=self._directory,
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            umask=0o077,
            check=False,
        )
        assert done.returncode == status, done.stdout
        return done.stdout
