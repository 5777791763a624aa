"""Judges a config file and its drop-ins, with no node and no root."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slurm_scratch import config
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import Config, layers, parse
from slurm_scratch.slurm import hostlist
from slurm_scratch.units import format_duration, format_size

_KERNEL_NAME = re.compile(r"/dev/(?!disk/).*|nvme[0-9]\S*|[sv]d[a-z][0-9]*")
# A model may hold spaces, but an id does not.
_RUN_TOGETHER = re.compile(r"[,\n]|^-|\s(/dev/|nvme[0-9]|(nvme|wwn|ata|scsi|virtio)-)")
_USERS_EXECUTE = stat.S_IXGRP | stat.S_IXOTH
_ANY_EXECUTE = stat.S_IXUSR | _USERS_EXECUTE


def faults(path: str) -> list[Fault]:
    """Every mistake in the files, in their order, then each setting that loads but cannot work."""
    files, found = {}, []
    for file, content in config.read(path).items():
        files[file], mistakes = parse.review(content)
        found += [(f"{file}:{one.line}: {one.message}", one.hint or "correct it") for one in mistakes]
    unworkable: dict[tuple[str, str], str] = {}
    for host in _one_host_of_each_kind(files):
        for finding in _unworkable(config.from_settings(layers.nested(layers.applying(files, host)))):
            unworkable.setdefault(finding, f"{path}, for {host}" if host else path)
    found += [(f"{where}: {message}", fix) for (message, fix), where in unworkable.items()]
    return [Fault.warning("config", message, fix) for message, fix in found]


def applying(path: str, host: str) -> dict[str, layers.Setting]:
    """What `host` gets in place of the defaults."""
    return dict(sorted(layers.applying(_sound_parts(path), host).items()))


def as_written(key: str, value: Any) -> str:
    """A setting's value, in the units that the file takes."""
    section, _, name = key.rpartition(".")
    annotation = type(getattr(Config(), section)).__annotations__[name] if section else "Directory"
    if annotation.endswith("Seconds"):
        return format_duration(value)
    if annotation.endswith(("Size", "Share")):
        return f"{value * 100:g}%" if isinstance(value, float) else format_size(value)
    if annotation == "Ports":
        return "-".join(map(str, value))
    if isinstance(value, list):
        return f"[{', '.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _sound_parts(path: str) -> layers.Files:
    reviews = {file: parse.review(content) for file, content in config.read(path).items()}
    return {file: sound for file, (sound, _) in reviews.items()}


def misnamed_sections(node: str) -> Iterator[Fault]:
    """Sections go by the host's name, which need not be Slurm's name for the node."""
    if (host := config.host()).partition(".")[0] == node:
        return
    files = _sound_parts(config.chosen_path())
    for hosts in layers.host_lists(files):
        if layers.lists(hosts, node) and not layers.lists(hosts, host):
            message = f"the config's section for {hosts} does not apply to {node}, whose hostname is {host}"
            yield Fault.warning("config", message, "list hosts as `hostname` prints them")


def _one_host_of_each_kind(files: layers.Files) -> list[str]:
    """Hosts that are in the same sections have the same settings. "" stands for a host in none."""
    sections: dict[str, list[str]] = {"": []}
    for hosts in layers.host_lists(files):
        for host in hostlist.expand(hosts):
            sections.setdefault(host, []).append(hosts)
    kinds: dict[tuple[str, ...], str] = {}
    for host, its_sections in sections.items():
        kinds.setdefault(tuple(its_sections), host)
    return list(kinds.values())


def _unworkable(site: Config) -> Iterator[tuple[str, str]]:
    # The job's user runs the first, and root the second.
    programs = (
        ("jobs.task_prolog", site.jobs.task_prolog, _USERS_EXECUTE),
        ("health.program", site.health.program, _ANY_EXECUTE),
    )
    for key, program, bits in programs:
        if program and (why := _why_unusable(program, bits)):
            is_missing = why.endswith("exist")
            fix = "correct the path, or see that the nodes have it" if is_missing else "correct that"
            yield f"{key}: {program} {why} on this host", fix
    for key in "include", "exclude", "partitions":
        for name in getattr(site.disks, key):
            if advice := _why_unmatched(name, has_wildcard=key != "partitions"):
                why, fix = advice
                yield f"disks.{key}: {name} matches no disk, since {why}", fix
    root, fallback = site.root, site.disks.fallback
    if fallback not in ("", root) and os.path.commonpath([root, fallback]) in (root, fallback):
        yield f"disks.fallback: {fallback} and {root} lie one inside the other", "choose another fallback"
    if site.staging.via == "relay" and not site.staging.relay:
        yield "staging.via: relay is never used, since staging.relay is false", "change one of them"
    if (textfile := site.health.textfile) and not textfile.endswith(".prom"):
        yield f"health.textfile: {textfile} is not read by node_exporter", "end its name in .prom"


def _why_unmatched(name: str, *, has_wildcard: bool) -> tuple[str, str] | None:
    use_id = "use an id from `scratch devices`"
    if _RUN_TOGETHER.search(name):
        return "all of that is read as one name", "write [one, another]"
    if _KERNEL_NAME.fullmatch(name):
        return "such names change between boots", use_id
    if found := re.search(r"[^ -~]|[?\[]" if has_wildcard else r"[^ -~]|[?\[*]", name):
        return f"its {found[0]} is taken as part of the name", use_id
    return None


def _why_unusable(program: str, bits: int) -> str:
    """The program is judged by its mode, since whoever checks it is not the one who runs it."""
    try:
        mode = os.stat(program).st_mode
    except PermissionError:
        return _why_unreachable(program, bits)
    except OSError:
        return "does not exist"
    if not os.path.isfile(program) or not mode & _ANY_EXECUTE:
        return "is not executable"
    if not mode & bits:
        return "is executable only by its owner"
    read_bits = bits << 2
    return _why_unreachable(program, bits) or _why_script_fails(program, is_readable=bool(mode & read_bits))


def _why_unreachable(program: str, bits: int) -> str:
    for directory in (*Path(program).parents, *Path(os.path.realpath(program)).parents):
        with contextlib.suppress(OSError):
            if not directory.stat().st_mode & bits:
                return f"is in {directory}, which only its owner can enter"
    return ""


def _why_script_fails(program: str, *, is_readable: bool) -> str:
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if first := re.match(rb"#![ \t]*([^\s\0]+)(.*)", file.readline(256)):
            interpreter, rest = first.groups()
            if rest.endswith(b"\r"):
                return "has Windows line ends"
            if not os.path.exists(interpreter):
                return f"needs {os.fsdecode(interpreter)}, which does not exist"
            if not is_readable:
                return "is a script that only its owner can read"
    return ""
