"""Snakemake under `run --here` finishes with the right outputs, however its jobs are killed."""

import re

import pytest

from tests.programs.kills import BIN, HERE, PYTHON, SEEDS, Killer
from tests.rigs import trees
from tests.rigs.cluster import NEEDS

pytestmark = [pytest.mark.needs(*NEEDS), pytest.mark.timeout(900)]

MODULES = [f"snakemake.{name}" for name in ("cli", "api", "workflow", "executors.local")]


@pytest.fixture(scope="module")
def killer(cluster):
    return Killer(cluster, "bob", cluster.nodes[:1], MODULES)


def check_resume(output, least):
    assert "LockException" not in output and "cannot be locked" not in output, output
    resumed = re.findall(r"resumed round (\d+), (\w+)", output)
    assert all(int(round) >= least for round, _ in resumed), f"round {least} was lost:\n{output}"
    return [phase for _, phase in resumed]


@pytest.mark.parametrize("seed", SEEDS)
def test_it_finishes_with_the_right_outputs_and_meets_no_lock_that_it_had_removed(killer, seed):
    dest, least, phases = killer.home / f"snakemake-{seed}", 0, []
    files = {"seed.txt": f"seed {seed}\n", "phase": "unlocked\n", "round": "0\n"}
    trees.write(dest, files | {"Snakefile": (HERE / "Snakefile").read_text()})
    killer.cluster.give(dest, killer.user)
    script = f"cd {dest.name}; scratch run --here --every 1s --resume {'--no-mirror' * (seed % 2)}"
    script += f" -- bash ~/workflow.sh {PYTHON} {BIN}/snakemake"

    def progress():
        return (dest / "round").read_text(), (dest / "phase").read_text()

    for killed in killer.kills(seed, script, dest, progress):
        phases += check_resume(killed.job.output, least)
        begun = re.findall(r"began round (\d+)", killed.job.output) * (killed.rescue == "awaited")
        least = max(map(int, [progress()[0], *begun]))
    check_resume(killer.finish(script), least)
    # That job has removed locks that earlier saves put in DEST.
    assert check_resume(killer.finish(script), least) == ["unlocked"]
    rounds = range(int(progress()[0]))
    print(
        f"{len(rounds)} rounds; {phases.count('unlocked')} of {len(phases)} resumes had to be without locks"
    )
    assert len(rounds) > 2
    expected = {f"{round}.txt": f"seed {seed}\n{round}-a\nseed {seed}\n{round}-b\n" for round in rounds}
    assert trees.read(dest / "results") == expected
