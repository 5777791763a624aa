"""Builds the wheel, and a .deb and an .rpm each of slurm-scratch and slurm-scratch-s3.

The packages hold wheels, and no interpreter: environment.py unpacks the set that fits the node's Python.
"""

import argparse
import fcntl
import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import Distribution, PathDistribution
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HERE = Path(__file__).resolve().parent
# The ranges in nfpm.yaml say the same.
PYTHONS = {"deb": ("3.10", "3.11", "3.12", "3.13", "3.14"), "rpm": ("3.11", "3.12")}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# A stateless node keeps all of this in memory. Typer needs rich only for colours.
_UNUSED_LIBRARIES = {"rich"}
_UNUSED_FILES = re.compile(
    r"zstandard/(_cffi\.|backend_cffi)|yaml/_yaml\.|psutil/tests/"
    r"|botocore/data/(?!(s3|signin|sso|sso-oidc|sts)/)[^/]+/"
)
# Compiled modules over this size hold symbols for a debugger.
_WORTH_STRIPPING = 1 << 20


def applies(wanted: Requirement, python: str, machine: str, extra: str = "") -> bool:
    """pip would judge the markers by the Python that runs it."""
    target = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    return not wanted.marker or wanted.marker.evaluate({**target, "extra": extra})


def requirements(python: str, machine: str) -> list[str]:
    lines = (HERE / "requirements.txt").read_text().splitlines()
    pinned = [Requirement(line) for line in lines if not line.startswith("#")]
    return [f"{one.name}{one.specifier}" for one in pinned if applies(one, python, machine)]


def download(python: str, machine: str, cache: Path) -> list[Path]:
    wanted = requirements(python, machine)
    directory = cache / f"{python}-{machine}-{hashlib.sha256(' '.join(wanted).encode()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Builds may share the cache.
        if not directory.is_dir():
            unfinished = tempfile.mkdtemp(dir=cache)
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
            # Up to the C library of RHEL 8. pip takes each tag literally.
            levels = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]
            pip += [f"--platform=manylinux{level}_{machine}" for level in levels]
            subprocess.run([*pip, f"--python-version={python}", f"--dest={unfinished}", *wanted], check=True)
            os.rename(unfinished, directory)
    return sorted(directory.glob("*.whl"))


def build_wheel(output: Path) -> Path:
    return Path(next(WheelBuilder(str(HERE.parent)).build(directory=str(output), versions=["standard"])))


def metadata(wheel: Path) -> Distribution:
    (directory,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    return PathDistribution(directory)


def libraries(wheel: Path, extra: str, python: str, machine: str, cache: Path) -> set[Path]:
    """The wheels that `wheel` needs with that extra, and those that they need."""
    pinned = {canonicalize_name(path.name.split("-")[0]): path for path in download(python, machine, cache)}
    found, pending = set(), [wheel]
    while pending:
        path = pending.pop()
        for wanted in map(Requirement, metadata(path).requires or ()):
            name = canonicalize_name(wanted.name)
            is_needed = applies(wanted, python, machine, extra if path == wheel else "")
            if is_needed and name not in _UNUSED_LIBRARIES and pinned[name] not in found:
                found.add(pinned[name])
                pending.append(pinned[name])
    return found


def slim(wheel: Path, target: Path, machine: str) -> None:
    """Copy a wheel without what is never used. The same wheel gives the same bytes."""
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(target, "w") as slimmed:
        for member in whole.infolist():
            if _UNUSED_FILES.match(member.filename):
                continue
            content = whole.read(member)
            if member.filename.endswith(".so") and len(content) > _WORTH_STRIPPING:
                with tempfile.NamedTemporaryFile() as file:
                    Path(file.name).write_bytes(content)
                    subprocess.run([f"{machine}-linux-gnu-strip", "--strip-debug", file.name], check=True)
                    content = Path(file.name).read_bytes()
            slimmed.writestr(member, content)


def build_package(kind: str, recipe: str, wheels: dict[str, list[Path]], ours: Path, machine: str) -> None:
    """`wheels` are those for each Python. The package is written beside `ours`."""
    with tempfile.TemporaryDirectory() as work:
        for python, paths in wheels.items():
            lines = []
            for path in paths:
                if not (copy := Path(work, path.name)).exists():
                    slim(path, copy, machine)
                lines.append(f"{hashlib.sha256(copy.read_bytes()).hexdigest()}  {path.name}\n")
            Path(work, f"python{python}.sha256").write_text("".join(lines))
        env = {"WHEELS": work, "VERSION": ours.name.split("-")[1], "ARCH": _ARCHITECTURES[machine]}
        nfpm = [str(Path(sys.executable).with_name("nfpm")), "package", f"--packager={kind}"]
        nfpm += [f"--config={recipe}", f"--target={ours.parent}"]
        subprocess.run(nfpm, cwd=HERE, env=os.environ | env, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="where the files go")
    parser.add_argument("--cache", type=Path, required=True, help="where downloaded wheels are kept")
    parser.add_argument("--machine", choices=_ARCHITECTURES, default=platform.machine())
    given = parser.parse_args()
    os.umask(0o022)
    wheel = build_wheel(given.output.resolve())
    for kind, pythons in PYTHONS.items():
        base, s3 = {}, {}
        for python in pythons:
            always = libraries(wheel, "", python, given.machine, given.cache)
            base[python] = [wheel, *sorted(always)]
            s3[python] = sorted(libraries(wheel, "s3", python, given.machine, given.cache) - always)
        build_package(kind, "nfpm.yaml", base, wheel, given.machine)
        build_package(kind, "nfpm-s3.yaml", s3, wheel, given.machine)


if __name__ == "__main__":
    main()
