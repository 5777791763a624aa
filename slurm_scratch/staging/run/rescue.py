"""Copies out what a job could not save. The sweep runs this, as the job's user, on the parked directory.

Exit status 0 means that everything is at its DEST. Otherwise the last line on stderr says why not.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import queue
import sys
import threading
import time
import zlib

from slurm_scratch import layout, usage
from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.protocol import NodeContext, as_failure
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.manifest import DIRECTORY
from slurm_scratch.staging.files.writer import TEMPORARY
from slurm_scratch.staging.run import events, journal, notes
from slurm_scratch.staging.stage_out import claim, closing
from slurm_scratch.staging.stage_out.attempt import Attempt, Policy, mount_point
from slurm_scratch.staging.stage_out.node import Saver
from slurm_scratch.staging.stage_out.rescued import PartlyRescued
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.text import printable
from slurm_scratch.units import KiB

_TOLD = ".scratch-told"
# Outputs are rescued side by side, so that a DEST that hangs keeps no other waiting.
_AT_ONCE = 4


class NodeRescue:
    def __init__(self, parked: str, job: str, attempt: str, node: str, until: float = 0) -> None:
        self._parked, self._job, self._attempt, self._node = parked, job, attempt, node
        self._until = until
        self._logs: set[str] = set()
        self._savers: list[Saver] = []

    def run(self) -> list[ScratchError]:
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
        # A process has one umask. A note of format 1 does not give the job's, so its results stay private.
        os.umask(max((note.save.attempt.umask if note.save else 0o077 for note, _, _ in work), default=0o077))
        parallel.spawn(self._show_progress)
        todo: queue.SimpleQueue[tuple[notes.Note, str, str] | None] = queue.SimpleQueue()
        for item in [*work, *[None] * _AT_ONCE]:
            todo.put(item)

        def take_turns() -> None:
            for item in iter(todo.get, None):
                if failure := self._try(*item):
                    failures.append(failure)

        parallel.together(*[take_turns] * _AT_ONCE)
        return failures

    def _try(self, note: notes.Note, path: str, dest: str) -> ScratchError | None:
        saver, failure = Saver(NodeContext(self._node)), None
        name = note.save.attempt.name if note.save else f"{self._job}.{self._attempt}.0.{_digest(dest)}"
        report = events.Try(saver, name, path, dest, self._parked, self._until)
        try:
            line = self._rescue(saver, note, path, dest)
        except (ScratchError, OSError) as error:
            failure, line = as_failure(error), error.line if isinstance(error, PartlyRescued) else ""
        report.end(failure)
        if line:
            notes.tell(note.log, line)
        size = None if failure else saver.node.meter.bytes
        usage.log_save("rescue", self._job, [paths.on_node(dest, self._node)], str(failure or ""), size)
        return failure

    def _rescue(self, saver: Saver, note: notes.Note, path: str, dest: str) -> str:
        save = note.save or self._from_format_1(note, path, dest)
        # A symlink may name the job's directory where it was.
        saver.open(
            self._as_parked(save.spec, note.job_dir), (note.job_dir, self._parked) if note.job_dir else None
        )
        saver.attempt, saver.mount = save.attempt, save.mount
        self._savers.append(saver)
        if not note.save:
            _remove_leftovers(saver, note)
        closing.take_away(save.attempt.hidden, save.attempt.name, saver.node.meter)
        line = saver.rescue(has_crashed=save.boot != boot_id())
        closing.mark_rescued(save.attempt, [self._node])
        return line

    def _as_parked(self, spec: OutputSpec, job_dir: str) -> OutputSpec:
        if job_dir and paths.is_within(spec.scratch, job_dir):
            scratch = os.path.normpath(os.path.join(self._parked, os.path.relpath(spec.scratch, job_dir)))
            return dataclasses.replace(spec, scratch=scratch)
        if job_dir and paths.is_within(spec.full_path, job_dir):
            return dataclasses.replace(spec, scratch=self._parked, path=paths.inside(job_dir, spec.full_path))
        return spec

    def _from_format_1(self, note: notes.Note, path: str, dest: str) -> notes.PendingSave:
        scratch, path = os.path.split(path.rstrip("/")) if os.path.isabs(path) else (self._parked, path)
        root = paths.common_part(dest)
        # A DEST that is gone may be a filesystem that is not mounted, and must not be made on this disk.
        if not os.path.isdir(os.path.dirname(root)):
            raise ScratchError(f"{os.path.dirname(root)} is not there")
        name, hidden = f"{self._job}.{self._attempt}.0.0", claim.hidden_directory(dest)
        attempt = Attempt(name, dest, hidden, [self._node], 0o077, Policy(is_run=True))
        return notes.PendingSave(OutputSpec(scratch, path, dest), attempt, mount_point(root), boot_id())

    def _show_progress(self) -> None:
        while True:
            time.sleep(1)
            done = sum(saver.node.meter.bytes for saver in self._savers)
            progress = {"bytes": done, "total": max(done, sum(saver.bytes_to_save for saver in self._savers))}
            with contextlib.suppress(OSError):  # The disk may be full, or read-only.
                descriptors.write_text(
                    descriptors.open_directory(self._parked), layout.PROGRESS, json.dumps(progress)
                )

    def tell_once(self, message: str) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(f"{self._parked}/{_TOLD}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            for log in self._logs:
                notes.tell(log, message)


def _digest(dest: str) -> str:
    """Tells apart the outputs in a note of format 1, which have no name."""
    return f"{zlib.crc32(os.fsencode(dest)):x}"


def _remove_leftovers(saver: Saver, note: notes.Note) -> None:
    """Release 0.1.0 kept its temporary files beside their final names."""
    dest = os.fsencode(paths.on_node(saver.spec.dest, saver.node.name))
    with contextlib.suppress(OSError):
        descriptors.remove(descriptors.open_directory(dest), f".scratch-names.{note.run}")
    for path in [b"", *(row.path for row in saver.listing() if row.kind == DIRECTORY)]:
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
    parser.add_argument("parked")
    given = parser.parse_args()
    threading.stack_size(512 * KiB)  # Stacks count toward the limit on memory.
    rescue = NodeRescue(given.parked, given.job, given.attempt, given.node, given.keep_until)
    try:
        failures = rescue.run()
    except OSError as error:
        failures = [as_failure(error)]
    journal.flush()
    if failures:
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(given.keep_until))
        rescue.tell_once(
            f"{given.node} could not rescue the results of job {given.job}: {failures[0]}; "
            f"it will keep trying, and keeps them in {given.parked} until {until}, "
            "unless jobs need the space"
        )
        sys.exit(printable(failures[0]))


if __name__ == "__main__":
    main()
