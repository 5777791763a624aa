"""check, status and slurm-conf, on real md arrays, XFS and emulated NVMe. The tests share one boot."""

import json

import pytest

from tests.rigs.provisioning import Node, link, name
from tests.rigs.vm import Disk

DISKS = A, B, C, D = [Disk(serial) for serial in ("AAA", "BBB", "CCC", "DDD")]
# NVMe's Set Features command, for the over-temperature threshold in kelvins.
SET_THRESHOLD = """python3 -ISc '
import fcntl, os, struct, sys
command = bytearray(struct.pack("=B39xII24x", 0x09, 0x04, int(sys.argv[2])))
sys.exit(fcntl.ioctl(os.open(sys.argv[1], os.O_RDONLY), 0xC0484E41, command))'"""


@pytest.fixture(scope="module")
def node():
    with Node(*DISKS) as node:
        node.wait_until(" && ".join(f"[[ -b {link(disk)} ]]" for disk in DISKS))
        disks = {"wait": "0s", "include": [name(A), name(B)]}
        quota = {"enabled": True, "unit": "100M", "fallback": "100M", "timeout": "1s"}
        node.configure(json.dumps({"disks": disks, "quota": quota}))
        node.install()
        node.run(f"""scratch provision
            echo Include /etc/slurm-scratch/slurm.conf >/etc/slurm/slurm.conf
            scratch slurm-conf >/tmp/lines; cat /tmp/lines >>/etc/slurm/slurm.conf
            mdadm --create /dev/md7 --run --assume-clean --level=1 --raid-devices=2 {link(C)} {link(D)}""")
        yield node


def check(node, timeout=60):
    done = node.run(f"scratch check --timeout={timeout}", check=False)
    assert (done.returncode, done.stderr) == (1 if done.stdout else 0, ""), done
    return done.stdout.splitlines()


def test_a_new_node_with_the_lines_from_slurm_conf_has_no_fault(node):
    assert " Gres=scratch:9 Features=nvme,disk_qemu_nvme_ctrl\n" in node.run("cat /tmp/lines").stdout
    assert check(node) == []


def test_status_reads_a_jobs_use_from_its_quota(node):
    node.run("""SLURM_JOB_ID=5 SLURM_JOB_USER=nobody SLURM_JOB_UID=65534 SLURM_JOB_GID=65534 \\
        /etc/slurm-scratch/hooks/prolog
        fallocate -l 30M /local/scratch/nobody/5/data
        mv /local/scratch/nobody/5/data /local/home/still-charged""")
    (job,) = json.loads(node.run("scratch status --json").stdout)["nodes"][0]["jobs"]
    assert (job["bytes"] >> 20, job["limit"] >> 20) == (30, 100)


def test_a_degraded_system_mirror_and_a_hot_disk_are_critical(node):
    node.run(f"mdadm /dev/md7 --fail {link(D)}; {SET_THRESHOLD} {link(A)} 1")
    try:
        mirror, hot = check(node)
    finally:
        node.run(f"udevadm settle; mdadm --stop /dev/md7; {SET_THRESHOLD} {link(A)} 400")
    assert mirror.startswith("critical: /dev/md7 (raid1) is degraded: 1 of 2 members failed or missing (nvme")
    assert hot.startswith("critical: nvme")
    assert "serial AAA) has a critical warning: temperature out of range" in hot


def test_a_disk_that_never_answers_does_not_hang_the_check_or_pile_up_probes(node):
    node.run("mountpoint /local; fsfreeze --freeze /local")
    try:
        for _ in range(2):
            assert check(node, timeout=4)[0].startswith("critical: cannot use /local: no answer in 4s")
        assert node.run("pgrep --count --runstates D scratch").stdout == "1\n"
    finally:
        node.run("fsfreeze --unfreeze /local")


def test_a_filesystem_that_has_shut_down_fails_the_write(node):
    source = node.mount()["source"]
    node.run("xfs_io -x -c shutdown /local")
    try:
        (fault,) = check(node)
    finally:
        node.unmount()
        node.run(f"mount -o prjquota {source} /local")
    assert fault.startswith("critical: cannot write to /local: input/output error")


def test_a_lost_member_is_named_with_its_jobs_and_then_the_missing_mount(node):
    address = node.run(f"cat /sys/block/$(basename $(realpath {link(B)}))/device/address").stdout.strip()
    note = "/local/scratch/nobody/6/.scratch-notes"
    node.run(f"""export SLURM_JOB_USER=nobody SLURM_JOB_UID=65534 SLURM_JOB_GID=65534
        SLURM_JOB_ID=6 /etc/slurm-scratch/hooks/prolog
        mkdir {note}; echo '{{"format": 99}}' >{note}/newer.json; chown -R nobody {note}
        SLURM_JOB_ID=6 /etc/slurm-scratch/hooks/epilog""")
    node.wait_until("grep -q parked /var/lib/slurm-scratch/jobs.json")
    node.run(
        "SLURM_JOB_ID=7 SLURM_JOB_USER=daemon SLURM_JOB_UID=1 SLURM_JOB_GID=1 /etc/slurm-scratch/hooks/prolog"
    )
    node.unplug(B)
    node.run("xfs_io -x -c shutdown /local; scratch sweep", check=False)

    lines = check(node)
    assert any("(raid0) has lost a member (nvme" in line for line in lines)
    (line,) = [line for line in lines if "/local has lost" in line]
    slot = int(address.split(":")[2][:2], 16)  # QEMU names a slot by its device number.
    assert f"member 2 (QEMU NVMe Ctrl, serial BBB, slot {slot}, PCI address {address})" in line
    assert "running: 5 (nobody), 7 (daemon); parked: 6 (nobody)" in line

    node.configure(json.dumps({"health": {"textfile": "/tmp/scratch.prom"}}))
    faults = json.loads(node.run("scratch check --timeout=60 --json", check=False).stdout)["faults"]
    (fault,) = [fault for fault in faults if fault["kind"] == "disk"]
    assert [(disk["serial"], disk["slot"]) for disk in fault["disks"]] == [("BBB", str(slot))]
    assert {"state": "parked", "job": "6", "user": "nobody"} in fault["lost_jobs"]
    metrics = node.run("cat /tmp/scratch.prom").stdout.splitlines()
    assert {"slurm_scratch_failed_disks 1", 'slurm_scratch_lost_jobs{state="running"} 2'} <= set(metrics)

    node.unmount()
    assert check(node)[0].startswith("critical: /local is not mounted (it was unmounted after provisioning)")
