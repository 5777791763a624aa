"""From udev's facts to a plan. Each file in udev/ says whether it was recorded or written."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_scratch.config import Config, Disks
from slurm_scratch.disks import describe
from slurm_scratch.disks.choice import rejection
from slurm_scratch.disks.inventory import from_records
from slurm_scratch.disks.plan import Node, plan
from slurm_scratch.errors import UsageError


def all_blank(machine):
    """The worst case: not even the system disk is protected by what it holds."""
    records = json.loads((Path(__file__).parent / "udev" / f"{machine}.json").read_text())["records"]
    return tuple(replace(disk, probe_error="") for disk in from_records(records))


def members(machine, **policy):
    chosen = plan(Node(all_blank(machine)), Config(disks=Disks(**policy)))
    return sorted(disk.path.removeprefix("/dev/") for disk in chosen.members)


@pytest.mark.parametrize("policy", [{}, {"use": "all"}, {"include": ("*",)}])
@pytest.mark.parametrize(
    ("machine", "local"),
    [
        ("aws", ["nvme2n1", "nvme3n1"]),
        ("azure", ["nvme1n1", "nvme2n1"]),
        ("gcp-namespaces", ["nvme1n1", "nvme1n2", "nvme1n3"]),
        ("gcp-controllers", ["nvme1n1", "nvme2n1", "nvme3n1"]),
        ("metal", ["nvme3n1", "nvme4n1"]),
    ],
)
def test_only_local_disks_are_taken(machine, local, policy):
    assert members(machine, **policy) == local


def test_boot_cards_and_fabrics_are_rejected_by_name():
    reasons = [rejection(disk, Disks()) for disk in all_blank("metal")]
    assert reasons == ["a boot card", "a boot card", "attached over tcp", None, None]


def test_a_whole_name_lets_in_another_kind_of_disk():
    assert members("aws", include=("nvme-Amazon_Elastic_Block_Store_vol0b2",)) == ["nvme1n1"]
    assert members("guest", include=("QEMU HARDDISK",)) == ["sda"]
    assert members("guest", include=("QEMU HARD*",)) == []


def test_exclude_beats_include():
    assert members("aws", include=("Amazon EC2*",), exclude=("*AWS002",)) == ["nvme3n1"]


def test_multipath_disks_and_namespaces_count_once_and_have_ids_of_their_own():
    disks = [disk for disk in all_blank("guest") if disk.nvme]
    assert [disk.serial for disk in disks] == ["A", "B", "M", "N", "N", "K"]
    assert len({disk.id for disk in disks}) == 6
    assert {(disk.model, disk.size, disk.transport) for disk in disks} == {
        ("QEMU NVMe Ctrl", 512 << 20, "pcie")
    }


def test_a_link_that_namespaces_share_cannot_be_wiped():
    with pytest.raises(UsageError, match="names 2 disks"):
        plan(Node(all_blank("guest")), Config(), ["nvme-QEMU_NVMe_Ctrl_N"])


def test_a_disk_is_rejected_until_it_has_been_probed():
    (disk,) = from_records(
        [
            {"name": "nvme0n1", "disk": "nvme0n1", "transports": ["pcie"], "DEVNAME": "/dev/nvme0n1"}
            | {"DEVLINKS": "", "size": "9000000"}
        ]
    )
    assert rejection(disk, Disks()) == "cannot be probed: not probed"


def test_totals_leave_out_partitions():
    text = describe.devices_text(describe.devices(list(all_blank("aws")), Disks()))
    assert text.splitlines()[-2:] == [
        "Amazon Elastic Block Store        2      15.7 TiB",
        "Amazon EC2 NVMe Instance Storage  2      6.8 TiB",
    ]
    assert "rejected (a network volume)" in text
