"""pip installs a working package from a git URL, and from the wheel."""

import subprocess

import pytest

from tests.rigs import trees
from tests.rigs.cluster import NEEDS, Cluster
from tests.rigs.installed import CACHE, public_directory
from tests.rigs.packages import built, copy_sources

pytestmark = pytest.mark.needs(*NEEDS, "git")

MAIN_JOB = """
DATA=$(scratch stage-in ~/data)
srun sh -c 'mkdir "$LOCAL_SCRATCH/ckpt"; cp "$0/sample" "$LOCAL_SCRATCH/ckpt/$SLURMD_NODENAME"' "$DATA"
scratch stage-out ckpt ~/results
"""


def git_url(tmp_path):
    source = copy_sources(tmp_path / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=Test"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://{source}"


def wheel(_):
    return built().wheel


@pytest.fixture
def venv():
    directory = public_directory("pip")
    subprocess.run(["/usr/bin/python3", "-m", "venv", directory], umask=0o022, check=True)
    yield directory
    subprocess.run(["rm", "-r", directory], check=True)


@pytest.mark.parametrize("source", [git_url, wheel])
def test_it_runs_the_main_job(source, venv, tmp_path):
    pip = [venv / "bin/pip", "install", "--quiet", f"--cache-dir={CACHE}/pip", source(tmp_path)]
    subprocess.run(pip, cwd="/", umask=0o022, check=True)
    with Cluster(bin=venv / "bin") as cluster:
        cluster.shell("mkdir data; echo 42 >data/sample")
        cluster.run(MAIN_JOB, "--nodes=2")
        assert trees.read(cluster.home() / "results") == {"n1": "42\n", "n2": "42\n"}
