"""What `check` says of blank disks that scratch does not use."""

from dataclasses import replace

from slurm_scratch.config import Config, Disks
from slurm_scratch.disks.idle import Mounted, judge
from slurm_scratch.disks.inventory import Disk

SIZE = 3_200_000_000_000


def disk(name, **changes):
    found = Disk(f"/dev/{name}", (f"/dev/disk/by-id/id-{name}",), "SSD", name, SIZE, 512, True, "pcie")
    return replace(found, **changes)


SYSTEM = [disk("nvme0n1", looks_used=True), disk("nvme0n1p5", parent="/dev/nvme0n1", looks_used=True)]
ON_PARTITION = Mounted({"/dev/nvme0n1p5"})


def test_a_node_that_uses_half_of_its_space_is_given_the_steps():
    finding, fix = judge(Config(), [*SYSTEM, disk("nvme1n1")], ON_PARTITION)
    assert finding == "/local uses 2.9 TiB of 5.8 TiB (50%): id-nvme1n1 is blank"
    assert "`disks.partitions: [id-nvme0n1p5]`; (4) run `scratch provision --wipe id-nvme0n1p5`" in fix


def test_a_disk_that_is_used_excluded_a_spare_or_of_a_later_kind_is_not_idle():
    assert not judge(Config(), [*SYSTEM, disk("nvme1n1", looks_used=True)], ON_PARTITION)
    assert not judge(Config(disks=Disks(exclude=("id-nvme1n1",))), [*SYSTEM, disk("nvme1n1")], ON_PARTITION)
    assert not judge(Config(), [*SYSTEM, disk("nvme1n1")], ON_PARTITION._replace(is_mirror=True))
    either = Config(disks=Disks(kinds=("nvme", "sata-ssd")))
    assert not judge(either, [*SYSTEM, disk("sda", nvme=False, transport="ata")], ON_PARTITION)


def test_no_wipe_is_advised_of_a_filesystem_that_holds_more_than_scratch():
    finding, fix = judge(Config(), [*SYSTEM, disk("nvme1n1")], None)
    assert finding == "/local leaves 2.9 TiB unused: id-nvme1n1 is blank"
    assert "--wipe" not in fix
