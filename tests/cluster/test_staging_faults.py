"""Each fault ends a copy with an error that says where, and leaves no partial file and no process."""

import os
import random
import re
import shutil

import pytest

from tests.rigs import trees
from tests.rigs.cluster import Cluster, wait_until

pytestmark = pytest.mark.needs("nft")

CONFIG = "staging:\n  via: relay\n  readers: 1\n  ports: 50000-50001\n  stall_timeout: 6s\n"
FILES = {f"{number}.bin": random.Random(number).randbytes(8 << 20) for number in range(6)}
# The job stays, so that its scratch can be looked at.
HOLD = 'echo "status $?"; until [[ -e go ]]; do sleep 0.1; done'

STRANGER = """
import os, socket
connections = received = 0
while not os.path.exists("stop"):
    for address in ("n2", 50000), ("n2", 50001):
        with socket.socket() as connection:
            if connection.connect_ex(address) == 0:
                connections += 1
                open("connected", "w").close()
                try:
                    connection.sendall(bytes(64))
                    received += len(connection.recv(1))
                except OSError:
                    pass
print("connected", connections > 0, "received", received)
"""


@pytest.fixture(scope="module")
def running():
    with Cluster(3, config=CONFIG, rate="100mbit", local="tmpfs:100M") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.give(trees.write(running.home() / "data", FILES))
    yield running
    (running.home() / "go").touch()
    wait_until(lambda: not running.on("login", "squeue --noheader").stdout, "the job to end")
    assert not running.drained()
    running.on("n2", "nft flush ruleset; rm -f /local/filler")
    for path in running.home().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def held(job, node):
    """The size of each file in a job's directory on a node."""
    top = job.cluster.local(node) / "scratch/alice" / job.id
    listing = job.cluster.on(
        node, f"find /local/scratch/alice/{job.id} -type f -printf '%s %P\\0'", check=False
    )
    return {top / line.split(" ", 1)[1]: int(line.split()[0]) for line in listing.stdout.split("\0")[:-1]}


def under_way(cluster, command="scratch stage-in data", after=""):
    job = cluster.submit(f"{command}; {HOLD}; {after}", "--nodes=3")
    wait_until(lambda: sum(held(job, "n3").values()) > 1 << 20, "the copy to start")
    return job


def failure(job, status=1):
    job.wait_for("status")
    assert f"status {status}\n" in job.output, job.output
    own = re.compile(r"sleep|slurm_script")
    wait_until(lambda: all(map(own.search, job.cluster.processes())), "all but the script to end", 10)
    for node in job.cluster.nodes:
        assert not (job.cluster.local(node) / "scratch/alice" / job.id / "data").exists()
        for path in held(job, node):
            assert path.name not in FILES or path.read_bytes() == FILES[path.name]
    return job.output


@pytest.mark.parametrize("via", ["relay", "sbcast"])
@pytest.mark.parametrize(
    ("signal", "message"), [("KILL", "ended (killed)"), ("STOP", "gave no sign of life")]
)
def test_a_lost_agent_is_named(cluster, via, signal, message):
    job = under_way(cluster, f"scratch stage-in --via {via} data")
    cluster.kill(signal, cluster.pids("n2", "staging[.]agent"))
    (line,) = [line for line in failure(job).splitlines() if message in line]
    assert line.startswith("scratch: n2: the agent ")
    assert ".bin" in line


def test_a_killed_srun_is_not_blamed_on_its_warning_about_cpu_binding(cluster):
    job = under_way(cluster)
    cluster.kill("KILL", cluster.pids("n1", "^srun"))
    job.wait_for("status 1")
    assert "the agent ended" in job.output
    assert "binding" not in job.output


def test_agents_end_when_their_caller_and_its_srun_are_killed_at_once(cluster):
    job = under_way(cluster, after="scratch stage-in data && diff -r data $LOCAL_SCRATCH/data")
    cluster.kill_at_once(cluster.pids("n1", "^srun|scratch stage-in"))
    failure(job, 137)
    (cluster.home() / "go").touch()
    assert job.wait() == "COMPLETED", job.output


def test_ctrl_c_stops_a_copy_and_a_repeat_resumes_it(cluster):
    job = under_way(
        cluster, "scratch stage-in data", after="scratch stage-in data; diff -r data $LOCAL_SCRATCH/data"
    )
    wait_until(lambda: any(path.name in FILES for path in held(job, "n3")), "one whole file")
    cluster.kill("INT", cluster.pids("n1", "scratch stage-in"))
    assert "interrupted" in failure(job, 130)
    (cluster.home() / "go").touch()
    assert job.wait() == "COMPLETED"
    assert "had changed" in job.output


def test_too_little_space_is_refused_before_copying(cluster):
    used = "df --output=used -m /local | tail -1"
    wait_until(lambda: int(cluster.on("n2", used).stdout) < 10, "the last job's files to be deleted")
    cluster.on("n2", "head -c 70M /dev/zero >/local/filler")
    job = cluster.submit(f"scratch stage-in data; {HOLD}", "--nodes=3")
    assert "n2: data needs 48 MiB, but the disk has " in failure(job)
    assert sum(held(job, "n1").values()) < 4096


def test_a_disk_that_fills_meanwhile_is_named(cluster):
    job = under_way(cluster)
    cluster.on("n2", "cat /dev/zero >/local/filler", check=False)
    output = failure(job)
    assert f"n2: cannot write /local/scratch/alice/{job.id}/data/" in output
    assert ".bin: no space left" in output


def test_an_unreadable_file_is_named(cluster):
    (cluster.home() / "data/3.bin").chmod(0)
    job = cluster.submit(f"scratch stage-in data; {HOLD}", "--nodes=3")
    assert "data/3.bin: permission denied" in failure(job)


@pytest.mark.parametrize(("harm", "message"), [(os.unlink, "5.bin vanished"), (os.utime, "5.bin changed")])
def test_a_source_that_does_not_hold_still_is_named(cluster, harm, message):
    job = under_way(cluster)
    harm(cluster.home() / "data/5.bin")
    assert f"{message} while it was being copied" in failure(job)


def test_a_block_that_the_network_corrupts_is_refused(cluster):
    job = under_way(cluster)
    rule = "tcp dport 50000-50001 meta length > 1400 @th,8000,32 set 0"
    cluster.on("n2", f"nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'")
    output = failure(job)
    assert "n2: a block of " in output
    assert ".bin arrived corrupted" in output


@pytest.mark.parametrize(
    ("packets", "message"),
    [("", "the network"), ("meta length > 1400", "n1: the network to n2")],
    ids=["all", "large ones"],
)
def test_a_link_that_drops_packets_fails_by_itself_and_is_not_taken_for_storage(cluster, packets, message):
    job = under_way(cluster)
    rule = f"tcp dport 50000-50001 {packets} drop"
    cluster.on("n2", f"nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'")
    output = failure(job)
    assert message in output and "has stopped carrying data" in output and "nothing has moved" not in output


def test_a_segment_that_sbcast_corrupts_is_refused(cluster):
    faulty = 'printf 12345678 | dd of="${@: -2:1}" bs=1 seek=50000 conv=notrunc; exec /usr/bin/sbcast "$@"'
    script = (
        f'#!/bin/bash\n[[ $(stat -c %s "${{@: -2:1}}") -gt 50000 ]] || exec /usr/bin/sbcast "$@"\n{faulty}'
    )
    (trees.write(cluster.home() / "bin", {"sbcast": script}) / "sbcast").chmod(0o755)
    job = cluster.submit(f"PATH=~/bin:$PATH scratch stage-in --via sbcast data; {HOLD}", "--nodes=3")
    assert "n[1-3]: a block of 0.bin arrived corrupted" in failure(job)


def test_auto_falls_back_on_sbcast_when_ports_are_blocked(cluster):
    rule = "tcp dport 50000-50001 drop"
    cluster.on("n2", f"nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'")
    output = cluster.run(
        """scratch stage-in data/0.bin; srun bash -c 'cmp data/0.bin $LOCAL_SCRATCH/0.bin'
        ! scratch stage-in --via relay data/1.bin""",
        "--nodes=3",
    )
    assert "using sbcast, which is slower, since the relay cannot start: n1: cannot connect to n2" in output
    assert "hint: --via sbcast needs no open port" in output


def test_a_connection_without_the_secret_gets_nothing_and_disturbs_nothing(cluster):
    trees.write(cluster.home(), {"stranger.py": STRANGER})
    output = cluster.run(
        """python stranger.py &
        until [[ -e connected ]]; do scratch stage-in --via relay data/0.bin; done
        touch stop; wait; srun bash -c 'cmp data/0.bin $LOCAL_SCRATCH/0.bin'""",
        "--nodes=3",
    )
    assert "connected True received 0" in output


def test_a_full_dest_keeps_the_older_copy_and_the_source(cluster):
    cluster.on("n1", "mkdir /small; mount -t tmpfs -o size=1M tmpfs /small")
    output = cluster.run(
        """echo older >/small/0.bin; cp data/0.bin $LOCAL_SCRATCH
        if scratch stage-out --remove 0.bin /small; then exit 1; fi
        cmp data/0.bin $LOCAL_SCRATCH/0.bin; ls -A /small; cat /small/0.bin""",
        "--nodelist=n1",
    )
    assert output == "scratch: n1: cannot write /small/0.bin: no space left on device\n0.bin\nolder\n"
