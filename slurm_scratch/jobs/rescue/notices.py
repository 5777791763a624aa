"""`python -I -m slurm_scratch.jobs.rescue.notices ROOT UID`: tells a user what threatens their results.

What kept the results from their DEST often keeps a line from the job's output too. So a notice waits
in notices/NAME, and the timer's sweep tries it again. It is the job's record, with a message and the
text that names the job's output files.
"""

import contextlib
import json
import os
import sys
import time

from slurm_scratch.config import Config
from slurm_scratch.jobs import background, parked, places, records, reserve, settings
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.rescue import as_user
from slurm_scratch.log import log

_MODULE = "staging.run.parked"
_KEEP, _TIMEOUT = 30 * 86400, 60


def tell(config: Config, record: Record, logs: str, message: str, *, is_drop: bool = False) -> str:
    """Give the user a message. Returns why that failed, or nothing."""
    arguments = ["tell", logs, f"{record.job}.{record.node}", message.replace("\0", "")]
    if is_drop:
        arguments.append(str(record.attempt))
    return as_user.run(record, _MODULE, arguments, config.rescue.memory, _TIMEOUT).failure


def find_logs(config: Config, item: Parked, action: str = "logs") -> str:
    """Do `action`, which also names the job's output files. Root only hands that text back, in a notice."""
    arguments = [action, item.directory, item.record.directory(config.root)]
    # Deleting many inputs takes time, however short the site has made a try.
    timeout = max(config.rescue.timeout, 600)
    done = as_user.run(item.record, _MODULE, arguments, config.rescue.memory, timeout)
    if done.failure:
        log(f"rescue: all of the directory of {item.whose} stays: {done.failure}")
    return next((line for line in done.said.split("\n") if line.startswith("[") and line.isprintable()), "")


def leave(item: Parked, message: str, *, dropped: bool = True) -> None:
    root, path = item.root, places.state(item.root, f"notices/{item.name}")

    def write() -> None:
        places.make_directory(os.path.dirname(path), 0o700)
        records.write(path, item.record, message=message, logs=item.logs, still_parked=not dropped)

    try:
        reserve.with_room(root, write)
    except OSError:
        log(f"cannot keep a notice for {item.whose}", warning=True)
    background.start("jobs.rescue.notices", root, str(item.record.uid))


def _waiting(root: str) -> dict[str, Record]:
    found, directory = {}, places.state(root, "notices")
    for name in places.names(directory):
        with contextlib.suppress(records.NewerFormatError):
            if record := records.load(path := f"{directory}/{name}"):
                found[path] = record
            else:
                places.remove(path)
    return found


def retry(root: str) -> None:
    """Each user gets a process, since their home may never answer."""
    for uid in {record.uid for record in _waiting(root).values()}:
        background.start("jobs.rescue.notices", root, str(uid))


def deliver(config: Config, uid: int) -> None:
    with contextlib.suppress(TimeoutError), places.Lock(f"notices-{uid}", _TIMEOUT):
        for path, record in _waiting(config.root).items():
            if record.uid == uid:
                notice = json.loads(text := places.read(path) or "")
                if not notice.get("still_parked"):
                    failure = tell(config, record, notice["logs"], notice["message"], is_drop=True)
                elif item := parked.find(config.root, os.path.basename(path)):
                    failure = tell(config, record, item.logs or find_logs(config, item), notice["message"])
                else:
                    failure = ""
                if failure and time.time() - os.stat(path).st_mtime < _KEEP:
                    continue
                if failure:
                    log(f"gave up telling {record.user} of job {record.job}: {failure}", warning=True)
                if places.read(path) == text:  # A later notice takes the place of an earlier one.
                    places.remove(path)


if __name__ == "__main__":
    deliver(settings.load()._replace(root=sys.argv[1]), int(sys.argv[2]))
