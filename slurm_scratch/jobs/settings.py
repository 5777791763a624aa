"""The config for hooks and sweeps: the site's, or the last that was valid, so that a typo drains no node."""

from slurm_scratch import __version__, config
from slurm_scratch.config import Config
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.jobs import places
from slurm_scratch.lean import Iterator, dumps
from slurm_scratch.log import log

# A line for each root that the config has named before.
_FORMER_ROOTS = "/var/lib/slurm-scratch/former-roots"


def load() -> Config:
    try:
        contents = config.read(config.DEFAULT_PATH)
        last_valid, is_current = config.saved(fingerprint := config.fingerprint(contents))
        if last_valid and is_current:
            return last_valid
        from slurm_scratch.config.layers import for_this_host

        settings = for_this_host(contents)
    except (UsageError, OSError) as error:
        last_valid, _ = config.saved()
        instead = "the last valid config" if last_valid else "the defaults"
        log(f"{explain(error)}; using {instead}", warning=True)
        return last_valid or Config()
    current = config.from_settings(settings)
    try:
        if last_valid and last_valid.root not in (current.root, *_former_roots()):
            places.write(_FORMER_ROOTS, "\n".join([*_former_roots(), last_valid.root, ""]))
        places.write(
            config.SAVED_PATH, dumps({"version": __version__, "text": fingerprint, "settings": settings})
        )
    except OSError as error:
        log(f"cannot write {config.SAVED_PATH}: {explain(error)}", warning=True)
    return current


def each_root(current: Config) -> Iterator[Config]:
    """`current`, and then one for each former root that is still there, since jobs stay where they began."""
    yield current
    # Until a hook or sweep has loaded a changed config, the old root is only in the saved one.
    last_valid, _ = config.saved()
    for root in dict.fromkeys([*_former_roots(), (last_valid or current).root]):
        if root != current.root and places.is_laid_out(root):
            yield current._replace(root=root)


def _former_roots() -> list[str]:
    return (places.read(_FORMER_ROOTS) or "").splitlines()
