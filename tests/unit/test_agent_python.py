"""An agent on a node whose Python has another minor version than the caller's."""

import subprocess
import sys

import pytest

from slurm_scratch.slurm import step


@pytest.fixture
def command(tmp_path, monkeypatch):
    """From a caller whose libraries would break this Python, as another version's do."""
    (tmp_path / "re.py").write_text("raise AssertionError('SRE module mismatch')")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])

    def command(module):
        words = step.agent_command(module)
        words[words.index("{}.{}".format(*sys.version_info))] = "3.9"
        return words

    return command


def test_it_uses_the_nodes_own_libraries(command):
    done = subprocess.run(command("tarfile"), capture_output=True, text=True, check=False)
    assert "usage:" in done.stderr and "SRE" not in done.stderr


def test_it_names_both_versions_if_the_node_has_none(command):
    done = subprocess.run(command("not_installed"), capture_output=True, text=True, check=False)
    said = "it has Python {}.{}, but this command has 3.9".format(*sys.version_info)
    assert done.stderr.startswith(said) and done.stderr.count("\n") == 1
