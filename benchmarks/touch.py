"""A virtual machine may give its free memory back to its host, and then pays a fault for each page that it
next uses. That would fall on whichever turn came after a pause, and can make it eight times as long."""

import mmap
import os


def touch_memory(size=3 << 30):
    """Small pages come from scraps of free memory, and the page cache of large writes from whole blocks."""
    with open(os.memfd_create("touched"), "wb") as file:
        os.posix_fallocate(file.fileno(), 0, size)
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as blocks:
        blocks.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, mmap.PAGESIZE):
            blocks[offset] = 1


if __name__ == "__main__":
    touch_memory()
