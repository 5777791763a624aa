"""No result is open to anyone to whom it would have been closed in place."""

import os
import subprocess

import pytest

from tests.rigs import installed, trees
from tests.rigs.site import NEEDS, UID, side_by_side
from tests.unit.test_save_cases import assert_like_in_place, mode, run

pytestmark = pytest.mark.needs(*NEEDS)

UMASK = "umask 022\n"
# Nothing is committed while a run has a file that cannot be read.
LOCK = ": >lock; chmod 0 lock"


@side_by_side
def test_taking_bits_from_a_directory_gives_none_to_dests(site):
    site.run(UMASK + "mkdir -m 700 d; mkdir e; mkdir -m 700 e/sub\n" + run("echo >f; chmod o-rx ."))
    site.run(UMASK + run("mkdir -p sub; echo >sub/f; chmod -R a-w sub", dest="e"))
    assert (mode(site.home / "d"), mode(site.home / "e/sub")) == (0o700, 0o500)


@side_by_side
def test_a_directory_that_command_has_closed_is_closed_in_rescued(site):
    line = f"scratch run --here -- sh -c 'chmod 750 .; chmod 700 keys; echo >keys/k; {LOCK}' || :"
    site.run(f"{UMASK}mkdir -p w/keys; cd w; {line}")
    (keys,) = site.home.glob("w/rescued-*/*/keys")
    assert (mode(keys), mode(keys.parent)) == (0o700, 0o750)


@side_by_side
def test_a_directory_that_is_closed_at_dest_is_closed_in_failed(site):
    work = "mkdir p; mkdir -m 750 q; touch p/f q/f; exit 1"
    site.run(UMASK + "mkdir d; mkdir -m 700 d/p d/q\n" + run(work, "--on-success", may_fail=True))
    assert [mode(path) for path in site.home.glob("d/failed-*/[pq]")] == [0o700, 0o700]


@side_by_side
def test_a_private_directory_that_is_deleted_from_dest_comes_back_private(site):
    work = "touch k; mkdir -m 700 p; echo 1 >p/f; await test -e ~/d/p/f; sleep .5; rm -r ~/d/p; echo 22 >p/f"
    site.run(UMASK + run(f"{work}; await test -e ~/d/p/f; stat -c %a ~/d/p >~/seen", "--every 0.2s"))
    assert ((site.home / "seen").read_text(), mode(site.home / "d/p")) == ("700\n", 0o700)


@side_by_side
def test_a_read_only_directorys_mode_does_not_pass_to_what_replaces_it(site):
    setup = "mkdir -p r s ~/private; chmod 700 ~/private; touch r/f s/f; chmod 555 r s"
    assert_like_in_place(site, setup, "chmod u+w r s; rm -r r s; (umask 077; echo >r); ln -s ~/private s")
    assert mode(site.home / "private") == 0o700


@side_by_side
def test_a_save_that_is_given_up_forgets_no_mode_and_no_change_of_kind(site):
    site.run(f"""{UMASK}mkdir -p da/sub; echo old >da/key; sleep 0.1
        scratch run --out a:da --out b:db --every 0.2s -- bash -ec 'cd $LOCAL_SCRATCH
            touch a/x b/y; await test -e ~/da/x; (cd b; {LOCK})
            echo secret >a/key; chmod 600 a/key; mkdir -m 700 a/sub; touch a/sub/f
            rm a/x; mkdir a/x; echo 2 >a/x/f; sleep 4; chmod 644 b/lock'""")
    assert trees.results(site.home / "da") == {"key": "secret\n", "sub/f": "", "x/f": "2\n"}
    assert (mode(site.home / "da/key"), mode(site.home / "da/sub")) == (0o600, 0o700)


def test_a_result_keeps_its_group():
    top, names = installed.public_directory("groups"), ["data.old", "new", "newer", "secret.old"]
    os.chown(top, UID, UID)
    script = f"""{UMASK}mkdir -p w/data; cd w; touch data/f secret
        chgrp 4000 secret data; chmod o= secret data
        scratch run --here -- sh -c 'mv secret secret.old; mv data data.old; touch new; mkdir newer
            chgrp 4000 new newer; chmod o= new newer'"""
    user = ["setpriv", f"--reuid={UID}", "--regid=100", "--groups=4000"]
    env = {"HOME": top, "TMPDIR": top, "PATH": f"{installed.environment()}/bin:/usr/bin:/bin"}
    try:
        subprocess.run([*user, "bash", "-ec", script], cwd=top, env=env, check=True)
        assert {path.name: path.stat().st_gid for path in top.glob("w/*")} == dict.fromkeys(names, 4000)
    finally:
        subprocess.run(["rm", "-rf", top], check=True)
