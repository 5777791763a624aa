"""torch.compile on the CPU finds in a second job what it compiled in the first."""

import subprocess

import pytest

from tests.rigs import trees
from tests.rigs.cluster import NEEDS
from tests.rigs.installed import CACHE

pytestmark = [pytest.mark.needs(*NEEDS, "g++"), pytest.mark.timeout(1200)]

MODEL = """
import torch
x = torch.arange(1000.0)
print("right", torch.allclose(torch.compile(lambda x: (x * 2 + 1).sum())(x), (x * 2 + 1).sum()))
"""
COMPILER = """#!/bin/sh
case "$*" in *" -shared "*) echo compiling >>~/compiled ;; esac
exec g++ "$@"
"""


@pytest.mark.parametrize(
    "launch", [f"{CACHE}/torch/bin/python", f"scratch run --env {CACHE}/torch -- python"]
)
def test_a_second_job_compiles_nothing(cluster, launch):
    home = trees.write(cluster.home(), {"model.py": MODEL, "bin/g++": COMPILER})
    subprocess.run(["chmod", "a+x", home / "bin/g++"], check=True)
    script = f": >compiled; CXX=~/bin/g++ {launch} model.py"
    counts = []
    for _ in range(2):
        assert "right True" in cluster.run(script, "--nodelist=n1", timeout=600)
        counts.append((home / "compiled").read_text().count("compiling"))
    assert counts[0] > counts[1] == 0
    cluster.run("scratch cache clear", "--nodelist=n1")
    assert not list(cluster.local("n1").glob("cache/alice/*"))
