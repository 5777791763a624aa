"""A first stage-in from SeaweedFS on loopback, against rclone and s3fs-fuse. Start-up is included."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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


def measure():
    if not (seaweedfs.BIN / "weed").exists():
        print("S3 is left out: `tests/rigs/setup bench` found no micromamba", file=sys.stderr)
        return
    with workplace() as directory, seaweedfs.serving(directory / "server", "sets") as url:
        env = s3.environment(url) | {"AWSACCESSKEYID": s3.KEY_ID, "AWSSECRETACCESSKEY": s3.SECRET}
        env |= {"RCLONE_S3_ACCESS_KEY_ID": s3.KEY_ID, "RCLONE_S3_SECRET_ACCESS_KEY": s3.SECRET}
        env |= {"RCLONE_S3_ENDPOINT": url}
        (directory / "bucket").mkdir()

        model = dataset.make("model", directory)
        for number in range(1, SHARDS):
            os.link(model / "weights.bin", model / f"weights-{number}.bin")
        _upload(url, model)
        commands = {"ours": stage_in("s3://sets/model")}
        commands["rclone"] = _rclone("model", "--multi-thread-streams=4", "--multi-thread-cutoff=64M")
        check, work = functools.partial(_check, model), f"S3, {SHARDS} shards of 256 MiB"
        took = medians(directory, 5, commands, env, check)
        yield Result(work, took["ours"], "rclone", took["rclone"], target=1.1)
        if os.access("/dev/fuse", os.W_OK):
            once = medians(directory, 1, {"s3fs": ["sh", "-ec", _S3FS, "model"]}, env, check)
            yield Result(work, took["ours"], "s3fs", once["s3fs"], target=1)

        images = dataset.make("images", directory, scale=0.25)
        _upload(url, images)
        commands = {"ours": stage_in("s3://sets/images")}
        commands["rclone"] = _rclone("images", "--transfers=64", "--fast-list", "--use-server-modtime")
        took = medians(directory, 3, commands, env, functools.partial(_check, images))
        yield Result("S3, 5,000 small objects", took["ours"], "rclone", took["rclone"])
