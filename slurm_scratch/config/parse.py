"""From the bytes of a config file to checked settings, or to an error with the line and a fix."""

import ast
import codecs
import contextlib
import difflib
import ipaddress
import os
import re
from collections.abc import Callable
from typing import Any

import yaml

from slurm_scratch.config import DISK_KINDS, LARGEST, Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist
from slurm_scratch.units import parse_duration, parse_share, parse_size

_SYSTEM_TREES = {"bin", "boot", "dev", "etc", "home", "lib", "lib64", "proc", "root", "sbin", "sys", "usr"}
_SYSTEM_DIRECTORIES = {"/", "/opt", "/run", "/srv", "/tmp", "/var", "/var/lib", "/var/log", "/var/tmp"}
_FIRST_PORT, _LAST_PORT = 1024, 65535


class _Mistake(Exception):
    def __init__(self, lines_before: int, message: str, hint: str | None = None) -> None:
        self.line, self.message, self.hint = lines_before + 1, message, hint


def parse(content: bytes, path: str) -> dict[str, Any]:
    """The settings that the file gives, nested as in `Config`. `path` is for messages.

    Under "hosts" are those for each host list.
    """
    settings, mistakes = review(content)
    if mistakes:
        raise UsageError(f"{path}:{mistakes[0].line}: {mistakes[0].message}", mistakes[0].hint)
    return settings


def review(content: bytes) -> tuple[dict[str, Any], list[_Mistake]]:
    """The settings that are right, and the mistakes. Nothing is judged in a file that is not YAML."""
    mistakes: list[_Mistake] = []
    try:
        top = _compose(_text(content, mistakes))
    except _Mistake as mistake:
        return {}, mistakes or [mistake]  # `mistake` may come from our guess at what a tab meant.
    settings = _section(top, Config, "", mistakes) if top else {}
    return settings, sorted(mistakes, key=lambda mistake: mistake.line)


def _text(content: bytes, mistakes: list[_Mistake]) -> str:
    if len(content) > LARGEST:
        raise _Mistake(0, "this is too large to be a config file")
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if utf16 else "utf-8-sig", "replace").split("\n")
    for number, line in enumerate(lines):
        code, mark, comment = line.partition("#")
        if "\t" in code.rstrip():
            mistakes.append(_Mistake(number, "YAML does not allow a tab here", "use spaces"))
        elif "\N{NO-BREAK SPACE}" in code:
            mistakes.append(
                _Mistake(number, "a no-break space, as text from a web page may have", "use spaces")
            )
        # YAML allows a tab before a comment or the end of a line, but PyYAML does not.
        lines[number] = code.expandtabs(2).replace("\N{NO-BREAK SPACE}", " ") + mark + comment
    return "\n".join(lines)


def _compose(text: str) -> yaml.Node | None:
    """Nodes rather than values: they keep their lines, and 10:00 or `no` stay as typed."""
    try:
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line if error.problem_mark else 0
        hint = "write 'key: value', and indent the keys of a section alike"
        if "alias" in f"{error.context} {error.problem}":
            message = "YAML reads a value that starts with * as an alias"
            raise _Mistake(line_number, message, 'put it in quotes, as "*NVMe*"') from None
        if "single document" in str(error.context):
            raise _Mistake(line_number, "a second document starts here", "remove the ---") from None
        raise _Mistake(line_number, str(error.problem), hint) from None
    except yaml.reader.ReaderError as error:
        raise _Mistake(text.count("\n", 0, error.position), "a control character", "remove it") from None
    except (ValueError, OverflowError):
        raise _Mistake(0, "a \\U escape names no character", "use single quotes") from None
    except RecursionError:
        raise _Mistake(0, "nested too deeply") from None
    return node


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _section(node: yaml.Node, kind: Any, prefix: str, mistakes: list[_Mistake]) -> dict[str, Any]:
    if _is_empty(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        what = prefix.rstrip(".") or "the file"
        mistakes.append(
            _Mistake(node.start_mark.line, f"{what} must hold 'key: value' lines", _choices(kind))
        )
        return {}
    settings: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key_node, value in node.value:
        key, line = str(key_node.value), key_node.start_mark.line
        if key not in kind._fields and (kind, key) != (Config, "hosts"):
            mistakes.append(_Mistake(line, f"unknown key '{prefix}{key}'", _likely_key(key, kind, prefix)))
            continue
        if key in lines:
            mistakes.append(
                _Mistake(line, f"'{prefix}{key}' is already set on line {lines[key] + 1}", "keep one")
            )
        lines.setdefault(key, line)
        if _is_empty(value):
            continue
        if key == "hosts":
            settings[key] = _hosts(value, mistakes)
        elif hasattr(default := kind._field_defaults[key], "_fields"):
            settings[key] = _section(value, type(default), f"{key}.", mistakes)
        else:
            try:
                settings[key] = _value(value, kind.__annotations__[key])
            except ValueError as error:
                mistakes.append(_Mistake(line, f"{prefix}{key}: {error.args[0]}", *error.args[1:]))
    return settings


def _hosts(node: yaml.Node, mistakes: list[_Mistake]) -> dict[str, Any]:
    example = "write a list such as 'gpu[01-16],login1:', and indent its settings below it"
    if not isinstance(node, yaml.MappingNode):
        mistakes.append(_Mistake(node.start_mark.line, "hosts must hold lists of hosts", example))
        return {}
    sections: dict[str, Any] = {}
    for key_node, value in node.value:
        hosts, line = re.sub(r"\s*,\s*", ",", str(key_node.value)), key_node.start_mark.line
        try:
            hostlist.expand(hosts)
        except ScratchError as error:
            mistakes.append(_Mistake(line, str(error), example))
            continue
        if hosts in sections:
            mistakes.append(_Mistake(line, f"'{hosts}' already has a section", "keep one"))
        sections[hosts] = _section(value, Config, "", mistakes)
        if sections[hosts].pop("root", None):
            message = f"{hosts}: root must be the same on every host, since a job has one path"
            mistakes.append(_Mistake(line, message, "set disks.fallback, or bind a directory at the root"))
        if sections[hosts].pop("hosts", None):
            mistakes.append(_Mistake(line, f"{hosts}: hosts cannot be nested", "move it to the top level"))
    return sections


def _choices(kind: Any) -> str:
    return f"the keys here are {', '.join(kind._fields)}"


def _likely_key(key: str, kind: Any, prefix: str) -> str:
    top_level = (*Config._fields, "hosts")
    if close := difflib.get_close_matches(key.lower(), kind._fields if prefix else top_level, 1, 0.7):
        return f"did you mean '{close[0]}'?"
    if key in ("nodes", "node"):
        return "did you mean 'hosts'?"
    if prefix and key in top_level:
        return f"'{key}' belongs at the top level, with no indent"
    name = key.rpartition(".")[2]
    homes = [home for home, keys in Config._field_defaults.items() if name in getattr(keys, "_fields", ())]
    if homes:
        return f"'{name}' belongs indented under " + " or ".join(f"'{home}:'" for home in homes)
    return _choices(kind)


def _value(node: yaml.Node, annotation: str) -> Any:
    if annotation in _LIST_READERS:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) and item.value.strip() for item in items):
            raise ValueError("expected a list of names", "write [one, another]")
        return _LIST_READERS[annotation]([item.value.strip() for item in items])
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("expected a single value")
    if annotation.startswith("Literal"):
        choices = {str(choice): choice for choice in ast.literal_eval(annotation.removeprefix("Literal"))}
        if node.value.lower() not in choices:
            raise ValueError(f"'{node.value}' is not one of {', '.join(choices)}")
        return choices[node.value.lower()]
    value = _READERS[annotation.removeprefix("Positive")](node.value)
    if annotation.startswith("Positive") and not value:
        raise ValueError("must be more than 0")
    return value


def _boolean(text: str) -> bool:
    if text.lower() not in yaml.SafeLoader.bool_values:
        raise ValueError(f"'{text}' is neither true nor false")
    return yaml.SafeLoader.bool_values[text.lower()]


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError(f"'{text}' is not a whole number")
    return int(text)


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", text):
        raise ValueError(f"'{text}' is not a name of letters, digits and underscores")
    return text


def _path(text: str) -> str:
    if text and (not text.startswith("/") or not text.isprintable() or ".." in text.split("/")):
        raise ValueError(f"'{text}' is not an absolute path", "start it with / and leave out '..'")
    return text and os.path.normpath("/" + text.lstrip("/"))


def _directory(text: str) -> str:
    """A directory that we mount on and clean below."""
    path = _path(text)
    hint = "name a directory that is used for nothing else, such as /local"
    if not re.fullmatch(r"[\w/.+@-]+", path, re.ASCII):
        raise ValueError(f"'{text}' must be a path of letters, digits and . _ + @ -", hint)
    if path in _SYSTEM_DIRECTORIES or path.split("/")[1] in _SYSTEM_TREES:
        raise ValueError(f"{path} belongs to the system", hint)
    return path


def _kinds(words: list[str]) -> list[str]:
    if wrong := [word for word in words if word.lower() not in DISK_KINDS]:
        raise ValueError(f"'{wrong[0]}' is not one of {', '.join(DISK_KINDS)}", "write [nvme, sata-ssd]")
    return [word.lower() for word in words]


def _networks(words: list[str]) -> list[str]:
    if wrong := [f"'{word}'" for word in words if not _network(word)]:
        message = f"{' and '.join(wrong)} {'are' if wrong[1:] else 'is'} neither an interface nor a subnet"
        raise ValueError(message, "write ib0, or [ib0, 10.2.0.0/16]")
    return list(map(_network, words))


def _network(text: str) -> str:
    """An interface's name or a pattern of them, or a subnet in its standard form; or else nothing."""
    if "/" in text:
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_network(text, strict=False))
    return text if re.fullmatch(r"[^\s,:/]{1,32}", text) and not re.fullmatch(r"[0-9.*]+", text) else ""


def _ports(text: str) -> list[int]:
    match = re.fullmatch(r"([0-9]{1,5})\s*-\s*([0-9]{1,5})", text)
    if not match or not _FIRST_PORT <= int(match[1]) <= int(match[2]) <= _LAST_PORT:
        message = f"'{text}' is not a range of ports between {_FIRST_PORT} and {_LAST_PORT}"
        raise ValueError(message, "write 50000-50100")
    return [int(match[1]), int(match[2])]


_LIST_READERS: dict[str, Callable[[list[str]], list[str]]] = {
    "Kinds": _kinds,
    "Networks": _networks,
    "Words": list,
}
_READERS: dict[str, Callable[[str], Any]] = {
    "bool": _boolean,
    "Count": _count,
    "Directory": _directory,
    "Name": _name,
    "OptionalPath": _path,
    "Ports": _ports,
    "Seconds": parse_duration,
    "Share": parse_share,
    "Size": parse_size,
}
