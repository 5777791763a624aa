"""The last release, built from git's history, as a peer."""

import subprocess

from benchmarks.turns import workplace
from tests.rigs import installed

COMMIT = "ea2456645c0cc5ad8e62b756e496945e2c96a141"
VERSION = "0.2.1"


def environment():
    """A virtual environment whose bin/scratch is that release."""
    with workplace() as source:
        archive = subprocess.check_output(["git", "-C", installed.CHECKOUT, "archive", COMMIT])
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        return installed.new_environment(installed.wheel(source))
