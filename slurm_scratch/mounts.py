"""The mounts that this process sees. Hooks import this. See proc_pid_mountinfo(5)."""

import errno
import os
import stat

from slurm_scratch.lean import Iterator, NamedTuple, suppress

_IN_MEMORY = ("tmpfs", "ramfs", "rootfs")


class Mount(NamedTuple):
    device: int
    point: str
    filesystem: str
    source: str
    # Those of the filesystem, which all of its mounts share.
    options: frozenset[str]


def read_all() -> Iterator[Mount]:
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            yield parse(line)


def points() -> Iterator[str]:
    """Only the mount points, which is faster than `read_all`, for the prolog."""
    with open("/proc/self/mountinfo", "rb") as lines:
        yield from map(_point, lines)


def on_device(device: int) -> list[Mount]:
    """`device` is a file's st_dev, or a disk's st_rdev."""
    return [mount for mount in read_all() if mount.device == device]


def is_below(path: str, point: str) -> bool:
    return f"{path}/".startswith(point.rstrip("/") + "/")


def holding(path: str) -> str:
    """The mount point of `path`, which need not exist."""
    real = os.path.realpath(path)
    return max((point for point in points() if is_below(real, point)), key=len, default="/")


def at_boot(fstab: str) -> Iterator[str]:
    """The mount points in an fstab, apart from those that are mounted only on request."""
    with suppress(OSError), open(fstab, "rb") as lines:
        for line in lines:
            source, point, _, options = [*line.split(), b"", b"", b"", b""][:4]
            is_entry = point.startswith(b"/") and not source.startswith(b"#")
            if is_entry and b"noauto" not in options.split(b","):
                yield os.path.normpath(_unescaped(point))


def is_in_memory(path: str) -> bool:
    """Whether files there take RAM. An overlay keeps them in its upper directory."""
    mount = of(path)
    for option in mount.options if mount.filesystem == "overlay" else ():
        if option.startswith("upperdir="):
            mount = of(option.removeprefix("upperdir="))
    return mount.filesystem in _IN_MEMORY or mount.source.startswith(("/dev/zram", "/dev/ram"))


def of(path: str) -> Mount:
    """The mount that holds `path`: the last at its point, which hides any others.

    The top of a chroot need not be a mount, and then the result's `filesystem` is "".
    """
    point, found = holding(path), Mount(0, "/", "", "", frozenset())
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            if _point(line) == point:
                found = parse(line)
    return found


def _point(line: bytes) -> str:
    return _unescaped(line.split(b" ", 5)[4])


def open_below(name: str, parent: int, *, regular_file: bool = False) -> int:
    """Open a directory in `parent`, or a `regular_file`. Raises OSError for a symlink or a mount point."""
    # O_PATH asks nothing of a filesystem that is mounted here, which might never answer.
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW | (0 if regular_file else os.O_DIRECTORY), dir_fd=parent)
    try:
        if _id(handle) != _id(parent):
            raise OSError(errno.EBUSY, "Something is mounted there", name)
        if not regular_file:
            return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle)
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", name)
        # Its owner could hold a lease, which would block an ordinary open.
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def _id(descriptor: int) -> bytes:
    """The id of a descriptor's mount. Unlike st_dev, it tells a bind mount from the rest of a filesystem."""
    info = os.open(f"/proc/self/fdinfo/{descriptor}", os.O_RDONLY)
    try:
        return os.read(info, 4096).partition(b"mnt_id:")[2].split()[0]
    finally:
        os.close(info)


def parse(line: bytes) -> Mount:
    _, _, major_minor, _, point, _, *rest = line.rstrip(b"\n").split(b" ")
    filesystem, source, options = map(_unescaped, rest[rest.index(b"-") + 1 :][:3])
    device = os.makedev(*map(int, major_minor.split(b":")))
    return Mount(device, _unescaped(point), filesystem, source, frozenset(options.split(",")))


def _unescaped(field: bytes) -> str:
    """Undo only the kernel's octal escapes: some filesystems put other backslashes in their options."""
    for byte in b" \t\n#\\" if b"\\" in field else b"":
        field = field.replace(b"\\%03o" % byte, bytes([byte]))
    return os.fsdecode(field)
