"""The parts of the hooks and the sweep that need no root."""

import json
import math
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

from slurm_scratch import layout
from slurm_scratch.errors import ScratchError
from slurm_scratch.jobs import legacy, places, records, sizes, tree
from slurm_scratch.jobs.outcome import Report
from slurm_scratch.jobs.parked import Parked
from slurm_scratch.jobs.rescue import retention
from slurm_scratch.jobs.sweep import tmp_fs
from slurm_scratch.slurm import power, queue
from slurm_scratch.staging.run import notes

RECORD = records.Record("7", "alice", 1000, 1000, 0, "n1", "n1", "boot", 1.5, ["7"])


def grow(top, outside, seed):
    chance, directories = random.Random(seed), [top]
    top.mkdir()
    for number in range(200):
        path = chance.choice(directories) / (
            chance.choice(["-", "\n", "\udcff", " ", "a" * 20]) + str(number)
        )
        match chance.randrange(5):
            case 0:
                path.mkdir()
                directories.append(path)
            case 1:
                path.symlink_to(chance.choice([outside, outside / "file", "..", "missing"]))
            case 2:
                os.mkfifo(path)
            case 3:
                os.link(outside / "file", path)
            case _:
                path.write_bytes(bytes(chance.randrange(9000)))


@pytest.mark.parametrize("seed", range(5))
def test_any_tree_is_measured_like_du_and_deleted_with_nothing_beyond_it(tmp_path, seed):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("precious")
    grow(tmp_path / "job", outside, seed)
    du = subprocess.run(["du", "-sB1", tmp_path / "job"], capture_output=True, check=True).stdout
    assert tree.measure(str(tmp_path / "job")) == int(du.split()[0])
    with tree.Directory(str(tmp_path)) as top:
        assert tree.delete(top, "job") is None
    assert list(tmp_path.iterdir()) == [outside]
    assert (outside / "file").read_text() == "precious"


def test_deletion_stops_when_its_directory_is_moved_elsewhere(tmp_path):
    for path in ("job/a/b", "job/a/c", "live/b", "live/c"):
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "file").touch()
    moved = []

    def move_once():
        if not moved:
            entered = next(
                path for path in (tmp_path / "job/a").iterdir() if path.stat().st_mode & 0o777 == 0o700
            )
            moved.append(entered.rename(tmp_path / "live/moved"))

    for path in (tmp_path / "job/a").iterdir():
        path.chmod(0o755)
    with tree.Directory(str(tmp_path)) as top:
        assert "moved" in str(tree.delete(top, "job", move_once))
    assert (tmp_path / "live/b/file").exists()
    assert (tmp_path / "live/c/file").exists()


def test_records_are_told_from_damaged_and_newer_ones(tmp_path):
    root = str(tmp_path)
    records.save(root, RECORD)
    directory = tmp_path / ".slurm-scratch/jobs"
    for name, text in {"8": "", "9": "[]", "10": '{"format": 1}', "11": '{"format": 99}'}.items():
        (directory / name).write_text(text)
    assert records.survey(root) == ([RECORD], ["11"])
    assert records.damaged(root) == {"8", "9", "10"}


def test_a_record_may_lack_the_fields_that_have_a_default(tmp_path):
    required = {name: getattr(RECORD, name) for name in RECORD._fields if name not in RECORD._field_defaults}
    (tmp_path / "7").write_text(json.dumps({"format": 1, **required}))
    assert records.load(tmp_path / "7") == RECORD
    del required["uid"]
    (tmp_path / "7").write_text(json.dumps({"format": 1, **required}))
    assert records.load(tmp_path / "7") is None


def test_a_release_with_a_new_format_of_notes_has_a_new_format_of_records():
    assert records.FORMAT >= notes.FORMAT


def test_only_this_hosts_record_with_another_boot_id_is_from_an_earlier_boot():
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    ours = RECORD._replace(host=os.uname().nodename)
    assert records.is_from_earlier_boot(ours)
    assert not records.is_from_earlier_boot(ours._replace(boot=boot))
    assert not records.is_from_earlier_boot(ours._replace(host=f"not-{ours.host}"))


@pytest.mark.parametrize("seed", range(20))
def test_the_size_limit_holds_and_spares_users_within_an_equal_share(seed):
    chance = random.Random(seed)
    items = [
        Parked(
            str(number),
            RECORD._replace(uid=chance.randrange(3)),
            number,
            size=chance.choice([0, 1, 5, 40, 99]),
        )
        for number in range(10)
    ]
    dropped = retention.over_limit(items, 90)
    assert sum(item.size for item in items if item not in dropped) <= 90
    for item in dropped:
        assert item.size
        assert sum(other.size for other in items if other.record.uid == item.record.uid) > 30


@pytest.mark.parametrize(
    ("sizes", "needed", "dropped"),
    [([50, 10], 20, [0]), ([50, 10], 55, [0, 1]), ([50, 1], 100, [0]), ([5, 1], 1000, []), ([50], 0, [])],
)
def test_results_make_room_for_jobs_only_as_far_as_that_helps(sizes, needed, dropped):
    items = [Parked("", RECORD._replace(uid=uid), 0, size=size) for uid, size in enumerate(sizes)]
    assert [item.record.uid for item in retention.to_free(items, needed)] == dropped


@pytest.mark.parametrize(
    ("request_", "count"),
    [
        ("N/A", 0),
        ("gres:scratch:10", 10),
        ("gres/gpu:a100:2,gres/scratch:2K", 2048),
        ("gres/scratch:fast:5", 5),
        ("gres/scratch=5", 5),
        ("gres:scratch", 1),
        ("gres:scratch2:7,gres:gpu:scratch:3", 0),
    ],
)
def test_gres_counts(request_, count):
    assert queue.gres_count(request_, "scratch") == count


@pytest.mark.parametrize("script", ["exit 1", "echo CLUSTER: a", "echo 'squeue: error: no reply' >&2"])
def test_a_doubtful_answer_is_not_an_empty_node(tmp_path, script):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "squeue").chmod(0o755)
    with pytest.raises(ScratchError, match="squeue"):
        queue.jobs_on("n1", {"PATH": str(tmp_path)}, 10)


def test_a_long_run_of_charged_project_ids_is_not_searched_to_its_end(tmp_path, mocker):
    charged = range(sizes.FIRST_PROJECT, sizes.FIRST_PROJECT + 100_000)
    usage = mocker.patch.object(
        sizes.quota, "usage", side_effect=lambda _, project: tree.Size(project in charged, 0)
    )
    assert sizes.free_project(str(tmp_path)) >= charged.stop
    assert usage.call_count < 300


def test_every_component_of_a_requeued_job_is_expected_back(tmp_path):
    for still_running in ["7", "8"], ["8"]:
        records.remember(str(tmp_path), RECORD._replace(components=still_running))
    assert [record.components for record in records.all_ended(str(tmp_path))] == [["7", "8"]]


def test_tmp_fs_is_left_alone_while_a_job_with_no_record_runs(tmp_path, mocker):
    os.makedirs(f"{layout.tmp_fs(str(tmp_path))}/spmix_appdir_5.0")
    mocker.patch("os.lstat", return_value=os.stat_result([0o40700, 1, 1, 1, 54321, 1, 0, 0, 0, 0]))
    put = mocker.patch.object(tmp_fs.trash, "put")
    for running in {"5"}, set():
        mocker.patch.object(tmp_fs.steps, "jobs", return_value=running)
        tmp_fs.clear(str(tmp_path), Report())
        assert put.called == (not running)


def test_a_record_is_stored_in_format_3(tmp_path):
    records.write(str(tmp_path / "7"), RECORD)
    assert (tmp_path / "7").read_text() == (
        '{"format": 3, "job": "7", "user": "alice", "uid": 1000, "gid": 1000, "attempt": 0, "node": "n1", '
        '"host": "n1", "boot": "boot", "started": 1.5, "components": ["7"], "limit": 0, "project": 0, '
        '"groups": null, "reserved": 0, "inode": 0, "generation": 0, "requeued": false}\n'
    )


def test_ended_records_of_format_2_are_moved_out_of_sight_and_kept_as_long_as_before(tmp_path):
    places.lay_out(root := str(tmp_path))
    for place, job, age in ("ended", "7", 60), ("ended", "8", 3600), ("requeued", "9", 3600):
        fields = dict(list(RECORD._replace(job=job)._asdict().items())[:13])
        places.write(path := places.state(root, f"{place}/{job}"), json.dumps({"format": 2, **fields}))
        os.utime(path, (time.time() - age,) * 2)
    legacy.migrate(root)
    records.prune(root)
    assert records.all_ended(root) == [RECORD, RECORD._replace(job="9", requeued=True)]
    assert not {"ended", "requeued"} & set(os.listdir(layout.state_dir(root)))


@pytest.mark.parametrize(
    ("own", "partitions", "config", "expected"),
    [
        ("", ["GLOBAL"], "SuspendTime = 300 sec", 300),
        ("", ["GLOBAL"], "SuspendTime = INFINITE", math.inf),
        ("", ["GLOBAL", "60", "9"], "SuspendTime = NONE", 60),
        ("", ["INFINITE", "60"], "SuspendTime = 300 sec", math.inf),
        ("SuspendTime=60", ["INFINITE"], "SuspendTime = INFINITE", 60),
        ("", ["60"], "SuspendExcNodes = gpu1,n[1-2]", math.inf),
        ("", ["60"], "SuspendExcNodes = n[1-4]:2", 60),
        ("", ["60"], "SuspendExcNodes = gpu[1-4]:2,n1", math.inf),
        ("", ["60"], "SuspendExcNodes = (null)\nSuspendExcParts = p0,other", math.inf),
        ("State=MIXED+POWER_DOWN", ["INFINITE"], "SuspendExcNodes = n1", 0),
    ],
)
def test_when_slurm_may_power_a_node_off(own, partitions, config, expected):
    lines = [f"PartitionName=p{n} SuspendTimeout=9 SuspendTime={time}" for n, time in enumerate(partitions)]
    own = f"NodeName=n1 {own} Partitions={','.join(f'p{n}' for n in range(len(lines)))}"
    lines.append("PartitionName=elsewhere SuspendTime=5")
    assert power.suspend_time("n1", own, "\n".join(lines), config) == expected


@pytest.mark.parametrize(
    "state", ["IDLE+DRAIN", "DOWN", "IDLE+FAIL", "IDLE+POWER_DOWN", "IDLE+CLOUD", "MIXED"]
)
def test_keeping_a_node_on_never_puts_it_back_in_service(tmp_path, state):
    (tmp_path / "scontrol").write_text(
        f'#!/bin/sh\necho "$@" >>{tmp_path}/calls; echo NodeName=n1 State={state}\n'
    )
    (tmp_path / "scontrol").chmod(0o755)
    is_kept_on = power.Power("n1", {"PATH": str(tmp_path)}).restart_idle_time()
    assert is_kept_on == (state in ("IDLE+CLOUD", "MIXED"))
    assert ("UNDRAIN" in (tmp_path / "calls").read_text()) == (state == "IDLE+CLOUD")
