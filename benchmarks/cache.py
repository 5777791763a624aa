"""What --cache costs the first job and saves the next, for `audio` through slowfs on one node."""

from benchmarks.jobs import medians
from benchmarks.result import Result
from tests.rigs import dataset, slowfs
from tests.rigs.cluster import Cluster

PLAIN, CACHED = "scratch stage-in /slow/audio", "scratch stage-in --cache /slow/audio"


def measure():
    with Cluster(1, local="xfs") as cluster:
        dataset.make("audio", cluster.home())
        options = {"before": "scratch cache clear", "check": "diff -r ~/audio audio/", "slow": True}
        cold, plain = medians(cluster, 7, [CACHED, PLAIN], **options)
        yield Result("cold --cache", cold, "plain stage-in", plain, 1.05)
        cluster.run(CACHED)
        version, warm = medians(cluster, 9, ["scratch --version", CACHED], slow=True)
        yield Result("warm --cache", warm, "scratch --version", version, 1.5)
        assert slowfs.bytes_read(cluster, "slow") == 0
