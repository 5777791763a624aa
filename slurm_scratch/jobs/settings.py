"""The config for hooks and sweeps: the site's, or the last that was valid, so that a typo drains no node."""

from __future__ import annotations

import os
import sys

from slurm_scratch import __version__
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.jobs import places
from slurm_scratch.lean import TYPE_CHECKING, dumps, loads, suppress
from slurm_scratch.log import log

if TYPE_CHECKING:
    from typing import Any

    from slurm_scratch.config import Config

# Every setting, defaults included, with the text that gave them and the code that read it.
_COPY = f"{places.RUN}/settings"


def for_hook() -> Config:
    """As `load`. While nothing has changed, it is a copy that has only the fields, and needs no imports."""
    code = os.stat(f"{os.path.dirname(os.path.dirname(__file__))}/config/__init__.py")
    release = f"{__version__} {code.st_ino} {code.st_ctime_ns}"
    with suppress(OSError, ValueError, LookupError):
        copy = loads(places.read(_COPY) or "{}")
        if (copy["release"], copy["text"]) == (release, places.read(copy["path"]) or ""):
            settings: Config = _as_attributes(copy["settings"])
            return settings
    from slurm_scratch import config

    settings = load()
    with suppress(OSError):
        text = places.read(config.DEFAULT_PATH) or ""
        if config.saved(text) == (settings, True):
            copy = {"release": release, "path": config.DEFAULT_PATH, "text": text}
            places.write(_COPY, dumps({**copy, "settings": _as_dict(settings)}))
    return settings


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
        text = places.read(config.DEFAULT_PATH) or ""
        last_valid, is_current = config.saved(text)
        if last_valid and is_current:
            return last_valid
        from slurm_scratch.config.parse import parse

        settings = parse(text.encode("utf-8", "surrogateescape"), config.DEFAULT_PATH)
    except (UsageError, OSError) as error:
        last_valid, _ = config.saved(None)
        instead = "the last valid config" if last_valid else "the defaults"
        log(f"{explain(error)}; using {instead}", warning=True)
        return last_valid or config.Config()
    try:
        kept = {"version": __version__, "text": text, "settings": settings}
        places.write(config.SAVED_PATH, dumps(kept))
    except OSError as error:
        log(f"cannot write {config.SAVED_PATH}: {explain(error)}", warning=True)
    return config.from_settings(settings)
