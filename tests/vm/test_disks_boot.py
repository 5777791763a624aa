"""The boot unit, in an image with Slurm, across reboots that change the disks. The tests run in order."""

import json

import pytest

from tests.rigs.provisioning import Node, link, name
from tests.rigs.vm import Disk

DISKS = A, B, C = [Disk(serial) for serial in ("AAA", "BBB", "CCC")]
NEW = Disk("NEW")
UNIT = "slurm-scratch-provision.service"
# This boot's lines. The guest keeps its journal in memory.
LOG = "journalctl --boot --quiet --output=cat --identifier=slurm-scratch"
READ = "cat /local/home/file"


@pytest.fixture(scope="module")
def node():
    with Node(*DISKS) as node:
        node.install("--provision-at-boot")
        node.run("rm /etc/systemd/system/timers.target.wants/slurm-scratch-sweep.timer")
        node.set(expect=3, wait="5m")
        node.run(f"hostname elsewhere; systemctl start {UNIT}; hostname node1; echo kept >/local/home/file")
        offer = node.run("scratch slurm-conf --slurmd").stdout.strip()
        node.set_up_slurm("TmpFS=/local\nGresTypes=scratch", offer)
        yield node


def outcome(node):
    """Wait for the unit to end."""
    state = f"systemctl show --value --property=ActiveState {UNIT}"
    node.wait_until(f"[[ $({state}) =~ ^(active|failed)$ ]]")
    return node.run(state).stdout.strip()


def test_slurmd_waits_for_a_late_array_that_has_other_device_and_host_names(node):
    node.set(wait="5m")
    before = node.run(f"realpath {link(A)}").stdout
    node.write("/etc/modprobe.d/late.conf", "blacklist nvme\noptions nvme_core multipath=N\n")
    node.reboot(C, B, A, NEW, Disk("PATHS", kind="mpath"))  # B keeps its bay, for a later test.
    node.wait_until(f"[[ $({LOG}) == *'appear late'* ]]")
    assert node.run("systemctl is-active slurmd", check=False).stdout == "inactive\n"
    node.run("modprobe nvme; rm /etc/modprobe.d/late.conf")
    assert outcome(node) == "active"
    assert node.run(f"realpath {link(A)}").stdout != before
    assert node.run(READ).stdout == "kept\n"
    assert node.members() == ["AAA", "BBB", "CCC"]
    assert "prjquota" in node.mount()["options"]
    node.wait_for_slurm()


def test_with_native_multipath_off_a_disk_that_shows_as_two_is_left_alone(node):
    rows = json.loads(node.run("udevadm settle; scratch devices --json").stdout)["disks"]
    assert ["is the same disk" in row["reason"] for row in rows if row["serial"] == "PATHS"] == [True, True]


def test_a_late_member_is_not_replaced_by_a_blank_disk_that_came_first(node):
    node.set(wait="5m")
    node.run(f"test -b {link(NEW)}")
    node.release()
    node.unplug(B)
    node.run(f"systemctl restart --no-block {UNIT}")
    node.wait_until(f"[[ $({LOG} --lines=1) == *'appear late'* ]]")
    node.plug_in(B)
    assert outcome(node) == "active"
    assert node.run(READ).stdout == "kept\n"


def test_a_lost_member_is_named_and_jobs_are_refused(node):
    node.set(wait="2s")
    node.run("""SLURM_JOB_ID=900 SLURM_JOB_USER=alice SLURM_JOB_UID=61001 SLURM_JOB_GID=61001 \\
        /etc/slurm-scratch/hooks/prolog; scratch sweep""")
    node.reboot(A, C)
    assert outcome(node) == "failed"
    reason = f"lacks member 2 of 3; it still has {name(A)}, {name(C)}"
    assert reason in node.run(LOG).stdout
    for told in node.run(LOG).stdout, node.run("scratch check --timeout=60", check=False).stdout:
        assert "QEMU NVMe Ctrl, serial BBB, slot " in told
        assert "running: 900 (alice)" in told
    node.wait_for_slurm()
    job = node.as_user("sbatch --parsable --wrap 'touch ran'").stdout.strip()
    node.wait_until("[[ $(sinfo --noheader --format=%T) == drain* ]]")
    assert reason in node.run("cat /var/log/slurm/slurmd.log").stdout
    assert node.run("find /local /home/alice -name ran -o -path '/local/scratch/*'").stdout == ""
    node.run(f"scancel {job}; scontrol update nodename=node1 state=resume")
    node.wait_until("[[ -z $(squeue --noheader) ]]")
    node.run("systemctl stop slurmctld")  # It saves its state.


def test_a_blank_disk_in_the_lost_members_bay_rebuilds_the_stripe(node):
    node.set(wait="2s")
    node.reboot(A, NEW, C)
    assert outcome(node) == "active"
    assert node.members() == ["AAA", "CCC", "NEW"]
    assert "its data is lost" in node.run(LOG).stdout
    node.wait_for_slurm()
    node.run("systemctl stop slurmctld")


def test_from_blank_disks_at_boot_to_a_job_and_its_cleanup(node):
    node.set(expect=3, wait="5m")
    node.reboot(*(Disk(f"FRESH{n}") for n in range(3)))  # As after a cloud's stop and start.
    assert outcome(node) == "active"
    assert "build xfs on RAID0 over 3 blank disks" in node.run(LOG).stdout
    node.wait_for_slurm()

    script = 'cd "$LOCAL_SCRATCH"; head -c 8M /dev/zero >data; pwd; findmnt -no SOURCE --target data'
    asks = "--gres=scratch:1 --constraint='nvme&disk_qemu_nvme_ctrl'"
    submit = f"sbatch --parsable --wait {asks} --output=out --wrap '{script}'; cat out"
    job, directory, source = node.as_user(submit).stdout.split()
    assert directory == f"/local/scratch/alice/{job}"
    assert source == node.mount()["source"]
    assert source.startswith("/dev/md")

    node.wait_until(f"[[ ! -e {directory} && -z $(find /local -name data) ]]")
    node.wait_until("[[ $(journalctl --boot --output=cat _PID=1) == *slurm-scratch-sweep* ]]")
    node.wait_for_slurm()
