"""run --here: a copy of the current directory is COMMAND's, and is saved back to where it came from."""

import contextlib
import dataclasses
import glob
import os
import re
import time
from collections.abc import Iterable, Sequence

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Meter, Worker
from slurm_scratch.staging.files.manifest import SYMLINK
from slurm_scratch.staging.run import inputs
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.staging.stage_out.apply import remove_tree
from slurm_scratch.staging.stage_out.attempt import Attempt
from slurm_scratch.staging.stage_out.cut import TICK
from slurm_scratch.staging.stage_out.ledger import Ledger
from slurm_scratch.staging.stage_out.listing import Listing
from slurm_scratch.staging.stage_out.rows import INHERITED
from slurm_scratch.staging.stage_out.spec import OutputSpec, output_spec
from slurm_scratch.text import say

_SAVED = ".scratch-saved"
_NARROW = "work in a smaller directory, or name the files that COMMAND needs with --in"
_RESTLESS = re.compile(r"(?:\S+: )?(/.*) (?:changed|vanished) while it was being copied", re.DOTALL)
_TRIES = 10


def output(
    root: str, scratch: str, given: inputs.Inputs, include: Sequence[str], exclude: Sequence[str]
) -> OutputSpec:
    directory = os.getcwd()
    if not given.texts and paths.is_within(os.path.realpath(os.path.expanduser("~")), directory):
        raise UsageError(f"--here would copy all of {directory}, which holds your whole home", _NARROW)
    path = f"here.{os.urandom(3).hex()}/{os.path.basename(directory) or 'root'}"
    return output_spec(root, scratch, path, directory.replace("%", "%%"), include, exclude)


def stage(
    agents: Agents, config: Config, spec: OutputSpec, given: inputs.Inputs, logs: Iterable[str]
) -> dict[str, str]:
    """Returns the variables to set for COMMAND."""

    def place(source: str) -> str:
        """An input keeps its place below the current directory."""
        path = os.path.abspath(os.path.expanduser(source))
        if path == spec.dest:
            return os.path.dirname(spec.path)
        if "://" in source or not paths.is_within(parent := os.path.dirname(path), spec.dest):
            return spec.path
        return os.path.normpath(os.path.join(spec.path, os.path.relpath(parent, spec.dest)))

    agents.call(Clearer.clear, spec.scratch)
    if not given.texts:
        left_out = [*logs, *([os.path.realpath(os.path.expanduser(given.env))] if given.env else [])]
        _stage_directory(agents, config, spec, given.options, left_out)
    variables = inputs.stage(agents, spec.scratch, config, given, place)
    # From a salloc shell on a login host, only srun's tasks can be in the copy.
    return variables | {"PWD" if os.path.isdir(spec.full_path) else "SLURM_REMOTE_CWD": spec.full_path}


def _stage_directory(
    agents: Agents, config: Config, spec: OutputSpec, given: StageInOptions, left_out: list[str]
) -> None:
    """Other jobs, and the user, may be writing in it."""
    seen: set[str] = set()
    for number in range(_TRIES):
        below = (os.path.relpath(path, spec.dest) for path in left_out if paths.is_within(path, spec.dest))
        exclude = ["/slurm-*.out", "/rescued-*.*"]
        exclude += (f"/{glob.escape(path)}" for path in below if path != ".")
        options = StageInOptions(
            os.path.dirname(spec.path), given.via, exclude=exclude, follow_symlinks=given.follow_symlinks
        )
        try:
            StageIn(agents.channel(), spec.scratch, config, options).stage([spec.dest])
            return
        except ScratchError as error:
            restless = _RESTLESS.fullmatch(str(error))
            if not restless or number == _TRIES - 1:
                if restless or re.search(" needs |no space|quota", str(error)):
                    error.hint = _NARROW
                raise
            if restless[1] in seen:
                say(f"{restless[1]} keeps changing, so COMMAND's directory will not have it")
                left_out.append(restless[1])
            seen.add(restless[1])


class Clearer(Worker):
    def clear(self, scratch: str) -> None:
        """Earlier copies in this job whose results are all saved."""
        for mark in glob.glob(f"{glob.escape(scratch)}/here.*/{_SAVED}"):
            with contextlib.suppress(OSError):
                remove_tree(os.path.dirname(mark))


def mark_saved(spec: OutputSpec) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(f"{os.path.dirname(spec.full_path)}/{_SAVED}", os.O_WRONLY | os.O_CREAT, 0o600))


def adopt(spec: OutputSpec, ledger: Ledger, meter: Meter) -> None:
    """Nothing in the copy so far is a result. A link that leads out of it is made to lead where it did."""
    everything = dataclasses.replace(spec, include=(), exclude=())
    for row in (listing := Listing(everything, meter, None)):
        reached = os.path.normpath(os.path.join(os.path.dirname(row.path), row.link))
        if row.kind == SYMLINK and reached.split(b"/")[0] == b"..":
            with contextlib.suppress(OSError):
                os.unlink(listing.source(row))
                os.symlink(
                    os.path.normpath(os.path.join(os.fsencode(spec.dest), reached)), listing.source(row)
                )
    ledger.replace(row._replace(name=row.path, state=INHERITED) for row in Listing(everything, meter, None))
    time.sleep(TICK / 1e9)


def gather_strays(spec: OutputSpec, attempt: Attempt, node: str) -> str:
    """Has what COMMAND wrote in .. saved too. Returns where it will be, if there is any."""
    parent, own = os.path.split(spec.full_path)
    aside = os.path.join(attempt.rescue_directory(node), "parent")
    strays = [name for name in os.listdir(parent) if name != own]
    directory = os.path.join(spec.full_path, os.path.relpath(aside, spec.dest))
    for name in strays:
        os.makedirs(directory, exist_ok=True)
        os.rename(f"{parent}/{name}", f"{directory}/{name}")
    return f"{aside}/{strays[0]}" if strays else ""
