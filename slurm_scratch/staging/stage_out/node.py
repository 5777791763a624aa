"""A node's side of a save. Each output has a channel, and so a worker, of its own."""

import contextlib
import itertools
import os
import resource
import socket
import threading
from array import array
from collections.abc import Iterator

import xxhash

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.protocol import NodeContext, Worker
from slurm_scratch.staging.files import segments
from slurm_scratch.staging.files.manifest import DIRECTORY, FILE
from slurm_scratch.staging.stage_out import conflicts, ledger, packing, removal, rescued, rows
from slurm_scratch.staging.stage_out.attempt import Attempt, cannot_write, make_root, mount_point
from slurm_scratch.staging.stage_out.conflicts import Naming
from slurm_scratch.staging.stage_out.cut import Cut, Look, Verdict
from slurm_scratch.staging.stage_out.dest import Dest, folded
from slurm_scratch.staging.stage_out.ledger import Ledger
from slurm_scratch.staging.stage_out.listing import Listing
from slurm_scratch.staging.stage_out.rows import (
    ASIDE,
    DROPPED,
    HELD,
    INHERITED,
    SAVED,
    STAGED,
    TAIL,
    Row,
    Table,
)
from slurm_scratch.staging.stage_out.spec import OutputSpec
from slurm_scratch.staging.stage_out.stage import Stage
from slurm_scratch.staging.stage_out.upload import Checks, Upload, Uploaded, part_of


class Saver(Worker):
    spec: OutputSpec
    attempt: Attempt
    ledger: Ledger
    # Where DEST's filesystem is mounted on this node.
    mount: str

    def __init__(self, node: NodeContext) -> None:
        super().__init__(node)
        self._uploaded: Table | None = None
        self._checks: Checks | None = None
        self._outbox = ""
        # A call that the caller has given up may still be running when this node saves alone.
        self._busy = threading.Lock()

    def open(self, spec: OutputSpec, moved: tuple[str, str] | None = None) -> None:
        self.spec, self.ledger, self._moved = spec, Ledger(spec, self.node.name), moved
        self._cut, self._naming = Cut(spec, self.ledger, moved), Naming(self.node.name, self.ledger.prefix)
        self.ledger.add_staged_in()

    def attach(self, attempt: Attempt, is_own_process: bool) -> bool:
        """Whether this node sees the DEST that the caller does."""
        self.attempt = attempt
        if is_own_process:
            os.umask(attempt.umask)
            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        sees = self.sees(f"{attempt.directory}/claim")
        self.mount = mount_point(attempt.root)
        return sees

    def sees(self, path: str) -> bool:
        # Opening a directory makes an NFS client ask the server about it again.
        for directory in () if os.path.lexists(path) else reversed(list(_parents(path))):
            with contextlib.suppress(OSError):
                os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        return os.path.lexists(path)

    def look(self, is_final: bool, is_new_pass: bool = True) -> Look:
        with self._busy:
            if is_new_pass:
                self.ledger.reload()
                self._cut.begin_pass()
            self._naming, self._uploaded = Naming(self.node.name, self.ledger.prefix), None
            self._digests, self._checks = rows.KeyMap("Q"), None
            found = self._cut.look(self.node.meter, is_final)
        self._files = (row for row in self._cut.rows() if row.kind == FILE and row.is_present)
        return found

    def check_not_lost(self) -> None:
        """For a node that has no PATH. That is no fault, unless what the job wrote here has gone."""
        scratch, hint = self.spec.scratch, "what the other nodes hold has been saved"
        # LOCAL_SCRATCH may name the user's directory.
        if any(
            os.path.exists(f"{scratch}/{job}/{layout.REBOOTED}") for job in (".", os.getenv("SLURM_JOB_ID"))
        ):
            raise ScratchError("it has rebooted since the job began, and lost the job's files", hint)
        if os.path.dirname(os.path.dirname(scratch)) in self.spec.swept and not os.path.isdir(scratch):
            raise ScratchError(f"{scratch} has gone, as it does if the node reboots", hint)

    def confirm(self, every: float, patience: int) -> Verdict:
        with self._busy:
            return self._cut.confirm(every, patience)

    def listing(self) -> Listing:
        return Listing(self.spec, self.node.meter, None, self._moved)

    def more_files(self) -> list[tuple[str, int]]:
        """The path and size of the next few files that `look` found."""
        files = itertools.islice(self._files, 256)
        return [(self._cut.listing.describe(row.path), row.size) for row in files]

    def names(self, checks: Checks) -> tuple[bytes, bytes]:
        """The keys and flags that `conflicts.Names` takes."""
        suffixes = tuple(b"." + os.fsencode(node) for node in self.attempt.nodes)
        keys, flags, folds = array("Q"), bytearray(), self.attempt.traits.folds_case
        puts_back = self._own_checks(checks).inherited
        for row in self._cut.rows():
            claim = conflicts.NO_CLAIM * (row.state in (INHERITED, DROPPED))
            if puts_back and row.state == INHERITED and row.kind != DIRECTORY and row.is_present:
                claim = conflicts.PUT_BACK
            keys.append(rows.key(folded(row.path) if folds else row.path))
            flags.append(
                claim
                | conflicts.IS_DIRECTORY * (row.kind == DIRECTORY)
                | conflicts.LOOKS_ALIASED * row.path.endswith(suffixes)
            )
        return keys.tobytes(), bytes(flags)

    def digests(self, verdicts: dict[str, bytes]) -> bytes:
        """Of each contested row; 0 for any other, and for one that cannot be read."""
        contested = verdicts[self.node.name].replace(bytes([conflicts.LEFT]), bytes([conflicts.ALONE]))

        def digest(numbered: tuple[int, Row]) -> tuple[Row, int]:
            number, row = numbered
            if contested[number] and not row.digest and row.kind == FILE and not row.flags & HELD:
                with contextlib.suppress(ScratchError):  # Copying it will fail too, and say why.
                    return row, self._cut.contents(row).digest()
            return row, row.digest if contested[number] else 0

        results, workers = array("Q"), min(8, parallel.cpus()) if self._cut.changed_bytes > 1 << 26 else 1
        for row, value in parallel.ordered(digest, enumerate(self._cut.rows()), workers):
            if value and not row.digest:
                self._digests.put(rows.key(row.path), value)
            results.append(
                value and xxhash.xxh3_64_intdigest(b"%d %d %b" % (row.kind, row.size, row.path), value)
            )
        return results.tobytes()

    def assign(self, verdicts: dict[str, bytes], taken: list[int]) -> None:
        name = self.node.name
        self._naming = Naming(
            name, self.ledger.prefix, verdicts[name], taken, leads=name == self.attempt.nodes[0]
        )
        self._naming.digests = self._digests

    def upload(self, generation: str, checks: Checks, reuses: bool, seconds: float | None = None) -> Uploaded:
        """Writes this node's part last. After `seconds`, it begins no more files."""
        with self._busy:
            if not self.sees(f"{generation}/tree"):
                raise ScratchError(f"{self.attempt.root} is no longer the directory that it was")
            dest, checks = Dest(self.attempt), self._own_checks(checks)
            stage = Stage(f"{generation}/tree", dest, self.attempt.umask, reuses=reuses)
            table, uploaded = Upload(
                self.attempt, dest, self._cut, self._naming, stage, checks, self.node.meter
            ).run(seconds)
            if not uploaded.spoilt:
                self._cut.release()
            try:
                part_of(table).write(f"{generation}/part-{self.node.name}", {}, durable=False)
            except OSError as error:
                raise ScratchError(
                    uploaded.unwritable or str(cannot_write(self.attempt.root, error))
                ) from None
            self.ledger.doubt(table)
            self._uploaded = table
            return uploaded

    def _own_checks(self, checks: Checks) -> Checks:
        """A file that someone has deleted from DEST is not put back, unless they all seem to have gone.
        That is decided once for each look, as the names are settled by it."""
        if self._checks is None:
            files = (row for row in self._cut.rows() if row.state == INHERITED and row.kind == FILE)
            found = map(Dest(self.attempt).stat, (row.name for row in itertools.islice(files, 100)))
            self._checks = checks._replace(inherited=checks.inherited or (checks.saved and not any(found)))
        return self._checks

    def accept(self, aside: list[int], unsaved: list[int]) -> None:
        """The save has been applied."""
        went_aside, failed = set(aside), set(unsaved)

        def settled(row: Row) -> Row | None:
            if row.state not in (STAGED, TAIL):
                return None if row.state == DROPPED else row
            if failed and rows.key(row.name) in failed:
                return ledger.held(row._replace(was_digest=0))
            state = ASIDE if went_aside and rows.key(row.name) in went_aside else SAVED
            return row.having(row.name, state, row.flags, row.digest)

        with self._busy:
            if self._uploaded:
                self.ledger.replace(filter(None, map(settled, self._uploaded)))

    def rescue(self, has_crashed: bool = False) -> str:
        """Save alone. Returns a line for the user, if there was anything to save."""
        is_new = not os.path.isdir(self.attempt.root)
        if not self.look(is_final=True).exists and not self.attempt.policy.keeps_record:
            return ""
        with self._busy:
            if not os.path.isdir(self.attempt.hidden):
                make_root(self.attempt.root, self.mount)
            checks = Checks(saved=True, inherited=is_new)
            return rescued.rescue(
                self.attempt, self.node.name, self._cut, checks, has_crashed, self.node.meter
            )

    @property
    def bytes_to_save(self) -> int:
        return self._cut.changed_bytes

    def remove(self, can_read_back: bool) -> str:
        """Returns what had to stay."""
        saved = self.ledger.rows if can_read_back else Table(self._naming.named(self._cut.rows()))
        dest = Dest(self.attempt) if can_read_back else None
        kept = removal.remove_saved(self._cut, saved, dest, self.node.meter)
        self.ledger.replace(row for row in self.ledger.rows if os.path.lexists(self._cut.listing.source(row)))
        return str(kept)

    def start_packing(self, outbox: str) -> str:
        """For a node that cannot write to DEST. Returns its host's name."""
        self._outbox = outbox
        self._batches = packing.batches(self._cut, self._naming.named(self._cut.rows()), self.node.meter)
        os.makedirs(os.path.dirname(outbox), 0o700, exist_ok=True)
        return socket.gethostname()

    def pack(self, limit: int) -> bool:
        room = segments.size_for(os.path.dirname(self._outbox))
        return segments.write(self._outbox, self._batches, min(limit, room))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._outbox)


def _parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path
