"""The usage log, and its sums."""

import time
from pathlib import Path

import pytest

from slurm_scratch import usage
from slurm_scratch.admin.report import usage_report
from slurm_scratch.jobs import history, places, trash
from slurm_scratch.units import MiB

ALICE = history.Owner("7", 100, 1000, "first.last@corp")


def summed(root, since=0):
    return usage_report.by_user(str(root), since, time.time() + 1)


def test_a_job_is_counted_as_it_is_deleted_with_its_cache_hits(tmp_path):
    root, job = str(tmp_path), tmp_path / f"scratch/{ALICE.user}/7"
    places.lay_out(root)
    job.mkdir(parents=True)
    (job / "data").write_bytes(b"x" * 2 * MiB)
    (job / "second name").hardlink_to(job / "data")
    for size in (1000, 500):
        usage.log_cache_hit(root, ALICE.user, "7", size)
    usage.log_cache_hit(root, ALICE.user, "8", 1)
    trash.put(root, str(job), None, ALICE.label)
    trash.delete(root, *trash.read_all(root))
    (user,) = summed(root)
    assert (user["user"], user["jobs"], user["bytes"] // MiB) == (ALICE.user, 1, 2)
    assert (user["cache_hits"], user["cache_bytes"]) == (2, 1500)


def test_parts_of_a_job_add_up_and_spoilt_or_newer_lines_cost_no_others(tmp_path):
    history.add(str(tmp_path), "deleted", ALICE, bytes=1)
    (day,) = tmp_path.glob("*/usage/*")
    with day.open("ab") as log:
        log.write(b'{"format": 99}\n\0\0\xff\n{"format": 1, "ti')
    history.add(str(tmp_path), "deleted", ALICE, bytes=2)
    history.add(str(tmp_path), "deleted", ALICE._replace(started=200), bytes=2)
    history.add(str(tmp_path), "dropped", ALICE._replace(user="\x1b[2J", uid=5), bytes=9)
    total = usage_report.total(users := summed(tmp_path))
    assert [total[name] for name in ("jobs", "bytes", "largest_bytes", "dropped", "dropped_bytes")] == [
        2,
        5,
        3,
        1,
        9,
    ]
    assert "\x1b" not in usage_report.as_text(users)


def test_a_period_holds_its_own_events_and_old_days_are_pruned(tmp_path, mocker):
    now = time.time()
    for days in (400, 10, 0):
        mocker.patch("time.time", return_value=now - days * 86400)
        history.add(str(tmp_path), "rescued", ALICE)
    assert [
        summed(tmp_path, usage_report.moment(since, ""))[0]["rescued"]
        for since in ("7d", "30 days", "2001-01-01")
    ] == [1, 2, 3]
    history.prune(str(tmp_path))
    assert len(list(Path(tmp_path).glob("*/usage/*"))) == 2


@pytest.mark.parametrize(
    "options",
    ["--since=7", "--since=March", "--until=2026-13-01", "--since=2026-13", "--since=1d --until=2d"],
)
def test_a_period_that_makes_no_sense_is_refused(scratch, options):
    assert "scratch: --" in scratch("report", *options.split(), status=2).stderr


def test_a_save_is_logged_for_each_dest_and_a_broken_log_fails_nothing(mocker):
    syslog = mocker.patch("syslog.syslog")
    usage.log_save("run", "7", ["/a", "/b\n", "/a"], "no space")
    assert [call.args[1].partition(" could not save to ")[2] for call in syslog.call_args_list] == [
        "/a: no space",
        "/b\\n: no space",
    ]
    syslog.side_effect = OSError
    usage.log_save("rescue", "7", ["/a"], size=1)


@pytest.mark.parametrize(
    "spoilt",
    [('"user"', '"usar"'), ('"bytes": 1', '"bytes": "1"'), ('"job": "7"', '"job": []'), ("1000", "null")],
)
def test_a_line_that_is_still_json_but_is_spoilt_costs_no_others(tmp_path, spoilt):
    history.add(str(tmp_path), "deleted", ALICE._replace(started=1), bytes=1)
    (day,) = tmp_path.glob("*/usage/*")
    start, _, rest = day.read_text().partition('"event"')
    day.write_text(start + '"event"' + rest.replace(*spoilt))
    history.add(str(tmp_path), "deleted", ALICE, bytes=2)
    assert [(user["jobs"], user["bytes"]) for user in summed(tmp_path)] == [(1, 2)]


def test_a_month_is_not_taken_for_days_and_hours_and_sacct_s_forms_work(mocker):
    mocker.patch("time.time", return_value=1e9)
    assert usage_report.moment("2026-03", "") == usage_report.moment("2026-03-01", "")
    assert usage_report.moment("2026-3-1", "") == usage_report.moment("2026-03-01", "")
    ages = {"now": 0, "now-2days": 2, "2 days ago": 2, "2-00:00:00": 2}
    assert {text: (1e9 - usage_report.moment(text, "")) / 86400 for text in ages} == ages


@pytest.mark.needs("root")
def test_the_period_is_shown_as_it_was_understood(job):
    job.env["TZ"] = "UTC"
    said = job("report", "--since=99999999999w", "--until=2026-03-01").stderr
    assert "from 1970-01-01 00:00 to 2026-03-01 00:00" in said


@pytest.mark.needs("root")
def test_a_disk_that_is_not_mounted_is_not_reported_as_unused(scratch, tmp_path):
    (tmp_path / "config.yaml").write_text(f"root: {tmp_path}/local\ndisks: {{expect: 1}}\n")
    assert "is not mounted" in scratch("report", "--json", status=1).stderr


@pytest.mark.needs("root")
def test_a_name_that_the_terminal_cannot_show_is_escaped(job, tmp_path):
    history.add(f"{tmp_path}/local", "rescued", ALICE._replace(user="李"))
    job.env["PYTHONIOENCODING"] = "latin-1"
    assert "\\u674e" in job("report").stdout


def test_a_job_counts_at_its_peak_with_what_it_moved(tmp_path):
    history.add(str(tmp_path), "peak", ALICE, bytes=100 * MiB)
    moved = {"staged_bytes": 8 * MiB, "relay_bytes": 4 * MiB, "cache_bytes": 2 * MiB, "saved_bytes": MiB}
    history.add(str(tmp_path), "deleted", ALICE, bytes=0, **moved)
    row = usage_report.as_text(summed(tmp_path)).splitlines()[1]
    assert " ".join(row.split()[1:12]) == "1 100 MiB 100 MiB 8 MiB 1 MiB 6 MiB"
