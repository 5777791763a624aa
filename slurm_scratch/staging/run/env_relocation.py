"""Makes a node's new copy of an environment run from where it is, and notes what still points outside it.

pip, uv and conda write an environment's own path into its scripts, and conda into binaries and data too.
"""

import contextlib
import glob
import json
import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from slurm_scratch.staging import paths
from slurm_scratch.staging.files.manifest import FILE, SYMLINK, Entry
from slurm_scratch.staging.files.walk import Tally
from slurm_scratch.staging.stage_in.target import Adapter

# In the copy: a JSON list of [message, hint], which each job that uses the copy repeats.
_WARNINGS = ".scratch-warnings"
_SITE = r"lib(64)?/[^/]+/site-packages/"
# Text that may hold the environment's path, beside the files that conda-meta lists.
_TEXT = re.compile(
    rf"bin/[^/]+|etc/conda/.+|conda-meta/state|share/jupyter/kernels/.+\.json|{_SITE}__editable__[^/]+\.py"
)
_SEARCH_PATHS = re.compile(rf"{_SITE}[^/]+\.(pth|egg-link)")
_DIRECT_URL = re.compile(rf"{_SITE}[^/]+\.dist-info/direct_url\.json")
# A script's interpreter. Where #! cannot hold its path, pip and uv write a line that has sh run it.
_PYTHON = re.compile(rb"""#!(?:/bin/sh\n'''exec' ["']?| *)(/[^\n]*?)/bin/(?:python|pypy)[\w.]*["'\s]""")
_ACTIVATE = re.compile(rb"""(?m)^\s*(?:export )?VIRTUAL_ENV=["']?(/.*?)["']?$""")
# Linux before 5.1 reads no more of a #! line.
_LONGEST_SHEBANG = 127
# The length of the path that conda's packages are built in.
_PLACEHOLDER = 255
# So many bytes of a file show whether it is text, and which interpreter it names.
_HEAD = 4096
# Every node has these on a disk of its own.
_SYSTEM = ("/usr/", "/bin/", "/lib/", "/lib64/", "/etc/")


def is_conda(path: str) -> bool:
    return os.path.isdir(os.path.join(path, "conda-meta"))


def warnings(copy: str) -> list[tuple[str, str]]:
    with open(os.path.join(copy, _WARNINGS), "rb") as file:
        return [(message, hint) for message, hint in json.load(file)]


class Relocation(Adapter):
    def adapt(self, entries: Iterable[Entry]) -> None:
        self._outside, self._editable, self._unchanged = Tally(), Tally(), Tally()
        self._rewritten, self._packages = set[str](), set[str]()
        self._find_old_paths()
        for name in self._conda_files():
            self._rewrite(name)
        for entry in entries:
            self.meter.advance(0)
            name = os.fsdecode(entry.path)
            if entry.kind == SYMLINK:
                self._mend_link(name, os.fsdecode(entry.link_text))
            elif entry.kind == FILE:
                self._mend_file(name)
        with _writable(self.built), open(self._at(_WARNINGS), "w") as file:
            json.dump(list(self._warnings()), file)

    def _at(self, name: str) -> str:
        return os.path.join(self.built, name)

    def _read(self, name: str, size: int = -1) -> bytes:
        """Returns no bytes unless `name` is a regular file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG(os.lstat(self._at(name)).st_mode):
                with open(self._at(name), "rb") as file:
                    return file.read(size)
        return b""

    def _json(self, name: str) -> Any:
        try:
            return json.loads(self._read(name))
        except ValueError:
            return {}

    def _find_old_paths(self) -> None:
        """The original may have been made, and added to, under other names than its real one."""
        origin = os.fsencode(self.origin)
        old = {origin, *_ACTIVATE.findall(self._read("bin/activate"))}
        scripts = {name: _PYTHON.match(self._read(name, _HEAD)) for name in self._names("bin/*")}
        named = {match[1] for match in scripts.values() if match}
        old |= {path for path in named if os.path.realpath(path) == origin}
        for name, match in scripts.items():
            if match and match[1] not in old:
                self._note_outside(name, os.fsdecode(match[1]))
        self._old = sorted(map(os.fsdecode, old), key=len, reverse=True)
        either = b"|".join(re.escape(os.fsencode(path)) for path in self._old)
        self._mention = re.compile(rb"(?:%b)(?![\w.+-])" % either)

    def _names(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self.built))

    def _conda_files(self) -> Iterator[str]:
        """Yields the files in which conda put the path. mamba says only that they differ from the package."""
        for package in self._names("conda-meta/*.json"):
            self.meter.advance(0)
            for file in self._json(package).get("paths_data", {}).get("paths", ()):
                sums = {file.get("sha256"), file.get("sha256_in_prefix")} - {None}
                if file.get("prefix_placeholder") or len(sums) > 1:
                    yield file["_path"]

    def _mend_file(self, name: str) -> None:
        if name.endswith(".py") and (package := os.path.dirname(name)) not in self._packages:
            self._packages.add(package)
            self._allow_bytecode(package)
        if _TEXT.fullmatch(name) and b"\0" not in self._read(name, _HEAD):
            self._rewrite(name)
        elif _SEARCH_PATHS.fullmatch(name):
            self._mend_search_paths(name)
        elif _DIRECT_URL.fullmatch(name):
            self._note_if_editable(name)

    def _note_if_editable(self, name: str) -> None:
        direct_url = self._json(name)
        if direct_url.get("dir_info", {}).get("editable"):
            from urllib.parse import unquote, urlsplit

            project = unquote(urlsplit(direct_url.get("url", "")).path)
            if not self._mention.match(os.fsencode(project)):
                package, _, _ = os.path.basename(os.path.dirname(name)).partition("-")
                self._editable.add(f"{package} in {project}")

    def _allow_bytecode(self, directory: str) -> None:
        """uv compiles nothing, and Python would compile a read-only copy again at every import."""
        path = self._at(os.path.join(directory, "__pycache__"))
        if not os.path.lexists(path):
            with _writable(self._at(directory)):
                os.mkdir(path, 0o700)
        elif not os.path.islink(path):
            os.chmod(path, 0o700)

    def _rewrite(self, name: str) -> None:
        path = os.path.realpath(self._at(name))
        if not paths.is_within(path, os.path.realpath(self.built)) or not (data := self._read(name)):
            return
        if name.endswith(".pyc") or path in self._rewritten:  # The new path may hold the old.
            return
        self._rewritten.add(path)
        changed = self._in_binary(name, data) if b"\0" in data else self._in_text(data)
        if changed != data:
            _replace(path, changed)

    def _moved(self, data: bytes) -> bytes:
        """Replaces each mention of an old path. -L/env mentions /env, but /usr/bin/env does not."""

        def new(match: re.Match[bytes]) -> bytes:
            is_tail = re.search(rb"/[\w.]+\Z", data[max(0, match.start() - 255) : match.start()])
            return match[0] if is_tail else os.fsencode(self.path)

        return self._mention.sub(new, data)

    def _in_text(self, data: bytes) -> bytes:
        new, data = os.fsencode(self.path), self._moved(data)
        first, newline, rest = data.partition(b"\n")
        start = b"#!" + new + b"/bin/"
        if first.startswith(start) and (len(first) > _LONGEST_SHEBANG or b" " in new):
            words = first.removeprefix(start)  # PATH leads to the copy.
            option = b"-S " if b" " in words.strip() else b""
            return b"#!/usr/bin/env " + option + words + newline + rest
        quoted = os.fsencode(shlex.quote(self.path))
        return data.replace(b"\n'''exec' " + new, b"\n'''exec' " + quoted, 1)

    def _in_binary(self, name: str, data: bytes) -> bytes:
        """Each C string keeps its place. conda padded it with NULs, to the length of a placeholder."""
        changed, end = bytearray(data), 0
        while (match := self._mention.search(data, end)) and (end := data.find(0, match.end())) > 0:
            start = data.rfind(0, 0, match.start()) + 1
            text = self._moved(data[start:end])
            stop = max(end, start + len(text))
            if len(self.path) > _PLACEHOLDER or data[end : stop + 1] != bytes(stop + 1 - end):
                self._unchanged.add(name)
                return data
            changed[start:stop] = text.ljust(stop - start, b"\0")
        return bytes(changed)

    def _leads_to(self, name: str, text: str) -> str:
        """`text` is a path that is written in `name`. Returns the path that means the same in the copy."""
        target = os.path.normpath(os.path.join(self.origin, os.path.dirname(name), text))
        for old in self._old:
            if paths.is_within(target, old):
                inside = os.path.join(self.origin, os.path.relpath(target, old))
                return os.path.relpath(inside, os.path.join(self.origin, os.path.dirname(name)))
        return target

    def _mend_link(self, name: str, text: str) -> None:
        if text == os.path.join(self.origin, name):  # It stands for a part that is not copied.
            return
        # A link that stays inside is left as it is: `..` after another link cannot be shortened.
        if not os.path.normpath(os.path.join(os.path.dirname(name), text)).startswith(("/", "../")):
            return
        target = self._leads_to(name, text)
        if os.path.isabs(target) and not re.match(r"bin/(python|pypy)", name):
            self._note_outside(name, target)
        if target != text:
            with _writable(os.path.dirname(self._at(name))):
                os.unlink(self._at(name))
                os.symlink(target, self._at(name))

    def _mend_search_paths(self, name: str) -> None:
        before, lines = os.fsdecode(self._read(name)).splitlines(), []
        for line in before:
            is_path = line.startswith(("/", "../"))
            lines.append(self._leads_to(name, line.rstrip()) if is_path else line)
            if lines[-1].startswith("/") and not os.path.basename(name).startswith(("__editable__", "_")):
                self._note_outside(name, lines[-1])
        if lines != before:
            _replace(self._at(name), os.fsencode("\n".join([*lines, ""])))

    def _note_outside(self, name: str, target: str) -> None:
        if not f"{target}/".startswith(_SYSTEM):
            self._outside.add(f"{name} to {target}")

    def _warnings(self) -> Iterator[tuple[str, str]]:
        what = self.origin
        home = re.search(r"(?m)^home *= *(.*?)\s*$", os.fsdecode(self._read("pyvenv.cfg")))
        if home and not f"{home[1]}/".startswith(_SYSTEM):
            yield (
                f"{what} takes Python itself and its standard library from {home[1]}, which is not copied",
                "if that is on shared storage, use a conda environment, or a venv of /usr/bin/python3",
            )
        if self._editable:
            hint = "install it without -e to have it copied too"
            yield f"an editable install in {what} is still read in place: {self._editable}", hint
        if self._outside:
            yield f"a path leads out of {what}, and is still read in place: {self._outside}", ""
        if self._unchanged:
            hint = f"it has no room for a path as long as {self.path}"
            yield f"a binary still refers to {what}: {self._unchanged}", hint


def _replace(path: str, data: bytes) -> None:
    """The file gets a new mtime, and so Python does not use bytecode of the old text. It gets a new inode
    too, since an older cache entry may share this one."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    with _writable(os.path.dirname(path)):
        os.unlink(path)
        with open(path, "xb") as file:
            file.write(data)
    os.chmod(path, mode)


@contextlib.contextmanager
def _writable(path: str) -> Iterator[None]:
    mode = stat.S_IMODE(os.stat(path).st_mode)
    os.chmod(path, mode | stat.S_IWUSR)
    try:
        yield
    finally:
        os.chmod(path, mode)
