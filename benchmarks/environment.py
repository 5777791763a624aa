"""`import torch` from a venv behind slowfs: in place, and with --env."""

import subprocess

from benchmarks.jobs import medians
from benchmarks.result import Result
from tests.rigs.cluster import Cluster
from tests.rigs.installed import CACHE

IMPORT = "python -c 'import torch'"
IN_PLACE, COPIED = f"/slow/venv/bin/{IMPORT}", f"scratch run --env /slow/venv -- {IMPORT}"


def measure(turns=5):
    with Cluster(1, local="xfs") as cluster:
        subprocess.run(["cp", "-a", CACHE / "torch", cluster.home() / "venv"], check=True)
        cluster.give(cluster.home() / "venv")
        (cold,) = medians(cluster, turns, [COPIED], slow=True, before="scratch cache clear")
        commands = [IN_PLACE, COPIED, "scratch run --env /slow/venv -- true"]
        in_place, warm, check = medians(cluster, turns, commands, slow=True)
        yield Result("import torch, cold --env", cold, "in place", in_place, 1.5)
        yield Result("import torch, warm --env", warm, "in place", in_place, 0.5)
        yield Result("of which start-up and the check for changes", check, "in place", in_place)
