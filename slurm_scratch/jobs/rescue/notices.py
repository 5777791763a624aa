"""`python -I -m slurm_scratch.jobs.rescue.notices UID`: tells a user that results of theirs were dropped.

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
from slurm_scratch.jobs import background, places, records, reserve, settings
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.records import Record
from slurm_scratch.log import log

MODULE = "staging.run.parked"
_KEEP, _TIMEOUT = 30 * 86400, 60


def tell(config: Config, record: Record, logs: str, message: str, *, is_drop: bool = False) -> str:
    """Why the user could not be told, or nothing."""
    from slurm_scratch.jobs.rescue import as_user

    arguments = ["tell", logs, f"{record.job}.{record.node}", message.replace("\0", "")]
    arguments += [str(record.attempt)] * is_drop
    return as_user.run(record, MODULE, arguments, config.rescue.memory, _TIMEOUT).failure


def leave(root: str, item: Parked, message: str) -> None:
    path = places.state(root, f"notices/{item.name}")
    try:
        reserve.with_room(
            root, lambda: records.write(path, item.record, 0o600, message=message, logs=item.logs)
        )
    except OSError:
        log(f"cannot keep a notice for {item.whose}", warning=True)
    background.start("rescue.notices", str(item.record.uid))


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
        background.start("rescue.notices", str(uid))


def deliver(config: Config, uid: int) -> None:
    with contextlib.suppress(TimeoutError), places.Lock(f"notices-{uid}", _TIMEOUT):
        for path, record in _waiting(config.root).items():
            if record.uid == uid:
                notice = json.loads(places.read(path) or "")
                failure = tell(config, record, notice["logs"], notice["message"], is_drop=True)
                if failure and time.time() - os.stat(path).st_mtime < _KEEP:
                    continue
                if failure:
                    log(f"gave up telling {record.user} of job {record.job}: {failure}", warning=True)
                places.remove(path)


if __name__ == "__main__":
    deliver(settings.load(), int(sys.argv[1]))
