"""What `activate` would set, worked out on a node that has the copy of an environment."""

import contextlib
import glob
import json
import os
import subprocess
from pathlib import Path

from slurm_scratch.staging.agents.protocol import Worker
from slurm_scratch.staging.files import descriptors
from slurm_scratch.staging.run import env_relocation
from slurm_scratch.staging.stage_in import cache

# As conda does, it lets the scripts print, and goes on past one that fails.
_SOURCE_ALL = 'for script; do . "$script"; done >/dev/null </dev/null; exec /usr/bin/env -0'
_THE_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")
_TIMEOUT = 60


class Activation(Worker):
    def link_in_cache(self, copy: str, path: str) -> bool:
        """Links `path` to the copy's cache entry. Returns False if this node's copy is not in the cache."""
        if not os.path.islink(copy):
            return False
        directory, name = os.path.split(path)
        cache.link(os.readlink(copy), descriptors.open_directory(directory), name)
        return True

    def make_caches(self, directories: list[str]) -> bool:
        """Returns False on a node that has no cache."""
        try:
            for directory in directories:
                Path(directory).mkdir(0o700, exist_ok=True)
                os.utime(directory)  # The sweep takes this for its last use.
        except OSError:
            return False
        return True

    def activate(
        self, copy: str, original: str, inherited: dict[str, str]
    ) -> tuple[dict[str, str], list[tuple[str, str]]]:
        """Returns the variables to set, and the warnings with their hints."""
        warnings = env_relocation.warnings(copy)
        # Where the copy is not, as over ssh or on another cluster, no other Python must take its place.
        variables = {"PATH": f"{copy}/bin:{original}/bin:{inherited.get('PATH') or os.defpath}"}
        if "PYTHONHOME" in inherited:
            variables["PYTHONHOME"] = ""  # Python takes that for unset.
        if not env_relocation.is_conda(copy):
            return variables | {"VIRTUAL_ENV": copy}, warnings
        variables |= {"CONDA_PREFIX": copy, **_declared(copy)}
        if scripts := sorted(glob.glob(f"{glob.escape(copy)}/etc/conda/activate.d/*.sh")):
            try:
                variables |= _set_by(scripts, inherited | variables)
            except (OSError, subprocess.SubprocessError):
                hint = "if COMMAND needs their variables, set those in the job script"
                warnings.append(("the scripts in the environment's etc/conda/activate.d failed", hint))
        # The cache entry has another path on each node, but the link to it has the same.
        entry = os.path.realpath(copy)
        return {name: value.replace(entry, copy) for name, value in variables.items()}, warnings


def _declared(copy: str) -> dict[str, str]:
    """Returns the variables that packages declare. Those of `conda env config vars set` override them."""
    variables: dict[str, str] = {}
    state = f"{copy}/conda-meta/state"
    for path in [*sorted(glob.glob(f"{glob.escape(copy)}/etc/conda/env_vars.d/*")), state]:
        with contextlib.suppress(OSError, ValueError, KeyError), open(path, "rb") as file:
            found = json.load(file)
            variables |= found["env_vars"] if path == state else found
    return {name: str(value) for name, value in variables.items() if value != "***unset***"}


def _set_by(scripts: list[str], before: dict[str, str]) -> dict[str, str]:
    done = subprocess.run(
        ["/bin/bash", "-c", _SOURCE_ALL, "bash", *scripts],
        env=before,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT,
        check=True,
    )
    after = (os.fsdecode(line).partition("=") for line in done.stdout.split(b"\0")[:-1])
    return {
        name: value
        for name, _, value in after
        if before.get(name) != value and name.isidentifier() and name not in _THE_SHELLS_OWN
    }
