"""stage-out, as its caller sees it: one save, straight away."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_scratch import location
from slurm_scratch.config import Config
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.slurm import hostlist, transfer
from slurm_scratch.slurm.job import current_job
from slurm_scratch.staging import parallel
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.save import commit
from slurm_scratch.staging.save.attempt import Attempt, Overtaken, mount_point
from slurm_scratch.staging.save.caller import Save
from slurm_scratch.staging.save.claim import Claim
from slurm_scratch.staging.save.formats import Ending, Terms
from slurm_scratch.staging.save.node import Saver
from slurm_scratch.staging.save.removal import Remover
from slurm_scratch.staging.save.report import NoSuchPath, Saved
from slurm_scratch.staging.save.spec import OutputSpec, output_spec
from slurm_scratch.text import counted, say
from slurm_scratch.units import format_size

ROUTES = ("auto", "direct", "sgather")
# Seconds to wait for the attempt's directory to be removed; and the same once a node has been lost.
_TO_RELEASE, _TO_RELEASE_AFTER_LOSS = 60, 3


@dataclass(frozen=True)
class StageOutOptions:
    remove: bool = False
    via: str = "auto"
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    dry_run: bool = False


def stage_out(path: str, dest: str, options: StageOutOptions, config: Config) -> Saved:
    if options.via not in ROUTES:
        raise UsageError(f"'{options.via}' is not a route", f"choose from {', '.join(ROUTES)}")
    scratch = str(location.job_dir(config))
    with Agents(current_job(), config.staging.stall_timeout) as agents:
        agents.meter.file = dest
        spec = agents.here(
            "reading DEST's path",
            lambda: output_spec(config.root, scratch, path, dest, options.include, options.exclude),
        )
        return save_now(agents, spec, options)


def save_now(agents: Agents, spec: OutputSpec, options: StageOutOptions) -> Saved:
    save = Save(agents, spec, say)
    terms = Terms(dest=spec.dest, nodes=tuple(agents.nodes))
    claim = agents.here("naming the attempt", lambda: Claim(terms, agents.meter, os.environ, say))
    agents.on().try_call(Saver.open, spec, claim.attempt)
    try:
        save.look()
        save.require_path()
    except NoSuchPath as error:
        error.hint = "PATH takes no pattern; use --include" if set(spec.path) & set("*?[") else None
        raise
    saved = save.saved
    if options.dry_run:
        _list_files(agents, save.holders)
        amount = f"{counted(saved.files, 'file')}, {format_size(saved.bytes)}"
        say(f"would save {saved.path} ({amount}) from {counted(saved.nodes, 'node')} to {saved.dest}")
        return saved
    try:
        agents.here("claiming DEST", lambda: claim.guarded(claim.begin, claim.conclude))
        save.attach(
            claim.attempt, agents.here("finding DEST's mount", lambda: mount_point(claim.attempt.root))
        )
        save.indirect = _indirect_nodes(agents, save, options.via)
        save.final(Ending.SUCCEEDED, is_looked_at=True)
    except Overtaken as error:
        hint = None
        if claim.attempt.terms.began:
            rescues, _ = agents.on().try_call(Saver.rescue, Ending.FAILED)
            hint = next((each.line for each in rescues.values() if each.line), None)
        raise ScratchError(str(error), hint) from None
    finally:
        # Not through `agents`, as DEST may be what has stalled, or a signal may be ending the command.
        releasing = parallel.spawn(commit.release, claim.attempt, False)
        releasing.join(_TO_RELEASE_AFTER_LOSS if agents.lost else _TO_RELEASE)
    agents.on([node for node in agents.nodes if node not in save.holders]).call(Saver.check_not_lost)
    say(saved.closing_line(), None if saved.files else nothing_hint(spec))
    for directory in sorted(save.kept_in):
        say(f"the older archive has files that the new one lacks, so it is kept in {directory}")
    if options.remove:
        _remove(agents, save)
    return saved


def nothing_hint(spec: OutputSpec) -> str:
    if spec.include or spec.exclude:
        return f"nothing in {spec.full_path} is left by --include and --exclude"
    return f"{spec.full_path} is empty"


def not_shared(attempt: Attempt, nodes: list[str]) -> ScratchError:
    message = f"{hostlist.fold(nodes)}: {attempt.root} is not the directory that it is here"
    return ScratchError(message, "give a DEST on storage that the nodes share")


def _indirect_nodes(agents: Agents, save: Save, via: str) -> list[str]:
    """The nodes whose files must go through sgather."""
    sights = save.ask(Saver.attach, save.attempt, not agents.is_in_process)
    if save.attempt.terms.is_archive and (via == "sgather" or not all(sights.values())):
        raise UsageError("an archive cannot be saved through sgather", "give a DEST that all nodes share")
    if via == "sgather" and not agents.is_in_process:
        return list(sights)
    blind = [node for node, sees in sights.items() if not sees]
    if holding := [node for node in blind if node in save.holders]:
        if via == "direct" or not transfer.has_sgather():
            raise not_shared(save.attempt, holding)
        say(f"using sgather for {hostlist.fold(holding)}, where {save.saved.dest} is not shared")
    return blind


def _list_files(agents: Agents, nodes: list[str]) -> None:
    while nodes:
        found = agents.on(nodes).call(Saver.more_files)
        nodes = [node for node, files in found.items() if files]
        for node in nodes:
            where = f" from {node}" if len(agents.nodes) > 1 else ""
            for path, size in found[node]:
                say(f"would copy {path} ({format_size(size)}){where}")


def _remove(agents: Agents, save: Save) -> None:
    kept: dict[str, str] = {}
    for is_direct in (True, False):
        nodes = [node for node in save.holders if (node not in save.indirect) == is_direct]
        kept |= agents.on(nodes).call(Remover.remove, is_direct)
    if failures := {node: ScratchError(f"did not remove {why}") for node, why in kept.items() if why}:
        raise agents.error(failures)
