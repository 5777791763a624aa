"""Our tar and zip parsing beside libarchive and the standard library, each feeding the same stage-in."""

import functools
import subprocess
from pathlib import Path

from benchmarks.extract import TARGET, pack, unpack
from benchmarks.result import Result
from benchmarks.turns import medians, workplace
from tests.rigs import dataset
from tests.rigs.installed import environment

READERS = ("ours", "libarchive", "standard")


def _check(source, name, output):
    if name in READERS:
        subprocess.run(["diff", "-r", source, output / "set"], check=True)


def measure():
    program = [environment() / "bin/python", Path(__file__).with_name("library_source.py")]
    with workplace() as directory:
        (empty := directory / "empty.tar").write_bytes(bytes(10240))
        source = dataset.make("images", directory)
        for suffix in "tar", "tar.gz", "zip":
            archive = pack(source, directory / f"set.{suffix}")
            commands = {reader: [*program, reader, archive] for reader in READERS}
            commands |= {"peer": unpack(archive), "start-up": [*program, "ours", empty]}
            took = medians(directory, 3, commands, check=functools.partial(_check, source))
            for reader in READERS:
                time, peer = took[reader] - took["start-up"], unpack(archive)[0]
                yield Result(f"images.{suffix}, {reader}", time, peer, took["peer"], TARGET)
