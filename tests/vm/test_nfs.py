"""Real NFS. /a and /b are two clients' mounts of one export, each with caches of its own."""

import pytest

from tests.rigs.vm import Guest

# Emulation is slow, so a client is told to trust its cache for longer than its default of a minute.
SET_UP = """
modprobe nfsd; modprobe nfs; mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
busybox ifconfig lo:1 192.0.2.1
echo 127.0.0.1 localhost node1 >/etc/hosts
useradd --uid 61001 --create-home alice
install -d -o alice /srv/export /local/{scratch,cache}/alice; mkdir /a /b
echo '/srv/export 127.0.0.1(rw,fsid=0,no_subtree_check)' >/etc/exports
# The server knows both mounts as one client, so it would not recall one's delegation when the other writes.
echo 0 >/proc/sys/fs/leases-enable
rpcbind; exportfs -r; rpc.mountd; rpc.nfsd --grace-time 10 --lease-time 10 2
for client in a b; do mount -t nfs -o vers=4.2,nosharecache,actimeo=600 127.0.0.1:/ /$client; done
"""
CONFLICT = "|| echo status $?"


@pytest.fixture(scope="module")
def guest():
    with Guest() as guest:
        guest.run(SET_UP)
        yield guest


def on_server(guest, directory):
    """Each file's text."""
    found = guest.run(f"cd /srv/export/{directory}; grep -r --exclude-dir='.scratch-saves*' ''").stdout
    return dict(line.split(":", 1) for line in found.splitlines())


def run(dest, command, options=""):
    return f"scratch run --out o:{dest} {options} -- bash -ec 'cd $LOCAL_SCRATCH/o; {command}'"


def test_one_client_does_not_see_at_once_what_the_other_wrote(guest):
    script = "mkdir /a/stale; echo 1 >/a/stale/f; stat /a/stale/f >/dev/null; test ! -e /a/stale/g\n"
    script += "echo 22 | tee /b/stale/f >/b/stale/g; stat -c %s /a/stale/f; test ! -e /a/stale/g"
    assert guest.as_user(script).stdout == "2\n"


def test_a_save_leaves_what_another_client_has_just_written(guest):
    guest.as_user("mkdir /a/out; echo before >/a/out/rewritten")
    work = """echo job | tee rewritten made >own; stat /a/out/rewritten >/dev/null; test ! -e /a/out/made
        echo theirs | tee /b/out/rewritten >/b/out/made"""
    done = guest.as_user(f"{run('/a/out', work)} {CONFLICT}")
    found = on_server(guest, "out")
    assert [found[name] for name in ("rewritten", "made", "own")] == ["theirs", "theirs", "job"]
    assert [found[f"rescued-local.0/node1/{name}"] for name in ("rewritten", "made")] == ["job", "job"]
    assert done.stdout == "status 74\n", done.stderr


def test_a_later_save_leaves_what_another_client_wrote_over_an_earlier_one(guest):
    work = """echo 1 | tee f >gone
        until test -e /srv/export/every/f -a -e /srv/export/every/gone; do sleep 1; done
        sleep 5; stat /a/every/{f,gone} >/dev/null
        echo theirs | tee /b/every/f >/b/every/gone; echo 2 >f; rm gone"""
    done = guest.as_user(f"{run('/a/every', work, '--every 1s --mirror')} {CONFLICT}")
    found = on_server(guest, "every")
    assert [found.get(name) for name in ("f", "gone", "rescued-local.0/node1/f")] == ["theirs", "theirs", "2"]
    assert done.stdout == "status 74\n", done.stderr


def test_here_leaves_an_edit_that_another_client_made(guest):
    guest.as_user("mkdir /a/here; echo before | tee /a/here/{input,notes} >/dev/null")
    work = "echo job >input; echo edited | tee /b/here/input >/b/here/notes"
    done = guest.as_user(f"cd /a/here; scratch run --here -- bash -ec '{work}' {CONFLICT}")
    found = on_server(guest, "here")
    assert [found["input"], found["notes"]] == ["edited", "edited"]
    assert found["rescued-local.0/node1/input"] == "job"
    assert done.stdout == "status 74\n", done.stderr


def test_the_cache_does_not_serve_a_model_that_another_client_has_rewritten(guest):
    def read_in_job(number):
        variables = (
            f"SLURM_JOB_ID={number} SLURM_JOB_NODELIST=node1 LOCAL_SCRATCH=/local/scratch/alice/{number}"
        )
        script = f"export {variables}; mkdir $LOCAL_SCRATCH; scratch stage-in --cache /a/model >&2\n"
        return guest.as_user(script + "test -L $LOCAL_SCRATCH/model; cat $LOCAL_SCRATCH/model/weights").stdout

    guest.as_user("mkdir /a/model; echo old >/a/model/weights; sleep 3")
    assert read_in_job(1) == "old\n"
    guest.as_user("echo new >/b/model/weights; sleep 3")
    assert read_in_job(2) == "new\n"


def test_a_resume_on_one_client_sees_what_the_other_saved(guest):
    work = "echo step $(cat step log) $(ls); n=$(($(cat step) + 1)); echo $n >step; echo $n >>log; mv c* c$n"
    guest.as_user("mkdir /a/turns; cd /a/turns; echo 0 | tee step log >c0")
    lines = (run(f"/{client}/turns", work, "--resume --mirror") for client in "aba")
    seen = guest.as_user("\n".join(lines)).stdout.splitlines()
    assert seen == ["step 0 0 c0 log step", "step 1 0 1 c1 log step", "step 2 0 1 2 c2 log step"]
