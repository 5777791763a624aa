"""SeaweedFS on loopback: an S3 server that is fast enough to measure against, and checks signatures."""

import contextlib
import json
import socket
import subprocess

import botocore.exceptions

from tests.rigs import s3
from tests.rigs.cluster import wait_until
from tests.rigs.installed import CACHE

BIN = CACHE / "seaweedfs/bin"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def serving(directory, bucket):
    """Yields the URL of a server that has one empty bucket, and keeps its data in a new `directory`."""
    directory.mkdir()
    keys = [{"accessKey": s3.KEY_ID, "secretKey": s3.SECRET}]
    identity = {"name": "rig", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        BIN / "weed",
        "server",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += ["-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    url = f"http://127.0.0.1:{ports['s3.port']}"

    def is_ready():
        assert server.poll() is None, (directory / "log").read_text()
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return s3.client(url).create_bucket(Bucket=bucket)

    with (
        open(directory / "log", "w") as log,
        subprocess.Popen(command, cwd=directory, env={}, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(is_ready, "SeaweedFS")
            yield url
        finally:
            server.kill()
