"""An output as the user gave it: a PATH in scratch, its DEST, and which files are wanted."""

import os
import re
from collections.abc import Sequence

from slurm_scratch import layout
from slurm_scratch.errors import UsageError
from slurm_scratch.staging import paths
from slurm_scratch.staging.files.selection import Filter
from slurm_scratch.staging.save.formats import Spec

_REMOTE = re.compile(r"[A-Za-z][\w+.-]*://|[\w.-]+@[\w.-]+:|[\w.-]+:[/~]")


class OutputSpec(Spec, frozen=True):
    """`path` is relative to `scratch`, and `dest` is a result of `paths.destination`. `swept` are the
    directories beside `scratch` whose files go when the job ends."""

    @property
    def full_path(self) -> str:
        return os.path.join(self.scratch, self.path).rstrip("/")

    @property
    def shown_dest(self) -> str:
        return paths.on_node(self.dest, "%N")


def output_spec(
    root: str, scratch: str, path: str, dest: str, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> OutputSpec:
    Filter(include, exclude)  # Refuses a bad pattern here, and not on every node.
    _check_typed(dest)
    swept = layout.scratch_dir(root), layout.cache_dir(root)
    spec = OutputSpec(
        scratch, paths.inside(scratch, path), paths.destination(dest), tuple(include), tuple(exclude), swept
    )
    real = os.path.realpath(paths.common_part(spec.dest))
    if any(paths.is_within(real, os.path.realpath(directory)) for directory in (scratch, *swept)):
        raise UsageError(
            f"{dest} is inside scratch, which goes when the job ends", "give a DEST on shared storage"
        )
    return spec


def _check_typed(dest: str) -> None:
    if _REMOTE.match(dest):
        raise UsageError(
            f"{dest} is not a directory: results cannot be saved to a URL or another host",
            f"save to shared storage and upload from there; for a folder of that name, write ./{dest}",
        )
    if (variable := re.match(r"\$\{?[A-Za-z_]\w*\}?", dest)) and not os.path.isdir(variable[0]):
        raise UsageError(
            f"{dest} begins with a variable that the shell did not expand", "use double quotes, or none"
        )
