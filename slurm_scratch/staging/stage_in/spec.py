"""What the caller of stage-in tells every node about a transfer, and what a node answers."""

from typing import Literal, NamedTuple

from msgspec import Struct

from slurm_scratch.staging.stage_in.target import Adapter

# busy     another transfer has the target
# taken    another source has the target's name
# done     another transfer has just made this very copy
# shared   another node with the same scratch does the work, or an adapted tree is there already
# cached   this node's cache has the whole source
# claimed  this transfer is to fill the target
State = Literal["busy", "taken", "done", "shared", "cached", "claimed"]


class CacheSpec(Struct):
    user: str
    job: str
    size: int
    max_size: int | float
    # The gid of the group that shares the entry, if one does.
    group: int | None
    # Whether --group was given for a source that the group may not read.
    is_withdrawn: bool
    # Where several files travel together, the key of the largest. Jobs that want that file take turns.
    largest: str = ""


class BackgroundSpec(NamedTuple):
    """A source is staged in two transfers. The first makes links to `source`, and the second copies."""

    source: str
    is_tree: bool
    is_linking: bool


class Sibling(NamedTuple):
    """One of several sources that travel together, as it would be if it were staged alone."""

    origin: str
    key: str


class Gres(NamedTuple):
    """The resource by which a job asks for scratch, and the bytes in one count of it."""

    name: str
    unit: int


class TransferSpec(Struct, kw_only=True):
    id: str = ""
    nodes: list[str]
    caller: str
    scratch: str
    # Relative to `scratch`. With `members`, nothing takes this name, and they land beside it.
    target: str
    members: dict[str, Sibling] = {}
    # Transfers with the same lock take turns.
    lock: str
    title: str
    origin: str
    # Equal for two transfers that would make the same cache entry.
    key: str
    # Equal for two transfers that would leave the same in the job's directory.
    receipt: str
    is_stream: bool
    is_sharded: bool
    is_writable: bool
    # Whether the source may land on a name that another source made.
    overlays: bool = False
    background: BackgroundSpec | None = None
    adapter: type[Adapter] | None = None
    root: str
    gres: Gres
    cache: CacheSpec | None
    # What the job asked for on a node, in bytes, or 0.
    memory: int

    @property
    def is_linking(self) -> bool:
        return bool(self.background and self.background.is_linking)


class Lack(NamedTuple):
    """The files that one node lacks, or that any does: a bitmap, their number and their bytes."""

    needed: bytes = b""
    files: int = 0
    size: int = 0


class Answer(NamedTuple):
    state: State
    # Why the cache is not used, if it was asked for.
    notice: str = ""
    # For each name that is taken: the name, the source that has it, and the new one.
    taken: tuple[tuple[str, str, str], ...] = ()
