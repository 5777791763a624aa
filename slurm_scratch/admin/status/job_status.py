"""`status JOBID`: what the controller, the journal and a running job's nodes know of one of our jobs."""

import contextlib
import os
import time
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple, TypedDict

from slurm_scratch.admin import deadline
from slurm_scratch.admin.status import fate, status
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.slurm import ids, queue
from slurm_scratch.slurm.ids import JobId, QueuedJob
from slurm_scratch.slurm.job import Job, client_env
from slurm_scratch.staging.inside.visit import Visit
from slurm_scratch.staging.run import journal
from slurm_scratch.staging.run.journal import JournalEntry, Name
from slurm_scratch.text import by_numbers

# Asking a job's nodes takes a job step, which is too much to do for each task of a large array.
MOST_ASKED = 8
_TIMEOUT, _DEST_TIMEOUT = 30, 5
_MOST_WARNINGS = 5
_LIVE = ("RUNNING", "SUSPENDED", "STOPPED", "COMPLETING", "CONFIGURING", "SIGNALING", "RESIZING")
# The most components that Slurm allows. Their ids follow the leader's.
_MOST_COMPONENTS = 128

Journal = dict[int, dict[Name, JournalEntry]]


class NodeUse(TypedDict):
    node: str
    # Why the rest is not known.
    problem: str | None
    bytes: int | None
    exact: bool
    limit: int | None
    free: int | None


class JobReport(TypedDict):
    # The job's id as Slurm prints it; and the number that names its directory.
    job: str
    number: int
    # None once the controller has forgotten the job, and UNKNOWN if it does not answer.
    state: str | None
    # The attempt that `state` is of, if the controller knows the job.
    attempt: int | None
    nodes: list[NodeUse]
    outputs: list[fate.Fate]


class _FromReports(TypedDict, total=False):
    # For root: what the nodes' reports say that they hold of the job.
    parked: list[dict[str, Any]]


class StatusAnswer(_FromReports):
    jobs: list[JobReport]
    warnings: list[str]


class _Member(NamedTuple):
    """A job that has a directory: an array's task, or a heterogeneous job as a whole."""

    shown: str
    number: int
    listed: list[QueuedJob]


def of_id(text: str) -> StatusAnswer:
    wanted, warnings = ids.parse(text), list[str]()
    try:
        listed, is_slurm_silent = ids.own_jobs(wanted.number), False
    except ScratchError as error:
        listed, is_slurm_silent = [], True
        warnings.append(f"cannot tell whether the job is running: {error}")
    entries, more = read_journal(wanted, is_slurm_silent=is_slurm_silent)
    warnings += more
    if not (members := _members(wanted, listed, entries)):
        hint = "only jobs that used `scratch run` with --out or --here leave a record, for 30 days"
        raise ScratchError("; ".join([f"nothing is known of a job {text.strip()} of yours", *warnings]), hint)
    uses = _uses(wanted, members, warnings)
    jobs = [_report(member, entries.get(member.number, {}), uses.get(member.shown, [])) for member in members]
    if is_slurm_silent:
        for job in jobs:
            job["state"] = "UNKNOWN"
    _mark_gone([node for job in jobs for output in job["outputs"] for node in output["nodes"]])
    return StatusAnswer(jobs=jobs, warnings=warnings)


def _report(member: _Member, entries: dict[Name, JournalEntry], nodes: list[NodeUse]) -> JobReport:
    shown, number, rows = member
    # Tasks that never started have their array's number, and so may one that did.
    task = shown.partition("_")[2]
    is_anothers = bool(task) and any(entry.task not in ("", task) for entry in entries.values())
    live = _live_attempt(rows, entries)
    outputs = [] if is_anothers else fate.of_job(entries, live, time.time())
    state = rows[0].state if rows else None
    attempt = rows[0].restarts if rows and live is None else live
    return JobReport(job=shown, number=number, state=state, attempt=attempt, nodes=nodes, outputs=outputs)


def _mark_gone(nodes: list[fate.NodeFate]) -> None:
    """A later job that takes up a rescued-* directory notes nothing in the earlier one's journal."""
    directories = {node["directory"] for node in nodes if node["state"] == "rescued" and node["directory"]}

    def missing() -> set[str]:
        return {directory for directory in directories if not os.path.exists(directory)}

    gone = deadline.call("rescued", missing, _DEST_TIMEOUT) if directories else set()
    why = "that is no longer there: a later --resume has put it in DEST, or someone moved it"
    for node in nodes:
        if not isinstance(gone, ScratchError) and node["directory"] in gone:
            node["reason"] = why


def _live_attempt(rows: list[QueuedJob], entries: Collection[Name]) -> int | None:
    if not (row := next((row for row in rows if row.state in _LIVE), None)):
        return None
    # A requeue is counted as soon as the attempt starts to end.
    is_requeued = row.state == "COMPLETING" and all(name.attempt != row.restarts for name in entries)
    return max(0, row.restarts - 1) if is_requeued else row.restarts


def read_journal(wanted: JobId | None, *, is_slurm_silent: bool) -> tuple[Journal, list[str]]:
    """The entries of each job that `wanted` may mean, or of all jobs, and warnings."""
    cluster = ""
    with contextlib.suppress(ScratchError):
        cluster = "" if is_slurm_silent else ids.cluster_name()
    found = deadline.call("journal", partial(_read, wanted, cluster), _TIMEOUT / 2)
    return ({}, [f"cannot read ~/{journal.DIRECTORY}: {found}"]) if isinstance(found, ScratchError) else found


def _read(wanted: JobId | None, cluster: str) -> tuple[Journal, list[str]]:
    try:
        directory = journal.open_directory()
        names = {name: file for file in os.listdir(directory.fd) if (name := journal.parse_name(file))}
    except FileNotFoundError:
        return {}, []
    except OSError as error:
        raise ScratchError(explain(error)) from None
    numbers = {name.job for name in names if not wanted or wanted.number in (name.job, name.array)}
    is_guess = not numbers
    if wanted and is_guess:  # The id may be that of a heterogeneous job's component.
        numbers = {name.job for name in names if 0 < wanted.number - name.job < _MOST_COMPONENTS}
    entries: dict[Name, JournalEntry] = {}
    warnings = []
    for name, file in names.items():
        try:
            if name.job in numbers:
                entries[name] = journal.read(directory, file)
        except ScratchError as error:
            warnings.append(str(error))
    # Clusters that share a home count their jobs apart.
    foreign = {name: run for name, run in entries.items() if cluster and run.cluster not in ("", cluster)}
    if wanted:
        warnings += sorted({f"a job of that id ran on the cluster {run.cluster}" for run in foreign.values()})
    hidden = {
        Name(name.job, name.attempt, array, token, node)
        for name, run in foreign.items()
        for array, token in ((name.array, name.token), (0, journal.ALL))
        for node in ("", *journal.hosts(run.nodes))
    }
    jobs: Journal = {}
    for name in entries.keys() - hidden:
        jobs.setdefault(name.job, {})[name] = entries[name]
    return jobs, [] if is_guess else warnings[:_MOST_WARNINGS]


def _members(wanted: JobId, listed: list[QueuedJob], entries: Journal) -> list[_Member]:
    members: dict[str, _Member] = {}
    for row in sorted(listed, key=lambda row: by_numbers(row.shown)):
        shown, is_component, _ = row.shown.partition("+")
        number = int(shown) if is_component else row.number
        members.setdefault(shown, _Member(shown, number, [])).listed.append(row)
    known = {member.number for member in members.values()}
    chosen = [
        member
        for member in members.values()
        if any(_means(wanted, row.number, row.shown) for row in member.listed)
    ]
    others = entries.keys() - known
    active = _active_jobs() if others - {wanted.number} else set()
    for number in others:
        name, run = _last_started(entries[number])
        components = [int(word) for word in run.components.split() if word.isdecimal()]
        shown = f"{name.array}_{run.task}" if name.array and run.task.isdecimal() else str(number)
        # A job that an array's task submits inherits its SLURM_ARRAY_* variables.
        if "_" in shown and (shown in members or number in active):
            shown = str(number)
        ways = [(number, shown), *((own, f"{number}+{index}") for index, own in enumerate(components))]
        if any(_means(wanted, *way) for way in ways):
            chosen.append(_Member(shown, number, []))
    return sorted(chosen, key=lambda member: (by_numbers(member.shown), member.number))


def _last_started(entries: dict[Name, JournalEntry]) -> tuple[Name, JournalEntry]:
    last = max(entries, key=lambda name: (entries[name].started, name.array))
    return last, entries[last]


def _active_jobs() -> set[int]:
    try:
        return set(map(int, queue.active_jobs(os.getuid(), client_env(), _TIMEOUT / 2)))
    except ScratchError:
        return set()


def _means(wanted: JobId, number: int, shown: str) -> bool:
    """Whether the id that the user gave names this job, or the array or heterogeneous job that it is in."""
    if wanted.component is not None:
        return shown == f"{wanted.number}+{wanted.component}"
    array, _, task = shown.partition("_")
    if wanted.tasks:
        return array == str(wanted.number) and wanted.has_task(task)
    return wanted.number in (number, int(array.partition("+")[0]))


def _uses(wanted: JobId, members: list[_Member], warnings: list[str]) -> dict[str, list[NodeUse]]:
    running = [member for member in members if any(map(_running_on, member.listed))]
    if len(running) > MOST_ASKED:
        warnings.append(f"{len(running):,} tasks are running; for their use, name up to {MOST_ASKED} of them")
        return {}
    calls = {f"use-{index}": partial(_ask_nodes, member) for index, member in enumerate(running)}
    uses = {}
    for member, found in zip(running, deadline.gather(calls, _TIMEOUT).values(), strict=True):
        rows = [row for row in member.listed if _means(wanted, row.number, row.shown)]
        nodes = dict.fromkeys(node for row in rows for node in _running_on(row))
        uses[member.shown] = [
            _unknown(node, str(found)) if isinstance(found, ScratchError) else found[node] for node in nodes
        ]
    return uses


def _running_on(row: QueuedJob) -> tuple[str, ...]:
    """One component of a heterogeneous job can be cancelled while the others go on."""
    return tuple(journal.hosts(row.nodes)) if row.state == "RUNNING" else ()


def _ask_nodes(member: _Member) -> dict[str, NodeUse]:
    job = Job(str(member.number), tuple(map(_running_on, member.listed)))
    with Visit(job) as visit:
        uses = {node: _use(node, found) for node, found in visit.ask(status.Surveyor.survey, job.id).items()}
    return uses | {node: _unknown(node, str(error)) for node, error in visit.failures.items()}


def _unknown(node: str, problem: str) -> NodeUse:
    return NodeUse(node=node, problem=problem, bytes=None, exact=False, limit=None, free=None)


def _use(node: str, found: status.NodeStatus) -> NodeUse:
    if not found["jobs"]:
        return _unknown(node, found["problem"] or "the job has no directory here")
    own, free = found["jobs"][0], found["free"]
    return NodeUse(
        node=node, problem=None, bytes=own["bytes"], exact=own["exact"], limit=own["limit"], free=free
    )
