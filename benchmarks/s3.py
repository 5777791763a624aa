"""A first stage-in from SeaweedFS on loopback, against rclone, s5cmd and s3fs-fuse. Start-up is included."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import floors
from benchmarks.result import Result
from benchmarks.turns import medians, stage_in, workplace
from tests.rigs import dataset, s3, seaweedfs

SHARDS = 8
# It mounts afresh each time, so that nothing is cached.
_S3FS = """
s3fs sets "$HOME/bucket" -o "url=$AWS_ENDPOINT_URL,use_path_request_style,endpoint=us-east-1"
trap 'umount "$HOME/bucket"' EXIT
cp -r "$HOME/bucket/$0" .
"""


def _upload(url, source):
    client = s3.client(url)

    def put(path):
        client.put_object(Bucket="sets", Key=str(path.relative_to(source.parent)), Body=path.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, (path for path in source.rglob("*") if path.is_file())))
    os.sync()


def _check(source, _, output):
    subprocess.run(["diff", "-r", source, output / source.name], check=True)


def _rclone(name, *options):
    # We compare each range's ETag, and do not hash the whole file afterwards, so rclone need not either.
    options += ("--s3-provider=SeaweedFS", "--ignore-checksum", "--config=/dev/null")
    return [seaweedfs.BIN / "rclone", "copy", *options, f":s3:sets/{name}", name]


@contextlib.contextmanager
def _server():
    with workplace() as directory, seaweedfs.serving(directory / "server", "sets") as url:
        env = s3.environment(url) | {"AWSACCESSKEYID": s3.KEY_ID, "AWSSECRETACCESSKEY": s3.SECRET}
        env |= {"RCLONE_S3_ACCESS_KEY_ID": s3.KEY_ID, "RCLONE_S3_SECRET_ACCESS_KEY": s3.SECRET}
        yield directory, env | {"RCLONE_S3_ENDPOINT": url, "S3_ENDPOINT_URL": url}


def _compare(work, source, env, turns, *rclone_options):
    """Returns our time."""
    name = source.name
    _upload(env["AWS_ENDPOINT_URL"], source)
    commands = {"ours": stage_in(f"s3://sets/{name}"), "rclone": _rclone(name, *rclone_options)}
    commands["s5cmd"] = [seaweedfs.BIN / "s5cmd", "--log=error", "cp", f"s3://sets/{name}/*", f"{name}/"]
    commands["floor"] = [sys.executable, floors.__file__, "fetch", f"sets/{name}/", "."]
    took = medians(source.parent, turns, commands, env, functools.partial(_check, source))
    for peer in "rclone", "s5cmd":
        yield Result(work, took["ours"], peer, took[peer], target=1)
    yield Result("the least Python program that does so", took["floor"], "s5cmd", took["s5cmd"])
    return took["ours"]


def shards(scale=1, turns=5):
    with _server() as (directory, env):
        model, work = dataset.make("model", directory, scale), f"S3, {SHARDS} shards of {256 * scale:g} MiB"
        for number in range(1, SHARDS):
            os.link(model / "weights.bin", model / f"weights-{number}.bin")
        ours = yield from _compare(
            work, model, env, turns, "--multi-thread-streams=4", "--multi-thread-cutoff=64M"
        )
        if os.access("/dev/fuse", os.W_OK) and shutil.which("s3fs"):
            (directory / "bucket").mkdir()
            commands = {"s3fs": ["sh", "-ec", _S3FS, "model"]}
            once = medians(directory, 1, commands, env, functools.partial(_check, model))
            yield Result(work, ours, "s3fs, once", once["s3fs"], target=1)


def objects(count=5000, turns=5):
    with _server() as (directory, env):
        images = dataset.make("images", directory, count / 20_000)
        options = "--transfers=64", "--fast-list", "--use-server-modtime"
        yield from _compare(f"S3, {count:,} small objects", images, env, turns, *options)


def measure():
    if not (seaweedfs.BIN / "weed").exists():
        print("S3 is left out: `tests/rigs/setup bench` found no micromamba", file=sys.stderr)
        return
    yield from shards()
    yield from objects()
