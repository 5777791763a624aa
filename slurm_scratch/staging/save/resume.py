"""Brings DEST back to PATH. That is a stage-in, after each node has cleared what is in its way."""

import functools
import glob
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files import manifest
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, SYMLINK
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.selection import Filter, with_parents
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save import state
from slurm_scratch.staging.save.attempt import SET_APART, Attempt, holds_results
from slurm_scratch.staging.save.dest import Dest, key
from slurm_scratch.staging.save.formats import Listed, Stamp
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.sources.open import open_source
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.text import say

# What a killed copy may have left in DEST.
_TEMPORARIES = (TEMPORARY, b".scratch-probe.", b".scratch-names.")
# Another job, or the user, may be writing in DEST.
_TRIES = 10


class Brought(NamedTuple):
    files: int = 0
    bytes: int = 0
    # Files that an earlier release left at DEST, although COMMAND had removed them.
    left_out: int = 0


class _State(OnDisk):
    """The files of DEST that are its state, each for the nodes that are to have it."""

    def __init__(self, attempt: Attempt, node: str, name: str, follow_symlinks: bool) -> None:
        super().__init__(attempt.dest_of(node), follow_symlinks)
        self.name, self._dest, self._only_listed = name, Dest(attempt), attempt.terms.lists_results
        self._prefix, self.left_out = attempt.prefixes[attempt.terms.nodes.index(node)], 0
        self._listed: set[int] = set()
        self._special: dict[bytes, Listed] = {}
        for row in state.rows(state.path_of(attempt)) if attempt.terms.resumes else ():
            self._listed.add(key(row.name))
            if row.path or row.removed:
                self._special[row.name] = row

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[manifest.Entry]:
        def is_left_out(path: bytes) -> bool:
            is_ours = SET_APART.fullmatch(path) or os.path.basename(path).startswith(_TEMPORARIES)
            return bool(is_ours) or wanted.excludes(path)

        self.left_out = 0
        found = with_parents(Walk(self.tree, prune=is_left_out), self._is_wanted)
        return join_hard_links(map(self._owned, found))

    def _is_wanted(self, entry: manifest.Entry) -> bool:
        row = self._special.get(name := self._prefix + entry.path)
        if row and row.removed:
            digest = key(entry.link_text) if entry.kind == SYMLINK else 0
            if self._dest.has(Stamp(entry.kind, entry.size, entry.mtime_ns, digest), row.removed):
                self.left_out += entry.kind != DIRECTORY
                return False
        return not (self._only_listed and entry.path) or key(name) in self._listed

    def _owned(self, entry: manifest.Entry) -> manifest.Entry:
        if not (row := self._special.get(self._prefix + entry.path)) or not row.path or self._prefix:
            return entry
        return entry._replace(owner=row.place, detail=None if entry.kind == FILE else entry.detail)


def _open(attempt: Attempt, node: str, name: str, follow_symlinks: bool) -> Any:
    if not attempt.terms.is_archive:
        return _State(attempt, node, name, follow_symlinks)
    source = open_source(attempt.dest_of(node), extract=True, follow_symlinks=False)
    source.name = name
    return source


def has_files(attempt: Attempt) -> bool:
    holds_some = os.path.isfile if attempt.terms.is_archive else holds_results
    found = {node: holds_some(attempt.dest_of(node)) for node in _one_for_each_dest(attempt)}
    if not any(found.values()):
        return False
    if missing := [node for node in found if not os.path.exists(attempt.dest_of(node))]:
        raise ScratchError(
            f"there is no {attempt.dest_of(missing[0])} to resume from, though other nodes have theirs",
            "rename the directories after this job's nodes, in their order; or make that one, empty",
        )
    return True


def _one_for_each_dest(attempt: Attempt) -> Sequence[str]:
    return attempt.terms.nodes if attempt.is_per_node else attempt.terms.nodes[:1]


def bring(
    agents: Agents,
    config: Config,
    spec: OutputSpec,
    attempt: Attempt,
    given: StageInOptions,
    left_out: Sequence[str] = (),
) -> Brought:
    """Stages in DEST without the patterns `left_out`. Under --here, a file that keeps changing stays out."""
    directory, name = os.path.split(spec.path)

    def for_node(node: str) -> Brought:
        exclude, seen = list(left_out), set()
        for tries_left in reversed(range(_TRIES)):
            # Each try has workers of its own, which no thread of a failed one can reach.
            own = agents.only([node]) if attempt.is_per_node else agents.channel()
            source = own.here(
                "opening DEST", functools.partial(_open, attempt, node, name, given.follow_symlinks)
            )
            options = StageInOptions(directory or None, given.via, exclude=exclude)
            try:
                staged = StageIn(own, spec.scratch, config, options).stage_source(source)
                break
            except Changed as error:
                if not tries_left:
                    raise
                if error.path in seen and attempt.terms.is_here:
                    say(f"{error.path} keeps changing, so COMMAND's directory will not have it")
                    exclude.append(pattern_for(error.path, source.label))
                seen.add(error.path)
        return Brought(staged.files, staged.bytes, source.left_out if isinstance(source, _State) else 0)

    each = list(parallel.ordered(for_node, _one_for_each_dest(attempt), config.staging.readers))
    return Brought(*map(sum, zip(*each, strict=True)))


def pattern_for(path: str, directory: str) -> str:
    return f"/{glob.escape(os.path.relpath(path, directory))}"
