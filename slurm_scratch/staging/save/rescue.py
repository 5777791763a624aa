"""A save with no caller. Each node uploads its part to rescued-JOB.ATTEMPT/NODE, where it can overwrite
nothing and the user can see it. Whoever finds the parts of all nodes commits them."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.save import commit, names, spool, state
from slurm_scratch.staging.save.age import Ages
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.archives.joining import Joining
from slurm_scratch.staging.save.attempt import Attempt, discard, entries_of, job_of, remove_tree
from slurm_scratch.staging.save.contents import digest_of
from slurm_scratch.staging.save.dest import Dest, ancestors, flush_one, key, stamp_of
from slurm_scratch.staging.save.formats import (
    Action,
    Change,
    CommitHeader,
    Ending,
    PartHeader,
    SinceSync,
)
from slurm_scratch.staging.save.plan import Blocked, Part, Plan
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.text import counted, printable
from slurm_scratch.units import format_size

REPORT_SUFFIX = ".txt"
CRASHED = "crashed"


class Rescued(NamedTuple):
    files: int = 0
    bytes: int = 0
    # Where they are now; empty if the node held nothing new.
    directory: str = ""
    # For the user, unless an earlier try has said the same.
    line: str = ""
    # What could not be rescued.
    fault: str = ""


def amount(part: Iterable[Change]) -> tuple[int, int]:
    """The files and bytes that a part has uploaded."""
    files = size = 0
    for change in part:
        if change.upload and change.entry.kind == FILE:
            files, size = files + 1, size + change.entry.size
    return files, size


def amount_handed_in(directory: str, node: str) -> tuple[int, int]:
    with contextlib.suppress(FileNotFoundError):
        return amount(spool.read_rows(f"{directory}/part-{node}", Change))
    return 0, 0


def line_for(attempt: Attempt, node: str, path: str, files: int, size: int, directory: str) -> str:
    rest = f"{counted(files, 'file')}, {format_size(size)}"
    job = job_of(attempt.name)
    return f"job {job} ended before {path or '.'} was saved; {node} rescued the rest ({rest}) to {directory}"


def write_report(directory: str, line: str) -> None:
    advice = "What was saved in time is two directories up. These join it once every node has been rescued."
    # The next try has the same temporary name, so none is left behind.
    with open(temporary := f"{directory}.tmp", "wb") as file:
        file.write(os.fsencode(f"{printable(line)}\n{advice}\n"))
    flush_one(temporary)
    os.rename(temporary, directory + REPORT_SUFFIX)


def write_part(directory: str, header: PartHeader, part: Spool[Change] | None = None) -> None:
    spool.remove_temporaries(path := f"{directory}/part-{header.node}")
    spool.write(path, header, part)


def nodes_with_parts(directory: str) -> set[str]:
    return {entry.removeprefix("part-") for entry in entries_of(directory) if entry.startswith("part-")}


def is_whole(directory: str, node: str) -> bool:
    """Whether a node has handed in a part with all that it held."""
    with contextlib.suppress(FileNotFoundError):
        return not spool.read_header(f"{directory}/part-{node}", PartHeader).fault
    return False


class Parts:
    """The rescues of one attempt, whose directory this is."""

    def __init__(self, directory: str, meter: Meter) -> None:
        self._directory, self._meter = directory, meter
        self._headers = {
            node: spool.read_header(f"{directory}/part-{node}", PartHeader)
            for node in nodes_with_parts(directory)
        }
        terms = next((header.terms for header in self._headers.values()), None)
        self.attempt = Attempt.found_in(os.path.dirname(directory), terms) if terms else None

    def _changes(self, node: str) -> Iterator[Change]:
        return spool.read_rows(f"{self._directory}/part-{node}", Change)

    def has_changes(self) -> bool:
        return any(
            change.action is not Action.KEEP for node in self._headers for change in self._changes(node)
        )

    def fault(self) -> str:
        """Why the parts are not a sound save, or nothing."""
        return self.crash() or self.gap()

    def crash(self) -> str:
        """Says which nodes have crashed, and so may have lost their last writes."""
        crashed = sorted(node for node, header in self._headers.items() if header.fault == CRASHED)
        return f"{hostlist.fold(crashed)} crashed" if crashed else ""

    def gap(self) -> str:
        """Why the parts are not all that the nodes held, or nothing."""
        if not self.attempt:
            return "nothing has come from its nodes"
        if missing := [node for node in self.attempt.terms.nodes if node not in self._headers]:
            return f"nothing has come from {hostlist.fold(missing)}"
        faults = {node: header.fault for node, header in self._headers.items()}
        if unread := {node: fault for node, fault in faults.items() if fault not in ("", CRASHED)}:
            return hostlist.fold_messages(unread)
        dest = Dest(self.attempt)
        changes = (change for node in self._headers for change in self._changes(node))
        is_all_there = all(dest.each(functools.partial(self._is_there, dest), changes))
        return "" if is_all_there else "some of it has been deleted"

    def _is_there(self, dest: Dest, change: Change) -> bool:
        self._meter.steps += 1
        if change.action is not Action.PUT or not change.upload:
            return True
        if not (found := dest.stat(change.upload)):
            return False
        is_copy_of_file = change.entry.kind == FILE and not dest.attempt.terms.is_archive
        return not is_copy_of_file or found.st_size == change.entry.size

    def commit(self) -> Applied | None:
        """Commits and applies the parts. Returns None if someone else is doing so, and may raise Blocked."""
        assert self.attempt
        attempt, generation = self.attempt, f"{self._directory}/{commit.RESCUES}"
        has_succeeded = all(header.ending is Ending.SUCCEEDED for header in self._headers.values())
        ending = Ending.SUCCEEDED if has_succeeded and not self.crash() else Ending.FAILED
        os.mkdir(draft := f"{generation}.{os.urandom(4).hex()}.tmp")
        try:
            plan = self._plan(Dest(attempt), ending, draft)
            header = CommitHeader(attempt.terms, ending, is_rescue=True)
            commit.prepare(draft, attempt, plan, header, state.FINAL)
            commit.seal(draft)
            if plan.steps:
                commit.overtake(attempt)
            os.rename(draft, generation)
        except (OSError, ScratchError):
            # Someone else's commit may have been moving the files that we looked for.
            if os.path.isdir(draft) and not os.path.exists(generation):
                raise
            return None
        finally:
            remove_tree(draft)
        outcome = commit.apply(generation, self._meter)
        outcome.add_findings_of(plan)
        self.close()
        return outcome

    def _plan(self, dest: Dest, ending: Ending, draft: str) -> Plan:
        attempt, nodes = dest.attempt, dest.attempt.terms.nodes
        places = range(len(nodes))

        def offer(place: int) -> Iterator[names.Bid]:
            return names.bids(self._changes(nodes[place]), attempt.prefix_of_results(place))

        def part(place: int) -> Part:
            header, prefix = self._headers[nodes[place]], attempt.prefix_of_results(place)
            changes = names.ruled(self._changes(nodes[place]), rulings[place], prefix)
            return Part(place, changes, header.mode, header.mode_before)

        rulings = names.Names({place: functools.partial(offer, place) for place in places}, dest).rulings()
        parts, ages = list(map(part, places)), Ages(self._directory)
        # What a crashed node lacks may have been lost, so it removes nothing.
        plan = Plan(dest, ages, ending, self._meter, is_partial=bool(self.crash()))
        if attempt.terms.is_archive:
            keeps_older = any(header.keeps_older for header in self._headers.values())
            joining = Joining(dest, self._directory, keeps_older, self._meter)
            parts = joining.of_rescues(parts, draft, f"{self._directory}/{commit.RESCUES}")
            plan.listed = joining.aliases
        is_overruled = any(not ruling.is_twin for each in rulings.values() for ruling in each)
        return plan.make(parts, moves_trees=not is_overruled)

    def close(self) -> None:
        """Tidies up after the commit, so that rescued-* keeps only what could not take its name."""
        assert self.attempt
        attempt, dest = self.attempt, Dest(self.attempt)
        aside, planned, is_joined = set[bytes](), set[int](), False
        for step in commit.steps_of(f"{self._directory}/{commit.RESCUES}"):
            planned.add(key(step.upload))
            if step.action is Action.SET_ASIDE:
                aside.add(step.upload)
            # The nodes' own archives are needless once the one that joins them has its name.
            if attempt.terms.is_archive and dest.has(dest.stamp_at(step.name), stamp_of(step.entry)):
                is_joined = not attempt.is_per_node and step.action is Action.PUT
        for node in self._headers:
            self._tidy(dest, node, aside, planned, is_joined)
        has_saved = self.has_changes() and not attempt.terms.needs_success
        state.tidy(attempt, has_saved, has_succeeded=False)
        discard(self._directory)

    def _tidy(self, dest: Dest, node: str, aside: set[bytes], planned: set[int], is_joined: bool) -> None:
        attempt, directories = dest.attempt, set[bytes]()
        top = attempt.aside(attempt.terms.nodes.index(node))
        for change in self._changes(node):
            if not change.upload:
                continue
            directories.update(ancestors(change.upload))
            if attempt.terms.is_archive:
                with contextlib.suppress(OSError):
                    if is_joined:
                        os.unlink(dest.path(change.upload))
                break
            # Another node has changed or removed it since the last sync, or has the same.
            has_given_way = change.since_sync is SinceSync.SAME and key(change.upload) not in planned
            is_left = change.upload not in aside and change.upload != change.name
            if change.entry.kind == DIRECTORY:
                directories.add(change.upload)
            elif is_left and (has_given_way or self._is_twin(dest, change)):
                with contextlib.suppress(OSError):
                    os.unlink(dest.path(change.upload))
        with contextlib.suppress(OSError):
            os.unlink(dest.path(top) + REPORT_SUFFIX.encode())
        staying = aside if attempt.terms.is_archive else aside | dest.typed
        for directory in sorted(directories - staying, key=len, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(dest.path(directory))

    def _is_twin(self, dest: Dest, change: Change) -> bool:
        """Whether a file that is still in rescued-* has the contents that its name now has."""
        if not dest.stat(change.upload) or not (stamp := dest.stamp_at(change.name)):
            return False
        if stamp.kind == FILE and stamp.size == change.entry.size:
            stamp.digest = digest_of(dest.path(change.name), self._meter)
        return stamp.digest != 0 and stamp.digest == change.entry.digest


def finish(directory: str, meter: Meter) -> Applied | None:
    """Commits an attempt's rescues if they are all there and whole, or ends what such a commit has begun."""
    try:
        if os.path.exists(f"{directory}/{commit.RESCUES}/commit"):
            outcome = commit.apply(f"{directory}/{commit.RESCUES}", meter)
            Parts(directory, meter).close()
            return outcome
        return None if (parts := Parts(directory, meter)).fault() else parts.commit()
    except Blocked:
        raise
    except (OSError, ScratchError):
        if os.path.isdir(directory):  # Otherwise someone else has finished it, or taken it over.
            raise
        return None
