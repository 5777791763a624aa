"""A prolog or an epilog, from Slurm's variables to one line in the log.

This runs for every job, so on its usual path it imports only the standard modules that Python has loaded
anyway or that are written in C. See `lean`. The installed hooks call `main`, as -m would import more.
"""

import os
import sys
import time

from slurm_scratch.boot import boot_id
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.jobs import exports, records, settings, site
from slurm_scratch.jobs.hooks import waiting
from slurm_scratch.lean import Mapping, suppress
from slurm_scratch.log import log
from slurm_scratch.text import say

# Tells the scripts in etc/hooks that we mean to fail. Python that cannot start exits with 1 or 2.
REFUSED = 78

_HINT = "Slurm sets this for the Prolog and Epilog that slurm.conf names"
_LONGEST_NAME, _MOST_DIGITS = 255, 10
# To chown, this id means "leave the owner as it is".
_NO_ID = 2**32 - 1


def run(hook: str, env: Mapping[str, str]) -> None:
    try:
        job = str(_number(env, "SLURM_JOB_ID", least=1))
        record = _describe(job, env) if hook == "prolog" else None
        config = settings.load()
        site.remember(env)
        if record:
            from slurm_scratch.jobs.hooks import prolog

            exports.publish_site_task_prolog(config)
            outcome, warning = prolog.run(config, record)
        else:
            from slurm_scratch.jobs.hooks import epilog

            with suppress(UsageError):  # An epilog can do with the job's id alone.
                record = _describe(job, env)
            outcome, warning = epilog.run(config, job, env.get("SLURM_JOB_RESTART_COUNT", ""), record)
    except ScratchError as error:
        log(f"{hook}: refused job {env.get('SLURM_JOB_ID', 'with no id')}: {error}", warning=True)
        raise
    log(f"{hook}: job {job} {outcome}" + (f"; {warning}" if warning else ""), warning=bool(warning))


def _describe(job: str, env: Mapping[str, str]) -> records.Record:
    user = env.get("SLURM_JOB_USER", "")
    if user in ("", ".", "..") or "/" in user or not user.isprintable() or len(user.encode()) > _LONGEST_NAME:
        raise UsageError(f"SLURM_JOB_USER is '{user}', which cannot name a directory", _HINT)
    host = os.uname().nodename
    return records.Record(
        job=str(_number(env, "SLURM_HET_JOB_ID", default=0) or job),
        user=user,
        uid=_number(env, "SLURM_JOB_UID"),
        gid=_number(env, "SLURM_JOB_GID"),
        attempt=_number(env, "SLURM_JOB_RESTART_COUNT", default=0),
        node=env.get("SLURMD_NODENAME") or host.partition(".")[0],
        host=host,
        boot=boot_id(),
        started=time.time(),
        components=[job],
    )


def _number(env: Mapping[str, str], name: str, *, least: int = 0, default: int | None = None) -> int:
    if not (text := env.get(name)):
        if default is None:
            raise UsageError(f"{name} is not set", _HINT)
        return default
    is_number = text.isascii() and text.isdecimal() and len(text) <= _MOST_DIGITS
    if not (is_number and least <= int(text) < _NO_ID):
        raise UsageError(f"{name} is '{text}', which is not an id", _HINT)
    return int(text)


def main() -> None:
    deadline = time.monotonic() + waiting.PATIENCE
    waiting.withdraw(sys.argv[1], os.environ.get("SLURM_JOB_ID", ""))
    try:
        run(sys.argv[1], os.environ)
    except ScratchError as refusal:
        say(str(refusal), refusal.hint)
        sys.exit(REFUSED)
    waiting.serve(sys.argv[1], run, deadline)
    # Nothing is left to write, and Python would spend a tenth of our time on its own end.
    os._exit(0)
