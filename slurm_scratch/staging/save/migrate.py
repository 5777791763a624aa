"""Brings what an earlier release left in a DEST into today's form. Each step may be repeated."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.manifest import DIRECTORY
from slurm_scratch.staging.files.reader import Tree
from slurm_scratch.staging.files.walk import Walk
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.save import copies, legacy, moves, spool, state
from slurm_scratch.staging.save.age import Ages
from slurm_scratch.staging.save.attempt import (
    Attempt,
    are_siblings,
    entries_of,
    is_shut_out,
    owned,
    shut_out,
    tag,
)
from slurm_scratch.staging.save.dest import Dest, key, lstat, make_directories, stamp_of
from slurm_scratch.staging.save.formats import (
    Action,
    Change,
    CommitHeader,
    Ending,
    Known,
    Listed,
    Origin,
    PartHeader,
    StateHeader,
    Step,
)
from slurm_scratch.staging.save.plan import Part, Plan
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import REPLACED, hard_link
from slurm_scratch.staging.save.together import JOURNALS, MAGIC, database_of, stale_journals

_LIST = re.compile(r"rescue-([^@]+)@(.+)")
_RESCUED = re.compile(r"rescued-(\d+\.\d+)")


def _changes(rows: Iterable[legacy.Row], uploads: bytes, by_name: bool) -> Spool[Change]:
    changes, journals = Spool(Change), set()
    for row in rows:
        change = Change(Action.KEEP, row.entry(), row.name, row.was())
        if row.state == legacy.STAGED:
            change.action, change.upload = Action.PUT, b"%b/%b" % (uploads, row.name if by_name else row.path)
        elif row.state == legacy.DROPPED:
            change.action = Action.REMOVE
        elif row.state != legacy.SAVED:
            continue
        if row.path.endswith(JOURNALS):
            journals.add(row.path)
        if row.flags & legacy.DATABASE:
            change.group = database_of(row.path)
        changes.add(change)
    databases = {change.group for change in changes} - {b""}

    def grouped(change: Change) -> Change:
        path = change.entry.path
        change.group = database_of(path) if database_of(path) in databases else b""
        if path in databases:
            change.stale_journals = stale_journals(path, MAGIC, journals)
        return change

    return Spool(Change, spool.in_order(Change, map(grouped, changes), spool.change_order))


def commit(generation: str, meter: Meter) -> None:
    """Plans anew what is left of a commit that was cut short."""
    path, directory = f"{generation}/commit", os.path.dirname(generation)
    if (header := legacy.header(path))["format"] != legacy.FORMAT:
        return
    attempt = Attempt.found_in(os.path.dirname(directory), legacy.terms(header["terms"]["attempt"]))
    attempt, ending = attempt.having(leaves_removed=False), Ending(header["terms"]["ending"])
    dest, steps, parts = Dest(attempt), Spool(Step), []
    for row in legacy.rows(path):
        if row.state == legacy.TAIL and (was := row.was()) and was.stamps:
            tail = b"tail-%016x" % key(row.name)
            steps.add(Step(Action.APPEND, row.name, row.entry(), row.node, tail, was.stamps[0]))
    for place in range(len(attempt.terms.nodes)):
        own = (row for row in legacy.rows(path) if row.node == place)
        rows = (row for row in own if row.state in (legacy.STAGED, legacy.DROPPED))
        parts.append(Part(place, _still_due(_changes(rows, b"tree", by_name=True), generation, dest)))
    plan = Plan(dest, Ages(directory), ending, meter, is_partial=False, may_go_on=True)
    for step in plan.make(parts, moves_trees=False).steps:
        steps.add(step)
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{generation}/record", f"{attempt.hidden}/record-{attempt.name}")
    spool.write(path, CommitHeader(attempt.terms, ending), steps)


def _still_due(changes: Iterable[Change], generation: str, dest: Dest) -> Iterator[Change]:
    for change in changes:
        # The older version was on its way to the last good copies.
        if found := lstat(taken := b"%b/old-%016x" % (os.fsencode(generation), key(change.name))):
            if os.path.samestat(found, dest.stat(change.name) or os.stat(generation)):
                stamp = dest.stamp(change.name, found)
                change.was = Known(change.entry, change.name, Origin.OURS, stamps=[stamp] if stamp else [])
            with contextlib.suppress(FileExistsError):
                os.mkdir(copies.last_good(dest.attempt), 0o700)
            kept = os.path.join(os.fsencode(copies.last_good(dest.attempt)), change.name)
            make_directories(os.path.dirname(kept))
            if not lstat(kept) and not hard_link(taken, kept):
                moves.copy(taken, kept)
        if change.action is Action.REMOVE or lstat(os.path.join(os.fsencode(generation), change.upload)):
            yield change


def records(attempt: Attempt) -> None:
    """Records become states, and the lists of rescues that still count become parts."""
    hidden, running = attempt.hidden, owned(attempt.hidden, "run")
    found = {name: path for name, path in owned(hidden, "record").items() if name not in running}
    headers = {name: legacy.header(path) for name, path in found.items()}
    for match in filter(None, map(_LIST.fullmatch, entries_of(hidden))):
        _list_of_rescue(f"{hidden}/{match[0]}", hidden, list(headers.values()))
    for name, path in found.items():
        for overtaken in headers[name].get("overtaken", ()):
            dests = map(attempt.dest_of, attempt.terms.nodes)
            if any(os.path.isdir(f"{dest}/rescued-{tag(overtaken)}") for dest in dests):
                shut_out(hidden, overtaken)
        rows = Spool(Listed)
        for row in legacy.rows(path):
            if row.state == legacy.DROPPED:
                rows.add(Listed(row.name, removed=stamp_of(row.entry())))
            elif attempt.terms.lists_results and row.kind != DIRECTORY:
                rows.add(Listed(row.name))
        has_commit, saved_at = headers[name].get("has_commit", False), headers[name].get("saved_at", 0)
        own, header = f"{hidden}/state-{name}", StateHeader("", (), 0, saved_at, has_commit)
        if os.path.exists(own):  # Its rescue has been committed since.
            header = spool.read_header(own, StateHeader)
            header.is_whole |= has_commit
        spool.write(own, header, state.merged(itertools.chain(rows, state.rows(own))))
        os.unlink(path)


def _list_of_rescue(path: str, hidden: str, record_headers: list[dict[str, object]]) -> None:
    heading = legacy.header(path)["heading"]
    theirs, node = Attempt.found_in(hidden, legacy.terms(heading["attempt"])), heading["node"]

    def is_overtaken_by(header: dict[str, object]) -> bool:
        by, began, overtaken = str(header.get("saved_by", "")), header.get("began"), header.get("overtaken")
        is_sibling = by and are_siblings(by, theirs.name)
        is_later = isinstance(began, int) and began > theirs.terms.began and not is_sibling
        return is_later or (isinstance(overtaken, list) and theirs.name in overtaken)

    policy = heading["attempt"]["policy"]
    if any(map(is_overtaken_by, record_headers)) or not (policy["is_whole"] or policy["mirror"]):
        shut_out(hidden, theirs.name)
    else:
        directory = owned(hidden, "overtaken").get(theirs.name, f"{hidden}/ended-{theirs.name}")
        os.makedirs(directory, 0o700, exist_ok=True)
        changes = _changes(legacy.rows(path), theirs.aside(theirs.terms.nodes.index(node)), by_name=False)
        fault = "" if heading["is_whole"] else "it crashed, or could not read everything"
        spool.write(
            f"{directory}/part-{node}", PartHeader(node, None, theirs.terms, Ending.FAILED, fault), changes
        )
    os.unlink(path)


def loose_rescues(attempt: Attempt) -> None:
    """A finished rescue that has no part is taken file by file, where it is newer, until a run has saved."""
    hidden = attempt.hidden
    has_saved = any(header.labels and header.saved_at for header in state.headers(hidden).values())
    if has_saved or state.is_marked(attempt):
        return
    accounted = set(map(tag, owned(hidden, "run", "ended", "overtaken").keys() - {attempt.name}))
    for dest in dict.fromkeys(map(attempt.dest_of, attempt.terms.nodes)):
        for match in filter(None, map(_RESCUED.fullmatch, sorted(entries_of(dest)))):
            if match[1] in accounted or is_shut_out(match[1], entries_of(hidden)):
                continue
            for report in sorted(entries_of(directory := f"{dest}/{match[0]}")):
                rescue = f"{directory}/{report.removesuffix('.txt')}"
                if report.endswith(".txt") and os.path.isdir(rescue):
                    _take_newer(os.fsencode(rescue), os.fsencode(dest))
                    os.unlink(f"{directory}/{report}")
            with contextlib.suppress(OSError):
                os.rmdir(directory)


def _take_newer(rescue: bytes, dest: bytes) -> None:
    """What is replaced may be another node's file of that name, so it is kept."""
    directories, passed_over = {b""}, set()
    for entry in list(Walk(Tree(os.fsdecode(rescue)), prune=lambda path: TEMPORARY in path))[1:]:
        source, target = os.path.join(rescue, entry.path), os.path.join(dest, entry.path)
        found = lstat(target) if os.path.dirname(entry.path) in directories else None
        is_directory = bool(found) and os.path.isdir(target) and not os.path.islink(target)
        if os.path.dirname(entry.path) not in directories or database_of(entry.path) in passed_over:
            continue
        if entry.kind == DIRECTORY and (is_directory or not found):
            os.makedirs(target, entry.mode | 0o700, exist_ok=True)
            directories.add(entry.path)
        elif entry.kind == DIRECTORY or is_directory or (found and found.st_mtime_ns >= entry.mtime_ns):
            passed_over.add(entry.path)
        else:
            if found and not lstat(kept := os.path.join(rescue + REPLACED, entry.path)):
                make_directories(os.path.dirname(kept))
                if not hard_link(target, kept):
                    moves.move(target, kept)
            moves.move(source, target)
    for directory in sorted(directories, key=len, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(rescue, directory))
