"""The final save of an output, and what is done when it cannot be applied."""

import contextlib
from typing import NamedTuple

from slurm_scratch import usage
from slurm_scratch.errors import ScratchError
from slurm_scratch.staging.agents.client import Agents
from slurm_scratch.staging.agents.protocol import as_failure
from slurm_scratch.staging.run import events
from slurm_scratch.staging.run.node import OutputWorker
from slurm_scratch.staging.stage_out import closing, replaced
from slurm_scratch.staging.stage_out.attempt import Ending, Overtaken
from slurm_scratch.staging.stage_out.save import NoSuchPath, NotApplied, Save, Say, SetAside


class FinalSave(NamedTuple):
    failure: ScratchError | None
    # Whether some results are only on the nodes.
    has_unsaved: bool


def save_finally(
    agents: Agents, save: Save, ending: Ending, say: Say, empty_hint: str | None, keeps_notes: bool
) -> FinalSave:
    failure, safe = None, agents.nodes
    try:
        saved = save.final(ending)
        say(saved.closing_line(), None if saved.files else empty_hint)
    except Exception as error:  # Whatever it was, the other outputs go on.
        failure = as_failure(error)
        say(str(failure), failure.hint)
    if save.has_kept_copies and ending == "failed":
        kept = replaced.directory(save.attempt.hidden, save.attempt.name)
        say(f"COMMAND did not succeed, so the files that its results replaced are kept in {kept}", None)
    if isinstance(failure, NotApplied | Overtaken):
        safe = _rescue_now(agents, save, say)
    elif failure and not isinstance(failure, NoSuchPath | SetAside):
        safe = []
    events.ended(save, failure, [node for node in agents.nodes if keeps_notes or node not in safe])
    agents.on(safe).attempt(OutputWorker.conclude, keeps_notes)
    agents.on([node for node in agents.nodes if node not in safe]).attempt(OutputWorker.conclude, True)
    job = save.attempt.job
    usage.log_save("run", job, [save.saved.dest], str(failure or ""), None if failure else save.saved.bytes)
    return FinalSave(failure, has_unsaved=safe != agents.nodes or keeps_notes)


def _rescue_now(agents: Agents, save: Save, say: Say) -> list[str]:
    """The nodes that have put what they hold into rescued-*."""
    attempt = save.attempt
    with contextlib.suppress(ScratchError):
        agents.here(
            "closing the attempt", lambda: closing.take_away(attempt.hidden, attempt.name, agents.meter)
        )
        lines = agents.on().attempt(OutputWorker.rescue)[0]
        for line in filter(None, lines.values()):
            say(line, None)
        agents.here("closing the attempt", lambda: closing.mark_rescued(attempt, list(lines)))
        return list(lines)
    return []
