"""The hooks' stand-ins do what the standard modules do."""

import json
import pickle

import pytest

from slurm_scratch import config, lean
from slurm_scratch.jobs import settings


@pytest.mark.parametrize(
    "value", [{'a\n"\\é\udcff😀': [1, -2.5, 1e22, 1e-7, True, False, None, {}], "": []}, "", 1 << 70]
)
def test_json_is_written_and_read_as_json_does(value):
    assert lean.dumps(value) == json.dumps(value)
    assert lean.loads(json.dumps(value) + "\n") == lean.loads(" " + json.dumps(value, indent=1)) == value


@pytest.mark.parametrize("text", ["", "{", '{"a": 1} x', "\0\0", '{"a": }', '"\n"'])
def test_what_is_not_json_is_a_value_error(text):
    with pytest.raises(json.JSONDecodeError):
        lean.loads(text)


class Pair(lean.NamedTuple):
    first: int
    second: int = 2


def test_a_named_tuple_takes_its_fields_and_no_others():
    pair = Pair(1)._replace(first=3)
    assert (pair.first, pair.second) == Pair(second=2, first=3) == pickle.loads(pickle.dumps(pair))
    for values, named in [((), {}), ((1, 2, 3), {}), ((1,), {"first": 1}), ((1,), {"third": 1})]:
        with pytest.raises(TypeError):
            Pair(*values, **named)


def test_the_saved_config_is_the_parsed_one_and_follows_each_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "DEFAULT_PATH", str(path := tmp_path / "config.yaml"))
    monkeypatch.setattr(config, "SAVED_PATH", str(tmp_path / "saved"))
    monkeypatch.setattr(settings, "_FORMER_ROOTS", str(tmp_path / "former"))
    for text in ("root: /a\ndisks: {include: [x]}\ncache: {max_size: 100%}", "root: /b"):
        path.write_text(text)
        parsed, saved = settings.load(), settings.load()
        assert parsed == saved == config.load()
        assert saved.root == text.split()[1]
