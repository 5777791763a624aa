"""What one node holds under a PATH that is to be staged out, at one moment."""

import os
from array import array
from collections.abc import Callable, Collection
from typing import TypedDict

import xxhash

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import DIRECTORY, SYMLINK, Entry, Manifest
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Tally, Walk, join_hard_links
from slurm_scratch.staging.stage_out import conflicts


class OutputSpec(TypedDict):
    scratch: str
    # Relative to `scratch`.
    path: str
    # A result of `paths.destination`.
    dest: str
    include: list[str]
    exclude: list[str]


class Output:
    """Paths in `manifest` are relative to DEST: a PATH that is a file has one entry, under its name."""

    def __init__(
        self, spec: OutputSpec, meter: Meter, is_inherited: Callable[[Entry], bool] = lambda _: False
    ) -> None:
        self.spec, self.meter, self.is_inherited = spec, meter, is_inherited
        self.problems: list[ScratchError] = []
        self.special, self.manifest = Tally(), Manifest()
        path = os.path.join(spec["scratch"], spec["path"]).rstrip("/")
        self.exists, is_directory = _exists(path), os.path.isdir(path)
        real_scratch, real = os.path.realpath(spec["scratch"]), os.path.realpath(path)
        self.is_scratch = real == real_scratch
        if not self.exists:
            return
        if not paths.is_within(real, real_scratch):
            raise ScratchError(f"{path} leads out of scratch, to {real}", "copy it from there with cp")
        self.tree = Tree(path) if is_directory else Tree(os.path.dirname(path), follow=True)
        wanted = Filter(spec["include"], spec["exclude"])

        def prune(name: bytes) -> bool:
            is_ours = (
                name.startswith((b".scratch-", b"%b/" % layout.TMP.encode())) or name == layout.TMP.encode()
            )
            return (self.is_scratch and is_ours) or wanted.excludes(name)

        start = b"" if is_directory else os.fsencode(os.path.basename(path))
        walk = Walk(self.tree, start=start, prune=prune, on_error=self.fail)
        for entry in join_hard_links(wanted.apply(walk)):
            self.manifest.add(entry)
            meter.advance(0)
        self.special = walk.special

    def fail(self, error: ScratchError) -> None:
        """Only the first is shown, so the rest are kept as a count."""
        self.problems.append(self.problems[0] if self.problems else error)

    def raise_problems(self) -> None:
        if self.problems:
            first, more = self.problems[0], len(self.problems) - 1
            raise ScratchError(f"{first} (and {more:,} more)" if more else str(first), first.hint)

    def names(self, nodes: Collection[str]) -> tuple[bytes, bytes]:
        """The keys and flags that `conflicts.Names` takes."""
        suffixes = tuple(b"." + os.fsencode(node) for node in nodes)
        keys, flags = array("Q"), bytearray()
        for entry in self.manifest:
            keys.append(conflicts.key(entry.path))
            flags.append(
                conflicts.IS_DIRECTORY * (entry.kind == DIRECTORY)
                | conflicts.INHERITED * self.is_inherited(entry)
                | conflicts.LOOKS_ALIASED * entry.path.endswith(suffixes)
            )
        return keys.tobytes(), bytes(flags)

    def digests(self, verdicts: bytes, known: dict[Entry, int]) -> bytes:
        """Of each contested entry; 0 for any other, and for one that cannot be read."""

        def digest(entry: Entry) -> int:
            if not verdicts[entry.number]:
                return 0
            if (version := entry._replace(number=0)) not in known:
                try:
                    result = self._digest(entry)
                except (OSError, ScratchError):  # Copying it will fail too, and say why.
                    return 0
                if entry.size < BLOCK:
                    return result
                known[version] = result
            return known[version]

        workers = min(8, parallel.cpus()) if self.manifest.size > BLOCK * self.manifest.count else 1
        return array("Q", parallel.ordered(digest, self.manifest, workers)).tobytes()

    def _digest(self, entry: Entry) -> int:
        digest = xxhash.xxh3_64(entry.path + b"\0", seed=entry.kind == SYMLINK)
        if entry.kind == SYMLINK:
            digest.update(entry.link_text)
            return digest.intdigest()
        file = self.tree.open(entry)
        for offset in range(0, entry.size, BLOCK):
            digest.update(os.pread(file.fd, BLOCK, offset))
            self.meter.advance(0)
        self.tree.check(entry, file)
        return digest.intdigest()


def _exists(path: str) -> bool:
    """What cannot be looked at is a failure, since a PATH that is missing is not kept for a rescue."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
