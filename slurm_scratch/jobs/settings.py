"""The config for hooks and sweeps: the site's, or the last that was valid, so that a typo drains no node."""

import json

from slurm_scratch import __version__, config
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.jobs import places
from slurm_scratch.log import log


def load() -> config.Config:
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
        places.write(config.SAVED_PATH, json.dumps(kept))
    except OSError as error:
        log(f"cannot write {config.SAVED_PATH}: {explain(error)}", warning=True)
    return config.from_settings(settings)
