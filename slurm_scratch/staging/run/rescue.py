"""Copies out what a job could not save. The sweep runs this, as the job's user, on the parked directory.

Exit status 0 means that everything is at its DEST. Otherwise the last line on stderr says why not.
"""

import argparse
import contextlib
import itertools
import os
import stat
import sys
import threading
import time

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel, paths
from slurm_scratch.staging.agents.protocol import Meter, as_failure
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.copying import is_current, same_contents
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE, HARDLINK, SYMLINK, Entry, Inode, Manifest
from slurm_scratch.staging.files.selection import with_parents
from slurm_scratch.staging.files.walk import join_hard_links
from slurm_scratch.staging.files.writer import TEMPORARY, Destination
from slurm_scratch.staging.run import notes, resume
from slurm_scratch.staging.stage_out import conflicts
from slurm_scratch.staging.stage_out.listing import Output, OutputSpec
from slurm_scratch.staging.stage_out.upload import Export, Plan, open_destination
from slurm_scratch.text import counted, printable
from slurm_scratch.units import KiB, format_size

_TOLD = ".scratch-told"
_MOST_LINKS = 40


class Rescue:
    def __init__(self, parked: str, job: str, attempt: str, node: str) -> None:
        self._parked, self._job, self._attempt, self._node = parked, job, attempt, node
        self._logs: set[str] = set()

    def run(self) -> list[ScratchError]:
        failures = []
        for name in notes.names(self._parked):
            try:
                note = notes.read(self._parked, name)
            except ScratchError as error:
                failures.append(error)
                continue
            self._logs.add(note.log)
            for path, dest in note.outputs:
                try:
                    self._rescue(note, path, paths.on_node(dest, self._node))
                except (ScratchError, OSError) as error:
                    failures.append(as_failure(error))
        return failures

    def _rescue(self, note: notes.Note, path: str, dest: str) -> None:
        with contextlib.suppress(OSError):
            descriptors.remove(descriptors.open_directory(dest), notes.mailbox(note.run))
        scratch, relative = self._locate(path, note.job_dir)
        spec = OutputSpec(scratch=scratch, path=relative, dest=dest, include=[], exclude=[])
        output = Output(spec, Meter())
        if not output.exists:
            return
        # A DEST that is gone may be a filesystem that is not mounted, and must not be made on this disk.
        if not os.path.isdir(os.path.dirname(dest)):
            raise ScratchError(f"{os.path.dirname(dest)} is not there")
        saved = open_destination(dest)
        _remove_leftovers(saved, output.manifest, note.token)
        output.manifest = unsaved = self._unsaved(output, saved, note.saved_until_ns)
        if any(entry.path for entry in unsaved):
            directory = resume.rescue_directory(dest, self._job, self._attempt, self._node)
            with contextlib.closing(open_destination(directory, note.token)) as destination:
                export = Export(Plan(output, self._node), destination)
                report = export.copy()
                export.finish()
            self._report(directory, path, unsaved, is_news=report["copied_files"] > 0)
        output.raise_problems()

    def _locate(self, path: str, job_dir: str) -> tuple[str, str]:
        """A directory, and PATH's place in it. A symlink may name the job's directory where it was."""
        if os.path.isabs(path):
            return os.path.split(path.rstrip("/"))
        was_at = os.path.realpath(job_dir)
        for _ in range(_MOST_LINKS if job_dir else 0):
            if not paths.is_within(real := os.path.realpath(os.path.join(self._parked, path)), was_at):
                break
            path = os.path.relpath(real, was_at)
        return self._parked, path

    def _unsaved(self, output: Output, saved: Destination, saved_until_ns: int) -> Manifest:
        """What is not at DEST, with the directories that lead to it."""

        def is_at(entry: Entry, name: bytes) -> bool:
            if entry.kind == SYMLINK:
                return saved.has_link(entry._replace(path=name))
            if entry.ctime_ns < saved_until_ns and is_current(entry, saved.stat(name)):
                return True
            with contextlib.suppress(ScratchError):
                return same_contents(output.tree, entry, saved, name, output.meter)
            return False

        def is_unsaved(entry: Entry) -> bool:
            if entry.kind == DIRECTORY:
                return not ((found := saved.stat(entry.path)) and stat.S_ISDIR(found.st_mode))
            return not (is_at(entry, entry.path) or is_at(entry, conflicts.alias(entry.path, self._node)))

        def as_file(entry: Entry) -> Entry:
            """Tagged for `join_hard_links` again, since a link's first name may be left out."""
            return (
                entry._replace(kind=FILE, detail=Inode(entry.first_name)) if entry.kind == HARDLINK else entry
            )

        firsts = {entry.first_name for entry in output.manifest if entry.kind == HARDLINK}
        tagged = (
            as_file(e._replace(detail=Inode(e.path)) if e.path in firsts else e) for e in output.manifest
        )
        listing, workers = Manifest(tagged), parallel.workers_for(saved.root.fd)
        verdicts = bytes(parallel.ordered(is_unsaved, listing, workers))
        return Manifest(join_hard_links(with_parents(listing, lambda entry: bool(verdicts[entry.number]))))

    def _report(self, directory: str, path: str, rescued: Manifest, is_news: bool) -> None:
        amount = f"{counted(rescued.files, 'file')}, {format_size(rescued.size)}"
        line = f"job {self._job} ended before {path} was saved; "
        line += f"{self._node} rescued the rest ({amount}) to {directory}"
        parent, name = (
            descriptors.open_directory(os.path.dirname(directory)),
            self._node + resume.REPORT_SUFFIX,
        )
        if is_news or not descriptors.lstat(parent, name):
            advice = "What was saved in time is one directory up. `scratch run --resume` reads both."
            descriptors.write_text(parent, name, f"{printable(line)}\n{advice}\n", durable=True)
            self.tell(line)

    def tell(self, message: str) -> None:
        """Add a line to the job's output, if that is still a file."""
        for log in filter(None, self._logs):
            with contextlib.suppress(OSError, ValueError):
                file = descriptors.Handle(
                    os.open(log, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW)
                )
                if stat.S_ISREG(os.fstat(file.fd).st_mode):
                    os.write(file.fd, f"scratch: {printable(message)}\n".encode())

    def tell_once(self, message: str) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(f"{self._parked}/{_TOLD}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            self.tell(message)


def _remove_leftovers(saved: Destination, listing: Manifest, token: str) -> None:
    """The temporary files of the copy that was killed."""

    def found_in(path: bytes) -> list[bytes]:
        with contextlib.suppress(OSError):
            directory = descriptors.below(saved.root, path, None)
            names = map(os.fsencode, os.listdir(directory.fd))
            return [os.path.join(path, name) for name in names if name.startswith(TEMPORARY + token.encode())]
        return []

    def remove(path: bytes) -> None:
        with contextlib.suppress(OSError):
            os.unlink(path, dir_fd=saved.root.fd)

    workers = parallel.workers_for(saved.root.fd)
    directories = itertools.chain([b""], (e.path for e in listing if e.kind == DIRECTORY and e.path))
    leftovers = itertools.chain.from_iterable(parallel.ordered(found_in, directories, workers))
    parallel.for_each(remove, leftovers, workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--job", "--attempt", "--node"):
        parser.add_argument(option, required=True)
    parser.add_argument("--keep-until", type=float, required=True)
    parser.add_argument("parked")
    given = parser.parse_args()
    threading.stack_size(512 * KiB)  # Stacks count toward the limit on memory.
    rescue = Rescue(given.parked, given.job, given.attempt, given.node)
    try:
        failures = rescue.run()
    except OSError as error:
        failures = [as_failure(error)]
    if failures:
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(given.keep_until))
        rescue.tell_once(
            f"{given.node} could not rescue the results of job {given.job}: {failures[0]}; "
            f"it will keep trying, and keeps them in {given.parked} until {until}"
        )
        sys.exit(printable(failures[0]))


if __name__ == "__main__":
    main()
