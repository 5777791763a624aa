"""`scratch install` and `uninstall`, on an image's directory."""

import os
import subprocess
import sys

import pytest

from slurm_scratch.admin.install import advice, containers
from slurm_scratch.admin.install.install import HOOKS, INCLUDE
from slurm_scratch.slurm import slurm_config


def scratch(command, root, status=0):
    arguments = [sys.executable, "-m", "slurm_scratch", *command.split(), "--root", root]
    done = subprocess.run(arguments, capture_output=True, text=True, umask=0o077, check=False)
    assert done.returncode == status, done.stderr
    return done


def test_output_that_nobody_reads_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "slurm_scratch", "--version"]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (1, b"")


def write(root, path, text):
    file = root / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir())


def test_install_fills_templates_whatever_the_umask_and_is_idempotent(tmp_path):
    scratch("install", tmp_path)
    prolog = tmp_path / "etc/slurm-scratch/hooks/prolog"
    assert f"{sys.executable} -I" in prolog.read_text()
    assert [path.stat().st_mode & 0o777 for path in (prolog, *prolog.parents[:2])] == [0o755] * 3
    assert not any("@PYTHON@" in path.read_text() for path in tmp_path.rglob("*.service") if path.is_file())
    units = tmp_path / "etc/systemd/system"
    assert (units / "timers.target.wants/slurm-scratch-sweep.timer").is_symlink()
    assert not (units / "multi-user.target.wants").exists()
    assert scratch("install", tmp_path).stdout == ""


def test_uninstall_removes_all_but_an_edited_config(tmp_path):
    scratch("install", tmp_path)
    scratch("uninstall", tmp_path)
    assert files(tmp_path) == []
    config = write(tmp_path, "/etc/slurm-scratch/config.yaml", "root: /nvme\n")
    scratch("install", tmp_path)
    scratch("uninstall", tmp_path)
    assert (files(tmp_path), config.read_text()) == (["etc/slurm-scratch/config.yaml"], "root: /nvme\n")


@pytest.mark.parametrize("line", [f"Include {INCLUDE}", f"Epilog={HOOKS}/epilog", "Epilog=/etc/epilog.d/*"])
def test_uninstall_never_leaves_slurm_conf_pointing_at_nothing(tmp_path, line):
    conf = write(tmp_path, "/etc/slurm/slurm.conf", line + "\n")
    write(tmp_path, "/etc/epilog.d/50-scratch", f"#!/bin/sh\n{HOOKS}/epilog\n")
    scratch("install", tmp_path)
    assert "hooks that do nothing" in scratch("uninstall", tmp_path).stdout
    epilog = tmp_path / "etc/slurm-scratch/hooks/epilog"
    assert "python" not in epilog.read_text()
    assert subprocess.run([epilog], check=False).returncode == 0
    assert (tmp_path / INCLUDE[1:]).exists()
    assert conf.read_text() == line + "\n"


def test_install_does_not_follow_an_images_link_out_of_it(tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "image/etc").symlink_to(tmp_path / "outside")
    assert "leads outside" in scratch("install", tmp_path / "image", status=1).stderr
    assert files(tmp_path / "outside") == []


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ("ClusterName=a", f"add 'Include {INCLUDE}'"),
        ("prolog = /site/prolog", f"add '{HOOKS}/prolog || exit' at the start of /site/prolog"),
        ("Epilog=/site/epilog.d/*", f"link {HOOKS}/epilog into /site/epilog.d"),
        (f"Include {INCLUDE}\nTaskProlog=/site/task", "jobs.task_prolog: /site/task"),
        (f"Include {INCLUDE}\nPrologFlags=X11", "set PrologFlags=X11,Alloc,DeferBatch"),
    ],
)
def test_install_says_what_to_do_beside_a_sites_hooks(tmp_path, conf, expected):
    write(tmp_path, "/etc/slurm/slurm.conf", conf)
    assert expected in scratch("install", tmp_path).stderr


def test_a_finished_slurm_conf_gets_no_advice(tmp_path):
    write(tmp_path, "/etc/slurm/slurm.conf", f"#Prolog=/old\nInclude {INCLUDE}\n")
    scratch("install", tmp_path)
    assert list(advice.on_slurm_conf(str(tmp_path))) == []


def test_an_interpreter_that_users_cannot_run_or_can_change_is_reported(tmp_path):
    python = write(tmp_path, "venv/python", "")
    python.parent.chmod(0o700)
    python.chmod(0o777)
    closed, writable = (finding for finding, _ in advice.on_interpreter([str(python)]))
    assert "job users cannot run" in closed
    assert "a user can write" in writable
    assert list(advice.on_interpreter([os.path.realpath("/bin/sh")])) == []


def test_slurm_conf_is_read_through_includes_comments_and_continuations(tmp_path):
    text = "ClusterName=Big\ninclude %c.conf # ours\nNodeName=n1 Epilog=no\nProlog=\\\n/a\\#b\n"
    write(tmp_path, "/etc/slurm/slurm.conf", text)
    write(tmp_path, "/etc/slurm/big.conf", 'EPILOG="/with space"\nInclude slurm.conf\n')
    lines = slurm_config.read("/etc/slurm/slurm.conf", str(tmp_path))
    found = [
        (line.place, value)
        for key in ("Prolog", "Epilog")
        for line, value in slurm_config.settings(lines, key)
    ]
    assert found == [("/etc/slurm/slurm.conf:5", "/a#b"), ("/etc/slurm/big.conf:1", "/with space")]


ENROOT = "etc/enroot/mounts.d/50-slurm-scratch.fstab"


def test_enroot_gets_the_sites_root_even_before_it_is_installed_and_while_the_hook_is_named(tmp_path):
    write(tmp_path, "/etc/slurm-scratch/config.yaml", "root: /nvme\n")
    write(tmp_path, "/usr/local/etc/enroot/enroot.conf", "")
    conf = write(tmp_path, "/etc/slurm/slurm.conf", f"Include {INCLUDE}\n")
    scratch("install", tmp_path)
    text = (tmp_path / ENROOT).read_text()
    mounted = [line.split()[0] for line in text.splitlines() if line[0] != "#"]
    assert mounted[:4] == [HOOKS, "/run/slurm-scratch", "/nvme/scratch", "/nvme/cache"]
    assert (tmp_path / "usr/local" / ENROOT).read_text() == text
    assert ENROOT in scratch("uninstall", tmp_path).stdout.splitlines()[-1]
    assert (tmp_path / ENROOT).exists()
    conf.write_text("")
    scratch("uninstall", tmp_path)
    assert not any(name.endswith(".fstab") for name in files(tmp_path))


def test_no_task_prolog_outlasts_an_upgrade_and_leaves_the_sites_own_alone(tmp_path):
    def keys():
        return [key for line in slurm_config.read(INCLUDE, str(tmp_path)) for key in line.pairs]

    write(tmp_path, "/etc/slurm/slurm.conf", f"Include {INCLUDE}\nTaskProlog=/site/task")
    assert scratch("install --no-task-prolog", tmp_path).stderr.count("TaskProlog") == 0
    assert scratch("install", tmp_path).stdout == ""
    assert keys() == ["prolog", "epilog", "prologflags"]
    scratch("install --task-prolog", tmp_path)
    assert "taskprolog" in keys()


@pytest.mark.parametrize(
    "conf",
    ["PrologFlags=Contain,X11", f"prologflags=Contain,X11\nInclude {INCLUDE}"],
    ids=["before", "after"],
)
def test_install_names_the_flags_that_its_include_drops(tmp_path, conf):
    write(tmp_path, "/etc/slurm/slurm.conf", conf)
    said = scratch("install", tmp_path).stderr
    assert "Contain,X11 from the PrologFlags at /etc/slurm/slurm.conf:1" in said
    assert "above that line, and set PrologFlags=Contain,X11,Alloc,DeferBatch" in said


@pytest.mark.parametrize(
    ("before", "by_install", "by_check"),
    [
        ("exit 0", "ends at line 2", "ends at line 2"),
        ("exec /site/clean", "ends at line 2", "ends at line 2"),
        ("if idle; then\n  exit 0\nfi", "can end at line 3", ""),
        ("exec >/log\n# exit 0\nclean || exit 1", "", ""),
    ],
)
def test_a_sites_epilog_that_ends_before_it_calls_ours(tmp_path, before, by_install, by_check):
    write(tmp_path, "/site/epilog", f"#!/bin/sh\n{before}\n{HOOKS}/epilog\nexit 0\n")
    conf = f"Prolog={HOOKS}/prolog\nEpilog=/site/epilog\nPrologFlags=Alloc,DeferBatch"
    write(tmp_path, "/etc/slurm/slurm.conf", conf)
    scratch("install --no-task-prolog", tmp_path)
    for installing, expected in (True, by_install), (False, by_check):
        found = [finding for finding, _ in advice.on_slurm_conf(str(tmp_path), installing=installing)]
        assert found == ([f"/site/epilog {expected}, before it runs our epilog"] if expected else [])


@pytest.mark.parametrize(
    ("version", "is_needed"),
    [("24.05.8", False), ("24.11.0", True), ("24.11.7", False), ("25.05.1", True), ("25.05.2", False)],
)
def test_the_releases_that_need_no_task_prolog(tmp_path, monkeypatch, version, is_needed):
    write(tmp_path, "scontrol", f"#!/bin/sh\necho slurm-wlm {version}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(write(tmp_path, "slurm.conf", f"TaskProlog={HOOKS}/task-prolog")))
    found = [
        version in finding and "--no-task-prolog" in hint for finding, hint in containers.on_task_prolog()
    ]
    assert found == [True] * is_needed


def test_an_image_that_lacks_our_python_is_told(tmp_path):
    assert f"lacks {sys.executable}" in scratch("install", tmp_path).stderr
    link = write(tmp_path, sys.executable, "")
    link.unlink()
    link.symlink_to("/usr/bin/python3")  # This machine has one, but the image does not.
    assert f"lacks {sys.executable}" in scratch("install", tmp_path).stderr
    write(tmp_path, "/usr/bin/python3", "")
    assert "lacks" not in scratch("install", tmp_path).stderr


def test_removal_leaves_no_job_with_an_empty_local_scratch(tmp_path):
    scratch("install", tmp_path)
    write(tmp_path, "/etc/slurm/slurm.conf", f"Include {INCLUDE}\n")
    scratch("uninstall", tmp_path)
    printed = subprocess.check_output([f"{tmp_path}{HOOKS}/task-prolog"], env={"SLURM_TMPDIR": "/own"})
    assert printed == b"export LOCAL_SCRATCH=/nonexistent\n"
