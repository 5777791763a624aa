"""The record in DEST of which names PATH held. Each run has its own, and takes over those that it resumes.

A row is SAVED if this run saved it, INHERITED if an earlier one did, and DROPPED if COMMAND has removed it
but it is still at DEST. A row speaks only of one version of a file: what is really at DEST outranks it.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_scratch.staging.files.manifest import SYMLINK
from slurm_scratch.staging.stage_out import rows
from slurm_scratch.staging.stage_out.rows import DROPPED, FROM_DEST, INHERITED, SAVED, KeyMap, Row, Table

# Of runs whose rescues no longer count, so many are remembered.
_MOST_OVERTAKEN = 2000


class Summary(NamedTuple):
    # Whether DEST is a whole state, and since when, in seconds.
    has_commit: bool = False
    saved_at: float = 0
    # The run that made the last save, and when that began by DEST's clock.
    saved_by: str = ""
    began: int = 0
    overtaken: tuple[str, ...] = ()
    # Runs that are shut out, but whose rescues count until the next save.
    pending: tuple[str, ...] = ()
    # A file that the last save had to leave out.
    left_out: str = ""
    has_dropped: bool = False


def summary(path: str) -> Summary:
    try:
        header = rows.read_header(path)
    except FileNotFoundError:
        return Summary()
    facts = Summary(**{name: header[name] for name in Summary._fields if name in header})
    return facts._replace(overtaken=tuple(facts.overtaken), pending=tuple(facts.pending))


def read(path: str) -> Iterator[Row]:
    with contextlib.suppress(FileNotFoundError):
        yield from rows.read(path)


def write(path: str, table: Table, facts: Summary) -> None:
    table.write(path, facts._replace(overtaken=union(facts.overtaken)[-_MOST_OVERTAKEN:])._asdict())


def amend(path: str, facts: Summary) -> None:
    write(path, Table(read(path)), facts)


def union(*names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for some in names for name in some))


def slim(row: Row, state: int) -> Row:
    flags, digest = row.flags & FROM_DEST * (state == DROPPED), row.digest * (row.kind == SYMLINK)
    return Row(b"", row.name, b"", row.kind, state, flags, 0, row.size, row.mtime, digest=digest)


def versions(paths: Iterable[str], states: tuple[int, ...] = (SAVED, INHERITED, DROPPED)) -> KeyMap:
    """The size and stamp of each name."""
    found = KeyMap("qq")
    for path in paths:
        for row in read(path):
            if row.state in states:
                found.put(rows.key(row.name), row.size, row.stamp)
    return found


def merged(ended: list[str], running: list[str]) -> tuple[Table, Summary]:
    """One record for several. For each name, the latest to have saved or removed it has the say."""
    table, seen, has_dropped = Table(), KeyMap(), False
    summaries = {path: summary(path) for path in ended}
    ended = sorted(ended, key=lambda path: -summaries[path].saved_at)
    turns = [(path, (SAVED, DROPPED)) for path in (*running, *ended)] + [
        (path, (INHERITED,)) for path in ended
    ]
    for path, states in turns:
        for row in read(path):
            if row.state in states and (name := rows.key(row.name)) not in seen:
                seen.put(name)
                has_dropped |= row.state == DROPPED
                if path not in running:
                    table.add(row if row.state == DROPPED else row._replace(state=INHERITED))
                elif row.state == DROPPED:  # It is for that job to take away.
                    table.add(row._replace(flags=FROM_DEST))
    latest = summaries[ended[0]] if ended else Summary()
    return table, latest._replace(
        has_commit=any(each.has_commit for each in summaries.values()),
        overtaken=union(*(each.overtaken for each in summaries.values())),
        pending=union(*(each.pending for each in summaries.values())),
        has_dropped=has_dropped,
    )


def paths_in(hidden: str, entries: Iterable[str]) -> list[str]:
    return [os.path.join(hidden, entry) for entry in entries if entry.startswith("record-")]
