"""Puts the hooks, units, config and man pages in place, and takes them away. Never edits slurm.conf."""

import contextlib
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from slurm_scratch import config, mounts, process, readiness
from slurm_scratch.admin import deadline
from slurm_scratch.errors import ScratchError, UsageError
from slurm_scratch.jobs import exports, parked, places, settings
from slurm_scratch.slurm import slurm_config

ETC = "/etc/slurm-scratch"
HOOKS = f"{ETC}/hooks"
INCLUDE = f"{ETC}/slurm.conf"
_UNITS = "/etc/systemd/system"
_PRESETS = "/etc/systemd/system-preset"
_TIMER = "slurm-scratch-sweep.timer"
_TIMER_LINK = f"{_UNITS}/timers.target.wants/{_TIMER}"
_DISK_TIMEOUT = 15
# A hook that has begun starts its Python within this many seconds. The prolog goes on trying for six.
_HOOK_START = 1.5
_SHARE = "/usr/local/share"
# Where enroot's packages look for its configuration, and where a build from source does.
ENROOT = ("/etc/enroot", "/usr/local/etc/enroot")
_MOUNTS = "mounts.d/50-slurm-scratch.fstab"
# A later install, as by a package's upgrade, finds this line in INCLUDE and keeps the choice.
_NO_TASK_PROLOG = "# No TaskProlog, until `scratch install --task-prolog`."
# Uninstalling removes these, in this order, if they are empty.
_OUR_DIRECTORIES = (
    *(HOOKS, ETC, _PRESETS, f"{ENROOT[0]}/mounts.d", ENROOT[0]),
    *(readiness.MOUNT_LINKS, os.path.dirname(config.SAVED_PATH)),
)
# With LOCAL_SCRATCH empty, a script's `rm -r "$LOCAL_SCRATCH/"*` would start at /.
_NO_SCRATCH = """\
[ -n "${LOCAL_SCRATCH-}" ] || echo export LOCAL_SCRATCH=/nonexistent
[ -n "${SLURM_TMPDIR-}" ] || echo export SLURM_TMPDIR=/nonexistent
"""
_ELSEWHERE = {
    "profile.d/slurm-scratch.sh": ["/etc/profile.d/slurm-scratch.sh"],
    "completion/scratch.bash": [
        f"{_SHARE}/bash-completion/completions/{command}" for command in ("scratch", "slurm-scratch")
    ],
}


@dataclass(frozen=True)
class File:
    source: Path
    target: str
    text: str


def _data_directory() -> Path:
    """Where the files to install are: in the wheel, or else in the checkout."""
    package = Path(__file__).parents[2]
    return package / "data" if (package / "data").is_dir() else package.parent


def text_of(name: str | Path) -> str:
    """One of the files to install, such as etc/hooks/prolog."""
    return (_data_directory() / name).read_text(encoding="utf-8").replace("@PYTHON@", sys.executable)


def files(root: str = "", *, task_prolog: bool = True) -> list[File]:
    data, scratch_root = _data_directory(), _site_config(root).root
    # The file in /etc is written even without enroot, which may be installed later.
    enroot = [f"{home}/{_MOUNTS}" for home in ENROOT if home == ENROOT[0] or os.path.isdir(root + home)]
    elsewhere = _ELSEWHERE | {"enroot.fstab": enroot}

    def file(source: Path, target: str) -> File:
        text = text_of(source)
        if target == INCLUDE and not task_prolog:
            text = re.sub("^TaskProlog=.*", _NO_TASK_PROLOG, text, flags=re.MULTILINE)
        return File(source, target, text.replace("@ROOT@", scratch_root))

    found: list[File] = []
    for source in sorted((data / "etc").rglob("[!.]*")):
        if source.is_file():
            name = str(source.relative_to(data / "etc"))
            found += (file(source, target) for target in elsewhere.get(name, [f"{ETC}/{name}"]))
    for unit in sorted((data / "systemd").glob("[!.]*")):
        found.append(file(unit, f"{_PRESETS if unit.suffix == '.preset' else _UNITS}/{unit.name}"))
    for page in sorted((data / "docs/man").glob("*.[15]")):
        found.append(file(page, f"{_SHARE}/man/man{page.suffix[1:]}/{page.name}"))
    return found


def has_task_prolog(root: str = "") -> bool:
    """False after `install --no-task-prolog`."""
    return _NO_TASK_PROLOG not in (places.read(root + INCLUDE) or "")


def install(
    root: str = "", *, provision_at_boot: bool | None = None, task_prolog: bool | None = None
) -> Iterator[str]:
    """Install below `root`, which is empty for this system, and yield each change.

    An option that is None stays as an earlier install left it.
    """
    if not re.fullmatch(r"/[\w/.+@-]+", sys.executable):
        hint = "install into a path of letters, digits and . _ + @ -, such as /opt/slurm-scratch"
        raise UsageError(f"hooks and units cannot name the interpreter '{sys.executable}'", hint)
    changes = []
    for file in files(root, task_prolog=has_task_prolog(root) if task_prolog is None else task_prolog):
        if file.target == config.DEFAULT_PATH and os.path.lexists(_below(root, file.target)):
            continue
        if _is_read_only(root, file.target):
            yield f"left out {file.target}, as its directory is read-only"
        elif _write(root, file.target, file.text):
            changes.append(f"wrote {file.target}")
    changes += _enable(root, _TIMER_LINK)
    if provision_at_boot is not None:
        change = _enable if provision_at_boot else _remove
        changes += change(root, readiness.BOOT_UNIT_LINK)
    yield from changes
    if not root:
        exports.publish_site_task_prolog(settings.load())
        if changes:
            yield from _systemctl("daemon-reload")
        yield from _systemctl("start", _TIMER)


def replace_hooks() -> None:
    """A package's upgrade calls this just before it puts this release in use."""
    hooks = [file for file in files() if file.target.startswith(f"{HOOKS}/")]
    ours = [file for file in hooks if sys.executable in (places.read(file.target) or "")]
    changed = [_write("", file.target, file.text) for file in ours]
    if any(changed):
        time.sleep(_HOOK_START)


def uninstall(root: str = "") -> Iterator[str]:
    """Yield each change. Jobs' data, parked results and an edited config stay."""
    still_called = _why_still_called(root)
    site = _site_config(root)
    # The site's own programs, which Slurm reaches only through our hooks.
    chained = {"task-prolog": exports.site_task_prolog(site), "health-check": site.health.program}
    if not root:
        yield from _parked_results(site)
    if not root and os.path.exists(f"{_UNITS}/{_TIMER}"):
        yield from _systemctl("stop", _TIMER)
    yield from _remove(root, _TIMER_LINK)
    yield from _remove(root, readiness.BOOT_UNIT_LINK)
    for file in files(root):
        path = _below(root, file.target)
        if not os.path.exists(path) or _is_read_only(root, file.target):
            continue
        if still_called and file.target.startswith(f"{HOOKS}/"):
            if _write(root, file.target, _stand_in(file.source.name, chained.get(file.source.name, ""))):
                yield f"emptied {file.target}"
        elif file.target == config.DEFAULT_PATH and places.read(path) != file.text:
            yield f"kept {file.target}, which was edited"
        # A container fails to start unless it can see the TaskProlog, even one that does nothing,
        # and running jobs name Apptainer's file.
        elif not (still_called and file.target.startswith((INCLUDE, exports.APPTAINER_ENV, *ENROOT))):
            yield from _remove(root, file.target)
    yield from _remove_state(root)
    if not root:
        yield from _systemctl("daemon-reload")
    if still_called and os.path.isdir(_below(root, HOOKS)):
        yield f"kept {INCLUDE} and hooks that do nothing, because {still_called}"
        left = f"{ETC} and {ENROOT[0]}/{_MOUNTS}"
        yield f"delete {left} once slurm.conf no longer names the hooks and `scontrol reconfigure` has run"


def _remove_state(root: str) -> Iterator[str]:
    yield from _remove(root, config.SAVED_PATH)
    for host in places.names(root + readiness.MOUNT_LINKS):
        yield from _remove(root, f"{readiness.MOUNT_LINKS}/{host}")
    for directory in _OUR_DIRECTORIES:
        with contextlib.suppress(OSError):
            os.rmdir(_below(root, directory))


def _below(root: str, path: str) -> str:
    """An image's absolute links point into the image, but would lead us out of it."""
    if root and not mounts.is_below(os.path.realpath(root + os.path.dirname(path)), os.path.realpath(root)):
        raise ScratchError(f"{root}{path} leads outside {root}", "run the command inside it, with chroot")
    return root + path


def _is_read_only(root: str, target: str) -> bool:
    """Many clusters mount /usr/local, or enroot's configuration, from a file server."""
    if not target.startswith((f"{_SHARE}/", *ENROOT)):
        return False
    nearest = next(filter(Path.exists, Path(root + target).absolute().parents))
    return not os.access(nearest, os.W_OK)


def _write(root: str, target: str, text: str) -> bool:
    """Returns whether the file changed. A hook that starts meanwhile finds the old or the new one, whole."""
    path, mode = _below(root, target), 0o755 if target.startswith(f"{HOOKS}/") else 0o644
    if places.read(path) == text and os.stat(path).st_mode & 0o7777 == mode:
        return False
    places.write(path, text, mode)
    return True


def _remove(root: str, target: str) -> Iterator[str]:
    if os.path.lexists(path := _below(root, target)):
        os.unlink(path)
        yield f"removed {target}"


def _enable(root: str, link: str) -> Iterator[str]:
    if not os.path.lexists(path := _below(root, link)):
        places.make_directory(os.path.dirname(path), 0o755)
        os.symlink(f"{_UNITS}/{os.path.basename(link)}", path)
        yield f"linked {link}"


def _parked_results(site: config.Config) -> Iterator[str]:
    def read() -> list[parked.Parked]:
        return [item for own in settings.each_root(site) for item in parked.read_all(own.root)]

    found = deadline.call("parked", read, _DISK_TIMEOUT)
    if isinstance(found, ScratchError):
        yield f"cannot tell whether {site.root} holds unsaved results: {found}"
        return
    for item in found:
        if not item.saved:
            yield f"kept the unsaved results of {item.whose} in {item.directory}; nothing will rescue them"


def _systemctl(*arguments: str) -> Iterator[str]:
    if os.path.isdir("/run/systemd/system"):
        try:
            process.run(["systemctl", *arguments], timeout=60)
        except ScratchError as error:
            yield f"could not run `systemctl {' '.join(arguments)}`: {error}"


def _why_still_called(root: str) -> str | None:
    if path := slurm_config.find(root):
        for line in slurm_config.read(path, root):
            if not line.file.startswith(f"{ETC}/") and any(f"{ETC}/" in text for text in line.pairs.values()):
                return f"{line.place} names them"
            for key in {"prolog", "epilog", "taskprolog", "healthcheckprogram"}.intersection(line.pairs):
                if calls_our_hook(root, line.pairs[key]):
                    return f"{line.pairs[key]} leads to them"
    # slurmd goes by the slurm.conf that it last read. An image's chroot may have no /proc.
    running = psutil.process_iter(["name"]) if not root and os.path.isdir("/proc/self") else ()
    if any(found.info["name"] == "slurmd" for found in running):
        return "slurmd is running and may still call them"
    return None


def hook_call(name: str) -> re.Pattern[str]:
    """Matches a line that runs the hook of that name, or any hook if it is empty."""
    return re.compile(rf"^[^#\n]*(?:{HOOKS}/{name}|scratch {name or '(?:prolog|epilog|task-prolog)'})", re.M)


def calls_our_hook(root: str, pattern: str, name: str = "") -> bool:
    """Whether a program that slurm.conf names is one of our hooks, a link to it, or a script that runs it."""
    call = hook_call(name)
    if call.match(pattern):
        return True
    found = programs(root, pattern)
    return any(call.search(os.path.realpath(path)) or call.search(text) for path, text in found)


def programs(root: str, pattern: str) -> Iterator[tuple[str, str]]:
    """The path and the start of each program that a value in slurm.conf names."""
    for path in Path(root or "/").glob(pattern.lstrip("/") or "-"):
        text = ""
        with contextlib.suppress(OSError):
            text = places.read(str(path), 1 << 16) or ""
        yield str(path), text


def _site_config(root: str) -> config.Config:
    try:
        return config.load(root + config.DEFAULT_PATH)
    except UsageError:
        return config.Config() if root else settings.load()


def _stand_in(hook: str, chained: str) -> str:
    action = f"exec {shlex.quote(chained)}" if chained else "exit 0"
    if hook == "task-prolog":
        action = _NO_SCRATCH + action
    return f"#!/bin/sh\n# slurm-scratch was uninstalled. Slurm fails on a hook that is missing.\n{action}\n"
