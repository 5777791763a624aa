"""What the user asks of `scratch run`, and the outputs that it stands for."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_scratch.errors import UsageError
from slurm_scratch.staging import paths
from slurm_scratch.staging.run.inputs import Inputs
from slurm_scratch.staging.save.formats import Mode, Terms
from slurm_scratch.staging.save.spec import OutputSpec

NOT_SAVED = os.EX_IOERR


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    inputs: Inputs
    outputs: Sequence[str] = ()
    every: float | None = None
    resume: bool = False
    # None if neither --mirror nor --no-mirror is given.
    mirror: bool | None = None
    here: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    per_node: bool = False
    on_success: bool = False
    # With it, `resume` is set too.
    requeue: bool = False
    grace: float | None = None

    @property
    def saves(self) -> bool:
        return bool(self.outputs or self.here)

    @property
    def needs_fixed_path(self) -> bool:
        """Whether COMMAND may be given what it wrote in an earlier job."""
        return self.resume or self.here

    def check(self) -> None:
        if self.every == 0:
            raise UsageError("--every needs a time above 0", "leave it out to save only at the end")
        if self.grace == 0:
            raise UsageError("--grace needs a time above 0", "a checkpoint and its save must fit in it")
        of_saves = {
            "--every": self.every,
            "--requeue": self.requeue,
            "--resume": self.resume,
            "--mirror": self.mirror,
            "--no-mirror": self.mirror is False,
            "--on-success": self.on_success,
            "--include": self.include,
            "--exclude": self.exclude,
        }
        for option, is_given in of_saves.items():
            if is_given and not self.saves:
                raise UsageError(f"{option} needs an --out, or --here")
        if self.per_node and not self.here:
            raise UsageError("--per-node needs --here")
        if self.grace and not self.requeue:
            raise UsageError("--grace needs --requeue")
        if self.on_success and (self.every or self.requeue):
            option = "--every" if self.every else "--requeue"
            raise UsageError(f"--on-success saves nothing of unfinished work, so it cannot have {option}")

    def terms(self, token: str) -> Terms:
        return Terms(
            Mode.WHOLE if self.every or self.resume else Mode.PLAIN,
            resumes=self.resume,
            mirrors=self.mirror is not False,
            needs_success=self.on_success,
            run=token,
        )

    def first_dest(self, scratch: str = "") -> str:
        """Returns the first output's DEST, in a form that is the same however it was typed."""
        if self.here:
            return os.getcwd()
        _, dest = split_output(self.outputs[0], scratch)
        return os.path.realpath(paths.on_node(paths.destination(dest), "%N"))


def split_output(text: str, scratch: str) -> tuple[str, str]:
    """Returns the PATH and DEST of an --out."""
    path, _, dest = text.partition(":")
    example = "for example: --out ckpt:~/results/%j"
    if not path or not dest:
        raise UsageError(f"--out takes PATH:DEST, not '{text}'", example)
    if dest.startswith("//"):
        raise UsageError(f"--out takes PATH:DEST, and {text} is a URL", example)
    if not (scratch and os.path.lexists(os.path.join(scratch, path))):
        if set(path) & set("*?["):
            hint = f"choose from a directory: --out DIR:{dest} --include '{os.path.basename(path)}'"
            raise UsageError(
                f"--out {path} is a pattern, but PATH is a directory that COMMAND writes in", hint
            )
        if path.startswith("$"):
            hint = "PATH is relative to $LOCAL_SCRATCH"
            raise UsageError(f"--out {path} has a variable that the shell did not expand", hint)
    return path, dest


def check_apart(specs: Sequence[OutputSpec]) -> None:
    dests = sorted(os.path.join(os.path.realpath(spec.shown_dest), "") for spec in specs)
    for outer, inner in itertools.pairwise(dests):
        if paths.is_within(inner, outer):
            hint = "their files could replace one another; give each a directory of its own, side by side"
            raise UsageError(f"two outputs would be saved in {outer.rstrip('/')}", hint)
