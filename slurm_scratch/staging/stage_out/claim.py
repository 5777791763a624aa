"""The start of an attempt at DEST: shutting out earlier ones, and clearing up after them."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import time
from collections.abc import Mapping

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, queue
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.reader import SECOND
from slurm_scratch.staging.stage_out import apply, closing, record, replaced, rescued, rows
from slurm_scratch.staging.stage_out.attempt import (
    Attempt,
    Policy,
    cannot_write,
    entries_of,
    identity,
    job_of,
    tag,
)
from slurm_scratch.staging.stage_out.dest import flush_directories
from slurm_scratch.staging.stage_out.probe import probe

_ENTRY = re.compile(r"(run|ended|record|rescue|replaced)-((?:\d+|local)\.\d+\.\d+\.[0-9a-f]+)(?:@.*)?")
_LOCAL = "local"


def _number(env: Mapping[str, str], name: str) -> str:
    return value if re.fullmatch(r"[0-9]{1,10}", value := env.get(name, "")) else "0"


def hidden_directory(dest: str) -> str:
    """DESTs with %N that share a directory, such as a-%N and b-%N, each have their own."""
    root = paths.common_part(dest)
    pattern = f".{rows.key(os.fsencode(os.path.relpath(paths.on_node(dest, '%N'), root))):016x}"
    return f"{root.rstrip('/')}/{layout.SAVES}{pattern * (paths.NODE in dest)}"


class DestClaim:
    """`attempt` is the result. `notices` are for a user who is resuming."""

    def __init__(
        self, dest: str, nodes: list[str], policy: Policy, meter: Meter, env: Mapping[str, str]
    ) -> None:
        self._meter, self.notices = meter, list[str]()
        self._job = env.get("SLURM_JOB_ID") or _LOCAL
        self._restarts = int(_number(env, "SLURM_RESTART_COUNT"))
        if self._restarts:  # A job that a requeued one has submitted inherits its count.
            self._restarts = min(self._restarts, (self._active or {}).get(self._job, self._restarts))
        self._array = _number(env, "SLURM_ARRAY_JOB_ID")
        name = f"{self._job}.{self._restarts}.{self._array}.{os.urandom(5).hex()}"
        self.attempt = Attempt(name, dest, hidden_directory(dest), nodes, _umask(), policy)
        # JOB.ATTEMPT of the runs whose rescues are not to be taken file by file.
        self.accounted: set[str] = set()
        # For each run whose rescues have been dealt with: whether any of them is left, or may yet come.
        self._settled: dict[str, bool] = {}
        # Of the runs that we take over from: those that did not end in good order, and whose rescues may
        # yet count as a save.
        self._unclean: list[str] = []
        self._pending: list[str] = []
        meter.file = self.attempt.root
        try:
            self._begin()
            self._take_over()
        except BaseException as error:
            closing.release(self.attempt, has_succeeded=False)
            if isinstance(error, OSError):
                raise cannot_write(self.attempt.root, error) from None
            raise

    def _begin(self) -> None:
        attempt = self.attempt
        os.makedirs(attempt.root, exist_ok=True)
        # What another user's jobs keep is theirs, and we neither trust it nor need to write in it.
        if os.stat(attempt.root).st_uid != os.geteuid():
            self.attempt = attempt = dataclasses.replace(attempt, hidden=f"{attempt.hidden}-{os.geteuid()}")
        attempt.make_directory()
        began = os.stat(f"{attempt.directory}/claim").st_ctime_ns
        self.attempt = dataclasses.replace(attempt, traits=probe(attempt), began=began)
        if attempt.policy.is_run and not began % SECOND:  # So that an edit from now on has a later time.
            time.sleep(1)

    def _take_over(self) -> None:
        attempt, hidden = self.attempt, self.attempt.hidden
        self._shut(self._job, self._restarts)
        self._forget_stale_marks()
        attempt.check()
        found = self._others()
        ended = [name for name, kinds in found.items() if "run" not in kinds or self._has_ended(name)]
        takes_all = attempt.policy.resumes or attempt.policy.mirror
        heirs = [name for name in ended if takes_all or self._is_ours(name)]
        self._unclean = [name for name in heirs if found[name] & {"run", "ended"} and job_of(name) != _LOCAL]
        for name in self._unclean if attempt.policy.resumes else ():
            if not self._is_ours(name):
                self._shut(job_of(name), int(name.split(".")[1]) + 1)
        for name, kinds in found.items():
            if name in ended and kinds & {"run", "ended"}:
                closing.take_away(hidden, name, self._meter)
                self._clear(name, stays=name not in heirs and "record" in kinds and job_of(name) != _LOCAL)
            elif "run" in kinds and attempt.policy.resumes:
                apply.finish_pending(f"{hidden}/run-{name}", self._meter, removes=False)
        self._remove_temporaries(ended)
        if attempt.policy.resumes:
            self._settle_rescues(ended)
        earlier = [name for name in ended if self._is_ours(name) or not self._is_sibling(name)]
        own_tags = [f"{self._job}.{number}" for number in range(self._restarts)]
        supersedes = record.union(self._unclean, map(tag, self._unclean), self._pending, own_tags)
        self.attempt = dataclasses.replace(
            attempt,
            supersedes=list(supersedes),
            earlier=[name for name in earlier if os.path.isdir(replaced.directory(hidden, name))],
        )
        if attempt.policy.keeps_record:
            self._inherit_records(heirs, [name for name in found if name not in ended])

    def _others(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for entry in filter(None, map(_ENTRY.fullmatch, entries_of(self.attempt.hidden))):
            if entry[2] != self.attempt.name:
                found.setdefault(entry[2], set()).add(entry[1])
        return found

    def _is_ours(self, name: str) -> bool:
        return job_of(name) == self._job != _LOCAL

    def _is_sibling(self, name: str) -> bool:
        return name.split(".")[2] == self._array != "0"

    def _shut(self, job: str, below: int) -> None:
        hidden = self.attempt.hidden
        if job == _LOCAL or not below:
            return
        os.close(os.open(f"{hidden}/shut-{job}.{below}", os.O_WRONLY | os.O_CREAT, 0o666))
        flush_directories([os.fsencode(hidden)])
        for entry in entries_of(hidden):
            if (lower := entry.removeprefix(f"shut-{job}.")).isdecimal() and int(lower) < below:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{hidden}/{entry}")

    def _forget_stale_marks(self) -> None:
        """Job ids come round again, and two clusters may share a DEST."""
        hidden = self.attempt.hidden
        marks = [entry for entry in entries_of(hidden) if self.attempt.is_shut_out([entry])]
        if marks and (self._active or {}).get(self._job) == self._restarts:
            for mark in marks:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{hidden}/{mark}")

    @functools.cached_property
    def _active(self) -> dict[str, int] | None:
        try:
            return {job: of.restarts for job, of in queue.active_jobs(os.getuid(), client_env(), 20).items()}
        except ScratchError:
            return None

    def _has_ended(self, name: str) -> bool:
        """In any doubt, it has not."""
        job, restarts = job_of(name), int(name.split(".")[1])
        directory, ours = f"{self.attempt.hidden}/run-{name}", identity()
        try:
            with open(f"{directory}/claim") as file:
                owner = json.load(file)
            is_here = owner["host"] == ours["host"]
            is_alive = is_here and identity(int(owner["pid"]))["started"] == owner["started"]
            if owner["format"] > rows.FORMAT or ("" != owner["cluster"] != ours["cluster"] != ""):
                return False
        except (OSError, ValueError, KeyError, TypeError):  # It is being written, or never was.
            is_here, is_alive = True, not _is_older(directory, 600)
        if job == _LOCAL or (job, restarts) == (self._job, self._restarts):
            return is_here and not is_alive
        if job == self._job:
            return restarts < self._restarts
        return self._active is not None and not 0 <= self._active.get(job, -1) <= restarts

    def _clear(self, name: str, stays: bool) -> None:
        """An empty directory that stays tells a later --resume that the run did not end in good order."""
        directory = f"{self.attempt.hidden}/ended-{name}"
        for path in [f"{directory}/{child}" for child in entries_of(directory)] if stays else [directory]:
            with contextlib.suppress(OSError):
                apply.remove_tree(path)

    def _remove_temporaries(self, ended: list[str]) -> None:
        """A rescue that is writing one at this moment fails, and is tried again."""
        for entry in os.listdir(self.attempt.hidden):
            if entry.endswith(".tmp") and (found := _ENTRY.match(entry)) and found[2] in ended:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.attempt.hidden}/{entry}")

    def _settle_rescues(self, ended: list[str]) -> None:
        for found in rescued.headings(self.attempt.hidden, entries_of(self.attempt.hidden)):
            self.accounted.add(tag(name := found[0].attempt.name))
            if name in ended and self._settle(found):
                self._retire(found)
        self.notices += [
            f"job {job_of(name)} ended without a final save, and no rescue of it has come yet"
            for name in self._unclean
            if tag(name) not in self.accounted
        ]

    def _settle(self, found: list[rescued.Heading]) -> bool:
        """Applies one run's rescues if they count as a save. False if they do not, but may yet."""
        theirs, name, hidden = found[0].attempt, found[0].attempt.name, self.attempt.hidden
        records = record.paths_in(hidden, entries_of(hidden))
        summaries = [record.summary(path) for path in records]
        whole = {each.node for each in found if each.is_whole}
        lacking = [node for node in theirs.nodes if node not in whole]
        has_changes = any(each.has_changes for each in found)
        if _is_overtaken(theirs, summaries) or not (has_changes or lacking):
            return True
        promotion = rescued.Promotion(found, self.attempt, self._meter)
        is_all_there_is = not any(each.has_commit for each in summaries)
        if is_all_there_is or (not lacking and promotion.is_intact()):
            self._tell_of_promotion(name, lacking, promotion.run(records))
            return True
        self._pending += [name, tag(name)]
        if has_changes:
            self.notices.append(_unused(name, lacking, found))
        elif name in self._unclean:
            self._unclean.remove(name)
        return False

    def _tell_of_promotion(self, name: str, lacking: list[str], outcome: apply.Applied) -> None:
        job = job_of(name)
        if lacking:
            self.notices.append(
                f"job {job} made no whole save, so this takes what was rescued, "
                f"which may be incomplete for {hostlist.fold(lacking)}"
            )
        if outcome.conflicts or outcome.blocked:
            why = outcome.blocked or f"{outcome.conflicts} has been written since"
            self.notices.append(f"some of what was rescued of job {job} stays in rescued-{tag(name)}: {why}")

    def _retire(self, found: list[rescued.Heading]) -> None:
        """Removes the lists of rescues that have been settled."""
        hidden = self.attempt.hidden
        theirs, name = found[0].attempt.found_in(hidden), found[0].attempt.name
        directories = map(theirs.rescue_directory, theirs.nodes)
        self._settled[name] = len(found) < len(theirs.nodes) or any(map(os.path.exists, directories))
        if len(found) == len(theirs.nodes):  # The job has ended on every node, so no more can come of it.
            if name in self._unclean:
                self._unclean.remove(name)
            if not self._is_ours(name) and tag(name).endswith(".0"):
                with contextlib.suppress(OSError):
                    os.unlink(f"{hidden}/shut-{job_of(name)}.1")
        for each in found:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{hidden}/rescue-{name}@{each.node}")

    def _inherit_records(self, heirs: list[str], running: list[str]) -> None:
        attempt = self.attempt
        theirs = [path for name in heirs if os.path.exists(path := f"{attempt.hidden}/record-{name}")]
        others = [f"{attempt.hidden}/record-{name}" for name in running if attempt.policy.resumes]
        table, facts = record.merged(theirs, others)
        over = {label for name, stays in self._settled.items() if not stays for label in (name, tag(name))}
        left = [label for name, stays in self._settled.items() if stays for label in (name, tag(name))]
        overtaken = record.union((label for label in facts.overtaken if label not in over), left)
        pending = record.union((label for label in facts.pending if label not in over), attempt.supersedes)
        record.write(attempt.record, table, facts._replace(overtaken=overtaken, pending=pending))
        flush_directories([os.fsencode(attempt.hidden)])
        for path in theirs:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _is_overtaken(theirs: Attempt, summaries: list[record.Summary]) -> bool:
    """Whether a later run has saved since. The other tasks of an array have files of their own."""
    job, _, array, _ = theirs.name.split(".")
    later = (each.saved_by.split(".") for each in summaries if each.began > theirs.began)
    if any(other[0] == job or not other[2] == array != "0" for other in later):
        return True
    return not theirs.policy.keeps_record or any(theirs.name in each.overtaken for each in summaries)


def _unused(name: str, lacking: list[str], found: list[rescued.Heading]) -> str:
    crashed = [each.node for each in found if not each.is_whole]
    why = "some of it has been deleted"
    if crashed:
        why = f"{hostlist.fold(crashed)} crashed or could not read everything"
    elif lacking:
        why = f"nothing has come from {hostlist.fold(lacking)}"
    return f"this takes the last whole save, and not what is in rescued-{tag(name)}: {why}"


def _is_older(path: str, seconds: float) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime < time.time() - seconds
    return False


def _umask() -> int:
    """os.umask cannot read it without changing it for every thread."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
