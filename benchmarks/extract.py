"""--extract on one node against tar and unzip, less the time that it takes to unpack an empty archive."""

import functools
import subprocess

from benchmarks.result import Result
from benchmarks.turns import medians, stage_in, workplace
from tests.rigs import dataset

ARCHIVES = {
    "model": ["tar"],
    "audio": ["tar", "tar.gz", "tar.zst", "zip"],
    "images": ["tar", "tar.gz", "zip"],
}
TARGET = 1.2


def pack(source, archive):
    tool = ["zip", "-qr"] if archive.suffix == ".zip" else ["tar", "-caf"]
    subprocess.run([*tool, archive, "."], cwd=source, check=True)
    return archive


def unpack(archive):
    return ["unzip", "-q", archive] if archive.suffix == ".zip" else ["tar", "-xf", archive]


def _check(source, name, output):
    if name != "start-up":
        subprocess.run(["diff", "-r", source, output / "set" if name == "ours" else output], check=True)


def measure():
    with workplace() as directory:
        empty = directory / "empty.tar"
        empty.write_bytes(bytes(10240))
        for name, suffixes in ARCHIVES.items():
            source = dataset.make(name, directory)
            for suffix in suffixes:
                archive = pack(source, directory / f"set.{suffix}")
                commands = {"ours": stage_in("--extract", archive), "peer": unpack(archive)}
                commands["start-up"] = stage_in("--extract", empty)
                took = medians(directory, 3, commands, check=functools.partial(_check, source))
                archive.unlink()
                ours = took["ours"] - took["start-up"]
                yield Result(f"extract {name}.{suffix}", ours, unpack(archive)[0], took["peer"], TARGET)
