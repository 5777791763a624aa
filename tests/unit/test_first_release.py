"""Today's code on a node that release 0.1.0 left, after `pip install -U`.

tests/fixtures/record.py made the sample. Job 1 filled the cache and ~/runs/resumable, job 2 is parked, and
job 3 is running. tests/package/test_upgrade.py does the same with the real release and a real Slurm.
"""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from tests.fixtures import record
from tests.rigs import installed, trees

pytestmark = pytest.mark.needs("root", "unshare", "setpriv")

ALICE = 61001
# The sample becomes a root directory, so that each path in it means what it did.
ENTER = """
set -e
for top in /bin /sbin /lib* /usr "${@:2}"; do
  mkdir -p ".$top" && mount --rbind "$top" ".$top"
done
for device in dev/{null,zero,urandom}; do touch "$device" && mount --bind "/$device" "$device"; done
mount --bind local local
mount -t proc proc proc
mount --bind boot_id proc/sys/kernel/random/boot_id
[[ ! -e usr/bin/squeue ]] || mount --bind stubs/squeue usr/bin/squeue
hostname n1
exec chroot . /opt/slurm-scratch/bin/python -c '
import os, subprocess, sys
status = subprocess.call(["bash", "-ec", sys.argv[1]])
try:
    while True:  # Sweeps and rescues go on in the background.
        os.wait()
except ChildProcessError:
    sys.exit(status)
' "$1"
"""


class OldNode:
    def __init__(self, root):
        self.root, self.runs = root, root / "home/alice/runs"
        sample = json.loads(record.SAMPLE.read_text())
        trees.write(root, {"boot_id": sample["boot"] + "\n", "stubs/squeue": f"#!/bin/sh\necho 3 {ALICE}\n"})
        accounts = {"root": (0, "/"), "alice": (ALICE, "/home/alice")}
        passwd = "".join(f"{name}:x:{n}:{n}::{home}:/bin/sh\n" for name, (n, home) in accounts.items())
        trees.write(root, {"etc/passwd": passwd, "etc/group": f"root:x:0:\nalice:x:{ALICE}:\n"})
        for name in "dev", "proc", "opt", "tmp", "home/alice", "etc/slurm-scratch", "run", "var/lib":
            (root / name).mkdir(parents=True)
        subprocess.run(["chmod", "-R", "755", root], check=True)
        (root / "tmp").chmod(0o1777)
        os.chown(root / "home/alice", ALICE, ALICE)
        (root / record.PREFIX[1:]).symlink_to(installed.environment())
        self._restore(sample["entries"], age_ns=(int(time.time()) - 10 - sample["time"]) * 10**9)
        (self.parked,) = (f"/{path.relative_to(root)}" for path in root.glob("local/.*/parked/*/data/2"))

    def _restore(self, entries, age_ns):
        for entry in entries:
            path = self.root / entry["path"]
            path.write_text(entry["text"]) if "text" in entry else path.mkdir()
            os.chown(path, entry["uid"], entry["uid"])
            path.chmod(int(entry["mode"], 8))
        for entry in entries:
            # A note's time of 0 says that no pass has ended.
            os.utime(self.root / entry["path"], ns=(entry["mtime_ns"] and entry["mtime_ns"] + age_ns,) * 2)

    def as_root(self, script, status=0):
        shown = [installed.environment(), sys.prefix, sys.base_prefix]
        namespaces = ["unshare", "--mount", "--uts", "--net", "--pid", "--fork", "--kill-child"]
        done = subprocess.run(
            [*namespaces, "bash", "-c", ENTER, "-", script, *shown],
            cwd=self.root,
            env={"PATH": f"/stubs:{record.PREFIX}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C.UTF-8"},
            capture_output=True,
            text=True,
            umask=0o022,
            check=False,
        )
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done

    def as_alice(self, script, **options):
        become = f"setpriv --reuid={ALICE} --regid={ALICE} --clear-groups env HOME=/home/alice USER=alice"
        return self.as_root(f"cd /home/alice; {become} bash -ec {shlex.quote(script)}", **options)

    def hook(self, name, job):
        job = f"SLURM_JOB_ID={job} SLURM_JOB_USER=alice SLURM_JOB_UID={ALICE} SLURM_JOB_GID={ALICE}"
        # With this lock taken, a prolog starts no watcher for us to wait for.
        unwatched = "mkdir -p /run/slurm-scratch/locks; flock --close /run/slurm-scratch/locks/peaks"
        hook = f"env -i SLURMD_NODENAME=n1 {job} /etc/slurm-scratch/hooks/{name}"
        return self.as_root(f"{unwatched} {hook}").stdout

    def status(self):
        return json.loads(self.as_alice("scratch status --this-node --json").stdout)["nodes"][0]

    def resume(self, dest, then=":"):
        """What COMMAND finds in PATH."""
        command = shlex.quote(f'cd "$LOCAL_SCRATCH/ckpt"; cp -r . ~/found; {then}')
        self.as_alice(f"rm -rf found; scratch run --resume --out ckpt:runs/{dest} -- sh -c {command}")
        return trees.read(self.runs.parent / "found")


@pytest.fixture
def node(tmp_path):
    return OldNode(tmp_path)


def test_status_shows_the_running_job_the_parked_results_and_the_cache(node):
    found = node.status()
    (job,), (parked,) = found["jobs"], found["parked"]
    assert (job["job"], job["user"], job["directory"]) == ("3", "alice", "/local/scratch/alice/3")
    assert (parked["job"], parked["directory"], parked["tries"]) == ("2", node.parked, 1)
    assert parked["reason"] == "cannot write in /home/alice/runs/parked/rescued-2.0/n1: permission denied"
    assert parked["kept_until"] - parked["since"] == pytest.approx(7 * 86400)
    assert (found["cache_entries"], found["cache_bytes"]) == (1, 16384)


def test_the_cache_entry_is_listed_and_can_be_cleared(node):
    (entry,) = json.loads(node.as_alice("scratch cache list --json").stdout)
    assert (entry["source"], entry["files"], entry["jobs"]) == ("/home/alice/dataset", 2, [])
    assert "removed 1 data set" in node.as_alice("scratch cache clear").stderr
    assert not os.listdir(node.root / "local/cache/alice")


def test_the_rescue_answers_to_the_command_line_of_the_older_sweep(node):
    options = f"--job 2 --attempt 0 --node n1 --keep-until {int(time.time()) + 999}"
    rescue = f"python -I -m slurm_scratch.staging.rescue {options} {node.parked}"
    assert "permission denied" in node.as_alice(rescue, status=1).stderr.splitlines()[-1]
    node.as_alice(f"chmod 755 runs/parked; {rescue}")
    assert record.results(node.runs / "parked") == {"rescued-2.0/n1/from-n1": "n1\n"}
    assert "n1 rescued" in (node.runs.parent / "slurm-2.out").read_text().splitlines()[-1]
    assert node.resume("parked") == {"from-n1": "n1\n"}


def test_a_sweep_takes_nothing_that_is_still_wanted(node):
    node.as_root("python -I -m slurm_scratch.jobs.sweep; scratch sweep")
    found = node.status()
    assert [job["job"] for job in found["jobs"]] == ["3"]
    assert [(parked["job"], parked["tries"] > 1) for parked in found["parked"]] == [("2", True)]
    for directory in node.parked, "/local/scratch/alice/3":
        assert trees.read(node.root / directory[1:] / "out") == {"from-n1": "n1\n"}
    (cached,) = node.root.glob("local/cache/alice/*/data/dataset")
    assert trees.read(cached) == record.DATASET


def test_the_first_sweep_closes_the_records_to_other_users_and_not_to_their_own(node):
    before = node.status()
    node.as_root("scratch sweep")
    look = "setpriv --reuid=61002 --regid=61002 --clear-groups grep -rls alice /run /local/.*/{jobs,parked}"
    assert node.as_root(f"{look} || :").stdout == ""
    for kind in "jobs", "parked":
        assert [item["directory"] for item in node.status()[kind]] == [before[kind][0]["directory"]]


def test_the_parked_results_are_rescued_once_dest_can_be_written(node):
    node.as_root("chmod 755 /home/alice/runs/parked; scratch sweep")
    assert record.results(node.runs / "parked") == {"rescued-2.0/n1/from-n1": "n1\n"}
    assert node.status()["parked"] == []


def test_the_epilog_ends_the_running_job_and_its_results_are_rescued(node):
    node.as_root("scratch install")
    node.hook("epilog", 3)
    assert record.results(node.runs / "running") == {"rescued-3.0/n1/from-n1": "n1\n"}
    assert node.status()["jobs"] == []
    assert not (node.root / "local/scratch/alice/3").exists()


def test_the_hooks_give_a_new_job_its_directory(node):
    node.as_root("scratch install")
    node.hook("prolog", 4)
    assert (node.root / "local/scratch/alice/4/.tmp").stat().st_uid == ALICE
    for job in 3, 4:
        assert f"export LOCAL_SCRATCH=/local/scratch/alice/{job}\n" in node.hook("task-prolog", job)


def test_the_config_holds_and_so_does_the_last_valid_one_after_a_typo(node):
    # As the older health-check hook asks.
    ask = "python -I -c 'from slurm_scratch.jobs import settings; print(settings.load().health.program)'"
    config = node.root / "etc/slurm-scratch/config.yaml"
    valid = config.read_text()
    config.write_text("rescue: [")
    assert node.as_root(ask).stdout == "/bin/true\n"
    config.write_text(valid.replace("/bin/true", "/bin/false"))
    assert node.as_root(ask).stdout == "/bin/false\n"


def test_a_dest_with_rescues_and_files_of_one_name_is_resumed_and_saved_again(node):
    dest = node.runs / "resumable"
    assert node.resume("resumable", then="echo epoch 3 >model") == record.RESUMED
    now = record.RESUMED | {"model": "epoch 3\n"}
    assert {name: text for name, text in record.results(dest).items() if "rescued-" not in name} == now
    assert node.resume("resumable") == now
