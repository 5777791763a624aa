import os

from slurm_scratch import mounts


def test_a_mount_point_may_hold_any_character():
    line = rb"36 35 98:1 / /a\040-\040b\012\134040 rw shared:1 master:2 - xfs /dev/my\040disk rw,prjquota"
    options = frozenset({"rw", "prjquota"})
    assert mounts.parse(line + b"\n") == (os.makedev(98, 1), "/a - b\n\\040", "xfs", "/dev/my disk", options)


def test_a_source_may_be_empty_and_options_may_hold_backslashes():
    mount = mounts.parse(rb"36 35 0:50 / /c rw - 9p  rw,path=C:\data")
    assert (mount.source, mount.options) == ("", {"rw", r"path=C:\data"})


def test_the_kernels_own_table_is_read():
    assert "proc" in {mount.filesystem for mount in mounts.on_device(os.stat("/proc").st_dev)}
