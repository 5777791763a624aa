"""The start of an attempt at DEST: it finishes what earlier ones left, and shuts them out."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import paths
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files.reader import SECOND
from slurm_scratch.staging.save import age, commit, migrate, rescue, spool, state, waiting
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.attempt import (
    LOCAL,
    Attempt,
    are_siblings,
    cannot_write,
    discard,
    entries_of,
    hidden_directory,
    is_shut_out,
    job_of,
    owned,
    remove_tree,
    restarts_of,
    shut_out,
    tag,
)
from slurm_scratch.staging.save.dest import Dest
from slurm_scratch.staging.save.formats import StateHeader, Terms
from slurm_scratch.staging.save.others import Others, is_older
from slurm_scratch.staging.save.plan import Blocked
from slurm_scratch.staging.save.probe import probe

# Seconds after which a rescue that has not come is given up.
_NEVER_CAME = 30 * 86400


class _LastCut(NamedTuple):
    attempt: str
    # The number of that attempt's cut which DEST holds.
    cut: int


def _number(env: Mapping[str, str], name: str) -> str:
    return value if re.fullmatch(r"[0-9]{1,10}", value := env.get(name, "")) else "0"


class Claim:
    """Call `begin`, then `catch_up` with the claims of all of a run's outputs, then `conclude`."""

    def __init__(
        self, terms: Terms, meter: Meter, env: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        self._meter, self._say, self._job = meter, say, env.get("SLURM_JOB_ID") or LOCAL
        self._others, self._restarts = Others(), int(_number(env, "SLURM_RESTART_COUNT"))
        # A job that a requeued one has submitted inherits its count.
        if self._restarts and (own := self._others.restarts(self._job)) is not None:
            self._restarts = min(self._restarts, own)
        name = f"{self._job}.{self._restarts}.{_number(env, 'SLURM_ARRAY_JOB_ID')}.{os.urandom(5).hex()}"
        if is_archive := _is_archive(terms):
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
            if name != attempt.name and self._others.has_ended(name, directory, attempt.name):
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

    def _await_rescues(self) -> None:
        hidden = self.attempt.hidden
        for name in owned(hidden, "run", "ended"):
            if tag(name) == tag(self.attempt.name) or are_siblings(name, self.attempt.name):
                continue
            if not os.path.isdir(f"{hidden}/run-{name}") or self._others.may_be_ending(job_of(name)):
                waiting.for_rescue(hidden, name, self._meter, self._say)

    def _finish_rescues(self, name: str, directory: str) -> None:
        """Commits an ended attempt's rescues. If some are missing, `conclude` may overtake that attempt."""
        attempt = self.attempt
        is_awaited = _is_awaited(directory)
        if not self._reads_dest:
            if not is_awaited:
                discard(directory)
            elif is_older(directory, _NEVER_CAME):
                shut_out(attempt.hidden, name)
                discard(directory)
            return
        try:
            # The second call finishes a commit that a node has made during the first.
            outcome = rescue.finish(directory, self._meter) or rescue.finish(directory, self._meter)
            if not outcome and os.path.isdir(directory) and not are_siblings(name, self.attempt.name):
                outcome = self._judge_unsound(name, rescue.Parts(directory, self._meter), is_awaited)
        except Blocked as error:
            raise ScratchError(
                f"what was rescued of job {job_of(name)} cannot take its names: {error}",
                f"{error.hint}; or, to go on without them, move rescued-{tag(name)} out of {attempt.root}",
            ) from None
        except FileNotFoundError:
            if os.path.isdir(directory):  # Otherwise a node has just finished it.
                raise
            return
        if not outcome:
            return
        if why := outcome.blocked or (outcome.conflicts and f"{outcome.conflicts} has been written since"):
            stays = f"some of what was rescued of job {job_of(name)} stays in rescued-{tag(name)}"
            self.notices.append(f"{stays}: {why}")
        if job_of(name) != self._job and not restarts_of(name):
            with contextlib.suppress(OSError):
                os.unlink(f"{attempt.hidden}/shut-{job_of(name)}.1")

    def _judge_unsound(self, name: str, parts: rescue.Parts, is_awaited: bool) -> Applied | None:
        """Rescues with a gap are never taken. Those of a crash are, if DEST has no whole save."""
        job, theirs = job_of(name), parts.attempt
        if not theirs or not parts.has_changes():
            if is_awaited and not theirs:
                self.notices.append(f"job {job} ended without a final save, and no rescue of it has come")
            return None
        is_saved = os.path.isfile(theirs.terms.dest) if theirs.terms.is_archive else state.has_commit(theirs)
        is_saved |= any(header.is_whole for header in state.headers(theirs.hidden).values())
        rescued = f"what is in rescued-{tag(name)}"
        if theirs.terms.is_here or is_saved:
            self.notices.append(f"this takes the last whole save, and not {rescued}: {parts.fault()}")
            return None
        if gap := parts.gap():
            self.notices.append(f"job {job} made no whole save, so this starts without {rescued}: {gap}")
            return None
        if crash := parts.crash():
            self.notices.append(
                f"job {job} made no whole save, so this takes what was rescued; "
                f"{crash}, and may have lost its last writes"
            )
        return parts.commit()

    def cuts(self) -> dict[str, _LastCut]:
        """The last cut of each run that has a state here."""
        headers = state.headers(self.attempt.hidden)
        return {header.run: _LastCut(name, header.cut) for name, header in headers.items() if header.run}

    def catch_up(self, others: Sequence["Claim"]) -> None:
        """If another output of an earlier run holds a later cut, this one must take that too."""
        hidden, running = self.attempt.hidden, owned(self.attempt.hidden, "run")
        for run, (name, own) in self.cuts().items():
            ahead = max(others, key=lambda other: other.cuts().get(run, _LastCut("", 0)).cut)
            if (cut := ahead.cuts()[run].cut) == own or name in running:
                continue
            for generation in commit.generations(owned(hidden, "ended", "overtaken").get(name, "")):
                with contextlib.suppress(FileNotFoundError):
                    if spool.read_header(f"{generation}/state", StateHeader).cut == cut:
                        commit.seal(generation)
                        commit.finish_pending(os.path.dirname(generation), self._meter)
            if self.cuts()[run].cut != cut:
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
            self.attempt = state.inherit(self.attempt)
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
        """Shuts out the attempts whose rescues would undo what COMMAND is about to build on, or to write."""
        hidden, overtaken = self.attempt.hidden, []
        for name, directory in owned(hidden, "ended", "overtaken").items():
            is_earlier_attempt = job_of(name) == self._job and restarts_of(name) < self._restarts
            if not is_earlier_attempt and (not self._reads_dest or are_siblings(name, self.attempt.name)):
                continue
            if tag(name) != tag(self.attempt.name):
                shut_out(hidden, name)
            if not _is_awaited(directory):
                discard(directory)
                continue
            with contextlib.suppress(FileNotFoundError):
                os.rename(directory, f"{hidden}/overtaken-{name}")
            commit.finish_pending(f"{hidden}/overtaken-{name}", self._meter)
            overtaken.append(name)
        self.attempt = self.attempt.having(overtakes=tuple(overtaken))

    def _forget_stale_marks(self) -> None:
        """Job ids come round again, and two clusters may share a DEST."""
        hidden = self.attempt.hidden
        marks = [entry for entry in entries_of(hidden) if is_shut_out(self.attempt.name, [entry])]
        if marks and self._others.restarts(self._job) == self._restarts:
            for mark in marks:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{hidden}/{mark}")


def _is_awaited(directory: str) -> bool:
    """Whether an attempt's rescue is due, or has come."""
    return bool(waiting.due(directory) or rescue.nodes_with_parts(directory))


def _is_archive(terms: Terms) -> bool:
    if terms.is_here or not terms.dest.lower().endswith(paths.ARCHIVES):
        return False
    return not any(os.path.isdir(paths.on_node(terms.dest, node)) for node in terms.nodes)


def _followed(terms: Terms) -> str:
    """An archive's DEST, with a symlink followed. A rename would replace the link, and not its target."""
    own = (paths.on_node(terms.dest, node) for node in terms.nodes)
    if not (link := next(filter(os.path.islink, own), "")):
        return terms.dest
    real, ending = os.path.realpath(link), next(filter(terms.dest.lower().endswith, paths.ARCHIVES))
    if link != terms.dest or not real.lower().endswith(ending):
        raise ScratchError(f"{link} is a symlink to {real}", "give the archive's own path as DEST")
    return real


def _umask() -> int:
    """os.umask cannot read it without changing it for every thread."""
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
