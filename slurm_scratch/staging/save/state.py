"""The little that a resume must know beside DEST's files. Each attempt has a state of its own."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.save import spool
from slurm_scratch.staging.save.attempt import Attempt, array_of, owned
from slurm_scratch.staging.save.dest import Dest, flush_one
from slurm_scratch.staging.save.formats import Listed, Mode, StateHeader
from slurm_scratch.staging.save.spool import Spool

# The number of a run's last cut, whether the run itself commits it or its rescue.
FINAL = 1 << 62
# Where a state would say only that a commit was made, this attribute of DEST leaves it a plain tree.
_SAVED = "user.slurm-scratch.saved"


def path_of(attempt: Attempt) -> str:
    return f"{attempt.hidden}/state-{attempt.name}"


def is_kept(attempt: Attempt) -> bool:
    terms = attempt.terms
    is_wanted = terms.mode is Mode.WHOLE or terms.is_seeded or terms.lists_results or attempt.is_per_node
    return attempt.is_run and is_wanted


def headers(hidden: str) -> dict[str, StateHeader]:
    """The states' headers by the names of their attempts, the latest commit last."""
    found = {}
    for name, path in owned(hidden, "state").items():
        with contextlib.suppress(FileNotFoundError):
            found[name] = spool.read_header(path, StateHeader)
    return {name: found[name] for name in sorted(found, key=lambda name: found[name].saved_at)}


def header(attempt: Attempt) -> StateHeader:
    with contextlib.suppress(FileNotFoundError):
        return spool.read_header(path_of(attempt), StateHeader)
    return StateHeader(attempt.terms.run, attempt.terms.labels)


def inherit(attempt: Attempt) -> Attempt:
    """Starts a resuming attempt's state from the earlier ones, whose labels the attempt may have to take."""
    hidden, terms = attempt.hidden, attempt.terms
    earlier = headers(hidden)
    latest = next(reversed(earlier.values()), StateHeader("", ()))
    listed = merged(_still_true(attempt, earlier, latest))
    own_dests = (paths.on_node(terms.dest, label) for label in latest.labels if attempt.is_per_node)
    if any(map(os.path.exists, own_dests)) or any(row.path for row in listed):
        if (count := len(latest.labels)) != len(terms.nodes):
            raise ScratchError(
                f"{attempt.root} holds files of each of {count} nodes, but this job has {len(terms.nodes)}",
                f"ask for --nodes={count}, or give another DEST",
            )
        attempt = attempt.having(labels=latest.labels)
    is_whole = any(each.is_whole for each in earlier.values())
    own = StateHeader(terms.run, attempt.terms.labels, 0, latest.saved_at, is_whole)
    spool.write(path_of(attempt), own, listed)
    flush_one(hidden)
    for name in earlier.keys() - owned(hidden, "run", "ended").keys():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{hidden}/state-{name}")
    return attempt


def _still_true(attempt: Attempt, earlier: dict[str, StateHeader], latest: StateHeader) -> Iterator[Listed]:
    dest, terms = Dest(attempt), attempt.terms
    for name, theirs in earlier.items():
        for row in rows(f"{attempt.hidden}/state-{name}"):
            if row.path and theirs.labels != latest.labels:
                continue
            must_exist = row.path or row.removed
            if not must_exist or (os.path.exists(terms.dest) if terms.is_archive else dest.stat(row.name)):
                yield row


def note_resume(attempt: Attempt) -> None:
    """COMMAND is about to start from DEST's files, so they are a state that it really had."""
    if not (before := header(attempt)).is_whole:
        spool.write(path_of(attempt), replace(before, is_whole=True), Spool(Listed, rows(path_of(attempt))))


def supersede(attempt: Attempt) -> None:
    """A later run has saved, so it no longer matters which cut an earlier one left here."""
    running, array = owned(attempt.hidden, "run"), array_of(attempt.name)
    for name, path in owned(attempt.hidden, "state").items():
        is_sibling = array and array_of(name) == array
        if name not in running and not is_sibling and (before := spool.read_header(path, StateHeader)).run:
            spool.write(path, replace(before, run=""), Spool(Listed, rows(path)))


def rows(path: str) -> Iterator[Listed]:
    with contextlib.suppress(FileNotFoundError):
        yield from spool.read_rows(path, Listed)


def merged(listed: Iterable[Listed], unlisted: Iterable[bytes] = ()) -> Spool[Listed]:
    """Of several rows for one name, the last stays."""
    ordered = spool.in_order(Listed, listed, lambda row: spool.order(row.name))
    latest = ((name, list(group)[-1]) for name, group in itertools.groupby(ordered, lambda row: row.name))
    gone = ((name, name) for name in spool.in_order(bytes, unlisted, spool.order))
    return Spool(Listed, (row for row, is_gone in spool.joined(latest, gone) if row and not is_gone))


def has_commit(attempt: Attempt) -> bool:
    """Whether a run has ever saved to DEST, so that a resume takes its files for the whole state."""
    return attempt.terms.is_archive or is_marked(attempt) or bool(header(attempt).saved_at)


def is_marked(attempt: Attempt) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.getxattr(attempt.root, _SAVED))
    return False


def _mark(attempt: Attempt) -> bool:
    with contextlib.suppress(OSError):
        os.setxattr(attempt.root, _SAVED, b"1")
        return True
    return False


def tidy(attempt: Attempt, has_saved: bool, has_succeeded: bool) -> None:
    """Once all of a run's outputs are saved: removes its state, unless a later job needs it."""
    terms, path = attempt.terms, path_of(attempt)
    own = header(attempt)
    is_needed = attempt.is_per_node or any(True for _ in rows(path))
    if has_saved or own.saved_at:
        is_known = terms.is_here or terms.is_archive or (attempt.is_run and _mark(attempt))
        is_needed |= not is_known or (terms.mode is Mode.WHOLE and not has_succeeded)
    if not is_needed or (has_succeeded and terms.is_here and not terms.resumes):
        with contextlib.suppress(OSError):
            os.unlink(path)
            os.rmdir(attempt.hidden)
