"""The first release, built from git's history, to upgrade from and to compare with.

if first_release.is_available():
    site = first_release.new_environment()
    with Cluster(bin=site / "bin") as cluster:
        first_release.upgrade(site)
"""

import atexit
import functools
import shutil
import subprocess

from tests.rigs import installed

COMMIT = "8ff06481f44ccfbc060d70ace8427e287133e5b6"
VERSION = "0.1.0"
MISSING = f"this checkout's history lacks release {VERSION} ({COMMIT[:7]})"

_GIT = ["git", "-C", installed.CHECKOUT]


@functools.cache
def is_available():
    """A shallow clone or an unpacked archive does not have it."""
    probe = [*_GIT, "cat-file", "-e", f"{COMMIT}^{{tree}}"]
    return (
        bool(shutil.which("git")) and not subprocess.run(probe, capture_output=True, check=False).returncode
    )


@functools.cache
def source():
    """Its whole tree, tests and benchmarks included."""
    assert is_available(), MISSING
    directory = installed.public_directory("first-release")
    atexit.register(shutil.rmtree, directory)
    archive = subprocess.check_output([*_GIT, "-c", "tar.umask=022", "archive", COMMIT])
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    return directory


@functools.cache
def environment():
    """A virtual environment whose bin/scratch is that release. It is shared, so do not upgrade it."""
    return new_environment()


def new_environment():
    return installed.new_environment(installed.wheel(source()))


def upgrade(environment):
    """`pip install -U` of this checkout, with no `scratch install`."""
    installed.pip_install(environment, installed.wheel())
