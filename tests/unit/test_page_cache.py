"""How much page cache a stage-in may keep. A test in tests/vm measures it in a real cgroup."""

import os

import pytest

from slurm_scratch.staging.files import page_cache
from slurm_scratch.units import GiB, MiB
from tests.rigs import trees

IN_JOB = "0::/scope/job_7/step_batch/user/task_0\n"


@pytest.mark.parametrize(
    ("membership", "limit", "cached", "requested", "allowed"),
    [
        (IN_JOB, 8 * GiB, 0, 0, GiB),
        (IN_JOB, 8 * GiB, 256 * MiB, 0, 768 * MiB),
        (IN_JOB, 8 * GiB, 7 * GiB, 0, 64 * MiB),
        (IN_JOB, "max", 0, 16 * GiB, 2 * GiB),
        (IN_JOB, "max", 0, 0, None),
        ("4:memory:/scope/job_7/step_batch\n0::/\n", 8 * GiB, 0, 0, None),
    ],
)
def test_the_allowance(tmp_path, mocker, membership, limit, cached, requested, allowed):
    job = {"memory.max": f"{limit}\n", "memory.stat": f"file {cached + GiB}\nshmem {GiB}\n"}
    trees.write(tmp_path, {"self": membership} | {f"scope/job_7/{name}": job[name] for name in job})
    mocker.patch.multiple(page_cache, CGROUPS=tmp_path, _MEMBERSHIP=tmp_path / "self")
    assert page_cache.allowance(requested) == allowed


def test_the_request_is_for_the_node_or_for_each_cpu():
    assert page_cache.requested_memory({"SLURM_MEM_PER_NODE": "1024", "SLURM_CPUS_ON_NODE": "4"}) == GiB
    assert page_cache.requested_memory({"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}) == GiB
    assert page_cache.requested_memory({"SLURM_MEM_PER_NODE": "1G"}) == 0


def test_only_what_exceeds_it_is_released_and_no_file_stays_open(tmp_path, mocker):
    mocker.patch.object(page_cache, "allowance", return_value=10)
    advise = mocker.spy(os, "posix_fadvise")
    with open(tmp_path / "file", "wb", buffering=0) as file:
        before = set(os.listdir("/proc/self/fd"))
        with page_cache.bounded(0):
            for offset in range(100):
                page_cache.written(file.fileno(), offset, file.write(b"x"))
        assert set(os.listdir("/proc/self/fd")) <= before
    assert [call.args[2] for call in advise.call_args_list] == list(range(11, 101 - 64))
    assert (tmp_path / "file").read_bytes() == b"x" * 100
