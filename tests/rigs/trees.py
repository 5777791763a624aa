"""Awkward trees to copy, and a description of a tree by which two can be compared."""

import hashlib
import os
import random
import stat
from pathlib import Path

MiB = 1 << 20
NAMES = [
    *(b"plain", b"with space", b"new\nline", b"-rf", b"$(touch x)", b"'\"\\", b"%j", b"*", b"...", b"a:b"),
    *(b"\xff\xfe", "ünï-数据".encode(), b"\x1b[31m", b"x" * 255, b" "),
]
_SIZES = [0, 1, 700, 4096, 70_000, 512 * 1024, 512 * 1024 + 1, MiB, MiB + 1, 3 * MiB - 1]


def make_random(root, seed, entries=40):
    """Files of every size class, holes, links of both kinds, empty and read-only directories."""
    rng, root = random.Random(seed), os.fsencode(root)
    os.makedirs(root)
    directories, files = [root], []
    for _ in range(entries):
        path = os.path.join(rng.choice(directories), rng.choice(NAMES))
        kind = rng.choice(["file"] * 4 + ["directory"] * 2 + ["sparse", "symlink", "hard link"])
        if os.path.lexists(path) or len(path) > 1500:
            continue
        if kind == "directory":
            os.mkdir(path)
            directories.append(path)
        elif kind == "symlink":
            os.symlink(rng.choice(NAMES), path)
        elif kind == "hard link" and files:
            os.link(rng.choice(files), path)
        else:
            _write(path, rng, kind == "sparse")
            files.append(path)
    for path in files + directories[:0:-1]:
        os.chmod(path, rng.choice([0o755, 0o700, 0o555] if path in directories else [0o644, 0o400, 0o777]))
        os.utime(path, ns=(0, rng.randrange(10**18, 16 * 10**17)))


def _write(path, rng, is_sparse):
    with open(path, "wb") as file:
        if not is_sparse:
            file.write(rng.randbytes(rng.choice(_SIZES)))
            return
        for _ in range(rng.randrange(3)):
            file.seek(rng.randrange(20 * MiB))
            file.write(rng.randbytes(5000))
        file.truncate(20 * MiB + 5000)


def describe(root):
    """All that a copy must keep, by path. The top directory itself is left out."""
    root, found, inodes = os.fsencode(root), {}, {}
    paths = [os.path.join(at, name) for at, *names in os.walk(root) for name in (*names[0], *names[1])]
    for path in sorted(paths):
        info, name = os.lstat(path), os.fsdecode(path[len(root) + 1 :])
        if stat.S_ISLNK(info.st_mode):
            found[name] = "link", os.readlink(path), info.st_mtime_ns
        elif stat.S_ISDIR(info.st_mode):
            found[name] = "directory", oct(info.st_mode), info.st_mtime_ns
        else:
            with open(path, "rb") as file:
                digest = hashlib.sha1(file.read()).hexdigest()
            has_holes = info.st_blocks * 512 < info.st_size / 2
            first_name = inodes.setdefault(info.st_ino, name)
            found[name] = "file", oct(info.st_mode), info.st_mtime_ns, digest, has_holes, first_name
    return found


def write(root, files):
    """Make a tree from a dict of paths and their text or bytes, and return its root."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read(root):
    """The reverse of `write`, for text."""
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def read_dest(root):
    """As `read`, without the record that `scratch run` keeps of its saves."""
    files = (path for path in root.rglob("*") if path.is_file() and ".scratch-saves" not in path.parts)
    return {str(path.relative_to(root)): path.read_text() for path in files}


def results(root):
    """`read`, without what a save keeps for itself, which may be changing."""
    found = {}
    for directory, directories, files in os.walk(root):
        directories[:] = [name for name in directories if not name.startswith(".scratch-saves")]
        for path in (Path(directory, name) for name in files):
            found[str(path.relative_to(root))] = path.read_text()
    return found


def state(root):
    """What must be the same as in place: kinds, modes, contents, and which names are one file."""
    found, first_names = {}, {}
    for directory, directories, files in os.walk(root):
        directories[:] = sorted(name for name in directories if not name.startswith(".scratch-saves"))
        for path in (Path(directory, name) for name in sorted([*directories, *files])):
            name, info = str(path.relative_to(root)), path.lstat()
            found[name] = stat.filemode(info.st_mode)
            if stat.S_ISLNK(info.st_mode):
                found[name] += f" to {os.readlink(path)}"
            elif stat.S_ISREG(info.st_mode):
                data = path.read_bytes()
                found[name] += f" {len(data)} B {data if len(data) < 40 else hashlib.sha1(data).hexdigest()}"
                if (first_name := first_names.setdefault(info.st_ino, name)) != name:
                    found[name] += f", a link to {first_name}"
    return found


def texts(root):
    """The contents of every file, hidden ones too: where to look for what must not be lost."""
    files = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    return [path.read_text(errors="replace") for path in files]
