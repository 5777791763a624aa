"""One transfer's dealings with a node's cache: find its entry, or get it ready to be filled, and seal it."""

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator

from slurm_scratch import cachedir, layout, usage
from slurm_scratch.boot import boot_id
from slurm_scratch.staging.agents.protocol import Meter
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.files.locks import unlock
from slurm_scratch.staging.files.manifest import FILE, Entry
from slurm_scratch.staging.files.writer import Destination
from slurm_scratch.staging.stage_in import reuse, swaps
from slurm_scratch.staging.stage_in.cache import CacheSlot, Unusable
from slurm_scratch.staging.stage_in.spec import CacheSpec, State, TransferSpec
from slurm_scratch.staging.stage_in.target import Target
from slurm_scratch.staging.stage_in.versions import EntryVersions
from slurm_scratch.units import format_size

# A whole entry is locked only for a moment. No job waits longer than these tries for another user's.
_TRIES, _PAUSE = 100, 0.02


class CacheClaim:
    """The constructor, `find` and `take` raise `cache.Unusable` if the cache cannot be used."""

    def __init__(self, transfer: TransferSpec, spec: CacheSpec, index: int) -> None:
        self._transfer, self._spec, self._name = transfer, spec, os.path.basename(transfer.target)
        share = f"-{index}" if transfer.is_sharded else ""
        self._key = _for_this_boot(transfer.key + share)
        self._slot = self._own(self._key)
        self._keys = {} if share else {name: member.key for name, member in transfer.members.items()}
        # A tar's members have no ctime, so nothing shows that one is unchanged.
        self._has_versions = not transfer.is_stream
        self._largest: CacheSlot | None = None
        self._older: CacheSlot | None = None
        self._is_hit = False
        # What to fill, once it is claimed; and where the copy is, once it is whole.
        self.target: Target | None = None
        self.path = ""

    def _own(self, key: str) -> CacheSlot:
        return CacheSlot(self._transfer.root, self._spec.user, key, self._spec.group)

    def find(self) -> State:
        """Use a whole entry, if there is one. "claimed" means that the entry is ours to fill."""
        if self._slot.is_open_to_group() and not _lock_soon(self._slot):
            raise Unusable("another member of the group is keeping its entry locked")
        if not self._slot.try_lock():
            return "busy"
        found = self._slot if self._slot.is_whole(self._name) else self._offered()
        if not found:
            return "claimed"
        self._is_hit = True
        self._use(found)
        return "cached"

    def _offered(self) -> CacheSlot | None:
        """Find and pin a whole entry that another member of the group has made."""
        for maker in self._makers():
            slot = self._trusted(maker, self._key) if maker != self._spec.user else None
            if slot and self._pin_if_whole(slot):
                return slot
        return None

    def take(self) -> State:
        """Do as `find` does, and get `target` ready if the entry is ours to fill."""
        if (state := self.find()) != "claimed":
            return state
        if self._keys:
            self._largest = self._own(_for_this_boot(self._spec.largest))
            if self._largest.is_open_to_group():  # It is whole, so there is no copy to wait for.
                self._largest = None
            elif not self._largest.try_lock():
                self._largest = None
                return "busy"
        self._check_room()
        target = self._slot.prepare(self._name)
        if self._transfer.adapter:  # Its key does not show every change, and it may be half adapted.
            target.discard()
        if (background := self._transfer.background) and background.is_tree:
            # The job reads each file as it arrives, so the tree is built where it will stay.
            self._slot.pin(self._spec.job)
            target.discard()
            descriptors.below(self._slot.directory, f"{cachedir.DATA}/{self._name}", 0o700)
        if self._keys and self._reuse_members(target) == len(self._keys):
            target.publish()
            target.close()
            os.chmod(target.label, 0o555)
            self._is_hit = True
            self._seal(len(self._keys), self._spec.size)
            return "cached"
        self.target = target
        return "claimed"

    def _makers(self) -> list[str]:
        """The users whose entries this transfer may use. A job whose prolog was skipped uses only its own
        user's, since other users cannot see that it is running."""
        if self._spec.group is None or not os.path.exists(f"{layout.EXPORTS}/{self._spec.job}"):
            return [self._spec.user]
        return cachedir.owners(self._transfer.root, is_shared=True)

    def _trusted(self, maker: str, key: str) -> CacheSlot | None:
        with contextlib.suppress(Unusable):
            slot = CacheSlot(self._transfer.root, maker, key, self._spec.group, make=False)
            return slot if slot.is_trusted() else None
        return None

    def _pin_if_whole(self, slot: CacheSlot) -> bool:
        try:
            return _lock_soon(slot) and slot.is_whole(self._name) and slot.pin(self._spec.job)
        except (OSError, Unusable):
            return False
        finally:
            unlock(slot.directory)

    def _older_entries(self) -> Iterator[cachedir.CacheEntry]:
        if self._keys or not self._has_versions:
            return
        root, is_shared = self._transfer.root, self._spec.group is not None
        for maker in self._makers():
            with contextlib.suppress(OSError):
                found = cachedir.entries_of(root, maker, is_shared)
                yield from (each for each in found if each.whole and each.source == self._transfer.origin)

    def _check_room(self) -> None:
        """Choose an older entry to take files from, and raise `Unusable` if the new one cannot fit.

        Files from an entry of the user's own are linked, and so take no more room."""
        spec, reusable = self._spec, 0
        older = sorted(self._older_entries(), key=lambda entry: (entry.user != spec.user, -entry.last_used))
        for entry in older:
            slot, is_own = self._trusted(entry.user, entry.key), entry.user == spec.user
            if slot and (slot.is_whole(self._name) if is_own else self._pin_if_whole(slot)):
                self._older, reusable = slot, entry.size if is_own else 0
                break
        part_of_free = 1 - swaps.LEFT_FREE if self._transfer.background else 1
        if spec.size > self._slot.room(spec.max_size, part_of_free, reusable):
            self._slot.give_up()
            raise Unusable(f"it takes {format_size(spec.size)}, more than the cache has room for")

    def take_over(self, entries: Iterable[Entry], into: Destination, meter: Meter) -> None:
        """Get what has not changed from an older entry of the same source."""
        if self._older:
            is_own = self._older.user == self._spec.user
            reuse.take_over(self._older.copy(self._name), is_own, entries, into, meter)

    def _reuse_members(self, target: Target) -> int:
        destination, _ = target.open(self._transfer.origin, self._transfer.key)
        directory = descriptors.below(*destination.place(b""), 0o700)
        os.fchmod(directory.fd, os.fstat(directory.fd).st_mode & stat.S_ISGID | 0o700)
        return self._slot.reuse(self._keys, directory)

    def seal(self, entries: Iterable[Entry]) -> None:
        versions = EntryVersions(self._slot.directory if self._has_versions else None)
        files = size = 0
        for entry in entries:
            size += entry.footprint
            if entry.kind == FILE:
                files += 1
                versions.note(entry)
        versions.save()
        self._seal(files, size)

    def _seal(self, files: int, size: int) -> None:
        self._slot.seal(self._transfer.origin, files, size, self._name, self._keys)
        self._use(self._slot)

    def _use(self, slot: CacheSlot) -> None:
        slot.pin(self._spec.job)
        self.path = slot.copy(self._name)
        self.close()

    def log_hit(self) -> None:
        if self._is_hit:
            usage.log_cache_hit(self._transfer.root, self._spec.user, self._spec.job, self._spec.size)

    def close(self) -> None:
        if self._largest:
            self._largest.remove_if_empty()
            unlock(self._largest.directory)
            self._largest = None
        if self._slot.try_lock():
            self._slot.remove_if_empty()
        unlock(self._slot.directory)


def _lock_soon(slot: CacheSlot) -> bool:
    for _ in range(_TRIES):
        if slot.try_lock():
            return True
        time.sleep(_PAUSE)
    return False


def _for_this_boot(key: str) -> str:
    """A key includes the boot's id, so an entry from an earlier boot is neither used nor resumed."""
    return f"{key}-{boot_id()[:8]}"
