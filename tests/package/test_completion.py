"""Bash completion offers the real commands and options."""

import os
import subprocess
import sys

import pytest
import typer

from slurm_scratch.cli.main import app
from tests.rigs.installed import CHECKOUT

_PRESS_TAB = """
source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
handler=$(complete -p "$1"); handler=${handler#*-F }; "${handler%% *}"; echo "${COMPREPLY[@]}"
"""


def offered(line):
    command = ["bash", "-c", _PRESS_TAB, CHECKOUT / "etc/completion/scratch.bash", *line.split(" ")]
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    return set(subprocess.check_output(command, env=env, text=True).split())


def commands(command, line="scratch"):
    yield pytest.param(line, command, id=line)
    for name, below in getattr(command, "commands", {}).items():
        if not below.hidden:
            yield from commands(below, f"{line} {name}")


@pytest.mark.parametrize(("line", "command"), list(commands(typer.main.get_command(app))))
def test_every_command_and_option_is_offered(line, command):
    shown = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
    options = {
        name for parameter in shown for name in parameter.opts if name[:2] == "--" and name[2:3] != " "
    }
    assert offered(f"{line} -") == options | {"--help"}
    if below := getattr(command, "commands", None):
        assert offered(f"{line} ") == {name for name in below if not below[name].hidden}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("slurm-scratch stage-", {"stage-in", "stage-out"}),
        ("scratch stage-in data --via ", {"auto", "direct", "relay", "sbcast"}),
        ("scratch stage-out --via s", {"sgather"}),
        ("scratch stage-in cache --sh", {"--shard"}),
        ("scratch stage-in ", set()),
        ("scratch run -- python --", set()),
    ],
)
def test_what_is_offered_fits_the_place(line, words):
    assert offered(line) == words
