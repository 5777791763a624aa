"""The private environment, unpacked into a directory for the Python that runs the tests."""

import importlib.metadata
import io
import os
import re
import subprocess
import sys
import tarfile

import pytest
import zstandard
from packaging.requirements import Requirement

from slurm_scratch import __version__
from tests.rigs import s3
from tests.rigs.installed import CHECKOUT
from tests.rigs.packages import HOME, built

pytestmark = pytest.mark.needs("dpkg-deb")

PYTHON = "python{}.{}".format(*sys.version_info)


def switch(root, version, *others):
    """Returns the environment's Python."""
    home = root / HOME[1:]
    for deb in built(version).deb, *others:
        subprocess.run(["dpkg-deb", "--extract", deb, root], check=True)
    if not (home / f"wheels/{PYTHON}.sha256").exists():
        pytest.skip(f"the packages are not built for {PYTHON}")
    subprocess.run([sys.executable, "-I", home / "libexec/environment.py", "switch"], check=True)
    return home / "bin/python"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


def test_the_compiled_libraries_fit_this_python(root, tmp_path):
    python, archive = switch(root, __version__), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(CHECKOUT / "LICENSE", "LICENSE")
    (tmp_path / "data.tar.zst").write_bytes(zstandard.compress(archive.getvalue()))
    run = ["run", "--extract", "--in", "data.tar.zst", "--", "sh", "-c", 'cat "$SCRATCH_IN/LICENSE"']
    printed = subprocess.check_output([python, "-I", "-m", "slurm_scratch", *run], cwd=tmp_path)
    assert printed == (CHECKOUT / "LICENSE").read_bytes()
    subprocess.run([python, "-I", "-c", "import inflate64, msgspec, xxhash"], check=True)


def test_the_s3_package_reads_a_bucket(tmp_path):
    python = switch(tmp_path / "root", __version__, built().s3_deb)
    with s3.Server() as server:
        server.client.create_bucket(Bucket="data")
        server.client.put_object(Bucket="data", Key="labels", Body=b"42")
        run = ["run", "--in", "s3://data/labels", "--", "sh", "-c", 'cat "$SCRATCH_IN"']
        env = {"PATH": os.defpath, "HOME": str(tmp_path), **s3.environment(server.url)}
        assert subprocess.check_output([python, "-Im", "slurm_scratch", *run], env=env, cwd=tmp_path) == b"42"


def test_a_release_outlives_upgrades_for_as_long_as_a_process_may_use_it(root):
    python, releases = switch(root, __version__), root / HOME[1:] / "releases"
    (older := releases / "older").mkdir()
    late_import = "print(flush=True); input(); import slurm_scratch; print(slurm_scratch.__version__)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-I", "-c", late_import], **pipes) as process:
        process.stdout.readline()
        switch(root, "99.0")
        assert older.exists()
        assert process.communicate("\n")[0] == f"{__version__}\n"
    assert subprocess.check_output([python, "-Im", "slurm_scratch", "--version"]) == b"slurm-scratch 99.0\n"
    switch(root, __version__)
    assert sorted(path.name.split("-")[0] for path in releases.iterdir()) == [__version__, "99.0"]


def test_the_pinned_libraries_are_those_that_the_project_asks_for():
    text = (CHECKOUT / "packaging/requirements.txt").read_text()
    pins = re.findall(r"^([\w-]+)==(\S+)", text, re.MULTILINE)
    for wanted in map(Requirement, importlib.metadata.requires("slurm-scratch")):
        if not wanted.marker or wanted.marker.evaluate({"extra": "s3"}):
            versions = [version for name, version in pins if name == wanted.name.lower()]
            assert versions and all(map(wanted.specifier.contains, versions)), wanted
