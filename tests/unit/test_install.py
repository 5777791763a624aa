"""`scratch install` and `uninstall`, on an image's directory."""

import os
import subprocess
import sys

import pytest

from slurm_scratch.admin import advice, slurm_config
from slurm_scratch.admin.install import HOOKS, INCLUDE


def scratch(command, root, status=0):
    arguments = [sys.executable, "-m", "slurm_scratch", command, "--root", root]
    done = subprocess.run(arguments, capture_output=True, text=True, umask=0o077, check=False)
    assert done.returncode == status, done.stderr
    return done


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
