"""`run --env`: stages a venv or conda environment through the cache, and activates the copy."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

import xxhash

from slurm_scratch import cachedir
from slurm_scratch.config import Config
from slurm_scratch.errors import UsageError
from slurm_scratch.slurm.job import user_name
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.files.manifest import (
    DIRECTORY,
    EVERY_NODE,
    SYMLINK,
    Entry,
    Inode,
    LinkText,
    Manifest,
    pack,
)
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.files.walk import Walk, join_hard_links
from slurm_scratch.staging.run.env_activation import Activation
from slurm_scratch.staging.run.env_relocation import Relocation, is_conda
from slurm_scratch.staging.sources.disk import OnDisk
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.staging.stage_in.node import Receiver
from slurm_scratch.text import say

# Part of each copy's version. Raise it when copies that an earlier release relocated will no longer do.
_FORMAT = 1
# A base installation of conda keeps its downloads and its other environments inside itself.
_NOT_CONDAS_OWN = (b"pkgs", b"envs", b"conda-bld")
# Headers are most of PyTorch's files, and few jobs read any. Where the original is on a file server, the
# copy has a link to them, so they need be neither copied nor checked.
_HEADERS = re.compile(rb"lib(64)?/[^/]+/site-packages/[^/]+/include")
# Where each compiler looks for its cache. By default that is in home, where jobs trip over one another's.
_KERNEL_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
    "MIOPEN_CUSTOM_CACHE_DIR": "miopen",
    "MIOPEN_USER_DB_PATH": "miopen-db",
}


def _is_environment(path: str) -> bool:
    return is_conda(path) or os.path.isfile(os.path.join(path, "pyvenv.cfg"))


def check(given: str, command: Sequence[str]) -> None:
    path = os.path.expanduser(given)
    if not given or "\0" in given or not _is_environment(path):
        hint = "give the directory that holds pyvenv.cfg or conda-meta; `conda env list` shows conda's"
        for near in (os.path.join(path, ".venv"), os.path.dirname(path.rstrip("/"))):
            if near and "\0" not in near and _is_environment(near):
                hint = f"try --env {near}"
        raise UsageError(f"--env: '{given}' is not a venv or conda environment", hint)
    programs = os.path.realpath(os.path.join(path, "bin"))
    for word in command:
        if "/" in word and os.path.realpath(os.path.dirname(word)) == programs:
            say(
                f"{word} is in the original environment", f"write just {os.path.basename(word)}, for the copy"
            )


def stage(agents: Agents, scratch: str, config: Config, given: str, via: str) -> dict[str, str]:
    """Returns the variables that activate the copy."""
    path = os.path.abspath(os.path.expanduser(given))
    agents.start(Receiver)
    source = agents.here(f"opening {path}", lambda: _Environment(path))
    agents.here(f"checking {path} for changes", lambda: source.scan(agents))
    # A directory for each version, so that a later `run` in this job changes nothing under an earlier one.
    options = StageInOptions(f".scratch-env/{source.version[:12]}", via, cache=bool(agents.job))
    copy = StageIn(agents, scratch, config, options).stage_adapted(
        source, source.version, source.footprint, Relocation
    )
    # Compilers key their caches on the paths of its headers, so those must be the same in every job.
    cache = cachedir.user_cache(config.root, user_name())
    link = f"{cache}/{cachedir.ENVIRONMENT}{source.version[:12]}-{source.name}"
    if agents.job and all(agents.call(Activation.link_in_cache, copy, link).values()):
        copy = link
    first = agents.on(agents.nodes[:1])
    inherited = {name: _moved(name, value, (path, source.label), copy) for name, value in os.environ.items()}
    variables, warnings = first.call(Activation.activate, copy, path, inherited)[agents.nodes[0]]
    for message, hint in warnings:
        say(message, hint)
    variables = {name: value for name, value in inherited.items() if value != os.environ[name]} | variables
    if not agents.job:
        return variables
    # With these, the task prolog leads a job that COMMAND submits back to the original.
    names = " ".join(name for name, value in variables.items() if copy in value and "\n" not in value)
    way_back = {"JOB": agents.job.id, "COPY": copy, "ORIGINAL": path, "NAMES": names}
    variables |= {f"SLURM_SCRATCH_ENV_{name}": value for name, value in way_back.items()}
    return _kernel_caches(agents, config.root) | variables


def _kernel_caches(agents: Agents, root: str) -> dict[str, str]:
    """Makes the compilers' caches that the user has not placed, and returns the variables that name them."""
    places = {
        name: cachedir.kernel_cache(root, user_name(), compiler)
        for name, compiler in _KERNEL_CACHES.items()
        if not os.environ.get(name)
    }
    if os.environ.get("TRITON_HOME"):
        places.pop("TRITON_CACHE_DIR", None)
    return places if all(agents.call(Activation.make_caches, list(places.values())).values()) else {}


def _moved(name: str, value: str, originals: Sequence[str], copy: str) -> str:
    """Puts the copy in place of the original, if the variable is a search path such as LD_LIBRARY_PATH."""

    def moved(part: str) -> str:
        top = next((original for original in originals if paths.is_within(part, original)), None)
        return copy + part[len(top) :] if top else part

    return ":".join(map(moved, value.split(":"))) if name.endswith("PATH") else value


class _Environment(OnDisk):
    def __init__(self, path: str) -> None:
        super().__init__(path, follow_symlinks=False)
        self.name = re.sub(r"[^\w.-]", "_", self.name, flags=re.ASCII)[:32]  # It has to fit in a #! line.
        self._left_out = _NOT_CONDAS_OWN if is_conda(path) else ()
        self.version, self.footprint = "", 0
        # What `scan` has listed, and the directories of bytecode that it has passed over.
        self._scanned, self._bytecode = Manifest(), list[bytes]()

    def scan(self, agents: Agents) -> None:
        """Finds a version that an install or an edit changes, but merely using the original does not."""
        links: list[Entry] = []

        def is_ignored(path: bytes) -> bool:
            if is_bytecode := path.endswith(b"/__pycache__"):
                self._bytecode.append(path)
            if is_linked := self.tree.is_on_server and bool(_HEADERS.fullmatch(path)):
                links.append(self._link_to_original(path))
            return is_bytecode or is_linked or path in self._left_out

        digest = xxhash.xxh3_128(os.fsencode(f"{_FORMAT} {self.label}"))
        agents.meter.file = self.label
        for entry in itertools.chain(Walk(self.tree, prune=is_ignored), links):
            agents.meter.steps += 1
            self.footprint += entry.footprint
            self._scanned.add(entry)
            mtime = 0 if entry.kind == DIRECTORY else entry.mtime_ns
            # conda and uv link files from their caches, and each link for another environment sets the ctime.
            ctime = 0 if entry.kind == DIRECTORY or isinstance(entry.detail, Inode) else entry.ctime_ns
            digest.update(pack(entry._replace(stored=0, mtime_ns=mtime, ctime_ns=ctime, detail=None), 0))
        self.version = digest.hexdigest()

    def _link_to_original(self, path: bytes) -> Entry:
        text = LinkText(os.path.join(os.fsencode(self.label), path))
        return Entry(0, SYMLINK, 0o777, 0, 0, 0, 0, EVERY_NODE, path, text)

    def entries(self, wanted: Filter, hard_links: bool) -> Iterator[Entry]:
        """This does not warn of links that lead out, since relocation mends and reports those."""
        return join_hard_links(itertools.chain(self._scanned, Walk(self.tree).starting_at(self._bytecode)))
