"""A generation: the directory of one save. Once its plan is named `commit`, it will be applied."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.save import copies, migrate, spool, state
from slurm_scratch.staging.save.apply import Applied, Apply
from slurm_scratch.staging.save.attempt import (
    Attempt,
    are_siblings,
    discard,
    entries_of,
    names_in,
    owned,
    remove_tree,
)
from slurm_scratch.staging.save.dest import Dest, flush_one
from slurm_scratch.staging.save.formats import CommitHeader, Ending, StateHeader, Step
from slurm_scratch.staging.save.plan import Plan

# The one generation in which rescues are committed. Only one of those who try can give it this name.
RESCUES = "rescues"


def new_generation(directory: str) -> str:
    os.mkdir(generation := f"{directory}/{os.urandom(4).hex()}")
    return generation


def prepare(generation: str, attempt: Attempt, plan: Plan, header: CommitHeader, cut: int) -> None:
    """Stores all that the commit needs. None of that takes effect until `seal`."""
    if state.is_kept(attempt):
        before, has_saved = state.header(attempt), bool(plan.steps) and not plan.is_diverted
        saved_at, is_whole = time.time() if has_saved else before.saved_at, before.is_whole or has_saved
        is_made_anew = attempt.terms.is_archive and has_saved
        listed = itertools.chain(() if is_made_anew else state.rows(state.path_of(attempt)), plan.listed)
        rows = state.merged(listed, () if plan.is_partial else plan.unlisted)
        own = StateHeader(attempt.terms.run, attempt.terms.labels, cut, saved_at, is_whole)
        spool.write(f"{generation}/state", own, rows)
    spool.write(f"{generation}/plan", header, plan.steps)


def overtake(attempt: Attempt) -> None:
    """Discards the attempts that this one has overtaken. Their rescues count until it first changes DEST."""
    if not attempt.terms.overtakes:
        return
    for name, directory in owned(attempt.hidden, "overtaken").items():
        if name in attempt.terms.overtakes:
            discard(directory)


def seal(generation: str) -> None:
    os.rename(f"{generation}/plan", f"{generation}/commit")
    flush_one(generation)


def steps_of(generation: str) -> Iterator[Step]:
    return spool.read_rows(f"{generation}/commit", Step)


def apply(generation: str, meter: Meter) -> Applied:
    commit, hidden = f"{generation}/commit", os.path.dirname(os.path.dirname(generation))
    header = spool.read_header(commit, CommitHeader)
    attempt = Attempt.found_in(hidden, header.terms)
    outcome = Apply(Dest(attempt), generation, header, meter).run(steps_of(generation))
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{generation}/state", state.path_of(attempt))
        flush_one(hidden)
    if not os.path.exists(commit):
        raise ScratchError(f"{attempt.root} was moved or taken over during the save")
    is_sound = header.ending is not Ending.FAILED and not (outcome.aside or outcome.unsaved)
    if attempt.is_run and is_sound and next(steps_of(generation), None):
        with contextlib.suppress(OSError):
            copies.settle(Dest(attempt), steps_of(generation))
    return outcome


def remove_generation(generation: str) -> None:
    for name in "plan", "commit":
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{generation}/{name}")
    remove_tree(generation)


def generations(directory: str) -> list[str]:
    names = (entry for entry in entries_of(directory) if re.fullmatch(f"[0-9a-f]{{8}}|{RESCUES}", entry))
    return [f"{directory}/{name}" for name in names]


def finish_pending(directory: str, meter: Meter, *, removes: bool = True) -> None:
    """Applies whatever an attempt has committed."""
    for generation in generations(directory):
        if os.path.exists(commit := f"{generation}/commit"):
            try:
                migrate.commit(generation, meter)
                apply(generation, meter)
            except (OSError, ScratchError):
                if os.path.exists(commit):  # Otherwise someone else has finished it.
                    raise
            if removes and os.path.basename(generation) != RESCUES:  # That goes with the parts.
                remove_generation(generation)


def take_away(hidden: str, name: str, meter: Meter) -> str:
    """From now on the attempt's own steps fail, and what it had committed is applied.

    Returns its directory, or nothing if that has gone."""
    running, directory = f"{hidden}/run-{name}", owned(hidden, "ended", "overtaken").get(name)
    if directory:  # It may have come back, and made another.
        finish_pending(running, meter)
        discard(running)
    else:
        directory = f"{hidden}/ended-{name}"
        with contextlib.suppress(FileNotFoundError):
            os.rename(running, directory)
    finish_pending(directory, meter)
    # An upload that has a plan may be all that another output of its run is waiting for.
    for generation in generations(directory):
        if not any(os.path.exists(f"{generation}/{name}") for name in ("plan", "commit")):
            with contextlib.suppress(OSError):
                remove_tree(generation)
    return directory if os.path.isdir(directory) else ""


def drop_uploads(attempt: Attempt) -> None:
    """Once a run has saved, no resume will finish what an earlier one uploaded and did not commit."""
    for name, directory in owned(attempt.hidden, "ended", "overtaken").items():
        if are_siblings(name, attempt.name):
            continue
        for generation in generations(directory):
            with contextlib.suppress(OSError):
                os.unlink(f"{generation}/plan")  # This fails if it has been committed.
                remove_tree(generation)
        # A rescue that was killed has left its draft, which may hold a whole archive.
        for entry in names_in(directory):
            if entry.startswith(f"{RESCUES}."):
                discard(f"{directory}/{entry}")


def release(attempt: Attempt, has_succeeded: bool) -> None:
    """Ends an attempt that no rescue will follow. Only what a later job needs is left."""
    if attempt.is_run and any(os.path.exists(f"{each}/commit") for each in generations(attempt.directory)):
        return  # It is for whoever comes next to finish.
    with contextlib.suppress(OSError):
        if has_succeeded:
            copies.release(attempt)
    discard(attempt.directory)
