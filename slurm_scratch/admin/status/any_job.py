"""Root's `status JOBID`: finds whose job it is, and asks as that user."""

import contextlib
from functools import partial
from typing import Any

from slurm_scratch import config, process
from slurm_scratch.admin import as_user, deadline
from slurm_scratch.admin.fleet import usage, views
from slurm_scratch.admin.fleet.directory import Directory
from slurm_scratch.admin.fleet.nodes import Fleet
from slurm_scratch.admin.status import job_status
from slurm_scratch.admin.status.job_status import StatusAnswer
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import ids
from slurm_scratch.slurm.job import client_env

_TIMEOUT = 15


def of_id(text: str, user: str | None) -> StatusAnswer:
    """The answer includes the job's parked results in the fleet's reports, even if it has no journal."""
    job, warnings = str(ids.parse(text).number), []
    user = user or _ask_for_uid("squeue", "--states=all", f"--jobs={job}", "--format=%U")
    reported = deadline.call("reports", partial(_from_reports, job, user), _TIMEOUT)
    if isinstance(reported, ScratchError):
        warnings.append(f"cannot read the fleet's reports: {reported}")
        reported = user, []
    user, parked = reported
    user = user or _ask_for_uid("sacct", "--allocations", "--parsable2", f"--jobs={job}", "--format=UID")
    try:
        answer = as_user.call_by_name(user or "0", partial(job_status.of_id, text))
    except ScratchError as error:
        if not user:
            message = "; ".join([f"cannot tell whose job {job} is", *warnings])
            raise ScratchError(message, "name them with --user") from None
        if not any(row["job"] == job for row in parked):
            raise type(error)(f"as {user}: {error}", error.hint) from None
        answer = StatusAnswer(jobs=[], warnings=[f"as {user}: {error}"])
    numbers = {job, *(str(found["number"]) for found in answer["jobs"])}
    answer["parked"] = [row for row in parked if row["job"] in numbers]
    answer["warnings"] += warnings
    return answer


def _from_reports(job: str, user: str | None) -> tuple[str | None, list[dict[str, Any]]]:
    """The job's owner, unless that is known already, and everyone's parked results."""
    if not (path := config.load().fleet.directory):
        return user, []
    directory = Directory(path)
    reports, _ = directory.states()
    fleet = Fleet(list(reports.values()), {})
    parked = views.rows(fleet, "parked")
    holders = (row["user"] for row in parked + views.rows(fleet, "jobs") if row["job"] == job)
    return user or next(holders, None) or usage.owner_of(job, directory), parked


def _ask_for_uid(program: str, *options: str) -> str | None:
    """The controller forgets a job within minutes, and not every cluster has accounting."""
    with contextlib.suppress(ScratchError):
        command = [program, "--noheader", "--local", *options]
        said = process.run(command, timeout=_TIMEOUT, env=client_env()).stdout
        return next(filter(str.isdecimal, said.split()), None)
    return None
