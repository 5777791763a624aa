"""run --here: a copy of the current directory is COMMAND's, and is saved back to where it came from."""

import contextlib
import glob
import os
import stat
from collections.abc import Sequence

from msgspec.structs import replace

from slurm_scratch.config import Config
from slurm_scratch.errors import UsageError
from slurm_scratch.slurm.command import LAUNCHERS
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files.locks import wait_for_lock, work_directory
from slurm_scratch.staging.files.manifest import SYMLINK
from slurm_scratch.staging.files.reader import Changed
from slurm_scratch.staging.files.writer import NoSpace
from slurm_scratch.staging.run import fixed_path, inputs, logs, strays
from slurm_scratch.staging.run.output import Output
from slurm_scratch.staging.run.request import Request
from slurm_scratch.staging.save import resume
from slurm_scratch.staging.save.attempt import SET_APART, remove_tree
from slurm_scratch.staging.save.listing import Listing, mended_link
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.spec import OutputSpec, output_spec

NARROW = "work in a smaller directory, or name the files that COMMAND needs with --in"
# Below the first level, a level is left out if it would bring the subdirectories past this number.
_MOST_DIRECTORIES = 2000


def check(command: Sequence[str], nodes: int, per_node: bool) -> None:
    """Each node has a copy of its own, so a script would not find what another node's ranks have written."""
    if nodes > 1 and not per_node and os.path.basename(command[0]) not in LAUNCHERS:
        raise UsageError(
            f"--here gives each of {nodes} nodes its own copy, so {command[0]} would miss the others' files",
            "make COMMAND the srun or mpirun itself; or add --per-node if no node reads what another writes",
        )


def output(agents: Agents, root: str, scratch: str, request: Request) -> OutputSpec:
    """The copy has the same place in scratch each time, unless another copy is still there."""

    def spec_in(parent: str) -> OutputSpec:
        path, dest = f"{parent}/{os.path.basename(directory) or 'root'}", directory.replace("%", "%%")
        return output_spec(root, scratch, path, dest, request.include, request.exclude)

    def usual() -> OutputSpec:
        if not request.inputs.texts and paths.is_within(os.path.realpath(os.path.expanduser("~")), directory):
            raise UsageError(f"--here would copy all of {directory}, which holds your whole home", NARROW)
        return spec_in(f"here.{fixed_path.digest(directory)}")

    directory = os.getcwd()
    spec = agents.here("reading the outputs' paths", usual)
    if all(agents.call(Place.reserve, spec).values()):
        return spec
    taken = spec.full_path
    spec = spec_in(f"here.{os.urandom(4).hex()}")
    agents.call(Place.reserve, spec)
    if request.resume:
        fixed_path.tell_of_other_path(spec.full_path, f"{taken} is in use, or holds unsaved results")
    return spec


def stage(agents: Agents, output: Output, config: Config, request: Request) -> dict[str, str]:
    """Fills the copy. Returns the variables to set for COMMAND."""
    given, spec = request.inputs, output.spec
    variables = inputs.stage(agents, spec.scratch, config, given, lambda source: place_of(source, spec))
    output.open()
    unwanted = logs.own_files()
    if given.env:
        unwanted = [*unwanted, os.path.realpath(os.path.expanduser(given.env))]
    inside = [path for path in unwanted if paths.is_within(os.path.dirname(path), spec.dest)]
    left_out = ["/slurm-*.out", *(resume.pattern_for(path, spec.dest) for path in inside)]
    try:
        if request.resume or not given.texts:
            brought = output.bring(config, given.options, left_out)
    except (Changed, NoSpace) as error:
        error.hint = NARROW
        raise
    if request.resume:
        output.tell_of_resume(brought)
    directories = agents.here("listing directories", lambda: subdirectories(spec.dest)) if given.texts else []
    output.agents.call(Copy.adopt, directories)
    return variables


def place_of(source: str, spec: OutputSpec) -> str:
    """Returns the directory for an input, which keeps its place below the current directory."""
    path = os.path.abspath(os.path.expanduser(source))
    if path == spec.dest:
        return os.path.dirname(spec.path)
    parent = os.path.dirname(path)
    if "://" in source or not paths.is_within(parent, spec.dest):
        return spec.path
    return os.path.normpath(os.path.join(spec.path, os.path.relpath(parent, spec.dest)))


def subdirectories(top: str) -> list[tuple[str, int]]:
    """Returns the path and mode of each directory below `top`, a level at a time."""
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
        found += below
        level = [path for path, _ in below]
    return found


class Place(Worker):
    """The directory that holds the copy on one node."""

    _unused: OutputSpec | None = None

    def reserve(self, spec: OutputSpec) -> bool:
        """Deletes earlier copies that are saved, and makes the directory. Returns False if that exists."""
        self.close()
        turn = work_directory(spec.scratch, "/turn/here")
        wait_for_lock(turn, self.node.meter)
        for mark in glob.glob(f"{glob.escape(spec.scratch)}/here*/{strays.SAVED}"):
            with contextlib.suppress(OSError):
                remove_tree(os.path.dirname(mark))
        try:
            os.mkdir(os.path.dirname(spec.full_path))
        except FileExistsError:
            return False
        self._unused = spec
        return True

    def keep(self) -> None:
        """COMMAND is about to work in the copy, so `close` must not mark that as saved."""
        self._unused = None

    def close(self) -> None:
        if self._unused:
            strays.mark_saved(self._unused)
        self._unused = None


class Copy(Worker):
    """COMMAND's copy of the directory on one node."""

    def adopt(self, directories: list[tuple[str, int]]) -> None:
        """Nothing in the copy so far is a result. A link that leads out of the copy is mended."""
        saver, meter = self.node.worker(Saver), self.node.meter
        dest = os.fsencode(saver.spec.dest)
        everything, made = replace(saver.spec, include=(), exclude=()), {""}
        for path, mode in directories:
            copy = f"{everything.full_path}/{path}"
            if os.path.dirname(path) in made and not os.path.islink(copy):
                with contextlib.suppress(OSError):
                    os.mkdir(copy, mode | 0o700)
                made.add(path)
        saver.index.add_staged_in()
        listing = Listing(everything, meter)
        for entry in listing:
            rights_of_group_only = entry.mode >> 3 & ~entry.mode & stat.S_IRWXO
            if entry.kind != SYMLINK and rights_of_group_only:
                # The original's group must go with the file if COMMAND renames it.
                with contextlib.suppress(OSError):
                    original = os.lstat(os.path.join(dest, entry.path))
                    if not entry.source and original.st_gid != os.getegid():
                        os.chown(listing.source(entry), -1, original.st_gid)
            if entry.kind == SYMLINK and (text := mended_link(dest, entry.path, entry.link)):
                link = listing.source(entry)
                with contextlib.suppress(OSError):
                    os.unlink(link)
                    os.symlink(text, link)
        saver.index.adopt(Listing(everything, meter))
