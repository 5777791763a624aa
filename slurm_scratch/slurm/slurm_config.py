"""Reads slurm.conf and the files that it includes, without asking the controller."""

import glob
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

# The last two are where a configless slurmd keeps its copy.
_USUAL_PLACES = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache/slurm.conf",
)
_PAIR = re.compile(r'([\w.]+)\s*[-+*/]?=\s*(?:"([^"]*)"|(\S*))')
# A line that starts with one of these describes that thing, and sets nothing for the cluster.
_ENTITIES = {"nodename", "partitionname", "nodeset", "downnodes", "frontendname"}


class Line(NamedTuple):
    file: str
    number: int
    # In order, with keys in lower case. An Include line is {"include": its absolute path}.
    pairs: dict[str, str]

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


class Setting(NamedTuple):
    line: Line
    value: str


def find(root: str = "", env: Mapping[str, str] = os.environ) -> str | None:
    """The path of slurm.conf on the system at `root`."""
    named = None if root else env.get("SLURM_CONF")
    return next((path for path in (named, *_USUAL_PLACES) if path and os.path.isfile(root + path)), None)


def read(path: str, root: str = "") -> list[Line]:
    """Every line that sets something. An included file that is missing adds none."""
    lines: list[Line] = []
    _read(path, root, lines, ())
    return lines


def settings(lines: list[Line], key: str) -> list[Setting]:
    """Each value that the cluster-wide `key` is given, with its line. For most keys the last one wins."""
    general = (line for line in lines if _ENTITIES.isdisjoint(line.pairs))
    return [Setting(line, line.pairs[key.lower()]) for line in general if key.lower() in line.pairs]


def last(lines: list[Line], key: str) -> str:
    """The value of `key` that wins, or nothing."""
    return next((value for _, value in reversed(settings(lines, key))), "")


def _read(path: str, root: str, lines: list[Line], parents: tuple[str, ...]) -> None:
    with open(root + path, encoding="utf-8", errors="surrogateescape") as file:
        content = file.read()
    text = ""
    for number, raw in enumerate([*content.split("\n"), ""], 1):
        text += re.split(r"(?<!\\)#", raw)[0].replace("\\#", "#").rstrip()
        if text.endswith("\\"):
            text = text[:-1]
            continue
        if include := re.fullmatch(r'\s*include\s+"?(.+?)"?', text, re.IGNORECASE):
            cluster = last(lines, "ClusterName").lower()
            target = os.path.normpath(os.path.join(os.path.dirname(path), include[1].replace("%c", cluster)))
            lines.append(Line(path, number, {"include": target}))
            for match in sorted(glob.glob(glob.escape(root) + target)):
                if (included := match.removeprefix(root)) not in (*parents, path) and os.path.isfile(match):
                    _read(included, root, lines, (*parents, path))
        elif pairs := {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(text)}:
            lines.append(Line(path, number, pairs))
        text = ""
