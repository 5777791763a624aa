"""The files that `make package` builds, and a clean system to install them in."""

import atexit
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
from tests.rigs.installed import CACHE, CHECKOUT, public_directory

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
def built(version=__version__):
    """The first release is built from its own sources. Any other version is a label on today's."""
    directory = public_directory("packages")
    atexit.register(shutil.rmtree, directory)
    is_first = version == first_release.VERSION
    source = first_release.source() if is_first else copy_sources(directory / "source", version)
    script = source / "packaging/build.py"
    subprocess.run([sys.executable, script, "--output", directory, "--cache", CACHE / "wheels"], check=True)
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
