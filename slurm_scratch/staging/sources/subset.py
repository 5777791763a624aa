"""Sources that are a part of a directory: the paths in a list, or sources that were named together."""

import os
from collections.abc import Iterator, Mapping

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.files import file_list
from slurm_scratch.staging.files.file_list import FileList, ListWalk
from slurm_scratch.staging.files.manifest import DIRECTORY, EVERY_NODE, FILE, LINKED, Entry, Inode
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Walk
from slurm_scratch.staging.sources.disk import OnDisk, leads_out


class FromList(OnDisk):
    """The paths in a directory that --files-from lists."""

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
    """Sources from one directory, which travel as one and share a cache entry, but land one by one.

    `labels` has each one's label by its name."""

    def __init__(self, directory: str, labels: Mapping[str, str], follow_symlinks: bool) -> None:
        super().__init__(directory, follow_symlinks=True)  # As for any link that is itself named as a source.
        self.name, self.labels, self._follows_inside = self.name or "files", labels, follow_symlinks

    @property
    def title(self) -> str:
        return f"{min(self.labels)} and {len(self.labels) - 1:,} more"

    def _walk(self, wanted: Filter) -> Walk:
        self._last_walk = _SiblingsWalk(self.tree, FileList(map(os.fsencode, self.labels)), Filter())
        self._last_walk.follows_inside = self._follows_inside
        return self._last_walk

    def _leads_out(self, link: Entry) -> bool:
        return leads_out(link._replace(path=link.path.partition(b"/")[2])) and not self._follows_inside

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        found = 0
        for entry in super().entries(Filter(), hard_links):
            if entry.path and b"/" not in entry.path and entry.kind in (FILE, DIRECTORY):
                found += 1
            # The directory's real entry changes with files that are not sources, so a fixed one replaces it.
            yield entry if entry.path else Entry(0, DIRECTORY, 0o755, 0, 0, 0, 0, EVERY_NODE, b"")
        if found < len(self.labels) or self._last_walk.missing:
            what = self._last_walk.missing or "a source"
            path = os.path.join(self.label, self._last_walk.missing.first)
            raise Changed(f"{what} in {self.label} vanished while it was being copied", path=path)


class _SiblingsWalk(ListWalk):
    follows_inside = False

    def __iter__(self) -> Iterator[Entry]:
        """Two sources that are one file stay two files, as they would in transfers of their own."""
        for entry in super().__iter__():
            is_linked_source = isinstance(entry.detail, Inode) and b"/" not in entry.path
            yield entry._replace(detail=LINKED) if is_linked_source else entry

    def follows(self, link: bytes) -> bool:
        return self.follows_inside or b"/" not in link
