"""One transfer's dealings with a node's cache: find its entry, or get it ready to be filled, and seal it."""

import os

from slurm_scratch import usage
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.stage_in.cache import CacheSlot
from slurm_scratch.staging.stage_in.spec import CacheSpec, State, TransferSpec
from slurm_scratch.staging.stage_in.target import Target, unlock


class CacheClaim:
    """Making one, and `take`, raise `cache.Unusable`."""

    def __init__(self, transfer: TransferSpec, spec: CacheSpec, index: int) -> None:
        self._transfer, self._spec, self._name = transfer, spec, os.path.basename(transfer["target"])
        share = f"-{index}" if transfer["is_sharded"] else ""
        self._slot = CacheSlot(transfer["root"], spec["user"], transfer["key"] + share)
        self._keys = {} if share else {name: member.key for name, member in transfer["members"].items()}
        self._largest: CacheSlot | None = None
        self._is_hit = False
        # What to fill, once it is claimed; and where the copy is, once it is whole.
        self.target: Target | None = None
        self.path = ""

    def take(self) -> State:
        slot, spec = self._slot, self._spec
        if not slot.try_lock():
            return "busy"
        if slot.is_whole(self._name):
            self._is_hit = True
            self._pin()
            return "cached"
        if self._keys:
            self._largest = CacheSlot(self._transfer["root"], spec["user"], spec["largest"])
            if not self._largest.try_lock():
                self._largest = None
                return "busy"
        target = slot.prepare(self._name, spec["size"], spec["max_size"])
        if self._keys and self._reuse(target) == len(self._keys):
            target.publish()
            target.close()
            os.chmod(target.label, 0o555)
            self._is_hit = True
            self.seal(len(self._keys), spec["size"])
            return "cached"
        self.target = target
        return "claimed"

    def _reuse(self, target: Target) -> int:
        destination, _ = target.open(self._transfer["origin"], self._transfer["key"])
        directory = descriptors.below(*destination.place(b""), 0o700)
        os.fchmod(directory.fd, 0o700)
        return self._slot.reuse(self._keys, directory)

    def seal(self, files: int, size: int) -> None:
        self._slot.seal(self._transfer["origin"], files, size, self._name, self._keys)
        self._pin()

    def _pin(self) -> None:
        self.path = f"{self._slot.pin(self._spec['job'])}/{self._name}"
        self.close()

    def log_hit(self) -> None:
        if self._is_hit:
            usage.log_cache_hit(
                self._transfer["root"], self._spec["user"], self._spec["job"], self._spec["size"]
            )

    def close(self) -> None:
        if self._largest:
            self._largest.remove_if_empty()
            unlock(self._largest.directory)
            self._largest = None
        unlock(self._slot.directory)
