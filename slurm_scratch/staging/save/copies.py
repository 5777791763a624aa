"""What becomes of the files that a save replaces or removes.

replaced-NAME/          the last good copies: a failed COMMAND's files took their place
replaced-NAME.spare/    what a sound save has made needless; it goes when the next save needs the room
removed-JOB.ATTEMPT/    in DEST itself, what is kept for good
"""

import contextlib
import glob
import os
import time
from collections.abc import Iterable

from slurm_scratch.staging.save.attempt import Attempt, entries_of, names_in, remove_tree, tag
from slurm_scratch.staging.save.dest import Dest, ancestors, is_below
from slurm_scratch.staging.save.formats import Action, Change, Ending, Origin, Step

_SPARE = ".spare"


def last_good(attempt: Attempt) -> str:
    return f"{attempt.hidden}/replaced-{attempt.name}"


def is_last_good(attempt: Attempt, directory: str) -> bool:
    return os.path.basename(directory) in (f"replaced-{attempt.name}", f"replaced-{tag(attempt.name)}")


def kept_name(
    change: Change, place: int, attempt: Attempt, ending: Ending, is_touched: bool = False
) -> bytes:
    """Where, below DEST, the file that has the change's name is to be kept; or nothing.

    That file `is_touched` if someone has done something to it since this run last knew it."""
    was, terms, prefix = change.was, attempt.terms, attempt.prefixes[place]
    if terms.is_archive and change.keeps_older:
        seconds, fraction = divmod(time.time_ns() // 1000, 10**6)
        when = time.strftime("%Y%m%dT%H%M%S", time.localtime(seconds)).encode()
        return b"%b/%b.%06d-%b" % (attempt.apart("removed", place), when, fraction, change.entry.path)
    if not attempt.is_run:
        return b""
    name = prefix + change.entry.path if is_below(change.name, attempt.aside(place)) else change.name
    is_older = not was or was.origin is Origin.FROM_DEST or was.since <= terms.began
    is_removal = change.action is Action.REMOVE and not change.group
    # Under --include or --exclude, what has taken its place may not be saved.
    if is_removal and (not terms.mirrors or is_touched or (terms.is_filtered and is_older)):
        return b"%b/%b" % (attempt.apart("removed", place), name.removeprefix(prefix))
    if terms.is_archive and ending is Ending.FAILED:
        return b"%b/%b" % (attempt.apart("replaced", place), change.entry.path)
    kept = os.fsencode(os.path.relpath(last_good(attempt), attempt.root))
    if ending is Ending.FAILED:
        return b"%b/%b" % (kept, name)
    if ending is Ending.RUNNING and (is_older or (change.entry.is_open and not is_removal)):
        return b"%b%b/%b" % (kept, _SPARE.encode(), name)
    return b""


def _of_others(attempt: Attempt) -> list[str]:
    tops = glob.glob(f"{glob.escape(attempt.hidden)}/replaced-*")
    return [top for top in tops if top.removesuffix(_SPARE) != last_good(attempt)]


def settle(dest: Dest, steps: Iterable[Step]) -> None:
    """Removes earlier runs' copies of the names that a sound save has settled."""
    if dest.attempt.terms.is_archive:
        steps = list(steps)
        for prefix in {dest.attempt.prefixes[step.place] for step in steps}:
            for directory in glob.glob(glob.escape(dest.describe(prefix)) + "replaced-*"):
                remove_tree(directory)
            with contextlib.suppress(OSError):
                os.rmdir(dest.path(prefix))
    others = {top: set(names_in(top)) for top in map(os.fsencode, _of_others(dest.attempt))}
    for step in steps if others else ():
        for top, names in others.items():
            if step.name.partition(b"/")[0] not in names:
                continue
            if step.action is Action.PUT_TREE:
                _forget_below(dest, top, step.name)
            elif step.action in (Action.PUT, Action.APPEND, Action.REMOVE):
                _forget(top, step.name)


def _forget(top: bytes, name: bytes) -> None:
    with contextlib.suppress(OSError):
        os.unlink(b"%b/%b" % (top, name))
        for directory in (*ancestors(name), b""):
            os.rmdir(b"%b/%b" % (top, directory))


def _forget_below(dest: Dest, top: bytes, directory: bytes, *, if_at_dest: bool = True) -> None:
    waiting = [directory]
    while waiting:
        here = waiting.pop()
        for child in names_in(os.path.join(top, here)):
            name = os.path.join(here, child)
            if os.path.isdir(path := os.path.join(top, name)) and not os.path.islink(path):
                waiting.append(name)
            elif bool(dest.stat(name)) == if_at_dest:
                _forget(top, name)


def move_on(dest: Dest) -> None:
    """Removes the copies of what earlier runs removed, as COMMAND has resumed and gone on without them."""
    for top in _of_others(dest.attempt):
        if top.endswith(_SPARE):
            remove_tree(top)
        else:
            _forget_below(dest, os.fsencode(top), b"", if_at_dest=False)


def make_room(dest: Dest, has_gone_on: bool) -> bool:
    """Removes needless copies. False if there are none.

    COMMAND `has_gone_on` if it has resumed, and has not failed."""
    hidden = dest.attempt.hidden
    spare = [entry for entry in entries_of(hidden) if entry.endswith(_SPARE)]
    for entry in spare:
        remove_tree(f"{hidden}/{entry}")
    if has_others := has_gone_on and bool(_of_others(dest.attempt)):
        move_on(dest)
    return bool(spare) or has_others


def release(attempt: Attempt) -> None:
    """Removes the attempt's own copies, as its run has succeeded."""
    for directory in last_good(attempt), last_good(attempt) + _SPARE:
        remove_tree(directory)
