"""Where root keeps what it knows, and how it writes and locks there. No user can write to these places."""

import fcntl
import os
import time

from slurm_scratch import layout
from slurm_scratch.lean import suppress

RUN = layout.RUN

_MODES = {"parked": 0o755, "trash": 0o700, "reserve": 0o700, "jobs": 0o755}


def state(root: str, name: str) -> str:
    return f"{layout.state_dir(root)}/{name}"


def inherited(root: str, path: str) -> str:
    """A mark that exists if this user's directory is older than the hooks, so its files are not ours."""
    return state(root, f"inherited{path.removeprefix(root)}")


def why_foreign(root: str, path: str) -> str:
    """Why a directory among the users' is the site's to clean, if it is."""
    if os.path.exists(mark := inherited(root, path)):
        return f"it was there before slurm-scratch; delete {mark} to have it cleaned"
    with suppress(FileNotFoundError):
        if os.lstat(path).st_uid == 0 and os.path.basename(path) != "root":
            return "it belongs to root, so no prolog made it"
    return ""


def lay_out(root: str) -> None:
    make_directory(root, 0o755)
    layout.lay_out(root)
    if not os.path.isdir(state(root, "jobs")):
        for area in ("scratch", "cache"):
            for name in names(f"{root}/{area}"):
                write(inherited(root, f"{root}/{area}/{name}"), "")
    for name, mode in _MODES.items():
        make_directory(state(root, name), mode)


def make_directory(path: str, mode: int) -> None:
    """Make a directory and its parents, whatever the umask."""
    if not os.path.isdir(path):
        make_directory(os.path.dirname(path), 0o755)
        try:
            os.mkdir(path, mode)
        except FileExistsError:
            return
        os.chmod(path, mode)


def read(path: str, most: int = 1 << 23) -> str | None:
    try:
        with open(path, "rb") as file:
            return file.read(most).decode("utf-8", "surrogateescape")
    except FileNotFoundError:
        return None


def write(path: str, text: str, mode: int = 0o644, owner: int = -1) -> None:
    """Replace a file in one step."""
    directory, name = os.path.split(path)
    make_directory(directory, 0o755)
    new = f"{directory}/.{name[:50]}.{os.getpid()}"
    try:
        with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            os.fchown(file.fileno(), owner, -1)
            os.fchmod(file.fileno(), mode)
            file.write(text.encode("utf-8", "surrogateescape"))
        os.rename(new, path)
    except OSError:
        remove(new)
        raise


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def names(directory: str) -> list[str]:
    """What is in one of our directories, without the files that `write` has not finished."""
    try:
        return sorted(name for name in os.listdir(directory) if not name.startswith("."))
    except FileNotFoundError:
        return []


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Lock:
    """A node-wide lock that dies with its holder. Raises TimeoutError after `patience` seconds.

    The lock named "jobs" guards the records and the names in the scratch directory. Hooks wait for
    it, so nothing that takes long is done under it.
    """

    def __init__(self, name: str = "jobs", patience: float = 30) -> None:
        # Whoever can open a lock can hold it.
        make_directory(f"{RUN}/locks", 0o700)
        self._file = os.open(f"{RUN}/locks/{name}", os.O_RDWR | os.O_CREAT, 0o600)
        start = time.monotonic()
        while not try_lock(self._file):
            waited = time.monotonic() - start
            if waited >= patience:
                os.close(self._file)
                raise TimeoutError(f"another process holds {RUN}/locks/{name}")
            time.sleep(min(0.001 + waited / 10, 0.2))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        os.close(self._file)
