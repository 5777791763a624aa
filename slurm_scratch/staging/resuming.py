"""run --resume: brings DEST back to PATH, with whatever is newer in the rescues of earlier attempts."""

import os
import re
import stat
from collections.abc import Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import descriptors, paths
from slurm_scratch.staging.copying import Copier
from slurm_scratch.staging.destination import Destination
from slurm_scratch.staging.manifest import DIRECTORY, FILE, Entry, Manifest
from slurm_scratch.staging.output import Wish
from slurm_scratch.staging.saver import version
from slurm_scratch.staging.tree import Tree
from slurm_scratch.staging.walk import Walk, join_hard_links
from slurm_scratch.staging.worker import Meter

_RESCUE = re.compile(rb"rescued-\d+\.\d+")
REPORT_SUFFIX = ".txt"


def rescue_directory(dest: str, job: str, attempt: str, node: str) -> str:
    """Its report, written last, is beside it."""
    return f"{dest}/rescued-{job}.{attempt}/{node}"


def _finished_rescues(dest: str) -> Iterator[str]:
    for name in sorted(os.listdir(dest)):
        if _RESCUE.fullmatch(os.fsencode(name)) and os.path.isdir(f"{dest}/{name}"):
            nodes = sorted(os.listdir(f"{dest}/{name}"))
            yield from (f"{dest}/{name}/{node}" for node in nodes if node + REPORT_SUFFIX in nodes)


def bring_back(wish: Wish, node: str, meter: Meter) -> set[int]:
    """The `saver.version` of each file and link that was brought."""
    dest, path = paths.on_node(wish["dest"], node), os.path.join(wish["scratch"], wish["path"])
    if not os.path.isdir(dest):
        return set()
    if not os.path.isdir(path):
        raise ScratchError(f"cannot resume into {path}, which is not a directory")
    target, brought = Destination(descriptors.open_directory(path), b"", path), set[int]()
    try:
        for source in [dest, *_finished_rescues(dest)]:
            brought.update(_overlay(Tree(source), target, meter))
    finally:
        target.close()
    return brought


def _is_ours(path: bytes) -> bool:
    return bool(_RESCUE.fullmatch(path)) or os.path.basename(path).startswith(
        (b".scratch-tmp.", b".scratch-probe.", b".scratch-names.")
    )


def _overlay(source: Tree, target: Destination, meter: Meter) -> Iterator[int]:
    def is_newer(entry: Entry) -> bool:
        meter.advance(0)
        if not (found := target.stat(entry.path)):
            return True
        if entry.kind == DIRECTORY or stat.S_ISDIR(found.st_mode):
            return entry.kind == DIRECTORY and stat.S_ISDIR(found.st_mode) and bool(entry.path)
        return entry.mtime_ns > found.st_mtime_ns

    newer = Manifest(join_hard_links(filter(is_newer, Walk(source, prune=_is_ours))))
    for entry in newer:
        if entry.kind == DIRECTORY:
            target.make_directory(entry)
    Copier(source, target, meter).copy(
        (entry for entry in newer if entry.kind == FILE), newer.files, newer.size
    )
    for entry in newer:
        if entry.kind not in (DIRECTORY, FILE):
            target.make_link(entry)
        if entry.kind != DIRECTORY:
            yield version(entry)
    for entry in reversed(newer):
        if entry.kind == DIRECTORY:
            target.finish_directory(entry)
