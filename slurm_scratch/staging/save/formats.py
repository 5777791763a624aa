"""The schema of all that a save stores, in DEST and on the node.

A file is a header and a list of rows. A header's fields are stored by name, and a row's by position. So a
field may only be added, at the end and with a default. Any other change needs a new FORMAT, and a reader for
this one in legacy.py.
"""

import enum

from msgspec import Struct

FORMAT = 2
# For a mode that is not known. No file has this one.
NO_MODE = -1


class Row(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Entry(Row):
    """One name in PATH. `kind` is one of files/manifest.py."""

    path: bytes
    kind: int
    mode: int
    size: int
    mtime: int
    ctime: int
    # 0 if it is not known.
    inode: int
    # Of the contents, or of a symlink's text; 0 if it is not known.
    digest: int = 0
    link: bytes = b""
    # The real path of what was reached through a symlink.
    source: bytes = b""
    has_other_names: bool = False
    is_sparse: bool = False
    # It was open for writing, so it may be half written.
    is_open: bool = False
    # Its times might not show the next change.
    is_unsure: bool = False
    # None for the group that any new file in scratch gets.
    group: int | None = None


class Stamp(Row):
    """What tells the versions of a name apart at DEST."""

    kind: int
    size: int
    mtime: int
    digest: int = 0


class Origin(enum.IntEnum):
    OURS = 0
    # It was resumed or staged in, and has not been saved since.
    FROM_DEST = 1
    # Someone else's file has its name, so it is in rescued-*.
    ASIDE = 2
    # For an archive: this node has removed it, so no other node's unchanged copy is to be packed.
    REMOVED = 3


class Known(Row):
    """A row of a node's index: what PATH held under a name when DEST last had the same."""

    entry: Entry
    # Below the directory that holds every node's DEST.
    name: bytes
    origin: Origin
    # By DEST's clock, when it was last known to be there.
    since: int = 0
    # The versions that DEST may have, if not simply that of `entry`.
    stamps: list[Stamp] | None = None
    # A save of it may or may not have been applied.
    is_in_doubt: bool = False
    # The mode that it had before that save, if another.
    mode_before: int | None = None
    # It is an input that did not come from DEST.
    is_foreign: bool = False


class IndexHeader(Struct):
    written: int
    # The mode of PATH itself.
    mode: int | None = None


class BaseHeader(Struct):
    # When each PATH was last synced or resumed.
    times: dict[str, int] = {}
    has_synced: bool = False


class SinceSync(enum.IntEnum):
    NEVER_SYNCED = 0
    SAME = 1
    # Or removed.
    CHANGED = 2


class Action(enum.IntEnum):
    KEEP = 0
    PUT = 1
    APPEND = 2
    REMOVE = 3
    # The rest are only for steps. A new directory takes its name with all that is in it.
    PUT_TREE = 4
    MAKE_DIRECTORY = 5
    # Sets a mode and a time, once nothing more will be written below the name.
    FINISH = 6
    # Someone else's file has the name, so ours goes to rescued-*.
    SET_ASIDE = 7


class Change(Row):
    """A row of a part: what one node asks for under one name."""

    action: Action
    # For REMOVE, what PATH used to hold.
    entry: Entry
    name: bytes
    was: Known | None = None
    # Where its data has been written: below the generation, or for a rescue below DEST.
    upload: bytes = b""
    # Files that go together, such as a database and its journal, have the same path here.
    group: bytes = b""
    # The endings of the journals that it has not, and that would corrupt it if DEST kept older ones.
    stale_journals: tuple[bytes, ...] = ()
    # It came from DEST and is unchanged, but DEST has been emptied.
    is_put_back: bool = False
    # For a directory with an ACL, the mode that gives no one more than that did.
    plain_mode: int | None = None
    # For an archive: the older one holds files that a directory would have kept.
    keeps_older: bool = False
    since_sync: SinceSync = SinceSync.NEVER_SYNCED


class Mode(str, enum.Enum):
    # stage-out: it publishes what it can, and removes nothing.
    COPY = "copy"
    # A plain --out: it goes on without a node that is lost, or a name that is blocked.
    PLAIN = "plain"
    # --every or --resume: all of a cut, or nothing.
    WHOLE = "whole"


class Ending(str, enum.Enum):
    """How COMMAND stands at a save. A stage-out counts as having succeeded."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class Terms(Struct, frozen=True):
    """All that whoever finishes an attempt's save must know of the attempt."""

    mode: Mode = Mode.COPY
    resumes: bool = False
    # --here: COMMAND knows of nothing at DEST that it was not given.
    is_here: bool = False
    mirrors: bool = True
    # As release 0.2 did without --mirror: what COMMAND removes stays, but is not resumed.
    leaves_removed: bool = False
    is_filtered: bool = False
    needs_success: bool = False
    # --here --in: a resume must be told which of DEST's files are results.
    lists_results: bool = False
    # PATH held files that are not DEST's when COMMAND started.
    is_seeded: bool = False
    # The same for all outputs of one `run`.
    run: str = ""

    # JOB.ATTEMPT.ARRAY.RANDOM
    name: str = ""
    dest: str = ""
    is_archive: bool = False
    nodes: tuple[str, ...] = ()
    # For each node, what stands for it in %N and in NAME.NODE: the node that first had its place in the job.
    labels: tuple[str, ...] = ()
    umask: int = 0o077
    # By DEST's clock. What has changed there since is someone else's, unless we know it for ours.
    began: int = 0
    # The attempts whose rescues no longer count once this one has saved.
    overtakes: tuple[str, ...] = ()

    # What DEST's filesystem can do.
    keeps_times: bool = True
    folds_case: bool = False
    can_extend: bool = False
    # It makes hard links, and shows them as one file.
    can_link: bool = False


class PartHeader(Struct):
    node: str
    # The mode that COMMAND has given PATH itself.
    mode: int | None = None
    # The rest are for a rescue, which has no caller to ask.
    terms: Terms | None = None
    ending: Ending = Ending.FAILED
    # Why this is not all that the node held.
    fault: str = ""
    keeps_older: bool = False
    # The mode that PATH had before.
    mode_before: int = NO_MODE


class Step(Row):
    """A row of a commit."""

    action: Action
    name: bytes
    entry: Entry
    # The index of the node that asked for it.
    place: int = 0
    upload: bytes = b""
    # What has the name now. Anything else is someone else's.
    expected: Stamp | None = None
    # Where that is to be kept, below DEST.
    keep: bytes = b""
    group: bytes = b""
    sets_mode: bool = False
    is_new: bool = False
    # A removal without which another step would fail or do harm.
    makes_way: bool = False
    # Of a directory in PATH, so that only what COMMAND did to it is done at DEST.
    mode_before: int = NO_MODE


class CommitHeader(Struct):
    terms: Terms
    ending: Ending
    is_rescue: bool = False


class StateHeader(Struct):
    """What a later --resume must know of the last commit of one attempt."""

    run: str
    labels: tuple[str, ...]
    # The number of the run's cut that DEST holds. Outputs that differ in this are not of one moment.
    cut: int = 0
    # In seconds since the epoch; 0 if no commit was ever made.
    saved_at: float = 0
    # Whether DEST is a state that the job really had, by a commit or because it resumed from there.
    is_whole: bool = False


class Listed(Row):
    """A row of a state: a name at DEST that a resume treats apart."""

    name: bytes
    # For one node's own version of a path: that path, and the node's index.
    path: bytes = b""
    place: int = 0
    # A version that an earlier release left at DEST although COMMAND had removed it.
    removed: Stamp | None = None


class Header(Struct):
    """The header of a file that has only rows."""


class Directory(Row):
    """A directory that DEST had when an attempt began."""

    name: bytes
    inode: int
    # Whether its own subdirectories have rows.
    is_listed: bool = False


class Spec(Struct, frozen=True):
    scratch: str
    path: str
    dest: str
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    swept: tuple[str, ...] = ()


class Pending(Struct, frozen=True):
    """In a note, the save that a rescue is to make."""

    spec: Spec
    terms: Terms
    hidden: str
    # Where DEST's filesystem was mounted, and the node's boot, when COMMAND started.
    mount: str
    boot: str
    ending: Ending = Ending.FAILED
