"""The start of an attempt at DEST: it finishes what earlier ones left, and shuts them out."""

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.slurm import hostlist, queue
from slurm_scratch.slurm.job import client_env
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.reader import SECOND
from slurm_scratch.staging.save import age, commit, migrate, rescue, spool, state, waiting
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.attempt import (
    LOCAL,
    Attempt,
    array_of,
    cannot_write,
    discard,
    entries_of,
    hidden_directory,
    identity,
    is_shut_out,
    job_of,
    owned,
    remove_tree,
    restarts_of,
    shut_out,
    tag,
)
from slurm_scratch.staging.save.dest import Dest, flush_one
from slurm_scratch.staging.save.formats import FORMAT, Listed, StateHeader, Terms
from slurm_scratch.staging.save.plan import Blocked
from slurm_scratch.staging.save.probe import probe

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.zst")
# Seconds after which a claim that cannot be read, and a rescue that has not come, are given up.
_UNWRITTEN, _NEVER_CAME = 600, 30 * 86400


def _number(env: Mapping[str, str], name: str) -> str:
    return value if re.fullmatch(r"[0-9]{1,10}", value := env.get(name, "")) else "0"


class Claim:
    """Call `begin`, then `catch_up` with the claims of all of a run's outputs, then `conclude`."""

    def __init__(
        self, terms: Terms, meter: Meter, env: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        self._meter, self._say, self._job = meter, say, env.get("SLURM_JOB_ID") or LOCAL
        self._restarts = int(_number(env, "SLURM_RESTART_COUNT"))
        # A job that a requeued one has submitted inherits its count.
        if self._restarts and (own := (self._active or {}).get(self._job)):
            self._restarts = min(self._restarts, own.restarts)
        name = f"{self._job}.{self._restarts}.{_number(env, 'SLURM_ARRAY_JOB_ID')}.{os.urandom(5).hex()}"
        is_archive = terms.dest.lower().endswith(ARCHIVES) and not terms.is_here
        is_archive = is_archive and not any(
            os.path.isdir(paths.on_node(terms.dest, node)) for node in terms.nodes
        )
        if is_archive:
            terms = replace(terms, dest=_followed(terms))
        terms = replace(terms, name=name, labels=terms.nodes, umask=_umask(), is_archive=is_archive)
        self.attempt = Attempt(terms, hidden_directory(terms.dest, is_archive))
        # Whether COMMAND is given what DEST holds, and so must wait until that is all there.
        self._reads_dest = terms.resumes or terms.is_here
        # A symlink to a directory in DEST, and what a user who is resuming should know.
        self.link, self.notices = "", list[str]()
        meter.file = self.attempt.root

    def guarded(self, *steps: Callable[[], None]) -> None:
        try:
            for step in steps:
                step()
        except OSError as error:
            raise cannot_write(self.attempt.root, error) from None

    def begin(self) -> None:
        attempt = self.attempt
        os.makedirs(attempt.root, exist_ok=True)
        # What another user's jobs keep is theirs, and we neither trust it nor need to write in it.
        if os.stat(attempt.root).st_uid != os.geteuid():
            self.attempt = attempt = Attempt(attempt.terms, f"{attempt.hidden}-{os.geteuid()}")
        attempt.make_directory()
        self.attempt = probe(attempt)
        if self._restarts:
            shut_out(attempt.hidden, f"{self._job}.{self._restarts - 1}")
        self._forget_stale_marks()
        attempt.check()
        for name, directory in owned(attempt.hidden, "run").items():
            if name != attempt.name and self._has_ended(name):
                commit.take_away(attempt.hidden, name, self._meter)
            elif self._reads_dest:
                commit.finish_pending(directory, self._meter, removes=False)
        for directory in owned(attempt.hidden, "ended", "overtaken").values():
            commit.finish_pending(directory, self._meter)
        if self._reads_dest:
            migrate.records(self.attempt)
            self._await_rescues()
        for name, directory in owned(attempt.hidden, "ended", "overtaken").items():
            self._finish_rescues(name, directory)

    @functools.cached_property
    def _active(self) -> dict[str, queue.Started] | None:
        try:
            return queue.active_jobs(os.getuid(), client_env(), timeout=20)
        except ScratchError:
            return None

    def _has_ended(self, name: str) -> bool:
        """In any doubt, it has not."""
        job, restarts, ours = job_of(name), restarts_of(name), identity()
        directory = f"{self.attempt.hidden}/run-{name}"
        try:
            with open(f"{directory}/claim") as file:
                owner = json.load(file)
            if owner["format"] > FORMAT or ("" != owner["cluster"] != ours["cluster"] != ""):
                return False
            if owner["host"] == ours["host"]:
                is_dead = identity(int(owner["pid"]))["started"] != str(owner["started"])
            else:
                is_another_boot = owner["host"].split()[0] != ours["host"].split()[0]
                is_dead = bool(is_another_boot and owner.get("machine", ours["machine"]) == ours["machine"])
        except (OSError, ValueError, KeyError, TypeError):  # It is being written, or never was.
            is_dead = _is_older(directory, _UNWRITTEN)
        if job == LOCAL or (job, restarts) == (self._job, self._restarts):
            return is_dead
        if job == self._job:
            return restarts < self._restarts
        return self._active is not None and (job not in self._active or self._active[job].restarts > restarts)

    def _is_sibling(self, name: str) -> bool:
        """The other tasks of an array have files of their own."""
        return job_of(name) != self._job and array_of(name) == array_of(self.attempt.name) != 0

    def _may_be_ending(self, job: str) -> bool:
        if job == LOCAL:
            return False
        return self._active is None or (job in self._active and self._active[job].is_ending)

    def _await_rescues(self) -> None:
        hidden = self.attempt.hidden
        for name in owned(hidden, "run", "ended"):
            if tag(name) == tag(self.attempt.name) or self._is_sibling(name):
                continue
            if not os.path.isdir(f"{hidden}/run-{name}") or self._may_be_ending(job_of(name)):
                waiting.for_rescue(hidden, name, self._meter, self._say)

    def _finish_rescues(self, name: str, directory: str) -> None:
        """Of an attempt that has ended. If they are not all there, it is for `conclude` to overtake it."""
        attempt = self.attempt
        is_awaited = waiting.due(directory) or rescue.nodes_with_parts(directory)
        if not self._reads_dest:
            if not is_awaited or _is_older(directory, _NEVER_CAME):
                discard(directory)
            return
        try:
            outcome = rescue.finish(directory, self._meter)
            if not outcome and os.path.isdir(directory) and not self._is_sibling(name):
                outcome = self._take_what_there_is(
                    name, rescue.Parts(directory, self._meter), bool(is_awaited)
                )
        except Blocked as error:
            raise ScratchError(
                f"what was rescued of job {job_of(name)} cannot take its names: {error}",
                f"{error.hint}; or, to go on without them, move rescued-{tag(name)} out of {attempt.root}",
            ) from None
        if outcome and (
            why := outcome.blocked or (outcome.conflicts and f"{outcome.conflicts} has been written since")
        ):
            self.notices.append(
                f"some of what was rescued of job {job_of(name)} stays in rescued-{tag(name)}: {why}"
            )
        with contextlib.suppress(OSError):
            if outcome and job_of(name) != self._job and not restarts_of(name):
                os.unlink(f"{attempt.hidden}/shut-{job_of(name)}.1")

    def _take_what_there_is(self, name: str, parts: rescue.Parts, is_awaited: bool) -> Applied | None:
        job, theirs = job_of(name), parts.attempt
        if not theirs or not parts.has_changes():
            if is_awaited and not theirs:
                self.notices.append(f"job {job} ended without a final save, and no rescue of it has come")
            return None
        is_saved = os.path.isfile(theirs.terms.dest) if theirs.terms.is_archive else state.has_commit(theirs)
        is_saved |= any(header.is_whole for header in state.headers(theirs.hidden).values())
        if theirs.terms.is_here or is_saved:
            self.notices.append(
                f"this takes the last whole save, and not what is in rescued-{tag(name)}: {parts.fault()}"
            )
            return None
        if lacking := hostlist.fold(parts.lacking()):
            self.notices.append(
                f"job {job} made no whole save, so this takes what was rescued, "
                f"which may be incomplete for {lacking}"
            )
            shut_out(theirs.hidden, name)
        parts.commit(is_partial=True)
        return None

    def cuts(self) -> dict[str, tuple[str, int]]:
        """For each run that has a state here: its attempt, and the cut that DEST holds."""
        return {
            header.run: (name, header.cut)
            for name, header in state.headers(self.attempt.hidden).items()
            if header.run
        }

    def catch_up(self, others: Sequence["Claim"]) -> None:
        """If another output of an earlier run holds a later cut, this one must take that too."""
        hidden, running = self.attempt.hidden, owned(self.attempt.hidden, "run")
        for run, (name, own) in self.cuts().items():
            ahead = max(others, key=lambda other: other.cuts().get(run, ("", 0))[1])
            if (cut := ahead.cuts()[run][1]) == own or name in running:
                continue
            for generation in commit.generations(owned(hidden, "ended", "overtaken").get(name, "")):
                with contextlib.suppress(FileNotFoundError):
                    if spool.read_header(f"{generation}/state", StateHeader).cut == cut:
                        commit.seal(generation)
                        commit.finish_pending(os.path.dirname(generation), self._meter)
            if self.cuts()[run][1] != cut:
                raise ScratchError(
                    f"{self.attempt.root} holds an earlier moment of job {job_of(name)} "
                    f"than {ahead.attempt.root}",
                    f"try again once that job has been rescued; "
                    f"to resume from both anyway, delete {hidden}/state-{name}",
                )

    def conclude(self) -> None:
        attempt, hidden = self.attempt, self.attempt.hidden
        if self._reads_dest and not attempt.terms.is_archive:
            migrate.loose_rescues(attempt)
        self._overtake()
        if attempt.terms.resumes:
            self._inherit_states()
        elif state.is_kept(attempt):
            spool.write(state.path_of(attempt), state.header(attempt))
        entries, running = os.listdir(hidden), tuple(owned(hidden, "run"))
        for entry in entries:
            is_stale = entry.endswith(".tmp") and not entry.partition("-")[2].startswith(running)
            if is_stale or entry.startswith("gone-"):
                with contextlib.suppress(OSError):
                    remove_tree(f"{hidden}/{entry}")
        if attempt.is_run and not (attempt.terms.is_here or attempt.terms.is_archive):
            self.link = age.note_directories(Dest(self.attempt))
        with contextlib.suppress(OSError):
            os.utime(attempt.directory)
        began = os.stat(attempt.directory).st_ctime_ns
        self.attempt = self.attempt.having(began=began)
        if attempt.is_run and not began % SECOND:  # So that an edit from now on has a later time.
            time.sleep(1)

    def _overtake(self) -> None:
        """Those whose rescues would undo what COMMAND is about to build on, or to write."""
        hidden, overtaken = self.attempt.hidden, []
        for name, directory in owned(hidden, "ended", "overtaken").items():
            is_earlier_attempt = job_of(name) == self._job and restarts_of(name) < self._restarts
            if not is_earlier_attempt and (not self._reads_dest or self._is_sibling(name)):
                continue
            if tag(name) != tag(self.attempt.name):
                shut_out(hidden, name)
            if not (waiting.due(directory) or rescue.nodes_with_parts(directory)):
                discard(directory)
                continue
            with contextlib.suppress(FileNotFoundError):
                os.rename(directory, f"{hidden}/overtaken-{name}")
            commit.finish_pending(f"{hidden}/overtaken-{name}", self._meter)
            overtaken.append(name)
        self.attempt = self.attempt.having(overtakes=tuple(overtaken))

    def _inherit_states(self) -> None:
        attempt, hidden = self.attempt, self.attempt.hidden
        headers = state.headers(hidden)
        latest = next(reversed(headers.values()), StateHeader("", ()))
        dest = Dest(attempt)

        def is_there(row: Listed) -> bool:
            return (
                os.path.exists(attempt.terms.dest) if attempt.terms.is_archive else bool(dest.stat(row.name))
            )

        listed = (
            row
            for name, header in headers.items()
            for row in state.rows(f"{hidden}/state-{name}")
            if (header.labels == latest.labels or not row.path)
            and (not (row.path or row.removed) or is_there(row))
        )
        rows = state.merged(listed)
        saved = [label for label in latest.labels if os.path.exists(paths.on_node(attempt.terms.dest, label))]
        if (paths.NODE in attempt.terms.dest and saved) or any(row.path for row in rows):
            if len(latest.labels) != len(attempt.terms.nodes):
                raise ScratchError(
                    f"{attempt.root} holds files of each of {len(latest.labels)} nodes, "
                    f"but this job has {len(attempt.terms.nodes)}",
                    f"ask for --nodes={len(latest.labels)}, or give another DEST",
                )
            self.attempt = attempt = attempt.having(labels=latest.labels)
        is_whole = any(header.is_whole for header in headers.values())
        own = StateHeader(attempt.terms.run, attempt.terms.labels, 0, latest.saved_at, is_whole)
        spool.write(state.path_of(attempt), own, rows)
        flush_one(hidden)
        for name in headers.keys() - owned(hidden, "run", "ended").keys():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{hidden}/state-{name}")

    def _forget_stale_marks(self) -> None:
        """Job ids come round again, and two clusters may share a DEST."""
        hidden = self.attempt.hidden
        marks = [entry for entry in entries_of(hidden) if is_shut_out(self.attempt.name, [entry])]
        if marks and (own := (self._active or {}).get(self._job)) and own.restarts == self._restarts:
            for mark in marks:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{hidden}/{mark}")


def _followed(terms: Terms) -> str:
    """An archive's DEST. A rename would replace a symlink, and leave what that leads to as it was."""
    own = (paths.on_node(terms.dest, node) for node in terms.nodes)
    if not (link := next(filter(os.path.islink, own), "")):
        return terms.dest
    real, ending = os.path.realpath(link), next(filter(terms.dest.lower().endswith, ARCHIVES))
    if link != terms.dest or not real.lower().endswith(ending):
        raise ScratchError(f"{link} is a symlink to {real}", "give the archive's own path as DEST")
    return real


def _is_older(path: str, seconds: float) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime < time.time() - seconds
    return False


def _umask() -> int:
    """os.umask cannot read it without changing it for every thread."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
