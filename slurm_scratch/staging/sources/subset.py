"""Sources that are a part of a directory: the paths in a list, or files that were named together."""

import os
from collections.abc import Iterator, Mapping

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import file_list
from slurm_scratch.staging.files.file_list import FileList, ListWalk
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, FILE, Entry
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Walk
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.text import counted


class FromList(OnDisk):
    """--files-from."""

    def __init__(self, directory: str, list_path: str, follow_symlinks: bool) -> None:
        super().__init__(directory, follow_symlinks)
        self._list_path, self._listed = list_path, file_list.read(list_path, directory)

    def _walk(self, wanted: Filter) -> Walk:
        self._last_walk = ListWalk(self.tree, self._listed, wanted)
        return self._last_walk

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        yield from super().entries(wanted, hard_links)
        if missing := self._last_walk.missing:
            raise ScratchError(
                f"{self._list_path} lists what {self.tree.path} does not have: {missing}",
                f"give each path in full, or relative to {self.tree.path}, and nothing else on its line",
            )


class Siblings(OnDisk):
    """Files of one directory, which travel as one source and share a cache entry, but land one by one.

    `files` has each one's label by its name."""

    def __init__(self, directory: str, files: Mapping[str, str]) -> None:
        super().__init__(directory, follow_symlinks=True)  # As for any link that is itself named as a source.
        self.name, self.files = self.name or "files", files

    @property
    def title(self) -> str:
        return f"{min(self.files)} and {counted(len(self.files) - 1, 'other file')}"

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        walk = ListWalk(self.tree, FileList(map(os.fsencode, self.files)), Filter())
        # Not the directory's own entry, which changes with files that are none of ours.
        yield Entry(0, DIRECTORY, 0o755, 0, 0, 0, 0, EVERY_NODE, b"")
        for entry in filter(lambda entry: entry.path, walk):
            if entry.kind != FILE:
                raise Changed(f"{self.tree.describe(entry.path)} is no longer a file")
            yield entry._replace(detail=None)
        if walk.missing or walk.special:
            raise Changed(f"{walk.missing or walk.special} vanished while it was being copied")
