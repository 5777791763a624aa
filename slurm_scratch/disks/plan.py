"""From what was seen on a node to the commands that give it scratch. Pure functions."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from slurm_scratch import roster
from slurm_scratch.config import Config, Disks
from slurm_scratch.disks import commands
from slurm_scratch.disks.choice import choose, has_id, out_of_scope, rank, rejection, why_passed_over
from slurm_scratch.disks.commands import Command
from slurm_scratch.disks.inventory import LABEL, NOT_PROBED, UNFINISHED_LABEL, Disk, Membership, Signature
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.roster import Member
from slurm_scratch.text import counted

_SEE_DEVICES = "`scratch devices` says why each disk is or is not eligible"
PARALLELCLUSTER_SCRIPT = "/usr/local/sbin/setup-ephemeral-drives.sh"


@dataclass(frozen=True)
class Node:
    disks: tuple[Disk, ...]
    root_mounted: bool = False
    root_data: str = ""  # Something that a mount on the root would hide.
    md_devices: frozenset[str] = frozenset()
    parallelcluster: bool = False  # Its script, which formats instance storage, is installed.
    lacks_ext4_quotas: bool = False
    remembered: tuple[Member, ...] = ()  # The disks under the root when provisioning last succeeded.


@dataclass(frozen=True)
class Plan:
    """An `assemble` plan ends in a mount, but the node is observed and planned for again before that."""

    action: Literal["keep", "plain", "fallback", "build", "rebuild", "assemble", "finish", "mount"]
    summary: str
    members: tuple[Disk, ...] = ()
    commands: tuple[Command, ...] = ()
    notes: tuple[str, ...] = ()
    complete: bool = True  # If not, a disk that appears late could change the plan.
    wiped: tuple[Disk, ...] = ()  # The members named in --wipe, as they were found.

    @property
    def is_new_array(self) -> bool:
        return self.action in ("build", "rebuild")


class Unready(ScratchError):
    """A refusal that a late disk, or the end of a program that has one open, could lift."""


def plan(node: Node, config: Config, wipe: Sequence[str] = ()) -> Plan:
    """Raises ScratchError if there is no safe way to go on."""
    to_wipe = _named_for_wiping(node.disks, config.disks, wipe)
    if node.root_mounted:
        if to_wipe:
            raise ScratchError(f"{config.root} is mounted, so nothing is wiped", "unmount it first")
        return Plan("keep", f"{config.root} is already mounted, and is used as it is")

    # From here on, a disk that is to be wiped counts as blank.
    disks = [replace(d, signatures=(), membership=None) if d in to_wipe else d for d in node.disks]
    disks = [disk for disk in disks if disk.parent not in _paths(to_wipe)]
    blank = [disk for disk in disks if not rejection(disk, config.disks)]
    if ours := _our_disks(disks, config.disks):
        _require_expected(len(ours) + len(blank), config.disks)
        result = _reuse(node, config, ours, blank)
    else:
        result = _first_use(node, config, blank)

    if unused := [disk for disk in to_wipe if disk.path not in _paths(result.members)]:
        hint = "check disks.use, and to grow an array, name all of its members too"
        raise ScratchError(f"{_ids(unused)} would not be used, so nothing is wiped", hint)
    if result.commands and node.root_data:
        hint = f"move what is in {config.root} elsewhere, or set another root"
        raise ScratchError(f"mounting {config.root} would hide {node.root_data}", hint)
    notes = result.notes + _left_out(disks, result, config.disks) + _parallelcluster(node, config, result)
    if node.lacks_ext4_quotas:
        _refuse_ext4(result)
    steps = (*_stop_and_erase(to_wipe), *result.commands)
    return replace(result, commands=steps, notes=notes, wiped=tuple(to_wipe))


def _parallelcluster(node: Node, config: Config, result: Plan) -> tuple[str, ...]:
    """ParallelCluster's script unmounts instance storage and formats it, and fails the node if it cannot.

    No order of units helps: systemd does not wait for the script, and on a first boot Chef runs it.
    """
    taken = [disk for disk in result.members if any("Instance_Storage" in link for link in disk.ids)]
    if not (node.parallelcluster and taken):
        return ()
    problem = f"ParallelCluster formats {_ids(taken)} at each boot"
    remedy = (
        f"set its EphemeralVolume MountDir to {config.root}, "
        f"or replace {PARALLELCLUSTER_SCRIPT} in the image with a script that does nothing"
    )
    if result.is_new_array:
        raise Unready(f"{problem}, so nothing is built", remedy)
    return (f"{problem}: {remedy}",)


def _refuse_ext4(result: Plan) -> None:
    """An ext4 with the quota feature does not mount without the module, whatever the options."""
    problem = "this kernel has no quota_v2 module, without which scratch on ext4 does not mount"
    remedy = "install it (on Ubuntu, linux-modules-extra-$(uname -r))"
    if any(program == "mkfs.ext4" for program, *_ in result.commands):
        raise ScratchError(problem, f"{remedy}, or set disks.filesystem to xfs")
    kinds = {signature.kind for disk in result.members for signature in (disk.array or disk).signatures}
    if result.action == "mount" and "ext4" in kinds:
        raise ScratchError(problem, f"{remedy}, and provision again; the data is intact")


def _paths(disks: Sequence[Disk]) -> list[str]:
    return [disk.path for disk in disks]


def _ids(disks: Sequence[Disk]) -> str:
    return ", ".join(disk.id for disk in disks)


def _wipe_hint(disks: Sequence[Disk]) -> str:
    return "to give up the data, run scratch provision " + " ".join(f"--wipe {disk.id}" for disk in disks)


def _named_for_wiping(disks: Sequence[Disk], policy: Disks, names: Sequence[str]) -> list[Disk]:
    to_wipe: list[Disk] = []
    for name in names:
        found = [disk for disk in disks if has_id(disk, name)]
        if len(found) != 1:
            problem = f"names {len(found)} disks" if found else "is not the stable id of a disk"
            hint = "use an id from `scratch devices`: names such as /dev/nvme0n1 change between boots"
            raise UsageError(f"--wipe {name} {problem}", hint)
        if why := rejection(replace(found[0], signatures=()), policy):
            raise ScratchError(f"will not wipe {found[0].id} ({why})", _SEE_DEVICES)
        if found[0] not in to_wipe:
            to_wipe.append(found[0])
    arrays = {disk.membership.uuid for disk in to_wipe if disk.membership}
    if rest := [d for d in disks if d.membership and d.membership.uuid in arrays and d not in to_wipe]:
        raise UsageError(f"--wipe names only part of an array, and not {_ids(rest)}", "name every member")
    return to_wipe


def _stop_arrays(disks: Sequence[Disk]) -> list[Command]:
    return [commands.stop(path) for path in sorted({disk.array.path for disk in disks if disk.array})]


def _stop_and_erase(disks: Sequence[Disk]) -> list[Command]:
    return [*_stop_arrays(disks), *(commands.erase(disk.path) for disk in disks)]


def _our_disks(disks: list[Disk], policy: Disks) -> list[Disk]:
    """What is left of the one array, or the one disk, that an earlier run made."""
    ours = [disk for disk in disks if disk.ours and not out_of_scope(disk, policy)]
    for disk in ours:
        if disk.probe_error or disk.busy:
            raise Unready(f"scratch disk {disk.id} cannot be used ({rejection(disk, policy)})")
    if len({disk.membership.uuid if disk.membership else disk.path for disk in ours}) > 1:
        hint = "keep one: put the other's disks in disks.exclude, or name them with --wipe"
        raise ScratchError(f"there is more than one scratch filesystem on {_ids(ours)}", hint)
    return sorted(ours, key=lambda disk: (disk.membership and disk.membership.slot) or 0)


def _require_expected(count: int, policy: Disks) -> None:
    if count < policy.expect:
        raise Unready(
            f"found {counted(count, 'usable disk')}, but disks.expect is {policy.expect}", _SEE_DEVICES
        )


def _left_out(disks: list[Disk], result: Plan, policy: Disks) -> tuple[str, ...]:
    notes = []
    for disk in disks:
        if disk.path not in _paths(result.members) and not out_of_scope(disk, policy):
            why = "scratch was built without it"
            if result.is_new_array:
                why = why_passed_over(disk, result.members, policy)
            notes.append(f"left out {disk.id}: {rejection(disk, policy) or why}")
    absent = [name for name in policy.partitions if not any(d.parent and has_id(d, name) for d in disks)]
    return (*notes, *(f"this node has no partition {name}" for name in absent))


def _first_use(node: Node, config: Config, blank: list[Disk]) -> Plan:
    root, fallback = config.root, config.disks.fallback
    members = choose(blank, config.disks)
    _require_expected(len(members), config.disks)
    if members:
        return _build(node, config, members)
    _require_remembered(node, root)
    if fallback in ("", root):
        return Plan("plain", f"no eligible disk: {root} is a plain directory", complete=False)
    if os.path.commonpath([root, fallback]) in (root, fallback):
        raise UsageError(f"one of disks.fallback and {root} is inside the other", "choose another fallback")
    steps = tuple(commands.bind(fallback, root))
    return Plan("fallback", f"no eligible disk: {fallback} backs {root}", commands=steps, complete=False)


def _require_remembered(node: Node, root: str) -> None:
    """A node whose disks have died must not pass for one that never had any."""
    for member in node.remembered:
        found = [disk for disk in node.disks if member.link in disk.ids]
        # A disk that is out of scope is not probed.
        if all(disk.probe_error not in ("", NOT_PROBED) for disk in found):
            forget = f"to run without it, delete {roster.DIRECTORY}/disks.json and provision again"
            raise Unready(f"{root} was on a disk that is dead or missing: {member}", f"replace it; {forget}")


def _free_md_device(node: Node) -> str:
    """The device is named by number, since /dev/md/NAME can appear late."""
    # Installers count up from 0, and udev down from 127.
    return next(f"/dev/md{n}" for n in itertools.count(64) if f"md{n}" not in node.md_devices)


def _build(node: Node, config: Config, members: list[Disk]) -> Plan:
    policy = config.disks
    if len({disk.sector for disk in members}) > 1:
        sizes = ", ".join(f"{disk.id} has {disk.sector}" for disk in members)
        raise ScratchError(f"the disks' sector sizes differ: {sizes}", "exclude some, or format them alike")
    device, steps, what = members[0].path, [], "one blank disk"
    if len(members) > 1:
        device, what = _free_md_device(node), f"RAID{policy.level} over {len(members)} blank disks"
        steps = [*commands.create(device, policy.level, _paths(members)), commands.erase(device)]
    steps += [*commands.make_filesystem(device, policy.filesystem), commands.mount(device, config.root)]
    summary = f"build {policy.filesystem} on {what}, and mount it at {config.root}"
    # A disk of a better kind may be on its way.
    complete = policy.expect > 0 and not any(rank(disk, policy) for disk in members if not disk.parent)
    return Plan("build", summary, tuple(members), tuple(steps), complete=complete)


def _reuse(node: Node, config: Config, ours: list[Disk], blank: list[Disk]) -> Plan:
    shape = ours[0].membership
    if not shape:
        return _mount(config, ours, ours[0].path, ours[0].signatures)
    slots = {disk.membership.slot for disk in ours if disk.membership}
    lost = [slot for slot in range(shape.count) if slot not in slots]
    numbers = ", ".join(str(slot + 1) for slot in lost)
    missing = f"the RAID{shape.level} array lacks member {numbers} of {shape.count}"
    if _survives(shape, lost):
        result = _start(node, config, ours, shape, blank)
        return replace(result, notes=(missing, *result.notes), complete=False) if lost else result
    may_return = _survives(shape, [slot for slot in lost if _is_gone_for_good(node, ours, blank, slot)])
    # A blank disk stands in for a lost one only if a first boot would have put it beside the survivors.
    members = choose(ours + blank, config.disks)
    is_short = len(members) < shape.count or len(members) == len(ours) or any(d not in members for d in ours)
    if may_return or is_short:
        hint = f"put the disk back, or a blank one like it in the same bay; {_wipe_hint(ours)}"
        raise Unready(f"{missing}; it still has {_ids(ours)}", hint)
    for disk in node.disks:
        if disk.probe_error and not out_of_scope(disk, config.disks):
            hint = "if that disk has failed, remove it or put it in disks.exclude"
            raise Unready(f"{missing}, which may be {disk.id} ({rejection(disk, config.disks)})", hint)
    _require_expected(len(members), config.disks)
    built = _build(node, config, members)
    summary = f"{missing}, and its data is lost: erase the rest, {built.summary}"
    return Plan("rebuild", summary, built.members, (*_stop_and_erase(ours), *built.commands), complete=False)


def _is_gone_for_good(node: Node, ours: list[Disk], blank: list[Disk], slot: int) -> bool:
    """Whether a lost member is here but blank, or has a blank disk in its bay. Any other may only be late."""
    by_slot = {member.number - 1: member for member in node.remembered if member.number}
    survivors = {disk.membership.slot: disk for disk in ours if disk.membership}
    is_this_array = all(n in by_slot and by_slot[n].link in disk.ids for n, disk in survivors.items())
    if not (is_this_array and (member := by_slot.get(slot))):
        return False
    for disk in blank:
        if member.link in disk.ids and member.serial == disk.serial:
            return True
        # A bay's address alone can shift to another disk. The namespaces of one disk share its serial.
        is_in_its_bay = member.slot and (member.slot, member.address) == (disk.slot, disk.address)
        if is_in_its_bay and member.serial != disk.serial:
            return True
    return False


def _survives(shape: Membership, lost: list[int]) -> bool:
    if shape.level == 1:
        return len(lost) < shape.count
    if shape.level == 10:  # The two copies of a chunk lie on neighbours.
        pairs = [{2 * n % shape.count, (2 * n + 1) % shape.count} for n in range(shape.count)]
        return not any(pair.issubset(lost) for pair in pairs)
    return not lost


def _start(node: Node, config: Config, ours: list[Disk], shape: Membership, blank: list[Disk]) -> Plan:
    """Use an array that has all of its data. A mirror takes blank disks in place of lost ones."""
    array = next((disk.array for disk in ours if disk.array and disk.array.active), None)
    smallest = min(disk.size for disk in ours)
    fit = [disk for disk in blank if disk.sector == ours[0].sector and disk.size >= smallest]
    fit = [disk for disk in fit if rank(disk, config.disks) <= rank(ours[0], config.disks)]
    spares = sorted(fit, key=lambda disk: (disk.size, disk.id))[: max(0, shape.count - len(ours))]
    is_mirror = shape.level != 0
    if array and (is_mirror or all(disk.array == array for disk in ours)):
        result, device = _mount(config, ours, array.path, array.signatures), array.path
    else:
        device = _free_md_device(node)
        steps = [*_stop_arrays(ours), commands.assemble(device, _paths(ours))]
        summary = f"assemble the array, and mount it at {config.root}"
        result = Plan("assemble", summary, tuple(ours), (*steps, commands.mount(device, config.root)))
    adding = [commands.add(device, disk.path) for disk in spares]
    notes = [f"the mirror is rebuilt onto {disk.id}" for disk in spares]
    if result.action != "assemble":
        # Adding it back would overwrite it, and it may hold the only copy of something.
        notes += [
            f"{d.id} has dropped out of the mirror, and is left alone" for d in ours if d.array != array
        ]
    if shape.level != config.disks.level:
        notes.append(f"the array stays RAID{shape.level}: disks.level applies to a new one")
    *before_mount, mount = result.commands
    return replace(
        result,
        members=(*ours, *spares),
        commands=(*before_mount, *adding, mount),
        notes=(*result.notes, *notes),
    )


def _mount(config: Config, ours: list[Disk], device: str, found: tuple[Signature, ...]) -> Plan:
    mount, wanted = commands.mount(device, config.root), config.disks.filesystem
    if len(found) == 1 and found[0].label == LABEL:
        kind = found[0].kind
        notes = (f"it stays {kind}: disks.filesystem applies to a new one",) if kind != wanted else ()
        return Plan("mount", f"mount {device} at {config.root}, with its data", tuple(ours), (mount,), notes)
    if foreign := [signature.kind for signature in found if signature.label != UNFINISHED_LABEL]:
        raise ScratchError(
            f"{device} holds {', '.join(foreign)} that provisioning did not make", _wipe_hint(ours)
        )
    steps = (commands.erase(device), *commands.make_filesystem(device, wanted), mount)
    summary = f"finish an interrupted run: make {wanted} on {device}, and mount it at {config.root}"
    return Plan("finish", summary, tuple(ours), steps)
