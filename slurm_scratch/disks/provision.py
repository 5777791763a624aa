"""Observe, plan, show the plan, act, verify, and tell the prolog how it went."""

import contextlib
import fcntl
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

from slurm_scratch import layout, process, readiness
from slurm_scratch.config import Config, chosen_path, load
from slurm_scratch.disks import members, node
from slurm_scratch.disks.commands import Command
from slurm_scratch.disks.plan import Plan, Unready, plan
from slurm_scratch.disks.recheck import Recheck
from slurm_scratch.errors import ScratchError, UsageError, explain
from slurm_scratch.text import printable, say
from slurm_scratch.units import format_duration

LEGACY_LINK = "/scratch/local"

_COMMAND_TIMEOUT = 600
# On a node that has been up for longer than this, no disk is still on its way.
_BOOT_SECONDS = 900
_PAUSE = 1


def provision(wipe: Sequence[str], dry_run: bool, show: Callable[[Plan], None]) -> None:
    """`show` is given each plan before it is followed."""
    node.require_real_node()
    if dry_run:
        config = load(chosen_path())
        show(plan(node.observe(config), config, wipe))
        return
    os.umask(0o022)
    with _lock():
        config = _load_config()
        # A --wipe that is refused leaves the node as fit for jobs as it was.
        chosen = _require_programs(plan(node.observe(config), config, wipe)) if wipe else None
        try:
            if readiness.reported().outcome == "none":
                readiness.report("plain" if _serves_jobs_unmounted(config) else "working")
            _follow(chosen or _require_programs(_plan_when_disks_are_in(config)), config, show)
        except BaseException as error:
            # A node that was working without disks stays fit for jobs, if this run changed nothing.
            if readiness.reported().outcome != "plain":
                readiness.report("failed", printable(explain(error)))
            members.name_missing(config.root)
            raise


def _serves_jobs_unmounted(config: Config) -> bool:
    """The prolog lays out a plain root by itself, on a node that has never been provisioned."""
    if readiness.is_mount_point(config.root) or readiness.refusal(config):
        return False
    return os.path.isdir(layout.scratch_dir(config.root))


@contextlib.contextmanager
def _lock() -> Iterator[None]:
    os.makedirs(os.path.dirname(readiness.OUTCOME_FILE), 0o755, exist_ok=True)
    with open(os.open(f"{readiness.OUTCOME_FILE}.lock", os.O_RDWR | os.O_CREAT, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another `scratch provision` to finish")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _load_config() -> Config:
    try:
        return load(chosen_path())
    except UsageError as error:
        # At boot the prolog will refuse jobs, and should say why. Later, a typo changes nothing.
        if os.path.lexists(readiness.BOOT_UNIT_LINK) and readiness.reported().outcome == "none":
            readiness.report("failed", printable(error))
        raise


def _plan_when_disks_are_in(config: Config) -> Plan:
    booting = time.clock_gettime(time.CLOCK_BOOTTIME) < _BOOT_SECONDS
    deadline = time.monotonic() + (config.disks.wait if booting else 0)
    previous, announced = None, False
    while time.monotonic() < deadline:
        try:
            latest = plan(node.observe(config), config)
        except Unready:
            latest = None
        if latest and latest.complete:
            # disks.expect is a minimum, so a new array also waits until disks stop arriving.
            if latest.action != "build" or latest == previous:
                return latest
        elif not announced:
            say(f"waiting up to {format_duration(config.disks.wait)} for disks that appear late")
            announced = True
        previous = latest
        time.sleep(_PAUSE)
    return plan(node.observe(config), config)


def _require_programs(chosen: Plan) -> Plan:
    """Returns the plan, if every program that it runs is installed."""
    for program, *_ in chosen.commands:
        if not shutil.which(program, path=process.SYSTEM_PATH):
            raise ScratchError(f"{program} is not installed", "install it; no disk has been changed")
    return chosen


def _follow(chosen: Plan, config: Config, show: Callable[[Plan], None]) -> None:
    show(chosen)
    if chosen.commands:
        readiness.report("working")
    os.makedirs(config.root, 0o755, exist_ok=True)
    if chosen.action == "assemble":
        _run(chosen.commands[:-1], Recheck(chosen))
        chosen = _require_programs(plan(node.observe(config), config))
        if chosen.action not in ("mount", "finish"):
            raise ScratchError("the array did not start", "see /proc/mdstat and the kernel's log")
        show(chosen)
    _run(chosen.commands, Recheck(chosen))
    if chosen.action != "plain" and not readiness.is_mount_point(config.root):
        hint = "see the system's log for what unmounted it"
        raise ScratchError(f"{config.root} did not stay mounted", hint)
    layout.lay_out(config.root)
    members.remember(config.root, is_new=chosen.action in ("build", "rebuild", "finish"))
    if config.disks.legacy_link:
        make_legacy_link(LEGACY_LINK, layout.scratch_dir(config.root))
    readiness.report("plain" if chosen.action == "plain" else "mounted")


def _run(commands: Sequence[Command], recheck: Recheck) -> None:
    for command in commands:
        recheck.before(command)
        try:
            process.run(command, timeout=_COMMAND_TIMEOUT)
        except ScratchError as error:
            hint = f"the command was `{shlex.join(command)}`; see the kernel's log, then provision again"
            raise ScratchError(str(error), hint) from None
        node.settle()


def make_legacy_link(link: str, target: str) -> None:
    """The link replaces only an empty directory. Jobs do not need it, so a failure is only a warning."""
    if os.path.realpath(link) == os.path.realpath(target):
        return
    try:
        os.makedirs(os.path.dirname(link), 0o755, exist_ok=True)
        with contextlib.suppress(OSError):
            os.rmdir(link)
        os.symlink(target, link)
    except OSError as error:
        say(f"cannot link {link} to {target}: {explain(error)}", "move away what is there")
