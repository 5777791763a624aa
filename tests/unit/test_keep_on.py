"""A node is kept on for its results, and then goes back to Slurm's power saving."""

import os
import signal
import time

import pytest

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, parked, places, records, settings, site
from slurm_scratch.jobs.hooks import epilog
from slurm_scratch.jobs.rescue import hold, keep_on
from slurm_scratch.jobs.sweep import holdings, sweep
from tests.rigs.local_job import in_child

# While the file `lose` is there, a change is lost, as when another node's overwrites it.
SCONTROL = """#!/bin/sh
cd "${0%/*}"
case $* in
*+=n1) echo n1 >excluded ;;
*-=n1) [ -e lose ] || echo >excluded ;;
*config) read -r nodes <excluded; echo "SuspendExcNodes = $nodes" ;;
esac
"""


@pytest.fixture
def excluded(tmp_path, mocker):
    (tmp_path / "scontrol").write_text(SCONTROL)
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "excluded").write_text("n1\n")
    (tmp_path / "mark").write_text("n1")
    mocker.patch.object(site, "client_env", lambda: {"PATH": str(tmp_path)})
    mocker.patch.object(hold, "exclusion_mark", lambda: str(tmp_path / "mark"))
    mocker.patch.object(places, "write", lambda path, text: (tmp_path / path).write_text(text))
    return lambda: (tmp_path / "excluded").read_text() == "n1\n"


def test_a_sweep_ends_an_exclusion_though_the_disk_has_come_back_blank(tmp_path, excluded, mocker):
    mocker.patch.object(holdings, "update")
    mocker.patch.object(settings, "each_root", lambda config: [config])
    mocker.patch.object(sweep.readiness, "refusal", return_value=None)
    start = mocker.patch.object(background, "start")
    sweep.run(Config(root=str(tmp_path)), "timer")
    start.assert_called_once_with("jobs.rescue.keep_on", "n1")


def test_a_release_that_the_controller_loses_is_made_again(tmp_path, excluded):
    (tmp_path / "lose").touch()
    keep_on._Keeper("n1").release()
    (tmp_path / "lose").unlink()
    keep_on._Keeper("n1").release()
    assert not excluded() and not (tmp_path / "mark").exists()


def test_a_shutdown_ends_the_exclusion(excluded, mocker):
    """The mark does not outlive it on a stateless node."""
    mocker.patch.object(places, "Lock")
    mocker.patch.object(settings, "load")
    mocker.patch.object(hold, "hold", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    os.waitpid(in_child(lambda: keep_on.main("n1")), 0)
    assert not excluded()


def test_an_epilog_that_runs_out_of_time_leaves_its_results_to_the_sweeps_hold(tmp_path, mocker):
    record = records.Record("7", "alice", 1000, 1000, 0, "n1", "n1", "boot", 1.5, ["7"])

    def fail_to_park(*_):
        (tmp_path / "7").write_text(f"{time.time()} {record.name} {tmp_path}")
        return "has ended", "its directory stays for now"

    mocker.patch.object(parked, "HOLDS", str(tmp_path))
    mocker.patch.object(settings, "load", Config)
    mocker.patch.object(records, "running", lambda *_: record)
    mocker.patch.object(epilog, "run", fail_to_park)
    mocker.patch.object(hold, "_epilog_deadline", lambda _, began: began + 100)
    mocker.patch.object(time, "sleep", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    fail_to_park()
    os.waitpid(in_child(lambda: hold.main("7")), 0)
    assert keep_on._has_no_epilog(parked.Parked("", record, 0))
