"""What COMMAND is started with, once its inputs and outputs are in place."""

import os
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from slurm_scratch.slurm import command as slurm_command
from slurm_scratch.staging.run import signals
from slurm_scratch.staging.save import processes

# COMMAND gets the tokens of so many of the runs that this run is nested in.
_MOST_TOKENS = 8


class Launch(Struct, frozen=True):
    scratch: str
    # What COMMAND knows `scratch` as.
    real: str
    # Marks COMMAND's processes.
    token: str
    # These name the inputs' copies.
    variables: dict[str, str]
    # Under --here, the copy.
    directory: str = ""

    def run(
        self, command: Sequence[str], caught: signals.Caught, has_started: Callable[[], object] = lambda: None
    ) -> int:
        """Returns COMMAND's exit status."""
        words = [self._renamed(word) for word in command]
        return signals.run(words, self._environment(), caught, self._cwd(), has_started)

    def _cwd(self) -> str | None:
        """From a salloc shell on a login host, only srun's tasks can be in the copy."""
        return self.directory if os.path.isdir(self.directory) else None

    def _renamed(self, text: str) -> str:
        """Replaces `scratch` with `real`, even within --out=PATH, a list of paths, or a `bash -c` script."""
        if self.real == self.scratch:
            return text
        return re.sub(rf"(?<![\w.-]){re.escape(self.scratch)}(?![\w.-])", lambda _: self.real, text)

    def _environment(self) -> dict[str, str]:
        tokens = [*os.environ.get(processes.VARIABLE, "").split()[-_MOST_TOKENS:], self.token]
        ours = {"LOCAL_SCRATCH": self.scratch, processes.VARIABLE: " ".join(tokens), **self.variables}
        if self.real != self.scratch:
            ours["SLURM_TMPDIR"] = self.scratch
        if self.directory:
            ours["PWD" if self._cwd() else "SLURM_REMOTE_CWD"] = self.directory
        base = {name: self._renamed(value) for name, value in os.environ.items() if name != "SCRATCH_IN"}
        return slurm_command.environment({name: self._renamed(value) for name, value in ours.items()}, base)
