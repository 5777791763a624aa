"""The end of an attempt at DEST: by its own hand, or taken away by a rescue or a later job."""

import contextlib
import glob
import os

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.stage_out import apply, record, replaced
from slurm_scratch.staging.stage_out.attempt import Attempt


def take_away(hidden: str, name: str, meter: Meter) -> None:
    """From now on the attempt's steps fail. What it had committed is applied."""
    if os.path.isdir(f"{hidden}/run-{name}"):
        try:
            os.rename(f"{hidden}/run-{name}", f"{hidden}/ended-{name}")
        except FileNotFoundError:
            pass
        except OSError:
            if not os.path.isdir(f"{hidden}/ended-{name}"):
                raise
            apply.finish_pending(f"{hidden}/run-{name}", meter)  # It had come back, and made another.
            apply.remove_tree(f"{hidden}/run-{name}")
    apply.finish_pending(f"{hidden}/ended-{name}", meter)


def release(attempt: Attempt, has_succeeded: bool) -> None:
    """Leave only what a later job needs."""
    hidden, policy = attempt.hidden, attempt.policy
    if policy.is_run and glob.glob(f"{glob.escape(attempt.directory)}/*/commit"):
        return  # It is for whoever comes next to finish.
    with contextlib.suppress(OSError, ScratchError):
        for name in [attempt.name, *attempt.earlier] if has_succeeded and policy.is_run else ():
            apply.remove_tree(replaced.directory(hidden, name))
        if policy.keeps_record and os.path.exists(attempt.record):
            facts = record.summary(attempt.record)
            is_needed = facts.has_dropped or facts.overtaken or facts.pending or facts.left_out
            wants_names = policy.mirror or (policy.resumes and policy.is_here)
            if not is_needed and (not facts.has_commit or (has_succeeded and not wants_names)):
                os.unlink(attempt.record)
    with contextlib.suppress(OSError):
        # Under another name first, so that nothing more can be written in it.
        os.rename(attempt.directory, ended := f"{hidden}/ended-{attempt.name}")
        apply.remove_tree(ended)
    with contextlib.suppress(OSError):
        os.rmdir(hidden)


def mark_saved(attempt: Attempt, node: str) -> None:
    """So that `mark_rescued` does not wait for a node that needs no rescue."""
    with contextlib.suppress(OSError):
        os.close(os.open(f"{attempt.directory}/rescued-{node}", os.O_WRONLY | os.O_CREAT, 0o600))


def mark_rescued(attempt: Attempt, nodes: list[str]) -> None:
    """The last node to be rescued removes the attempt's directory."""
    directory = f"{attempt.hidden}/ended-{attempt.name}"
    with contextlib.suppress(OSError):
        for node in nodes:
            os.close(os.open(f"{directory}/rescued-{node}", os.O_WRONLY | os.O_CREAT, 0o600))
        if set(os.listdir(directory)).issuperset(f"rescued-{node}" for node in attempt.nodes):
            apply.remove_tree(directory)
            os.rmdir(attempt.hidden)
