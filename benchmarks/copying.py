"""Copies on one node, between scratch on XFS and a local disk or a file server that is 1 ms away."""

from benchmarks.jobs import medians, timed
from benchmarks.result import Result
from tests.rigs import dataset, seaweedfs
from tests.rigs.cluster import Cluster

# Debian's is old, and stands in only where there is no other.
RCLONE = f"PATH={seaweedfs.BIN}:$PATH rclone copy --config /dev/null --transfers 64 --checkers 64"


def _on_one_node(part):
    def with_cluster():
        with Cluster(1, local="xfs") as cluster:
            dataset.make("images", cluster.home())
            yield from part(cluster)

    return with_cluster


@_on_one_node
def small_files_in(cluster):
    commands = ["scratch stage-in /slow/images", f"{RCLONE} /slow/images images"]
    ours, rclone = medians(cluster, 5, commands, slow=True, check="diff -r ~/images images")
    yield Result("images through slowfs", ours, "rclone", rclone, 1)
    for peer in "cp -a", "rsync -a":
        yield Result("images through slowfs", ours, peer, timed(cluster, f"{peer} /slow/images .", slow=True))


@_on_one_node
def small_files_out(cluster):
    options = {"before": "cp -a ~/images .", "check": "diff -r images ~/out; rm -r ~/out", "slow": True}
    (ours,) = medians(cluster, 5, ["scratch stage-out images /slow/out"], **options)
    peer = timed(cluster, "cp -a images /slow/out", **options)
    yield Result("stage-out of images to slowfs", ours, "cp -a", peer, 1 / 5)


@_on_one_node
def large_file(cluster):
    for scale, size in (1, "256 MiB"), (8, "2 GiB"):
        dataset.make("model", cluster.home(), scale)
        for top, place in ("~", "the page cache"), ("/slow", "slowfs"):
            commands = [f"{command} {top}/model/weights.bin" for command in ("scratch stage-in", "cp -t .")]
            ours, peer = medians(cluster, 5, commands, slow=True, check="cmp weights.bin ~/model/weights.bin")
            yield Result(f"one file of {size} from {place}", ours, "cp", peer, 1)


def measure():
    for part in small_files_in, small_files_out, large_file:
        yield from part()
