"""The fleet's reports: who may own their directory, and what the commands make of them."""

import json
import os
import re
import shutil
import time

import msgspec
import pytest

from slurm_scratch.admin.fleet import nodes, publish, usage, views
from slurm_scratch.admin.fleet.directory import Directory
from slurm_scratch.admin.fleet.schema import Fault, State
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import history
from tests.rigs import reports
from tests.rigs.installed import public_directory

pytestmark = pytest.mark.needs("root")


@pytest.fixture
def path():
    parent = public_directory("fleet")
    (parent / "reports").mkdir(0o700)
    yield parent / "reports"
    shutil.rmtree(parent)


@pytest.fixture
def fleet(path, scratch, tmp_path):
    (tmp_path / "config.yaml").write_text(f"fleet: {{directory: {path}}}")
    return Directory(str(path))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.chmod(0o1777),
        lambda path: path.chmod(0o770),
        lambda path: os.chown(path, 61001, 0),
        lambda path: path.parent.chmod(0o777),
        lambda path: os.chown(path.parent, 61001, 0),
    ],
)
def test_a_directory_that_a_user_can_write_or_replace_is_refused(path, spoil):
    spoil(path)
    with pytest.raises(ScratchError, match="a user can write to"):
        Directory(str(path))
    assert list(path.iterdir()) == []


def test_a_users_link_to_a_directory_of_roots_is_refused(path):
    path.parent.chmod(0o1777)
    (link := path.with_name("link")).symlink_to(path)
    Directory(str(link))
    os.lchown(link, 61001, 0)
    with pytest.raises(ScratchError, match="a user can write to"):
        Directory(str(link))


def test_alike_faults_and_silent_nodes_are_folded(fleet, path, scratch):
    for number in range(1, 13):
        full = Fault("space", f"/local has only {number} MiB free", "wait", False)
        faults = [Fault("write", "/local is read-only", "see dmesg", True)] if number in (9, 10, 11) else []
        age = 7300 + number if number in (4, 5) else 0
        fleet.write(reports.state(f"n{number}", age, faults=faults + [full] * (number < 3)))
    (path / "n6.state").write_text('{"format": 1, "node": "n6"')
    (path / "n7.state").write_text('{"format": 2}')
    os.chown(path / "n8.state", 61001, 0)
    shown = scratch("check", "--fleet", status=1)
    assert [line.partition("; fix")[0] for line in shown.stdout.splitlines()] == [
        "n[9-11]: critical: /local is read-only",
        "n[1-2]: warning: /local has only 1 MiB free (as on n1)",
        "n7: warning: a later version of slurm-scratch wrote its report",
        "n[4-5]: warning: has not reported for over 2h",
        "n6: warning: its report is damaged",
        "n8: warning: root did not write its report",
    ]
    assert "10 of 12 nodes" in shown.stderr
    critical = json.loads(scratch("check", "--fleet", "--critical", "--json", status=1).stdout)
    assert [found["node"] for found in critical["nodes"]] == ["n9", "n10", "n11"]


def test_a_node_that_is_off_or_deleted_is_at_fault_only_for_unsaved_results(fleet, mocker):
    states = {"off1": "idle~", "off2": "idle~", "new": "idle", "unused": "idle~"}
    mocker.patch.object(nodes, "_slurm_states", return_value=states)
    for node in "off1", "off2", "gone1", "gone2":
        fleet.write(reports.state(node, 9000, parked=[reports.parked("7", "alice")] * node.endswith("2")))
    faults = views.faults_by_node(nodes.load(fleet))
    assert {node: fault.message for node, (fault,) in faults.items()} == {
        "gone2": "is no longer in Slurm, and had unsaved results",
        "new": "has never reported",
        "off2": "is powered down, and had unsaved results",
    }


def test_a_users_results_and_cache_are_found_on_nodes_that_are_down(fleet, scratch):
    cached = [reports.cached("alice", "/data/a"), reports.cached("bob", "/data/b")]
    parked = [reports.parked("7", "alice"), reports.parked("8", "bob")]
    fleet.write(reports.state("n1", cached=cached))
    fleet.write(reports.state("n2", 7200, cached=cached, parked=parked))
    shown = scratch("status", "--fleet", "--user", "alice").stdout
    assert re.search(r"^n2 \(2h.* ago\) +7 +alice .*disk quota exceeded$", shown, re.M), shown
    assert re.search(r"^/data/a .* n\[1-2\]$", shown, re.M) and "bob" not in shown
    listed = json.loads(scratch("cache", "list", "--fleet", "--user", "bob", "--json").stdout)
    assert [(row["node"], row["source"]) for row in listed] == [("n1", "/data/b"), ("n2", "/data/b")]


def test_use_adds_up_over_nodes_and_outlives_a_nodes_disk(fleet, scratch, tmp_path, mocker):
    def report(node, disk, job, size, days_ago=0):
        clock = mocker.patch("time.time", return_value=time.time() - days_ago * usage.DAY)
        history.add(str(tmp_path / disk), "deleted", history.Owner(job, 1, 5, "alice"), bytes=size)
        publish.write_logs(fleet, node, str(tmp_path / disk), disk)
        mocker.stop(clock)

    report("n1", "first", "1", 1000, days_ago=40)
    report("n1", "first", "2", 1, days_ago=2)
    report("n1", "first", "3", 2)
    report("n1", "first", "4", 4)
    report("n1", "blank again", "5", 8)
    report("n2", "other", "6", 16)
    for since, expected in ("30d", (5, 31, 16)), ("60d", (6, 1031, 1000)):
        (user,) = json.loads(scratch("report", "--fleet", "--since", since, "--json").stdout)["users"]
        assert (user["jobs"], user["bytes"], user["largest_bytes"]) == expected
    assert [usage.owner_of(job, fleet) for job in ("3", "33")] == ["alice", None]


def test_a_name_that_is_not_utf8_stops_no_report(fleet):
    fields = msgspec.to_builtins(reports.state("n1", cached=[reports.cached("alice", "")]))
    fields["cached"][0]["source"] = os.fsdecode(b"/data/\xff\x1b" + b"x" * 60_000)
    fleet.write(msgspec.convert(publish._printable_strings(fields), State))
    assert fleet.read("n1", State).cached[0].source.startswith("/data/\\xff\\x1bx")


@pytest.mark.parametrize(
    "words", ["status 1 --fleet", "status --mine --fleet", "check --fleet --drain", "check --host n1"]
)
def test_options_that_contradict_are_refused(scratch, words):
    scratch(*words.split(), status=2)
