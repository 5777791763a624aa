"""stage-in to many nodes over links of a fixed speed, with scratch on tmpfs. Each figure is a median of five
turns. The rig's storage is faster than its links, so rows about the relay ask for it."""

import re
import statistics

from benchmarks import release
from benchmarks.jobs import each_median, in_turns, timed
from benchmarks.result import Result
from tests.rigs import dataset, slowfs
from tests.rigs.cluster import Cluster

TURNS = 5
RELAY = "scratch stage-in --via relay"

_SINK = """
import socket
connection, buffer = socket.create_server(("", 5000)).accept()[0], bytearray(1 << 20)
while connection.recv_into(buffer):
    pass
"""
_SOURCE = """
import socket, sys, time
connection, start = socket.create_connection((sys.argv[1], 5000)), time.perf_counter()
connection.sendall(bytes(int(sys.argv[2])))
connection.shutdown(socket.SHUT_WR)
connection.recv(1)
print(time.perf_counter() - start)
"""
# The whole machine's, so that the agents and the kernel's work for the network are counted.
_BUSY = "awk '/^cpu / { print \"busy\", $2 + $3 + $4 + $7 + $8 }' /proc/stat"


def _wire_time(cluster, size, address="n2"):
    """One copy in one flow on one link."""
    cluster.on("n2", f"python -c '{_SINK}' &>/dev/null & until ss -ltn | grep -q :5000; do sleep 0.1; done")
    return float(cluster.on("n1", f"python - {address} {size}", stdin=_SOURCE).stdout)


def _data(cluster, name, scale=1):
    return dataset.size_of(dataset.make(name, cluster.home(), scale))


def _turns(cluster, name, *commands, touch=True):
    """Each command's times. They take turns, and what each wrote is compared with the source once."""
    checks = [f"srun diff -r ~/{name} {name}"] + [":"] * (TURNS - 1)
    turns = [[timed(cluster, command, check=check, touch=touch) for command in commands] for check in checks]
    return list(zip(*turns, strict=True))


def two_networks():
    with Cluster(4, rate="100mbit", fast="1gbit", local="tmpfs:1G") as cluster:
        size, before = _data(cluster, "model"), cluster.sent("eth0")
        (times,) = _turns(cluster, "model", f"{RELAY} ~/model")
        slow, work = (cluster.sent("eth0") - before) / TURNS, "model to 4 nodes, two networks"
        wire = _wire_time(cluster, size, "10.78.0.2")
        yield Result(work, statistics.median(times), "the fast one's wire time", wire, 1.3)
        yield Result(f"{work}, on all slow links", slow / 1e6, "the data", size / 1e6, 0.02, "MB")


def fast_storage():
    with Cluster(4, rate="100mbit", local="tmpfs:1G") as cluster:
        _data(cluster, "model")
        (cluster.home() / "empty").mkdir()
        ours, peer = map(
            statistics.median, _turns(cluster, "model", "scratch stage-in ~/model", "srun cp -a ~/model .")
        )
        (start,) = map(statistics.median, _turns(cluster, "empty", "scratch stage-in ~/empty"))
        work = "model to 4 nodes, storage faster than the network"
        yield Result(work, ours, "cp -a on each", peer)
        yield Result(f"{work}, after start-up", ours - start, "cp -a on each", peer, 1.3)


def slow_storage():
    with Cluster(8, local="tmpfs:1G", setup=slowfs.mount("shared", 1000, uncached=True)) as cluster:

        def read_by(command):
            before = slowfs.bytes_read(cluster, "shared")
            timed(cluster, command)
            return (slowfs.bytes_read(cluster, "shared") - before) / 1e6

        size, work = (
            _data(cluster, "audio") / 1e6,
            "read from storage slower than the network, audio to 8 nodes",
        )
        turns = [read_by("scratch stage-in /shared/audio") for _ in range(TURNS)]
        yield Result(work, statistics.median(turns), "the data", size, 1.05, "MB")
        yield Result(f"{work}, the worst turn", max(turns), "the data", size, 1.05, "MB")


def capped_flows():
    with Cluster(4, rate="1gbit", local="tmpfs:1G") as cluster:
        wire = _wire_time(cluster, _data(cluster, "model"))
    with Cluster(4, rate="1gbit", flow="250mbit", local="tmpfs:1G") as cluster:
        size, work = _data(cluster, "model"), "model to 4 nodes, each flow capped at a quarter of the link"
        ours = statistics.median(_turns(cluster, "model", f"{RELAY} ~/model")[0])
        yield Result(work, ours, "the link's wire time", wire, 1.4)
        yield Result(work, ours, "one flow", _wire_time(cluster, size))


def processor_time():
    """Here the processors are the limit, as they would be at 100 Gbit/s."""
    with Cluster(2, local="tmpfs:2G") as cluster:
        _data(cluster, "model", 4)

        def busy(command):
            timed(cluster, command, before=f"sync; {_BUSY} >~/busy", check=f"{_BUSY} >>~/busy")
            before, after = map(int, re.findall(r"\d+", (cluster.home() / "busy").read_text()))
            return (after - before) / 100

        commands = f"{RELAY} ~/model", "scratch stage-in ~/model", "srun cp -a ~/model ."
        turns = [[busy(command) for command in commands] for _ in range(TURNS)]
        relay, auto, peer = map(statistics.median, zip(*turns, strict=True))
        for via, ours in ("relay", relay), ("auto", auto):
            yield Result(f"processor time for 1 GiB to 2 nodes, {via}", ours, "cp -a on each", peer, 1.25)


def _eight_nodes(name, target, touch=True, scale=1):
    with Cluster(8, rate="500mbit", local="tmpfs:2G") as cluster:
        work = f"{name} to 8 nodes" + ("" if touch else ", no memory touched beforehand")
        wire = _wire_time(cluster, _data(cluster, name, scale))
        (times,) = _turns(cluster, name, f"{RELAY} ~/{name}", touch=touch)
        yield Result(work, statistics.median(times), "wire time", wire, target)
        yield Result(f"{work}, the worst turn", max(times), "wire time", wire)


def model():
    return _eight_nodes("model", 1.15)


def audio():
    return _eight_nodes("audio", 1.1)


def audio_untouched():
    return _eight_nodes("audio", 1.1, touch=False)


def images():
    return _eight_nodes("images", 1.25)


def start_up(turns=9):
    """The floor starts Python on each node, with the modules that any agent needs, and copies nothing."""
    python = "python -I -c"
    commands = [
        "scratch stage-in --to ours$turn small",
        f"{release.environment()}/bin/scratch stage-in --to old$turn small",
        f"{python} 'import typer'; srun {python} 'import json, threading, typing'",
    ]
    with Cluster(8, local="tmpfs:100M") as cluster:
        check = "srun bash -c 'cmp small $LOCAL_SCRATCH/ours1/small'"
        script = f"seq 1000 >small\n{in_turns(commands, turns)}\n{check}"
        ours, old, floor = each_median(cluster.run(script, "--nodes=8"))
    yield Result("one small file to 8 nodes", ours, release.VERSION, old, 0.5)
    yield Result("the floor for that", floor, release.VERSION, old)


def against_sbcast():
    """Once each, as the peers are slow. The chart is drawn from these."""
    with Cluster(8, rate="500mbit", local="tmpfs:2G") as cluster:
        for name in "model", "audio", "images":
            work, wire = f"{name} to 8 nodes, once", _wire_time(cluster, _data(cluster, name))
            yield Result(work, ours := timed(cluster, f"{RELAY} ~/{name}"), "wire time", wire)
            if name == "model":
                yield Result(work, ours, "sbcast", timed(cluster, "sbcast ~/model/weights.bin $PWD/copy"))
                continue
            packed = f"tar -C ~ -cf own.tar {name}; sbcast own.tar $PWD/all.tar; srun tar -xf all.tar"
            yield Result(work, ours, "tar, sbcast, untar", timed(cluster, packed), 1 / 3)


def sixteen_nodes():
    """Once."""
    with Cluster(16, rate="200mbit", local="tmpfs:1G") as cluster:
        wire = _wire_time(cluster, _data(cluster, "model"))
        yield Result(
            "model to 16 nodes, 200 Mbit/s", timed(cluster, f"{RELAY} ~/model"), "wire time", wire, 1.2
        )


PARTS = (
    *(two_networks, fast_storage, slow_storage, capped_flows, processor_time),
    *(model, audio, audio_untouched, images, start_up, against_sbcast, sixteen_nodes),
)


def measure():
    for part in PARTS:
        yield from part()
