"""Gives a job its directory."""

from __future__ import annotations

import errno
import os

from slurm_scratch import layout, readiness
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.jobs import (
    background,
    exports,
    places,
    records,
    requeued,
    reserve,
    retire,
    site,
    space,
    trash,
)
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import TYPE_CHECKING
from slurm_scratch.units import format_size

if TYPE_CHECKING:
    from slurm_scratch.config import Config
    from slurm_scratch.jobs.records import Record

# No user can cause these, and the next job would meet them too. XFS and ext4 report damage as EUCLEAN.
_SICK_DISK = (errno.EIO, errno.EROFS, errno.EUCLEAN, errno.ENODEV, errno.EBADMSG)


def run(config: Config, record: Record) -> tuple[str, str]:
    """What was done, and a warning if the job got too little. Raises if the node must take no jobs."""
    root, warning = config.root, ""
    if refusal := readiness.refusal(config):
        raise ScratchError(refusal, "run `scratch check`, then `scratch provision`")
    if config.quota.enabled:
        from slurm_scratch.jobs import sizes

        limit, warning = sizes.limit_for(config.quota, record.components[0])
        record = record._replace(limit=limit)
    try:
        with places.Lock():
            reserve.with_room(root, lambda: places.lay_out(root))
            reserve.fill(root)
            record, displaced = _admit(config, record)
            unlimited = reserve.with_room(root, lambda: _furnish(config, record))
            warning = "; ".join(filter(None, [warning, unlimited]))
            exports.publish(config, record, warning)
    except (OSError, records.NewerFormatError) as error:
        if isinstance(error, OSError) and error.errno in _SICK_DISK:
            raise ScratchError(f"cannot write to {root}: {explain(error)}", "run `scratch check`") from None
        # The variables are set all the same: a script's "$LOCAL_SCRATCH/"* must never mean /*.
        warning = f"cannot make {record.directory(root)}: {explain(error)}"
        exports.publish(config, record, warning)
        background.start("sweep", "hook")
        return "has no directory", warning
    if displaced or space.shortfall(config):
        background.start("sweep", "hook")
    if config.rescue.enabled and site.has_nss_slurm():
        background.start("hooks.groups", record.job)
    limited = f", limited to {format_size(record.limit)}" if record.limit and not unlimited else ""
    return f"has {record.directory(root)}{limited}{displaced}", warning


def _admit(config: Config, new: Record) -> tuple[Record, str]:
    """Save the job's record. Returns it, and what became of any earlier attempt's directory."""
    root, displaced = config.root, ""
    requeued.adopt(config, new.job)
    requeued.forget(root, new.job)
    old = records.load(records.path(root, new.job))
    if old and _is_same_attempt(old, new):
        if new.components[0] in old.components:
            # Tells a sweep that has just judged this record that the job is here after all.
            os.utime(records.path(root, old.job))
            return old, ""
        limit = old.limit + new.limit if old.limit and new.limit else 0
        if config.quota.max:
            limit = min(limit, config.quota.max)
        new = old._replace(components=old.components + new.components, limit=limit)
    else:
        if not old and _is_taken(root, new):
            old = new._replace(attempt=max(new.attempt - 1, 0), started=new.started - 1, limit=0)
            reserve.with_room(root, lambda: records.save(root, old))
        if old:
            displaced = f"; what was there before {retire.retire(config, old)}"
        if new.limit:
            from slurm_scratch.jobs import sizes

            new = new._replace(project=sizes.free_project(root))
    reserve.with_room(root, lambda: records.save(root, new))
    return new, displaced


def _is_same_attempt(old: Record, new: Record) -> bool:
    same_user = (old.user, old.uid) == (new.user, new.uid)
    return same_user and old.attempt >= new.attempt and not records.is_from_earlier_boot(old)


def _is_taken(root: str, record: Record) -> bool:
    with _own_directory(root, layout.scratch_dir(root), record) as user_directory:
        return user_directory.has(record.job)


def _furnish(config: Config, record: Record) -> str:
    """Make whatever is missing. Returns why the job's limit is not in force, if it is not."""
    root = config.root
    with _own_directory(root, layout.scratch_dir(root), record) as user_directory:
        if existing := user_directory.child(record.job):
            with existing:
                unlimited = _limit(config, record, existing) if record.limit or record.project else ""
        else:
            unlimited = _build(config, record, user_directory)
    try:
        _own_directory(root, layout.cache_dir(root), record).close()
    except OSError as error:
        if error.errno in _SICK_DISK:
            raise
    return unlimited


def _build(config: Config, record: Record, user_directory: Directory) -> str:
    """It is made where its user cannot reach it, nor pass ACLs down to it, then moved into place."""
    new = places.state(config.root, "new")
    trash.put(config.root, new, None, "unfinished")
    os.mkdir(new, 0o700)
    with Directory(new) as directory:
        unlimited = _limit(config, record, directory) if record.limit else ""
        os.mkdir(layout.TMP, 0o700, dir_fd=directory.fd)
        with Directory(layout.TMP, directory) as tmp:
            tmp.give(record.uid, record.gid, 0o700)
        directory.give(record.uid, record.gid, 0o700)
    trash.put(config.root, record.job, user_directory.fd, "obstacle")
    try:
        os.rename(new, record.job, dst_dir_fd=user_directory.fd)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        from slurm_scratch.jobs import quota

        # Its owner has put the parent in a project, and nothing can be moved into one.
        quota.assign(user_directory, 0)
        os.rename(new, record.job, dst_dir_fd=user_directory.fd)
    return unlimited


def _limit(config: Config, record: Record, directory: Directory) -> str:
    from slurm_scratch.jobs import sizes

    return sizes.enforce(config, record, directory)


def _own_directory(root: str, parent_path: str, record: Record) -> Directory:
    """The user's directory below `parent_path`, private to them."""

    def make() -> Directory:
        if directory := parent.child(record.user):
            if os.fstat(directory.fd).st_uid in (record.uid, os.geteuid()):
                return directory
            directory.close()
            if any(other.user == record.user and other.uid != record.uid for other in records.read_all(root)):
                raise OSError(errno.EEXIST, "A job of another user of that name is running")
        path = f"{parent_path}/{record.user}"
        if os.path.exists(places.inherited(root, path)) and parent.has(record.user):
            places.write(places.inherited(root, aside := f"{path}.{os.urandom(4).hex()}"), "")
            os.rename(path, aside)
        trash.put(root, record.user, parent.fd, "obstacle")
        os.mkdir(record.user, 0o700, dir_fd=parent.fd)
        return Directory(record.user, parent)

    with Directory(parent_path) as parent:
        directory = reserve.with_room(root, make)
    try:
        directory.give(record.uid, record.gid, 0o700)
    except OSError:
        directory.close()
        raise
    return directory
