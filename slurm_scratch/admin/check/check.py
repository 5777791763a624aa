"""Looks for faults in every part of the node at once, and waits only so long for any of them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from slurm_scratch import config as configuration
from slurm_scratch.admin import deadline
from slurm_scratch.admin.check import config_check, hardware, loss, volume, wiring
from slurm_scratch.admin.fault import Fault
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.jobs import parked, places, settings, site, trash
from slurm_scratch.text import counted
from slurm_scratch.units import format_duration

# Why the last report to the fleet failed. It is empty while one is being written.
FLEET_FAILURE = f"{places.RUN}/fleet-failure"
_FLEET_PATIENCE = 300


def prepare() -> tuple[Config, list[Fault]]:
    """Returns the config. If it has a mistake, returns the one that the hooks fall back on, and a fault."""
    # NHC and cron do not say where Slurm is or what it calls this node, but the hooks have seen both.
    known = site.client_env()
    os.environ["PATH"] = known["PATH"]
    for name, value in {**known, "SLURMD_NODENAME": site.node()}.items():
        os.environ.setdefault(name, value)
    try:
        return configuration.load(configuration.chosen_path()), []
    except UsageError as error:
        return settings.load(), [Fault.warning("config", str(error), error.hint or "correct that file")]


def faults(config: Config, node: str, timeout: float) -> list[Fault]:
    parts: dict[str, Callable[[], Iterable[Fault]]] = {
        "volume": partial(volume.faults, config, timeout),
        "disks": partial(loss.faults, config.root),
        "arrays": hardware.array_faults,
        "nvme": partial(hardware.nvme_faults, config.health.max_wear),
        "idle": partial(_idle_faults, config),
        "sections": partial(config_check.misnamed_sections, node),
        "report": partial(_report_faults, config),
        "backlog": partial(backlog_faults, config),
        "hooks": wiring.hook_faults,
        "sizes": partial(wiring.size_faults, config, node),
    }
    answers = deadline.gather({name: partial(_listed, part) for name, part in parts.items()}, timeout)
    found = [fault for answer in answers.values() if isinstance(answer, list) for fault in answer]
    if isinstance(error := answers["volume"], ScratchError):
        fix = "see dmesg and `ps` for a stuck disk"
        found.insert(0, Fault("write", f"cannot use {config.root}: {error}", fix))
    # These read the root too, so they add nothing when it is the root that fails.
    explained = {"volume", "backlog", "sizes"} if any(f.kind == "write" for f in found) else set()
    for name, answer in answers.items():
        if isinstance(answer, ScratchError) and name not in explained:
            fix = answer.hint or "see dmesg, and try again as root"
            found.append(Fault.warning("check", f"the {name} check did not finish: {answer}", fix))
    return found


def _listed(part: Callable[[], Iterable[Fault]]) -> list[Fault]:
    return list(part())


def _idle_faults(config: Config) -> Iterator[Fault]:
    # pyudev is slow to import, and here the other parts need not wait for it.
    from slurm_scratch.disks import idle

    with contextlib.suppress(ScratchError):  # A node that builds no array need not have udev.
        if found := idle.advice(config):
            yield Fault.warning("idle", *found)


def _report_faults(config: Config) -> Iterator[Fault]:
    if not config.fleet.directory:
        return
    with contextlib.suppress(FileNotFoundError):
        waited, why = time.time() - os.stat(FLEET_FAILURE).st_mtime, places.read(FLEET_FAILURE)
        if why or waited > _FLEET_PATIENCE:
            why = why or f"{config.fleet.directory} has not answered for {format_duration(waited)}"
            fix = "correct that, and run `scratch sweep`"
            yield Fault.warning("report", f"this node cannot report to the fleet: {why}", fix)


def backlog_faults(config: Config) -> Iterator[Fault]:
    """Old trash and overdue rescues are only warnings, since a user can cause them."""
    # If they fill the disk, that is a fault of its own.
    now, limit = time.time(), config.health.stuck_after
    items = trash.read_all(config.root) if os.geteuid() == 0 else []
    if stuck := [item for item in items if now - item.since > limit]:
        waited = format_duration(now - stuck[0].since)
        message = f"the trash has held {counted(len(stuck), 'item')} for up to {waited}"
        yield Fault.warning("stuck", message, "run `scratch sweep`, which names any obstacle")
    if waiting := [item for item in parked.read_all(config.root) if now - item.since > limit]:
        jobs, waited = counted(len(waiting), "job"), format_duration(now - waiting[0].since)
        message = f"the results of {jobs} have awaited rescue for up to {waited}"
        yield Fault.warning("stuck", message, "see why with `scratch status`, and tell their owners")
