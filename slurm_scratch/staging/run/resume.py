"""run --resume: brings DEST back to PATH, with whatever is newer in the rescues of earlier attempts."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.copying import Copier, same_contents
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_in.target import try_lock, unlock, work_directory
from slurm_scratch.staging.stage_out.listing import OutputSpec
from slurm_scratch.staging.stage_out.node import version
from slurm_scratch.staging.stage_out.upload import open_destination

_RESCUE = re.compile(rb"rescued-\d+\.\d+")
REPORT_SUFFIX = ".txt"
_REPLACED_SUFFIX = ".replaced"


def rescue_directory(dest: str, job: str, attempt: str, node: str) -> str:
    """Its report, written last, is beside it."""
    return f"{dest}/rescued-{job}.{attempt}/{node}"


def _finished_rescues(dest: str) -> Iterator[str]:
    for name in sorted(os.listdir(dest)):
        if _RESCUE.fullmatch(os.fsencode(name)) and os.path.isdir(f"{dest}/{name}"):
            nodes = sorted(os.listdir(f"{dest}/{name}"))
            yield from (f"{dest}/{name}/{node}" for node in nodes if node + REPORT_SUFFIX in nodes)


def promote(spec: OutputSpec, node: str, meter: Meter) -> None:
    """Give each rescued file its own name in DEST, unless a newer file has it."""
    dest = paths.on_node(spec["dest"], node)
    for rescue in _finished_rescues(dest) if os.path.isdir(dest) else ():
        with _turn(spec, meter), contextlib.closing(open_destination(dest)) as target:
            newer = _newer(source := Tree(rescue), target, meter)
            for entry in newer:
                if entry.kind != DIRECTORY:
                    _keep(target, entry.path, rescue + _REPLACED_SUFFIX)
                meter.advance(0)
            _overlay(source, newer, target, meter)
            target.finish_directory(Entry(0, DIRECTORY, 0, 0, 0, 0, 0, 0, b""))


def bring_back(spec: OutputSpec, node: str, meter: Meter) -> set[int]:
    """The `saver.version` of each file and link that was brought, or was there already."""
    dest, path = paths.on_node(spec["dest"], node), os.path.join(spec["scratch"], spec["path"])
    if not os.path.isdir(dest):
        return set()
    if not os.path.isdir(path):
        raise ScratchError(f"cannot resume into {path}, which is not a directory")
    target, brought = Destination(descriptors.open_directory(path), b"", path), set[int]()
    with _turn(spec, meter), contextlib.closing(target):
        for source in map(Tree, [dest, *_finished_rescues(dest)]):
            newer = _newer(source, target, meter, present=brought)
            _overlay(source, newer, target, meter)
            brought.update(version(entry) for entry in newer if entry.kind != DIRECTORY)
    return brought


@contextlib.contextmanager
def _turn(spec: OutputSpec, meter: Meter) -> Iterator[None]:
    """Keeps a slow run from replacing a file that a quicker run's COMMAND has begun to write."""
    lock = work_directory(spec["scratch"], f"/resume/{spec['path']}")
    while not try_lock(lock):
        meter.advance(0)
        time.sleep(0.05)
    try:
        yield
    finally:
        unlock(lock)


def _is_ours(path: bytes) -> bool:
    return bool(_RESCUE.fullmatch(path)) or os.path.basename(path).startswith(
        (b".scratch-tmp.", b".scratch-probe.", b".scratch-names.")
    )


def _newer(source: Tree, target: Destination, meter: Meter, present: set[int] | None = None) -> Manifest:
    """`present` is given the version of each file and link that `target` has already."""

    def is_newer(entry: Entry) -> bool:
        meter.advance(0)
        if not (found := target.stat(entry.path)):
            return True
        if entry.kind == DIRECTORY or stat.S_ISDIR(found.st_mode):
            return entry.kind == DIRECTORY and stat.S_ISDIR(found.st_mode) and bool(entry.path)
        # DEST may keep whole seconds.
        if present is not None and 0 <= found.st_mtime_ns - entry.mtime_ns < 10**9 and is_same(entry):
            present.add(version(entry._replace(mtime_ns=found.st_mtime_ns)))
        return entry.mtime_ns > found.st_mtime_ns

    def is_same(entry: Entry) -> bool:
        if entry.kind == SYMLINK:
            return target.has_link(entry)
        return same_contents(source, entry, target, entry.path, meter)

    return Manifest(join_hard_links(filter(is_newer, Walk(source, prune=_is_ours))))


def _overlay(source: Tree, newer: Manifest, target: Destination, meter: Meter) -> None:
    for entry in newer:
        if entry.kind == DIRECTORY:
            target.make_directory(entry)
    Copier(source, target, meter).copy(
        (entry for entry in newer if entry.kind == FILE), newer.files, newer.size
    )
    for entry in newer:
        if entry.kind not in (DIRECTORY, FILE):
            target.make_link(entry)
    for entry in reversed(newer):
        if entry.kind == DIRECTORY:
            target.finish_directory(entry)


def _keep(target: Destination, path: bytes, aside: str) -> None:
    """What is about to be replaced may be another node's file of that name, and its only copy."""
    if not (found := target.stat(path)):
        return
    kept = os.path.join(os.fsencode(aside), path)
    os.makedirs(os.path.dirname(kept), exist_ok=True)
    try:
        os.link(path, kept, src_dir_fd=target.root.fd, follow_symlinks=False)
    except FileExistsError:
        if not os.path.samestat(os.lstat(kept), found):
            raise
    except OSError:  # Not every file server has hard links. A later --resume would fill the gap.
        os.rename(path, kept, src_dir_fd=target.root.fd)
