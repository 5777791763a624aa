"""stage-in to many nodes over links of a fixed speed, with scratch on tmpfs."""

from benchmarks.jobs import medians, timed
from benchmarks.result import Result
from tests.rigs import dataset, slowfs
from tests.rigs.cluster import Cluster

_SINK = """
import socket
connection = socket.create_server(("", 5000)).accept()[0]
while connection.recv(1 << 20):
    pass
"""
_SOURCE = """
import socket, sys, time
connection, start = socket.create_connection(("n2", 5000)), time.perf_counter()
connection.sendall(bytes(int(sys.argv[1])))
connection.shutdown(socket.SHUT_WR)
connection.recv(1)
print(time.perf_counter() - start)
"""


def _wire_time(cluster, size):
    """One copy on one link."""
    cluster.on("n2", f"python -c '{_SINK}' &>/dev/null & until ss -ltn | grep -q :5000; do sleep 0.1; done")
    return float(cluster.on("n1", f"python - {size}", stdin=_SOURCE).stdout)


def _ours(cluster, name, rounds=3):
    check = f"srun diff -r ~/{name} {name}"
    return medians(cluster, rounds, [f"scratch stage-in ~/{name}"], check=check)[0]


def against_peers():
    with Cluster(8, rate="500mbit", local="tmpfs:2G") as cluster:
        for name in "model", "audio", "images":
            size = dataset.size_of(dataset.make(name, cluster.home()))
            work, ours = f"{name} to 8 nodes", _ours(cluster, name)
            target = None if name == "images" else 1.25
            yield Result(work, ours, "wire time", _wire_time(cluster, size), target)
            if name == "model":
                yield Result(work, ours, "sbcast", timed(cluster, "sbcast ~/model/weights.bin $PWD/copy"))
                continue
            packed = f"tar -C ~ -cf own.tar {name}; sbcast own.tar $PWD/all.tar; srun tar -xf all.tar"
            yield Result(work, ours, "tar, sbcast, untar", timed(cluster, packed), None if target else 1 / 3)


def scaling():
    times = {}
    for nodes in 2, 16:
        with Cluster(nodes, rate="200mbit", local="tmpfs:1G") as cluster:
            for name in "model", "audio":
                dataset.make(name, cluster.home())
                times[name, nodes] = _ours(cluster, name, 1)
    for name in "model", "audio":
        yield Result(f"{name} to 16 nodes, 200 Mbit/s", times[name, 16], "to 2 nodes", times[name, 2], 1.2)


def fast_link():
    """Here the processors are the limit, as they would be at 100 Gbit/s."""
    with Cluster(2, local="tmpfs:2G") as cluster:
        size = dataset.size_of(dataset.make("model", cluster.home(), 4))
        yield Result(
            "1 GiB to 2 nodes, no link limit", _ours(cluster, "model"), "wire time", _wire_time(cluster, size)
        )


def bytes_read():
    with Cluster(8, local="tmpfs:1G", setup=slowfs.mount("shared", 0, uncached=True)) as cluster:

        def read_by(command):
            before = slowfs.bytes_read(cluster, "shared")
            timed(cluster, command)
            return (slowfs.bytes_read(cluster, "shared") - before) / 1e6

        size = dataset.size_of(dataset.make("audio", cluster.home())) / 1e6
        work, ours = "read from shared storage, audio to 8 nodes", read_by("scratch stage-in /shared/audio")
        yield Result(work, ours, "the data", size, 1.05, "MB")
        yield Result(work, ours, "cp -a on each", read_by("srun cp -a /shared/audio ."), unit="MB")


def measure():
    yield from against_peers()
    yield from scaling()
    yield from fast_link()
    yield from bytes_read()
