"""Where root keeps what it knows, and how it writes and locks there. No user can write to these places."""

from __future__ import annotations

import errno
import fcntl
import os
import time

from slurm_scratch import layout
from slurm_scratch.lean import TYPE_CHECKING, suppress

if TYPE_CHECKING:
    from slurm_scratch.jobs.records import Record

RUN = layout.RUN
# For `parked`. Nobody can list it, as its names tell who has results here.
IN_MEMORY = f"{RUN}/parked"

_MODES = {"parked": 0o711, "trash": 0o700, "reserve": 0o700, "jobs": 0o755}
# The kernel's form of an ACL is a version, then entries that each have a tag, permissions and an id.
_ACL_VERSION = (2).to_bytes(4, "little")
_ACL_OWNER, _ACL_USER, _ACL_GROUP, _ACL_MASK, _ACL_OTHERS = 1, 2, 4, 16, 32


def state(root: str, name: str) -> str:
    return f"{layout.state_dir(root)}/{name}"


def is_laid_out(root: str) -> bool:
    """Until a prolog has run, whatever is below the root is someone else's."""
    return os.path.isdir(state(root, "jobs"))


def mark_inherited(root: str, path: str) -> None:
    """Keeps the sweep out of a directory that no prolog made."""
    write(_inherited(root, path), "")


def _inherited(root: str, path: str) -> str:
    return state(root, f"inherited{path.removeprefix(root)}")


def why_foreign(root: str, path: str) -> str:
    """Why a directory among the users' is the site's to clean, if it is."""
    if os.path.exists(mark := _inherited(root, path)):
        return f"it was there before slurm-scratch; delete {mark} to have it cleaned"
    area, name = os.path.split(path)
    if area == layout.scratch_dir(root):
        return "" if os.path.isdir(state(root, f"leases/{name}")) else "no job of ours made what it holds"
    with suppress(FileNotFoundError):
        if os.lstat(path).st_uid == 0 and name != "root":
            return "it belongs to root, so no prolog made it"
    return ""


def lay_out(root: str) -> None:
    make_directory(root, 0o755)
    layout.lay_out(root)
    if not is_laid_out(root):
        for area in layout.scratch_dir(root), layout.cache_dir(root):
            for name in names(area):
                mark_inherited(root, f"{area}/{name}")
    for name, mode in _MODES.items():
        make_directory(state(root, name), mode)


def make_directory(path: str, mode: int) -> None:
    """Make a directory and its parents, whatever the umask."""
    if not os.path.isdir(path):
        make_directory(parent := os.path.dirname(path), 0o711 if parent == IN_MEMORY else 0o755)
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


def write(path: str, text: str, mode: int = 0o644, owner: int = -1, reader: Record | None = None) -> None:
    """Replace a file in one step. With a `reader`, only that job's user can read it, apart from root."""
    directory, name = os.path.split(path)
    make_directory(directory, 0o755)
    new = f"{directory}/.{name[:50]}.{os.urandom(4).hex()}"
    try:
        with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            os.fchown(file.fileno(), owner, -1)
            if reader:
                restrict(file.fileno(), reader)
            else:
                os.fchmod(file.fileno(), mode)
            file.write(text.encode("utf-8", "surrogateescape"))
        os.rename(new, path)
    except OSError:
        remove(new)
        raise


def restrict(file: str | int, reader: Record, permissions: int = 0o4) -> None:
    """Close a file to all but root and one user. The file stays root's, since an owner could change it."""
    entries = [
        (_ACL_OWNER, permissions | 0o6, 0),
        (_ACL_USER, permissions, reader.uid),
        (_ACL_GROUP, 0, 0),
        (_ACL_MASK, permissions, 0),
        (_ACL_OTHERS, 0, 0),
    ]
    packed = [(tag | allowed << 16 | who << 32).to_bytes(8, "little") for tag, allowed, who in entries]
    try:
        os.setxattr(file, "system.posix_acl_access", _ACL_VERSION + b"".join(packed))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        os.chown(file, -1, reader.gid)
        os.chmod(file, (permissions | 0o6) << 6 | permissions << 3)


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

    def __init__(self, name: str = "jobs", patience: float = 30, directory: str = f"{RUN}/locks") -> None:
        # Whoever can open a lock can hold it.
        make_directory(directory, 0o700)
        self._file = os.open(f"{directory}/{name}", os.O_RDWR | os.O_CREAT, 0o600)
        start = time.monotonic()
        while not try_lock(self._file):
            waited = time.monotonic() - start
            if waited >= patience:
                os.close(self._file)
                raise TimeoutError(f"another process holds {directory}/{name}")
            time.sleep(min(0.001 + waited / 10, 0.2))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        os.close(self._file)


def is_locked(name: str, patience: float = 0) -> bool:
    try:
        with Lock(name, patience):
            return False
    except TimeoutError:
        return True
