"""Turns the nodes' packs into the parts of a commit: one change for each archive."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import BLOCK
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.save import access
from slurm_scratch.staging.save.archives import ours, packing, reading
from slurm_scratch.staging.save.contents import digest_of
from slurm_scratch.staging.save.dest import Dest, flush_one
from slurm_scratch.staging.save.formats import Action, Change, Entry, Known, Listed, Origin, Stamp
from slurm_scratch.staging.save.plan import Part
from slurm_scratch.staging.save.spool import Spool


class Joining:
    """`directory` is the attempt's. With `keeps_older`, the archive that is replaced goes to removed-*."""

    def __init__(self, dest: Dest, directory: str, keeps_older: bool, meter: Meter) -> None:
        self._dest, self._attempt, self._directory = dest, dest.attempt, directory
        self._keeps_older, self._meter = keeps_older, meter
        # The members that are one node's own version of a path.
        self.aliases = Spool(Listed)

    def of_uploads(self, generation: str, parts: Iterable[Part]) -> list[Part]:
        changes, nodes = {part.place: part.changes for part in parts}, self._attempt.terms.nodes
        packs = {place: packing.path_in(generation, nodes[place]) for place in changes}
        if packs and self._attempt.joins_packs:
            self.aliases = Spool(Listed, _aliases(changes))
            self._append([packs[place] for place in sorted(packs)])
            packs = {0: packs[0]}
        return [self._part(place, path, os.path.basename(path)) for place, path in packs.items()]

    def of_rescues(self, parts: Iterable[Part], draft: str, generation: str) -> list[Part]:
        """A joined archive is made in `draft`, which the commit renames to `generation`."""
        settled = {part.place: Spool(Change, part.changes) for part in parts}
        changes = {place: own for place, own in settled.items() if any(change.upload for change in own)}
        uploads = {place: packing.rescued_name(self._attempt, place) for place in changes}
        if uploads and self._attempt.joins_packs:
            self.aliases = Spool(Listed, _aliases(changes))
            self._repack(joined := os.fsencode(f"{draft}/joined"), changes)
            upload = os.path.relpath(f"{generation}/joined", self._attempt.root)
            return [self._part(0, joined, os.fsencode(upload))]
        return [self._part(place, self._dest.path(upload), upload) for place, upload in uploads.items()]

    def _append(self, packs: list[bytes]) -> None:
        """Makes the first pack the whole archive."""
        first, allowed, can_extend = packs[0], _allowed_by_all(packs), self._attempt.terms.can_extend
        if can_extend:
            del packs[0]
        else:
            packs[0] += b".first"
            os.rename(first, packs[0])
        with open(first, "ab" if can_extend else "xb") as whole:
            for path in packs:
                with open(path, "rb") as file:
                    while data := file.read(8 * BLOCK):
                        whole.write(data)
                        self._meter.advance(0)
                os.unlink(path)
        flush_one(first)
        packing.narrow(first, allowed)

    def _repack(self, path: bytes, changes: Mapping[int, Iterable[Change]]) -> None:
        """Each node was rescued alone, so its members may since have been given other names."""
        rescued = {place: self._dest.path(packing.rescued_name(self._attempt, place)) for place in changes}
        with packing.new_pack(path, self._attempt, self._meter, is_last=True) as packed:
            for place, own in changes.items():
                packed.forget_links()
                with reading.members(os.fsdecode(rescued[place])) as members:
                    for change in (each for each in own if each.action is Action.PUT):
                        names = change.entry.path, change.was and change.was.name
                        member = next(each for each in members if each.name in names)
                        entry = replace(change.entry, mode=member.mode)
                        if not packed.add_link(change.name, entry):
                            packed.add(change.name, entry, member.blocks, member.runs)
        packing.narrow(path, _allowed_by_all(rescued.values()))

    def _part(self, place: int, path: bytes, upload: bytes) -> Part:
        """The change that gives the finished archive at `path` its name. The commit finds it as `upload`."""
        name, found = self._attempt.archive_name(place), os.stat(path)
        mode, times = stat.S_IMODE(found.st_mode), (found.st_mtime_ns, found.st_ctime_ns)
        entry = Entry(os.path.basename(name), FILE, mode, found.st_size, *times, inode=0)
        change = Change(Action.PUT, entry, name, upload=upload, keeps_older=self._keeps_older)
        if (older := self._dest.stat(name)) and stat.S_ISREG(older.st_mode):
            self._give_access_of(self._dest.path(name), older, path, mode)
            change.was = self._known(change, older)
            if not change.was and older.st_size == entry.size:  # The same files give the same bytes.
                entry.digest = digest_of(path, self._meter)
        return Part(place, [change])

    def _give_access_of(self, older_path: bytes, older: os.stat_result, path: bytes, mode: int) -> None:
        """The access that the older archive has, less what the new one's own files do not give."""
        before = access.of(older_path, older)
        is_narrowed = mode & 0o066 != 0o066 & ~self._attempt.terms.umask
        access.give(path, before._replace(mode=before.mode & (mode | 0o700)) if is_narrowed else before)

    def _known(self, change: Change, older: os.stat_result) -> Known | None:
        """None if the older archive is someone else's."""
        began, made = self._attempt.terms.began, ours.versions(self._directory)
        if self._dest.has(self._dest.stamp(change.name, older), *made):
            return Known(change.entry, change.name, Origin.OURS, since=began + 1, stamps=made)
        if older.st_ctime_ns <= began:
            stamp = Stamp(FILE, older.st_size, older.st_mtime_ns)
            return Known(change.entry, change.name, Origin.OURS, stamps=[stamp])
        return None


def _allowed_by_all(packs: Iterable[bytes]) -> int:
    allowed = 0o777
    for path in packs:
        allowed &= os.stat(path).st_mode | 0o700
    return allowed


def _aliases(changes: Mapping[int, Iterable[Change]]) -> Iterator[Listed]:
    for place, own in changes.items():
        for change in own:
            if change.action is Action.PUT and change.name != change.entry.path:
                yield Listed(change.name, change.entry.path, place)
