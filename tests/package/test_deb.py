"""The .deb in a clean Debian root."""

import subprocess

import pytest

from slurm_scratch import __version__
from slurm_scratch.admin.install import install
from tests.rigs.packages import HOME, Image, built

pytestmark = pytest.mark.needs("root", "unshare", "dpkg-deb", "mmdebstrap", "systemctl")

AS_NOBODY = "setpriv --reuid=nobody --regid=nogroup --clear-groups"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    assert "warning" not in image.run(f"dpkg --install {image.add(built().deb)}").lower()
    return image


@pytest.fixture
def image(installed, tmp_path):
    """A copy, for a test to change."""
    copy = Image(tmp_path)
    subprocess.run(["cp", "-a", f"{installed.changes}/.", copy.changes], check=True)
    return copy


def test_installing_offline_gives_hooks_units_manual_and_completion(installed):
    installed.run("ls " + " ".join(file.target for file in install.files()))
    assert f"{HOME}/bin/python -I" in installed.run("cat /etc/slurm-scratch/hooks/prolog")
    assert "/local/scratch" in installed.run("cat /etc/enroot/mounts.d/50-slurm-scratch.fstab")
    assert installed.run("scratch --version; slurm-scratch --version") == f"slurm-scratch {__version__}\n" * 2
    assert installed.run("dpkg --verify slurm-scratch") == ""


def test_installing_provisions_nothing_now_or_at_boot(installed):
    assert not (installed.changes / "local").exists()
    enabled = installed.run("find /etc/systemd/system -type l -name 'slurm-scratch*' -printf '%f\n'")
    assert enabled == "slurm-scratch-sweep.timer\n"


def megabytes(image):
    return int(image.run(f"du -s --block-size=1 {HOME}").split()[0]) / 1e6


def test_it_stays_under_40_mb_even_after_upgrades(image):
    for version in "99.0", __version__:
        image.run(f"dpkg --install {image.add(built(version).deb)}")
    assert megabytes(image) < 40


def test_s3_comes_and_goes_with_its_own_package(image):
    load, before = f"{HOME}/bin/python -Ic 'import botocore'", megabytes(image)
    image.run(load, status=1)
    image.run(f"dpkg --install {image.add(built().s3_deb)}; {load}")
    newer = built("99.0")
    image.run(f"dpkg --install {image.add(newer.deb)} {image.add(newer.s3_deb)}; {load}")
    image.run("dpkg --remove slurm-scratch-s3")
    image.run(load, status=1)
    assert [name.split("-")[0] for name in image.run(f"ls {HOME}/releases").split()] == [__version__, "99.0"]
    assert megabytes(image) < 2 * before
    image.run(f"dpkg --install /srv/{newer.s3_deb.name}; dpkg --remove slurm-scratch-s3 slurm-scratch")
    image.run(f"test ! -e {HOME}")


@pytest.mark.parametrize("default", ["enable", "disable"])
def test_a_first_boots_presets_change_no_choice(image, default):
    image.run(f"echo '{default} *' >/etc/systemd/system-preset/99-default.preset")
    steps = [("", False), ("--provision-at-boot", True), ("", True), ("--no-provision-at-boot", False)]
    for option, is_wanted in steps:
        image.run(f"scratch install {option}")
        image.systemctl("preset-all")
        enabled = image.run("find /etc/systemd/system -type l -name 'slurm-scratch*' -printf '%f '").split()
        assert sorted(enabled) == [
            *["slurm-scratch-provision.service"] * is_wanted,
            "slurm-scratch-sweep.timer",
        ]


def test_removal_names_parked_results(image):
    image.run("mkdir -p /local/.slurm-scratch/parked/12.0.1000.65534.65534/data/12")
    image.run("touch /local/.slurm-scratch/parked/12.0.1000.65534.65534/record")
    assert "unsaved results of job 12 of nobody in /local/" in image.run("dpkg --remove slurm-scratch")


def test_all_can_read_the_environment_and_only_root_can_change_it(installed):
    wrong = r"! -user root -o ! -group root -o ! -type l \( -perm /6022 -o ! -perm -004 \)"
    assert installed.run(f"find {HOME} {wrong}") == ""


def test_a_users_own_python_settings_do_not_reach_the_command(image):
    image.run("umask 022; mkdir /tmp/mine; echo 'raise SystemExit(3)' >/tmp/mine/typer.py")
    settings = "PYTHONPATH=/tmp/mine PYTHONHOME=/tmp/mine"
    assert __version__ in image.run(f"cd /tmp/mine; {AS_NOBODY} env {settings} scratch --version")


def test_debians_own_scratch_can_be_installed_beside_it(image, tmp_path):
    other = tmp_path / "other"
    for name, text in {
        "DEBIAN/control": "Package: scratch\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n",
        "usr/bin/scratch": "#!/bin/sh\necho another program\n",
        "usr/share/man/man1/scratch.1.gz": "",
    }.items():
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).write_text(text)
        (other / name).chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", other], check=True)
    image.run(f"dpkg --install {image.add(tmp_path / 'other.deb')}")
    assert __version__ in image.run("scratch --version")
    image.run("dpkg --remove slurm-scratch")
    assert image.run("scratch") == "another program\n"


def test_a_read_only_usr_local_costs_only_the_short_name_and_the_manual(image):
    image.run("dpkg --purge slurm-scratch")
    printed = image.run(f"dpkg --install /srv/{built().deb.name}", read_only="/usr/local")
    assert "only named slurm-scratch" in printed
    image.run("slurm-scratch --version; test -x /etc/slurm-scratch/hooks/prolog")


def test_a_failed_upgrade_leaves_the_old_release_working(image):
    image.run(f"dpkg --unpack {image.add(built('99.0').deb)}; truncate -s 1000 {HOME}/wheels/typer-*")
    assert "is damaged" in image.run("dpkg --configure slurm-scratch", status=1)
    assert (
        image.run(f"scratch --version; ls -A {HOME}/releases | wc -l") == f"slurm-scratch {__version__}\n1\n"
    )


def test_the_environment_follows_a_change_of_the_systems_python(image):
    """The link dangles once a release upgrade has taken the old Python away."""
    image.run(f"ln -sf /usr/bin/python3.9 {HOME}/bin/python")
    image.run("dpkg-trigger --by-package=python3-minimal /usr/bin/python3; dpkg --triggers-only --pending")
    assert __version__ in image.run("scratch --version")


@pytest.mark.parametrize(
    "script",
    [
        "mkdir /etc/slurm; echo 'scratch prolog || exit' >/etc/slurm/prolog",
        "mkdir /etc/nhc; cp /etc/slurm-scratch/nhc.conf /etc/nhc",
    ],
)
def test_removal_is_refused_while_a_sites_script_runs_the_command(image, script):
    assert "still run by /etc/" in image.run(f"{script}; dpkg --remove slurm-scratch", status=1)
    assert __version__ in image.run("scratch --version")


def test_removing_leaves_only_an_edited_config(image):
    image.run("echo 'root: /nvme' >>/etc/slurm-scratch/config.yaml; dpkg --remove slurm-scratch")
    left = image.run("find / -path '*scratch*' ! -path '/srv/*' ! -path '/run/*'")
    assert left.split() == ["/etc/slurm-scratch", "/etc/slurm-scratch/config.yaml"]
