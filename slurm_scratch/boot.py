"""Tells one boot of a node from the next."""


def boot_id() -> str:
    """Raises if it is unknown, which must not pass for a new boot."""
    # A read of /proc/sys that asks for megabytes fails with ENOMEM.
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        return file.read(64).decode().strip()
