"""Every command with which provisioning changes a node. None of them asks a question."""

from slurm_scratch.disks.inventory import ARRAY_NAME, LABEL, UNFINISHED_LABEL

Command = tuple[str, ...]

_MOUNT_OPTIONS = "noatime,nosuid,nodev"


def overwrites(command: Command) -> bool:
    """Whether the command destroys what is on the devices that it names."""
    program, *arguments = command
    if program == "mdadm":
        return "--create" in arguments or "--add" in arguments
    return program in ("wipefs", "blkdiscard", "mkfs.xfs", "mkfs.ext4")


def erase(device: str) -> Command:
    """Without --force, wipefs refuses a device that is in use."""
    return ("wipefs", "--all", device)


def create(array: str, level: int, members: list[str]) -> list[Command]:
    # An earlier array's filesystem would show through in this one, so the start of the data is zeroed.
    zero: list[Command] = [("blkdiscard", "--zeroout", "--length=8MiB", member) for member in members]
    # With --homehost=any, the array keeps its name when the node's changes.
    options = [f"--name={ARRAY_NAME}", "--homehost=any", "--metadata=1.2", "--data-offset=4M"]
    options += [f"--level={level}", f"--raid-devices={len(members)}"]
    if level != 1:
        options += ["--chunk=256K"]  # The largest stripe unit that XFS's log can use.
    if level != 0:
        options += ["--assume-clean", "--bitmap=none"]  # No filesystem reads what it has not written.
    return [*zero, ("mdadm", "--create", array, "--run", *options, *members)]


def assemble(array: str, members: list[str]) -> Command:
    return ("mdadm", "--assemble", array, "--run", *members)


def add(array: str, member: str) -> Command:
    return ("mdadm", "--manage", array, "--add", member)


def stop(array: str) -> Command:
    return ("mdadm", "--stop", array)


def make_filesystem(device: str, kind: str) -> list[Command]:
    """LABEL is set last, so a half-made filesystem lacks it. No block is discarded: that can take minutes."""
    if kind == "xfs":
        return [
            ("mkfs.xfs", "-q", "-K", "-m", "reflink=1", "-L", UNFINISHED_LABEL, device),
            ("xfs_admin", "-L", LABEL, device),
        ]
    features = ("-m", "0", "-I", "256", "-O", "quota,project", "-E", "nodiscard")
    return [("mkfs.ext4", "-q", *features, "-L", UNFINISHED_LABEL, device), ("e2label", device, LABEL)]


def mount(device: str, root: str) -> Command:
    """Project quotas cannot be turned on later by a remount."""
    return ("mount", "--options", f"{_MOUNT_OPTIONS},prjquota", device, root)


def bind(directory: str, root: str) -> list[Command]:
    return [
        ("mkdir", "--parents", directory),
        ("mount", "--options", f"bind,{_MOUNT_OPTIONS}", directory, root),
    ]
