"""The man pages describe the options and keys that exist."""

import re
import subprocess

import pytest
import typer.main

from slurm_scratch import config
from slurm_scratch.cli.main import app
from slurm_scratch.config import Config
from slurm_scratch.config.parse import parse
from tests.rigs.installed import CHECKOUT

MAN = CHECKOUT / "docs/man"


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            names = (each for param in command.params for each in param.opts + param.secondary_opts)
            yield prefix + name, {option for option in names if option.startswith("--")}


def test_scratch_1_has_each_command_with_exactly_its_options():
    sections = (MAN / "scratch.1").read_text().replace("\\-", "-").split("\n.SS ")[1:]
    described = {
        re.match(r"[a-z-]+( [a-z]+)?", section)[0]: set(re.findall(r"^\.B\w? (--[a-z-]+)", section, re.M))
        for section in sections
    }
    assert described == dict(commands(typer.main.get_command(app)))


def test_the_config_page_has_each_key_with_its_default():
    described = re.findall(r'^\.BR (\S+) ":(.*)"$', (MAN / "slurm-scratch.yaml.5").read_text(), re.M)
    sections = Config()._asdict().items()
    keys = [f"{name}.{key}" for name, section in sections for key in getattr(section, "_fields", ())]
    assert [key for key, _ in described] == ["root", *keys]
    for key, default in described:
        text = key.replace(".", ":\n  ") + f":{default}"
        assert config.from_settings(parse(text.encode(), key)) == Config()


@pytest.mark.needs("man")
@pytest.mark.parametrize("page", sorted(MAN.iterdir()), ids=lambda page: page.name)
def test_a_man_page_renders_without_a_warning(page):
    done = subprocess.run(["man", "--warnings", "-l", page], capture_output=True, text=True, check=True)
    assert (done.stderr, "SEE ALSO" in done.stdout) == ("", True)


def test_no_summary_in_the_help_is_cut_short(scratch):
    summaries = scratch("--help").stdout.partition("Commands:")[2]
    assert "stage-in" in summaries
    assert "..." not in summaries
