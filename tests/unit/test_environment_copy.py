"""run --env on one node, with a real venv. tests/environments has uv and conda."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.rigs import trees

SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
WHERE = "import sys, mod; print(sys.prefix, mod.__file__, mod.VALUE, sep='\\n')"


def make(path):
    venv.create(path, symlinks=True)
    scripts = {
        "bin/tool": f"#!{path}/bin/python\n{WHERE}",
        "bin/long": f"#!/bin/sh\n'''exec' {path}/bin/python \"$0\" \"$@\"\n' '''\n{WHERE}",
    }
    trees.write(path, scripts | {f"{SITE}/mod.py": "VALUE = 1"})
    for name in scripts:
        (path / name).chmod(0o755)
    return path


@pytest.fixture
def env(scratch):
    return make(scratch.home / "venv")


def inside(machine, script, env="venv"):
    return machine("run", "--env", env, "--", "sh", "-ec", script)


@pytest.mark.parametrize("where", ["job", "laptop", "laptop with spaces"])
def test_python_and_scripts_run_without_the_original(request, scratch, env, where):
    if where == "job":
        request.getfixturevalue("job")
    else:
        del scratch.env["LOCAL_SCRATCH"]
        (temporary := scratch.home.parent / where).mkdir()
        scratch.env["TMPDIR"] = str(temporary)
    (env / "bin/alias").symlink_to(env / "bin/tool")
    script = (
        f'mv venv gone; tool; long; alias=$(command -v tool); "${{alias%tool}}alias"; python -c "{WHERE}"'
    )
    lines = inside(scratch, script + '; test -f "$VIRTUAL_ENV/pyvenv.cfg"').stdout.splitlines()
    assert lines[2::3] == ["1"] * 4
    assert not [line for line in lines if line.startswith(str(scratch.home))]


def test_an_install_or_an_edit_is_noticed_but_use_is_not(job, env):
    def again():
        job.next()
        done = inside(job, "tool")
        return "found venv in the cache" in done.stderr, done.stdout.split()[-1]

    assert again() == (False, "1")
    subprocess.run([env / "bin/tool"], env={}, check=True)
    assert (env / SITE / "__pycache__").exists()
    assert again() == (True, "1")
    (env / SITE / "mod.py").write_text("VALUE = 22")
    assert again() == (False, "22")
    trees.write(env / SITE, {"mod/__init__.py": "VALUE = 3"})
    assert again() == (False, "3")
    for text in "#define A 1", "#define A 2":
        trees.write(env / SITE, {"mod/include/a.h": text})
        assert again() == (False, "3")
        assert inside(job, f"cat $VIRTUAL_ENV/{SITE}/mod/include/a.h").stdout == text


def test_an_install_reads_only_what_is_new_and_leaves_the_older_copy_alone(job, env):
    inside(job, "true")
    (older,) = job.cache.glob("*/data/venv")
    before = trees.describe(older)
    trees.write(env / SITE, {"new.py": ""})
    job.next()
    prefix, *_ = inside(job, "tool").stdout.split()
    assert prefix != str(older) and os.path.samefile(f"{prefix}/{SITE}/mod.py", older / SITE / "mod.py")
    assert trees.describe(older) == before


def test_the_copy_has_one_path_in_every_job(job, env):
    script = "python -c 'import mod; print(mod.__file__)'"
    first = inside(job, script).stdout
    job.next()
    assert inside(job, script).stdout == first


def test_a_process_that_outlives_the_copy_finds_the_original(scratch, env):
    path = inside(scratch, "echo $PATH").stdout.strip()
    subprocess.run(["rm", "-r", scratch.dir / ".scratch-env"], check=True)
    assert shutil.which("python", path=path) == f"{env}/bin/python"


def test_compilers_keep_their_kernels_on_the_node_unless_the_user_has_chosen(job, env):
    job.env["CUDA_CACHE_PATH"] = "/mine"
    done = inside(
        job, "printenv TRITON_CACHE_DIR MIOPEN_USER_DB_PATH CUDA_CACHE_PATH; touch $TRITON_CACHE_DIR/k"
    )
    assert done.stdout.split() == [f"{job.cache}/kernels-triton", f"{job.cache}/kernels-miopen-db", "/mine"]
    first = job.dir
    job.next()
    assert "kept kernels-triton: a job is using it" in job("cache", "clear").stderr
    shutil.rmtree(first)
    job("cache", "clear")
    assert not os.listdir(job.cache)


def test_a_second_run_with_no_cache_leaves_the_first_ones_copy_alone(scratch, env):
    script = "stat -c '%i %z' $(command -v tool); tool"
    assert inside(scratch, script).stdout == inside(scratch, script).stdout


def test_bytecode_stays_valid_and_what_is_missing_can_be_added(job, env):
    subprocess.run([env / "bin/tool"], env={}, check=True)
    trees.write(env / SITE, {"fresh/__init__.py": ""})
    done = inside(job, f"python -v -c 'import mod'; stat -c %a $VIRTUAL_ENV/{SITE}/fresh/__pycache__")
    assert (f"matches {job.cache}" in done.stderr, "stale" in done.stderr) == (True, False)
    assert done.stdout == "700\n"
    assert inside(job, f"stat -c %a $VIRTUAL_ENV/{SITE} $VIRTUAL_ENV/bin/tool").stdout == "555\n555\n"


def test_a_venv_that_was_made_under_another_name(job, env):
    shutil.move(env, job.home / "moved")
    assert inside(job, "tool", "moved").stdout.startswith(f"{job.home.parent}/local/")


def test_what_points_outside_still_works_and_every_job_is_told(job, env):
    trees.write(job.home, {"project/mine.py": "", "shared/theirs.py": "", "far.py": ""})
    record = {"url": f"file://{job.home}/project", "dir_info": {"editable": True}}
    files = {"__editable__.mine-1.pth": f"{job.home}/project\n", "extra.pth": "../../../../shared\n"}
    trees.write(env / SITE, files | {"mine-1.dist-info/direct_url.json": json.dumps(record)})
    (env / SITE / "near.py").symlink_to("../../../../far.py")
    for _ in range(2):
        job.next()
        stderr = inside(job, "python -c 'import mine, theirs, near'").stderr
        assert f"editable install in {env} is still read in place: mine in {job.home}/project" in stderr
        assert f"extra.pth to {job.home}/shared (and 1 more)" in stderr


def test_conda_s_binaries_keep_their_layout_and_its_scripts_set_variables(job):
    env = job.home / "conda"
    text = f"-L{env}/lib:{env}2:/mnt{env}".encode()
    binary = b"\0" + text.ljust(2000, b"\0") + b"next\0"
    paths = [{"_path": name, "prefix_placeholder": "/" * 255} for name in ("lib/a.so", "lib/tight.so")]
    files = {"lib/a.so": binary, "lib/tight.so": text + b"\0next", "pkgs/download": ""}
    files["conda-meta/a.json"] = json.dumps({"paths_data": {"paths": paths}})
    files["conda-meta/state"] = json.dumps({"env_vars": {"SET": "by the user"}})
    trees.write(env, files | {"etc/conda/activate.d/a.sh": f"echo noise; export DATA={env}/share"})
    job.env["LD_LIBRARY_PATH"] = f"{env}/lib:/other"
    done = inside(job, "printenv CONDA_PREFIX DATA SET LD_LIBRARY_PATH", "conda")
    copy, *values = done.stdout.splitlines()
    assert values == [f"{copy}/share", "by the user", f"{copy}/lib:/other"]
    moved = f"-L{os.path.realpath(copy)}/lib:{env}2:/mnt{env}".encode()
    assert (job.dir / copy / "lib/a.so").read_bytes() == b"\0" + moved.ljust(2000, b"\0") + b"next\0"
    assert f"a binary still refers to {env}: lib/tight.so" in done.stderr
    assert not os.path.exists(f"{copy}/pkgs")


def test_mistakes_are_named(scratch, env):
    assert "try --env venv" in scratch("run", "--env", "venv/bin", "--", "true", status=2).stderr
    assert "not a venv or conda" in scratch("run", "--env", "", "--", "true", status=2).stderr
    assert "write just tool" in scratch("run", "--env", "venv", "--", "venv/bin/tool").stderr
