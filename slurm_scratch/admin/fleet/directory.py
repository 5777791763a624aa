"""fleet.directory: who may own it, and how its files are read and replaced."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from slurm_scratch.admin.fleet.schema import FORMAT, Header, Log, Owners, State, Usage
from slurm_scratch.errors import ScratchError, explain

Report = TypeVar("Report", bound=State | Log)
T = TypeVar("T")

_LARGEST_REPORT = 32 << 20
_SUFFIXES: dict[type, str] = {State: ".state", Usage: ".usage", Owners: ".jobs"}
# What root_squash makes of root, unless the export has an anonuid.
_NOBODY = 65534
# Each read from a file server is a round trip.
_READERS = 16


class Directory:
    """The constructor raises ScratchError unless only root can change what is in the directory."""

    def __init__(self, path: str) -> None:
        if not path:
            raise ScratchError("fleet.directory is not set", "set it on the nodes and on this host")
        self.path = os.path.realpath(path)
        try:
            self._owners = {0, _NOBODY}
            if os.stat(self.path).st_uid not in self._owners:
                self._owners.add(self._own_uid())
            self._refuse_if_users_can_write(path)
        except OSError as error:
            hint = "it must exist and belong to root, or under root_squash to nobody"
            raise ScratchError(f"cannot use fleet.directory, {path}: {explain(error)}", hint) from None

    def _own_uid(self) -> int:
        """Who the file server takes us for."""
        with tempfile.TemporaryFile(dir=self.path, prefix=".") as file:
            return os.fstat(file.fileno()).st_uid

    def _refuse_if_users_can_write(self, named: str) -> None:
        # Whoever can replace a directory or a link on the way can choose where root writes.
        for step in Path(self.path), Path(named), *Path(named).parents, *Path(self.path).parents:
            found = step.lstat()
            is_open = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not stat.S_ISLNK(found.st_mode)
            if str(step) != self.path and found.st_mode & stat.S_ISVTX:
                is_open = False
            if is_open or found.st_uid not in self._owners:
                hint = "choose a directory that only root, or under root_squash nobody, can change or replace"
                raise ScratchError(f"will not use fleet.directory, as a user can write to {step}", hint)

    def write(self, report: State | Log) -> None:
        name = report.node + _SUFFIXES[type(report)]
        new = Path(self.path, f".{name}")
        new.unlink(missing_ok=True)
        with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(msgspec.json.encode(report))
            file.flush()
            os.fsync(file.fileno())
        new.rename(new.with_name(name))

    def read(self, node: str, kind: type[Report]) -> Report:
        """Raises ScratchError for a file that is no report of this node's, and OSError."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(f"{self.path}/{node}{_SUFFIXES[kind]}", flags), "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            if found.st_uid not in self._owners or not stat.S_ISREG(found.st_mode):
                raise ScratchError("root did not write its report")
            content = file.readall() if found.st_size <= _LARGEST_REPORT else b""
        with contextlib.suppress(ValueError, RecursionError):
            report = msgspec.json.decode(content, type=kind)
            if report.format <= FORMAT and report.node == node:
                return report
        with contextlib.suppress(ValueError, RecursionError):
            if msgspec.json.decode(content, type=Header).format > FORMAT:
                raise ScratchError("a later version of slurm-scratch wrote its report")
        raise ScratchError("its report is damaged")

    def read_all(
        self, kind: type[Report], take: Callable[[Report], T]
    ) -> tuple[dict[str, T], dict[str, str]]:
        """What `take` makes of each node's report, and why each of the others cannot be read."""
        suffix = _SUFFIXES[kind]
        reports, failures = dict[str, T](), dict[str, str]()
        names = [name for name in os.listdir(self.path) if name.endswith(suffix) and name[0] != "."]
        nodes = [name.removesuffix(suffix) for name in names]

        def read_some(first: int) -> None:
            for node in nodes[first::_READERS]:
                try:
                    reports[node] = take(self.read(node, kind))
                except ValueError:
                    failures[node] = "its report is damaged"
                except ScratchError as error:
                    failures[node] = str(error)
                except OSError as error:
                    failures[node] = f"cannot read its report: {explain(error)}"

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(read_some, range(_READERS)))
        return reports, failures

    def states(self) -> tuple[dict[str, State], dict[str, str]]:
        return self.read_all(State, lambda state: state)
