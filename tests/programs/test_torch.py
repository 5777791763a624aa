"""torch.distributed.checkpoint on two nodes resumes from one whole step, however its jobs are killed."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.programs.kills import PYTHON, SEEDS, Killer
from tests.rigs.cluster import NEEDS

pytestmark = [pytest.mark.needs(*NEEDS), pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def killer(cluster):
    return Killer(cluster, "alice", cluster.nodes, ["torch.distributed.checkpoint"])


def read(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def check_latest(dest):
    """Returns the step that it names."""
    if not (pointer := read(dest / "latest")):
        return 0
    step = dest / pointer.split()[0].decode()
    lacking = [name for name in ("__0_0.distcp", "__1_0.distcp") if pointer not in read(step / name)]
    lacking += [".metadata"] * (not read(step / ".metadata"))
    # A save may have removed the step since.
    assert not lacking or read(dest / "latest") != pointer, f"latest names {pointer}, which lacks {lacking}"
    return int(step.name.removeprefix("step-"))


@contextlib.contextmanager
def watching(dest):
    def watch():
        looks = 0
        while not stop.wait(0.005):
            looks += bool(check_latest(dest))
        return looks

    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        looks = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
        print(f"{looks.result()} looks at latest")


def check_resume(output, least):
    loaded = re.findall(r"loaded step-(\d+) of job (\d+)", output)
    assert len(set(loaded)) <= 1, f"the ranks loaded different steps:\n{output}"
    assert all(int(step) >= least for step, _ in loaded), f"step {least} was lost:\n{output}"
    return loaded


@pytest.mark.parametrize("seed", SEEDS)
def test_every_resume_is_of_one_step_and_latest_never_lacks_a_shard(killer, seed):
    dest, least = killer.home / f"torch-{seed}", 0
    script = f"scratch run --out ckpt:{dest.name} --every 1s --resume {'--no-mirror' * (seed % 2)}"
    script += f" -- srun {PYTHON} train.py"
    with watching(dest):
        for killed in killer.kills(seed, script, dest, lambda: read(dest / "latest")):
            check_resume(killed.job.output, least)
            written = re.findall(r"wrote step-(\d+)", killed.job.output) * (killed.rescue == "awaited")
            least = max([check_latest(dest), *map(int, written)])
        output = killer.finish(script)
    assert len(check_resume(output, least)) == 2
    assert check_latest(dest) == int(re.findall(r"wrote step-(\d+)", output)[-1])
