"""A node's side of a save. Each output has a channel, and so a worker, of its own."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Iterable, Mapping

from slurm_scratch import layout, sharing, usage
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import fresh
from slurm_scratch.staging.files.manifest import FILE
from slurm_scratch.staging.save import commit, names, pins, rescue, spool, synced, waiting
from slurm_scratch.staging.save.apply import Applied
from slurm_scratch.staging.save.archives import ours
from slurm_scratch.staging.save.archives.packing import Holdings, Packing, is_own
from slurm_scratch.staging.save.attempt import (
    Attempt,
    cannot_write,
    holds_results,
    make_root,
    mount_point,
    owned,
)
from slurm_scratch.staging.save.cut import Cut, Finding, Look
from slurm_scratch.staging.save.dest import Dest, is_full
from slurm_scratch.staging.save.formats import NO_MODE, Action, Change, Ending, Origin, PartHeader
from slurm_scratch.staging.save.index import Index, Outcome, is_inherited
from slurm_scratch.staging.save.listing import Listing
from slurm_scratch.staging.save.plan import Blocked
from slurm_scratch.staging.save.rescue import Rescued
from slurm_scratch.staging.save.review import Review, lacking
from slurm_scratch.staging.save.spec import OutputSpec
from slurm_scratch.staging.save.spool import Spool
from slurm_scratch.staging.save.stage import Stage
from slurm_scratch.staging.save.upload import Upload, Uploaded

_FILES_IN_ANSWER = 256


class Saver(Worker):
    spec: OutputSpec
    attempt: Attempt
    index: Index
    cut: Cut
    # Where DEST's filesystem is mounted on this node.
    mount: str

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self.changes, self._whole = Spool(Change), set[bytes]()
        self.sees_dest, self._unseen = True, ""
        # A call that the caller has given up may still be running when this node saves alone.
        self._busy = threading.RLock()

    def open(self, spec: OutputSpec, attempt: Attempt, moved: Mapping[str, str] | None = None) -> None:
        """`moved` maps each name that a parked directory had to its place."""
        if moved is None:
            sharing.refuse_shared(spec.scratch)
        self.spec, self.attempt, self.place = spec, attempt, attempt.terms.nodes.index(self.node.name)
        self.index = Index(spec, attempt, self.node.name)
        self.index.begin_command()
        self.cut, self.moved = Cut(spec, self.index, moved), moved
        self.cut.pins_all, self._keeps_older, self._is_void = attempt.terms.is_archive, False, False

    def attach(self, attempt: Attempt, is_own_process: bool) -> bool:
        """Whether this node sees the DEST that the caller does."""
        self.attempt = attempt
        if is_own_process:
            os.umask(attempt.terms.umask)
            pins.raise_file_limit()
        self.sees_dest = self.sees(f"{attempt.directory}/claim")
        self.mount = mount_point(attempt.root)
        return self.sees_dest

    def sees(self, path: str) -> bool:
        if not os.path.lexists(path):
            fresh.refresh_way_to(path)
        return os.path.lexists(path)

    def is_idle(self) -> bool:
        with self._busy:
            return self.cut.is_idle()

    def look(self, is_final: bool, is_new_pass: bool = True) -> Look:
        with self._busy:
            if is_new_pass:
                self.index.reload()
                self.cut.begin_pass()
            self._synced = synced.of_last_sync(self.spec.scratch)
            found = self.cut.look(self.node.meter, is_final)
            if is_final:
                self.cut.seize()
        self._files = self.cut.present()
        return found

    def seize(self, is_paused: bool) -> Finding:
        with self._busy:
            return self.cut.seize(is_paused)

    def confirm(self) -> Finding:
        with self._busy:
            return self.cut.confirm()

    def unpin(self) -> None:
        self.cut.release()

    def more_files(self) -> list[tuple[str, int]]:
        """The path and size of the next few files that `look` found."""
        files = (each.entry for each in self._files if each.entry.kind == FILE)
        some = itertools.islice(files, _FILES_IN_ANSWER)
        return [(self.cut.listing.describe(entry.path), entry.size) for entry in some]

    def check_not_lost(self) -> None:
        """Raises if this node lacks PATH because what the job wrote here has gone."""
        scratch, hint = self.spec.scratch, "what the other nodes hold has been saved"
        # LOCAL_SCRATCH may name the user's directory.
        marks = (f"{scratch}/{job}/{layout.REBOOTED}" for job in (".", os.getenv("SLURM_JOB_ID")))
        if any(map(os.path.exists, marks)):
            raise ScratchError("it has rebooted since the job began, and lost the job's files", hint)
        if os.path.dirname(os.path.dirname(scratch)) in self.spec.swept and not os.path.isdir(scratch):
            raise ScratchError(f"{scratch} has gone, as it does if the node reboots", hint)

    def review(self, verifies: bool, is_new_dest: bool, is_rescue: bool = False) -> bool:
        """Whether this node has anything to commit."""
        with self._busy:
            if self.attempt.terms.is_archive:
                holdings = Holdings(self.cut, self.index, self.attempt)
                self.changes = holdings.changes
                self._keeps_older, self._is_void = holdings.keeps_older, holdings.is_void
                return holdings.has_changes
            review = Review(
                self.cut,
                Dest(self.attempt),
                self.node.meter,
                verifies=verifies,
                is_new_dest=is_new_dest or (bool(self.index.rows) and self._is_dest_emptied()),
                is_rescue=is_rescue,
            )
            self.changes, self._whole = review.run(), review.whole
            if self.attempt.terms.lists_results and not self._unseen:
                self._unseen = review.unseen(self.changes, self.index.rows)
            if review.has_news and not (review.has_changes or is_rescue):
                self.index.settle(self.changes, Outcome())
            return review.has_changes or self.cut.new_mode is not None or bool(self.cut.listing.problems)

    def _is_dest_emptied(self) -> bool:
        """A file that someone has deleted from DEST is not put back, unless all have gone."""
        return not holds_results(self.attempt.dest_of(self.node.name))

    def bids(self, undigested: list[bytes]) -> list[bytes]:
        """This node's packed bids. `undigested` has the packed paths of the files that need a digest."""
        if undigested:
            paths, dest = spool.unpack(bytes, undigested), Dest(self.attempt) if self.sees_dest else None
            self.changes = Spool(Change, names.with_digests(self.changes, paths, self.cut.digest, dest))
        else:
            self._mark_synced()
        endings = names.alias_endings(self.attempt.terms.labels)
        inherited = (row.entry.path for row in self.index.rows if row.origin is Origin.FROM_DEST)
        taken = [path for path in inherited if path.endswith(endings)]
        return list(Spool(names.Bid, names.bids(self.changes, self.index.prefix, taken)).packed())

    def _mark_synced(self) -> None:
        if self._synced and not self.index.prefix:
            self.changes = Spool(Change, synced.marked(self.changes, self._synced, self.cut, self.index))

    def obey(self, rulings: dict[str, list[bytes]]) -> None:
        if own := rulings.get(self.node.name):
            self.changes = Spool(
                Change, names.ruled(self.changes, spool.unpack(names.Ruling, own), self.index.prefix)
            )

    def upload(self, generation: str, may_append: bool, seconds: float | None = None) -> Uploaded:
        """Uploads this node's files, and then its part. After `seconds`, no more files are begun."""
        with self._busy:
            if not self.sees(generation):
                raise ScratchError(f"{self.attempt.root} is no longer the directory that it was")
            if self.attempt.terms.is_archive:
                uploaded, due = self._pack(generation)
            else:
                uploaded, due = self._upload_tree(generation, may_append, seconds or math.inf)
            if not uploaded.is_dest_full:
                self.cut.release()
            header = PartHeader(self.node.name, self.cut.new_mode, mode_before=self.index.mode or NO_MODE)
            try:
                if due is not None:
                    spool.write(f"{generation}/part-{self.node.name}", header, due, durable=False)
            except OSError as error:
                return uploaded._replace(
                    unwritable=uploaded.unwritable or str(cannot_write(self.attempt.root, error)),
                    is_dest_full=uploaded.is_dest_full or is_full(error),
                    has_part=False,
                )
            usage.count(saved=uploaded.bytes)
            return uploaded

    def _upload_tree(
        self, generation: str, may_append: bool, seconds: float
    ) -> tuple[Uploaded, Spool[Change]]:
        """Also returns the changes that the plan must know of."""
        dest = Dest(self.attempt)
        stage = Stage(os.fsencode(f"{generation}/tree"), dest)
        upload = Upload(self.cut, dest, stage, self.place, self._whole, self.node.meter)
        upload.may_append &= may_append
        self._part, uploaded = upload.run(self.changes, seconds)
        due = self._part
        if any(change.action is Action.KEEP for change in due):
            due = Spool(Change, (change for change in due if change.action is not Action.KEEP))
        self._has_news = bool(due) or any(not change.was for change in self._part)
        return uploaded._replace(unseen=self._unseen), due

    def _pack(self, generation: str) -> tuple[Uploaded, Spool[Change] | None]:
        """Also returns the changes that have been given another name, if the pack is to join others."""
        packing = Packing(self.cut, Dest(self.attempt), self.place, self.node.meter)
        self._part, uploaded = packing.upload(generation, self.changes)
        self._has_news, renamed = True, None
        if self.attempt.joins_packs:
            renamed = Spool(Change, (change for change in self._part if change.name != change.entry.path))
        return uploaded._replace(keeps_older=self._keeps_older, is_void=self._is_void), renamed

    def expect_commit(self) -> None:
        with self._busy:
            if self._has_news:
                self.index.doubt(self._part)
                if error := self.index.unwritten:
                    raise cannot_write(self.spec.scratch, error)

    def accept(self, outcome: Outcome) -> None:
        """Updates the index, once the commit has been applied."""
        with self._busy:
            if self._has_news or self.cut.new_mode is not None:
                self.index.mode = self.cut.new_mode or self.index.mode
                self.index.settle(self._part, outcome)
            if self._keeps_older and self.cut.listing.is_empty and not outcome.aside:
                self.index.replace(itertools.filterfalse(is_own, self.index.rows))

    def rescue(self, ending: Ending, has_crashed: bool = False) -> Rescued:
        """Uploads this node's part alone, and commits the parts of all nodes if it is the last."""
        attempt, meter, name = self.attempt, self.node.meter, self.node.name
        with self._busy:
            fresh.refresh_way_to(attempt.hidden)
            if is_new_dest := not os.path.isdir(attempt.root):
                make_root(attempt.root, self.mount)
                if attempt.terms.began:
                    os.makedirs(f"{attempt.hidden}/ended-{attempt.name}", 0o700, exist_ok=True)
            directory = commit.take_away(attempt.hidden, attempt.name, meter)
            is_committed = bool(directory) and os.path.isdir(f"{directory}/{commit.RESCUES}")
            has_part = bool(directory) and rescue.is_whole(directory, name)
            # A part that was handed in before the node crashed is better than what its disk holds now.
            if is_committed or (has_part and has_crashed):
                files, size = rescue.amount_handed_in(directory, name)
                outcome = rescue.finish(directory, meter) if is_committed else self._finish(directory)
                if has_part and not (outcome and outcome.unsaved):
                    where = self._where_once_committed(ending) if outcome else attempt.rescue_directory(name)
                    return Rescued(files, size, where if files else "")
                directory = ""
            with waiting.shown_as_busy(directory, name, meter):
                self.look(is_final=True)
                has_changes = self.review(verifies=True, is_new_dest=is_new_dest, is_rescue=True)
                self._mark_synced()
                part, uploaded = self._upload_alone(has_changes, directory)
            if fault := uploaded.unwritable or uploaded.spoilt:
                raise ScratchError(fault)
            fault = uploaded.unreadable or (rescue.CRASHED if has_crashed else "")
            header = PartHeader(name, self.cut.new_mode, attempt.terms, ending, fault, self._keeps_older)
            header.mode_before = self.index.mode or NO_MODE
            return self._hand_in(header, part, uploaded)

    def _upload_alone(self, has_changes: bool, directory: str) -> tuple[Spool[Change], Uploaded]:
        """With no `directory`, no commit is to come, so only what DEST lacks belongs in rescued-*."""
        attempt, dest, place, meter = self.attempt, Dest(self.attempt), self.place, self.node.meter
        if not attempt.terms.is_archive:
            if not directory:
                self.changes = Spool(Change, lacking(self.changes, self.cut, dest))
            stage = Stage.apart(dest, attempt.aside(place), place)
            stage.narrow(b"", self.cut.new_mode)
            return Upload(self.cut, dest, stage, place, self._whole, meter).run(self.changes)
        is_saved = not has_changes and ours.is_as_left(dest, directory, place)
        if self._is_void or (is_saved and not attempt.joins_packs):
            return Spool(Change), Uploaded()
        packing = Packing(self.cut, dest, place, meter)
        if not directory and packing.is_in_archive(self.changes):
            return Spool(Change), Uploaded()
        return packing.rescue(self.changes)

    def copy_apart(self, directory: bytes, listing: Listing, changes: Iterable[Change]) -> None:
        """Copies files that are not results to a directory in rescued-*."""
        cut, changes = Cut(self.spec, self.index), Spool(Change, changes)
        cut.adopt(listing, self.node.meter)
        dest, whole = Dest(self.attempt), {change.entry.path for change in changes}
        stage = Stage.apart(dest, directory, self.place)
        _, uploaded = Upload(cut, dest, stage, self.place, whole, self.node.meter).run(changes)
        if fault := uploaded.unwritable or uploaded.spoilt or uploaded.unreadable:
            raise ScratchError(fault)

    def _hand_in(self, header: PartHeader, part: Spool[Change], uploaded: Uploaded) -> Rescued:
        attempt, node, (files, size) = self.attempt, self.node.name, rescue.amount(part)
        where = attempt.rescue_directory(node) if any(change.upload for change in part) else ""
        is_news = bool(where) and bool(uploaded.files or not os.path.lexists(where + rescue.REPORT_SUFFIX))
        if is_news:
            rescue.write_report(where, rescue.line_for(attempt, node, self.spec.path, files, size, where))
        # A later attempt may have taken over meanwhile. It then decides whether this part counts.
        if directory := owned(attempt.hidden, "ended", "overtaken").get(attempt.name):
            rescue.write_part(directory, header, Spool(Change, itertools.filterfalse(is_inherited, part)))
            self.index.doubt(part)
        outcome = self._finish(directory)
        if outcome and outcome.unsaved:
            raise ScratchError(f"{attempt.root} changed while the rescued files were taking their names")
        if outcome and where and not os.path.isdir(where):
            where = self._where_once_committed(header.ending)
        line = rescue.line_for(attempt, node, self.spec.path, files, size, where) if is_news else ""
        return Rescued(files, size, where, line, uploaded.unreadable)

    def _where_once_committed(self, ending: Ending) -> str:
        if self.attempt.terms.needs_success and ending is Ending.FAILED:
            return Dest(self.attempt).describe(self.attempt.apart("failed", self.place))
        return self.attempt.dest_of(self.node.name)

    def _finish(self, directory: str | None) -> Applied | None:
        """Commits the rescues, if they are all there and no later attempt has overtaken them."""
        with contextlib.suppress(Blocked):
            if directory == f"{self.attempt.hidden}/ended-{self.attempt.name}":
                return rescue.finish(directory, self.node.meter)
        return None
