"""A DEST that is one archive."""

import errno
import os
import shutil
import subprocess

import pytest

from slurm_scratch.staging.save import commit
from slurm_scratch.staging.save.index import Index
from tests.rigs import trees
from tests.rigs.local_job import LocalJob

pytestmark = pytest.mark.needs("tar", "bsdtar", "zstd")


def unpacked(archive, program="tar"):
    top = archive.parent.parent / f"unpacked-{os.urandom(3).hex()}"
    top.mkdir()
    subprocess.run([program, "-xpf", archive, "-C", top], check=True, env={**os.environ, "LC_ALL": "C.UTF-8"})
    return top


def texts(archive):
    return trees.read(unpacked(archive))


def run(scratch, script, *options, dest="x.tar.zst", **expected):
    shutil.rmtree(scratch.dir)
    scratch.dir.mkdir()
    return scratch(
        "run",
        "--out",
        f"o:{dest}",
        *options,
        "--",
        "bash",
        "-c",
        f"cd $LOCAL_SCRATCH/o; {script}",
        **expected,
    )


def dies(job):
    os.killpg(0, 9)


@pytest.mark.parametrize(("seed", "ending"), [*enumerate([".tar", ".tar.gz", ".tgz", ".tar.zst"])])
def test_it_unpacks_to_what_a_directory_would_have_held(scratch, seed, ending):
    trees.make_random(scratch.dir / "out", seed, entries=60)
    scratch("stage-out", "out", "plain")
    scratch("stage-out", "out", f"x{ending}")
    assert sorted(os.listdir(scratch.home)) == ["plain", f"x{ending}"]
    for program in "tar", "bsdtar":
        assert trees.describe(unpacked(scratch.home / f"x{ending}", program)) == trees.describe(
            scratch.home / "plain"
        )


def test_a_resume_gives_back_what_was_packed(scratch):
    trees.make_random(scratch.home / "tree", 7, entries=60)
    run(scratch, "cp -a ~/tree .", "--resume")
    before = (scratch.home / "x.tar.zst").stat()
    run(scratch, "cp -a tree ~/seen", "--resume")
    assert trees.describe(scratch.home / "seen") == trees.describe(scratch.home / "tree")
    assert (scratch.home / "x.tar.zst").stat().st_ino == before.st_ino


def test_a_directory_of_that_name_stays_one(scratch):
    (scratch.home / "x.tar").mkdir()
    run(scratch, "echo 1 >f", dest="x.tar")
    assert trees.read(scratch.home / "x.tar") == {"f": "1\n"}


def test_it_replaces_an_older_one_and_a_failed_run_keeps_that(scratch):
    run(scratch, "echo good >a")
    assert "its results replaced are kept" in run(scratch, "echo stump >b; exit 1", status=1).stderr
    assert texts(scratch.home / "x.tar.zst") == {"b": "stump\n"}
    assert texts(scratch.home / "x.tar.zst.d/replaced-local.0/x.tar.zst") == {"a": "good\n"}
    shutil.rmtree(next(scratch.home.glob("x.tar.zst.d/unpacked-*")))
    run(scratch, "echo better >c")
    assert os.listdir(scratch.home) == ["x.tar.zst"] and texts(scratch.home / "x.tar.zst") == {
        "c": "better\n"
    }


def test_on_success_and_a_conflict_leave_the_archive_that_is_there(scratch):
    run(scratch, "echo 1 >f; echo theirs >~/x.tar", dest="x.tar", status=74)
    run(scratch, "echo 2 >f; exit 3", "--on-success", dest="x.tar", status=3)
    assert (scratch.home / "x.tar").read_text() == "theirs\n"
    assert texts(next(scratch.home.glob("x.tar.d/rescued-*/*/x.tar"))) == {"f": "1\n"}
    assert texts(scratch.home / "x.tar.d/failed-local.0/x.tar") == {"f": "2\n"}


@pytest.mark.parametrize("mirror", ["--mirror", "--no-mirror"])
def test_every_follows_removals_and_a_path_that_is_emptied_removes_nothing(scratch, mirror):
    wait = "until tar -tf ~/x.tar 2>/dev/null | grep -q $n; do sleep 0.05; done"
    run(
        scratch,
        f"for n in 1 2; do rm -f *; echo >$n; {wait}; done; rm 2",
        "--every=0.1s",
        mirror,
        dest="x.tar",
    )
    assert texts(scratch.home / "x.tar") == {"2": "\n"}
    kept = [texts(path) for path in scratch.home.glob("x.tar.d/removed-*/*.tar")]
    assert kept == ([{"1": "\n"}] if mirror == "--no-mirror" else [])


def test_no_one_can_read_it_who_could_not_read_all_of_its_files(scratch):
    run(scratch, "echo 1 >f", dest="open.tar")
    run(scratch, "echo 1 >f; mkdir -m 750 d", dest="group.tar")
    run(scratch, "echo 1 >f; chmod 600 f", dest="open.tar.gz")
    modes = [
        (scratch.home / name).stat().st_mode & 0o777 for name in ("open.tar", "group.tar", "open.tar.gz")
    ]
    assert modes == [0o644, 0o640, 0o600]


def test_remove_deletes_what_the_archive_is_read_back_to_hold(scratch):
    trees.make_random(scratch.dir / "out", 5)
    subprocess.run(["chmod", "-R", "u+w", scratch.dir / "out"], check=True)
    before = trees.describe(scratch.dir / "out")
    scratch("stage-out", "--remove", "out", "x.tar.zst")
    assert (
        not (scratch.dir / "out").exists() and trees.describe(unpacked(scratch.home / "x.tar.zst")) == before
    )


@pytest.mark.parametrize("ending", ["saves", "is rescued"])
@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz", "x.tar.zst"])
def test_nodes_make_one_archive_and_resume_their_own_files_from_it(tmp_path, ending, name):
    def first(job):
        for node, path in job.paths.items():
            trees.write(path, {"same": "s", "log": node, f"d/{node}": "1", "gone": "g", "state": "1"})
            os.link(path / f"d/{node}", path / f"link-{node}")
            os.truncate(path / "state", 1 << 22)
        return dies(job) if ending == "is rescued" else None

    def second(job):
        (job.paths["n2"] / "gone").unlink()
        job.save()
        trees.write(job.paths["n2"], {"state": "2"})
        return dies(job) if ending == "is rescued" else None

    for number, command in enumerate([first, second]):
        job = LocalJob(tmp_path, job=7 + number, dest=f"home/{name}")
        events = job.start(command).wait()
        assert not events.get("failure") and job.rescue("n2") and job.rescue("n1"), job.said
    assert [events["resumed"][node]["log"] for node in ("n1", "n2")] == ["n1", "n2"]
    own = {name: "1" for node in ("n1", "n2") for name in (f"d/{node}", f"link-{node}")}
    top = unpacked(job.dest)
    assert trees.read(top) == own | {"same": "s", "log": "n1", "log.n2": "n2", "state": "2"}
    assert (top / "link-n2").samefile(top / "d/n2")
    assert [str(path) for path in tmp_path.glob(f"home/{name}.d/**/*") if "replaced-" not in str(path)] == []


@pytest.mark.parametrize("is_rescued", [False, True])
def test_with_the_nodes_name_each_has_an_archive_of_its_own(tmp_path, is_rescued):
    def command(job):
        for node, path in job.paths.items():
            trees.write(path, {"f": node})
        return dies(job) if is_rescued else None

    (job := LocalJob(tmp_path, dest="home/\0.tar")).start(command).wait()
    assert job.rescue("n1") and job.rescue("n2")
    assert [texts(tmp_path / f"home/{node}.tar") for node in ("n1", "n2")] == [{"f": "n1"}, {"f": "n2"}]
    resumed = LocalJob(tmp_path, job=8, dest="home/\0.tar").start(lambda _: None).wait()["resumed"]
    assert resumed == {"n1": {"f": "n1"}, "n2": {"f": "n2"}}


def test_a_rescue_that_lacks_a_node_leaves_a_whole_archive_of_its_own(tmp_path):
    def command(job):
        trees.write(job.paths["n1"], {"f": "1"})
        job.save()
        trees.write(job.paths["n1"], {"f": "22"})
        dies(job)

    (job := LocalJob(tmp_path, dest="home/x.tar")).start(command).wait()
    assert job.rescue("n1") and texts(job.dest) == {"f": "1"}
    assert texts(tmp_path / "home/x.tar.d/rescued-7.0/n1/x.tar") == {"f": "22"}
    assert job.rescue("n2") and texts(job.dest) == {"f": "22"}


def kept(directory, kind="removed"):
    return [texts(path) for path in sorted(directory.glob(f"*.d/{kind}-*/**/*.tar"))]


def test_a_file_as_path_is_saved_again_and_rescued(scratch, tmp_path):
    for text in "1", "22":
        (scratch.dir / "f").write_text(text)
        scratch("stage-out", "f", "x.tar")
        assert texts(scratch.home / "x.tar") == {"f": text}

    def command(job):
        job.paths["n1"].rmdir()
        job.paths["n1"].write_text("1")
        dies(job)

    (job := LocalJob(tmp_path, nodes=1, dest="d/x.tar")).start(command).wait()
    assert job.rescue("n1") and texts(job.dest) == {"out": "1"}


def test_patterns_that_leave_nothing_replace_nothing(scratch):
    run(scratch, "echo 1 >f", dest="x.tar")
    scratch("stage-out", "--include", "*.typo", "o", "x.tar")
    run(scratch, "echo 2 >f", "--exclude", "f", dest="x.tar")
    assert texts(scratch.home / "x.tar") == {"f": "1\n"}


def test_what_remove_has_moved_into_it_outlives_the_next_save(scratch):
    for name, options in ("a", ["--remove"]), ("b", []), ("c", []):
        trees.write(scratch.dir / "o", {name: "1"})
        assert ("removed-local.0" in scratch("stage-out", *options, "o", "x.tar").stderr) == (name == "b")
    assert texts(scratch.home / "x.tar") == {"b": "1", "c": "1"} and kept(scratch.home) == [{"a": "1"}]


def test_a_resume_keeps_the_archive_if_its_patterns_leave_some_of_that_out(scratch):
    run(scratch, "echo 1 >a; echo 1 >b", dest="x.tar")
    for text in "2", "3":
        run(scratch, f"echo {text} >a", "--resume", "--exclude", "b", dest="x.tar")
    assert texts(scratch.home / "x.tar") == {"a": "3\n"} and kept(scratch.home) == [{"a": "1\n", "b": "1\n"}]


@pytest.mark.parametrize("name", ["x.tar", "\0.tar"])
def test_a_node_that_empties_its_path_loses_nothing_that_it_resumed(tmp_path, name):
    def first(job):
        for node, path in job.paths.items():
            trees.write(path, {"log": node})

    def second(job):
        (job.paths["n2"] / "log").unlink()
        for text in "1", "22":
            trees.write(job.paths["n1"], {"log": text})
            job.save()

    for number, command in enumerate([first, second]):
        assert LocalJob(tmp_path, job=7 + number, dest=f"d/{name}").start(command).wait()["status"] == 0
    if name == "x.tar":
        assert kept(tmp_path / "d") == [{"log": "n1", "log.n2": "n2"}]
    else:
        assert [texts(tmp_path / f"d/{node}.tar") for node in ("n1", "n2")] == [{"log": "22"}, {"log": "n2"}]


def test_no_mirror_keeps_each_archive_of_one_second(tmp_path):
    def command(job):
        for name in "abcd":
            shutil.rmtree(job.paths["n1"])
            trees.write(job.paths["n1"], {name: "1"})
            job.save()

    LocalJob(tmp_path, nodes=1, dest="d/x.tar", mirror=False).start(command).wait()
    assert kept(tmp_path / "d") == [{name: "1"} for name in "abc"]


@pytest.mark.parametrize("ending", ["saves", "is rescued"])
def test_a_run_notices_that_its_last_pass_has_been_replaced(tmp_path, ending):
    def command(job):
        trees.write(job.paths["n1"], {"f": "1"})
        job.save()
        job.dest.write_text("theirs")
        return dies(job) if ending == "is rescued" else None

    events = (job := LocalJob(tmp_path, nodes=1, dest="d/x.tar")).start(command).wait()
    assert job.rescue("n1") and events.get("status", 74) == 74
    assert job.dest.read_text() == "theirs" and kept(tmp_path / "d", "rescued") == [{"f": "1"}]


def test_a_copy_of_its_own_archive_is_no_conflict(tmp_path):
    def command(job):
        trees.write(job.paths["n1"], {"f": "1"})
        job.save()
        os.utime(job.dest, (1, 1))

    assert LocalJob(tmp_path, nodes=1, dest="d/x.tar").start(command).wait()["status"] == 0


def test_passes_that_meet_a_conflict_leave_one_archive(tmp_path):
    def command(job):
        job.dest.write_text("theirs")
        for text in "1", "22", "333":
            trees.write(job.paths["n1"], {"f": text})
            job.save()

    assert LocalJob(tmp_path, nodes=1, dest="d/x.tar").start(command).wait()["status"] == 74
    assert kept(tmp_path / "d", "rescued") == [{"f": "333"}]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rescue_that_loses_the_name_at_the_last_moment_keeps_its_archive(tmp_path, monkeypatch, nodes):
    def command(job):
        for node, path in job.paths.items():
            trees.write(path, {node: "1"})
        dies(job)

    (job := LocalJob(tmp_path, nodes=nodes, dest="d/x.tar")).start(command).wait()
    seal = commit.seal
    monkeypatch.setattr(commit, "seal", lambda generation: (seal(generation), job.dest.write_text("theirs")))
    assert all(map(job.rescue, job.paths)) and job.dest.read_text() == "theirs"
    assert dict.fromkeys(job.paths, "1") in kept(tmp_path / "d", "rescued")


def rescued_but_not_committed(tmp_path, monkeypatch, fault):
    def command(job):
        for node, path in job.paths.items():
            trees.write(path, {node: "1"})
        dies(job)

    (job := LocalJob(tmp_path, dest="d/x.tar")).start(command).wait()
    assert job.rescue("n1")
    with monkeypatch.context() as patch:
        patch.setattr(commit, "seal", fault)
        job.rescue("n2")
    assert not job.dest.exists()
    return job


def hidden_archives(directory):
    files = (path for path in directory.glob(".scratch-saves*/**/*") if path.is_file())
    return [path for path in files if b"ustar" in path.read_bytes()]


def test_rescues_that_could_not_be_committed_give_back_the_room_of_their_archive(tmp_path, monkeypatch):
    def is_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = rescued_but_not_committed(tmp_path, monkeypatch, is_full)
    assert not hidden_archives(tmp_path / "d")
    assert job.rescue("n2") and texts(job.dest) == {"n1": "1", "n2": "1"}


def test_the_archive_of_a_killed_rescue_goes_once_a_later_run_has_saved(tmp_path, monkeypatch):
    rescued_but_not_committed(tmp_path, monkeypatch, dies)
    assert hidden_archives(tmp_path / "d")
    later = LocalJob(tmp_path, job=8, dest="d/x.tar", resumes=False, is_whole=False)
    assert later.start(lambda job: trees.write(job.paths["n1"], {"next": "1"})).wait()["status"] == 0
    assert not hidden_archives(tmp_path / "d")
    assert texts(later.dest) == {"next": "1"} and kept(tmp_path / "d", "rescued") == [
        {"n1": "1"},
        {"n2": "1"},
    ]


def saves_but_its_agents_die(tmp_path, monkeypatch, nodes, dest):
    """The commit is made, and the nodes never hear of it."""

    def command(job):
        for node, path in job.paths.items():
            trees.write(path, {f"{node}/f": "1", "twin": "1", "log": node})
            (path / "empty").mkdir()
            (path / "link").symlink_to("twin")

    with monkeypatch.context() as patch:
        patch.setattr(Index, "settle", lambda *_, **__: os.kill(os.getpid(), 9))
        job = LocalJob(tmp_path, nodes=nodes, dest=dest, is_whole=False, resumes=False)
        assert job.start(command).wait()["status"] == 0, job.said
    return job


@pytest.mark.parametrize(("nodes", "dest"), [(1, "d/x.tar"), (2, "d/x.tar.zst"), (2, "d/\0.tgz"), (2, "d/x")])
def test_a_rescue_adds_nothing_to_a_save_that_its_node_never_heard_of(tmp_path, monkeypatch, nodes, dest):
    job = saves_but_its_agents_die(tmp_path, monkeypatch, nodes, dest)
    before = trees.state(tmp_path / "d")
    assert all(map(job.rescue, job.paths))
    assert trees.state(tmp_path / "d") == before and "rescued" not in job.said


@pytest.mark.parametrize(
    "change", ["rewritten", "added", "directory added", "archive damaged", "archive gone"]
)
def test_but_it_rescues_what_the_archive_lacks(tmp_path, monkeypatch, change):
    job = saves_but_its_agents_die(tmp_path, monkeypatch, 1, "d/x.tar")
    path = job.paths["n1"]
    {
        "rewritten": lambda: trees.write(path, {"log": "n9"}),
        "added": lambda: trees.write(path, {"late": "1"}),
        "directory added": (path / "late").mkdir,
        "archive damaged": lambda: job.dest.write_text("theirs"),
        "archive gone": job.dest.unlink,
    }[change]()
    assert job.rescue("n1")
    (rescued,) = (tmp_path / "d").glob("x.tar.d/rescued-*/n1/x.tar")
    assert trees.state(unpacked(rescued)) == trees.state(path)


def test_a_symlink_as_dest_is_followed_or_refused(scratch):
    (scratch.home / "project").mkdir()
    (scratch.home / "x.tar").symlink_to("project/y.tar")
    for _ in range(2):
        run(scratch, "echo 1 >>f", "--resume", dest="x.tar")
    assert (scratch.home / "x.tar").is_symlink() and texts(scratch.home / "project/y.tar") == {"f": "1\n1\n"}
    (scratch.home / "x.tgz").symlink_to("project/y.tar")
    assert "x.tgz is a symlink" in run(scratch, "echo 2 >f", dest="x.tgz", status=1).stderr


@pytest.mark.parametrize(("name", "magic"), [("X.TAR.GZ", b"\x1f\x8b"), ("x.tar.ZST", b"\x28\xb5")])
def test_the_ending_may_be_in_any_case(scratch, name, magic):
    trees.write(scratch.dir / "o", {"f": "1"})
    scratch("stage-out", "--remove", "o", name)
    assert (scratch.home / name).read_bytes().startswith(magic)
    assert run(scratch, "cat f", "--resume", dest=name).stdout == "1"


def test_a_private_path_makes_a_private_archive(scratch):
    run(scratch, "echo 1 >f", dest="x.tar")
    run(scratch, "chmod 700 .", "--resume", dest="x.tar")
    assert (scratch.home / "x.tar").stat().st_mode & 0o777 == 0o600


def test_nodes_count_what_they_resumed_once(tmp_path):
    LocalJob(tmp_path, dest="d/x.tar").start(lambda job: trees.write(job.paths["n1"], {"f": "1"})).wait()
    (job := LocalJob(tmp_path, job=8, dest="d/x.tar")).start(lambda _: None).wait()
    assert "(1 file, 1 B) from 2 nodes" in job.said


@pytest.mark.parametrize(
    ("nodes", "every", "is_rescued", "most"),
    [(1, False, False, 9), (2, True, False, 19), (4, True, True, 39), (1, True, True, 20)],
)
def test_it_takes_few_inodes_at_any_time(tmp_path, monkeypatch, nodes, every, is_rescued, most):
    """Under ten for each node, but that --every and a rescue have some that do not depend on the nodes."""

    def counting(call):
        def counted(*arguments, **options):
            with open(tmp_path / "counts", "a") as file:
                print(sum(len(inner + files) for _, inner, files in os.walk(tmp_path / "d")), file=file)
            return call(*arguments, **options)

        return counted

    def command(job):
        for turn in range(3):
            for node, path in job.paths.items():
                trees.write(path, {f"{turn}/{node}-{number}": "1" for number in range(30)})
            if every and turn < 2:
                job.save()
        return dies(job) if is_rescued else None

    trees.write(tmp_path / "d", {"x.tar": "older"})
    with monkeypatch.context() as patch:
        for name in "rename", "unlink", "rmdir":  # The count is at its highest just before one of these.
            patch.setattr(os, name, counting(getattr(os, name)))
        job = LocalJob(tmp_path, nodes=nodes, dest="d/x.tar", is_whole=every, resumes=False)
        job.start(command).wait()
        assert all(map(job.rescue, job.paths))
    assert len(texts(job.dest)) == 90 * nodes
    assert max(map(int, (tmp_path / "counts").read_text().split())) <= most
