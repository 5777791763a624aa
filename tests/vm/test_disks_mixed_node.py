"""Provisioning on a node where most disks are someone else's."""

import contextlib
import hashlib
import json
import os
import re
import shlex

import pytest

from tests.rigs.provisioning import Node, link, name
from tests.rigs.vm import Disk

BLANK = [Disk("BLANK1"), Disk("BLANK2"), Disk("PATHS", kind="mpath"), Disk("TWO")]
SECOND_NAMESPACE = Disk("TWO", kind="ns", nsid=2)
SECTOR_4K = Disk("FOURK", properties="logical_block_size=4096,physical_block_size=4096")
LARGER = Disk("LARGER", 640)
SATA_BLANK, SATA_PARTITIONED = (
    Disk("SATA1", kind="sata", properties="rotation_rate=1"),
    Disk("SATA2", kind="sata"),
)
SYSTEM, XFS, LVM, LUKS, MD, OLD = map(Disk, ["SYSTEM", "XFS", "LVM", "LUKS", "MD", "OLD"])
FOREIGN = [SATA_BLANK, SATA_PARTITIONED, XFS, LVM, LUKS, MD]
UNLIKE = "left out, as unlike the others; disks.use: all would take it"

_FILL = f"""
udevadm settle
printf 'label: gpt\\nsize=100M\\n' | sfdisk -q {link(SATA_PARTITIONED)}
printf 'label: gpt\\nsize=100M\\nname=spare\\n' | sfdisk -q {link(SYSTEM)}
printf 'label: gpt\\nsize=100M\\n' | sfdisk -q {link(OLD)}
udevadm settle
mkfs.ext4 -q {link(SYSTEM)}-part1
mount {link(SYSTEM)}-part1 /mnt
echo precious >/mnt/file
mkfs.xfs -q {link(XFS)}
vgcreate -q theirs {link(LVM)}
echo secret | cryptsetup luksFormat -q --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 {link(LUKS)}
mdadm --create /dev/md0 --run --name=theirs --level=1 --raid-devices=2 {link(MD)} missing
udevadm settle
mdadm --stop /dev/md0
udevadm settle
"""


def digests(node):
    node.run("sync")
    return {disk.serial: digest(node.file(disk)) for disk in FOREIGN}


def digest(path):
    """Of each block that is not a hole, with its place. The images are nearly all holes."""
    found, start = hashlib.sha1(), 0
    with open(path, "rb", buffering=0) as image, contextlib.suppress(OSError):  # No data follows.
        while True:
            start = image.seek(start, os.SEEK_DATA)
            block = image.read(4096)
            found.update(b"%d%s" % (start, block) if block.strip(b"\0") else b"")
            start += len(block)
    return found.hexdigest()


@pytest.fixture(scope="module")
def booted():
    with Node(*FOREIGN, SYSTEM, OLD, SECTOR_4K, LARGER, *BLANK, SECOND_NAMESPACE) as node:
        node.run(_FILL)
        node.before = digests(node)
        assert len(set(node.before.values())) == len(FOREIGN)
        yield node


@pytest.fixture
def node(booted):
    booted.start_again(*BLANK, SECOND_NAMESPACE, LARGER)
    return booted


def assert_others_untouched(node):
    assert digests(node) == node.before
    assert node.run("cat /mnt/file").stdout == "precious\n"


def test_devices_gives_each_disk_once_with_its_reason(node):
    report = json.loads(node.run("scratch devices --json").stdout)
    whole = [row for row in report["disks"] if row["serial"] and not row["partition_of"]]
    assert sorted((row["serial"], row["state"], row["reason"]) for row in whole) == [
        ("BLANK1", "eligible", ""),
        ("BLANK2", "eligible", ""),
        ("FOURK", "eligible", UNLIKE),
        ("LARGER", "eligible", UNLIKE),
        ("LUKS", "rejected", "holds crypto_LUKS"),
        ("LVM", "rejected", "holds LVM2_member"),
        ("MD", "rejected", "holds linux_raid_member"),
        ("OLD", "rejected", "holds gpt, PMBR"),
        ("PATHS", "eligible", ""),
        ("SATA1", "rejected", "not NVMe"),
        ("SATA2", "rejected", "not NVMe"),
        ("SYSTEM", "rejected", "busy: in use"),
        ("TWO", "eligible", ""),
        ("TWO", "eligible", ""),
        ("XFS", "rejected", "holds xfs"),
    ]
    assert {row["size"] for row in whole if row["serial"] == "FOURK"} == {512 << 20}
    assert {"model": "QEMU NVMe Ctrl", "count": 13, "size": (12 * 512 + 640) << 20} in report["models"]


def test_blank_disks_are_striped_as_the_dry_run_said_and_no_other_changes(node):
    node.set(legacy_link=True)
    planned = node.provision("--dry-run").stdout
    assert (node.mount(), node.members()) == (None, [])
    assert node.provision().stdout == planned
    assert f"left out {name(LARGER)}: unlike the others" in planned
    assert node.members() == ["BLANK1", "BLANK2", "PATHS", "TWO", "TWO"]
    mount = node.mount()
    assert f"$ mdadm --create {mount['source']} " in planned
    assert mount["fstype"] == "xfs"
    assert {"noatime", "nosuid", "nodev", "prjquota"} <= set(mount["options"].split(","))
    node.run("echo data >/local/home/a; cp --reflink=always /local/home/a /local/home/b")
    assert node.run("readlink /scratch/local").stdout == "/local/scratch\n"
    assert node.refusal() is None

    node.run("rm -r /local/cache; chmod 777 /local/scratch; chmod 700 /local/home")
    assert "already mounted" in node.provision().stdout
    modes = node.run("cd /local; stat -c '%n %a' *; cat home/b").stdout
    # Running jobs may be writing in a scratch directory that is open, so it stays open.
    assert modes == "cache 755\nhome 755\nscratch 1777\ndata\n"
    assert_others_untouched(node)


def test_a_named_partition_is_striped_with_a_whole_disk(node):
    node.set(include=[name(BLANK[0])], partitions=["spare"])
    node.provision()
    assert node.members() == ["BLANK1", "SYSTEM"]
    # The two differ in size, and this reaches the part of the array that only the larger one holds.
    size = int(node.run("fallocate -l 780M /local/home/f; stat -c %s /local/home/f").stdout)
    assert size == 780 << 20
    assert_others_untouched(node)
    node.run("umount /local; udevadm settle; mdadm --stop --scan; wipefs -a /dev/disk/by-partlabel/spare")


def test_a_node_that_uses_half_of_its_space_gets_the_rest_by_following_check(node):
    node.set(include=[name(BLANK[0])])
    node.run("""mkfs.xfs -qf /dev/disk/by-partlabel/spare; udevadm settle
        mkdir /local; mount /dev/disk/by-partlabel/spare /local""")
    told = node.run("scratch check --timeout=60", check=False).stdout
    assert f"/local uses 410 MiB of 922 MiB (44%): {name(BLANK[0])} is blank" in told
    unmount, setting, provision = re.findall("`(.*?)`", told[told.index("/local uses") :])[:3]
    node.configure(f"disks:\n  wait: 0\n  include: [{name(BLANK[0])}]\n  {setting.removeprefix('disks.')}")
    node.run(f"{unmount}; {provision}")
    assert node.members() == ["BLANK1", "SYSTEM"]
    assert "blank" not in node.run("scratch check --timeout=60", check=False).stdout
    assert_others_untouched(node)
    node.run("umount /local; udevadm settle; mdadm --stop --scan; wipefs -a /dev/disk/by-partlabel/spare")


def test_a_sata_ssd_is_taken_only_where_there_is_no_nvme(node):
    def planned(**more):
        node.set(kinds=["nvme", "sata-ssd"], **more)
        (plan,) = json.loads(node.provision("--dry-run --json").stdout)["plans"]
        return {member["serial"] for member in plan["members"]}

    assert planned() == {"BLANK1", "BLANK2", "PATHS", "TWO"}
    assert planned(exclude=["*NVMe*"]) == {"SATA1"}


def test_all_takes_unlike_disks_but_not_mixed_sector_sizes(node):
    node.set(use="all")
    assert f"{name(SECTOR_4K)} has 4096" in node.refused()
    assert "sector sizes differ" in node.refusal()
    node.set(use="all", exclude=["*FOURK"])
    node.provision()
    assert node.members() == ["BLANK1", "BLANK2", "LARGER", "PATHS", "TWO", "TWO"]


def test_wipe_erases_only_an_idle_disk_that_is_named_by_a_stable_id(node):
    node.set(include=[name(OLD), name(SYSTEM), name(BLANK[0])])
    device = node.run(f"realpath {link(OLD)}").stdout.strip()
    assert "is not the stable id" in node.refused(f"--wipe {device}", status=2)
    assert "busy" in node.refused(f"--wipe {name(OLD)} --wipe {name(SYSTEM)}")
    assert node.refusal() is None
    node.run(f"test -b {link(OLD)}-part1")

    (plan,) = json.loads(node.provision(f"--json --wipe {link(OLD)}").stdout)["plans"]
    assert shlex.join(plan["commands"][0]) == f"wipefs --all {device}"
    assert node.members() == ["BLANK1", "OLD"]
    assert_others_untouched(node)
    node.start_again(OLD)
    node.run(f"printf 'label: gpt\\nsize=100M\\n' | sfdisk -q {link(OLD)}; udevadm settle")
