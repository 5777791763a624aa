"""The plan is a pure function, so these tests give it nodes that the guest could not be."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from slurm_scratch.config import Config, Disks
from slurm_scratch.disks.inventory import LABEL, MD_MEMBER, Array, Disk, Membership, Signature
from slurm_scratch.disks.plan import Node, Unready, plan
from slurm_scratch.disks.recheck import change
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.roster import Member
from slurm_scratch.units import GiB

OURS = (Signature(MD_MEMBER, "any:slurm-scratch"),)
RUNNING = Array("/dev/md127", active=True, signatures=(Signature("xfs", LABEL),))


def disk(number, **changes):
    ids = (f"/dev/disk/by-id/d{number}",)
    blank = Disk(f"/dev/nvme{number}n1", ids, "SSD", str(number), GiB, 512, True, "pcie", probe_error="")
    return replace(blank, **changes)


def member(slot, count, level=0, uuid="one", **changes):
    changes = {"signatures": OURS, "membership": Membership(uuid, level, count, slot), **changes}
    return disk(changes.pop("number", slot), **changes)


def remembered(count):
    """Disks 0, 1 and so on, each in the bay of its number."""
    return tuple(Member(n + 1, disk(n).ids[0], "SSD", str(n), f"pci{n}", f"bay{n}") for n in range(count))


def in_bay(bay, number):
    return disk(number, address=f"pci{bay}", slot=f"bay{bay}")


def sata(number, **changes):
    return disk(number, **{"nvme": False, "transport": "ata", "model": "SATA", "size": 4 * GiB} | changes)


def planned(*disks, wipe=(), had=0, **policy):
    return plan(Node(disks, remembered=remembered(had)), Config(disks=Disks(**policy)), wipe)


def programs(chosen):
    return [command[0] for command in chosen.commands]


@pytest.mark.parametrize(("count", "action"), [(0, "plain"), (1, "build"), (2, "build"), (24, "build")])
def test_one_config_serves_any_number_of_disks(count, action):
    chosen = planned(*map(disk, range(count)))
    assert (chosen.action, len(chosen.members), "mdadm" in programs(chosen)) == (action, count, count > 1)


def test_the_group_with_the_most_space_is_taken():
    chosen = planned(disk(0), disk(1), disk(2), disk(3, size=2 * GiB), disk(4, size=2 * GiB))
    assert [found.id for found in chosen.members] == ["d3", "d4"]
    assert [note.split(":")[0] for note in chosen.notes] == ["left out d0", "left out d1", "left out d2"]


def test_too_few_disks_for_expect():
    with pytest.raises(Unready, match=r"found 1 usable disk, but disks\.expect is 2"):
        planned(disk(0), disk(1, model="Other"), expect=2)


def test_nothing_is_built_on_disks_that_parallelcluster_will_format():
    ids = ("/dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_AWS1",)
    with pytest.raises(Unready, match="ParallelCluster formats nvme-Amazon") as refusal:
        plan(Node((disk(0, ids=ids),), parallelcluster=True), Config())
    assert "MountDir to /local" in refusal.value.hint
    assert plan(Node((disk(0),), parallelcluster=True), Config()).action == "build"
    assert plan(Node((disk(0, ids=ids),), parallelcluster=True, root_mounted=True), Config()).action == "keep"
    built = disk(0, ids=ids, signatures=(Signature("xfs", LABEL),))
    chosen = plan(Node((built,), parallelcluster=True), Config())
    assert chosen.action == "mount"
    assert "ParallelCluster formats" in chosen.notes[0]


def test_a_kernel_without_ext4s_quotas_refuses_only_ext4():
    def action(*disks, **policy):
        return plan(Node(disks, lacks_ext4_quotas=True), Config(disks=Disks(**policy))).action

    assert action(disk(0)) == "build"
    assert action(filesystem="ext4") == "plain"
    assert action(member(0, 2, array=RUNNING), member(1, 2, array=RUNNING), filesystem="ext4") == "mount"
    ext4 = replace(RUNNING, signatures=(Signature("ext4", LABEL),))
    with pytest.raises(ScratchError, match="no quota_v2"):
        action(member(0, 2, array=ext4), member(1, 2, array=ext4))


@pytest.mark.parametrize(
    ("now", "why"),
    [
        (disk(0), None),
        (disk(0, signatures=OURS), None),
        (None, "it is gone"),
        (disk(0, serial="other"), "/dev/nvme0n1 is another disk now"),
        (disk(0, busy="in use"), "busy: in use"),
        (disk(0, probe_error="no answer"), "cannot be probed: no answer"),
        (disk(0, signatures=(*OURS, Signature("LVM2_member"))), "holds LVM2_member"),
    ],
)
def test_a_second_look_allows_only_what_the_plan_saw(now, why):
    assert change(disk(0), now, OURS) == why


def test_an_md_device_in_use_is_not_taken():
    chosen = plan(Node((disk(0), disk(1)), md_devices=frozenset({"md64"})), Config())
    assert chosen.commands[-1][-2:] == ("/dev/md65", "/local")


@pytest.mark.parametrize("other", [[], [disk(9, model="Other")], [disk(9, signatures=(Signature("xfs"),))]])
def test_a_missing_member_is_named_unless_a_like_blank_disk_replaces_it(other):
    with pytest.raises(Unready, match="lacks member 2 of 3; it still has d0, d2"):
        planned(member(0, 3), member(2, 3), *other)


@pytest.mark.parametrize("had", [0, 2])
@pytest.mark.parametrize(
    "spare",
    [disk(9), in_bay(9, 9), disk(9, address="pci1"), replace(in_bay(1, 9), serial="1")],
    ids=["no bays", "another bay", "an address that has shifted", "another namespace of the late disk"],
)
def test_nothing_is_erased_while_a_member_may_only_be_late(had, spare):
    with pytest.raises(Unready, match="lacks member 2 of 2") as refusal:
        planned(member(0, 2), spare, had=had)
    assert "--wipe d0" in refusal.value.hint
    assert planned(member(0, 2), spare, had=had, wipe=["d0"]).action == "build"


@pytest.mark.parametrize("blank", [disk(1), in_bay(1, 9)], ids=["blanked", "replaced"])
def test_a_member_that_cannot_return_is_rebuilt_once_late_disks_are_in(blank):
    chosen = planned(member(0, 2), blank, had=2)
    assert (chosen.action, chosen.complete) == ("rebuild", False)


def test_what_is_remembered_of_another_array_proves_nothing():
    with pytest.raises(Unready):
        planned(member(0, 2, number=7), disk(1), had=2)


def test_no_rebuild_while_an_unreadable_disk_may_be_the_missing_member():
    disks = member(0, 2), disk(1, probe_error="input/output error"), in_bay(1, 9)
    with pytest.raises(Unready, match="which may be d1"):
        planned(*disks, had=2)
    assert planned(*disks, had=2, exclude=("d1",)).action == "rebuild"


def test_raid10_is_rebuilt_only_when_both_copies_are_gone_for_good():
    def action(slots, *blank):
        return planned(*(member(slot, 4, 10) for slot in slots), *blank, had=4).action

    assert action((0, 2), disk(8), disk(9)) == action((1, 2), disk(8), disk(9)) == "assemble"
    assert action((0, 1), in_bay(2, 8), in_bay(3, 9)) == "rebuild"
    with pytest.raises(Unready):
        action((0, 1), in_bay(2, 8), disk(9))


@pytest.mark.parametrize("fallback", ["", "/slow"])
@pytest.mark.parametrize("left", [[], [disk(0, probe_error="input/output error")]])
def test_a_node_whose_only_disk_has_died_does_not_pass_for_one_without(left, fallback):
    with pytest.raises(Unready, match="dead or missing: SSD, serial 0"):
        planned(*left, had=1, fallback=fallback)


def test_a_disk_that_the_admin_has_since_excluded_is_not_missed():
    assert planned(disk(0, probe_error="not probed"), had=1, exclude=("d0",)).action == "plain"


def test_nvme_or_else_sata_ssds():
    def taken(*disks, **policy):
        return [found.id for found in planned(*disks, kinds=("nvme", "sata-ssd"), **policy).members]

    others = [sata(5, rotates=True), sata(6, transport="usb"), sata(7, transport="scsi")]
    others.append(sata(8, model="DELLBOSS VD"))
    assert taken(disk(0), sata(1), sata(2), *others) == taken(disk(0), sata(1), use="all") == ["d0"]
    assert taken(disk(0, busy="mounted at /"), sata(1), sata(2), *others) == ["d1", "d2"]
    assert taken(*others) == []
    assert planned(sata(1)).action == "plain"
    assert not planned(sata(1), kinds=("nvme", "sata-ssd"), expect=1).complete


def test_a_member_that_dropped_out_of_a_mirror_is_not_overwritten():
    chosen = planned(member(0, 2, 1, array=RUNNING), member(1, 2, 1), level=1)
    assert programs(chosen) == ["mount"]
    assert chosen.notes == ("d1 has dropped out of the mirror, and is left alone",)


def test_changed_settings_do_not_cost_the_data():
    chosen = planned(member(0, 2, array=RUNNING), member(1, 2, array=RUNNING), level=1, filesystem="ext4")
    assert programs(chosen) == ["mount"]
    assert len(chosen.notes) == 2


def test_someone_elses_filesystem_on_our_array_is_kept():
    array = replace(RUNNING, signatures=(Signature("ext4", "results"),))
    with pytest.raises(ScratchError, match="holds ext4 that provisioning did not make"):
        planned(member(0, 2, array=array), member(1, 2, array=array))


def test_two_scratch_filesystems_are_left_for_the_admin():
    with pytest.raises(ScratchError, match="more than one"):
        planned(member(0, 2), member(1, 2, uuid="two"))


def test_wipe_refuses_part_of_an_array():
    with pytest.raises(UsageError, match="only part of an array, and not d1"):
        planned(member(0, 2), member(1, 2), wipe=["d0"])


def test_wipe_refuses_a_disk_that_would_not_be_used():
    with pytest.raises(ScratchError, match="d2 would not be used"):
        planned(disk(0), disk(1), disk(2, model="Other", signatures=(Signature("xfs"),)), wipe=["d2"])


def test_wipe_refuses_while_the_root_is_mounted():
    with pytest.raises(ScratchError, match="nothing is wiped"):
        plan(Node((disk(0),), root_mounted=True), Config(), ["d0"])


def test_excluding_a_disk_excludes_its_partitions():
    ids = ("/dev/disk/by-id/d0-part2", "/dev/disk/by-partlabel/spare")
    partition = disk(1, ids=ids, parent="/dev/nvme0n1")
    assert planned(partition, partitions=("spare",)).members == (partition,)
    assert planned(partition, partitions=("spare",), exclude=("d0",)).members == ()


def test_a_fallback_inside_the_root_is_refused():
    with pytest.raises(UsageError, match="inside the other"):
        planned(fallback="/local/spill")


# Each of these alone must keep a disk out of every command.
FORBIDDEN = [
    {"busy": "mounted at /data"},
    {"probe_error": "input/output error"},
    {"nvme": False},
    {"transport": "tcp"},
    {"model": "Amazon Elastic Block Store"},
    {"model": "Dell BOSS-N1"},
    {"model": "Excluded"},
    {"writable": False},
    {"size": 1 << 20},
    {"parent": "/dev/nvme99n1"},
]
# These keep it out unless it is named in --wipe.
CONTENTS = [
    (Signature("gpt"),),
    (Signature("xfs", "data"),),
    (Signature(MD_MEMBER, "host:slurm-scratch2"),),
    (Signature("xfs", LABEL), Signature("LVM2_member")),
]


def random_case(rng):
    """A node, its config, the ids to wipe, and the paths that no command may name."""
    disks, wipe, forbidden = [], [], set()
    count, level = rng.randint(2, 4), rng.choice([0, 1, 10])
    array = rng.choice([None, RUNNING, Array("/dev/md127", active=False)])
    slots = rng.sample(range(count), rng.choice([0, 0, count - 1, count]))
    for number in range(rng.choice([0, 1, 2, 4, 6, 24])):
        if slots:
            found = member(slots.pop(), count, level, number=number, array=array)
        else:
            found = disk(number, **rng.choice([{}] * 5 + [{"size": 2 * GiB}, {"sector": 4096}]))
            if rng.random() < 0.25:
                found = replace(found, signatures=rng.choice(CONTENTS))
                forbidden.add(found.path)
        if rng.random() < 0.06:
            wipe.append(found.id)
            forbidden.discard(found.path)
        if rng.random() < 0.2:
            found = replace(found, **rng.choice(FORBIDDEN))
            forbidden.add(found.path)
        disks.append(found)
    policy = Disks(
        level=rng.choice([0, 1, 10]),
        filesystem=rng.choice(["xfs", "ext4"]),
        use=rng.choice(["alike", "all"]),
        include=rng.choice([(), ("*",)]),
        exclude=("Excluded",),
        expect=rng.choice([0, 0, 2]),
    )
    # The member that is lost, if one is, may have had a disk put in its bay.
    known = {found.membership.slot: found for found in disks if found.membership}
    had = [replace(old, link=known.get(n, disk(99)).ids[0]) for n, old in enumerate(remembered(count))]
    if known and (lost := set(range(count)) - set(known)) and not disks[-1].membership:
        disks[-1] = replace(disks[-1], address=f"pci{min(lost)}", slot=f"bay{min(lost)}")
    return Node(tuple(disks), remembered=tuple(had) if known else ()), Config(disks=policy), wipe, forbidden


def random_plans(seed):
    rng = random.Random(seed)
    for _ in range(1500):
        node, config, wipe, forbidden = random_case(rng)
        try:
            yield node, config, wipe, forbidden, plan(node, config, wipe)
        except ScratchError:
            continue


@pytest.mark.parametrize("seed", range(3))
def test_no_plan_names_an_ineligible_disk(seed):
    seen = Counter()
    for node, _, wipe, forbidden, chosen in random_plans(seed):
        named = {word for command in chosen.commands for word in command}
        assert not forbidden & (named | {found.path for found in chosen.members}), (node, chosen)
        seen.update([chosen.action, "wipe" if wipe else "no wipe"])
    assert all(seen[kind] >= 5 for kind in ("plain", "build", "rebuild", "assemble", "mount", "wipe")), seen


@pytest.mark.parametrize("seed", range(3))
def test_an_array_with_all_its_members_is_never_erased_unasked(seed):
    whole = 0
    for node, _, wipe, forbidden, chosen in random_plans(seed):
        ours = [found for found in node.disks if found.membership and found.path not in forbidden]
        if ours and len(ours) == ours[0].membership.count and not wipe:
            whole += 1
            assert chosen.action in ("assemble", "mount")
            assert {command[1] for command in chosen.commands} <= {"--stop", "--assemble", "--options"}
    assert whole >= 20


def test_the_order_of_discovery_does_not_change_the_members():
    rng = random.Random(0)
    for node, config, wipe, _, chosen in random_plans(0):
        shuffled = replace(node, disks=tuple(rng.sample(node.disks, len(node.disks))))
        assert plan(shuffled, config, wipe).members == chosen.members
