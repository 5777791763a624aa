"""What `scratch slurm-conf` makes of the hardware."""

import os
import random
import re

from slurm_scratch.admin.install.resources import Capacity, Offer, backing_devices, features
from slurm_scratch.config import Config
from slurm_scratch.disks.inventory import Disk
from slurm_scratch.units import GiB, MiB


def disk(name, model):
    return Disk(f"/dev/{name}", (), model, "", GiB, 512, name.startswith("nvme"), "pcie")


def test_each_model_is_a_feature_that_a_constraint_can_name():
    disks = [
        disk("nvme0n1", "SAMSUNG MZ-1 [a&b]"),
        disk("nvme1n1", "SAMSUNG MZ-1 [a&b]"),
        disk("nvme2n1", "7450,é"),
    ]
    assert features([*disks, disk("nvme3n1", "")], set()) == ("disk_7450", "disk_samsung_mz_1_a_b")


def test_nvme_is_a_feature_only_where_scratch_lies_wholly_on_it():
    disks = [disk("nvme0n1", "x"), disk("sda", "x")]
    assert "nvme" in features(disks, {"/dev/nvme0n1"})
    assert "nvme" not in features(disks, {"/dev/nvme0n1", "/dev/sda"})


def test_the_disks_below_an_array_include_those_of_its_partitions(tmp_path):
    for path in ("md0/slaves", "nvme0n1/slaves", "nvme1n1/nvme1n1p3", "dev/block"):
        (tmp_path / path).mkdir(parents=True)
    (tmp_path / "nvme1n1/nvme1n1p3/partition").write_text("3")
    (tmp_path / "md0/slaves/a").symlink_to(tmp_path / "nvme0n1")
    (tmp_path / "md0/slaves/b").symlink_to(tmp_path / "nvme1n1/nvme1n1p3")
    (tmp_path / "dev/block/9:0").symlink_to(tmp_path / "md0")
    assert backing_devices(os.makedev(9, 0), tmp_path) == {"/dev/nvme0n1", "/dev/nvme1n1"}
    assert backing_devices(os.makedev(0, 40), tmp_path) == set()


def test_slurm_is_never_offered_more_than_there_is():
    draw, config = random.Random(1), Config()
    for _ in range(500):
        total = draw.randrange(1 << draw.randint(1, 48))
        capacity = Capacity(total, int(total * draw.uniform(0.9, 1)))
        count = capacity.gres_count(config)
        assert capacity.tmp_disk <= total // MiB
        assert count == 0 or 0 <= capacity.usable - int(total * config.health.min_free) - count * GiB < GiB
        words = Offer("n1", "/local", capacity.tmp_disk, "scratch", count, GiB, ()).node_words
        assert re.fullmatch(r"TmpDisk=\d+( Gres=scratch:[1-9]\d*)?", words)
