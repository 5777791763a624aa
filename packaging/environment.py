"""`environment.py switch|remove`: keeps the private environment, for the Python that runs this file.

wheels/python3.N.sha256                     the wheels for that Python; these belong to the package
releases/NAME/                              those wheels, unpacked and compiled; never changed again
lib/python3.N/site-packages/release.pth     one line, which names the release in use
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

_TRIAL = """
import sys
sys.path.append(sys.argv[1])
import slurm_scratch.cli.main, slurm_scratch.jobs.hooks.hook, slurm_scratch.staging.run.caller
import psutil, yaml, zstandard
"""


def switch() -> None:
    listing = (HOME / f"wheels/{PYTHON}.sha256").read_text()
    wheels = {HOME / "wheels" / name: digest for digest, name in map(str.split, listing.splitlines())}
    version = next(iter(wheels)).name.split("-")[1]
    # A job's agents look for their caller's release by its path, so it has one name on every node.
    release = RELEASES / f"{version}-{PYTHON}-{hashlib.sha256(listing.encode()).hexdigest()[:8]}"
    if not release.is_dir():
        _unpack(wheels, release)
    pointers = list(HOME.glob("lib/*/site-packages/release.pth"))
    replaced = {Path(pointer.read_text().strip()) for pointer in pointers} - {release}
    pointer = HOME / f"lib/{PYTHON}/site-packages/release.pth"
    _write(pointer, f"{release}\n")
    _write(HOME / "pyvenv.cfg", f"home = {INTERPRETER.parent}\ninclude-system-site-packages = false\n")
    new_link = LINK.with_name(".python")
    new_link.unlink(missing_ok=True)
    new_link.symlink_to(INTERPRETER)
    new_link.rename(LINK)
    for other in set(pointers) - {pointer}:
        shutil.rmtree(other.parents[1])
    # The one just replaced stays for jobs that start on a node which is not yet upgraded.
    if replaced and not _users():
        for old in set(RELEASES.iterdir()) - replaced - {release}:
            _delete(old)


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
