"""What `run` stages before COMMAND starts, and the variables that tell COMMAND where it is."""

import dataclasses
import functools
import glob
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm.command import LAUNCHERS
from slurm_scratch.slurm.job import current_job, node_name
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.stage_in.background import Background
from slurm_scratch.staging.stage_in.caller import StageIn, StageInOptions
from slurm_scratch.text import say

_NAMED = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_PATTERN = re.compile(r"[*?[]")
_RESERVED = re.compile(r"LOCAL_SCRATCH|PATH|SLURM_.*")


class _Input(NamedTuple):
    variable: str | None
    # The variable names the copy of the first source.
    sources: list[str]


@dataclass(frozen=True)
class Inputs:
    # Each --in and --cache-in, as it was typed.
    texts: Sequence[str] = ()
    options: StageInOptions = dataclasses.field(default_factory=StageInOptions)
    env: str | None = None
    # Whether `--` stood before COMMAND's first word, which then cannot be a stray input.
    has_separator: bool = False
    # Those of `texts` that are cached even if the others are not.
    cached: Sequence[str] = ()
    background: bool = False

    @functools.cached_property
    def parsed(self) -> list[_Input]:
        return [_parse(text) for text in self.texts]

    @functools.cached_property
    def sources(self) -> dict[str, StageInOptions]:
        """Maps each source, with NAME= stripped and patterns expanded, to the options for staging it."""
        cached = dataclasses.replace(self.options, cache=True)
        plain = dataclasses.replace(self.options, writable=False, group=None)
        found: dict[str, StageInOptions] = {}
        for text, given in zip(self.texts, self.parsed, strict=True):
            is_cached = self.options.cache or text in self.cached
            for source in given.sources:
                found[source] = cached if is_cached else found.get(source, plain)
        return found


def places(inputs: Inputs) -> Iterator[str]:
    """Yields the paths that the inputs may name. A pattern need not match yet, as a rescue may be due."""
    for text in inputs.texts:
        readings = [text]
        if (named := _NAMED.fullmatch(text)) and not _matches(text):
            # While neither exists, it may yet be a name such as year=2024, in the working directory.
            readings = [named[2]] if _matches(named[2]) else [text, named[2]]
        for source in readings:
            yield source
            if "://" in source:
                continue
            # Any of the directories that a pattern leads through may be a DEST.
            for path in source, *map(str, PurePath(source).parents):
                if _PATTERN.search(path):
                    yield from _matches(path)


def check(inputs: Inputs, command: Sequence[str], here: bool) -> None:
    """Raises what can be known before anything is started or made."""
    dataclasses.replace(inputs.options, cache=inputs.options.cache or bool(inputs.cached)).check()
    if inputs.background:
        _check_background(inputs, here)
    if inputs.texts and not inputs.has_separator:
        _check_for_stray_inputs(inputs.texts[-1], command)
    variables = [given.variable for given in inputs.parsed if given.variable]
    for variable in variables:
        if _RESERVED.fullmatch(variable):
            raise UsageError(f"--in cannot set ${variable}, which the job needs", "choose another name")
        if variables.count(variable) > 1:
            raise UsageError(f"two inputs are named {variable}", "give each a name of its own")
    if inputs.env is not None:
        from slurm_scratch.staging.run import environment

        environment.check(inputs.env, command)
    _warn_of_login_host(command)


def stage(
    agents: Agents,
    scratch: str,
    config: Config,
    inputs: Inputs,
    into: Callable[[str], str | None] = lambda _: None,
    background: Background | None = None,
) -> dict[str, str]:
    """`into` gives the directory for each source. Returns the variables to set for COMMAND.

    With `background`, the inputs are only linked for now."""
    groups: dict[StageInOptions, list[str]] = {}
    for source, options in inputs.sources.items():
        groups.setdefault(dataclasses.replace(options, to=into(source)), []).append(source)
    copies: dict[str, str] = {}
    for options, wanted in groups.items():
        if background:
            staged = background.link(scratch, config, options, wanted)
        else:
            staged = StageIn(agents, scratch, config, options).stage(wanted)
        copies |= {source: copy.path for source, copy in zip(wanted, staged, strict=True)}
    variables = {"SCRATCH_IN": next(iter(copies.values()))} if copies else {}
    if inputs.env is not None:
        from slurm_scratch.staging.run import environment

        variables |= environment.stage(agents, scratch, config, inputs.env, inputs.options.via)
    return variables | {given.variable: copies[given.sources[0]] for given in inputs.parsed if given.variable}


def _check_background(inputs: Inputs, here: bool) -> None:
    if not inputs.texts:
        raise UsageError("--background needs an --in", "an --env is always copied before COMMAND starts")
    obstacles = {
        "--here": here,
        "--writable": inputs.options.writable,
        "--extract": inputs.options.extract,
        "an s3:// source": any(source.startswith("s3://") for source in inputs.sources),
    }
    for name, is_given in obstacles.items():
        if is_given:
            hint = "it starts COMMAND on links to the originals, which must be files that it only reads"
            raise UsageError(f"--background cannot be used with {name}", hint)


def _parse(text: str) -> _Input:
    named = _NAMED.fullmatch(text)
    if named and not _matches(text):  # A path may look like NAME=SOURCE, as a table's year=2024 does.
        return _Input(named[1], _expand(named[2]))
    return _Input(None, _expand(text))


def _expand(source: str) -> list[str]:
    if source.startswith("s3://") or not _PATTERN.search(source):
        return [source]
    if found := _matches(source):
        return found
    raise ScratchError(f"nothing matches {source}")


def _matches(pattern: str) -> list[str]:
    """The shortest name comes first: a genome before its indexes."""
    if "\0" in pattern:
        return []
    if os.path.lexists(os.path.expanduser(pattern)):
        return [pattern]
    found = glob.glob(os.path.expanduser(pattern))
    return sorted(found, key=lambda path: (len(os.path.basename(path.rstrip("/"))), path))


def _check_for_stray_inputs(last: str, command: Sequence[str]) -> None:
    """A shell turns `--in d/* -- prog` into `--in d/a d/b -- prog`, in which d/b is COMMAND."""
    if "--" not in command[:-1] or not shutil.which(command[command.index("--") + 1]):
        return

    def directory(path: str) -> str:  # As it was typed, since a shell writes each match in the same way.
        return os.path.dirname(path.rstrip("/"))

    strays = list(itertools.takewhile(lambda word: not word.startswith("--"), command))
    if strays and all(directory(word) == directory(last) and os.path.lexists(word) for word in strays):
        raise UsageError(
            f"--in takes one SOURCE, so {strays[0]} would be run as COMMAND",
            f"quote the pattern, as in --in '{os.path.join(directory(last), '*')}'; "
            f"if {strays[0]} is the program, put -- before it",
        )


def _warn_of_login_host(command: Sequence[str]) -> None:
    """salloc starts its shell where it was called, unless the site has set use_interactive_step."""
    if any(os.path.basename(word) in LAUNCHERS for word in command):
        return
    # In an ssh shell on a node whose host name is not its NodeName, only the directory tells.
    if os.path.isdir(os.environ.get("LOCAL_SCRATCH", "")) or not (job := current_job()):
        return
    if node_name() not in job.nodes:
        say(
            f"{command[0]} starts on {node_name()}, which is not one of the job's nodes and has no scratch",
            f"unless it calls srun itself, it needs srun: scratch run ... -- srun {command[0]}",
        )
