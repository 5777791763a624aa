"""`status JOBID` as text."""

import textwrap
from collections.abc import Iterator, Sequence

from slurm_scratch.admin.status import fate
from slurm_scratch.admin.status.fate import Fate, NodeFate
from slurm_scratch.admin.status.job_status import JobReport, NodeUse
from slurm_scratch.slurm import hostlist
from slurm_scratch.text import counted, printable, table
from slurm_scratch.units import format_date, format_duration, format_size

_MOST_FAILURES = 5
_SOUND_STATES = (None, "UNKNOWN", "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING", "COMPLETED")


def array_text(tasks: Sequence[JobReport], now: float) -> str:
    """A line for each outcome, the worst first, and then the first few failures in full."""
    array = tasks[0]["job"].partition("_")[0]
    alike: dict[str, list[str]] = {}
    ranked = sorted(tasks, key=_rank)
    for task in ranked:
        outcome = ", ".join(filter(None, [_results(task), task["state"]])) or "not in the queue"
        alike.setdefault(outcome, []).append(task["job"])
    rows = [[f"{len(names):,}", outcome, hostlist.fold(names)] for outcome, names in alike.items()]
    title = f"array {array}: {counted(len(tasks), 'task')}\n"
    sections = [title + _indented(["TASKS", "STATE", "IDS"], rows)]
    failures = [task for task in ranked if _has_failed(task) and task["outputs"]]
    if failures:
        sections.append(as_text(failures[:_MOST_FAILURES], now))
    sections.append(f"For any task in full, name it: scratch status {array}_N")
    return "\n\n".join(sections)


def _results(task: JobReport) -> str:
    outputs = fate.of_last_attempt(task["outputs"])
    return fate.worst(output["state"] for output in outputs) if outputs else ""


def _has_failed(task: JobReport) -> bool:
    return _results(task) in fate.FAILURES or task["state"] not in _SOUND_STATES


def _rank(task: JobReport) -> tuple[bool, int]:
    return not _has_failed(task), (*fate.STATES, "").index(_results(task))


def _indented(heading: list[str], rows: list[list[str]]) -> str:
    return textwrap.indent(table(heading, rows), "  ")


def as_text(jobs: Sequence[JobReport], now: float) -> str:
    """An array's tasks of which only the state is known share an entry."""
    sections = []
    alike: dict[str | None, list[JobReport]] = {}
    arrays = {job["job"].partition("_")[0] for job in jobs if "_" in job["job"]}
    for job in jobs:
        if job["nodes"] or job["outputs"]:
            number = f" ({job['number']})" if "_" in job["job"] else ""
            sections.append(_job(job["job"] + number, job, now))
        elif job["job"] in arrays:  # Slurm forgets the indexes of tasks that are cancelled as they wait.
            sections.append(_job(f"{job['job']} (tasks that never started)", job, now))
        else:
            alike.setdefault(job["state"], []).append(job)
    sections += [_job(hostlist.fold(job["job"] for job in group), group[0], now) for group in alike.values()]
    return "\n\n".join(map("\n".join, sections))


def _job(title: str, job: JobReport, now: float) -> Iterator[str]:
    yield f"job {title}: {job['state'] or 'not in the queue'}"
    if job["nodes"]:
        yield _indented(["NODE", "USED", "LIMIT", "DISK FREE"], list(map(_use, job["nodes"])))
    for node in job["nodes"]:
        if node["problem"]:
            yield printable(f"  {node['node']}: {node['problem']}")
    attempts = {output["attempt"] for output in job["outputs"]}
    has_attempts = any([job["attempt"], *attempts])
    for output in job["outputs"]:
        attempt = f"attempt {output['attempt']}: " if has_attempts else ""
        name = f"{output['path']} -> {output['dest']}" if output["dest"] else "results"
        yield printable(f"  {attempt}{name}: {output['state']}")
        yield from (printable(f"    {line}") for line in _output(output, now))
    if job["state"] == "PENDING":
        return
    if not attempts:
        yield "  no record of results; `scratch run` keeps one in your home for --out and --here"
    elif (job["attempt"] or 0) > max(attempts):
        yield f"  attempt {job['attempt']}: no record of results"


def _use(node: NodeUse) -> list[str]:
    if node["bytes"] is None:
        return [node["node"], "?", "?", "?"]
    used = ("" if node["exact"] else "over ") + format_size(node["bytes"])
    limit = node["limit"]
    allowed = f"{format_size(limit)} ({node['bytes'] / limit:.0%} used)" if limit else "none"
    return [node["node"], used, allowed, format_size(node["free"] or 0)]


def _ago(moment: float | None, now: float) -> str:
    return f"{format_duration(round(max(0, now - (moment or 0))))} ago"


def _output(output: Fate, now: float) -> Iterator[str]:
    state = output["state"]
    if save := output["last_save"]:
        amount = f"{counted(save['files'], 'file')} ({format_size(save['bytes'])})"
        when = f"{format_date(save['time'])}, {_ago(save['time'], now)}"
        yield f"{'saved' if state == 'saved' else 'last save:'} {amount} at {when}"
    elif output["started"] and state != "empty":
        yield f"started at {format_date(output['started'])}; no save is recorded"
    if output["reason"]:
        yield ("" if state in ("saved", "empty") else "the latest save failed: ") + output["reason"]
    alike: dict[str, list[str]] = {}
    for node in output["nodes"]:
        alike.setdefault(_node(node, now), []).append(node["node"])
    yield from (f"{hostlist.fold(nodes)}: {text}" for text, nodes in alike.items())


def _node(node: NodeFate, now: float) -> str:
    size, when, reason = format_size(node["bytes"] or 0), node["updated"], node["reason"]
    why = f": {reason}" if reason else ""
    match node["state"]:
        case "rescued" if node["directory"]:
            return f"rescued {size} to {node['directory']} at {format_date(when)}{why}"
        case "rescued":
            return "held nothing that had not been saved"
        case "rescuing":
            amount = f"{size} of {format_size(node['total'])}" if node["total"] else "nothing copied"
            moved = f"; last moved {_ago(node['moved'], now)}" if node["moved"] else ""
            return f"being rescued, {amount} as of {_ago(when, now)}{moved}"
        case "parked" if until := node["kept_until"]:
            passed = ", which has passed, so they may be gone" if until < now else ""
            return f"parked until {format_date(until)}{passed}; as of {format_date(when)}{why}"
        case "parked" | "dropped":
            return node["state"] + why
        case "waiting" if reason:
            return f"holds unsaved results, which go when the job ends: {reason}"
        case "waiting":
            return "holds unsaved results; its rescue, which starts after the job, has not reported yet"
    outlook = reason or "a node that is down rescues what it holds once it is back"
    return f"no word of a final save or a rescue; {outlook}"
