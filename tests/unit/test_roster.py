"""Which disk has died, on a sysfs made of files. tests/vm shows the same with real arrays."""

import os

import pytest

from slurm_scratch import roster
from slurm_scratch.admin.check import drain
from slurm_scratch.admin.fault import Fault
from slurm_scratch.boot import boot_id
from slurm_scratch.roster import Holder, Member, Roster
from tests.rigs import trees

DEVICE = os.makedev(9, 64)
A, B = (Member(n + 1, f"/dev/fake{n}", "SSD", f"S{n}", "", "") for n in range(2))
MD = "dev/block/9:64/md"
WHOLE = {f"{MD}/raid_disks": "2"} | {
    path: "8" for n in range(2) for path in (f"class/block/fake{n}/size", f"{MD}/dev-fake{n}/block/size")
}
DEAD = {"class/block/fake1/size": "0", f"{MD}/dev-fake1/block/size": "0"}
MIRROR = {f"{MD}/degraded": "1", f"{MD}/dev-fake1/state": "faulty"}


@pytest.fixture(autouse=True)
def node(tmp_path, mocker):
    mocker.patch.multiple(roster, SYS=tmp_path / "sys", DIRECTORY=tmp_path / "lib")


@pytest.mark.parametrize(
    ("changes", "mounted", "verdict"),
    [
        ({}, DEVICE, ([], False)),
        ({}, None, ([], False)),
        (DEAD, DEVICE, ([B], True)),
        (DEAD, None, ([B], True)),
        (DEAD, os.makedev(8, 0), ([], False)),
        (MIRROR, DEVICE, ([B], False)),
        (MIRROR | {f"{MD}/dev-new/block/size": "8"}, DEVICE, ([], False)),
    ],
    ids=["whole", "unmounted", "dead", "dead at boot", "another mount", "mirror", "mirror mended by hand"],
)
def test_the_failed_members_and_whether_the_data_went_too(mocker, changes, mounted, verdict):
    trees.write(roster.SYS, WHOLE | changes)
    mocker.patch.object(roster, "mounted_device", return_value=mounted)
    assert roster.failed(Roster("/local", boot_id(), DEVICE, (A, B))) == verdict


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 2, "time": 1, "jobs": []}'])
def test_a_damaged_or_newer_file_says_nothing(text):
    trees.write(roster.DIRECTORY, {"disks.json": text, "jobs.json": text})
    assert roster.load("/local") is None
    assert roster.describe_jobs(*roster.load_jobs()) == "jobs on it: not known"


def test_a_long_list_of_jobs_is_cut_short_only_in_text():
    jobs = [Holder("running", str(job), "alice") for job in range(5)]
    roster.save_jobs(jobs, None)
    assert roster.load_jobs() == (jobs, None)
    assert roster.describe_jobs(jobs, None, 2) == "jobs on it: running: 0 (alice), 1 (alice) and 3 more"


def test_the_reason_for_a_drain_names_no_user(mocker):
    scontrol = mocker.patch.object(drain, "_scontrol", return_value="   State=IDLE")
    jobs = roster.describe_jobs([roster.Holder("running", "7", "alice")], 1)
    drain.apply("n1", [Fault("disk", f"/local has lost its disk; {jobs}", "replace it")])
    assert scontrol.call_args.args[-1] == "Reason=scratch check: /local has lost its disk"
