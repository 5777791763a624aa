"""Ways in which a job has left other files than it would have in place, or has lost some."""

import os
import stat

import pytest

from tests.rigs import slowfs, trees
from tests.rigs.site import NEEDS, side_by_side

pytestmark = pytest.mark.needs(*NEEDS, "git", "setfacl")

# `scratch run` with no Slurm, whose COMMAND kills it. Its scratch is lost too, as with a dead node.
KILLED = 'killed_run() { setsid -w scratch run "$@" || :; rm -rf "${TMPDIR:?}"/*; }\n'
IN_PATH = 'import mmap, os, time\nos.chdir(os.environ["LOCAL_SCRATCH"] + "/o")\n'
GIT = "git -c user.name=a -c user.email=a@b.example"


def run(command, options="", dest="d", launcher="", may_fail=False):
    """The line that runs shell in the PATH of an --out."""
    line = f"scratch run --out o:{dest} {options} -- {launcher} bash -ec 'cd $LOCAL_SCRATCH/o; {command}'"
    return line + " || echo status $?" * may_fail + "\n"


def killed(command, options=""):
    return KILLED + run(f"{command}; kill -KILL 0", options).replace("scratch run", "killed_run")


def resumed(site, dest="d", **options):
    """Shell that copies what --resume gives to ~/seen, and where that is from outside."""
    return run("rm -rf ~/seen; cp -a . ~/seen", "--resume", dest, **options), site.home / "seen"


def kill_and_resume(site, program, dest="d", **options):
    """Runs Python under --every until it kills its job. Returns a copy of the PATH that is then resumed."""
    trees.write(site.home, {"w.py": f"{IN_PATH}{program}\nos.killpg(0, 9)"})
    look, seen = resumed(site, dest)
    site.run(
        f"{KILLED}killed_run --out o:{dest} --every 1s --resume --mirror -- python3 w.py\n{look}", **options
    )
    return seen


def at_dest(site):
    return trees.results(site.home / "d")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def assert_like_in_place(site, setup, work, before=""):
    trees.write(site.home, {"work": work})
    site.run(f"mkdir a; (cd a; {setup}); cp -a a b; (cd a; bash -e ~/work); sleep 0.1")
    site.run(f"cd b; {before} scratch run --here -- bash -e ~/work")
    assert trees.state(site.home / "b") == trees.state(site.home / "a")


# A commit of half a state

ROTATION = """
os.mkdir("frames")
for i in range(4000): open(f"frames/{i}", "w").close()
open("ckpt-0", "w").write("0")
while not os.path.exists(os.path.expanduser("~/d/ckpt-0")): time.sleep(0.1)
end, n, gaps = time.time() + 18, 0, 0
while time.time() < end:
    n += 1
    open("../t", "w").write(str(n)); os.rename("../t", f"ckpt-{n}"); os.unlink(f"ckpt-{n - 1}")
    time.sleep(0.02)
    saved = [name for name in os.listdir(os.path.expanduser("~/d")) if name.startswith("ckpt-")]
    gaps += not saved
    if n > 100 and saved and "ckpt-0" not in saved: break
open(os.path.expanduser("~/gaps"), "w").write(str(gaps))
"""


@side_by_side
def test_checkpoints_that_rotate_faster_than_a_listing_are_saved_and_dest_always_has_one(site):
    seen = kill_and_resume(site, ROTATION)
    assert (site.home / "gaps").read_text() == "0"
    (checkpoint,) = seen.glob("ckpt-*")
    assert checkpoint.name == f"ckpt-{checkpoint.read_text()}" != "ckpt-0"


TWO_OUTPUTS = """
import os, time
os.chdir(os.environ["LOCAL_SCRATCH"]); os.mkdir("frames/old")
for i in range(2000): open(f"frames/old/{i}", "w").close()
saved = lambda: os.path.exists("/mnt/home/c/count") and os.path.exists("/mnt/home/f/1")
n, end = 0, time.time() + 60
while time.time() < end:
    n += 1; open(f"frames/{n}", "w").close(); open("t", "w").write(str(n)); os.rename("t", "ckpt/count")
    time.sleep(0.05)
    if saved(): end = min(end, time.time() + 4)
os.killpg(0, 9)
"""


@side_by_side
def test_two_outputs_are_resumed_from_one_moment(site):
    trees.write(site.home, {"w.py": TWO_OUTPUTS})
    outputs = "--out ckpt:c --out frames:f --resume"
    look = "sh -c 'cd $LOCAL_SCRATCH; cp ckpt/count ~; ls frames >~/frames'"
    site.run(f"{KILLED}killed_run {outputs} --every 1s -- python3 w.py; scratch run {outputs} -- {look}")
    frames = len((site.home / "frames").read_text().split()) - 1
    assert int((site.home / "count").read_text()) in (frames, frames - 1)


DATA_AND_INDEX = """
for i in range(1000): open(f"frame{i}", "w").close()
data, index, end = open("data", "ab", 0), open("index", "ab", 0), time.time() + 60
while time.time() < end:
    data.write(b"x"); index.write(b"x"); time.sleep(0.001)
    if os.path.exists(os.path.expanduser("~/d/index")): end = min(end, time.time() + 2)
"""


@side_by_side
def test_an_index_is_never_resumed_ahead_of_its_data(site):
    seen = kill_and_resume(site, DATA_AND_INDEX)
    assert (seen / "data").stat().st_size - (seen / "index").stat().st_size in (0, 1)


MAPPED_ARRAY = """
for i in range(500): open(f"frame{i}", "w").close()
file = os.open("array", os.O_RDWR | os.O_CREAT); os.ftruncate(file, 3000 * 4096); array = mmap.mmap(file, 0)
saved = set()
for row in range(3000):
    array[row * 4096] = ord("x")
    for tick in range(10): os.pwrite(file, bytes([tick]), 1); time.sleep(0.0005)
    if row % 100 == 99:
        if os.path.exists("/mnt/home/d/done"): saved.add(open("/mnt/home/d/done").read())
        if len(saved) == 2: break
        array.flush(); open("../t", "w").write(str(row + 1)); os.rename("../t", "done")
"""


@side_by_side
def test_a_file_that_never_rests_is_saved_with_the_note_of_its_progress(site):
    seen = kill_and_resume(site, MAPPED_ARRAY)
    assert (seen / "array").read_bytes().count(b"x") >= int((seen / "done").read_text())


@side_by_side
def test_a_checkpoint_with_an_unreadable_shard_is_not_committed(site):
    look, seen = resumed(site)
    first = run("mkdir s1; echo >s1/x; echo >s1/y; echo s1 >latest", "--resume")
    second = "mkdir s2; echo >s2/x; echo >s2/y; chmod 0 s2/y; echo s2 >latest; rm -r s1; sleep 5"
    site.run(first + killed(second, "--resume --every 1s") + look.replace("cp -a", "chmod -R u+r .; cp -a"))
    assert sorted(os.listdir(seen / (seen / "latest").read_text().strip())) == ["x", "y"]


@side_by_side
def test_the_removals_of_a_pass_that_was_blocked_are_not_forgotten(site):
    look, seen = resumed(site)
    work = """mkdir todo done; echo >todo/a; await test -e ~/d/todo/a
        mkdir ~/d/plots; echo >plots; mv todo/a done; sleep 4; rmdir ~/d/plots; sleep 2"""
    site.run(run(work, "--every 1s --resume --mirror", may_fail=True) + look)
    assert [str(path.relative_to(seen)) for path in seen.glob("*/a")] == ["done/a"]


# What COMMAND removes


@side_by_side
def test_every_does_not_change_what_a_successful_job_leaves(site):
    site.run(
        run(
            "for i in 1 2 3; do rm -f part-*; echo $i >part-$i; await test -e ~/d/part-$i; done", "--every 1s"
        )
    )
    assert at_dest(site) == {"part-3": "3\n"}


@side_by_side
def test_a_loose_ref_that_git_has_packed_does_not_hide_the_new_commit(site):
    site.run(f"git init -qb main repo; cd repo; echo 1 >f; git add f; {GIT} commit -qm one")
    site.run(f"cd repo; scratch run --here -- sh -ec 'echo 2 >f; {GIT} commit -qam two; git gc -q'")
    assert site.run("git -C repo log -1 --format=%s") == "two\n"


@side_by_side
def test_no_mirror_keeps_what_was_removed_where_no_resume_takes_it(site):
    look, seen = resumed(site)
    site.run(run("echo 1 >a; await test -e ~/d/a; mv a b", "--every 1s --no-mirror"), job=7)
    site.run(look, job=8)
    assert at_dest(site) == {"b": "1\n", "removed-7.0/a": "1\n"}
    assert trees.read(seen) == {"b": "1\n"}


# A resume of a state that never was


@side_by_side
def test_an_input_does_not_beat_a_checkpoint_by_being_newer(site):
    line = "scratch run --in case --out case:d --resume -- sh -ec 'cd $LOCAL_SCRATCH/case; {}'"
    site.run("mkdir -p case/todo case/done; echo >case/todo/a; echo 0 >case/step")
    site.run(line.format("mv todo/a done; echo 5 >step; exit 1"), status=1)
    site.run("touch case/step; " + line.format("cp -a . ~/seen"))
    assert trees.read(site.home / "seen") == {"step": "5\n", "done/a": "\n"}


@side_by_side
def test_a_model_that_the_script_seeds_does_not_beat_the_checkpoint(site):
    seed = "mkdir $LOCAL_SCRATCH/o; echo epoch 0 >$LOCAL_SCRATCH/o/model\n"
    look, seen = resumed(site)
    site.run(seed + run("echo epoch 90 | tee model >optimizer; exit 1", "--resume"), status=1, job=7)
    site.run(seed + look, job=8)
    assert trees.read(seen) == {"model": "epoch 90\n", "optimizer": "epoch 90\n"}
    assert "epoch 0\n" in trees.texts(site.home / "d") + trees.texts(site.dir / "nodes")


@side_by_side
@pytest.mark.parametrize("dest", ["d/%N", "d"])
def test_each_rank_resumes_its_own_file_on_other_nodes(site, dest):
    def step(number):
        work = f"cat state >~/seen-$SLURM_PROCID || :; echo rank $SLURM_PROCID step {number} >state"
        return run(work, "--resume", dest, "srun")

    for number, nodes in enumerate([("n1", "n2"), ("n2", "n3"), ("n1", "n4"), ("n1", "n2")]):
        site.run(step(number), job=7 + number, nodes=nodes)
        for rank in (0, 1) if number else ():
            assert (site.home / f"seen-{rank}").read_text() == f"rank {rank} step {number - 1}\n"


@side_by_side
@pytest.mark.parametrize("dest", ["d/%N", "d"])
def test_files_of_two_ranks_are_not_resumed_on_three(site, dest):
    site.run(run("echo rank $SLURM_PROCID >state", "--resume", dest, "srun"), job=7, nodes=2)
    before = at_dest(site)
    site.run(run("touch ~/started", "--resume", dest, "srun"), status=1, job=8, nodes=3)
    assert not (site.home / "started").exists()
    assert at_dest(site) == before


@side_by_side
def test_a_run_with_no_slurm_is_over_once_the_machine_has_restarted(site):
    options = "--every 1s --resume --mirror"
    work = "echo 1 >step-1; await test -e ~/d/step-1; head -c 3M /dev/urandom >big; sleep 60"
    first = site.start(run(work, options), faults={"STOP_IN": "/mnt/home/d/big", "STOP_AT": "0"})
    assert first.wait_until(first.is_stopped), first.output
    first.kill()
    site.reboot("n1")
    site.run(run("rm -f step-1 big; echo 2 >step-2", options))
    assert at_dest(site) == {"step-2": "2\n"}
    assert not list(site.home.glob("d/.scratch-saves/run-*"))
    assert sum(map(len, trees.texts(site.home / "d"))) < 100_000


@side_by_side
@pytest.mark.parametrize(
    "first, second",
    [
        ("echo 1 >a", "ln a b"),
        ("echo 1 >a; ln a b", "cp -p a t; mv t b"),
        ("echo 1 >a; cp -p a b", "ln -f a b"),
        ("echo 1 >a; ln a b", "echo 2 >>a; ln b c"),
    ],
    ids=["added", "broken", "joined", "grown"],
)
def test_hard_links_are_neither_lost_nor_invented(site, first, second):
    look, seen = resumed(site)
    site.run(f"mkdir in-place; (cd in-place; {first}; {second})\n")
    site.run(run(first, "--resume") + run(second, "--resume") + look)
    assert trees.state(site.home / "d") == trees.state(seen) == trees.state(site.home / "in-place")


@side_by_side
def test_resumed_files_keep_the_order_of_their_ctimes(site):
    site.run(run("for i in {1..13}; do head -c 600K /dev/urandom >m$i; sleep 0.02; done", "--resume"))
    site.run(run("stat -c %.9Z m{1..13} >>~/ctimes; echo >>~/ctimes", "--resume") * 2)
    for listing in (site.home / "ctimes").read_text().strip().split("\n\n"):
        ctimes = listing.split()
        assert ctimes == sorted(ctimes)
        assert ctimes[-1] > ctimes[-2], "programs take the newest"


@side_by_side
def test_ctrl_c_ends_a_run_that_is_resuming(site):
    program = """import glob, os, signal, subprocess, time
run = subprocess.Popen("scratch run --resume --out o:d -- sleep 100".split(), start_new_session=True,
                       preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
while not glob.glob("/mnt/ram/*/o/[0-9]*"): time.sleep(0.01)
os.killpg(run.pid, 2)
run.wait(15)
"""
    trees.write(site.home, {"w.py": program})
    site.run("mkdir d; (cd d; seq 10000 | xargs touch); TMPDIR=/mnt/ram python3 w.py")
    assert len(at_dest(site)) == 10000


# A resume that is too early


def kill_when_ready(site, script, **options):
    job = site.start(script, job=7, **options)
    job.wait_for("ready")
    job.kill()
    return job


@side_by_side
def test_a_chained_job_waits_for_the_rescue_that_is_due(site):
    first = kill_when_ready(site, run("echo 1000 >step; echo ready; sleep 60", "--resume"))
    second = site.start(run("echo $(($(cat step) + 1)) >step", "--resume"), job=8, nodes=["n2"])
    site.run("sleep 3")
    first.rescue()
    assert second.wait() == 0, second.output
    assert at_dest(site) == {"step": "1001\n"}


@side_by_side
def test_here_starts_from_a_finished_rescue_without_resume(site):
    line = "cd d; scratch run --here -- bash -ec 'echo $(($(cat step) + 1000)) >step; {}'"
    site.run("mkdir d; echo 0 >d/step; sleep 0.1")
    kill_when_ready(site, line.format("echo ready; sleep 60")).rescue()
    site.run(line.format("true"), job=8)
    assert at_dest(site) == {"step": "2000\n"}


# A change that is missed


@side_by_side
@pytest.mark.parametrize("launcher", ["", "srun"])
def test_a_late_writer_that_has_cleared_its_environment_is_waited_for(site, launcher):
    work = 'env -i setsid sh -c "sleep 2; echo late >result" </dev/null >/dev/null 2>&1 &'
    site.run(run(work, launcher=launcher), job=7)
    assert at_dest(site) == {"result": "late\n"}


@side_by_side
def test_a_late_writer_is_waited_for_whatever_its_path(site):
    site.run(run("mkdir .tmp; (echo early; sleep 7; echo late) >.tmp/result &"))
    assert at_dest(site) == {".tmp/result": "early\nlate\n"}


@side_by_side
def test_a_file_that_is_replaced_and_then_made_private_is_private(site):
    assert_like_in_place(site, "echo token=X >conf", "sed -i s/X/secret/ conf; chmod 600 conf")


@side_by_side
@pytest.mark.parametrize("options", ["", "--resume"])
@pytest.mark.parametrize("wanted", [0o600, 0o755], ids=oct)
def test_a_mode_that_command_sets_on_a_new_version_is_kept(site, options, wanted):
    site.run("mkdir d; echo 1 >d/f; sleep 0.1\n" + run(f"echo 2 >t; chmod {wanted:o} t; mv t f", options))
    assert mode(site.home / "d/f") == wanted


@side_by_side
def test_a_mapped_write_that_moves_no_time_is_saved(site):
    write = "python3 -c \"import mmap, os; m = mmap.mmap(os.open('a', os.O_RDWR), 0); m[0] += 1; m.flush()\""
    assert_like_in_place(site, "head -c 8192 /dev/zero >a", write, before="TMPDIR=/mnt/ram")


@side_by_side
def test_files_of_one_size_and_time_that_change_places_are_saved(site):
    site.run("""mkdir -p d/a d/b; echo A >d/a/f; echo B >d/b/f; touch -d 2020-01-01 d/?/f
        export LOCAL_SCRATCH=$TMPDIR
        scratch stage-in d; (cd "$TMPDIR/d"; mv a old; mv b a); scratch stage-out d d""")
    assert at_dest(site) == {"a/f": "B\n", "b/f": "B\n", "old/f": "A\n"}


@side_by_side
def test_a_reader_that_keeps_a_log_open_sees_it_grow(site):
    reader = "(await test -e d/log; exec 3<d/log; await test -e ended; cat <&3 >seen) &\n"
    work = "exec >log; for i in 1 2 3; do echo $i; await grep -qs $i ~/d/log; sleep 0.5; done"
    site.run(reader + run(work, "--every 1s") + "touch ended; wait")
    assert (site.home / "seen").read_text() == "1\n2\n3\n"


# A file that is destroyed


@side_by_side
def test_a_result_that_is_set_aside_for_someone_elses_file_gives_74(site):
    site.run(run("echo job >f; sleep 0.2; mkdir -p ~/d; echo mine >~/d/f"), status=74)
    assert at_dest(site)["f"] == "mine\n"
    assert [path.read_text() for path in site.home.glob("d/rescued-*/n1/f")] == ["job\n"]


@side_by_side
def test_files_in_a_directory_that_is_moved_into_dest_are_someone_elses(site):
    site.run("mkdir -p d elsewhere; echo precious >elsewhere/f; sleep 0.1")
    site.run(run("mkdir sub; echo job >sub/f; sleep 0.2; mv ~/elsewhere ~/d/sub"), status=74)
    assert at_dest(site)["sub/f"] == "precious\n"
    assert "job\n" in at_dest(site).values()


@side_by_side
def test_a_file_that_was_not_staged_is_not_replaced(site):
    site.run("mkdir -p d/plots; echo in >d/job.com; echo r1 >d/results.csv; sleep 0.1")
    work = "echo r2 >>results.csv; echo p >plots/a"
    said = site.run(f"cd d; scratch run --here --in job.com -- sh -ec '{work}'", status=74)
    found = at_dest(site)
    assert (found["results.csv"], found["plots/a"]) == ("r1\n", "p\n")
    assert "r2\n" in found.values()
    assert "--in" in said


@side_by_side
def test_another_samples_success_leaves_a_last_good_copy(site):
    site.run(run("echo good >s1"))
    site.run(run("echo stump >s1; exit 1"), status=1)
    site.run(run("echo other >s2"))
    assert "good\n" in trees.texts(site.home / "d")


@side_by_side
def test_a_link_to_the_file_that_it_would_replace_leaves_that_file(site):
    site.run("mkdir d; echo precious >d/index; sleep 0.1\n" + run("ln -s ~/d/index ."), status=None)
    assert site.run("cat d/index") == "precious\n"


@side_by_side
def test_what_here_wrote_in_the_parent_is_rescued(site):
    work = "echo stray >../summary; echo result >f; echo ready; sleep 60"
    kill_when_ready(site, f"mkdir d; cd d; scratch run --here -- bash -ec '{work}'").rescue()
    assert {"stray\n", "result\n"} <= set(at_dest(site).values())


@side_by_side
def test_a_result_does_not_arrive_with_an_old_access_time(site):
    site.run(run("echo >f; touch -md 2011-01-01 f"))
    assert (site.home / "d/f").stat().st_atime > (site.home / "d").stat().st_ctime - 300


@side_by_side
def test_here_on_two_nodes_refuses_a_script_that_would_merge_the_ranks_files(site):
    said = site.run("mkdir d; cd d; scratch run --here -- touch ~/started || echo refused", job=7, nodes=2)
    assert "refused" in said
    assert "--per-node" in said
    assert not (site.home / "started").exists()


# A DEST that is left stuck


def small_dest(limit):
    return f"mkdir /mnt/home/d; mount -t tmpfs -o {limit},uid=65534,mode=755 tmpfs /mnt/home/d"


@side_by_side
def test_every_needs_room_for_two_checkpoints_and_not_three(site):
    work = """for i in 1 2 3 4; do head -c 2M /dev/urandom >../t; mv ../t model
        await bash -c "cmp -s model ~/d/model || grep -qi space /mnt/*.out"
        sleep 0.3; cmp model ~/d/model; done"""
    assert "space" not in site.run(run(work, "--every 1s"), as_root=small_dest("size=5M"))


@side_by_side
def test_a_save_that_runs_out_of_files_frees_them_or_says_where_they_are(site):
    count = "echo hidden $(find d -path 'd/.scratch-saves*' -type f | wc -l)"
    script = run("touch {1..300}", may_fail=True) + count
    said = site.run(script, job=7, as_root=small_dest("nr_inodes=100"))
    assert "status 74" in said
    assert int(said.split()[-1]) < 10 or ".scratch-saves" in said, said


@side_by_side
@pytest.mark.parametrize("options", ["", "--resume"])
def test_a_directory_that_is_another_filesystem_fails_no_later_run(site, options):
    mount = "mkdir -p /mnt/home/{d/sub,other}; chown -R 65534 /mnt/home; mount --bind /mnt/home/{other,d/sub}"
    first = run("mkdir -p sub/new; echo 1 | tee sub/new/{1..70} >sub/f", options)
    site.run(first + run("echo 2 >h", options), as_root=mount)
    assert trees.read(site.home / "other") == dict.fromkeys(
        ["f", *(f"new/{n + 1}" for n in range(70))], "1\n"
    )
    assert at_dest(site)["h"] == "2\n"


@side_by_side
def test_a_dest_that_renames_nothing_between_directories_fails_no_later_run(site):
    first = run("mkdir sub; echo 1 | tee sub/{1..70} >f; exit 1", may_fail=True)
    script = f"echo good >d/f; sleep 0.1\n{first}{run('echo 2 >h')}"
    site.run(script, as_root=slowfs.at_dest("uncached", "exdev"))
    assert {"good\n", "1\n"} <= {*trees.texts(site.home), *trees.texts(site.dir / "tmp")}
    assert trees.results(site.home / "server")["h"] == "2\n"


@side_by_side
@pytest.mark.parametrize(
    "setup, work",
    [
        ("ln -s loop d/loop", "mkdir loop; echo 1 >loop/f"),
        ("mkdir d/loop; echo 1 >d/loop/f", "rm -rf loop; ln -s loop loop"),
    ],
    ids=["at-dest", "in-path"],
)
@pytest.mark.parametrize("options", ["", "--resume --mirror"])
def test_a_link_that_loops_fails_no_later_run(site, setup, work, options):
    site.run(f"mkdir d; {setup}; sleep 0.1")
    site.run(run(f"rm -rf loop; {work}", options, may_fail=True) + run("echo 2 >h", options))
    assert (site.home / "d/h").read_text() == "2\n"


@side_by_side
def test_a_tree_1100_deep_is_saved_resumed_and_removed(site):
    deep = "a/" * 1100
    site.run(run(f"mkdir -p {deep}; echo 1 >{deep}f", "--resume") + f"test -s d/{deep}f")
    site.run(run(f"echo 2 >>{deep}f", "--resume"))
    assert site.run(f"cat d/{deep}f") == "1\n2\n"
    site.run(run("rm -r a; echo 3 >g", "--resume") + "test ! -e d/a")


# Wider access


@side_by_side
def test_an_acls_mask_does_not_become_the_groups_access(site):
    site.run("""echo secret >f; chmod 600 f; setfacl -m u:root:r,g::- f
        export LOCAL_SCRATCH=$TMPDIR; scratch stage-in f; scratch stage-out f d""")
    assert "group::---" in site.run("getfacl d/f")


@side_by_side
def test_a_rescue_gives_each_runs_results_that_runs_umask(site):
    work = "echo >$LOCAL_SCRATCH/{0}/f; >made-{0}; sleep 60"
    line = "(umask {0}; scratch run --out {0}:{0} -- bash -c '" + work + "') &\n"
    script = (
        line.format("027") + line.format("070") + "await test -e made-027 -a -e made-070; echo ready; wait"
    )
    kill_when_ready(site, script).rescue()
    assert [[mode(path) for path in (site.home / dest).rglob("f")] for dest in ("027", "070")] == [
        [0o640],
        [0o606],
    ]


# A rescue that is cut short


def rescue_until(site, job, node, pattern, changes=0):
    faults = {"STOP_IN": f"/mnt/home/d/{pattern}", "STOP_AT": str(changes)}
    rescue = site.start(site.rescue_command(job.job, node), nodes=[node], faults=faults)
    assert rescue.wait_until(rescue.is_stopped), rescue.output
    rescue.kill()


@side_by_side
def test_a_rescue_that_is_killed_as_it_writes_its_report_leaves_no_temporary_file(site):
    job = kill_when_ready(site, run("echo 1 >f; echo ready; sleep 60"))
    rescue_until(site, job, "n1", "rescued-7.0/n1.txt")
    job.rescue()
    assert list(trees.state(site.home / "d")) == ["f"]


@side_by_side
def test_a_rescue_that_runs_twice_still_commits_a_file_that_took_a_directorys_place(site):
    site.run("mkdir -p d/sub; echo 1 >d/sub/f; sleep 0.05")
    work = "[ $SLURM_PROCID = 1 ] || { rm -r sub; echo 2 >sub; echo ready; }; sleep 60"
    job = kill_when_ready(site, run(work, "--resume", launcher="srun"), nodes=2)
    site.rescue(7, "n1")
    job.rescue()
    assert at_dest(site) == {"sub": "2\n"}
