"""run --here: a copy of the current directory is COMMAND's, and is saved back to where it came from."""

import contextlib
import glob
import os
import stat
from collections.abc import Sequence

from msgspec.structs import replace

from slurm_scratch.errors import UsageError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files.manifest import SYMLINK
from slurm_scratch.staging.run import inputs
from slurm_scratch.staging.save.attempt import SET_APART, remove_tree
from slurm_scratch.staging.save.formats import Action, Change
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec, output_spec

_SAVED = ".scratch-saved"
NARROW = "work in a smaller directory, or name the files that COMMAND needs with --in"
_LAUNCHERS = ("srun", "mpirun", "mpiexec", "mpiexec.hydra", "ibrun")
# Below the first level, a level is left out if it would bring the subdirectories past this number.
_MOST_DIRECTORIES = 2000


def check(command: Sequence[str], nodes: int, per_node: bool) -> None:
    """Each node has a copy of its own, so a script would not find what another node's ranks have written."""
    if nodes > 1 and not per_node and os.path.basename(command[0]) not in _LAUNCHERS:
        raise UsageError(
            f"--here gives each of {nodes} nodes its own copy, so {command[0]} would miss the others' files",
            "make COMMAND the srun or mpirun itself; or add --per-node if no node reads what another writes",
        )


def output(
    root: str, scratch: str, given: inputs.Inputs, include: Sequence[str], exclude: Sequence[str]
) -> OutputSpec:
    directory = os.getcwd()
    if not given.texts and paths.is_within(os.path.realpath(os.path.expanduser("~")), directory):
        raise UsageError(f"--here would copy all of {directory}, which holds your whole home", NARROW)
    path = f"here.{os.urandom(3).hex()}/{os.path.basename(directory) or 'root'}"
    return output_spec(root, scratch, path, directory.replace("%", "%%"), include, exclude)


def place_of(source: str, spec: OutputSpec) -> str:
    """The directory for an input, which keeps its place below the current directory."""
    path = os.path.abspath(os.path.expanduser(source))
    if path == spec.dest:
        return os.path.dirname(spec.path)
    if "://" in source or not paths.is_within(parent := os.path.dirname(path), spec.dest):
        return spec.path
    return os.path.normpath(os.path.join(spec.path, os.path.relpath(parent, spec.dest)))


def subdirectories(top: str) -> list[tuple[str, int]]:
    """The path and mode of each, a level at a time."""
    found: list[tuple[str, int]] = []
    level = [""]
    while level:
        below = []
        for directory in level:
            with contextlib.suppress(OSError), os.scandir(os.path.join(top, directory)) as items:
                for item in items:
                    is_ours = item.name.startswith(".scratch-") or SET_APART.fullmatch(os.fsencode(item.name))
                    if item.is_dir(follow_symlinks=False) and not is_ours:
                        below.append((os.path.join(directory, item.name), stat.S_IMODE(item.stat().st_mode)))
            if found and len(found) + len(below) > _MOST_DIRECTORIES:
                return found
        found, level = found + below, [path for path, _ in below]
    return found


class Copy(Worker):
    """COMMAND's copy of the directory on one node."""

    def clear(self, scratch: str) -> None:
        """Earlier copies in this job whose results are all saved."""
        for mark in glob.glob(f"{glob.escape(scratch)}/here*/{_SAVED}"):
            with contextlib.suppress(OSError):
                remove_tree(os.path.dirname(mark))

    def adopt(self, directories: list[tuple[str, int]]) -> None:
        """Nothing in the copy so far is a result. A link that leads out of it is mended."""
        saver, meter = self.node.worker(Saver), self.node.meter
        everything, made = replace(saver.spec, include=(), exclude=()), {""}
        for path, mode in directories:
            if os.path.dirname(path) in made and not os.path.islink(copy := f"{everything.full_path}/{path}"):
                with contextlib.suppress(OSError):
                    os.mkdir(copy, mode | 0o700)
                made.add(path)
        saver.index.add_staged_in()
        for entry in (listing := Listing(everything, meter)):
            reached = os.path.normpath(os.path.join(os.path.dirname(entry.path), entry.link))
            if entry.kind == SYMLINK and reached.split(b"/")[0] == b"..":
                with contextlib.suppress(OSError):
                    os.unlink(link := listing.source(entry))
                    os.symlink(os.path.normpath(os.path.join(os.fsencode(everything.dest), reached)), link)
        saver.index.adopt(Listing(everything, meter))


def mark_saved(spec: OutputSpec) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(f"{os.path.dirname(spec.full_path)}/{_SAVED}", os.O_WRONLY | os.O_CREAT, 0o600))


def save_strays(saver: Saver) -> str:
    """Saves what COMMAND wrote in .., and returns where the first of it is."""
    parent, own = os.path.split(saver.spec.path)
    spec = replace(saver.spec, path=parent, include=(), exclude=(f"/{glob.escape(own)}", f"/{_SAVED}"))
    listing = Listing(spec, saver.node.meter, frozenset(), saver.moved)
    if not (first := next(iter(listing), None)):
        return ""
    top = saver.attempt.aside(saver.place) + b"/parent"
    saver.copy_apart(
        top, listing, (Change(Action.PUT, entry, b"%b/%b" % (top, entry.path)) for entry in listing)
    )
    return os.path.join(saver.attempt.root, os.fsdecode(top), os.fsdecode(first.path))


def about_strays(stray: str) -> str:
    return f"COMMAND wrote in .., which is not the real one; that is saved as {stray}"
