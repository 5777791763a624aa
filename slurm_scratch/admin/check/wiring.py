"""Faults in slurm.conf: hooks that are not run or that fail containers, and sizes that are not this node's.

None is critical, since all the nodes share that file and would drain at once.
"""

import os
import stat
from collections.abc import Iterator

from slurm_scratch import layout, readiness
from slurm_scratch.admin.fault import Fault
from slurm_scratch.admin.install import advice, containers
from slurm_scratch.admin.install.install import HOOKS
from slurm_scratch.admin.install.resources import Capacity
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, queue, slurm_config
from slurm_scratch.slurm.slurm_config import Line
from slurm_scratch.units import MiB

# A site may hold some of the disk back, for the cache or for /local/home.
_LEAST_OFFERED = 0.8
_OPEN_TO_ALL = stat.S_IWOTH | stat.S_IXOTH


def hook_faults() -> Iterator[Fault]:
    found = list(advice.on_slurm_conf("", installing=False))
    if containers.has_enroot():
        found += [*containers.on_task_prolog(), *containers.on_mounts()]
    if lacking := [name for name in advice.HOOK_NAMES.values() if not os.access(f"{HOOKS}/{name}", os.X_OK)]:
        found.append((f"{HOOKS} has no executable {', '.join(lacking)}", "run `scratch install`"))
    for finding, fix in found:
        yield Fault.warning("slurm", finding, fix or "")


def size_faults(config: Config, node: str) -> Iterator[Fault]:
    if not (path := slurm_config.find()) or readiness.refusal(config) or not os.path.isdir(config.root):
        return
    lines = slurm_config.read(path)
    yield from _x11_faults(config, lines, node)
    # A dynamic node has no line.
    if found := node_line(lines, node):
        capacity = Capacity.of(config.root)
        tmp_disk = _tmp_disk(config, capacity, _tmp_fs(lines, node), found)
        for message, fix in (*tmp_disk, *_gres(config, capacity, found)):
            yield Fault.warning("slurm", f"{found.place}: {message}", f"set {fix}; see `scratch slurm-conf`")


def _x11_faults(config: Config, lines: list[Line], node: str) -> Iterator[Fault]:
    """`srun --x11` makes its Xauthority file in TmpFS, as the user."""
    flags, options = (
        slurm_config.last(lines, key).lower().split(",") for key in ("PrologFlags", "X11Parameters")
    )
    if "x11" in flags and "home_xauthority" not in options:
        tmp_fs = _tmp_fs(lines, node)
        if not os.path.isdir(tmp_fs) or os.stat(tmp_fs).st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL:
            message = f"users cannot write to TmpFS, {tmp_fs}, so `srun --x11` fails"
            yield Fault.warning("slurm", message, f"set TmpFS={layout.tmp_fs(config.root)}")


def _tmp_fs(lines: list[Line], node: str) -> str:
    return (slurm_config.last(lines, "TmpFS") or "/tmp").replace("%n", node)


def node_line(lines: list[Line], node: str) -> Line | None:
    """The line that defines `node`, with what it inherits from the NodeName=DEFAULT lines above it."""
    defaults: dict[str, str] = {}
    for line in lines:
        names = line.pairs.get("nodename")
        if names and names.upper() == "DEFAULT":
            defaults |= line.pairs
        elif names and _lists(names, node):
            return Line(line.file, line.number, defaults | line.pairs)
    return None


def _lists(names: str, node: str) -> bool:
    try:
        return node in hostlist.expand(names)
    except ScratchError:
        return False


def _tmp_disk(config: Config, capacity: Capacity, tmp_fs: str, own: Line) -> Iterator[tuple[str, str]]:
    if not (given := queue.number(own.pairs.get("tmpdisk", ""))):
        return
    if not os.path.isdir(tmp_fs) or os.stat(tmp_fs).st_dev != os.stat(config.root).st_dev:
        message = f"TmpDisk describes {tmp_fs}, which is not on the disk of {config.root}"
        yield message, f"TmpFS={layout.tmp_fs(config.root)}"
    if not capacity.tmp_disk * _LEAST_OFFERED <= given <= capacity.total // MiB:
        has = f"{config.root} has {capacity.total // MiB} MiB"
        yield f"TmpDisk is {given}, but {has}", f"TmpDisk={capacity.tmp_disk}"


def _gres(config: Config, capacity: Capacity, own: Line) -> Iterator[tuple[str, str]]:
    name, right = config.quota.gres, capacity.gres_count(config)
    given = queue.gres_count(own.pairs.get("gres", ""), name)
    if not given and config.quota.enabled and right:
        yield f"quota.enabled is set, but this node has no Gres named {name}", f"Gres={name}:{right}"
    elif given and not right * _LEAST_OFFERED <= given <= capacity.usable // config.quota.unit:
        yield f"Gres is {name}:{given}, but {config.root} has room for {right}", f"Gres={name}:{right}"
