"""What provisioning reads from files and directories, and what it tells the prolog."""

import os
import subprocess
from pathlib import Path

import pytest

from slurm_scratch import layout, readiness
from slurm_scratch.boot import boot_id
from slurm_scratch.config import Config, Disks
from slurm_scratch.disks import node, probe
from slurm_scratch.disks.inventory import Disk, Signature
from slurm_scratch.disks.provision import make_legacy_link
from slurm_scratch.jobs import records
from slurm_scratch.process import SYSTEM_PATH


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return str(path)


def test_what_a_boot_without_disks_leaves_is_not_data(tmp_path):
    layout.lay_out(str(tmp_path))
    (tmp_path / "scratch/alice").mkdir()
    for name in ("reserve/0", "jobs/7", "trash/7/file"):
        touch(tmp_path / ".slurm-scratch" / name)
    assert node.data_below(str(tmp_path)) == ""


@pytest.mark.parametrize("name", [".hidden", "scratch/alice/7/out", ".slurm-scratch/parked/7.0/out"])
def test_a_file_is_data(tmp_path, name):
    path = touch(tmp_path / name)
    assert node.data_below(str(tmp_path)) == path


def test_a_job_of_this_boot_must_not_be_hidden(tmp_path):
    record = records.Record("7", "alice", 1, 1, 0, "n1", "n1", "an earlier boot", 0, ["7"])
    records.save(str(tmp_path), record)
    assert node.running_job(str(tmp_path)) == ""
    records.save(str(tmp_path), record._replace(boot=boot_id()))
    assert node.running_job(str(tmp_path)) == "the directory of job 7"


@pytest.mark.needs("wipefs", "mkfs.ext4")
def test_a_probe_reads_the_image_and_a_failed_one_says_so(tmp_path):
    for name in ("blank", "used"):
        os.truncate(touch(tmp_path / name), 8 << 20)
    subprocess.run(["mkfs.ext4", "-q", "-L", "x y", tmp_path / "used"], check=True, env={"PATH": SYSTEM_PATH})
    images = [
        Disk(str(tmp_path / n), (), "", "", 8 << 20, 512, True, "pcie") for n in ("blank", "used", "gone")
    ]
    blank, used, gone = probe.probe(images)
    assert (blank.signatures, blank.probe_error) == ((), "")
    assert used.signatures == (Signature("ext4", "x y"),)
    assert "No such file" in gone.probe_error


def test_the_legacy_link_replaces_only_an_empty_directory(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    kept = touch(tmp_path / "full/file")
    for name in ("empty", "empty", "full"):
        make_legacy_link(str(tmp_path / name), "/local/scratch")
    assert os.readlink(tmp_path / "empty") == "/local/scratch"
    assert Path(kept).exists()
    assert capsys.readouterr().err.count("cannot link") == 1


@pytest.mark.parametrize(
    ("outcome", "enabled", "expect", "why"),
    [
        (None, False, 0, None),
        ("plain", True, 0, None),
        (None, True, 0, "provisioning has not run since boot"),
        (None, False, 2, "disks.expect is 2"),
        ("working", True, 0, "provisioning has not finished"),
        ("failed", True, 0, "provisioning failed: a disk is missing"),
        ("mounted", True, 0, "it was unmounted after provisioning"),
    ],
)
def test_jobs_are_refused_only_where_a_mount_is_due(tmp_path, monkeypatch, outcome, enabled, expect, why):
    monkeypatch.setattr(readiness, "OUTCOME_FILE", str(tmp_path / "run/provision"))
    monkeypatch.setattr(readiness, "BOOT_UNIT_LINK", str(tmp_path / "link"))
    if outcome:
        readiness.report(outcome, "a disk is missing")
    if enabled:
        touch(tmp_path / "link")
    config = Config(root=str(tmp_path), disks=Disks(expect=expect))
    assert readiness.refusal(config) == (why and f"{tmp_path} is not mounted ({why})")
    assert readiness.refusal(config._replace(root="/proc")) is None
