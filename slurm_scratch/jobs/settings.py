"""The config for hooks and sweeps: the site's, or the last that was valid, so that a typo drains no node."""

from __future__ import annotations

import os
import sys

from slurm_scratch import __version__, config_files
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.jobs import places
from slurm_scratch.lean import TYPE_CHECKING, dumps, loads, suppress
from slurm_scratch.log import log

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from slurm_scratch.config import Config

# config.SAVED_PATH, which a hook cannot afford to import. "whole" there has every setting, defaults included.
_SAVED = "/var/lib/slurm-scratch/config.json"
# A line for each root that the config has named before.
_FORMER_ROOTS = "/var/lib/slurm-scratch/former-roots"


def for_hook() -> Config:
    """As `load`. While nothing has changed, it is a copy that has only the fields, and needs no imports."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = loads(places.read(_SAVED) or "{}")
        files = config_files.fingerprint(config_files.read(kept["path"]))
        if (kept["code"], kept["text"]) == (_code(), files):
            settings: Config = _as_attributes(kept["whole"])
            return settings
    return load()


def each_root(config: Config) -> Iterator[Config]:
    """`config`, and then one for each former root that is still there, since jobs stay where they began."""
    yield config
    roots = _former_roots()
    # Until a hook or sweep has loaded a changed config, the old root is only in the saved one.
    with suppress(ValueError, LookupError, TypeError):
        roots.append(loads(places.read(_SAVED) or "{}")["whole"]["root"])
    for root in dict.fromkeys(roots):
        if root != config.root and places.is_laid_out(root):
            # A hook's copy has only the fields.
            yield (config if hasattr(config, "_replace") else load())._replace(root=root)


def _former_roots() -> list[str]:
    return (places.read(_FORMER_ROOTS) or "").splitlines()


def _code() -> str:
    """Tells one set of keys and defaults from another, even under one version number."""
    found = os.stat(path := f"{os.path.dirname(os.path.dirname(__file__))}/config/__init__.py")
    return f"{__version__} {path} {found.st_size} {found.st_mtime_ns}"


def _as_dict(value: Any) -> Any:
    return (
        {key: _as_dict(item) for key, item in value._asdict().items()} if hasattr(value, "_asdict") else value
    )


def _as_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        namespace: Any = type(sys.implementation)  # That is how `types` gets its SimpleNamespace.
        return namespace(**{key: _as_attributes(item) for key, item in value.items()})
    return tuple(value) if isinstance(value, list) else value


def load() -> Config:
    from slurm_scratch import config

    try:
        contents = config.read(config.DEFAULT_PATH)
        text = config_files.fingerprint(contents)
        last_valid, is_current = config.saved(text)
        if last_valid and is_current and dumps(_code()) in (places.read(config.SAVED_PATH) or ""):
            return last_valid
        from slurm_scratch.config.layers import for_this_host

        settings = for_this_host(contents)
    except (UsageError, OSError) as error:
        last_valid, _ = config.saved(None)
        instead = "the last valid config" if last_valid else "the defaults"
        log(f"{explain(error)}; using {instead}", warning=True)
        return last_valid or config.Config()
    whole = config.from_settings(settings)
    try:
        if last_valid and last_valid.root not in (whole.root, *_former_roots()):
            places.write(_FORMER_ROOTS, "\n".join([*_former_roots(), last_valid.root, ""]))
        kept = {"version": __version__, "text": text, "settings": settings}
        kept |= {"code": _code(), "path": config.DEFAULT_PATH, "whole": _as_dict(whole)}
        places.write(config.SAVED_PATH, dumps(kept))
    except OSError as error:
        log(f"cannot write {config.SAVED_PATH}: {explain(error)}", warning=True)
    return whole
