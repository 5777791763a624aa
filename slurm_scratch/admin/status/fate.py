"""What the journal's entries say of a job's results. Nothing is guessed where they are silent."""

import re
from collections.abc import Iterable, Mapping
from typing import TypedDict

from msgspec.structs import replace

from slurm_scratch.staging.run import journal
from slurm_scratch.staging.run.journal import JournalEntry, Name

# The states of an output that need their user's attention, and then all states, the worst first.
FAILURES = ("dropped", "parked", "failed", "unknown", "waiting")
STATES = (*FAILURES, "running", "rescuing", "rescued", "empty", "saved")
_NODE_STATES = ("dropped", "parked", "unknown", "waiting", "rescuing", "rescued")
# A rescue reports every few seconds. This leaves room for NFS's cache of attributes, and for clocks.
_SILENCE = 120
_RESCUE_DIRECTORY = re.compile(r"/rescued-[0-9][^/]*/[^/]+$")


class LastSave(TypedDict):
    time: float
    files: int
    bytes: int


class NodeFate(TypedDict):
    node: str
    state: str
    reason: str | None
    updated: float | None
    # In DEST once rescued; until then, on the node.
    directory: str | None
    bytes: int | None
    total: int | None
    moved: float | None
    kept_until: float | None


class Fate(TypedDict):
    attempt: int
    path: str | None
    dest: str | None
    state: str
    reason: str | None
    started: float | None
    last_save: LastSave | None
    nodes: list[NodeFate]


def of_job(entries: Mapping[Name, JournalEntry], live_attempt: int | None, now: float) -> list[Fate]:
    """Returns a fate for each output. `live_attempt` is the attempt that is running, if any is."""
    outputs: dict[Name, dict[str, JournalEntry]] = {}
    # By attempt and node, the entries that are about all of the outputs.
    whole: dict[int, dict[str, JournalEntry]] = {}
    for name, entry in entries.items():
        if name.token == journal.ALL:
            whole.setdefault(name.attempt, {})[name.node] = entry
        else:
            outputs.setdefault(name._replace(node=""), {})[name.node] = entry
    for attempt in whole.keys() - {name.attempt for name in outputs}:
        outputs[Name(0, attempt, 0, "", "")] = dict(whole[attempt])
    fates = [
        _of_output(name.attempt, parts, whole.get(name.attempt, {}), name.attempt == live_attempt, now)
        for name, parts in outputs.items()
    ]
    return sorted(fates, key=lambda fate: (fate["attempt"], fate["started"] or 0, fate["path"] or ""))


def of_last_attempt(outputs: list[Fate]) -> list[Fate]:
    return [output for output in outputs if output["attempt"] == outputs[-1]["attempt"]]


def worst(states: Iterable[str]) -> str:
    return min(states, key=STATES.index)


def _of_output(
    attempt: int, parts: dict[str, JournalEntry], whole: Mapping[str, JournalEntry], is_live: bool, now: float
) -> Fate:
    # The output's own entry has no node in its name.
    run = parts.pop("", None) or next(JournalEntry(path=part.path, dest=part.dest) for part in parts.values())
    has_ended = run.state in ("saved", "empty", "failed")
    if has_ended:
        own, holders = run.state, journal.hosts(run.unsaved)
    else:
        own, holders = ("running", []) if is_live else ("unknown", journal.hosts(run.nodes))
        if not run.nodes:  # The entry of the run's start is lost.
            holders = list(whole)
    unrescuable, nodes = set(journal.hosts(run.unrescuable)), []
    for node in dict.fromkeys([*holders, *sorted(parts)]):
        if not (part := _latest(parts.get(node), whole.get(node), run.started)):
            part = JournalEntry("waiting" if has_ended else "unknown")
            if node in unrescuable:
                state = "dropped" if has_ended and not is_live else part.state
                part = JournalEntry(state, "this node rescues nothing after a job")
        nodes.append(_of_node(node, part, now))
    _follow_commit(nodes, run.dest)
    states = {node["state"] for node in nodes}
    # A node that has left a job is rescued while the others go on.
    if own == "running" and set(journal.hosts(run.nodes)) - parts.keys():
        states.add(own)
    return Fate(
        attempt=attempt,
        path=run.path or None,
        dest=run.dest or None,
        state=worst(states) if states else own,
        reason=run.reason or None,
        started=run.started or None,
        last_save=LastSave(time=run.saved, files=run.files, bytes=run.bytes) if run.saved else None,
        nodes=nodes,
    )


def _follow_commit(nodes: list[NodeFate], dest: str) -> None:
    """The last node to be rescued moves the files of all out of rescued-*, and notes only its own."""
    rescued = [node for node in nodes if node["state"] == "rescued" and node["directory"]]
    moved = [node for node in rescued if not _RESCUE_DIRECTORY.search(node["directory"] or "")]
    for node in rescued:
        if moved and node not in moved:
            node["directory"] = dest if "%N" in dest else moved[0]["directory"]


def _latest(own: JournalEntry | None, whole: JournalEntry | None, started: float) -> JournalEntry | None:
    """What has been rescued stays so. An entry from before the start is of an earlier job with this id."""
    if not whole or whole.updated < started:
        return own
    return own if own and (own.state == "rescued" or own.updated > whole.updated) else whole


def _of_node(node: str, part: JournalEntry, now: float) -> NodeFate:
    state = part.state if part.state in _NODE_STATES else "unknown"
    reason = part.reason
    if state == "rescuing" and now - part.updated > _SILENCE:
        state, reason = "parked", "its rescue has stopped reporting"
    is_moving = state == "rescuing"
    if state == "rescued" and part.rescued_to:
        part = replace(part, directory=part.rescued_to, bytes=part.rescued_bytes)
    return NodeFate(
        node=node,
        state=state,
        reason=reason or None,
        updated=part.updated or None,
        directory=part.directory or None,
        bytes=part.bytes if is_moving or state == "rescued" else None,
        total=part.total if is_moving else None,
        moved=part.moved if is_moving else None,
        kept_until=part.until if part.until and state in ("parked", "rescuing") else None,
    )
