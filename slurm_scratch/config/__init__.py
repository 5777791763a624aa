"""The settings, their defaults, and the files that change them. etc/config.yaml says what each one means.

Hooks import this for every job, so YAML is imported only when a file has changed. The text of a field's
annotation tells `parse` how to read it.
"""

from __future__ import annotations

import os

from slurm_scratch import __version__
from slurm_scratch.errors import UsageError, explain
from slurm_scratch.lean import TYPE_CHECKING, Any, NamedTuple, dumps, loads, suppress
from slurm_scratch.text import say
from slurm_scratch.units import GiB, KiB

if TYPE_CHECKING:
    from typing import Literal

DEFAULT_PATH = "/etc/slurm-scratch/config.yaml"
# Hooks keep the last valid config here: the package's version, the files' fingerprint, and its settings.
SAVED_PATH = "/var/lib/slurm-scratch/config.json"
# The most bytes that a config file may have.
LARGEST = 1 << 20

Count = int
PositiveCount = int
Size = int
PositiveSize = int
Share = int | float
Seconds = float
PositiveSeconds = float
Words = tuple[str, ...]
Kinds = tuple[str, ...]
Networks = tuple[str, ...]
OptionalPath = str
Directory = str
Name = str
Ports = tuple[int, ...]

DISK_KINDS = ("nvme", "sata-ssd", "sata-hdd")
_DAY = 86400


class Jobs(NamedTuple):
    local_scratch: Literal["job", "user"] = "job"
    tmpdir: bool = True
    task_prolog: OptionalPath = ""


class Disks(NamedTuple):
    level: Literal[0, 1, 10] = 0
    filesystem: Literal["xfs", "ext4"] = "xfs"
    kinds: Kinds = ("nvme",)
    use: Literal["alike", "all"] = "alike"
    include: Words = ()
    exclude: Words = ()
    partitions: Words = ()
    expect: Count = 0
    wait: Seconds = 30
    fallback: Directory = ""
    legacy_link: bool = False


class Staging(NamedTuple):
    relay: bool = True
    via: Literal["auto", "relay", "direct", "sbcast"] = "auto"
    network: Networks = ()
    ports: Ports = ()
    readers: PositiveCount = 16
    stall_timeout: PositiveSeconds = 1800


class Rescue(NamedTuple):
    enabled: bool = True
    keep: Seconds = 3 * _DAY
    hold: Seconds = 3600
    max_size: Share = 1.0
    parallel: PositiveCount = 4
    retry: Seconds = 300
    timeout: PositiveSeconds = 2 * 3600
    memory: PositiveSize = 1 * GiB


class Quota(NamedTuple):
    enabled: bool = False
    gres: Name = "scratch"
    unit: PositiveSize = 1 * GiB
    default: Size = 10 * GiB
    max: Size = 0
    fallback: Size = 0
    bytes_per_inode: PositiveSize = 16 * KiB
    timeout: PositiveSeconds = 5


class Cache(NamedTuple):
    max_size: Share = 0.5
    max_age: Seconds = 14 * _DAY


class Health(NamedTuple):
    min_free: Share = 0.05
    max_wear: Count = 95
    stuck_after: PositiveSeconds = 6 * 3600
    program: OptionalPath = ""
    textfile: OptionalPath = ""


class Fleet(NamedTuple):
    directory: OptionalPath = ""


class Config(NamedTuple):
    root: Directory = "/local"
    jobs: Jobs = Jobs()
    disks: Disks = Disks()
    staging: Staging = Staging()
    rescue: Rescue = Rescue()
    quota: Quota = Quota()
    cache: Cache = Cache()
    health: Health = Health()
    fleet: Fleet = Fleet()


def from_settings(settings: dict[str, Any]) -> Config:
    """The defaults, overlaid with a result of `parse.parse` (which survives a trip through JSON)."""

    def overlay(defaults: Any, given: Any) -> Any:
        if isinstance(given, dict):
            return defaults._replace(**{key: overlay(getattr(defaults, key), given[key]) for key in given})
        return tuple(given) if isinstance(given, list) else given

    config: Config = overlay(Config(), settings)
    return config


def chosen_path() -> str:
    return os.environ.get("SCRATCH_CONFIG") or DEFAULT_PATH


def load(path: str | None = None) -> Config:
    """The config for a command: `path`, or else $SCRATCH_CONFIG, or else the site's if it has one.

    In a job, and with no `path`, a mistake of the site's is only a warning: its user cannot correct it.
    """
    try:
        return _load(path or chosen_path())
    except UsageError as error:
        if path or chosen_path() != DEFAULT_PATH or not os.environ.get("SLURM_JOB_ID"):
            raise
        last_valid, _ = saved()
        say(f"{error}; using {'the last valid config' if last_valid else 'the defaults'}", "tell your admin")
        return last_valid or Config()


def read(path: str) -> dict[str, bytes]:
    """The file, then its drop-ins in the order of their names: config.d/*.yaml for config.yaml."""
    directory, contents = f"{os.path.splitext(path)[0]}.d", {}
    files = [path]
    try:
        for name in sorted(os.listdir(directory)) if os.path.isdir(directory) else ():
            if name.lower().endswith((".yaml", ".yml")) and not name.startswith("."):
                files.append(f"{directory}/{name}")
        for file in files:
            # Only the site's own file may be missing.
            tolerated = [FileNotFoundError] if file == DEFAULT_PATH else []
            with suppress(*tolerated), open(file, "rb") as opened:
                contents[file] = opened.read(LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {explain(error)}") from None
    return contents


def host() -> str:
    """Provisioning runs before slurmd, so this cannot be Slurm's name for the node."""
    return os.uname().nodename


def fingerprint(contents: dict[str, bytes]) -> str:
    """All that this host's settings depend on."""
    return dumps([host(), {file: content.decode("latin-1") for file, content in contents.items()}])


def _load(path: str) -> Config:
    if not (contents := read(path)):
        return Config()
    last_valid, is_current = saved(fingerprint(contents))
    if last_valid and is_current:
        return last_valid
    from slurm_scratch.config.layers import for_this_host

    return from_settings(for_this_host(contents))


def saved(wanted: str | None = None) -> tuple[Config | None, bool]:
    """The last valid config, and whether it came from files with the `wanted` fingerprint."""
    try:
        with open(SAVED_PATH, "rb") as file:
            kept = loads(file.read().decode())
        is_current = (kept["version"], kept["text"]) == (__version__, wanted)
        return from_settings(kept["settings"]), is_current
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None, False
