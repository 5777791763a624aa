"""The .rpm, as rpm reads it. test_running_jobs.py also runs its scripts."""

import subprocess

import pytest

from slurm_scratch import __version__
from tests.rigs.packages import HOME, built

pytestmark = pytest.mark.needs("rpm")


def query(*options):
    command = ["rpm", "--query", "--package", *options, built().rpm]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_it_is_whole_and_named_for_the_version():
    subprocess.run(["rpm", "--checksig", "--nosignature", built().rpm], check=True)
    assert query("--queryformat=%{NAME} %{VERSION} %{LICENSE}") == [f"slurm-scratch {__version__} MIT"]


def test_it_asks_for_the_pythons_that_it_has_wheels_for():
    lists = [path.split("/")[-1].removesuffix(".sha256") for path in query("--list") if ".sha256" in path]
    assert f"({' or '.join(sorted(lists, reverse=True))})" in query("--requires")


def test_the_s3_package_needs_this_very_version():
    requires = subprocess.check_output(["rpm", "-qp", "--requires", built().s3_rpm], text=True)
    assert f"slurm-scratch = {__version__}-1" in requires


def test_its_files_are_roots_and_it_owns_no_directory_of_the_systems():
    for line in query("--queryformat=[%{FILEMODES:perms} %{FILEUSERNAME}:%{FILEGROUPNAME} %{FILENAMES}\n]"):
        mode, owner, path = line.split()
        assert owner == "root:root"
        assert mode[0] == "l" or mode[1:] in ("rw-r--r--", "rwxr-xr-x")
        assert path.startswith((HOME, "/usr/bin/slurm-scratch", "/usr/share/doc/slurm-scratch"))
