"""Trims the cache: by age, by size, and when jobs need the space; the least recently used first."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from slurm_scratch import cachedir, mounts
from slurm_scratch.cachedir import CacheEntry
from slurm_scratch.config import Config
from slurm_scratch.jobs import places, records, reserve, site, space, steps, trash, tree, user_dirs
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.jobs.sweep.controller import Controller
from slurm_scratch.units import format_duration, format_size

_HOUR = 3600
_MOST_REMEMBERED = 1000


def trim(config: Config, report: Report, tick: Callable[[], None]) -> int:
    """Returns the bytes that jobs still lack.

    Call this when the trash is empty, or the cache would pay for the space that the trash holds.
    """
    root, now, controller = config.root, time.time(), Controller(report)
    entries = [
        # Users set these times. One in the future must not keep an entry for ever.
        entry._replace(last_used=0) if entry.last_used > now + _HOUR else entry
        for entry in cachedir.entries(root, others=True)
        if entry.whole or not places.why_foreign(root, entry.parent(root))
    ]
    limit, needed = space.share(root, config.cache.max_size), space.shortfall(config)
    disk = os.statvfs(root)
    might_be_over = (disk.f_blocks - disk.f_bfree) * disk.f_frsize > limit
    sizes = _sizes(root, entries, tick) if needed or might_be_over else {}
    cached = sum(sizes.values())
    is_away = cache(partial(_is_away, root, controller))
    is_ram = mounts.is_in_memory(root)
    for entry in sorted(entries, key=lambda entry: entry.last_used):
        is_known = entry.ours and not entry.newer
        if is_ram:
            reason = f"{root} is in RAM, and no job is using it"
        elif now - entry.last_used > config.cache.max_age:
            reason = f"no job has used it for {format_duration(config.cache.max_age)}"
        elif is_known and not entry.whole and now - entry.last_used > _HOUR:
            reason = "its copy was never finished, or is from an earlier boot"
        elif cached > limit:
            reason = f"the cache holds {format_size(cached)}, and cache.max_size is {format_size(limit)}"
        elif needed > 0:
            reason = f"jobs need {format_size(needed)} more"
        else:
            continue
        # Only our own entries say which jobs use them. Any job of the user's may be using the rest.
        if entry.jobs or not (is_known or is_away(entry.user)):
            continue
        path = _path(root, entry)
        evict = _evict if is_known else _evict_other
        if report.carry_out(Outcome("evict", path, reason), partial(evict, root, entry)):
            cached -= sizes.get(path, 0)
            needed -= sizes.get(path, 0)
    return needed


def _is_away(root: str, controller: Controller, user: str) -> bool:
    """Whether the user has no job here, on our records and on Slurm's word, and nothing parked."""
    with contextlib.suppress(OSError), tree.Directory(cachedir.user_cache(root, user)) as directory:
        if not user_dirs.is_in_use(root, user, directory):
            jobs = controller.jobs_on(site.node())
            return jobs is not None and os.fstat(directory.fd).st_uid not in jobs.values()
    return False


def _path(root: str, entry: CacheEntry) -> str:
    return f"{entry.parent(root)}/{entry.key}"


def _evict(root: str, entry: CacheEntry) -> bool:
    with cachedir.if_unused(root, entry) as parent:
        return parent is not None and _trash(root, entry, parent)


def _trash(root: str, entry: CacheEntry, parent: int) -> bool:
    return reserve.with_room(root, lambda: trash.put(root, entry.key, parent, "cache"))


def _evict_other(root: str, entry: CacheEntry) -> bool:
    with (
        places.Lock(),
        tree.Directory(cachedir.area(root, entry.is_shared)) as caches,
        tree.Directory(entry.user, caches) as directory,
    ):
        # A job that has started since has a record, or else a step.
        returning = {record.job for record in records.all_ended(root) if record.user == entry.user}
        if user_dirs.is_in_use(root, entry.user, directory) or (returning and returning & steps.jobs()):
            return False
        return _trash(root, entry, directory.fd)


def _sizes(root: str, entries: list[CacheEntry], tick: Callable[[], None]) -> dict[str, int]:
    """What each entry really holds, whatever it claims. A whole one is walked at most once an hour."""
    file, hour = f"{places.RUN}/cache-sizes", int(time.time() // _HOUR)
    known, measured, sizes = json.loads(places.read(file) or "{}"), {}, {}
    for entry in entries:
        path = _path(root, entry)
        key = f"{hour} {entry.size} {path}"
        sizes[path] = known[key] if key in known else tree.measure(path, tick)
        if entry.whole:
            measured[key] = sizes[path]
    # The file is in memory, and users choose how many entries there are.
    largest = Counter(measured).most_common(_MOST_REMEMBERED)
    places.write(file, json.dumps(dict(largest)), 0o600)
    return sizes
