"""`environment.py switch|remove`: keeps the private environment, for the Python that runs this file.

wheels/python3.N.sha256                     the wheels for that Python; these belong to the package
wheels-s3/python3.N.sha256                  the same, of the S3 package
releases/NAME/                              one list's wheels, unpacked and compiled; never changed again
lib/python3.N/site-packages/release.pth     a line for each release in use
bin/python, pyvenv.cfg                      the system's Python, cut off from the system's libraries

Python reads release.pth once, as it starts. An upgrade replaces that file by rename, so a hook gets
the old release or the new one, and a process that runs for days goes on importing from its own.
"""

import compileall
import contextlib
import hashlib
import os
import py_compile
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

HOME = Path(__file__).resolve().parents[1]
RELEASES = HOME / "releases"
LINK = HOME / "bin/python"
INTERPRETER = Path(sys.executable).resolve()
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"

_S3 = "s3"

_TRIAL = """
import sys
sys.path.append(sys.argv[1])
import slurm_scratch.cli.main, slurm_scratch.jobs.hooks.hook, slurm_scratch.staging.run.caller
import msgspec, psutil, xxhash, yaml, zstandard
"""
_NEW_HOOKS = """
import sys
sys.path.append(sys.argv[1])
sys.executable = sys.argv[2]
from slurm_scratch.admin.install.install import replace_hooks
replace_hooks()
"""


def switch() -> None:
    releases = [_release(HOME / f"wheels/{PYTHON}.sha256")]
    if (s3 := HOME / f"wheels-s3/{PYTHON}.sha256").exists():
        releases.append(_release(s3, _S3))
    pointers = list(HOME.glob("lib/*/site-packages/release.pth"))
    before = {Path(line) for pointer in pointers for line in pointer.read_text().splitlines()}
    if before and releases[0] not in before:
        # An old hook may name a module that has since moved. A new one that is early tries again.
        subprocess.run([INTERPRETER, "-IS", "-c", _NEW_HOOKS, releases[0], LINK], check=True)
    pointer = HOME / f"lib/{PYTHON}/site-packages/release.pth"
    _write(pointer, "".join(f"{release}\n" for release in releases))
    _write(HOME / "pyvenv.cfg", f"home = {INTERPRETER.parent}\ninclude-system-site-packages = false\n")
    new_link = LINK.with_name(".python")
    new_link.unlink(missing_ok=True)
    new_link.symlink_to(INTERPRETER)
    new_link.rename(LINK)
    for other in set(pointers) - {pointer}:
        shutil.rmtree(other.parents[1])
    if _users():
        return
    # What has just been replaced stays, for jobs that start on a node which is not yet upgraded.
    changed = {_is_s3(release) for release in releases if release not in before}
    for old in set(RELEASES.iterdir()) - set(releases):
        is_removed = _is_s3(old) and not s3.exists()
        if is_removed or (_is_s3(old) in changed and old not in before):
            _delete(old)


def _is_s3(release: Path) -> bool:
    return release.name.startswith(f"{_S3}-")


def _release(listing: Path, name: str = "") -> Path:
    """Where the listed wheels are unpacked. With no `name`, the first is ours, and gives its version."""
    text = listing.read_text()
    wheels = {listing.with_name(file): digest for digest, file in map(str.split, text.splitlines())}
    name = name or next(iter(wheels)).name.split("-")[1]
    # A job's agents look for their caller's release by its path, so it has one name on every node.
    release = RELEASES / f"{name}-{PYTHON}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    if not release.is_dir():
        _unpack(wheels, release)
    return release


def remove() -> None:
    if users := _users():
        # `scratch run` may have results still to save.
        print(f"kept {RELEASES} for process {', '.join(users)}; delete {HOME} once no job uses it")
        return
    LINK.unlink()
    (HOME / "pyvenv.cfg").unlink()
    for directory in (HOME / "lib", RELEASES):
        _delete(directory)


def _unpack(wheels: dict[Path, str], release: Path) -> None:
    new = RELEASES / ".new"
    shutil.rmtree(new, ignore_errors=True)
    try:
        for wheel, digest in wheels.items():
            if hashlib.sha256(wheel.read_bytes()).hexdigest() != digest:
                raise OSError(f"{wheel} is damaged")
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(new)
        # Users cannot write here, and image tools change the times by which Python would judge its cache.
        mode = py_compile.PycInvalidationMode.CHECKED_HASH
        if not compileall.compile_dir(new, ddir=release, quiet=1, invalidation_mode=mode):
            raise OSError(f"cannot compile {new}")
        if not _is_s3(release):
            subprocess.run([INTERPRETER, "-IS", "-c", _TRIAL, new], check=True)
        subprocess.run(["sync", "--file-system", new], check=True)
        new.rename(release)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(new := path.with_name(".new"), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    new.rename(path)


def _delete(directory: Path) -> None:
    """Under its own name, half of a release would pass for a whole one."""
    if directory.exists():
        shutil.rmtree(directory.rename(directory.with_name(f".{os.urandom(4).hex()}")))


def _users() -> list[str]:
    """The other processes that run from this environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().partition(b"\0")[0] == bytes(LINK):
                found.append(process.name)
    return [pid for pid in found if int(pid) != os.getpid()]


if __name__ == "__main__":
    os.umask(0o022)
    try:
        {"switch": switch, "remove": remove}[sys.argv[1]]()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"slurm-scratch: cannot {sys.argv[1]} the environment in {HOME}: {error}")
