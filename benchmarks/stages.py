"""The processor time, for each GiB, of each thing that the relay does with a block, and of the least
program that does them all. The peer is `cp` within tmpfs. Start-up is left out."""

import functools
import mmap
import os
import resource
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from benchmarks.result import Result
from benchmarks.touch import touch_memory
from slurm_scratch.staging.files.frames import BLOCK
from tests.rigs import dataset

DISK = "/var/tmp"


class Stages:
    """Each public method returns the seconds that it took."""

    def __init__(self, source):
        self._source, self._fd = source, os.open(source, os.O_RDONLY)
        self._offsets = range(0, source.stat().st_size, BLOCK)
        self._block = mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE)
        self._block.write(os.urandom(BLOCK))

    def _each(self, *steps):
        start = time.thread_time()
        for offset in self._offsets:
            for step in steps:
                step(offset)
        return time.thread_time() - start

    def _read(self, offset):
        os.preadv(self._fd, [self._block], offset)

    def _link(self, sender, receiver):
        """Each end's seconds, over loopback. The kernel charges some of the receiver's work to the sender."""
        with (
            socket.create_server(("127.0.0.1", 0)) as server,
            socket.create_connection(server.getsockname()) as near,
            server.accept()[0] as far,
            ThreadPoolExecutor(1) as pool,
        ):
            receiving = pool.submit(receiver, far)
            return sender(near), receiving.result()

    def _send(self, link):
        return self._each(lambda _: link.sendall(self._block))

    def _receive(self, link):
        buffer = bytearray(BLOCK)
        return self._each(lambda _: link.recv_into(buffer, 0, socket.MSG_WAITALL))

    def cp(self):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(["cp", self._source, copy := self._source.with_name("copy")], check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        copy.unlink()
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    def read(self):
        return self._each(self._read)

    def checksum(self):
        return self._each(lambda _: xxhash.xxh3_64_intdigest(self._block))

    def send(self):
        return self._link(self._send, self._receive)[0]

    def sendfile(self):
        def send(link):
            return self._each(lambda offset: os.sendfile(link.fileno(), self._fd, offset, BLOCK))

        return self._link(send, self._receive)[0]

    def receive(self):
        return self._link(self._send, self._receive)[1]

    def write(self, directory, flags=0):
        """The kernel's later work on what is left in the page cache is not counted."""
        with tempfile.NamedTemporaryFile(dir=directory) as file:
            fd = os.open(file.name, os.O_WRONLY | flags)
            if flags:
                os.posix_fallocate(fd, 0, self._offsets.stop)
            seconds = self._each(functools.partial(os.pwrite, fd, self._block))
            os.close(fd)
        return seconds

    def floor(self):
        """One end reads, the other receives, and each takes the checksum and writes a copy."""

        def end(take, block):
            with tempfile.TemporaryFile(dir=self._source.parent) as copy:
                write = functools.partial(os.pwrite, copy.fileno(), block)
                return self._each(take, lambda _: xxhash.xxh3_64_intdigest(block), write)

        def sender(link):
            return end(lambda offset: (self._read(offset), link.sendall(self._block)), self._block)

        def receiver(link):
            buffer = bytearray(BLOCK)
            return end(lambda _: link.recv_into(buffer, 0, socket.MSG_WAITALL), buffer)

        return sum(self._link(sender, receiver))


def measure(scale=2, turns=5):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        stages = Stages(source := dataset.make("model", Path(memory), scale) / "weights.bin")
        table = {
            "cp": stages.cp,
            "floor": stages.floor,
            "read from the page cache": stages.read,
            "checksum": stages.checksum,
            "send": stages.send,
            "send by sendfile, which the relay does not use": stages.sendfile,
            "receive": stages.receive,
            "write to tmpfs": functools.partial(stages.write, memory),
            f"write to {DISK}": functools.partial(stages.write, DISK),
            f"write to {DISK} with O_DIRECT": functools.partial(stages.write, DISK, os.O_DIRECT),
        }
        size, times = source.stat().st_size, {name: [] for name in table}
        for _ in range(turns):
            touch_memory(4 * size)
            for name, stage in table.items():
                times[name].append(stage() * (1 << 30) / size)
    took = {name: statistics.median(each) for name, each in times.items()}
    cp, floor = took.pop("cp"), took.pop("floor")
    for name, seconds in took.items():
        yield Result(name, seconds, "cp", cp, unit="s/GiB")
    yield Result("the least relay to 2 nodes", floor, "cp on each", 2 * cp, unit="s/GiB")
