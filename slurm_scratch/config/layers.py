"""Which value a host gets, where several files and sections set one key."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from slurm_scratch import config
from slurm_scratch.config.parse import parse
from slurm_scratch.slurm import hostlist

# What `parse` gives for each file, in the order in which they are read.
Files = dict[str, dict[str, Any]]


class Setting(NamedTuple):
    value: Any
    # The file, and the host list if it is in a section.
    origin: str


def for_this_host(contents: dict[str, bytes]) -> dict[str, Any]:
    """The settings, nested as in `Config`. Raises UsageError for a mistake in any host's."""
    files = {path: parse(content, path) for path, content in contents.items()}
    return nested(applying(files, config.host()))


def applying(files: Files, host: str) -> dict[str, Setting]:
    """A host's settings, by keys such as rescue.keep. The last value wins, and host sections come last."""
    layers = list(files.items())
    for path, settings in files.items():
        for hosts, section in settings.get("hosts", {}).items():
            if lists(hosts, host):
                layers.append((f"{path}, for {hosts}", section))
    return {key: Setting(value, origin) for origin, settings in layers for key, value in _flat(settings)}


def host_lists(files: Files) -> list[str]:
    return [hosts for settings in files.values() for hosts in settings.get("hosts", {})]


def lists(hosts: str, host: str) -> bool:
    """Whether the host list `hosts` has `host`, by its full or its short name."""
    names = {host.lower(), host.lower().partition(".")[0]}
    return not names.isdisjoint(hostlist.expand(hosts.lower()))


def nested(settings: dict[str, Setting]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, setting in settings.items():
        section, _, name = key.rpartition(".")
        place = result.setdefault(section, {}) if section else result
        place[name] = setting.value
    return result


def _flat(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if not isinstance(value, dict):
            yield name, value
        elif name != "hosts":
            yield from ((f"{name}.{key}", item) for key, item in value.items())
