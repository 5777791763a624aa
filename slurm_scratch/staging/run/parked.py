"""What is done for a parked job as its user, apart from the copy. Root starts `python -I -m` of this with:

logs PARKED WAS_AT     print the names of the job's output files on stderr, as one line of JSON
trim PARKED WAS_AT     do that, then delete all that is not a result; WAS_AT is where the directory was
tell LOGS NAME TEXT    add TEXT to those files, or else to ~/slurm-scratch-NAME.txt
tell ... ATTEMPT       the same, where TEXT says that results were dropped; that goes in the journal too

On failure, the last line on stderr says why.
"""

import contextlib
import json
import os
import stat
import sys
from collections.abc import Iterable, Iterator

from slurm_scratch import layout, mounts
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.staging import paths
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.run import journal, leftovers, notes
from slurm_scratch.staging.save.dest import way_to
from slurm_scratch.text import printable

# Root keeps the last 8 KiB of our stderr.
_MOST_LOG_TEXT = 6000


class Results:
    """What a save may read in a parked directory. Its symlinks may still name it by any of `names`."""

    def __init__(self, parked: str, names: Iterable[str]) -> None:
        self._top = os.fsencode(os.path.realpath(parked))
        split = (os.path.split(os.fsencode(name)) for name in names)
        self._moved = {os.path.join(os.path.realpath(parent), name): self._top for parent, name in split}
        # These are kept with all that is below them.
        self._whole: set[bytes] = set()
        # These directories and symlinks lead to them.
        self._ways: set[bytes] = set()

    def add(self, given: str) -> None:
        waiting = [self._resolve(os.path.join(self._top, os.fsencode(given)))]
        while waiting:
            path = waiting.pop()
            if path not in self._whole:
                self._whole.add(path)
                targets = map(self._resolve, _links(path))
                waiting += (target for target in targets if paths.is_within(target, self._top))

    def others(self) -> Iterator[bytes]:
        names = self._top, *self._moved
        is_all_kept = any(paths.is_within(name, path) for name in names for path in self._whole)
        waiting = [] if is_all_kept else [self._top]
        while waiting:
            directory = waiting.pop()
            for name in os.listdir(directory):
                path = os.path.join(directory, name)
                if path in self._whole or (name.startswith(b".scratch-") and name != layout.WORK.encode()):
                    continue
                if path not in self._ways:
                    yield path
                elif stat.S_ISDIR(os.lstat(path).st_mode):
                    waiting.append(path)

    def _resolve(self, path: bytes) -> bytes:
        way = list(way_to(path, self._moved))
        self._ways.update(way)
        return way[-1]


def _links(top: bytes) -> Iterator[bytes]:
    """Yields the symlinks below `top`. Raises at a directory that cannot be read, as that may have some."""
    waiting = [top] if os.path.isdir(top) and not os.path.islink(top) else []
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path
                elif entry.is_dir():
                    waiting.append(entry.path)


def trim(parked: str, was_at: str) -> None:
    """Deletes nothing unless it can tell all that must stay."""
    found = [notes.read(parked, name) for name in notes.names(parked)]
    # Root may have had to guess where the directory was.
    was_at = next((note.job_dir for note in found if note.job_dir), was_at)
    results = Results(parked, [was_at, *(name for note in found for name in note.other_names)])
    if any(paths.is_within(mount.point, os.path.realpath(parked)) for mount in mounts.read_all()):
        raise ScratchError("something is mounted in it")
    if writer := leftovers.writer_in(parked):
        raise ScratchError(f"{writer} is still at work in it")
    for note in found:
        note.check_place()
        for path, _ in note.outputs:
            results.add(path)
    for other in list(results.others()):
        # What is left in a read-only directory only takes space.
        with contextlib.suppress(OSError):
            descriptors.remove(descriptors.open_directory(os.path.dirname(other)), os.path.basename(other))


def logs(parked: str) -> list[str]:
    found: list[str] = []
    for note in notes.readable(parked):
        if note.log and note.log not in found and len(json.dumps([*found, note.log])) < _MOST_LOG_TEXT:
            found.append(note.log)
    return found


def tell(files: list[str], name: str, text: str) -> None:
    told = [file for file in files if notes.tell(file, text)]
    in_home = os.path.expanduser(f"~/slurm-scratch-{name}.txt")
    if not (told or ("HOME" in os.environ and notes.tell(in_home, text, flags=os.O_CREAT))):
        raise ScratchError("neither the job's output nor a home can be written to")


def main(action: str, *arguments: str) -> None:
    if action == "tell":
        files, name, text, *dropped = arguments
        for attempt in dropped:
            job, _, node = name.partition(".")
            journal.update_node(job, attempt, node, state="dropped", reason=text, directory="")
        journal.flush()
        tell(json.loads(files or "[]"), name, text)
        return
    parked, was_at = arguments
    print(json.dumps(logs(parked)), file=sys.stderr, flush=True)
    if action == "trim":
        trim(parked, was_at)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, ScratchError) as error:
        sys.exit(printable(explain(error)))
