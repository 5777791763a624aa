"""Gives a job its directory."""

import errno
import os

from slurm_scratch import layout, readiness, sharing
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, explain
from slurm_scratch.jobs import (
    background,
    exports,
    legacy,
    peaks,
    places,
    records,
    requeued,
    reserve,
    retire,
    site,
    space,
    trash,
    user_dirs,
)
from slurm_scratch.jobs.records import Record
from slurm_scratch.jobs.tree import Directory
from slurm_scratch.lean import suppress
from slurm_scratch.units import format_size

# No user can cause these, and the next job would meet them too. XFS and ext4 report damage as EUCLEAN.
_SICK_DISK = (errno.EIO, errno.EROFS, errno.EUCLEAN, errno.ENODEV, errno.EBADMSG)


def run(config: Config, record: Record) -> tuple[str, str]:
    """What was done, and a warning if the job got too little. Raises if the node must take no jobs."""
    root, warning = config.root, ""
    if refusal := readiness.refusal(config):
        raise ScratchError(refusal, "run `scratch check`, then `scratch provision`")
    if config.quota.enabled:
        from slurm_scratch.jobs import sizes

        record, warning = sizes.with_limit(config.quota, record)
    try:
        with places.Lock():
            reserve.with_room(root, lambda: places.lay_out(root))
            legacy.migrate(root)
            sharing.announce(root, record.node)
            readiness.remember_mount(root)
            reserve.fill(root)
            with _among_nodes(root):
                record, displaced, unenforced = _provide(config, record)
            warning = "; ".join(filter(None, [warning, unenforced]))
            exports.publish(config, record, warning)
    except (OSError, records.NewerFormatError) as error:
        if isinstance(error, OSError) and error.errno in _SICK_DISK:
            raise ScratchError(f"cannot write to {root}: {explain(error)}", "run `scratch check`") from None
        # The variables are set all the same: a script's "$LOCAL_SCRATCH/"* must never mean /*.
        warning = f"cannot make {record.directory(root)}: {explain(error)}"
        exports.publish(config, record, warning)
        background.start("jobs.sweep", "hook")
        return "has no directory", warning
    if displaced or space.shortfall(config):
        background.start("jobs.sweep", "hook")
    if config.rescue.enabled and site.has_nss_slurm():
        background.start("jobs.hooks.groups", root, record.job)
    peaks.start_watching(root)
    limited = f", limited to {format_size(record.limit)}" if record.limit and not unenforced else ""
    return f"has {record.directory(root)}{limited}{displaced}", warning


def _among_nodes(root: str) -> places.Lock | suppress:
    """Nodes that share a root by mistake take turns, where its filesystem has locks."""
    with suppress(OSError):
        return places.Lock("prologs", 5, layout.state_dir(root))
    return suppress()


def _provide(config: Config, record: Record) -> tuple[Record, str, str]:
    """The job's record, what became of any earlier attempt's directory, and why its limit is not in force."""
    root = config.root
    with user_dirs.make(root, layout.scratch_dir(root), record) as user_directory:
        reserve.with_room(root, lambda: user_dirs.begin_lease(root, record.user, user_directory))
        admitted, displaced = _admit(config, record, user_directory)
        name = admitted.name_in(root, user_directory)
        if existing := user_directory.child(name):
            with existing:
                unenforced = _limit(config, admitted, existing) if admitted.limit or admitted.project else ""
        else:
            unenforced = reserve.with_room(root, lambda: _build(config, admitted, user_directory))
        if (identified := admitted.identified(name, user_directory)) != admitted:
            records.save(root, identified)
    try:
        user_dirs.make(root, layout.cache_dir(root), record).close()
        user_dirs.make(root, f"{root}/{layout.SHARED_CACHE}", record, 0o755).close()
    except OSError as error:
        if error.errno in _SICK_DISK:
            raise
    return identified, displaced, unenforced


def _admit(config: Config, new: Record, user_directory: Directory) -> tuple[Record, str]:
    """Save the job's record. Returns it, and what became of any earlier attempt's directory."""
    root, displaced = config.root, ""
    requeued.adopt(config, new.job)
    records.forget(root, new)
    old = records.running(root, new.job)
    if old and _is_same_attempt(old, new):
        if new.components[0] in old.components:
            # Tells a sweep that has just judged this record that the job is here after all.
            os.utime(records.path(root, old.job))
            return old, ""
        new = _joined(config, old, new)
    else:
        if not old and user_directory.has(new.job):
            if user_dirs.is_kept(root, new.user, new.job):
                user_dirs.keep_aside(root, new.user, user_directory, new.job)
            else:
                old = new._replace(attempt=max(new.attempt - 1, 0), started=new.started - 1, limit=0)
                records.save(root, old)
        if old:
            displaced = f"; what was there before {retire.retire(config, old)}"
        if new.limit:
            from slurm_scratch.jobs import sizes

            new = new._replace(project=sizes.free_project(root))
    records.save(root, new)
    return new, displaced


def _joined(config: Config, old: Record, new: Record) -> Record:
    """The components of a heterogeneous job that share a node have one record, and add up their limits."""
    limit = old.limit + new.limit if old.limit and new.limit else 0
    if config.quota.max:
        limit = min(limit, config.quota.max)
    reserved = min(old.reserved + new.reserved, limit)
    return old._replace(components=old.components + new.components, limit=limit, reserved=reserved)


def _is_same_attempt(old: Record, new: Record) -> bool:
    same_user = (old.user, old.uid) == (new.user, new.uid)
    return same_user and old.attempt >= new.attempt and not records.is_from_earlier_boot(old)


def _build(config: Config, record: Record, user_directory: Directory) -> str:
    """Make the job's directory where its user cannot reach it or pass ACLs down to it, then move it in.

    Returns why its limit is not in force, if it is not.
    """
    new = places.state(config.root, "new")
    trash.put(config.root, new, None, "unfinished")
    os.mkdir(new, 0o700)
    with Directory(new) as directory:
        unenforced = _limit(config, record, directory) if record.limit else ""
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

        # The user has put their directory in a quota project, and nothing can be moved into one.
        quota.assign(user_directory, 0)
        os.rename(new, record.job, dst_dir_fd=user_directory.fd)
    return unenforced


def _limit(config: Config, record: Record, directory: Directory) -> str:
    from slurm_scratch.jobs import sizes

    return sizes.enforce(config, record, directory)
