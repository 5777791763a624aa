"""Provisioning after interruptions and lost disks, and on nodes where it must build nothing."""

import json
import re
import shlex

import pytest

from tests.rigs import manual
from tests.rigs.provisioning import Node, link, name
from tests.rigs.vm import Disk

DISKS = A, B, C, D = [Disk(serial) for serial in ("AAA", "BBB", "CCC", "DDD")]
ONE, TWO = [name(A)], [name(A), name(B)]
WRITE, READ = "echo kept >/local/home/file", "cat /local/home/file"


@pytest.fixture(scope="module")
def booted():
    with Node(*DISKS) as node:
        node.wait_until(" && ".join(f"[[ -b {link(disk)} ]]" for disk in DISKS))
        yield node


@pytest.fixture
def node(booted):
    booted.start_again(*DISKS)
    return booted


def test_the_manuals_examples(node):
    wipe, build = (
        manual.example("docs/disks.md", words).replace("sudo ", "") for words in ("wipe", "devices")
    )
    wipe = wipe.replace("nvme-MODEL_SERIAL1", name(A)).replace("nvme-MODEL_SERIAL2", name(B))
    assert "mdadm --create" in node.run(f"set -e\n{wipe}").stdout
    assert not node.members()
    node.run(f"set -e\n{build}")
    assert node.members() == ["AAA", "BBB", "CCC", "DDD"]
    warning = node.run("umount /local; scratch install; scratch uninstall").stderr
    assert "the prolog would refuse jobs" in warning


def shim(node, program, script):
    """Run shell just before provisioning's next call of a program."""
    path = f"/usr/local/sbin/{program}"
    node.write(path, f'#!/bin/bash\nrm {path}\n{script}\nexec {program} "$@"\n')
    node.run(f"chmod +x {path}")


def test_a_run_that_stopped_after_any_command_is_finished_by_the_next(node):
    node.set(include=TWO)
    (plan,) = json.loads(node.provision("--dry-run --json").stdout)["plans"]
    actions = {}
    for done, (program, *_) in enumerate(plan["commands"][:-1], 1):
        if program in ("blkdiscard", "wipefs"):  # These leave blank what was blank.
            continue
        node.run("\n".join(f"{shlex.join(command)}; udevadm settle" for command in plan["commands"][:done]))
        actions[program] = json.loads(node.provision("--json").stdout)["plans"][-1]["action"]
        assert (
            node.run("findmnt -no LABEL /local; ls /local").stdout == "slurmscratch\ncache\nhome\nscratch\n"
        )
        node.release()
        node.blank(A, B)
    assert actions == {"mdadm": "finish", "mkfs.xfs": "finish", "xfs_admin": "mount"}


def test_jobs_are_refused_between_a_kill_and_the_next_run(node):
    node.set(include=TWO)
    shim(node, "mkfs.xfs", "kill -KILL $PPID; exit")
    node.refused(status=137)
    assert "has not finished" in node.refusal()
    node.release()
    assert "finish an interrupted run" in node.provision().stdout
    assert node.refusal() is None


def test_a_second_run_waits_for_the_first(node):
    node.set(include=TWO)
    second = "scratch provision >/tmp/second 2>&1; echo status $? >>/tmp/second"
    shim(node, "mkfs.xfs", f"({second}) &>/dev/null &\nuntil grep -qs . /tmp/second; do sleep 0.2; done")
    assert "build xfs on RAID0" in node.provision().stdout
    node.wait_until("grep -q ^status /tmp/second")
    assert node.run("cat /tmp/second").stdout.splitlines() == [
        "scratch: waiting for another `scratch provision` to finish",
        "/local is already mounted, and is used as it is",
        "status 0",
    ]


@pytest.mark.parametrize("when", ["before it is zeroed", "before it joins the array"])
def test_a_disk_that_another_program_takes_after_the_plan_is_not_written_to(node, when):
    node.set(include=TWO)
    # The first disk is being zeroed.
    other = B if when == "before it is zeroed" else A
    take = f"mkfs.ext4 -q -L theirs {link(other)}"
    shim(node, "blkdiscard", f'blkdiscard "$@"; {take}; exit')
    assert f"{name(other)} changed after the plan was made (holds ext4)" in node.refused()
    assert node.run(f"e2label {link(other)}").stdout == "theirs\n"
    assert node.members() == []


def test_ext4_is_refused_on_a_kernel_that_could_not_mount_it(node):
    node.set(include=ONE, filesystem="ext4")
    node.provision()
    node.run(f"{WRITE}; umount /local; rmmod quota_v2")
    module = node.run("modinfo --filename quota_v2").stdout.strip()
    node.run(f"mv {module} /tmp/module")
    try:
        assert node.run(f"mount {link(A)} /local", check=False).returncode
        assert "the data is intact" in node.refused()
        node.set(include=[name(B)], filesystem="ext4")
        assert "set disks.filesystem to xfs" in node.refused()
        assert node.run(f"wipefs {link(B)}").stdout == ""
    finally:
        node.run(f"mv /tmp/module {module}")
    node.set(include=ONE)
    node.provision()
    assert node.run(READ).stdout == "kept\n"


def test_a_blank_replacement_rebuilds_the_stripe_without_its_old_files(node):
    node.provision()
    node.run(WRITE)
    node.release()
    node.blank(C)
    # As at boot, udev leaves the survivors busy in an inactive array.
    node.run("udevadm trigger --action=add --subsystem-match=block --sysname-match='nvme*' --settle")
    assert "inactive" in node.run("cat /proc/mdstat").stdout
    assert "lacks member 3 of 4, and its data is lost" in node.provision().stdout
    assert node.members() == ["AAA", "BBB", "CCC", "DDD"]
    assert node.run("ls /local/home").stdout == ""

    node.run(WRITE)
    wipe_all = " ".join(f"--wipe {name(disk)}" for disk in DISKS)
    assert "busy" in node.refused(wipe_all)
    node.run("umount /local")
    assert "unmounted after provisioning" in node.refusal()
    node.provision(wipe_all)
    assert node.run("ls /local/home").stdout == ""


def test_a_member_that_outstays_the_wait_costs_no_data_though_a_spare_is_there(node):
    node.set(include=TWO)
    node.provision()
    node.run(WRITE)
    node.release()
    node.set()
    node.unplug(B)
    try:
        assert "lacks member 2 of 2" in node.refused()
    finally:
        node.plug_in(B)
    node.provision()
    assert node.run(READ).stdout == "kept\n"


def test_a_node_whose_only_disk_has_gone_refuses_jobs_until_it_is_told_to_forget_it(node):
    node.set(include=ONE)
    node.provision()
    node.run("umount /local; rm /run/slurm-scratch/provision")
    node.unplug(A)
    try:
        told = node.refused()
        assert "dead or missing: QEMU NVMe Ctrl, serial AAA" in node.refusal()
        node.run("rm " + re.search(r"delete (\S+)", told)[1])
        assert "plain directory" in node.provision().stdout
        assert "/local is on the system disk" in node.run("scratch check --timeout=60", check=False).stderr
    finally:
        node.plug_in(A)


@pytest.mark.parametrize(("level", "disks", "filesystem"), [(1, DISKS[:2], "ext4"), (10, DISKS, "xfs")])
def test_a_mirror_keeps_its_data_and_takes_a_blank_replacement(node, level, disks, filesystem):
    node.set(level=level, filesystem=filesystem, include=[name(disk) for disk in disks])
    node.provision()
    assert node.mount()["fstype"] == filesystem
    assert "prjquota" in node.mount()["options"]
    node.run(f"{WRITE}; mdadm $(findmnt -no SOURCE /local) --fail {link(A)}")
    told = node.run("scratch check --timeout=60", check=False).stdout
    assert re.search(r"has lost member 1 \(QEMU NVMe Ctrl, serial AAA, .*; the mirror still has all", told)
    node.release()
    node.blank(A)
    assert f"the mirror is rebuilt onto {name(A)}" in node.provision().stdout
    assert node.run(READ).stdout == "kept\n"
    assert node.members() == [disk.serial for disk in disks]
    assert f"active raid{level} " in node.run("cat /proc/mdstat").stdout


def test_one_disk_gets_no_array_and_keeps_its_data(node):
    node.set(include=ONE)
    node.provision()
    node.run(f"{WRITE}; umount /local")
    node.set()
    assert "scratch was built without it" in node.provision().stdout
    assert node.run(READ).stdout == "kept\n"
    assert node.mount()["source"].startswith("/dev/nvme")
    assert node.members() == []


def test_a_node_without_disks_uses_a_plain_directory_and_its_data_is_never_hidden(node):
    node.set(exclude=["*"])
    assert "plain directory" in node.provision().stdout
    node.run(WRITE)
    node.set()
    assert "would hide /local/home/file" in node.refused()
    assert (node.mount(), node.members(), node.refusal()) == (None, [], None)
    node.run("rm /run/slurm-scratch/provision")  # As on a node where only the prolog has ever run.
    assert "would hide /local/home/file" in node.refused()
    assert node.refusal() is None


def test_disks_whose_users_or_ids_do_not_show_are_left_alone(node):
    node.set(exclude=[name(C)])
    # Neither user claims its disk, and udev knows as little of the third as of one that has just appeared.
    report = node.run(f"""exec 5<>{link(A)} 6<{link(D)}
        loop=$(losetup --find --show {link(B)}); udevadm settle
        rm /run/udev/data/b$(stat -L --format=%Hr:%Lr {link(C)})
        scratch provision --json || :
        losetup --detach $loop; udevadm trigger --settle {link(C)}""")
    (plan,) = json.loads(report.stdout)["plans"]
    assert [member["serial"] for member in plan["members"]] == ["DDD"]
    assert sorted(re.sub(r"^left out \S+ |\d+$", "", note) for note in plan["notes"]) == [
        "busy: held by loop",
        "busy: open for writing in process ",
        "cannot be probed: udev has not named it yet",
    ]


def test_a_fallback_backs_the_root(node):
    node.set(exclude=["*"], fallback="/var/fallback")
    node.provision()
    assert node.run(f"{WRITE}; cat /var/fallback/home/file").stdout == "kept\n"
    assert node.refusal() is None


def test_the_sites_own_mount_is_used_and_nothing_is_built(node):
    node.run("mkdir /local; mount -t tmpfs site /local")
    node.provision()
    assert (node.mount()["source"], node.members()) == ("site", [])
    assert node.run("ls /local").stdout == "cache\nhome\nscratch\n"


@pytest.mark.parametrize(
    "confine",
    [
        "mkdir -p /tmp/image; mount --rbind / /tmp/image; mount --make-rslave /tmp/image; chroot /tmp/image",
        "unshare --pid --fork --mount-proc",
        "unshare --mount",
    ],
    ids=["chroot", "container", "mount namespace"],
)
def test_an_image_build_is_pointed_to_install(node, confine):
    result = node.run(f"{confine} scratch provision", check=False)
    node.run("! mountpoint -q /tmp/image || umount --lazy /tmp/image")
    assert result.returncode == 1
    assert "scratch install --provision-at-boot" in result.stderr
    assert node.members() == []
