"""Copies out what a job could not save. The sweep runs this, as the job's user, on the parked directory.

Exit status 0 means that everything is at its DEST. Otherwise the last line on stderr says why not.
"""

import argparse
import collections
import contextlib
import fcntl
import json
import os
import sys
import threading
import time
import zlib

from msgspec.structs import astuple, replace

from slurm_scratch import layout, usage
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.protocol import NodeContext, as_failure
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.manifest import DIRECTORY
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.run import events, journal, leftovers, notes
from slurm_scratch.staging.run.node import reopen, save_alone
from slurm_scratch.staging.save.attempt import hidden_directory, mount_point
from slurm_scratch.staging.save.formats import Mode, Pending, Terms
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.rescue import Rescued
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.text import printable
from slurm_scratch.units import KiB

_TOLD = ".scratch-told"
# Outputs are rescued side by side, so that a DEST that hangs keeps no other waiting.
_AT_ONCE = 4


class _Outlived(ScratchError):
    """All that was written so far has been copied."""


class NodeRescue:
    def __init__(
        self, parked: str, job: str, attempt: str, node: str, until: float = 0, to: str = ""
    ) -> None:
        self._parked, self._job, self._attempt, self._node = parked, job, attempt, node
        self._until, self._to = until, to
        self._logs: set[str] = set()
        self._savers: list[Saver] = []
        # The PATHs that have each last name.
        self._named = collections.defaultdict[str, set[str]](set)

    def run(self) -> list[ScratchError]:
        # The user may be making this rescue too, with credentials of their own.
        self._notes = descriptors.open_directory(f"{self._parked}/{layout.NOTES}")
        fcntl.flock(self._notes.fd, fcntl.LOCK_EX)
        # This comes before the copy, since a writer that ends meanwhile may add what the copy misses.
        self._writer = leftovers.lasting_writer_in(self._parked)
        failures, work = [], []
        for name in notes.names(self._parked):
            try:
                note = notes.read(self._parked, name)
            except ScratchError as error:
                failures.append(error)
                facts = {"state": "parked", "reason": str(error), "directory": self._parked}
                journal.update_node(self._job, self._attempt, self._node, until=self._until, **facts)
                continue
            self._logs.add(note.log)
            work += [(note, path, dest) for path, dest in note.outputs]
        for note, path, _ in work:
            self._named[_last_name(note, path)].add(path)
        parallel.spawn(self._show_progress)
        # A process has one umask. A note of format 1 does not give the job's, so its results stay private.
        for umask in {_umask(note) for note, _, _ in work}:
            os.umask(umask)
            alike = [(note, path, dest) for note, path, dest in work if _umask(note) == umask]
            failures += filter(None, parallel.unordered(lambda item: self._try(*item), alike, _AT_ONCE))
        journal.flush()
        return failures

    def _try(self, note: notes.Note, path: str, dest: str) -> ScratchError | None:
        saver, outcome, failure = Saver(NodeContext(self._node)), Rescued(), None
        name = note.save.terms.name if note.save else f"{self._job}.{self._attempt}.0.{_digest(dest)}"
        is_all_saved = self._is_all_saved(note, path)
        if is_all_saved and not self._writer and not journal.find(f"{name}@{self._node}").state:
            return None
        report = events.RescueReport(saver, name, path, dest, self._parked, self._until)
        try:
            note.check_place()
            spec = OutputSpec(*astuple(note.save.spec)) if note.save else OutputSpec(*self._split(path), dest)
            to = report.before.to if os.path.isabs(report.before.to) else self._to
            if to:
                spec = replace(spec, dest=self._place_in(to, report.before.to_inode, note, path))
            may_commit = not (to or note.is_reused)
            save = note.save if note.save and may_commit else self._on_its_own(spec, _umask(note))
            reopen(saver, save, note, self._parked)
            self._savers.append(saver)
            if not note.save:
                _remove_temporaries(saver, note)
            if not is_all_saved:
                outcome = save_alone(saver, save.ending, note.log, has_crashed=save.boot != boot_id())
            if outcome.fault:
                failure = ScratchError(outcome.fault)
            elif self._writer:
                failure = _Outlived(f"{self._writer} has outlived the job, and may yet write more")
        except (ScratchError, OSError) as error:
            failure = as_failure(error)
        report.end(outcome, failure)
        size = None if failure else saver.node.meter.bytes
        usage.log_save("rescue", self._job, [paths.on_node(dest, self._node)], str(failure or ""), size)
        usage.count(saved=size or 0, parked=self._parked)
        return failure

    def _is_all_saved(self, note: notes.Note, path: str) -> bool:
        """If all is saved, DEST is not looked at, since the user may have moved or changed what is there."""
        if not note.saved_until or os.path.isabs(path):
            return False
        return not leftovers.may_have_grown(os.path.normpath(f"{self._parked}/{path}"), note.saved_until)

    def _place_in(self, to: str, inode: str, note: notes.Note, path: str) -> str:
        """`scratch rescue` has made `to`. If this node made it too, it might be on the node's own disk."""
        if not os.path.isdir(to):
            raise ScratchError(f"{to} is not there")
        if inode not in ("", str(os.stat(to).st_ino)):
            raise ScratchError(f"{to} is not the directory that `scratch rescue` was given")
        name = _last_name(note, path)
        place = os.path.normpath(f"{to}/{name if len(self._named[name]) == 1 else path}")
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def _split(self, path: str) -> tuple[str, str]:
        return os.path.split(path.rstrip("/")) if os.path.isabs(path) else (self._parked, path)

    def _on_its_own(self, spec: OutputSpec, umask: int) -> Pending:
        """With no attempt at DEST and no word of the other nodes, the files stay in rescued-*."""
        root, nodes = paths.common_part(spec.dest), (self._node,)
        # A DEST that is gone may be a filesystem that is not mounted, and must not be made on this disk.
        if not os.path.isdir(os.path.dirname(root)):
            raise ScratchError(f"{os.path.dirname(root)} is not there")
        name = f"{self._job}.{self._attempt}.0.0"
        terms = Terms(Mode.PLAIN, name=name, dest=spec.dest, nodes=nodes, labels=nodes, umask=umask)
        return Pending(spec, terms, hidden_directory(spec.dest), mount_point(root), boot_id())

    def _show_progress(self) -> None:
        while True:
            time.sleep(1)
            done = sum(saver.node.meter.bytes for saver in self._savers)
            total = max(done, sum(saver.cut.changed_bytes for saver in self._savers))
            with contextlib.suppress(OSError):  # The disk may be full, or read-only.
                directory = descriptors.open_directory(self._parked)
                descriptors.write_text(
                    directory, layout.PROGRESS, json.dumps({"bytes": done, "total": total})
                )

    def forget(self) -> None:
        """After a try that succeeded: leaves nothing for the next one to do."""
        for name in notes.names(self._parked):
            os.unlink(name, dir_fd=self._notes.fd)

    def tell_once(self, message: str, hint: str) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(f"{self._parked}/{_TOLD}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            for log in self._logs:
                notes.tell(log, message, hint)


def _last_name(note: notes.Note, path: str) -> str:
    return os.path.basename(note.save.spec.path if note.save else path.rstrip("/"))


def _umask(note: notes.Note) -> int:
    return note.save.terms.umask if note.save else 0o077


def _digest(dest: str) -> str:
    """Tells apart the outputs in a note of format 1, which have no name."""
    return f"{zlib.crc32(os.fsencode(dest)):x}"


def _remove_temporaries(saver: Saver, note: notes.Note) -> None:
    """Release 0.1.0 kept its temporary files beside their final names."""
    dest = os.fsencode(paths.on_node(saver.spec.dest, saver.node.name))
    with contextlib.suppress(OSError):
        descriptors.remove(descriptors.open_directory(dest), f".scratch-names.{note.run}")
    for path in [b"", *(row.path for row in saver.cut.list_again(saver.node.meter) if row.kind == DIRECTORY)]:
        with contextlib.suppress(OSError):
            directory = descriptors.below(descriptors.open_directory(dest), path, None)
            for name in map(os.fsencode, os.listdir(directory.fd)):
                if name.startswith(TEMPORARY + note.token.encode()):
                    os.unlink(name, dir_fd=directory.fd)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--job", "--attempt", "--node"):
        parser.add_argument(option, required=True)
    parser.add_argument("--keep-until", type=float, required=True)
    parser.add_argument("--to", default="", help="a directory to take the place of every DEST")
    parser.add_argument("parked")
    given = parser.parse_args()
    threading.stack_size(512 * KiB)  # Stacks count toward the limit on memory.
    rescue = NodeRescue(given.parked, given.job, given.attempt, given.node, given.keep_until, given.to)
    try:
        failures = rescue.run()
    except OSError as error:
        failures = [as_failure(error)]
    if not failures:
        return
    until = time.strftime("%Y-%m-%d %H:%M", time.localtime(given.keep_until))
    if all(isinstance(failure, _Outlived) for failure in failures):
        rescue.tell_once(
            f"the results of job {given.job} have been copied from {given.node}, but {failures[0]}",
            f"what it writes until {until} is copied too; have the job wait for what it starts",
        )
    else:
        rescue.tell_once(
            f"{given.node} could not rescue the results of job {given.job}: {failures[0]}; "
            f"it will keep trying, and keeps them in {given.parked} until {until}, "
            "unless a job has reserved the space",
            f"a rescue has no Kerberos ticket; to use yours: srun -w {given.node} scratch rescue --this-node "
            f"{given.job}; or name another place: scratch rescue {given.job} --to DEST",
        )
    sys.exit(printable(failures[0]))


if __name__ == "__main__":
    main()
