"""The config file, and sizes and times as people type them."""

import codecs
import json
import re

import pytest

from slurm_scratch import config, units
from slurm_scratch.admin.check import config_check
from slurm_scratch.config import Config, layers
from slurm_scratch.errors import UsageError
from slurm_scratch.jobs import settings
from tests.rigs.installed import CHECKOUT

DEFAULT = (CHECKOUT / "etc/config.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return config.load(str(tmp_path / "c.yaml"))

    return load


def test_the_shipped_file_shows_every_key_with_its_default(load):
    uncommented = re.sub(r"^( *)#(\w+:)", r"\1\2", DEFAULT, flags=re.MULTILINE)
    assert load(DEFAULT) == load(uncommented) == Config()
    keys = [
        key for name, value in Config()._asdict().items() for key in (name, *getattr(value, "_fields", ()))
    ]
    assert re.findall(r"^ *(\w+):", uncommented, re.MULTILINE) == [*keys, "hosts"]


@pytest.mark.parametrize("content", ["", "\n", "---\n", "# nothing", codecs.BOM_UTF8, "rescue:\n"])
def test_a_file_with_no_settings_gives_the_defaults(load, content):
    assert load(content) == Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_works(load, encoding):
    loaded = load("root: /nvme/\r\nrescue:\r\n  keep: 1-00:00:00\r\n  retry: 10:00\r\n".encode(encoding))
    assert (loaded.root, loaded.rescue.keep, loaded.rescue.retry) == ("/nvme", 86400, 600)


@pytest.mark.parametrize(
    ("content", "message", "hint"),
    [
        ("\nrescue:\n  kep: 1d", ":3: unknown key 'rescue.kep'", "did you mean 'keep'?"),
        ("keep: 1d", ":1: unknown key 'keep'", "indented under 'rescue:'"),
        ("root: /a\nroot: /b", ":2: 'root' is already set on line 1", "keep one"),
        ("rescue:\n\tkeep: 1d", ":2: YAML does not allow a tab", "use spaces"),
        ("\nroot:\xa0/nvme", ":2: a no-break space", "use spaces"),
        ("root: /", ":1: root: / belongs to the system", "/local"),
        ("root: //home/x", ":1: root: /home/x belongs to the system", "/local"),
        ("root: /local/../etc", "not an absolute path", "leave out '..'"),
        ("root: /a b", "must be a path of letters", "/local"),
        ("staging:\n  ports: 80-90", ":2: staging.ports", "50000-50100"),
        ("- root", "must hold 'key: value' lines", "root, jobs"),
        ("root: [", ":1: ", "key: value"),
    ],
)
def test_a_mistake_gets_its_file_line_and_fix(load, content, message, hint):
    with pytest.raises(UsageError, match=r"c\.yaml:\d") as caught:
        load(content)
    assert message in str(caught.value)
    assert hint in caught.value.hint


def test_a_named_file_must_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH_CONFIG", str(tmp_path / "missing"))
    with pytest.raises(UsageError, match="no such file"):
        config.load()


def test_sizes():
    assert {units.parse_size(text) for text in ("100G", "100 GiB", "100gb", "102400M")} == {100 << 30}
    assert units.parse_size("1.5K") == 1536
    assert [units.format_size(size) for size in (0, 1536, 147 << 30)] == ["0 B", "1.5 KiB", "147 GiB"]
    assert units.share_of(units.parse_share("25%"), 1000) == 250


def test_times():
    typed = {"10m": 600, "1h30m": 5400, "3 days": 259200, "1-00:00:00": 86400, "1-12": 129600, "2:03": 123}
    assert {text: units.parse_duration(text) for text in typed} == typed
    assert [units.format_duration(seconds) for seconds in (0.44, 185, 3600)] == ["0.4s", "3m 5s", "1h"]


@pytest.mark.parametrize("parse", [units.parse_size, units.parse_share, units.parse_duration])
@pytest.mark.parametrize("text", ["", "100", "-1m", "1e3m", "nan", "1 parsec", "101%", "\u0661m"])
def test_what_could_be_misread_is_refused(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)


def test_check_gives_every_mistake_and_missing_program_at_once(scratch, tmp_path):
    (file := tmp_path / "new.yaml").write_text(
        f"root: /\r\njobs:\r\n\ttmpdir: maybe\r\n  task_prolog: {tmp_path}/none\r\nrescue: 3\r\nkeep: 1d\r\n"
        f"health:\r\n  program: {file}\r\n"
    )
    done = scratch("check", "--config", file, "--json", status=1)
    assert [fault["message"].removeprefix(str(file)) for fault in json.loads(done.stdout)["faults"]] == [
        ":1: root: / belongs to the system",
        ":3: YAML does not allow a tab here",
        ":3: jobs.tmpdir: 'maybe' is neither true nor false",
        ":5: rescue must hold 'key: value' lines",
        ":6: unknown key 'keep'",
        f": jobs.task_prolog: {tmp_path}/none does not exist on this host",
        f": health.program: {file} is not executable on this host",
    ]
    file.write_text("health:\n  program: /bin/true\n")
    assert scratch("check", "--config", file).stdout == ""
    assert "no such file" in scratch("check", "--config", tmp_path / "none", status=2).stderr


def test_check_names_settings_that_load_but_cannot_do_what_they_say(scratch, tmp_path):
    (own := tmp_path / "own").touch(0o700)
    (file := tmp_path / "new.yaml").write_text(
        f"""
        jobs: {{task_prolog: {own}}}
        disks:
          fallback: /local/slow
          exclude: [/dev/nvme0n1, nvme1n1, "nvme-Dell*", /dev/disk/by-id/nvme-x, nvme_card0]
          include: [/dev/sd*]
          partitions: [nvme0n1p3]
        staging: {{relay: no, via: relay, network: [1.2.3, ib0, 4.5.6]}}
        health: {{textfile: /var/lib/metrics/scratch.txt, program: {own}}}
        """
    )
    said = scratch("check", "--config", file, status=1).stdout
    assert "'1.2.3' and '4.5.6' are neither" in said
    assert re.findall(r"yaml[:\d]* (\S+): (\S+)", said) == [
        ("staging.network", "'1.2.3'"),
        ("jobs.task_prolog", str(own)),
        ("disks.include", "/dev/sd*"),
        ("disks.exclude", "/dev/nvme0n1"),
        ("disks.exclude", "nvme1n1"),
        ("disks.partitions", "nvme0n1p3"),
        ("disks.fallback", "/local/slow"),
        ("staging.via", "relay"),
        ("health.textfile", "/var/lib/metrics/scratch.txt"),
    ]


def faults(tmp_path, content):
    (file := tmp_path / "new.yaml").write_text(content)
    return [
        f"{fault.message}; {fault.fix}".removeprefix(str(file)) for fault in config_check.faults(str(file))
    ]


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("exclude: nvme-A, nvme-B", "read as one name"),
        ("exclude:\n    nvme-A\n    nvme-B", "read as one name"),
        ("exclude:\n    -nvme-A", "read as one name"),
        ("exclude: |\n    Dell A\n    Dell B", "read as one name"),
        ("exclude: nvme0n*", "change between boots"),
        ("exclude: nvme-A[12]", "its [ is taken"),
        ("include: “Dell A”", "its “ is taken"),
        ("partitions: nvme-*-part3", "its * is taken"),
        ("exclude: [*Dell*]", "put it in quotes"),
        ("exclude: *Dell", "put it in quotes"),
    ],
)
def test_check_names_a_list_of_disks_that_would_match_none(tmp_path, line, why):
    (fault,) = faults(tmp_path, f"disks:\n  {line}\n")
    assert why in fault


def test_check_passes_models_ids_and_wildcards(tmp_path):
    names = "Dell Ent NVMe CM6 RI 1.92TB, nvme_card0, '*MZQL2*', nvme-eui.01, /dev/disk/by-id/wwn-0x5"
    assert faults(tmp_path, f"disks:\n  exclude: [{names}]\n") == []


@pytest.mark.parametrize(
    ("script", "mode", "why", "root_can"),
    [
        ("#!/usr/bin/env sh\r\n", 0o755, "has Windows line ends", False),
        ("#! /no/sh -e\n", 0o755, "needs /no/sh, which does not exist", False),
        ("#!/bin/sh\n", 0o711, "only its owner can read", True),
    ],
)
def test_check_names_a_script_that_cannot_start(tmp_path, mocker, script, mode, why, root_can):
    mocker.patch.object(
        config_check, "_why_unreachable", return_value=""
    )  # pytest's directories are private.
    (program := tmp_path / "program").write_bytes(script.encode())
    program.chmod(mode)
    found = faults(tmp_path, f"jobs:\n  task_prolog: {program}\nhealth:\n  program: {program}\n")
    assert [why in fault for fault in found] == [True] * (1 if root_can else 2)


def test_check_names_a_task_prolog_that_users_cannot_reach(tmp_path):
    (private := tmp_path / "private").mkdir(0o700)
    (program := private / "program").write_text("#!/bin/sh\n")
    program.chmod(0o755)
    (fault,) = faults(tmp_path, f"jobs:\n  task_prolog: {program}\nhealth:\n  program: {program}\n")
    assert fault.startswith(f": jobs.task_prolog: {program} is in {private}, which only its owner can enter")


def test_a_tab_before_a_comment_or_a_line_end_hides_no_mistake(tmp_path):
    content = "root: /a\t# here\n\t\njobs:\t\r\n\t# why\n  tmpdir: maybe\t\n"
    assert faults(tmp_path, content) == [":5: jobs.tmpdir: 'maybe' is neither true nor false; correct it"]


def test_what_stops_the_parser_is_said_in_full(tmp_path):
    assert faults(tmp_path, "root: /a\n---\nroot: /b\n") == [
        ":2: a second document starts here; remove the ---"
    ]
    assert "names no character" in faults(tmp_path, 'root: "\\UFFFFFFFF"')[0]


UNLIKE_NODES = """
rescue: {keep: 1d, retry: 1m}
hosts:
  gpu[01-16], Big1:
    disks: {expect: 8, kinds: [NVMe, sata-ssd]}
    rescue: {keep: 7d}
  gpu16:
    disks: {expect: 7}
"""


@pytest.fixture
def site(tmp_path):
    (tmp_path / "c.yaml").write_text(UNLIKE_NODES)
    (tmp_path / "c.d").mkdir()
    (tmp_path / "c.d/20-b.yaml").write_bytes(codecs.BOM_UTF8 + b"rescue:\r\n  keep: 2d\r\n")
    (tmp_path / "c.d/10-a.yml").write_text("rescue: {keep: 5d, max_size: 10%}")
    for ignored in "30-c.yaml~", "30-c.yaml.dpkg-old", ".30-c.yaml":
        (tmp_path / "c.d" / ignored).write_text("[")
    return str(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("host", "expect", "days"),
    [("gpu01", 8, 7), ("gpu16.example.org", 7, 7), ("big1", 8, 7), ("gpu1", 0, 2), ("gpu160", 0, 2)],
)
def test_sections_override_drop_ins_which_override_the_file(site, mocker, host, expect, days):
    mocker.patch("slurm_scratch.config.host", return_value=host)
    found = config.load(site)
    assert (found.disks.expect, found.rescue.keep / 86400) == (expect, days)
    assert (found.rescue.retry, found.rescue.max_size) == (60, 0.1)


def test_check_shows_what_a_host_gets_and_from_where(site, scratch, tmp_path):
    shown = scratch("check", "--config", site, "--host", "gpu16").stdout.replace(f"{tmp_path}/", "")
    assert [re.split(r"\s{2,}", line) for line in shown.splitlines()[1:]] == [
        ["disks.expect", "7", "c.yaml, for gpu16"],
        ["disks.kinds", "[nvme, sata-ssd]", "c.yaml, for gpu[01-16],Big1"],
        ["rescue.keep", "7d", "c.yaml, for gpu[01-16],Big1"],
        ["rescue.max_size", "10%", "c.d/10-a.yml"],
        ["rescue.retry", "1m", "c.yaml"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hosts:\n  n[1-:\n    rescue: {keep: 1d}", ":2: 'n[1-' is not a list of nodes"),
        ("hosts:\n  n[1-9999999]:\n    rescue: {keep: 1d}", ":2: '1-9999999' is not a range"),
        ("hosts:\n  other:\n    rescue: {kep: 1d}", ":3: unknown key 'rescue.kep'"),
        ("hosts:\n  n1:\n    root: /nvme", ":2: n1: root must be the same on every host"),
        ("hosts:\n  n1:\n    hosts: {n2: {}}", ":2: n1: hosts cannot be nested"),
        ("hosts:\n  n1: {}\n  n1: {}", ":3: 'n1' already has a section"),
        ("hosts: [n1]", ":1: hosts must hold lists of hosts"),
        ("disks: {kinds: ssd}", ":1: disks.kinds: 'ssd' is not one of nvme, sata-ssd"),
    ],
)
def test_a_mistake_in_a_drop_in_or_any_hosts_section_is_named(site, tmp_path, text, message):
    (tmp_path / "c.d/50-new.yaml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(f"50-new.yaml{message}")):
        config.load(site)
    assert message in config_check.faults(site)[0].message


def test_check_names_what_cannot_work_on_only_some_hosts(tmp_path):
    (fault,) = faults(tmp_path, "staging: {via: relay}\nhosts:\n  n[3-9]:\n    staging: {relay: no}")
    assert fault.startswith(", for n3: staging.via")


def test_a_section_that_names_the_node_but_not_its_host_is_a_fault(site, mocker, monkeypatch):
    monkeypatch.setenv("SCRATCH_CONFIG", site)
    mocker.patch("slurm_scratch.config.host", return_value="ip-10-0-0-7")
    (fault,) = config_check.misnamed_sections("gpu02")
    assert "does not apply to gpu02, whose hostname is ip-10-0-0-7" in fault.message


def test_hooks_follow_a_new_drop_in_and_a_new_host_name(site, tmp_path, mocker):
    mocker.patch.multiple(config, DEFAULT_PATH=site, SAVED_PATH=str(tmp_path / "saved"))
    host = mocker.patch("slurm_scratch.config.host", return_value="gpu01")
    parse = mocker.spy(layers, "parse")
    first, parses = settings.load(), parse.call_count
    assert (settings.load(), parse.call_count) == (first, parses)
    host.return_value = "gpu16"
    assert settings.load().disks.expect == 7
    (tmp_path / "c.d/90-new.yaml").write_text("disks: {level: 1}")
    assert settings.load().disks.level == 1
    (tmp_path / "c.d/90-new.yaml").write_text("disks: {level: 2}")
    assert settings.load().disks.level == 1
