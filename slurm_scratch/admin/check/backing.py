"""What the root is on: a disk of its own, the system's, memory or the network."""

from typing import Literal, NamedTuple

from slurm_scratch import mounts, readiness
from slurm_scratch.config import Config

Kind = Literal["disk", "system", "ram", "network", "missing"]

# The kinds that an admin should be told of. A missing mount is reported as a fault instead.
PLACES = {
    "system": "on the system disk, which jobs can fill",
    "ram": "in RAM, which jobs' files take from their programs",
    "network": "on a network filesystem",
}
_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "9p", "virtiofs")


class Backing(NamedTuple):
    kind: Kind
    filesystem: str = ""
    source: str = ""


def of(config: Config) -> Backing:
    """Only the mount table is read, since a stat of the root may hang."""
    if readiness.refusal(config):
        return Backing("missing")
    own = mounts.of(config.root)
    kind: Kind = "system" if own.device == mounts.of("/").device else "disk"
    if mounts.is_in_memory(config.root):
        kind = "ram"
    elif own.filesystem.startswith(_NETWORKED):
        kind = "network"
    return Backing(kind, own.filesystem, own.source)
