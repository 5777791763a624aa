"""A node's upload as a stream of batches, for a caller that writes it to DEST on the node's behalf."""

import os
from collections.abc import Iterable, Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.frames import Batch, Piece
from slurm_scratch.staging.files.manifest import CHUNK, DIRECTORY, EVERY_NODE, FILE, SYMLINK, Entry, is_inside
from slurm_scratch.staging.stage_out import rows
from slurm_scratch.staging.stage_out.cut import Cut
from slurm_scratch.staging.stage_out.dest import Dest
from slurm_scratch.staging.stage_out.rows import CHANGED, HELD, LINKED, SAVED, STAGED, Row, Table
from slurm_scratch.staging.stage_out.stage import Stage, StagedFile, copy
from slurm_scratch.staging.stage_out.upload import Uploaded


def batches(cut: Cut, named: Iterable[Row], meter: Meter) -> Iterator[Batch]:
    """Each row, and after a file's row its blocks. A later name of a file has its first as `link`."""
    firsts: dict[int, bytes] = {}
    if cut.listing.problems:
        raise ScratchError(str(cut.listing.problems))
    for row in named:
        is_sent = row.state in (CHANGED, SAVED) and not row.flags & HELD
        sent = row._replace(state=STAGED) if is_sent else row
        contents = None
        if is_sent and row.kind == FILE:
            first = firsts.setdefault(row.inode, row.name) if row.flags & LINKED else row.name
            contents = cut.contents(row) if first == row.name else None
            flags = row.flags | (contents.database_flag() if contents else 0)
            sent = sent._replace(link=b"" if contents else first, flags=flags)
        packed = sent.pack()
        yield [Piece(Entry(0, CHUNK, 0, len(packed), 0, 0, 0, EVERY_NODE, b""), 0, len(packed), packed)]
        entry = Entry(0, FILE, 0, row.size, row.size, 0, 0, EVERY_NODE, b"")
        for offset, data in contents.blocks() if contents else ():
            meter.advance(len(data), cut.listing.describe(row.path))
            yield [Piece(entry, offset, len(data), data)]


class RemoteUpload:
    """The caller's end, for one node."""

    def __init__(self, stage: Stage, dest: Dest) -> None:
        self._stage, self._dest, self.part = stage, dest, Table()
        self._row = Row(b"", b"", b"", FILE)
        self._file: StagedFile | None = None
        self._uploaded = Uploaded()

    def take(self, found: Iterable[Batch], meter: Meter) -> None:
        for piece in (piece for batch in found for piece in batch):
            meter.advance(0)
            try:
                if piece.entry.kind == CHUNK:
                    self._end_file()
                    self._begin(*rows.unpack(bytes(piece.data)))
                elif self._file:
                    self._file.write(piece.offset, bytes(piece.data))
            except OSError as error:
                raise ScratchError(self._dest.cannot_write(self._row.name, error)) from None

    def finish(self) -> Uploaded:
        try:
            self._end_file()
        except OSError as error:
            raise ScratchError(self._dest.cannot_write(self._row.name, error)) from None
        return self._uploaded

    def _begin(self, row: Row) -> None:
        self._row = row
        if not (is_inside(row.name) and is_inside(row.path)):
            raise ScratchError(f"{os.fsdecode(row.name)} would land outside the destination")
        self.part.add(row)
        if row.state != STAGED:
            return
        if not (b"/" + row.name).endswith(b"/" + row.path):
            count, first = self._uploaded.renamed
            self._uploaded = self._uploaded._replace(renamed=(count + 1, first or os.fsdecode(row.name)))
        if row.kind == DIRECTORY:
            self._stage.make_directory(row.name, row)
        elif row.kind == SYMLINK:
            self._stage.make_symlink(row.name, row)
        elif not row.link:
            self._file = self._stage.create(row.name, row, self._dest.stat(row.name))
        elif not self._stage.link(self._stage.path(row.link), row.name):
            copy(self._stage.path(row.link), self._stage.path(row.name))

    def _end_file(self) -> None:
        if self._file:
            file, self._file, done = self._file, None, self._uploaded
            file.finish(self._row.size, self._row.mtime, flush=False)
            self._uploaded = done._replace(files=done.files + 1, bytes=done.bytes + self._row.size)
