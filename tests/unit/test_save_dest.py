"""Saves to real filesystems that are awkward: with ACLs, full, stalled, coarse, blind to case, unmounted."""

import shutil
import subprocess
import sys

import pytest

from tests.rigs import slowfs
from tests.rigs.installed import environment, public_directory

pytestmark = pytest.mark.needs("root", "unshare", "setpriv", "setfacl", "mkfs.ext4", "rclone", *slowfs.NEEDS)

# `user` runs a command as someone whose own group is not the project's. `run` has COMMAND start in PATH.
PRELUDE = """set -euo pipefail; umask 022; exec 2>&1; mkdir -m 777 s m back tmp; touch config
export LOCAL_SCRATCH=$PWD/s SCRATCH_CONFIG=$PWD/config HOME=$PWD TMPDIR=$PWD/tmp
user() { setpriv --reuid 61001 --regid 61001 --groups 500,501 "$@"; }
run() { user "$PYTHON" -m slurm_scratch run --out "out:$1" "${@:3}" -- bash -c "cd s/out; $2"; }
scratch() { user "$PYTHON" -m slurm_scratch "$@"; }
image() { truncate -s 32M img; mkfs.ext4 -q "$@" img >/dev/null 2>&1; mount -o loop img m; chmod 777 m; }
cloud() { rclone mount --config /dev/null --daemon --allow-other --uid 61001 "$@" back m; }
"""


@pytest.fixture
def sandbox():
    """Runs a script with mounts and processes of its own, and returns what it printed."""
    top = public_directory("dest")
    top.chmod(0o777)
    # The checkout and this Python may be where only root can read.
    probe = ["setpriv", "--reuid", "61001", sys.executable, "-c", "import slurm_scratch"]
    python = sys.executable
    if subprocess.run(probe, cwd=top, capture_output=True, check=False).returncode:
        python = environment() / "bin/python"

    def run(script):
        command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "bash", "-c", PRELUDE + script]
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "PYTHON": python, "LC_ALL": "C.UTF-8"}
        done = subprocess.run(
            command, cwd=top, env=env, capture_output=True, text=True, timeout=90, check=False
        )
        assert not done.returncode and "Traceback" not in done.stdout, done.stdout
        return done.stdout

    yield run
    shutil.rmtree(top)


@pytest.mark.parametrize("umask", ["022", "077"])
@pytest.mark.parametrize("more", ["", "mkdir many; touch many/{1..80}"])
def test_results_get_the_access_that_writing_them_in_place_would_give(sandbox, umask, more):
    work = f"""echo 1 >new; echo 1 >old; echo 1 >secret; mkdir -p d/e private other; echo 1 >d/e/f
        echo 1 >private/f; echo 1 >other/f; {more}"""
    said = sandbox(f"""image; umask {umask}
        for d in m/direct m/saved; do
            install -d -m 2770 -g 500 $d; setfacl -d -m g::rwx,o::-,u:61002:rx $d
            user mkdir $d/private $d/other; user touch $d/old $d/secret
            chmod 700 $d/private; setfacl -k $d/private; chgrp 501 $d/other; setfacl -d -m u:61003:r $d/other
            setfacl -b $d/secret; chmod 600 $d/secret; setfacl -m u:61004:rw $d/old
        done
        user bash -c 'cd m/direct; {work}'
        run m/saved '{work}'
        list() {{ cd $1; find . | sort | xargs getfacl -n; }}
        diff <(list m/direct) <(list m/saved) && echo the same""")
    assert said.endswith("the same\n")


def test_what_command_has_made_private_stays_so_under_a_default_acl(sandbox):
    said = sandbox("""install -d -m 2770 -g 500 m/r; setfacl -d -m g::rwx m/r
        run m/r 'umask 077; mkdir own; touch key' 2>/dev/null; stat -c %a m/r/key m/r/own""")
    assert said.split() == ["600", "2700"]


def test_one_tasks_read_only_directory_does_not_fail_the_others(sandbox):
    said = sandbox("""for task in 1 2 3 4; do
            (export LOCAL_SCRATCH=$PWD/s/$task; user mkdir -p s/$task/out/d;
            user touch s/$task/out/d/$task-{1..40}
            chmod 555 s/$task/out/d; scratch stage-out out m/r) & tasks+=($!)
        done; for task in ${tasks[@]}; do wait $task; done; ls m/r/d | wc -l; ls -A m/r""")
    assert said.endswith("160\nd\n")


def test_an_error_that_comes_only_at_close_fails_the_save(sandbox):
    said = sandbox("""mount -t tmpfs -o size=1M tmpfs back; cloud
        run m/r 'head -c 2M /dev/urandom >big' || echo status $?; ls m/r; wc -c <s/out/big""")
    assert "cannot write" in said and said.endswith("status 74\n2097152\n")


def test_a_dest_with_no_links_or_appends_saves_and_resumes(sandbox):
    said = sandbox("""cloud
        run m/r 'seq 30000 >log; echo 1 >ckpt; ln ckpt best; exit 1' --resume || :; rm -r s/* s/.scratch*
        run m/r 'seq 5 >>log; echo 2 >new; mv new ckpt; exit 1' --resume || :; rm -r s/* s/.scratch*
        run m/r 'echo $(wc -l <log) $(cat ckpt best) >found' --resume; cat m/r/found; ls -A m/r""")
    assert "are kept in" in said and said.endswith("30005 2 1\n.scratch-saves\nbest\nckpt\nfound\nlog\n")


def test_a_dest_that_cannot_take_a_file_is_refused_before_command(sandbox):
    said = sandbox("""mount -t tmpfs -o size=64k tmpfs m; cat /dev/zero >m/filler || :
        run m/r 'touch ~/started' || echo status $?; [[ ! -e started ]]; ls -A m/r""")
    assert "no space left on device" in said and said.endswith("status 1\n")


def test_results_that_differ_only_in_case_are_all_kept(sandbox):
    said = sandbox("""cloud --vfs-case-insensitive
        run m/r 'echo 1 >Ab; echo 2 >ab; echo 3 >AB'; user rm s/out/*
        run m/r 'echo 4 >aB'; cat m/r/* | sort""")
    assert "ignores case" in said and said.endswith("1\n2\n3\n4\n")


def test_whole_seconds_hide_no_rewrite_and_cause_no_copy(sandbox):
    said = sandbox("""image -I 128; user mkdir s/out
        copied() { scratch stage-out --json out m/r 2>/dev/null | grep -o 'copied_files": .'; }
        for n in 1 2; do user bash -c "echo $n >s/out/f; touch -d @1700000000.$n s/out/f"; copied; done
        copied; rm -r s/.scratch-ledgers; copied; cat m/r/f""")
    assert said.replace('copied_files": ', "").split() == ["1", "1", "0", "0", "2"]


def test_a_dest_that_is_unmounted_is_not_made_again_on_the_disk_below(sandbox):
    said = sandbox("""mount -t tmpfs tmpfs m
        run m/r 'echo 1 >x; touch ~/ready; until [[ -e ~/go ]]; do sleep 0.05; done' &
        until [[ -e ready ]]; do sleep 0.05; done; umount m; touch go
        wait $! || echo status $?; ls -A m; cat s/out/x""")
    assert "no longer mounted" in said and said.endswith("status 74\n1\n")


def test_a_directory_of_dest_may_be_another_filesystem(sandbox):
    said = sandbox("""user mkdir -p m/r/sub; mount -t tmpfs tmpfs m/r/sub; user touch m/r/sub/old
        run m/r 'mkdir -p sub/new; touch sub/new/{1..70}; echo 1 >sub/old; exit 3' || echo status $?
        ls -A m/r/sub; ls m/r/sub/new | wc -l; cat m/r/sub/old""")
    assert said.endswith("status 3\nnew\nold\n70\n1\n")


def test_a_stalled_dest_fails_in_time_and_holds_up_no_other(sandbox):
    said = sandbox(f"""echo 'staging: {{stall_timeout: 2s}}' >config; {slowfs.program()} back m 0 uncached
        run m/r 'echo 1 | tee x >../fine/x; touch ~/ready; until [[ -e ~/go ]]; do sleep 0.05; done' \\
            --out fine:tmp/r >said 2>&1 &
        until [[ -e ready ]]; do sleep 0.05; done; kill -STOP $(pidof slowfs); touch go
        until grep -q 'nothing has moved' said; do sleep 0.05; done
        kill -CONT $(pidof slowfs); wait $! || echo status $? >>said; cat said tmp/r/x""")
    assert said.index("saved ") < said.index("nothing has moved for 2s") and said.endswith("status 74\n1\n")


def test_a_full_scratch_and_tmpdir_and_a_full_stderr_stop_no_save(sandbox):
    said = sandbox("""mount -t tmpfs -o size=256k tmpfs s; export TMPDIR=$PWD/s
        run m/r 'touch {1..300}; for n in {1..300}; do ln $n l$n; done; cat /dev/zero >big; true' \\
            --every 1h 2>/dev/full
        ls m/r | wc -l; cmp s/out/big m/r/big""")
    assert said == "601\n"


def test_every_waits_for_room_to_note_its_save(sandbox):
    said = sandbox("""mount -t tmpfs -o size=256k tmpfs s; export top=$PWD
        run m/r 'cat /dev/zero >../big 2>/dev/null; touch result
            until grep -q "will try again" $top/said; do sleep 0.1; done; ls $top/m/r >$top/early
            rm ../big; until [[ -e $top/m/r/result ]]; do sleep 0.1; done' --every 0.1s 2>said
        cat early; head -1 said""")
    assert said.startswith("scratch: will try again to save: ") and "no space left on device" in said


def test_a_pack_that_did_not_fit_gives_its_room_back(sandbox):
    said = sandbox("""image
        failed() { grep -q 'cannot write' ../../said; }; export -f failed
        run m/a.tar 'head -c 40M /dev/urandom >big; until failed; do sleep 0.1; done
            rm big; head -c 4M /dev/urandom >small' --every 0.1s 2>said || cat said
        tar -tf m/a.tar""")
    assert said == "small\n"


def test_a_read_only_directory_is_so_again_after_a_commit_that_was_killed(sandbox):
    said = sandbox("""run m/d 'mkdir ro; echo 1 >ro/f; chmod 555 ro' --resume 2>/dev/null
        cat >dies.py <<END
import os, sys
from slurm_scratch.staging.save.read_only import ReadOnly
ReadOnly.restore = lambda self: self._modes and os._exit(9)
import slurm_scratch.__main__
END
        user $PYTHON dies.py run --out out:m/d --resume -- sh -c 'echo 22 >s/out/ro/f' 2>/dev/null || :
        stat -c %a m/d/ro; rm -rf s; mkdir -m 777 s
        run m/d 'cat ro/f' --resume 2>/dev/null; stat -c %a m/d/ro""")
    assert said.split() == ["755", "22", "555"]
