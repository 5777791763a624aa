"""Nodes with a slow network that their names lead to, a fast one, and addresses that lead nowhere."""

import random
import re

import pytest

from slurm_scratch.units import MiB
from tests.rigs import trees
from tests.rigs.cluster import Cluster

pytestmark = pytest.mark.needs("nft")

DECOYS = """
ip link add docker0 type veth peer name container; ip link set container up
ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up
ip addr add 10.79.0.${HOSTNAME#n}/24 dev ib0
nft 'table inet t { chain c { type filter hook input priority 0; ip daddr 10.79.0.0/24 drop; }; }'
"""
# Runs `scratch`, and notes each relay's secret.
WATCHED = """
import sys
from slurm_scratch.cli.main import main
from slurm_scratch.staging.transports import dialing

def proof(terms, *arguments, real=dialing.Terms.proof):
    with open("secret", "w") as file:
        file.write(terms.secret)
    return real(terms, *arguments)

dialing.Terms.proof = proof
main()
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3, rate="10mbit", fast="200mbit", local="tmpfs:100M") as cluster:
        for node in cluster.nodes:
            cluster.on(node, f"set -e; {DECOYS}")
        files = {"data": random.Random(1).randbytes(24 * MiB), "small": "text", "watched.py": WATCHED}
        cluster.give(trees.write(cluster.home(), files))
        yield cluster
        assert not cluster.drained()


def stage(cluster, name, command="scratch stage-in"):
    script = f"SCRATCH_DEBUG=1 {command} {name}; srun bash -c 'cmp {name} $LOCAL_SCRATCH/{name}'"
    return cluster.run(script, "--nodes=3")


def test_the_relay_takes_the_fast_network_and_debug_tells_all_but_its_secret(cluster):
    before = cluster.sent("eth0")
    output = stage(cluster, "data", "python watched.py stage-in --via relay")
    assert cluster.sent("eth0") - before < 6 * MiB
    assert "transport: relay, as --via says so" in output
    for here, there in (1, 2), (2, 3), (3, 1):
        assert f"n{here}: link to n{there}: 10.78.0.{here} -> 10.78.0.{there} (ib0) port " in output
        assert f"not using n{there}'s 10.79.0.{there} (ib0): no answer" in output
        assert re.search(rf"n{here}: carried to n{there} in the same time: .*\(eth0\) \d", output)
        (waits,) = re.findall(rf"n{here}: Ring.carry took .* bytes; waited for (.*)", output)
        assert set(re.findall(r"(\w+) [\d.]+s", waits)) == {"source", "network", "disk"}
    secret = (cluster.home() / "secret").read_text()
    assert len(secret) == 64 and secret[:16] not in output


def test_auto_reads_directly_from_storage_that_is_faster_than_any_link(cluster):
    output = stage(cluster, "data")
    assert re.search(r"transport: direct, as each node reads \S+ \w+/s .* a link carries \S+ \w+/s", output)


@pytest.mark.parametrize(("network", "address"), [("eth0", "10.77.0"), ("10.78.0.0/16", "10.78.0")])
def test_staging_network_confines_the_relay(cluster, network, address):
    (cluster.home() / "config.yaml").write_text(f"staging:\n  network: {network}\n")
    output = stage(cluster, "small", "SCRATCH_CONFIG=config.yaml scratch stage-in --via relay")
    listening = re.findall(r"listening on (\S+) \(\w+\)$", output, re.MULTILINE)
    assert sorted(listening) == [f"{address}.{number}" for number in (1, 2, 3)]
    assert set(re.findall(r"-> ([\d.]+)", output)) == set(listening)
