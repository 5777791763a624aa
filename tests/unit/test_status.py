"""`scratch status` and the metrics, on a root that is laid out by hand."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from slurm_scratch import readiness
from slurm_scratch.admin.check import check, metrics
from slurm_scratch.admin.fault import Fault
from slurm_scratch.admin.status import status, status_report
from slurm_scratch.config import from_settings
from slurm_scratch.jobs import parked, places, records
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.units import MiB

pytestmark = pytest.mark.needs("root")


def start(root, job, size):
    record = records.Record(job, "alice", 61001, 61001, 0, "n1", "n1", "boot", time.time(), [job])
    records.save(root, record)
    os.makedirs(record.directory(root))
    Path(record.directory(root), "data").write_bytes(os.urandom(size))
    return record


@pytest.fixture
def config(tmp_path, monkeypatch):
    """One job with 1 MiB, one parked with 2 MiB, 3 MiB of trash, and a cache entry of 4,000 bytes."""
    monkeypatch.setattr(readiness, "OUTCOME_FILE", str(tmp_path / "run/provision"))
    monkeypatch.setattr(readiness, "BOOT_UNIT_LINK", str(tmp_path / "no-unit"))
    places.lay_out(root := str(tmp_path / "local"))
    start(root, "7", MiB)
    ended = start(root, "8", 2 * MiB)
    with Directory(f"{root}/scratch/alice") as user_directory:
        parked.move_in(root, ended, user_directory, ended.job)
    parked.commit(root, ended)
    parked.save(parked.read_all(root)[0]._replace(tries=2, reason="a\nb\x1b[2J: no space left"))
    Path(root, f".slurm-scratch/trash/{int(time.time())}.0.6").write_bytes(os.urandom(3 * MiB))
    places.write(f"{root}/cache/alice/key/entry.json", '{"format": 1, "bytes": 4000}')
    return from_settings({"root": root, "health": {"textfile": str(tmp_path / "textfiles/scratch.prom")}})


def test_root_sees_jobs_parked_results_trash_and_cache(config):
    node = status.survey(config, patience=60)
    (job,), (item,) = node["jobs"], node["parked"]
    assert [use["bytes"] // MiB for use in (job, item, node["trash"])] == [1, 2, 3]
    assert (job["job"], job["limit"], item["job"], node["cache_bytes"]) == ("7", None, "8", 4000)
    assert item["kept_until"] == item["since"] + config.rescue.keep
    assert (Path(item["directory"]) / "data").exists()


def test_a_rescue_that_has_waited_too_long_is_a_warning(config):
    assert not list(check.backlog_faults(config))
    os.utime(f"{parked.read_all(config.root)[0].path}/record", (0, time.time() - 2 * 86400))
    assert [(fault.message, fault.critical) for fault in check.backlog_faults(config)] == [
        ("the results of 1 job have awaited rescue for up to 2d", False)
    ]


def test_users_text_cannot_act_on_the_terminal(config):
    node = status.survey(config)
    node["jobs"][0]["name"] = "x\r\x07\u202e"
    text = status_report.as_text([node], time.time())
    assert r"a\nb\x1b[2J: no space left" in text
    assert r"x\r\x07\u202e" in text
    assert text.replace("\n", "").isprintable()


def test_a_count_that_is_cut_short_says_so(config):
    node = status.survey(config, patience=-1)
    assert not node["jobs"][0]["exact"]
    assert "over 0 B in 1 item" in status_report.as_text([node], time.time())


def test_a_link_in_place_of_a_jobs_directory_is_not_followed(config):
    directory = Path(config.root, "scratch/alice/7")
    directory.symlink_to(directory.rename(directory.with_name("elsewhere")))
    assert status.survey(config)["jobs"][0]["bytes"] < MiB


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"bytes": "1", "total": 2}', '{"bytes": -1, "total": 2}', "[" * 999, "fifo", "link"]
)
def test_a_progress_file_that_is_anything_else_shows_as_none(config, tmp_path, text):
    path = Path(parked.read_all(config.root)[0].directory, ".scratch-progress")
    (tmp_path / "roots").write_text('{"bytes": 1, "total": 2}')
    {"fifo": os.mkfifo, "link": lambda path: path.symlink_to(tmp_path / "roots")}.get(
        text, lambda path: path.write_text(text)
    )(path)
    assert status.survey(config)["parked"][0]["progress"] is None


def test_a_running_rescue_shows_how_far_it_is(config, tmp_path, monkeypatch):
    monkeypatch.setattr(parked, "RESCUERS", str(tmp_path / "rescuers"))
    (item,) = parked.read_all(config.root)
    Path(item.directory, ".scratch-progress").write_text('{"bytes": 1024, "total": 4096}')
    assert "waiting, 1 KiB of 4 KiB" in status_report.as_text([status.survey(config)], time.time())
    places.write(f"{parked.RESCUERS}/{os.getpid()}", item.name)
    node = status.survey(config)
    assert "copying, 1 KiB of 4 KiB as of 1m ago" in status_report.as_text(
        [node], node["parked"][0]["progress"]["updated"] + 60
    )
    assert "\nslurm_scratch_rescue_remaining_bytes 3072\n" in metrics.render(node, [])


def test_an_agent_knows_how_many_disks_the_node_should_have(config):
    expecting = config._replace(disks=config.disks._replace(expect=2))
    assert "disks.expect is 2" in status.of_this_node(expecting, "7")["problem"]


def test_a_node_that_is_not_ready_says_why(config):
    readiness.report("failed", "no disks")
    text = status_report.as_text([status.of_this_node(config)], time.time())
    assert text.endswith(f"is not ready: {config.root} is not mounted (provisioning failed: no disks)")


def samples(text):
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    pairs = (line.removeprefix("slurm_scratch_").split() for line in text.splitlines() if line[0] != "#")
    return {name: int(value) for name, value in pairs}


@pytest.mark.needs("promtool")
def test_metrics_pass_promtool(config):
    found = samples(
        metrics.render(
            status.survey(config, patience=60), [Fault("stuck", "", "", False)], metrics.last_day(config)
        )
    )
    assert (found["last_day_parked"], found["last_day_dropped"]) == (1, 0)
    assert [found[name] for name in ("ready", "jobs", "parked_jobs", "failed_rescues")] == [1, 1, 1, 1]
    assert (found["parked_bytes"] // MiB, found["trash_bytes"] // MiB, found["cached_bytes"]) == (2, 3, 4000)
    assert found['faults{kind="stuck",severity="warning"}'] == 1


@pytest.mark.needs("promtool")
def test_the_textfile_of_a_sick_node_claims_nothing_about_its_disk(config):
    readiness.report("failed", "no disks")
    assert metrics.publish(config, [Fault("mount", "", "")]) == []
    path = Path(config.health.textfile)
    found = samples(path.read_text())
    assert (found["ready"], "free_bytes" in found) == (0, False)
    assert (list(path.parent.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o644)


def test_a_textfile_that_cannot_be_written_is_a_warning(config):
    Path(config.health.textfile).mkdir(parents=True)
    (fault,) = metrics.publish(config, [])
    assert (fault.critical, "cannot write" in fault.message) == (False, True)
