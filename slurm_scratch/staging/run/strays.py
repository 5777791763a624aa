"""What lies beside the copy of --here: what COMMAND wrote in .., and the mark that all is saved."""

import contextlib
import glob
import os

from msgspec.structs import replace

from slurm_scratch.staging.save.formats import Action, Change
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec

SAVED = ".scratch-saved"


def mark_saved(spec: OutputSpec) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(f"{os.path.dirname(spec.full_path)}/{SAVED}", os.O_WRONLY | os.O_CREAT, 0o600))


def save(saver: Saver) -> str:
    """Saves what COMMAND wrote in .., and returns where the first of it is."""
    parent, own = os.path.split(saver.spec.path)
    spec = replace(saver.spec, path=parent, include=(), exclude=(f"/{glob.escape(own)}", f"/{SAVED}"))
    listing = Listing(spec, saver.node.meter, frozenset(), saver.moved)
    if not (first := next(iter(listing), None)):
        return ""
    top = saver.attempt.aside(saver.place) + b"/parent"
    saver.copy_apart(
        top, listing, (Change(Action.PUT, entry, b"%b/%b" % (top, entry.path)) for entry in listing)
    )
    return os.path.join(saver.attempt.root, os.fsdecode(top), os.fsdecode(first.path))


def about(stray: str) -> str:
    return f"COMMAND wrote in .., which is not the real one; that is saved as {stray}"
