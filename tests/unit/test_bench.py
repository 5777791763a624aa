"""`scratch bench` with real fio, and the judging of its figures."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from slurm_scratch.admin.bench import bench_report, comparison, fio
from slurm_scratch.admin.bench.bench import BenchResult
from slurm_scratch.admin.bench.fio import Rates
from slurm_scratch.errors import ScratchError
from tests.rigs.cluster import wait_until

BENCH = [sys.executable, "-m", "slurm_scratch", "bench"]
TINY = ["--workers=2", "--files=2", "--file-size=64K", "--block-size=16K", "--runtime=0.2s", "--ramp=0"]
needs_fio = pytest.mark.needs("fio")


@pytest.fixture
def disk():
    """/tmp may be a tmpfs, which takes direct I/O only since Linux 6.6."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        yield Path(directory)


def bench(*arguments, status=0, before=(), **options):
    done = subprocess.run(
        [*before, *BENCH, *TINY, *arguments], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def result(node="n1", speed=1000.0, p99=2.0, name="local scratch", cpu_load=0.1):
    return BenchResult(node, name, Rates(1000, 954, 2), Rates(speed, speed / 1.048576, p99, cpu_load))


@needs_fio
def test_it_measures_local_scratch_and_the_current_directory_and_leaves_nothing(disk, monkeypatch):
    (local := disk / "local").mkdir()
    (here := disk / "here").mkdir()
    (here / "0.0").write_text("mine")
    monkeypatch.setenv("LOCAL_SCRATCH", str(local))
    results = json.loads(bench("--json", cwd=here).stdout)["results"]
    assert [found["name"] for found in results] == ["local scratch", str(here)]
    for rates in (found[way] for found in results for way in ("write", "read")):
        assert rates["p99_ms"] > 0
        assert rates["mb_per_s"] == pytest.approx(rates["iops"] * 16384 / 1e6, rel=0.02, abs=0.02)
    assert sorted(disk.rglob("*")) == [here, here / "0.0", local]
    assert (here / "0.0").read_text() == "mine"


@needs_fio
def test_any_directory_name_will_do(disk):
    directory = disk / os.fsdecode(b"--a:b $jobnum ${HOME} \\ ; #\n\x1b[2J\xff")
    directory.mkdir()
    lines = bench(directory, "--depth=2").stdout.splitlines()
    assert len(lines) == 2
    assert r"#\n\x1b[2J\xff " in lines[1]
    assert list(disk.rglob("*")) == [directory]


@needs_fio
def test_the_default_pattern_is_a_data_loaders(disk):
    """A real fio runs, with the time cut short by options that follow those under test."""
    spy = disk / "fio"
    cut = "--numjobs=1 --nrfiles=1 --runtime=100ms --ramp_time=0"
    spy.write_text(f'#!/bin/sh\necho "$@" >>{disk}/calls\nexec {shutil.which("fio")} "$@" {cut}\n')
    spy.chmod(0o755)
    if shutil.disk_usage(disk).free < fio.Profile().size:
        pytest.skip("needs 6 GiB free")
    subprocess.run([*BENCH, disk], env={"PATH": str(disk)}, check=True, capture_output=True)
    fill, write, read = (set(line.split()) for line in (disk / "calls").read_text().splitlines())
    shape = {
        "--numjobs=32",
        "--nrfiles=64",
        "--filesize=3145728",
        "--bs=1048576",
        "--iodepth=1",
        "--direct=1",
    }
    timed = shape | {"--runtime=180000ms", "--ramp_time=5000ms", "--file_service_type=random"}
    assert fill >= shape | {"--rw=write"}
    assert write >= timed | {"--rw=randwrite"}
    assert read >= timed | {"--rw=randread"}


@needs_fio
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_no_file_and_no_fio(disk, number):
    command = ["env", "--default-signal", *BENCH, *TINY, "--runtime=10m", disk]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:

        def timed_fio():
            try:
                return [p for p in psutil.Process(running.pid).children() if "--time_based" in p.cmdline()]
            except psutil.NoSuchProcess:
                return []

        (worker,) = wait_until(timed_fio, "fio to start")
        assert list(disk.glob("*/0.0"))
        running.send_signal(number)
        assert "Traceback" not in running.communicate()[1]
    assert running.returncode == 128 + number
    assert not worker.is_running()
    assert not list(disk.iterdir())


@pytest.mark.needs("fio", "root", "unshare")
def test_a_filesystem_without_direct_io_is_named_and_can_be_measured_buffered(disk):
    (ram := disk / "ram").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", f'mount -t ramfs ramfs {ram} && exec "$@"', "-"]
    done = bench(ram, disk, status=1, before=mounted)
    assert f"{ram}: this filesystem does not support direct I/O\n  hint: --buffered" in done.stderr
    assert [line.endswith("failed") for line in done.stdout.splitlines()[1:]] == [True, False]
    assert "failed" not in bench(ram, "--buffered", before=mounted).stdout


@needs_fio
def test_it_does_not_start_without_room(disk):
    assert "needs 4 PiB, but" in bench(disk, "--file-size=1P", status=1).stderr
    assert not list(disk.iterdir())


def test_a_missing_fio_is_named(disk, monkeypatch):
    monkeypatch.setenv("PATH", str(disk))
    monkeypatch.setattr("slurm_scratch.process.SYSTEM_PATH", str(disk))
    with pytest.raises(ScratchError, match="fio is not installed"):
        fio.measure(str(disk), fio.Profile(workers=1, files=1))
    assert not list(disk.iterdir())


@needs_fio
@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("--block-size=1000b", "multiple of 4K"),
        ("--file-size=4K", "at least --block-size"),
        ("--runtime=5", "--runtime: '5' is not a time"),
        ("--workers=0", "--workers"),
        ("/no/such/place", "is not a directory"),
        ("", "is empty"),
        ("--baseline=/no/such/file", "cannot read /no/such/file"),
        ("--baseline=/dev/null", "is not the output of"),
    ],
)
def test_wrong_usage_is_refused_before_anything_is_measured(disk, argument, said):
    done = bench(disk, argument, status=2)
    assert said in done.stderr
    assert "of writes" not in done.stderr


@needs_fio
def test_a_run_that_is_worse_than_its_baseline_fails(disk):
    report, baseline = json.loads(bench(disk, "--json").stdout), disk / "baseline.json"

    def pretend_it_was(mb_per_s):
        for way in ("write", "read"):
            report["results"][0][way] |= {"mb_per_s": mb_per_s, "p99_ms": 1e6}
        baseline.write_text(json.dumps(report))

    pretend_it_was(0.001)
    assert "REGRESSION" not in bench(disk, "--baseline", baseline).stdout
    pretend_it_was(1e9)
    assert "MB/s (was 1,000,000,000.0)" in bench(disk, "--baseline", baseline, status=1).stdout
    assert "workers 2, not 3" in bench(disk, "--baseline", baseline, "--workers=3", status=2).stderr
    assert "has no figures for /var/tmp\n" in bench("/var/tmp", "--baseline", baseline, status=2).stderr


@pytest.mark.parametrize(
    ("p99", "verdict"),
    [
        (4.99, "excellent"),
        (5, "acceptable"),
        (10, "acceptable"),
        (10.01, "stalls likely"),
        (20, "stalls likely"),
        (20.01, "training will collapse at scale"),
    ],
)
def test_the_verdict_follows_the_read_p99(p99, verdict):
    assert result(p99=p99).verdict == verdict


@pytest.mark.parametrize("seed", range(20))
def test_a_slow_node_is_marked_and_noise_is_not(seed):
    draw = random.Random(seed)
    count = draw.randint(1, 40)
    results = [result(f"n{n}", draw.uniform(900, 1100), draw.uniform(2, 3)) for n in range(count)]
    results += [result(f"n{n}", 50, 80, name="/home") for n in range(count)]
    results += [
        draw.choice([result("slow", speed=500), result("slow", p99=9)]),
        BenchResult("n0", "/x", error="no"),
    ]
    draw.shuffle(results)
    assert [found.node for found in comparison.mark_outliers(results, 0.25) if found.outlier] == ["slow"]


def test_a_node_is_held_to_its_own_baseline_or_else_to_the_median():
    before = [result("n1", 400), result("n2", 1000), result("n3", 1000)]
    now = [result("n1", 400), result("n2", 400), result("new", 400), result("n3", 1000, p99=2.4)]
    marked = comparison.mark_regressions(now, before, 0.25)
    assert [found.node for found in marked if found.regressions] == ["n2", "new"]


def test_nodes_that_failed_alike_are_folded_and_busy_cpus_are_pointed_out():
    results = [BenchResult(f"n{n}", "/a", error="no space") for n in (1, 2, 3)]
    results += [result("n4", p99=30, cpu_load=0.95), result("n5", p99=30), result("n6", cpu_load=0.95)]
    failed, doubtful = (message for message, _ in bench_report.remarks(results, with_nodes=True))
    assert failed == "n[1-3]: /a: no space"
    assert doubtful.startswith("n4: local scratch: the CPUs were all busy")
