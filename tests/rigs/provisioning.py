"""A guest, with what the tests of provisioning do to it and ask of it."""

import json

from tests.rigs.vm import VENV, Guest

_REFUSAL = "from slurm_scratch import config, readiness; print(readiness.refusal(config.load()) or '')"


def name(disk):
    """The id that udev gives a disk of the guest."""
    if disk.kind == "sata":
        return f"ata-QEMU_HARDDISK_{disk.serial}"
    return f"nvme-QEMU_NVMe_Ctrl_{disk.serial}" + (f"_{disk.nsid}" if disk.nsid else "")


def link(disk):
    return f"/dev/disk/by-id/{name(disk)}"


class Node(Guest):
    def set(self, **disks):
        """Replace the config with these `disks` settings. Unless they say so, nothing waits."""
        self.configure(json.dumps({"disks": {"wait": "0s", **disks}}))

    def provision(self, arguments=""):
        return self.run(f"scratch provision {arguments}")

    def refused(self, arguments="", status=1):
        """The error from a run that must fail."""
        result = self.run(f"scratch provision {arguments}", check=False)
        assert result.returncode == status, result
        assert "Traceback" not in result.stderr, result.stderr
        return result.stderr

    def refusal(self):
        """Why the prolog would refuse a job, or None."""
        return self.run(f'{VENV}/bin/python -c "{_REFUSAL}"').stdout.strip() or None

    def mount(self):
        found = self.run("findmnt --json --mountpoint /local", check=False).stdout
        return json.loads(found)["filesystems"][0] if found else None

    def members(self):
        """The serial number of each disk in an md array, according to the kernel."""
        script = """for member in /sys/block/md*/slaves/*; do
            [[ ! -e $member/partition ]] || member+=/..
            [[ ! -e $member ]] || cat "$member/device/serial"
        done"""
        return sorted(self.run(script).stdout.split())

    def release(self):
        """Leave the disks as a shutdown does."""
        self.unmount()
        self.run("udevadm settle; mdadm --stop --scan; udevadm settle")

    def unmount(self):
        """The sampler of jobs' sizes may be looking at the disk."""
        self.wait_until("! findmnt --mountpoint /local || umount /local")

    def blank(self, *disks):
        # Only the first namespace's link is ambiguous without its number.
        paths = " ".join(link(disk._replace(nsid=disk.nsid or 1)) for disk in disks)
        self.run(f'for disk in {paths}; do blkdiscard --force "$disk"; done; udevadm settle')

    def start_again(self, *disks):
        """Undo all that provisioning did, and make these disks blank."""
        self.release()
        self.blank(*disks)
        self.run("rm -rf /local /scratch {/run,/var/lib}/slurm-scratch /usr/local/sbin/{mkfs.*,mount}")
        self.set()

    def unplug(self, disk):
        """Take an NVMe disk off the bus until `plug_in`."""
        device = f"/sys/block/$(basename $(realpath {link(disk)}))"
        self.run(f"echo 1 >{device}/device/device/remove; udevadm settle")

    def plug_in(self, disk):
        self.run("echo 1 >/sys/bus/pci/rescan")
        self.wait_until(f"udevadm settle && [[ -b {link(disk)} ]]")
