"""Seeded, incompressible data sets.

model   one 256 MiB file                        (a model shard)
audio   96 files of 3 MB in 8 folders           (a speech corpus)
images  20,000 files of 2-14 kB in 200 folders  (thumbnails, a Python environment)
"""

import random
from pathlib import Path

_AT_ONCE = 1 << 24


def make(name, directory, scale=1):
    """Write `directory`/`name` and return it. `scale` multiplies the model's size, or the others' files."""
    rng, root = random.Random(1), Path(directory, name)
    files = {
        "model": [("weights.bin", int(scale * (256 << 20)))],
        "audio": ((f"speaker{i % 8}/{i:05}.wav", 3_000_000) for i in range(int(96 * scale))),
        "images": (
            (f"{i // 100:04}/{i:07}.jpg", rng.randint(2_000, 14_000)) for i in range(int(20_000 * scale))
        ),
    }[name]
    for path, size in files:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        with open(root / path, "wb") as file:
            for done in range(0, size, _AT_ONCE):
                file.write(rng.randbytes(min(_AT_ONCE, size - done)))
    return root


def size_of(root):
    return sum(path.stat().st_size for path in Path(root).rglob("*") if path.is_file())
