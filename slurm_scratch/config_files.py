"""Finds and reads the files that make up a config. Hooks import this, to see whether any has changed."""

import os

from slurm_scratch.lean import dumps

LARGEST = 1 << 20


def read(path: str) -> dict[str, bytes]:
    """`path` if it exists, then its drop-ins in the order of their names: config.d/*.yaml for config.yaml."""
    directory = f"{os.path.splitext(path)[0]}.d"
    names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
    drop_ins = [name for name in names if name.lower().endswith((".yaml", ".yml")) and name[0] != "."]
    contents = {}
    for file in [path, *(f"{directory}/{name}" for name in drop_ins)]:
        try:
            with open(file, "rb") as opened:
                contents[file] = opened.read(LARGEST + 1)
        except FileNotFoundError:
            if file != path:
                raise
    return contents


def host() -> str:
    """Provisioning runs before slurmd, so this cannot be Slurm's name for the node."""
    return os.uname().nodename


def fingerprint(contents: dict[str, bytes]) -> str:
    """All that this host's settings depend on."""
    texts = {file: content.decode("latin-1") for file, content in contents.items()}
    return dumps([host(), texts])
