"""The config for hooks and sweeps: the site's, or the last that was valid, so that a typo drains no node.

The saved copy also spares each hook the import of YAML, which takes longer than all else that it does.
"""

import json
from typing import Any

from slurm_scratch import __version__, config
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.jobs import places
from slurm_scratch.jobs.log import log


def load() -> config.Config:
    saved, last_valid = _saved()
    try:
        text = places.read(config.DEFAULT_PATH) or ""
        if (saved.get("version"), saved.get("text")) == (__version__, text):
            return last_valid
        from slurm_scratch.config.parse import parse

        settings = parse(text.encode("utf-8", "surrogateescape"), config.DEFAULT_PATH)
    except (UsageError, OSError) as error:
        log(f"{explain(error)}; using {'the last valid config' if saved else 'the defaults'}", warning=True)
        return last_valid
    try:
        places.write(
            places.LAST_CONFIG, json.dumps({"version": __version__, "text": text, "settings": settings})
        )
    except OSError as error:
        log(f"cannot write {places.LAST_CONFIG}: {explain(error)}", warning=True)
    return config.from_settings(settings)


def _saved() -> tuple[dict[str, Any], config.Config]:
    try:
        saved = json.loads(places.read(places.LAST_CONFIG) or "")
        return saved, config.from_settings(saved["settings"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}, config.Config()
