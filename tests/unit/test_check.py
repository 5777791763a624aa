"""The parts of `scratch check`, on files. The cluster and guest tests run the whole command."""

import os
import signal
import time

import psutil
import pytest

from slurm_scratch import readiness
from slurm_scratch.admin import deadline
from slurm_scratch.admin.check import check, hardware, volume, wiring
from slurm_scratch.admin.install.resources import Capacity
from slurm_scratch.config import from_settings
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import places
from slurm_scratch.units import GiB
from tests.rigs.cluster import wait_until


@pytest.fixture(autouse=True)
def own_run_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(readiness, "OUTCOME_FILE", str(tmp_path / "run/provision"))
    monkeypatch.setattr(readiness, "BOOT_UNIT_LINK", str(tmp_path / "no-unit"))


@pytest.fixture
def root(tmp_path):
    places.lay_out(str(tmp_path / "local"))
    return tmp_path / "local"


def test_calls_that_hang_fail_or_die_do_not_cost_the_others_their_answers(tmp_path):
    def hang():
        (tmp_path / "pid").write_text(str(os.getpid()))
        signal.pause()

    calls = {
        "hangs": hang,
        "large": lambda: b"x" * 10**6,
        "fails": lambda: open(tmp_path / "none"),  # noqa: SIM115
        "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    answers = deadline.gather(calls, 2)
    assert answers.pop("large") == b"x" * 10**6
    assert {name: str(error) for name, error in answers.items() if isinstance(error, ScratchError)} == {
        "hangs": "no answer in 2s",
        "fails": f"{tmp_path}/none: no such file or directory",
        "dies": "its process died",
    }
    stuck = psutil.Process(int((tmp_path / "pid").read_text()))
    wait_until(lambda: stuck.status() == psutil.STATUS_ZOMBIE, "the call to be killed")


def test_a_caller_whose_stdout_and_stderr_are_closed_gets_its_answer():
    def call_with_closed_streams():
        os.close(1)
        os.close(2)
        return deadline.call("inner", lambda: 5, 60)

    assert deadline.call("outer", call_with_closed_streams, 60) == 5


def test_a_strict_umask_does_not_close_the_directory_that_task_prologs_read(tmp_path):
    umask = os.umask(0o077)
    try:
        deadline.gather({"any": int}, 60)
    finally:
        os.umask(umask)
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o755


def test_a_slurm_conf_that_never_answers_is_only_a_warning(root, monkeypatch):
    monkeypatch.setattr("slurm_scratch.slurm.slurm_config.find", lambda *_: signal.pause())
    config = from_settings({"root": str(root), "health": {"min_free": 0}})
    unfinished = [fault for fault in check.faults(config, "n1", 2) if fault.kind == "check"]
    assert [(fault.message, fault.critical) for fault in unfinished] == [
        (f"the {part} check did not finish: no answer in 2s", False) for part in ("hooks", "sizes")
    ]


def array(sys, members, **attributes):
    md = sys / "block/md0/md"
    for name, state in members.items():
        (md / f"dev-{name}").mkdir(parents=True)
        (md / f"dev-{name}/state").write_text(state)
        (md / f"dev-{name}/block").symlink_to(sys / "gone" if name == "gone" else sys)
    for name, value in {"array_state": "clean", "level": "raid1", "raid_disks": 2, **attributes}.items():
        (md / name).write_text(f"{value}\n")
    return [(fault.message, fault.critical) for fault in hardware.array_faults(sys)]


def test_a_mirror_that_is_rebuilding_is_only_a_warning(tmp_path):
    assert array(tmp_path, {"a": "in_sync", "b": "spare"}, degraded=1, sync_action="recover") == [
        ("/dev/md0 (raid1) is degraded: 1 of 2 members failed or missing, and is rebuilding", False)
    ]


def test_a_mirror_that_is_being_scrubbed_is_healthy(tmp_path):
    assert array(tmp_path, {"a": "in_sync", "b": "in_sync"}, degraded=0, sync_action="check") == []


def test_a_firmware_raid_container_is_healthy_although_inactive(tmp_path):
    assert array(tmp_path, {"a": "spare"}, array_state="inactive", metadata_version="external:imsm") == []


def test_a_stripe_whose_member_has_gone_is_critical(tmp_path):
    assert array(tmp_path, {"a": "in_sync", "gone": "in_sync"}, level="raid0") == [
        ("/dev/md0 (raid0) has lost a member (gone)", True)
    ]


@pytest.mark.parametrize(
    ("warnings", "wear", "expected"),
    [
        (0, 94, []),
        (
            0,
            95,
            ["warning: d has used 95% of its rated life; fix: plan to replace it, or raise health.max_wear"],
        ),
        (
            2,
            0,
            ["critical: d has a critical warning: temperature out of range; fix: check the node's cooling"],
        ),
        (
            9,
            0,
            ["critical: d has a critical warning: few spare blocks, media read-only; fix: replace the disk"],
        ),
        (128, 0, ["critical: d has a critical warning: 0x80; fix: replace the disk"]),
    ],
)
def test_the_nvme_health_page(warnings, wear, expected):
    page = bytes([warnings, 0, 0, 100, 10, wear]).ljust(512, b"\0")
    assert list(map(str, hardware.health_page_faults("d", page, 95))) == expected


@pytest.mark.needs("root")
def test_low_space_is_critical_only_if_nothing_will_give_it_back(root):
    config = from_settings({"root": str(root), "health": {"min_free": 1.0}})
    assert {(fault.kind, fault.critical) for fault in volume.faults(config)} == {("space", True)}
    (root / f".slurm-scratch/trash/{int(time.time())}.0.7").mkdir()
    assert {(fault.kind, fault.critical) for fault in volume.faults(config)} == {("space", False)}


@pytest.mark.needs("root")
def test_only_old_trash_is_stuck(root):
    config = from_settings({"root": str(root)})
    (root / f".slurm-scratch/trash/{int(time.time())}.0.7").mkdir()
    assert not list(check.backlog_faults(config))
    (root / f".slurm-scratch/trash/{int(time.time()) - 2 * 86400}.0.8").mkdir()
    assert [fault.message for fault in check.backlog_faults(config)] == [
        "the trash has held 1 item for up to 2d"
    ]


def test_a_root_that_is_missing_is_not_made(tmp_path):
    (tmp_path / "other").touch()
    (fault,) = volume.faults(from_settings({"root": str(tmp_path / "local")}))
    assert (fault.kind, fault.critical, (tmp_path / "local").exists()) == ("mount", False, False)


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ("TmpFS=ROOT\nNodeName=n[1-9] TmpDisk=2027520 Gres=gpu:8,scratch:1900", []),
        ("NodeName=n[1-9] Gres=scratch:nvme:1K,scratch:other:800", []),
        ("NodeName=m1 Gres=scratch:5\nNodeName=[ Gres=scratch:5", []),
        (
            "NodeName=DEFAULT Gres=scratch:2K\nNodeName=n1\nNodeName=DEFAULT Gres=scratch:1900",
            ["Gres=scratch:1900"],
        ),
        ("TmpFS=ROOT\nPrologFlags=Alloc,X11", ["TmpFS=ROOT/.slurm-scratch/tmp"]),
        ("TmpFS=ROOT/.slurm-scratch/tmp\nPrologFlags=X11", []),
        ("TmpFS=ROOT\nPrologFlags=X11\nX11Parameters=home_xauthority", []),
        ("NodeName=n1 Gres=scratch:950", ["Gres=scratch:1900"]),
        ("NodeName=n1 Gres=gpu:1", ["Gres=scratch:1900"]),
        ("TmpFS=ROOT\nnodename=n1 tmpdisk=2048001 Gres=scratch:1900", ["TmpDisk=2027520"]),
        (
            "TmpFS=/proc\nNodeName=n1 TmpDisk=40000 Gres=scratch:1900",
            ["TmpFS=ROOT/.slurm-scratch/tmp", "TmpDisk=2027520"],
        ),
    ],
)
def test_sizes_in_slurm_conf_are_held_against_the_disk(root, monkeypatch, conf, expected):
    (path := root / "slurm.conf").write_text(conf.replace("ROOT", str(root)))
    monkeypatch.setenv("SLURM_CONF", str(path))
    monkeypatch.setattr(Capacity, "of", lambda _: Capacity(2000 * GiB, 2000 * GiB))
    faults = list(wiring.size_faults(from_settings({"root": str(root), "quota": {"enabled": True}}), "n1"))
    assert [fault.fix.split()[1].rstrip(";").replace(str(root), "ROOT") for fault in faults] == expected
    assert not any(fault.critical for fault in faults)


OURS = """Prolog=/etc/slurm-scratch/hooks/prolog
Epilog=/etc/slurm-scratch/hooks/epilog
TaskProlog=/etc/slurm-scratch/hooks/task-prolog
PrologFlags=Contain,alloc,DeferBatch
"""


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        (OURS, ""),
        (f"Prolog=/site/prolog\n{OURS}", ""),
        (f"{OURS}Prolog=/site/prolog", "Prolog is set at both"),
        (OURS.replace("/etc/slurm-scratch/hooks/epilog", "/site/epilog"), "does not run our hook"),
        (OURS.replace("TaskProlog", "#TaskProlog"), "has no TaskProlog"),
        (OURS.replace(",DeferBatch", ""), "PrologFlags lacks DeferBatch"),
        ("ClusterName=a", "does not run the hooks"),
    ],
)
def test_hooks_that_slurm_would_not_run(tmp_path, monkeypatch, conf, expected):
    (path := tmp_path / "slurm.conf").write_text(conf)
    monkeypatch.setenv("SLURM_CONF", str(path))
    found = [fault.message for fault in wiring.hook_faults() if "has no executable" not in fault.message]
    assert [expected in message for message in found] == ([True] if expected else [])
