"""Trims the cache: by age, by size, and when jobs need the space; the least recently used first."""

import json
import os
import time
from collections.abc import Callable
from functools import partial

from slurm_scratch import cachedir
from slurm_scratch.cachedir import Entry
from slurm_scratch.config import Config
from slurm_scratch.jobs import places, reserve, space, trash, tree
from slurm_scratch.jobs.outcome import Outcome, Report
from slurm_scratch.units import format_duration, format_size

_HOUR = 3600
_MOST_REMEMBERED = 1000


def trim(config: Config, report: Report, tick: Callable[[], None]) -> None:
    """Call this when the trash is empty, or the cache would pay for the space that the trash holds."""
    root, now = config.root, time.time()
    entries = [
        # Users set these times. One in the future must not keep an entry for ever.
        entry._replace(last_used=0) if entry.last_used > now + _HOUR else entry
        for entry in cachedir.entries(root)
        if entry.whole or not places.why_foreign(root, cachedir.user_cache(root, entry.user))
    ]
    limit, needed = space.share(root, config.cache.max_size), space.shortfall(config)
    disk = os.statvfs(root)
    might_be_over = (disk.f_blocks - disk.f_bfree) * disk.f_frsize > limit
    sizes = _sizes(root, entries, tick) if needed or might_be_over else {}
    held = sum(sizes.values())
    for entry in sorted(entries, key=lambda entry: entry.last_used):
        if entry.jobs or entry.newer:
            continue
        if now - entry.last_used > config.cache.max_age:
            reason = f"no job has used it for {format_duration(config.cache.max_age)}"
        elif not entry.whole and now - entry.last_used > _HOUR:
            reason = "its copy was never finished, or is from an earlier boot"
        elif held > limit:
            reason = f"the cache holds {format_size(held)}, and cache.max_size is {format_size(limit)}"
        elif needed > 0:
            reason = f"jobs need {format_size(needed)} more"
        else:
            continue
        path = _path(root, entry)
        if report.attempt(Outcome("evict", path, reason), partial(_evict, root, entry)):
            held -= sizes.get(path, 0)
            needed -= sizes.get(path, 0)


def _path(root: str, entry: Entry) -> str:
    return f"{cachedir.user_cache(root, entry.user)}/{entry.key}"


def _evict(root: str, entry: Entry) -> bool:
    with cachedir.if_unused(root, entry) as cache:
        return cache is not None and reserve.with_room(
            root, lambda: trash.put(root, entry.key, cache, "cache")
        )


def _sizes(root: str, entries: list[Entry], tick: Callable[[], None]) -> dict[str, int]:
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
    largest = sorted(measured.items(), key=lambda item: -item[1])[:_MOST_REMEMBERED]
    places.write(file, json.dumps(dict(largest)), 0o600)
    return sizes
