"""Real programs leave what they would have in place. `make test-in-place` installs them, and runs this."""

import re
import shutil
from pathlib import Path

import pytest

from tests.rigs import trees
from tests.rigs.installed import CACHE
from tests.rigs.site import NEEDS, side_by_side

PYTHON = CACHE / "in-place/bin/python"
pytestmark = [pytest.mark.needs(*NEEDS, "git", "make", "ar", str(PYTHON)), pytest.mark.timeout(1800)]

PROGRAMS = ["Git", "DuckDB", "Zarr", "Parquet", "HDF5", "Make", "TensorBoard"]
# No two runs give these the same bytes: they hold times, inodes, unused space, or where a run began.
UNREPEATABLE = re.compile(r"\.git/(index|ORIG_HEAD|logs/.*|objects/.+)|data\.(db|h5)|logs/.*")
EVERY, PAUSE = "--every 0.2s", {"PAUSE": "1.3"}


def command(program, action):
    return f"{PYTHON} -W ignore /mnt/programs.py {program} {action}"


def under_scratch(where, options, work):
    if where == "here":
        return f"cd d; scratch run --here {options} -- {work}"
    return f"scratch run --out o:d {options} -- bash -c 'cd $LOCAL_SCRATCH/o; exec {work}'"


def prepare(site, program, has_history):
    """Does all steps in place in `plain`; and with `has_history`, the first in DEST too."""
    shutil.copy(Path(__file__).with_name("programs.py"), site.dir)
    first = command(program, "work 0 1") if has_history else ":"
    site.run(f"mkdir d plain; (cd d; {first}); cd plain; {first}; {command(program, 'work')}")


def comparable(directory):
    found = trees.state(directory)
    return {name: text for name, text in found.items() if not UNREPEATABLE.fullmatch(name)} | {
        name: text.split()[0] for name, text in found.items() if name.startswith("data.")
    }


def assert_like_in_place(site, program):
    assert comparable(site.home / "d") == comparable(site.home / "plain")
    shown = [site.run(f"cd {place}; {command(program, 'show')}") for place in ("d", "plain")]
    assert shown[0] == shown[1]


@side_by_side
@pytest.mark.parametrize("every", ["", EVERY], ids=["at the end", "every"])
@pytest.mark.parametrize("where", ["out", "here"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_job_that_succeeds(site, program, where, every):
    prepare(site, program, has_history=where == "here")
    site.run(under_scratch(where, every, command(program, "work")), job=7, env=PAUSE if every else {})
    assert_like_in_place(site, program)


@side_by_side
@pytest.mark.parametrize("where", ["out", "here"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_job_that_is_killed_rescued_and_resumed(site, program, where):
    prepare(site, program, has_history=True)
    line = under_scratch(where, f"{EVERY} --resume", command(program, "work 4"))
    job = site.start(line, job=7, env=PAUSE | {"HOLD": "100"})
    job.wait_for("ready")
    job.kill()
    job.rescue()
    assert "carrying on after step 4\n" in site.run(line, job=7, attempt=1, nodes=["n2"])
    assert_like_in_place(site, program)


@side_by_side
@pytest.mark.parametrize("where", ["out", "here"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_job_whose_node_is_lost_and_that_resumes_from_its_last_save(site, program, where):
    prepare(site, program, has_history=True)
    line = under_scratch(where, f"{EVERY} --resume", command(program, "work 5"))
    job = site.start(line, job=7, env={"PAUSE": "2.5", "HOLD": "100"})
    job.wait_for("ready")
    job.kill()
    site.set_down("n1")
    assert re.search("carrying on after step [2-5]\n", site.run(line, job=7, attempt=1, nodes=["n2"]))
    assert_like_in_place(site, program)


@side_by_side
def test_a_tensorboard_that_follows_dest_shows_every_step(site):
    prepare(site, "TensorBoard", has_history=False)
    follower = site.start(f"cd d; {command('TensorBoard', 'follow')}")
    site.run(under_scratch("out", EVERY, command("TensorBoard", "work")) + "; touch ended", job=7, env=PAUSE)
    assert (follower.wait(), follower.output) == (0, "[1, 2, 3, 4, 5, 6]\n")
