"""The functions that `slurm_scratch` exports. They print the same messages on stderr as the commands."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from slurm_scratch import config, location
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import as_failure
from slurm_scratch.staging.run import due
from slurm_scratch.staging.save import stage_out as stage_out_caller
from slurm_scratch.staging.stage_in import caller as stage_in_caller
from slurm_scratch.staging.sync import caller as sync_caller

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Path = str | os.PathLike[str]
_P = TypeVar("_P", bound=_Path)


@contextlib.contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise as_failure(error) from error


def _patterns(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given


def job_dir() -> Path:
    """This job's scratch directory, which has the same path on each of its nodes."""
    with _our_errors():
        return location.path()


class _StageInKeywords(TypedDict, total=False):
    via: str
    shard: bool
    cache: bool
    group: str | None
    writable: bool
    extract: bool
    include: str | Sequence[str]
    exclude: str | Sequence[str]
    files_from: _Path | None
    follow_symlinks: bool
    no_sign_request: bool
    request_payer: bool


@overload
def stage_in(source: _Path, to: _Path | None = None, **options: "Unpack[_StageInKeywords]") -> Path: ...
@overload
def stage_in(
    source: list[_P] | tuple[_P, ...], to: _Path | None = None, **options: "Unpack[_StageInKeywords]"
) -> list[Path]: ...
def stage_in(source: _Path | Sequence[_Path], to: _Path | None = None, **options: Any) -> Path | list[Path]:
    """Copy a file, tree, archive or s3:// prefix to every node, and return its path there.

    A list of sources gives a list of paths. The keywords are the options of `scratch stage-in`, such as
    `cache=True` and `exclude="*.wav"`. Raises ScratchError.
    """
    if unknown := options.keys() - _StageInKeywords.__optional_keys__:
        raise TypeError(f"stage_in() got an unexpected keyword argument '{min(unknown)}'")
    for name in "include", "exclude":
        options[name] = _patterns(options.get(name, ()))
    for name, path in ("to", to), ("files_from", options.get("files_from")):
        options[name] = None if path is None else os.fspath(path)
    given = [source] if isinstance(source, str | os.PathLike) else source
    with _our_errors():
        sources, settings = [os.fspath(path) for path in given], config.load()
        due.await_rescues(sources, settings)
        staged = stage_in_caller.stage_in(sources, stage_in_caller.StageInOptions(**options), settings)
    return [Path(copy.path) for copy in staged] if given is source else Path(staged[0].path)


def stage_out(
    path: _Path,
    dest: _Path,
    *,
    remove: bool = False,
    via: str = "auto",
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
) -> Path:
    """Copy the file `path`, or what is in that directory, from every node into the directory `dest`.

    The arguments are those of `scratch stage-out`. Returns `dest` with its patterns filled in, or with
    %N the directory that holds each node's. Raises ScratchError.
    """
    options = stage_out_caller.StageOutOptions(remove, via, _patterns(include), _patterns(exclude))
    with _our_errors():
        stage_out_caller.stage_out(os.fspath(path), os.fspath(dest), options, config.load())
        return Path(paths.common_part(paths.destination(os.fspath(dest))))


def sync(path: _Path) -> Path:
    """Give every node what the others have made, changed or removed in `path`, and return its full path.

    One rank may call it, or all at once. Raises ScratchError.
    """
    with _our_errors():
        return Path(sync_caller.sync(os.fspath(path), config.load()).path)
