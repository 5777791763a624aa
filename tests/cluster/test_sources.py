"""Archives and S3 to several nodes, by each transport. Each source is read once."""

import collections
import json
import random
import shutil
import subprocess

import pytest

from tests.rigs import s3, trees
from tests.rigs.cluster import Cluster, wait_until

pytestmark = pytest.mark.needs("zip", "zstd", "mkfs.xfs")

FILES = {f"part{n % 3}/{n}.wav": random.Random(n).randbytes(40_000) for n in range(30)}
FILES |= {"weights": random.Random(0).randbytes(24_000_000), "empty": b""}
SIZE = sum(map(len, FILES.values()))
# The login host, on the cluster's own network, which leads nowhere else.
HOST, PORT = "10.77.0.254", 9000
AWS = "export " + " ".join(
    f"{name}={value}" for name, value in s3.environment(f"http://{HOST}:{PORT}").items()
)
UPLOAD = f"""
import pathlib, s3
client = s3.client("http://{HOST}:{PORT}")
client.create_bucket(Bucket="sets")
for path in filter(pathlib.Path.is_file, [*pathlib.Path("data").rglob("*"), pathlib.Path("packed.tar.zst")]):
    client.put_object(Bucket="sets", Key=str(path), Body=path.read_bytes())
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3, local="xfs:320M") as cluster:
        home = cluster.home()
        trees.write(home / "data", FILES)
        packing = "tar -cf ../plain.tar .; tar --zstd -cf ../packed.tar.zst .; zip -qr ../zipped.zip ."
        subprocess.run(["sh", "-ec", packing], cwd=home / "data", check=True)
        shutil.copy(s3.__file__, home)
        cluster.give(home)
        cluster.shell(f"{AWS}; python s3.py {HOST} {PORT} reads </dev/null >s3.log 2>&1 &")
        is_up = f"exec 3<>/dev/tcp/{HOST}/{PORT}"
        wait_until(lambda: not cluster.shell(is_up, check=False).returncode, "the S3 server")
        cluster.shell(f"{AWS}; python", stdin=UPLOAD)
        yield cluster


@pytest.fixture
def bytes_served(cluster):
    log = cluster.home() / "reads"
    log.write_text("")
    return lambda: sum(int(line.split()[-1]) for line in log.read_text().splitlines())


def run(cluster, script):
    """The lines that a job on all the nodes prints on its stdout."""
    cluster.run(f"{AWS}\n{{\n{script}\n}} >printed", "--nodes=3")
    return (cluster.home() / "printed").read_text().splitlines()


def same_everywhere(*names):
    check = f'for name in {" ".join(names)}; do diff -r data "$LOCAL_SCRATCH/$name" || exit; done; hostname'
    return f"srun bash -c '{check}' | sort"


@pytest.mark.parametrize("via", ["relay", "sbcast"])
def test_every_node_gets_each_source_from_one_read(cluster, bytes_served, via):
    lines = run(
        cluster,
        f"""sources=(plain.tar zipped.zip s3://sets/data s3://sets/packed.tar.zst)
        scratch stage-in --json --via {via} --extract "${{sources[@]}}" >report
        {same_everywhere("plain", "zipped", "data", "packed")}
        srun find "$LOCAL_SCRATCH/.scratch-work" -type f -size +1k""",
    )
    assert lines == cluster.nodes
    assert [staged["via"] for staged in json.loads((cluster.home() / "report").read_text())] == [via] * 4
    assert 0 <= bytes_served() - SIZE - (cluster.home() / "packed.tar.zst").stat().st_size < 1000


def test_an_archive_on_one_node_alone_reaches_them_all(cluster):
    script = "cp plain.tar zipped.zip /tmp; scratch stage-in --extract /tmp/plain.tar /tmp/zipped.zip >&2"
    assert run(cluster, f"{script}\n{same_everywhere('plain', 'zipped')}") == cluster.nodes


@pytest.mark.parametrize("via", ["relay", "sbcast"])
def test_shards_hold_each_wanted_file_once(cluster, bytes_served, via):
    lines = run(
        cluster,
        f"""mkdir -p more/part0; echo new >more/part0/0.wav; ln -f more/part0/0.wav more/twin.wav
        cp plain.tar grown.tar; tar -rf grown.tar -C more part0/0.wav twin.wav
        sources=(grown.tar zipped.zip s3://sets/data)
        scratch stage-in --via {via} --shard --include '*.wav' --extract "${{sources[@]}}" >&2
        srun bash -c 'cd "$LOCAL_SCRATCH"; find * -type f -printf "$(hostname) %p %s\\n"'""",
    )
    found = [line.split() for line in lines]
    names = ["grown", "zipped", "data"]
    expected = {f"{name}/{path}": "40000" for name in names for path in FILES if path.endswith(".wav")}
    expected |= {"grown/part0/0.wav": "4", "grown/twin.wav": "4"}
    assert sorted((path, size) for _, path, size in found) == sorted(expected.items())
    shares = collections.Counter((node, path.split("/")[0]) for node, path, _ in found)
    assert len(shares) == 9 and set(shares.values()) <= {10, 11}
    assert bytes_served() == 30 * 40_000


def test_a_later_job_finds_them_in_the_cache(cluster, bytes_served):
    stage = "scratch stage-in --json --cache --extract plain.tar zipped.zip s3://sets/data"
    for cached_nodes in 0, 3:
        lines = run(cluster, f"{stage} >report\n{same_everywhere('plain', 'zipped', 'data')}")
        report = json.loads((cluster.home() / "report").read_text())
        assert (lines, [staged["cached_nodes"] for staged in report]) == (cluster.nodes, [cached_nodes] * 3)
    assert bytes_served() == SIZE
    run(cluster, "srun scratch cache clear")


def test_the_cache_and_a_repeat_notice_a_change_of_the_same_size_and_second(cluster):
    put = f's3.client("http://{HOST}:{PORT}").put_object(Bucket="sets", Key="ref/a", Body=sys.argv[1])'
    lines = run(
        cluster,
        f"""for text in 'old ' 'new '; do
            python -c 'import s3, sys; {put}' "$text"
            scratch stage-in s3://sets/ref >&2; scratch stage-in --cache --to cached s3://sets/ref >&2
            srun cat "$LOCAL_SCRATCH"/{{.,cached}}/ref/a; echo
        done""",
    )
    assert lines == ["old " * 6, "new " * 6]


def test_a_truncated_archive_and_one_that_outgrows_the_disk_leave_nothing(cluster):
    *messages, last = run(
        cluster,
        """head -c 20M plain.tar >cut.tar
        mkdir /tmp/zeros; truncate -s 10M /tmp/zeros/{1..40}; tar --zstd -cf many.tar.zst -C /tmp zeros
        truncate -s 400M /tmp/vast; tar --zstd -cf vast.tar.zst -C /tmp vast; zip -qj1 vast.zip /tmp/vast
        for archive in cut.tar many.tar.zst vast.tar.zst vast.zip; do
            scratch stage-in --extract $archive 2>errors || echo "$? $(tail -2 errors | head -1)"
        done
        srun find "$LOCAL_SCRATCH" -type f -size +1k | wc -l""",
    )
    causes = ["cut.tar is truncated", "no space left", "vast needs 400 MiB", "vast needs 400 MiB"]
    for message, cause in zip(messages, causes, strict=True):
        assert message.startswith("1 scratch: ") and cause in message
    assert last == "0"
